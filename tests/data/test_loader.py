from itertools import islice

import numpy as np
import pytest
import torch
from PIL import Image

from assignkit.data import loader as loader_module, read_dataset
from assignkit.data.augment import PADDING, AugmentConfig
from assignkit.data.loader import TrainingBatches
from assignkit.data.sampler import BatchRequest, BatchSampler
from assignkit.errors import InputError

NO_AUGMENTATION = AugmentConfig(mosaic=0, scale=(1, 1), flip=0, color=0)


@pytest.fixture
def split(tmp_path):
    """Image i is gray 10 i with one box of class i. Even images are landscape, odd ones portrait."""
    for part, count in [("train", 8), ("val", 1)]:
        for kind in ("images", "labels"):
            (tmp_path / part / kind).mkdir(parents=True)
        for i in range(count):
            Image.new("RGB", (50, 128) if i % 2 else (128, 50), (10 * i,) * 3).save(
                tmp_path / part / f"images/{i}.png"
            )
            (tmp_path / part / f"labels/{i}.txt").write_text(f"{i} 0.5 0.5 0.5 0.5")
    (tmp_path / "data.yaml").write_text(
        "train: train/images\nval: val/images\nnames: [a, b, c, d, e, f, g, h]"
    )
    return read_dataset(tmp_path).split("train")


def load_batches(split, count, config=NO_AUGMENTATION, step=0, workers=0, **options):
    loader = TrainingBatches(split, config, **{"size": (64, 64), "batch_size": 2, "seed": 0} | options)
    return list(islice(loader.iterate_batches(step, lambda step: step / 8, workers), count))


def get_labels(batches):
    return [label for batch in batches for label in batch.objects.labels.tolist()]


def are_batches_equal(a, b):
    pairs = zip(a, b, strict=True)
    return all(
        torch.equal(x.images, y.images) and torch.equal(x.objects.boxes, y.objects.boxes) for x, y in pairs
    )


def test_epoch_has_each_image_once_grouped_by_orientation(split):
    stream = load_batches(split, 8)
    assert sorted(get_labels(stream[:4])) == sorted(get_labels(stream[4:])) == list(range(8))
    assert get_labels(stream[:4]) != get_labels(stream[4:])
    wide = next(batch for batch in stream if batch.objects.labels[0] % 2 == 0)
    assert wide.images.shape == (2, 3, 32, 64) and wide.image_size.tolist() == [[25, 64]] * 2
    assert wide.objects.boxes.tolist() == [[16, 6.25, 48, 18.75]] * 2
    assert wide.images[:, 0, 24, 0].tolist() == (10 * wide.objects.labels).tolist()
    assert (wide.images[:, :, 25:] == PADDING).all()


def test_batches_depend_only_on_seed_and_step(split):
    options = {"config": AugmentConfig(), "size": (64, 128)}
    stream = load_batches(split, 8, **options)
    assert are_batches_equal(stream[3:], load_batches(split, 5, step=3, **options))
    assert are_batches_equal(stream, load_batches(split, 8, workers=1, cache_bytes=60_000, **options))
    assert not are_batches_equal(stream, load_batches(split, 8, seed=1, **options))


def test_each_batch_draws_a_size(split):
    assert {int(batch.image_size.max()) for batch in load_batches(split, 24, size=(64, 128))} == {64, 96, 128}


def test_mosaic_stops_at_mosaic_until(split):
    stream = load_batches(split, 8, AugmentConfig(mosaic_until=0.5, color=0), size=(256, 256))
    assert any(len(batch.images[0].unique()) > 2 for batch in stream[:4])
    assert all(len(image.unique()) <= 2 for batch in stream[4:] for image in batch.images)


