import pytest
import torch

import assignkit as ak


@pytest.mark.parametrize("min_positives", [0, 1])
def test_a_box_that_every_prediction_misses_learns_only_with_min_positives(min_positives):
    grid = ak.Grid([(8, 8)], [8])
    objects = ak.Objects(torch.tensor([[8.0, 8, 40, 40]]), torch.tensor([0]), torch.tensor([0]), 1)
    boxes = (grid.boxes[None] + 100).requires_grad_()
    scene = ak.Scene(objects, grid, ak.Predictions(torch.zeros(1, 64, 1), boxes, torch.zeros(1, 64)))
    ak.create_loss("paa", 1, min_positives=min_positives)(scene)["bbox"].backward()
    assert bool(boxes.grad.any()) == bool(min_positives)
