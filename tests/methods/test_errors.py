"""Bad input gets one message that names the cause."""

from dataclasses import fields, replace

import pytest
import torch

import assignkit as ak
from tests.methods.comparison import assert_same_assignment
from tests.scenes import make_scene, make_scene_from_boxes, map_outputs, move_scene, with_outputs

STATIC_ASSIGNERS = [name for name in ak.list_methods() if not ak.create_assigner(name).requires_predictions]


@pytest.mark.parametrize(
    ("method", "options", "message"),
    [
        ("simoat", {}, "'simoat'.*Did you mean 'simota'"),
        ("atss", {"top_k": 3}, "'top_k'.*Did you mean 'topk'"),
        ("atss", {"topk": 0}, "topk cannot be 0"),
        ("atss", {"topk": 2.5}, "topk cannot be 2.5"),
        ("atss:topk", {}, "key=value"),
        ("fcos", {"radius": -1}, "radius cannot be -1"),
        ("fcos", {"radius": float("inf")}, "radius cannot be inf"),
        ("maxiou", {"low_quality": "mmdte"}, "Did you mean 'mmdet'"),
        ("maxiou", {"low": 0.6, "high": 0.5}, "low"),
        ("autoassign:prior=fixd", {}, "Did you mean 'fixed'"),
    ],
)
def test_invalid_name_option_or_value_raises(method, options, message):
    with pytest.raises(ak.InputError, match=message):
        ak.create_assigner(method, **options)
    with pytest.raises(ak.InputError, match=message):
        ak.create_loss(method, 3, **options)


def test_every_option_is_checked(name):
    for option in fields(ak.create_assigner(name)):
        for value in ("many", -1, float("nan")):
            with pytest.raises(ak.InputError, match=option.name):
                ak.create_assigner(name, **{option.name: value})


def test_options_in_the_name_equal_keywords():
    assert ak.create_assigner("fcos:radius=none,closed=false") == ak.create_assigner(
        "fcos", radius=None, closed=False
    )


def test_inverted_box_raises():
    with pytest.raises(ak.InputError, match=r"box format is \(x1, y1, x2, y2\)"):
        make_scene_from_boxes([[50, 10, 20, 30]])


def test_boxes_of_another_length_raise():
    with pytest.raises(ak.InputError, match=r"Objects.boxes.*4.*6"):
        ak.Objects(torch.ones(2, 6), torch.zeros(2).long(), torch.zeros(2).long(), 1)
    scene = make_scene()
    with pytest.raises(ak.InputError, match=r"Objects.boxes has 4 .*Predictions.boxes has 5"):
        with_outputs(scene, boxes=torch.ones(*scene.shape, 5))


def test_label_out_of_range_raises(device):
    with pytest.raises(ak.InputError, match=r"Label 3 .* 0 to 2"):
        move_scene(make_scene_from_boxes([[10, 10, 50, 50]], labels=[3]), device)


def test_shape_that_does_not_match_the_grid_raises():
    scene = make_scene()
    with pytest.raises(ak.InputError, match=r"420.*419"):
        map_outputs(scene, lambda output: output[:, 1:])
    with pytest.raises(ak.InputError, match=r"Scene\.valid"):
        replace(scene, valid=torch.ones(420, dtype=torch.bool))


def test_wrong_class_count_raises(name):
    with pytest.raises(ak.InputError, match=r"5 classes.* 3"):
        ak.create_loss(name, 5)(make_scene())


def test_argument_that_is_no_scene_raises(name):
    for method in (ak.create_assigner(name), ak.create_loss(name, 3)):
        with pytest.raises(ak.InputError, match="Scene"):
            method(make_scene().objects)


def test_missing_predictions_raise_if_required(name):
    scene, assigner = make_scene(), ak.create_assigner(name, min_positives=1)
    if name in STATIC_ASSIGNERS:
        assert_same_assignment(assigner(replace(scene, predictions=None)), assigner(scene))
    else:
        with pytest.raises(ak.InputError, match="predictions"):
            assigner(replace(scene, predictions=None))


@pytest.mark.parametrize("name", ["atss", "fcos", "ota", "paa", "simota"])
def test_missing_branch_raises(name):
    with pytest.raises(ak.InputError, match=r"objectness|quality"):
        ak.create_loss(name, 3)(with_outputs(make_scene(), objectness=None))


@pytest.mark.parametrize("name", sorted(set(ak.list_methods()) - {"hungarian", "maxiou", "maxiou-loss"}))
def test_missing_grid_raises(name):
    with pytest.raises(ak.InputError, match="Grid"):
        ak.create_assigner(name)(replace(make_scene(), priors=None))


@pytest.mark.parametrize("name", sorted(set(ak.list_methods()) - {"hungarian", *STATIC_ASSIGNERS}))
def test_softmax_scores_are_not_read_as_sigmoids(name):
    with pytest.raises(ak.InputError, match="softmax"):
        ak.create_assigner(name)(with_outputs(make_scene_from_boxes([[10, 10, 50, 50]]), softmax=True))


def test_options_override_training_defaults():
    assert ak.create_assigner("maxiou-loss").threshold == 1
    trained = ak.create_method("maxiou-loss").assigner
    assert (trained.threshold, trained.min_positives) == (0.2, 1)
    given = ak.create_method("maxiou-loss:threshold=0.7", min_positives=0).assigner
    assert (given.threshold, given.min_positives) == (0.7, 0)
