import os
import tempfile

import pytest
import torch

# Before any framework is imported: no network access, and no settings file in the user's home directory.
os.environ.update(YOLO_OFFLINE="true", HF_HUB_OFFLINE="1")
os.environ.setdefault("YOLO_CONFIG_DIR", tempfile.gettempdir())


@pytest.fixture(autouse=True)
def keep_torch_settings(monkeypatch):
    """Ultralytics' trainer overrides the thread count, and leaves deterministic algorithms on if it is interrupted."""
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)
    monkeypatch.setattr(
        "gc.collect", lambda *_: 0
    )  # It runs after each epoch, and takes longer than the epoch.
    yield
    torch.use_deterministic_algorithms(False)