def test_tiles_favour_rare_classes_and_not_crowded_images(split):
    directory = split.get_path(0).parents[2]
    for i, rows in enumerate(["0 0.5 0.5 1 1\n" * 9, *["0 0.5 0.5 1 1"] * 3, "1 0.5 0.5 1 1", "", "", ""]):
        (directory / f"train/labels/{i}.txt").write_text(rows)
    options = {"size": (32, 32), "max_size": None, "batch_size": 2, "seed": 0, "rank": 0, "processes": 1}
    sampler = BatchSampler(read_dataset(directory).split("train"), AugmentConfig(focus=1), **options)
    requests = (BatchRequest(4 * epoch, [7], 32, use_mosaic=True) for epoch in range(600))
    indices = [tile.image_index for request in requests for tile in sampler.sample_batch(request)[0][0].tiles]
    assert np.bincount(indices) == pytest.approx([300, 300, 300, 300, 600, 0, 0, 600], rel=0.15)


def test_processes_divide_each_batch(split):
    global_batches = load_batches(split, 2, batch_size=4)
    parts = [load_batches(split, 2, batch_size=4, rank=rank, processes=2) for rank in range(2)]
    assert [get_labels(part) for part in parts] == [
        get_labels(global_batches)[0::2],
        get_labels(global_batches)[1::2],
    ]
    with pytest.raises(InputError, match="cannot divide evenly"):
        load_batches(split, 1, batch_size=3, processes=2)


def test_batch_larger_than_the_split_shrinks(split):
    assert sorted(get_labels(load_batches(split, 1, batch_size=64))) == list(range(8))


@pytest.mark.parametrize("workers", [0, 1])
def test_corrupt_image_raises_without_worker_traceback(split, workers):
    split.get_path(5).write_bytes(b"broken")
    with pytest.raises(InputError, match=r"^\S*5\.png: not an image"):
        load_batches(split, 4, workers=workers)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("cache_bytes", [30_000, 1 << 20], ids=["partial", "full"])
def test_batches_do_not_depend_on_cache_or_workers(split, cache_bytes, workers):
    options = {"size": (64, 64), "batch_size": 2, "seed": 0}
    expected = load_batches(split, 10, AugmentConfig())
    loader = TrainingBatches(split, AugmentConfig(), cache_bytes=cache_bytes, **options)
    for step in (0, 5):  # The second stream starts with a filled cache.
        assert are_batches_equal(
            islice(loader.iterate_batches(step, lambda step: step / 8, workers), 5), expected[step : step + 5]
        )


def test_cached_images_are_decoded_once_and_on_demand(split, monkeypatch):
    paths, read_resized = [], loader_module.read_resized

    def record_path(path, *arguments):
        paths.append(path)
        return read_resized(path, *arguments)

    monkeypatch.setattr(loader_module, "read_resized", record_path)
    loader = TrainingBatches(split, NO_AUGMENTATION, size=(64, 64), batch_size=2, seed=0, cache_bytes=1 << 20)
    stream = loader.iterate_batches(0, lambda _: 0)
    next(stream)
    assert len(paths) == 2
    list(islice(stream, 11))
    assert len(paths) == len(set(paths)) == 8


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("cache", ["device", "cpu", "none"])
def test_cuda_batches_match_cpu_batches_without_synchronization(split, monkeypatch, cache, workers):
    if cache == "cpu":
        monkeypatch.setattr(loader_module, "fits_on_device", lambda *_: False)
    options = {"config": AugmentConfig(), "size": (64, 128), "cache_bytes": 0 if cache == "none" else 60_000}
    expected = load_batches(split, 10, **options)
    torch.cuda.set_sync_debug_mode("error")
    try:
        actual = load_batches(split, 10, workers=workers, device=torch.device("cuda"), **options)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    for on_cuda, on_cpu in zip(actual, expected, strict=True):
        assert on_cuda.images.is_cuda and on_cuda.images.is_contiguous(memory_format=torch.channels_last)
        assert torch.equal(on_cuda.objects.boxes, on_cpu.objects.boxes)
        assert (on_cuda.images.cpu().int() - on_cpu.images).abs().max() <= 2
