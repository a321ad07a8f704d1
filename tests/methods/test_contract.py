"""What every method promises about objects and priors, on every device that is present."""

from dataclasses import replace

import pytest
import torch

import assignkit as ak
from tests.methods.comparison import (
    SOFT,
    assert_finite,
    assert_like_oracle,
    assert_same_run,
    assert_same_values,
    get_pair_weights,
    run_method,
)
from tests.methods.recording import Recorder
from tests.scenes import (
    get_outputs,
    make_grid,
    make_predictions,
    make_scene,
    make_scene_from_boxes,
    map_outputs,
    move_scene,
    select_image,
    with_outputs,
)
from tests.slow import MAIN_METHODS

ONE_TO_ONE = ("hungarian", "poto")
BOX = [30.5, 20.5, 90.5, 100.5]


@pytest.fixture(scope="module")
def crowd():
    """Enough objects that a chunk, or the list of all pairs inside boxes, is well below the full matrix."""
    return make_scene(layout="large", counts=(600, 0, 0, 1))


@pytest.mark.large
@pytest.mark.slow(keep=MAIN_METHODS)
def test_crowded_image_is_never_one_matrix(name, device, crowd, set_chunk_size):
    assigner, scene = ak.create_assigner(name), move_scene(crowd, device)
    unchunked = assigner(scene)
    set_chunk_size(1 << 15)
    with Recorder() as recorder:
        matched = assigner(scene).matched
    assert matched.device.type == device
    assert torch.equal(matched, unchunked.matched)
    assert (~unchunked.unassigned[-100:]).sum() > 30
    if name not in ONE_TO_ONE and device == "cpu":  # Their solver needs the image's full matrix
        assert recorder.largest < 600 * scene.shape[1] / 2


@pytest.mark.large
def test_result_does_not_depend_on_other_images(name, device):
    scene = make_scene(predictions="high", counts=(6, 300))
    alone, rows = select_image(scene, 0), (scene.objects.image == 0).nonzero()[:, 0]
    together, alone = (ak.create_assigner(name)(move_scene(s, device)) for s in (scene, alone))
    matched = alone.matched[0].cpu()
    assert torch.equal(
        together.matched[0].cpu(), torch.where(matched >= 0, rows[matched.clamp(min=0)], matched)
    )
    torch.testing.assert_close(together.quality[0], alone.quality[0])


@pytest.mark.parametrize("min_positives", [0, 1])
def test_batch_without_objects_has_only_a_background_loss(name, device, min_positives):
    scene = make_scene(counts=(0, 0))
    assignment, (terms, gradients) = run_method(name, scene, device, min_positives=min_positives)
    assert assignment.matched.unique().tolist() == [-1]
    assert assignment.quality.count_nonzero() == len(assignment.unassigned) == 0
    assert terms.keys() == run_method(name, make_scene())[1][0].keys()
    assert all(terms[key] == 0 for key in terms.keys() & {"bbox", "l1", "giou", "pos", "positive_bag"})
    assert sum(terms.values()) > 0
    assert gradients["boxes"].count_nonzero() == 0
    assert_finite((terms, gradients))
    assert_like_oracle(name, scene)


def test_batch_without_objects_keeps_every_input_in_the_graph(name, device):
    def find_outputs_with_gradient(counts):
        scene = map_outputs(move_scene(make_scene(counts=counts), device), torch.Tensor.requires_grad_)
        loss = ak.create_loss(name, 3).to(device)
        sum(loss(scene).values()).backward()
        assert all(parameter.grad is not None for parameter in loss.parameters())
        return {key for key, output in get_outputs(scene).items() if output.grad is not None}

    assert find_outputs_with_gradient((0, 0)) == find_outputs_with_gradient((3, 2)) >= {"logits", "boxes"}


