"""Matching queries, which lie on no grid."""

from dataclasses import replace

import pytest
import torch

import assignkit as ak
from assignkit.methods import Loss
from assignkit.methods.hungarian import Hungarian
from tests.methods.comparison import assert_like_oracle, assert_same_assignment
from tests.reference import assert_relative
from tests.scenes import make_scene, map_outputs, with_outputs


def query_scene(seed, queries, softmax=False, counts=(5, 0, 8)):
    """A padded batch, each image with its own size."""
    scene = make_scene(seed, predictions="shuffled", counts=counts)
    sizes = torch.tensor([[128, 160], [100, 160], [128, 90]])
    scene = map_outputs(replace(scene, priors=None, image_size=sizes), lambda output: output[:, :queries])
    logits = torch.cat([scene.predictions.logits, scene.predictions.objectness[..., None]], 2)
    return with_outputs(scene, logits=logits, softmax=True) if softmax else scene


@pytest.mark.parametrize("softmax", [False, True])
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("queries", [6, 60])
@pytest.mark.parametrize(
    "options", [{}, {"repeat": 2}, {"groups": 3}, {"groups": 2, "repeat": 3, "no_object": 0.5}], ids=str
)
def test_equals_the_oracle(options, queries, masked, softmax):
    for seed in range(2):
        scene = query_scene(seed, queries, softmax)
        valid = torch.rand(scene.shape, generator=torch.Generator().manual_seed(seed)) < 0.7
        assert_like_oracle("hungarian", replace(scene, valid=valid if masked else None), **options)


@pytest.mark.parametrize("softmax", [False, True])
@pytest.mark.parametrize("options", [{}, {"groups": 2, "repeat": 2}], ids=str)
def test_layers_equal_single_calls(options, softmax):
    first = query_scene(0, 40, softmax)
    scenes = [replace(first, predictions=query_scene(seed, 40, softmax).predictions) for seed in range(4)]
    loss = ak.create_loss("hungarian", 3, **options)
    for scene, assignment, terms in zip(scenes, loss.method.layers(scenes), loss.layers(scenes), strict=True):
        assert_same_assignment(assignment, loss.method(scene))
        for key, term in loss(scene).items():
            assert_relative(terms[key], term)


@pytest.mark.parametrize("field", ["image_size", "valid", "predictions"])
def test_layers_with_equal_objects_may_differ_in_other_fields(field):
    first, assigner = query_scene(0, 40), Hungarian()
    values = {
        "image_size": (1, 9000),
        "valid": (torch.arange(40) % 2 == 0).expand(3, -1),
        "predictions": query_scene(0, 40, softmax=True).predictions,
    }
    scenes = [first, replace(first, **{field: values[field]})]
    for scene, assignment in zip(scenes, assigner.layers(scenes), strict=True):
        assert_same_assignment(assignment, assigner(scene))


def test_layers_may_differ_in_queries_and_objects():
    scenes = [query_scene(0, 40), query_scene(1, 40, counts=(0, 0, 0)), query_scene(2, 6, softmax=True)]
    loss = ak.create_loss("hungarian", 3, min_positives=1)
    for scene, terms in zip(scenes, loss.layers(scenes), strict=True):
        for key, term in loss(scene).items():
            assert_relative(terms[key], term)


def test_layers_follow_a_subclass():
    class Backwards(Hungarian):
        def assign(self, scene):
            return super().assign(with_outputs(scene, logits=-100 * scene.predicted.logits))

        def compute_loss_terms(self, positives):
            return {"slots": positives.pairs.slot.sum()}

    scene, loss = query_scene(0, 40), Loss(Backwards(), 3)
    assert loss.layers([scene]) == [loss(scene)] != [{"slots": Hungarian()(scene).pairs.slot.sum()}]


def test_layers_without_objects():
    assignments = ak.create_assigner("hungarian").layers([query_scene(0, 5, counts=(0, 0, 0))] * 2)
    assert [assignment.matched.unique().tolist() for assignment in assignments] == [[-1], [-1]]


def test_more_objects_than_queries():
    assignment = ak.create_assigner("hungarian")(query_scene(0, 3, counts=(5, 0, 0)))
    assert len(assignment.matched[0].unique()) == 3
    assert assignment.matched[0].min() >= 0
    assert assignment.unassigned.sum() == 2


def test_groups_must_divide_the_queries():
    with pytest.raises(ak.InputError, match="groups"):
        ak.create_assigner("hungarian", groups=4)(query_scene(0, 10))


def test_image_size_is_required():
    with pytest.raises(ak.InputError, match="image_size"):
        ak.create_assigner("hungarian")(replace(query_scene(0, 10), image_size=None))
