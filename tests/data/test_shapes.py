import numpy as np
import pytest
from scipy.ndimage import binary_dilation

from assignkit.data import read_dataset
from assignkit.data.images import read_image
from assignkit.data.shapes import draw_dataset
from assignkit.errors import InputError


def test_boxes_are_tight_and_hold_everything_drawn(tmp_path):
    dataset = read_dataset(draw_dataset(tmp_path, train=8, val=2))
    assert (dataset.classes, dataset.notes) == (["ring", "crescent", "bar", "dot", "disc"], [])
    assert (len(dataset.split("val")), set(dataset.split("train").labels)) == (2, {0, 1, 2, 3, 4})
    for sample in dataset.split("train"):
        bright = np.asarray(read_image(sample.path)).max(axis=2)
        in_box = np.zeros(sample.size, bool)
        for x1, y1, x2, y2 in sample.boxes.astype(int):
            in_box[y1:y2, x1:x2] = True
            inside = bright[y1:y2, x1:x2]
            assert min(edge.max() for edge in (inside[0], inside[-1], inside[:, 0], inside[:, -1])) > 120
        assert bright[~binary_dilation(in_box, iterations=2)].max() < 150


def test_images_depend_only_on_seed(tmp_path):
    def draw_first_image(name, seed):
        directory = draw_dataset(tmp_path / name, train=1, val=1, size=64, seed=seed)
        return (directory / "train" / "00001.jpg").read_bytes()

    assert draw_first_image("a", 0) == draw_first_image("b", 0) != draw_first_image("c", 1)


def test_too_small_size_raises(tmp_path):
    with pytest.raises(InputError, match="size=16"):
        draw_dataset(tmp_path, size=16)
