"""What graph capture needs of a method, checked without a GPU: on `meta` tensors, and by ahead-of-time compilation."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import assignkit as ak
from assignkit.ops.backends.triton import evaluation, reductions, solvers
from assignkit.structures import ObjectCapacity
from tests.kernels.backend import INTERPRETER_STRIDE, pad_scene
from tests.methods.comparison import differentiate_loss
from tests.methods.recording import record_operators
from tests.methods.variants import VARIANTS, format_variant
from tests.scenes import make_scene, move_scene, with_ignore_regions
from tests.slow import MAIN_METHODS

CAPACITY = ObjectCapacity(object_count=32, region_count=16, pair_count=8192)


def describe_arguments(arguments):
    return tree_map_only(torch.Tensor, lambda x: (x.shape, x.stride(), x.dtype, x.device.type), arguments)


class CallRecorder(TorchDispatchMode):
    """Records each operator and kernel launch with its Python scalars, which a graph replays unchanged."""

    def __init__(self, monkeypatch):
        super().__init__()
        self.calls, self.devices = [], set()
        for module in (evaluation, reductions, solvers):
            monkeypatch.setattr(module, "launch_kernel", self.record_call)

    def record_call(self, *arguments, **options):
        self.calls.append(repr(describe_arguments((arguments, options))))
        tensors = [x for x in tree_leaves((arguments, options)) if isinstance(x, torch.Tensor)]
        self.devices |= {x.device.type for x in tensors if x.dim()}

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.record_call(operator, *args, **kwargs or {})
        return operator(*args, **kwargs or {})


@pytest.mark.parametrize("variant", VARIANTS, ids=lambda v: format_variant(*v))
@pytest.mark.parametrize("counts", [(5, 0, 8), (0, 0)])
def test_assignment_and_loss_run_on_meta(variant, counts):
    name, options = variant
    scene = move_scene(with_ignore_regions(make_scene(mask="random", counts=counts)), "meta")
    loss = ak.create_loss(name, 3, min_positives=1, **options).to("meta")
    assert loss.has_static_shapes
    for assignment in (loss.assign(scene), loss.method(scene)):
        assert assignment.matched.shape == assignment.quality.shape == scene.shape
        assert assignment.unassigned.shape == (sum(counts),)
    assert differentiate_loss(loss, scene)[1]["logits"].shape == scene.predictions.logits.shape


@pytest.mark.parametrize("name", ak.list_methods())
@pytest.mark.slow(keep=MAIN_METHODS)
def test_operator_sequence_does_not_depend_on_objects_or_progress(name, monkeypatch):
    loss, progress = ak.create_loss(name, 3, min_positives=1).to("meta"), torch.empty((), device="meta")
    scene = move_scene(pad_scene(with_ignore_regions(make_scene(counts=(5, 0, 8))), CAPACITY), "meta")
    scene, recorders = replace(scene, progress=progress), []
    differentiate_loss(loss, scene)  # builds the grid's tables
    for seed, counts in enumerate([(1, 0, 0), (0, 0, 0), (9, 14, 3)]):
        scene.objects.copy_(with_ignore_regions(make_scene(seed, counts=counts)).objects.pad(CAPACITY))
        with CallRecorder(monkeypatch) as recorder:
            differentiate_loss(loss, scene)
            assert loss.assign(scene).positives.is_meta
        recorders.append(recorder)
    assert recorders[0].calls == recorders[1].calls == recorders[2].calls
    assert any("_kernel" in call for call in recorders[0].calls)
    assert recorders[0].devices == {"meta"}


@pytest.mark.parametrize(("name", "max_operator_count"), [("tal", 40), ("simota", 70)])
def test_operator_count_is_bounded_for_any_batch(name, max_operator_count):
    assigner, operator_counts = ak.create_assigner(name), set()
    for counts in [(3, 4), (40, 0, 7, 90) * 4]:
        scene = move_scene(make_scene(counts=counts), "meta")
        operators, synchronizations = record_operators(lambda scene=scene: assigner(scene).matched)
        assert not synchronizations
        operator_counts.add(len(operators))
    assert len(operator_counts) == 1
    assert operator_counts.pop() <= max_operator_count


def test_kernels_compile_for_sm75_and_sm90():
    pytest.importorskip("triton")
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.kernels.compile_kernels", *["--all"] * (INTERPRETER_STRIDE == 1)]
    result = subprocess.run(
        command, env=environment, cwd=Path(__file__).parents[2], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr[-4000:]
    usages = json.loads(result.stdout)
    from assignkit.ops.backends.triton import kernels

    names = {name for name in vars(kernels) if name.endswith("_kernel")}
    assert {(x["kernel"], x["sm"]) for x in usages} == {(name, sm) for name in names for sm in (75, 90)}
    assert [x for x in usages if x["STACK"] > 64] == []  # bytes of spilled registers
