import pickle
from copy import deepcopy

import pytest
import torch

import assignkit as ak
from assignkit.structures.compile_utils import resolve_handle

BOX = torch.tensor([[0.0, 0, 8, 8]])


def test_priors_are_ordered_by_level_row_column_and_anchor():
    anchors = torch.tensor([[[-1.0, -1, 1, 1], [-2, -2, 2, 2]]] * 2)
    grid = ak.Grid([(2, 2), (1, 1)], [(8, 10), 16], offset=0.5, anchors=anchors)
    assert grid.points[::2].tolist() == [[5, 4], [15, 4], [5, 12], [15, 12], [8, 8]]
    assert grid.boxes[2:4].tolist() == [[14, 3, 16, 5], [13, 2, 17, 6]]


@pytest.mark.parametrize("offset", [0, 0.5])
def test_from_anchors_recovers_grid(offset):
    anchors = ak.Anchors(scale=4, octaves=3, ratios=(0.5, 1, 2)).boxes([8, 16, 32])
    grid = ak.Grid([(5, 7), (1, 4), (1, 1)], [(7, 8), 16, 32], offset, anchors)
    actual = ak.Grid.from_anchors(grid.boxes, torch.tensor(grid.shapes))
    assert (actual.strides, actual.offset) == (grid.strides, offset)
    assert torch.equal(actual.boxes, grid.boxes)
    with pytest.raises(ak.InputError, match="do not form grids"):
        ak.Grid.from_anchors(grid.boxes.roll(9, 0), grid.shapes)


def test_default_anchors_are_squares_and_need_no_synchronization():
    grid = ak.Grid([(1, 2), (1, 1)], [8, 16])
    expected = [[-4, -4, 12, 12], [4, -4, 20, 12], [-16, -16, 32, 32]]
    assert grid.with_default_anchors((2, 3)).boxes.tolist() == expected
    assert grid.to("meta").with_default_anchors(4).boxes.shape == (3, 4)


@pytest.mark.parametrize("duplicate", [deepcopy, lambda grid: pickle.loads(pickle.dumps(grid))])
def test_copy_has_its_own_handle(duplicate):
    grid = ak.Grid([(2, 2)], [8])
    assert all(resolve_handle(x.handle) is x for x in (grid, duplicate(grid), grid.with_shapes([(3, 3)])))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([(2, 2)], [8, 16]), "one stride for each level"),
        (([(2, 2)], 8), "one stride for each level"),
        (([(2.5, 2)], [8]), "positive integers"),
        (([(2, 0)], [8]), "positive integers"),
        (([(2, 2), (1, 1)], [8, 16], 0.5, [BOX, BOX.repeat(2, 1)]), "same number"),
    ],
)
def test_invalid_grid_raises(arguments, message):
    with pytest.raises(ak.InputError, match=message):
        ak.Grid(*arguments)
