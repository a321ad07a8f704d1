import sys
from contextlib import nullcontext

import pytest
import torch

import assignkit as ak
from tests.kernels.backend import KERNEL_DEVICE, is_case_sampled, use_kernels

TARGETS = ["torch", "triton"] + ["mps"] * torch.backends.mps.is_available()


def pytest_collection_modifyitems(items):
    """Keep a sample of the cases that would run in Triton's interpreter, and none with large inputs."""

    def is_selected(item):
        if KERNEL_DEVICE == "cuda" or getattr(item, "callspec", None) is None:
            return True
        is_interpreted = item.callspec.params.get("device") == "triton"
        return not is_interpreted or (is_case_sampled(item.name) and not item.get_closest_marker("large"))

    items[:] = filter(is_selected, items)


@pytest.fixture(params=ak.list_methods())
def name(request):
    return request.param


@pytest.fixture(params=TARGETS)
def device(request):
    """The device of each backend. Without CUDA, the Triton backend runs in its interpreter."""
    is_interpreted = request.param == "triton" and KERNEL_DEVICE == "cpu"
    with use_kernels() if is_interpreted else nullcontext():
        yield {"torch": "cpu", "triton": KERNEL_DEVICE, "mps": "mps"}[request.param]


@pytest.fixture
def set_chunk_size(monkeypatch):
    """A function that sets every chunk size of the package."""

    def set_size(size):
        modules = [module for key, module in sys.modules.items() if key.startswith("assignkit.")]
        limits = [(module, key) for module in modules for key in vars(module) if key.endswith("CHUNK_SIZE")]
        assert limits
        for module, key in limits:
            monkeypatch.setattr(module, key, size)

    return set_size