@pytest.mark.parametrize("min_positives", [0, 2])
def test_k_above_the_prior_count_matches_oracle(name, device, min_positives):
    scene = make_scene_from_boxes([[1, 2, 15, 14], [3, 3, 13, 16]], grid=ak.Grid([(2, 2)], [8]))
    assignment, values = run_method(name, scene, device, min_positives=min_positives)
    assert_finite(values)
    assert assignment.positives.max() <= 4
    if not min_positives:
        assert_like_oracle(name, scene)


def test_object_far_from_every_prior_matches_oracle(name, device):
    assignment, values = run_method(name, make_scene_from_boxes([[2000, 2000, 2040, 2040]]), device)
    assert_finite(values)
    # One-to-one methods and RFLA always match; OTA's step 5 gives every object a prior.
    assert assignment.unassigned.tolist() == [name not in (*ONE_TO_ONE, "ota", "rfla")]
    assert_like_oracle(name, make_scene_from_boxes([[2000, 2000, 2040, 2040], BOX]))


def test_conflict_never_goes_to_a_distant_object(name, device):
    scene = make_scene_from_boxes([[120, 90, 150, 120], [20, 20, 52, 52], [21, 21, 53, 53]])
    scene = with_outputs(scene, boxes=scene.predictions.boxes + 1000)  # every predicted IoU is 0
    assignment, values = run_method(name, scene, device)
    assert_finite(values)
    if name != "hungarian":
        corner = (scene.priors.points < 64).all(1)
        assert 0 not in assignment.matched[0, corner]


@pytest.mark.parametrize("predictions", ["equal", "learning"])
def test_identical_boxes_follow_the_tie_rule(name, device, predictions):
    """The earlier wins, except in mmdet's low-quality match and RFLA, and in Hungarian matching, which serves both."""
    scene = make_scene_from_boxes([BOX, BOX], predictions=predictions)
    options = {"low_quality": "torchvision"} if name.startswith(("maxiou", "nwd")) else {}
    actual = run_method(name, scene, device, **options)
    assert set(actual[0].matched.unique().tolist()) - {-1, -2} == {
        "hungarian": {0, 1},
        "poto": {0, 1},
        "rfla": {1},
    }.get(name, {0})
    assert_same_run(actual, run_method(name, scene, device, **options))
    if name != "poto":  # The backends' solvers may return different ones of its optimal matchings.
        assert_same_run(actual, run_method(name, scene, **options), tolerance=1e-4)


@pytest.mark.parametrize("name", sorted(set(ak.list_methods()) - {*ONE_TO_ONE, "rfla"}))
@pytest.mark.large
def test_duplicate_with_higher_index_gets_no_prior(name, device):
    """A kernel that rounds by an element's index in its tensor would break these ties at random."""
    options = {"low_quality": "torchvision"} if name.startswith(("maxiou", "nwd")) else {}
    assigner, grid = ak.create_assigner(name, **options), ak.Grid([(3, 3)], [32])
    for shift in range(40):
        box = [1.3 + shift / 7, 2.9, 93.1, 94.7 - shift / 3]
        scene = make_scene_from_boxes([box] * (2 + shift % 4), grid=grid, predictions="learning", seed=shift)
        assert assigner(move_scene(scene, device)).matched.max() <= 0, shift


@pytest.mark.parametrize("min_positives", [0, 1])
def test_box_without_area_is_left_out_and_counted(name, device, min_positives):
    scene = make_scene_from_boxes([BOX, [10, 10, 10, 30]])
    actual = run_method(name, scene, device, min_positives=min_positives)
    assert scene.objects.num_flat == 1
    assert actual[0].unassigned.tolist() == [False, True]
    assert_same_run(
        actual, run_method(name, make_scene_from_boxes([BOX]), device, min_positives=min_positives)
    )


