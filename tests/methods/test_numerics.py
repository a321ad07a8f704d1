"""What every method promises about precision, memory layout and autograd, on every device that is present."""

from dataclasses import replace

import pytest
import torch

import assignkit as ak
from tests.methods.comparison import (
    assert_finite,
    assert_like_oracle,
    assert_same_run,
    assert_same_values,
    differentiate_loss,
    run_method,
)
from tests.methods.recording import Recorder
from tests.oracles import ORACLES
from tests.scenes import get_outputs, make_scene, make_scene_from_boxes, map_outputs, move_scene, with_outputs
from tests.slow import MAIN_METHODS


def create_wide_scene():
    """An area beyond float16, and a center at x = 1028 that bfloat16 cannot hold."""
    grid = ak.Grid([(20, 70), (10, 35), (5, 18)], [16, 32, 64])
    scene = make_scene_from_boxes(
        [[0, 0, 300, 300], [1001, 100, 1055, 170]], [0, 2], grid=grid, predictions="learning"
    )
    scene.predictions.boxes[0, 9 * 70 + 9] = scene.objects.boxes[0]
    return scene


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_precision_is_computed_in_float32(name, device, dtype):
    half = map_outputs(create_wide_scene(), lambda output: output.to(dtype))
    expected = run_method(name, map_outputs(half, torch.Tensor.float), device)
    with torch.autocast(device, dtype):
        assignment, (terms, gradients) = run_method(name, half, device)
    assert torch.equal(assignment.matched, expected[0].matched)
    torch.testing.assert_close(assignment.quality, expected[0].quality)
    assert assignment.quality.max() <= 1
    assert {term.dtype for term in terms.values()} == {torch.float32}
    assert_same_values([terms], expected[1][:1])
    assert_same_values([gradients], expected[1][1:], tolerance=0.01)


def test_autocast_does_not_change_the_result(name, device):
    with torch.autocast(device, torch.bfloat16):
        actual = run_method(name, create_wide_scene(), device, min_positives=1)
    assert_same_run(actual, run_method(name, create_wide_scene(), device, min_positives=1))


def test_float64_inputs_match_float32(name):
    scene = make_scene(1)
    objects = ak.Objects(
        scene.objects.boxes.double(), scene.objects.labels.int(), scene.objects.image.int(), 3
    )
    double = map_outputs(replace(scene, objects=objects), torch.Tensor.double)
    assert_same_run(run_method(name, double, min_positives=1), run_method(name, scene, min_positives=1))


@pytest.mark.parametrize("signs", ["positive", "negative", "mixed"])
def test_saturated_scores_give_finite_gradients(name, device, signs):
    scene = make_scene(1, predictions="high")
    value = {"positive": torch.ones_like, "negative": lambda x: -torch.ones_like(x), "mixed": torch.sign}[
        signs
    ]
    logits, objectness = (100 * value(x) for x in (scene.predictions.logits, scene.predictions.objectness))
    assignment, values = run_method(
        name, with_outputs(scene, logits=logits, objectness=objectness), device, min_positives=1
    )
    assert_finite(values)
    assert assignment.quality.isfinite().all()
    assert not assignment.unassigned.any()
    if signs == "positive":  # confident mistakes must still be pushed down
        assert values[1]["logits"].max() > 1e-4


def test_confident_scores_give_the_right_loss(name):
    scene = make_scene(1, predictions="high")
    assert_like_oracle(name, with_outputs(scene, logits=scene.predictions.logits * 2))


@pytest.mark.parametrize("kind", ["points", "exact", "huge"])
def test_degenerate_predicted_boxes_give_finite_gradients(name, device, kind):
    scene = make_scene_from_boxes([[30, 20, 90, 100], [5, 5, 11, 11]])
    points = scene.priors.points.repeat(1, 2)[None]
    boxes = {
        "points": points,
        "exact": 0 * points + scene.objects.boxes[0],
        "huge": points + 1e7 * torch.tensor([-1, -1, 1, 1]),
    }[kind]
    assignment, values = run_method(name, with_outputs(scene, boxes=boxes), device, min_positives=1)
    assert_finite(values)
    assert 0 <= assignment.quality.min() <= assignment.quality.max() <= 1 + 1e-6


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("key", ["logits", "boxes", "objectness"])
@pytest.mark.parametrize("where", ["one", "all"])
@pytest.mark.slow(keep=MAIN_METHODS)
def test_predictions_that_are_not_finite_raise_nothing(name, device, where, key, value):
    scene = make_scene(1, counts=(3, 4))
    positive = int(ak.create_assigner(name)(scene).quality[0].argmax())
    get_outputs(scene)[key][0, positive if where == "one" else slice(None)] = value
    assignment, (terms, gradients) = run_method(name, scene, device, min_positives=1)
    assert -2 <= assignment.matched.min() <= assignment.matched.max() < len(scene.objects)
    if key == "logits" and where == "all" and value is torch.nan:  # so that the trainer can skip the step
        assert not (sum(terms.values()) + gradients["logits"].sum()).isfinite()


