import pytest
import torch

import assignkit as ak

OBJECTS = ak.Objects(torch.tensor([[0.0, 0, 8, 8]]), torch.tensor([0]), torch.tensor([0]), 1)
GRID = ak.Grid([(2, 2)], [8])


def test_replace_changes_only_the_copy():
    scene = ak.Scene(OBJECTS, GRID, image_size=(16, 16), progress=0.5)
    assert scene.shape == (1, 4)
    replaced = scene.replace(priors=ak.Grid([(3, 3)], [8]))
    assert (replaced.shape, replaced.image_size, replaced.progress) == ((1, 9), (16, 16), 0.5)
    assert scene.priors is GRID


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"priors": None}, "both are None"),
        ({"priors": GRID, "image_size": (0, 0)}, "positive"),
        ({"priors": GRID, "progress": 3}, "between 0 and 1"),
    ],
)
def test_invalid_scene_raises(arguments, message):
    with pytest.raises(ak.InputError, match=message):
        ak.Scene(OBJECTS, **arguments)


def test_predictions_of_different_shapes_raise():
    with pytest.raises(ak.InputError, match=r"\(1, 4, 4\), got \(1, 5, 4\)"):
        ak.Predictions(torch.zeros(1, 4, 2), torch.zeros(1, 5, 4))
