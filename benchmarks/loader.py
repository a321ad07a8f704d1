"""The cost of loading a training batch, and of one validation pass.

python benchmarks/loader.py DATA --device cuda --size 640 --batch 16 --workers 12
"""

import argparse
from collections.abc import Callable
from functools import partial
from time import perf_counter

import torch
from torch.profiler import ProfilerActivity, profile

from assignkit.data import Dataset, read_dataset
from assignkit.data.augment import AugmentConfig
from assignkit.data.loader import TrainingBatches
from assignkit.engine.metrics import coco_metrics
from assignkit.evaluation.split_detection import detect_split
from assignkit.runs.device import keep_freed_memory
from assignkit.runs.run import Run
from assignkit.runs.run_directory import RunMetadata
from assignkit.training.defaults import resolve_config
from assignkit.training.validation import Validator

CACHE_BYTES = 2 << 30


def print_time(name: str, function: Callable[[], object], device: torch.device, count: int = 1) -> None:
    """Print the mean wall time of `count` calls, including the device work that they enqueue."""
    start = perf_counter()
    for _ in range(count):
        function()
    if device.type == "cuda":
        torch.cuda.synchronize()
    print(f"{name:<52} {(perf_counter() - start) * 1000 / count:8.1f} ms", flush=True)


def measure_training(dataset: Dataset, arguments: argparse.Namespace, cache_bytes: int) -> None:
    device, size = arguments.device, (arguments.size, arguments.size)
    options = {"batch_size": arguments.batch, "seed": 0, "cache_bytes": cache_bytes, "device": device}
    loader = TrainingBatches(dataset.split("train"), AugmentConfig(), size=size, **options)
    load_batch = partial(next, loader.iterate_batches(0, lambda _: 0, arguments.workers))
    name = "Cached" if cache_bytes else "Uncached"
    print_time(f"{name}: first batch", load_batch, device)
    print_time(f"{name}: batch in the first two epochs", load_batch, device, 2 * loader.steps_per_epoch)
    print_time(f"{name}: batch afterwards", load_batch, device, 2 * loader.steps_per_epoch)
    if device.type == "cuda" and cache_bytes:
        with profile(activities=[ProfilerActivity.CUDA]) as profiler:
            print_time(f"{name}: batch under the profiler", load_batch, device, 10)
        kernel_ms = sum(event.self_device_time_total for event in profiler.key_averages()) / 10_000
        print(f"{f'{name}: sum of the kernel times of a batch':<52} {kernel_ms:8.1f} ms")


def measure_validation(dataset: Dataset, arguments: argparse.Namespace) -> None:
    """Every candidate of an untrained model passes `min_score=0`, which is the slowest case for NMS."""
    device, split = arguments.device, dataset.split("val")
    settings = {"size": arguments.size, "batch_size": arguments.batch, "detect.min_score": 0}
    classes = {"classes": tuple(dataset.classes), "category_ids": tuple(dataset.category_ids)}
    metadata = RunMetadata(**classes, max_detections=100, counts={}, split_seed=None)
    run = Run.create(resolve_config(settings), metadata, download=False)
    run.model.to(device).eval()
    validator = Validator(split, 100, cache_bytes=CACHE_BYTES)
    print_time(f"Validation of {len(split)} images: first pass", partial(validator.detect, run), device)
    print_time("Validation: later pass", partial(validator.detect, run), device, 3)
    results = detect_split(run, split, 100)
    print_time("Validation: pass without cache", partial(detect_split, run, split, 100), device)
    print_time("Validation: COCO metrics", partial(coco_metrics, dataset, split, results), device, 3)


def main() -> None:
    parser = argparse.ArgumentParser(metadata=__doc__)
    parser.add_argument("data")
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--size", type=int, default=640)
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--workers", type=int, default=0)
    arguments = parser.parse_args()
    keep_freed_memory()
    dataset = read_dataset(arguments.data)
    torch.zeros(1, device=arguments.device)  # creates the CUDA context outside the measurements
    measure_training(dataset, arguments, CACHE_BYTES)
    measure_validation(dataset, arguments)
    measure_training(dataset, arguments, 0)


if __name__ == "__main__":
    main()