@pytest.mark.parametrize("min_positives", [0, 1])
def test_ignore_region_is_excluded_from_the_loss(name, device, min_positives):
    scene = make_scene_from_boxes([[0, 0, 64, 64]], labels=[-1], ignore=[True])
    inside = (scene.priors.points < 64).all(1)
    assignment, (terms, gradients) = run_method(name, scene, device, min_positives=min_positives)
    assert torch.equal(assignment.matched[0].cpu(), torch.where(inside, -2, -1))
    assert assignment.unassigned.tolist() == [False]
    assert all(gradients[key][0, inside].count_nonzero() == 0 for key in get_outputs(scene))
    raised = with_outputs(scene, logits=scene.predictions.logits + 9 * inside[:, None])
    assert_same_values(run_method(name, raised, device, min_positives=min_positives)[1], (terms, gradients))
    assert sum(terms.values()) > 0


@pytest.mark.parametrize("min_positives", [0, 2])
@pytest.mark.parametrize("mask", ["padding", "random"])
def test_invalid_priors_are_never_read(name, device, mask, min_positives):
    scene = make_scene(3, mask=mask)
    actual, valid = run_method(name, scene, device, min_positives=min_positives), scene.valid
    assert actual[0].matched.cpu()[~valid].unique().tolist() == [-2]
    assert valid.flatten()[actual[0].pairs.slot.cpu()].all()
    assert all(actual[1][1][key].cpu()[~valid].count_nonzero() == 0 for key in get_outputs(scene))
    other = get_outputs(make_scene(3, predictions="shuffled"))
    mixed = {
        key: value.clone().index_put((~valid,), other[key][~valid])
        for key, value in get_outputs(scene).items()
    }
    assert_same_run(
        run_method(name, with_outputs(scene, **mixed), device, min_positives=min_positives), actual
    )


@pytest.mark.parametrize("min_positives", [0, 1])
@pytest.mark.parametrize("images", [[0], [0, 1]])
@pytest.mark.slow(keep=MAIN_METHODS)
def test_image_without_a_valid_prior_has_no_positive(name, device, images, min_positives):
    scene = make_scene(counts=(3, 4))
    valid = torch.ones(scene.shape, dtype=torch.bool).index_fill(0, torch.tensor(images), False)
    assignment, values = run_method(name, replace(scene, valid=valid), device, min_positives=min_positives)
    assert assignment.matched[images].unique().tolist() == [-2]
    assert assignment.unassigned[scene.objects.image == 0].all()
    assert_finite(values)


def test_dense_views_agree_with_the_pairs(name, device):
    assignment = ak.create_assigner(name)(move_scene(make_scene(1), device))
    members, matched = get_pair_weights(assignment) >= 0, assignment.matched.cpu()
    assert (matched.dtype, assignment.quality.dtype) == (torch.int64, torch.float32)
    assert torch.equal(assignment.unassigned.cpu(), ~members.any(1))
    assert not assignment.quality.requires_grad
    assert assignment.quality.cpu()[matched < 0].count_nonzero() == 0
    assert 0 <= assignment.quality.min() <= assignment.quality.max() <= 1 + 1e-6
    if name not in SOFT:
        assert torch.equal(assignment.positives.cpu(), matched[matched >= 0].bincount(minlength=len(members)))


def test_object_order_does_not_matter_without_ties(name, device):
    grid, size = make_grid("plain", 0.5)
    boxes = torch.tensor([BOX, [70.2, 9.1, 150.3, 61.7], [11.3, 71.9, 47.1, 118.2], [50.7, 40.3, 99.9, 88.1]])
    labels, image, order = torch.tensor([0, 1, 2, 1]), torch.tensor([0, 0, 1, 1]), torch.tensor([3, 1, 2, 0])
    objects = ak.Objects(boxes, labels, image, 2)
    scene = ak.Scene(objects, grid, make_predictions(0, objects, grid), size, progress=0.7)
    actual = run_method(
        name, replace(scene, objects=ak.Objects(boxes[order], labels[order], image[order], 2)), device
    )
    expected = run_method(name, scene, device)
    torch.testing.assert_close(get_pair_weights(actual[0]), get_pair_weights(expected[0])[order])
    assert_same_values(actual[1], expected[1])
