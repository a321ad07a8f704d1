"""Assigners and losses inside `torch.compile`: with a graph break on unpadded objects, and without one on padded ones.

ASSIGNKIT_BACKEND=inductor uses the real compiler.
"""

import os
import weakref
from copy import deepcopy
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import assignkit as ak
from assignkit.structures import ObjectCapacity
from tests.kernels.backend import KERNEL_DEVICE, use_kernels
from tests.reference import assert_relative
from tests.scenes import get_outputs, make_scene, map_outputs, move_scene, with_ignore_regions, with_outputs
from tests.slow import MAIN_METHODS

CAPACITY = ObjectCapacity(16, 16, 2048)


def compile_function(function, backend="eager", **options):
    """Return the compiled `function`, and the backend that counts its graphs."""
    torch.compiler.reset()
    counter = CompileCounterWithBackend(os.environ.get("ASSIGNKIT_BACKEND", backend))
    return torch.compile(function, backend=counter, **options), counter


def create_scene(counts, device="cpu", *, is_padded=True, **arguments):
    """Return a scene with ignore regions, whose predictions require gradients."""
    scene = with_ignore_regions(make_scene(counts=counts, layout="strip", **arguments))
    scene = with_outputs(scene, log_variances=torch.zeros_like(scene.predictions.boxes))
    scene = replace(scene, objects=scene.objects.pad(CAPACITY)) if is_padded else scene
    return map_outputs(move_scene(scene, device), torch.Tensor.requires_grad_)


def assert_same_as_eager(compiled, function, scene, parameters=()):
    """Compare the dicts of tensors that both return, and the gradients of a sum with unequal factors."""
    results = []
    for call in (compiled, function):
        torch.manual_seed(0)
        terms = call(scene)
        total = sum((i + 0.5) * term.sum() for i, term in enumerate(terms.values()))
        leaves = [*get_outputs(scene).values(), *parameters]
        results.append((terms, torch.autograd.grad(total, leaves, materialize_grads=True)))
    (actual_terms, actual_gradients), (expected_terms, expected_gradients) = results
    assert list(actual_terms) == list(expected_terms)
    torch.testing.assert_close(actual_terms, expected_terms, check_dtype=False)
    for actual, expected in zip(actual_gradients, expected_gradients, strict=True):
        assert_relative(actual, expected)


def rebuild_scene(scene):
    """Build the `Scene` and its `Predictions` again, from intermediate tensors."""
    predictions = scene.predictions
    predictions = ak.Predictions(
        predictions.logits * 2,
        predictions.boxes,
        predictions.objectness,
        log_variances=predictions.log_variances,
    )
    return ak.Scene(scene.objects, scene.priors, predictions, scene.image_size, scene.valid, scene.progress)


def assert_compiles_once(function, scenes, parameters=(), **options):
    """Return the number of graphs, none of which may be compiled after the first scene."""
    compiled, counter = compile_function(function, **options)
    for index, scene in enumerate(scenes):
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            assert_same_as_eager(compiled, function, scene, parameters)
    return counter.frame_count


def assert_single_graph(loss, device="cpu", **options):
    """With the scene built inside the compiled function."""

    def step(scene):
        return loss(rebuild_scene(scene)) | loss.report

    scenes = [create_scene(counts, device, mask="random") for counts in [(7, 3), (0, 0)]]
    parameters = [parameter for parameter in loss.to(device).parameters() if parameter.requires_grad]
    assert assert_compiles_once(step, scenes, parameters, fullgraph=True, **options) == 1


@pytest.mark.slow(keep=MAIN_METHODS)
def test_loss_is_one_graph_on_padded_objects(name):
    loss = ak.create_loss(name, 3).to(KERNEL_DEVICE)
    scenes = [create_scene(counts, KERNEL_DEVICE) for counts in [(7, 3), (0, 0)]]
    assert assert_compiles_once(loss, scenes, list(loss.parameters()), fullgraph=True) == 1


@pytest.mark.parametrize("weighting", ak.list_weightings())
def test_weighted_loss_is_one_graph_on_padded_objects(weighting):
    assert_single_graph(ak.create_loss("fcos", 3, weighting=weighting), KERNEL_DEVICE)


def test_backward_graph_on_torch_backend():
    assert_single_graph(ak.create_loss("autoassign", 3, min_positives=1), backend="aot_eager")


def test_backward_graph_on_triton_backend():
    with use_kernels():
        assert_single_graph(ak.create_loss("fcos", 3), KERNEL_DEVICE, backend="aot_eager")


