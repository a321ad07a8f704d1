import pytest
import torch

from assignkit.models.box_coder import DistanceBoxCoder
from assignkit.structures import Grid, Head
from tests.models.dense_models import create_network_config


def test_exp_distances_can_predict_a_box_beside_the_point():
    grid, coder = Grid([(1, 1)], [8]), DistanceBoxCoder(create_network_config(strides=(8,)), Head())
    box, _ = coder((torch.tensor([[[1.0, 2.0, 3.0, 2.0]]]) / 16).log(), grid)
    assert box.flatten().tolist() == pytest.approx([7, 2, 11, 6])  # the point is (4, 4)
    assert coder(torch.tensor([[[-1e4, 1e4, -1e4, 1e4]]]), grid)[0].isfinite().all()


def test_relu_distances_start_eight_strides_wide():
    coder = DistanceBoxCoder(create_network_config(strides=(8,), distances="relu"), Head())
    box, _ = coder(torch.tensor([[[coder.bias, -1.0, coder.bias, 0.5]]]), Grid([(1, 1)], [8]))
    assert box.flatten().tolist() == [-28, 4, 36, 8]
