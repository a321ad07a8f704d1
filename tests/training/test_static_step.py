"""The whole training step on meta tensors, where a synchronization or a data-dependent shape raises."""

from functools import partial
from importlib import import_module

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.training.graph_emulation import EmulatedGraph, create_batch, create_train_step, emulate_graphs


class OperatorRecorder(TorchDispatchMode):
    """Records what a CUDA graph fixes: operators, Python scalars, layouts, and the storage of external tensors."""

    def __init__(self):
        super().__init__()
        self.records, self._allocated = [], {}

    def describe_tensor(self, operator, tensor):
        if tensor.is_cpu and tensor.ndim == 0 and "copy" not in str(operator):
            return tensor.item()  # A kernel takes it as an argument, like a Python scalar.
        address = tensor.untyped_storage()._cdata
        storage = "allocated" if address in self._allocated else address
        return f"{tensor.device} {tensor.dtype} {tuple(tensor.shape)} {tensor.stride()} {storage}"

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        arguments = tree_map_only(torch.Tensor, partial(self.describe_tensor, operator), (args, kwargs))
        if operator.namespace != "profiler":
            self.records.append(f"{operator} {arguments}")
        result = operator(*args, **(kwargs or {}))
        if all(output.alias_info is None for output in operator._schema.returns):
            for tensor in filter(torch.is_tensor, tree_leaves(result)):  # kept, so that no address is reused
                self._allocated[tensor.untyped_storage()._cdata] = tensor.untyped_storage()
        return result


class RecordedGraph(EmulatedGraph):
    """Checks that each replay runs the operators of the capture, and that none reads from the CPU."""

    records = None

    def call_function(self):
        with OperatorRecorder() as recorder:
            results = self.function()
        for record in recorder.records:
            assert "cpu" not in record and "lift_fresh" not in record, f"{record} uses a CPU tensor"
        if not hasattr(results, "values"):  # The statistics read the new tensors of each emulated step.
            self.records = self.records or recorder.records
            assert recorder.records == self.records, "the step differs from the capture"
        return results


def raise_fallback(message):
    raise AssertionError(message)


@pytest.fixture(autouse=True)
def record_graphs(monkeypatch):
    emulate_graphs(monkeypatch, RecordedGraph)
    # Meta tensors have no values to compare.
    monkeypatch.setattr("assignkit.training.graph_runner.check_metrics_close", lambda *_: None)
    # torch.optim refuses fused kernels on meta tensors.
    monkeypatch.setattr(import_module("torch.optim.adam"), "_device_dtype_check_for_fused", lambda _: None)
    library = torch.library.Library("aten", "IMPL")
    for name in ("_fused_adam_.tensor_lr", "_fused_adamw_.tensor_lr"):
        if not torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{name}", "Meta"):  # torch 2.11
            library.impl(name, lambda *_, **__: None, "Meta")
    yield
    library._destroy()


@pytest.mark.parametrize(
    "settings",
    [
        {"method": "autoassign"},
        {"method": "tal", "network.pretrained": True},
        {"method": "simota", "precision": "fp16", "model": "retinanet"},
        {"method": "mal", "weighting": "swn"},
        {"method": "maxiou", "weighting": "random:batch=8", "network.meta_anchor": "features"},
        {"method": "autoassign", "nms_free": True, "oriented": True},
        {"method": "atss", "nms_free": True, "precision": "fp16"},
        {"method": "hungarian", "model": "detr", "detr.decoder_layers": 1},
        {
            "method": "hungarian",
            "model": "efficient-detr",
            "detr.encoder_layers": 1,
            "detr.dense_method": "poto",
        },
    ],
    ids=lambda settings: settings["method"],
)
@pytest.mark.slow(keep="autoassign0|tal")
def test_step_is_identical_for_other_objects_and_progress(settings):
    train_step = create_train_step("meta", raise_fallback, **settings)
    for step, progress, object_count, region_count in [(0, 0.0, 9, 2), (7, 0.4, 0, 0), (5000, 0.95, 3, 1)]:
        batch = create_batch(step, object_count, region_count=region_count, oriented="oriented" in settings)
        train_step.run(batch, step, progress, with_statistics=step != 7)
    assert train_step.graph_runner.capture_count == 1


@pytest.mark.parametrize(
    ("compute_factor", "pattern"),
    [
        (lambda scene: sum(scene.objects.counts), "differs from the capture"),
        (lambda scene: torch.ones(1).to(scene.device)[0], "uses a CPU tensor"),
        (lambda scene: scene.progress.item(), "meta tensors"),
    ],
    ids=["python_scalar", "cpu_tensor", "synchronization"],
)
def test_defects_that_break_a_graph_are_detected(compute_factor, pattern):
    train_step = create_train_step("meta", raise_fallback)
    train_step.loss.register_forward_hook(
        lambda _, inputs, terms: {"pos": terms["pos"] * compute_factor(*inputs)}
    )
    with pytest.raises(AssertionError, match=pattern):
        for step in range(2):
            train_step.run(create_batch(step, object_count=3 + step), step, 0.0)