@pytest.mark.parametrize("variant", ["official", "mmdet"])
@pytest.mark.parametrize("count", [1, 10])
def test_paa_with_one_or_equal_costs_matches_oracle(device, count, variant):
    scene = make_scene_from_boxes([[0, 0, 80, 24]], grid=ak.Grid([(1, count)], [8]), predictions="equal")
    scene = with_outputs(scene, boxes=torch.tensor([1.0, 1, 70, 20]).repeat(1, count, 1))
    assignment, values = run_method("paa", scene, device, topk=10, variant=variant)
    assert_finite(values)
    assert assignment.matched[0].tolist() == [-1 if (count, variant) == (1, "mmdet") else 0] + [-1] * (
        count - 1
    )
    assert torch.equal(assignment.matched.cpu(), ORACLES["paa"](scene, topk=10, variant=variant).matched)


def test_every_backend_gives_the_result_of_the_torch_backend(name, device):
    scene = make_scene(2, "anchors", "integer", "high", "padding")
    with ak.ops.use_backend("torch"):
        expected = run_method(name, scene, min_positives=1)
    assert_same_run(run_method(name, scene, device, min_positives=1), expected, tolerance=1e-4)


def test_no_boolean_indexing_of_expanded_views(name):
    scene = make_scene(1, mask="random")
    with Recorder() as recorder:
        run_method(name, scene, min_positives=1)
    assert not recorder.has_masked_expanded_view


def test_memory_layout_does_not_change_the_result(name, device):
    scene = make_scene(1, mask="random")
    reverse = map_outputs(scene, lambda output: output.transpose(0, -1).contiguous().transpose(0, -1))
    sliced = map_outputs(scene, lambda output: torch.cat([output, output], -1)[..., : output.shape[-1]])
    for other in (replace(reverse, valid=scene.valid.T.contiguous().T), sliced):
        assert not other.predictions.logits.is_contiguous()
        assert_same_run(run_method(name, other, device), run_method(name, scene, device))


@pytest.mark.parametrize("counts", [(1,), (5, 0, 8)])
def test_inputs_are_never_modified(name, device, counts):
    scene = move_scene(make_scene(1, mask="random" if len(counts) > 1 else None, counts=counts), device)
    objects, grid = scene.objects, scene.priors
    inputs = [objects.boxes, objects.labels, objects.image, grid.points, grid.boxes, grid.prior_strides]
    inputs += [*get_outputs(scene).values(), *([] if scene.valid is None else [scene.valid])]
    before = [tensor.clone() for tensor in inputs]
    run_method(name, scene, device, min_positives=2)
    assert all(map(torch.equal, inputs, before))


@pytest.mark.slow(keep=MAIN_METHODS)
def test_repeated_scaled_backward_accumulates(name, device):
    scene = map_outputs(move_scene(make_scene(1), device), torch.Tensor.requires_grad_)
    loss = ak.create_loss(name, 3).to(device)
    _, expected = differentiate_loss(loss, scene)
    total = sum(loss(scene).values())
    (1024 * total).backward(retain_graph=True)
    (-24 * total).backward()
    actual = {
        key: output.grad / 1000 for key, output in get_outputs(scene).items() if output.grad is not None
    }
    assert_same_values([actual], [{key: expected[key] for key in actual}])


def test_same_terms_without_gradient(name, device):
    scene, loss = move_scene(make_scene(1), device), ak.create_loss(name, 3).to(device)
    with torch.inference_mode():  # first, so that tables built here must serve training too
        terms = loss(scene)
    assert_same_values([terms], differentiate_loss(loss, scene)[:1])


def test_ota_in_float32_matches_float64_with_excess_supply(monkeypatch):
    """A device without float64 solves in float32, where Sinkhorn's factors soon overflow."""
    scene, assigner = make_scene(counts=(60, 40)), ak.create_assigner("ota", k=40)
    expected = len(assigner(scene).pairs)
    for module in ("assignkit.ops", "assignkit.ops.solvers"):
        monkeypatch.setattr(f"{module}.to_float64", torch.Tensor.float)
    assert len(assigner(scene).pairs) == pytest.approx(expected, rel=0.05)
    assert expected > 100
