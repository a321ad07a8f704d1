"""Prediction speed on a directory against YOLO11n, and the peak memory of a tiled 12,000 px image.

python benchmarks/predict.py RUN IMAGES [--parts speed memory]

Speed excludes start-up: each side predicts the directory once before it is timed, and neither writes files.
YOLO11n has random weights, so almost none of its boxes reach NMS, which is its fastest case.
"""

import argparse
import resource
import subprocess
import sys
import tempfile
from pathlib import Path
from time import perf_counter, process_time

from PIL import Image

LARGE_IMAGE_SIDE, TILE_SIZE, REPEAT_COUNT = 12_000, 640, 3


def measure_speed(run_directory, images):
    import torch
    from ultralytics import YOLO

    import assignkit as ak
    from assignkit.data.images import find_images
    from assignkit.runs.device import keep_freed_memory

    keep_freed_memory()  # as the command does; here it applies to both sides
    run, yolo, image_count = ak.load(run_directory, "cpu"), YOLO("yolo11n.yaml"), len(find_images(images))
    size, thread_count = run.config.inference_size, torch.get_num_threads()
    predictors = {
        "assignkit": lambda: ak.predict(run, images, quiet=True),
        "YOLO11n": lambda: list(yolo.predict(images, imgsz=size, device="cpu", stream=True, verbose=False)),
    }
    for predict in predictors.values():
        predict()
    torch.set_num_threads(thread_count)  # Ultralytics changes it when it selects its device.
    durations = {name: [] for name in predictors}
    for _ in range(REPEAT_COUNT):
        for name, predict in predictors.items():
            wall_start, cpu_start = perf_counter(), process_time()
            predict()
            durations[name].append((perf_counter() - wall_start, process_time() - cpu_start))
    print(f"| {size} px, {thread_count} threads | ms per image | CPU ms per image |\n|---|--:|--:|")
    for name, samples in durations.items():
        wall_ms, cpu_ms = (1000 * min(column) / image_count for column in zip(*samples, strict=True))
        print(f"| {name} | {wall_ms:.1f} | {cpu_ms:.1f} |", flush=True)


def measure_memory(run_directory, images):
    with tempfile.TemporaryDirectory() as directory:
        path, photo = Path(directory, "large.jpg"), Image.open(min(Path(images).glob("*.jpg")))
        canvas = Image.new("RGB", (LARGE_IMAGE_SIDE, LARGE_IMAGE_SIDE))
        for left in range(0, LARGE_IMAGE_SIDE, photo.width):
            for top in range(0, LARGE_IMAGE_SIDE, photo.height):
                canvas.paste(photo, (left, top))
        canvas.save(path)
        del canvas
        arguments = [
            "predict",
            run_directory,
            path,
            "--tile",
            str(TILE_SIZE),
            "--out",
            Path(directory, "out"),
        ]
        start = perf_counter()
        subprocess.run([sys.executable, "-m", "assignkit", *arguments], check=True)
    peak_gb = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 / 1e9  # Linux reports KiB.
    print(
        f"{LARGE_IMAGE_SIDE} px in tiles of {TILE_SIZE}: {peak_gb:.2f} GB at peak, {perf_counter() - start:.0f} s"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("run")
    parser.add_argument("images", help="a directory of JPEG files")
    parser.add_argument("--parts", nargs="+", choices=["speed", "memory"], default=["speed", "memory"])
    arguments = parser.parse_args()
    # First, because a child's peak includes the memory of its parent at the fork.
    if "memory" in arguments.parts:
        measure_memory(arguments.run, arguments.images)
    if "speed" in arguments.parts:
        measure_speed(arguments.run, arguments.images)


if __name__ == "__main__":
    main()
