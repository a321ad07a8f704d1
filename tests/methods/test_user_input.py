"""In-place edits, pickling, other default dtypes, and user-defined methods that break the contract."""

import copy
import pickle
from dataclasses import replace

import pytest
import torch

import assignkit as ak
from assignkit.methods.registry import METHODS
from assignkit.structures import Negatives
from tests.methods.comparison import assert_same_run, assert_same_values, differentiate_loss, run_method
from tests.scenes import make_scene, with_ignore_regions


def rebuild_objects(scene):
    objects = scene.objects
    return replace(scene, objects=ak.Objects(objects.boxes, objects.labels, objects.image, 3, objects.ignore))


EDITS = {
    "scale": lambda objects: objects.boxes.mul_(0.5),
    "replace": lambda objects: setattr(objects, "boxes", objects.boxes + 9),
    "remove area": lambda objects: objects.boxes[1].zero_(),
    "move to another image": lambda objects: objects.image.fill_(1),
    "ignore": lambda objects: objects.ignore[:5].fill_(True),
}


@pytest.mark.parametrize("name", ["autoassign", "fcos", "hungarian", "tal"])
@pytest.mark.parametrize("edit", EDITS)
def test_in_place_edit_updates_assignment_and_loss(name, edit):
    scene = with_ignore_regions(make_scene(1))
    for _ in range(2):
        run_method(name, scene)
        EDITS[edit](scene.objects)
        loss = ak.create_loss(name, 3)
        assert loss(scene) == loss(rebuild_objects(scene))
        assert_same_run(run_method(name, scene), run_method(name, rebuild_objects(scene)))


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda objects: objects.labels.fill_(3), "out of range"),
        (lambda objects: objects.boxes.neg_(), "inverted"),
    ],
)
def test_invalid_in_place_edit_raises_on_every_call(edit, message):
    with torch.inference_mode():
        scene = make_scene(1)
        edit(scene.objects)
        for _ in range(2):
            with pytest.raises(ak.InputError, match=message):
                ak.create_assigner("tal")(scene)


def test_objects_do_not_share_memory_with_their_arguments():
    boxes, zeros = torch.tensor([[0.0, 0, 8, 8]]), torch.tensor([0])
    objects = ak.Objects(boxes, zeros, zeros, 1)
    boxes.numpy()[:] = 0
    assert objects.boxes.tolist() == [[0, 0, 8, 8]]


def test_assignment_can_be_pickled_and_copied(name):
    assignment = ak.create_assigner(name, min_positives=1)(with_ignore_regions(make_scene(1)))
    for restored in (pickle.loads(pickle.dumps(assignment)), copy.deepcopy(assignment)):
        assert torch.equal(restored.matched, assignment.matched)
        assert torch.equal(restored.quality, assignment.quality)
        torch.testing.assert_close(restored.negatives or (), assignment.negatives or ())


def test_assignment_with_a_lambda_can_be_pickled():
    assignment = ak.create_assigner("fcos")(make_scene(1))
    assignment = assignment.replace(find_negatives=lambda: Negatives(torch.tensor([4]), torch.tensor([0.5])))
    assert pickle.loads(pickle.dumps(assignment)).negatives.entry.tolist() == [4]


@pytest.fixture
def restore_default_dtype():
    yield
    torch.set_default_dtype(torch.float32)


CHOICES = [(name, None) for name in ak.list_methods()] + [("fcos", x) for x in ("focal", "ohem", "varifocal")]


@pytest.mark.usefixtures("restore_default_dtype")
@pytest.mark.parametrize(("name", "weighting"), CHOICES)
def test_float64_default_dtype_does_not_change_the_loss(name, weighting):
    scene = with_ignore_regions(make_scene(1, mask="random"))
    expected = differentiate_loss(ak.create_loss(name, 3, weighting=weighting, min_positives=2), scene)
    torch.set_default_dtype(torch.float64)
    grid = ak.Grid(scene.grid.shapes, scene.grid.strides, scene.grid.offset)
    scene = replace(rebuild_objects(scene), priors=grid)
    loss = ak.create_loss(name, 3, weighting=weighting, min_positives=2)
    assert_same_values(differentiate_loss(loss, scene), expected)
    assert loss.assign(scene).quality.dtype == torch.float32


@pytest.fixture
def register(monkeypatch):
    monkeypatch.setattr(METHODS, "entries", dict(METHODS.entries))
    return ak.register


@pytest.mark.parametrize("min_positives", [0, 1])
def test_hard_method_that_returns_prior_twice_raises_input_error(register, min_positives):
    @register("duplicate-prior")
    class DuplicatePrior(ak.Assigner):
        def assign(self, scene):
            return ak.Assignment(
                scene,
                ak.Pairs.from_indices(scene, torch.tensor([0, 1]), torch.tensor([28, 28])),
                torch.ones(2),
            )

    for method in (
        ak.create_assigner("duplicate-prior", min_positives=min_positives),
        ak.create_loss("duplicate-prior", 3, min_positives=min_positives),
    ):
        with pytest.raises(ak.InputError, match="prior 28 of image 0"):
            method(make_scene(1))


@pytest.mark.parametrize("branch", ["objectness", "quality"])
def test_declared_branch_without_a_loss_raises_input_error(register, branch):
    @register("untrained-branch")
    class UntrainedBranch(ak.Assigner):
        head = ak.Head(branch=branch, score="product")

        def assign(self, scene):
            return ak.create_assigner("fcos").assign(scene)

    @register("trained-branch")
    class TrainedBranch(UntrainedBranch):
        def compute_loss_terms(self, positives):
            return positives.create_centerness_terms(1.0)

    assert "centerness" in ak.create_loss("trained-branch", 3)(make_scene(1))
    with pytest.raises(ak.InputError, match=f"Predictions.{branch}"):
        ak.create_loss("untrained-branch", 3)