def assert_graph_breaks_without_recompilation(functions):
    """Each of `functions` maps a scene to a dict. They share one compiled step, as they run outside its graphs."""

    def step(function, scene, logits):
        predictions = ak.Predictions(logits * 2, scene.predictions.boxes, scene.predictions.objectness)
        terms = function(ak.Scene(scene.objects, scene.priors, predictions, scene.image_size, progress=0.5))
        return terms, logits.amax()

    def scale_terms(step, function, scene):
        terms, factor = step(function, scene, scene.predictions.logits)
        return {name: factor * term for name, term in terms.items()}

    scenes = [create_scene((count, 0), KERNEL_DEVICE, is_padded=False) for count in (7, 0, 40)]
    compiled, counter = compile_function(step)
    for function in functions:
        for index, scene in enumerate(scenes):
            with (
                torch._dynamo.config.patch(recompile_limit=32, fail_on_recompile_limit_hit=True),
                torch.compiler.set_stance("fail_on_recompile" if index else "default"),
            ):
                assert_same_as_eager(
                    partial(scale_terms, compiled, function), partial(scale_terms, step, function), scene
                )
    assert counter.frame_count >= 2


@pytest.mark.slow
def test_losses_on_unpadded_objects_never_recompile():
    losses = [ak.create_loss(name, 3) for name in ak.list_methods()]
    losses += [ak.create_loss("maxiou", 3, weighting=name) for name in ("random", "ohem", "focal", "swn")]
    assert_graph_breaks_without_recompilation([loss.to(KERNEL_DEVICE) for loss in losses])


def test_assigners_on_unpadded_objects_never_recompile():
    def read_dense_views(assigner, scene):
        assignment = assigner(scene)
        return {"dense": assignment.quality + assignment.matched}

    assigners = [ak.create_assigner(name, min_positives=1) for name in ("maxiou", "autoassign")]
    assert_graph_breaks_without_recompilation([partial(read_dense_views, x) for x in assigners])


def test_compiled_module_reads_objects_overwritten_in_place():
    loss, static = deepcopy(ak.create_loss("tal", 3)), create_scene((1, 1))
    compiled, counter = compile_function(loss, fullgraph=True)
    for counts in [(5, 2), (0, 9)]:
        static.objects.copy_(create_scene(counts).objects)
        assert_same_as_eager(compiled, loss, static)
    assert counter.frame_count == 1


def test_changing_progress_recompiles_at_most_once():
    loss, scene = ak.create_loss("simota", 3), create_scene((5, 2))
    compiled, counter = compile_function(loss, "aot_eager", fullgraph=True)
    for progress in (0.1, 0.5, 0.95, 0.97):
        assert_same_as_eager(compiled, loss, replace(scene, progress=progress))
    assert counter.frame_count <= 2


def test_layers_of_queries_and_proposals_share_one_graph():
    hungarian, maxiou = ak.create_loss("hungarian", 3), ak.create_loss("maxiou", 3)

    def step(scene):
        queries = ak.Scene(scene.objects, None, scene.predictions, scene.image_size)
        proposals = ak.Scene(scene.objects, ak.Proposals(scene.predictions.boxes.detach()), scene.predictions)
        layers = [*hungarian.layers([queries, rebuild_scene(queries)]), maxiou(proposals)]
        return {f"{i}.{name}": term for i, terms in enumerate(layers) for name, term in terms.items()}

    assert assert_compiles_once(step, [create_scene((5, 2)), create_scene((1, 4))], fullgraph=True) == 1


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_loss_runs_once_per_call_and_frees_its_graph(backend):
    references = []

    class Recorded(type(ak.create_assigner("fcos"))):
        def compute_loss_terms(self, positives):
            saved = positives.scene.predictions.logits.exp()
            references.append(weakref.ref(saved.untyped_storage()))
            return {"value": saved.square().sum()}

    compiled, _ = compile_function(ak.Loss(Recorded(), 3), backend, fullgraph=True)
    scene = create_scene((5, 2))
    compiled(scene)
    references.clear()
    first, second = compiled(scene)["value"], compiled(scene)["value"]
    first.backward(retain_graph=True)
    assert [reference() is not None for reference in references] == [True, True]
    first.backward()
    del second
    assert [reference() for reference in references] == [None, None]
    logits = scene.predictions.logits
    assert_relative(logits.grad, 4 * logits.exp().square())


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_compiled_loss_without_gradient(mode):
    loss, scene = ak.create_loss("autoassign", 3), create_scene((5, 2))
    compiled, _ = compile_function(lambda scene: loss(rebuild_scene(scene)), "aot_eager", fullgraph=True)
    with mode():
        torch.testing.assert_close(compiled(scene), loss(rebuild_scene(scene)))


@pytest.mark.parametrize("fullgraph", [False, True])
def test_label_out_of_range_raises_after_compilation(fullgraph):
    method = ak.create_loss("fcos", 3) if fullgraph else ak.create_assigner("fcos")
    compiled, _ = compile_function(lambda scene, _: method(rebuild_scene(scene)), fullgraph=fullgraph)
    scene, objects = create_scene((2, 1)), make_scene(counts=(2, 1)).objects
    compiled(scene, objects.boxes)  # The compiler skips a function without a tensor argument.
    invalid = ak.Objects(objects.boxes, torch.full_like(objects.labels, 3), objects.image, 2).pad(CAPACITY)
    with pytest.raises(ak.InputError, match="Label 3 is out of range"):
        compiled(scene.replace(objects=invalid), objects.boxes)
