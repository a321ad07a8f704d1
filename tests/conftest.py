import gc
import os
from pathlib import Path

import pytest
import torch
from PIL import Image

from tests.run_fixtures import blocks, shapes, skip_metrics_plot, trained  # noqa: F401
from tests.slow import is_slow

if not torch.cuda.is_available():  # Triton reads this when it is imported.
    os.environ["TRITON_INTERPRET"] = "1"

_OPEN = Image.open


def pytest_addoption(parser):
    parser.addoption("--skip-slow", action="store_true", help="deselect the cases that are marked slow")


def pytest_collection_modifyitems(config, items):
    if config.getoption("--skip-slow"):
        config.hook.pytest_deselected(items=list(filter(is_slow, items)))
        items[:] = [item for item in items if not is_slow(item)]


def pytest_collection_finish():
    """Importing ultralytics replaces Pillow's `open`, and with it the errors that other tests expect."""
    Image.open = _OPEN
    gc.freeze()  # The imported frameworks hold millions of objects, which every collection would otherwise scan.
    gc.set_threshold(50_000)


@pytest.fixture(scope="session")
def shared() -> Path:
    """The directory of real datasets and reference values that ASSIGNKIT_SHARED names."""
    directory = os.environ.get("ASSIGNKIT_SHARED")
    if not directory:
        pytest.skip("set ASSIGNKIT_SHARED to the directory of real datasets and reference values")
    return Path(directory)
