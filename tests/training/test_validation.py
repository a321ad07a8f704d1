import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from assignkit.data import read_dataset
from assignkit.errors import InputError
from assignkit.evaluation.split_detection import detect_split
from assignkit.runs.run import load
from assignkit.training.validation import Validator

CUDA = pytest.param(
    "cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
)


@pytest.fixture
def split(blocks, tmp_path):
    """Eight images, whose padded sizes alternate."""
    for index, path in enumerate(sorted(blocks.glob("val/*.png"))):
        with Image.open(path) as image:
            image.resize((128, 40) if index % 2 else image.size).save(tmp_path / path.name)
        (tmp_path / f"{path.stem}.txt").write_text("0 0.5 0.5 0.2 0.2")
    return read_dataset(tmp_path).split("all")


@pytest.mark.parametrize("device", ["cpu", CUDA])
@pytest.mark.parametrize("cache_bytes", [0, 50_000, 1 << 20])
def test_validator_matches_detect_split(trained, split, cache_bytes, device):
    run = load(trained.run, device)
    expected = detect_split(run, split, 3).rows
    validator = Validator(split, 3, cache_bytes=cache_bytes)
    first_rows = validator.detect(run).rows
    assert np.array_equal(validator.detect(run).rows, first_rows)
    assert len(first_rows) and np.array_equal(first_rows[:, 0], expected[:, 0])
    # On CUDA the batch size selects the convolution kernels, which changes the rounding in half precision.
    assert first_rows[:, 5] == pytest.approx(expected[:, 5], abs=0.02)
    if device == "cpu":
        assert first_rows == pytest.approx(expected, abs=1e-3)


def test_validator_decodes_cached_images_once(trained, split, tmp_path):
    run = load(trained.run, "cpu")
    cached, partly_cached = (Validator(split, 100, cache_bytes=size) for size in (1 << 20, 50_000))
    expected = cached.detect(run).rows
    assert np.array_equal(partly_cached.detect(run).rows, expected)
    shutil.rmtree(tmp_path)
    assert np.array_equal(cached.detect(run).rows, expected)
    with pytest.raises(InputError, match="cannot read this image"):
        partly_cached.detect(run)
