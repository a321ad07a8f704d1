import torch

import assignkit as ak


def test_dense_views_of_soft_assignment_show_pair_of_highest_weight():
    zeros = torch.zeros(3, dtype=torch.int64)
    scene = ak.Scene(ak.Objects(torch.tensor([[0.0, 0, 8, 8]] * 3), zeros, zeros, 1), ak.Grid([(1, 4)], [8]))
    pairs = ak.Pairs.from_indices(scene, torch.tensor([0, 1, 1, 0]), torch.tensor([0, 0, 1, 1]))
    weight = torch.tensor([0.25, 0.5, 0.75, 0.75])
    assignment = ak.Assignment(scene, pairs, weight, soft=True, ignored=torch.tensor([1, 3]))
    assert assignment.matched.tolist() == [[1, 0, -1, -2]]
    assert assignment.quality.tolist() == [[0.5, 0.75, 0, 0]]
    assert assignment.unassigned.tolist() == [False, False, True]
