"""POTO on cases that can be checked by hand."""

import pytest
import torch

import assignkit as ak

GRID = ak.Grid([(8, 10)], [8])


def assign_boxes(boxes, predicted_boxes=None, valid=None):
    """Assign objects of one class, with equal scores at all priors."""
    zeros = torch.zeros(len(boxes), dtype=torch.int64)
    objects = ak.Objects(torch.tensor(boxes, dtype=torch.float32), zeros, zeros, 1)
    predicted_boxes = GRID.boxes if predicted_boxes is None else predicted_boxes
    predictions = ak.Predictions(torch.zeros(1, len(GRID), 1), predicted_boxes[None])
    return ak.create_assigner("poto")(ak.Scene(objects, GRID, predictions, valid=valid))


def test_matching_is_optimal_where_a_greedy_choice_is_not():
    # Both objects prefer prior 22, at (20, 20). It is the only point inside the second one.
    predicted_boxes = GRID.boxes.clone()
    predicted_boxes[22], predicted_boxes[23] = torch.tensor([[14.0, 14, 30, 26], [16, 14, 30, 26]])
    assert assign_boxes([[14, 14, 30, 26], [14, 14, 26, 26]], predicted_boxes).pairs.prior.tolist() == [
        23,
        22,
    ]


def test_object_without_an_interior_point_gets_the_nearest_point():
    assert assign_boxes([[37, 29, 39, 31]]).pairs.prior.tolist() == [34]


def test_object_that_no_prediction_overlaps_gets_the_nearest_interior_point():
    assert assign_boxes([[21, 13, 55, 47]], GRID.boxes + 500).pairs.prior.tolist() == [34]


@pytest.mark.parametrize(("valid_count", "expected_count"), [(80, 12), (5, 5), (0, 0)])
def test_identical_objects_get_one_prior_each_while_valid_priors_remain(valid_count, expected_count):
    assignment = assign_boxes([[10, 10, 70, 60]] * 12, valid=torch.arange(80)[None] < valid_count)
    assert assignment.positives.sum() == (assignment.positives == 1).sum() == expected_count
    assert (assignment.pairs.prior < valid_count).all()
