"""Time and memory on a generated COCO file of Objects365's size, and on a fraction of it. Linux only.

python benchmarks/scale.py DIRECTORY --fraction 1     # writes 1.9 GB into DIRECTORY, once
"""

import argparse
import json
import multiprocessing
import os
import re
from itertools import islice
from pathlib import Path
from time import perf_counter, process_time

import numpy as np
from PIL import Image

from assignkit.data import read_dataset

IMAGES, BOXES, CLASSES, VALIDATION, DETECTIONS = 600_000, 10_000_000, 365, 30_000, 100
CHUNK_SIZE = 50_000


def generate_dataset(root, fraction):
    """Write a COCO file with unsorted full-precision boxes. The images are hard links to a few files."""
    rng, count, total = np.random.default_rng(0), round(IMAGES * fraction), round(BOXES * fraction)
    images = [
        {"id": 3 * n, "file_name": f"obj365_{n:012}.jpg", "height": 512, "width": 683} for n in range(count)
    ]
    (root / "train").mkdir(parents=True)
    for n, image in enumerate(images):
        if n % CHUNK_SIZE:
            os.link(
                root / "train" / images[n - n % CHUNK_SIZE]["file_name"], root / "train" / image["file_name"]
            )
        else:
            Image.new("RGB", (683, 512)).save(root / "train" / image["file_name"])
    record_suffixes = [
        json.dumps({"bbox": box, "area": box[2] * box[3], "category_id": n % CLASSES, "iscrowd": 0})[1:]
        for n, box in enumerate(rng.uniform(2, 250, (CHUNK_SIZE, 4)).tolist())
    ]
    categories = [{"id": n, "name": f"class {n}"} for n in range(CLASSES)]
    with (root / "train.json").open("w") as file:
        file.write(f'{{"images": {json.dumps(images)}, "annotations": [')
        for start in range(0, total, CHUNK_SIZE):
            image_ids = (3 * rng.integers(count, size=min(CHUNK_SIZE, total - start))).tolist()
            records = (
                f'{{"id": {start + n}, "image_id": {image_id}, {record_suffixes[n]}'
                for n, image_id in enumerate(image_ids)
            )
            file.write((", " if start else "") + ", ".join(records))
        file.write(f'], "categories": {json.dumps(categories)}}}')


def read_gigabytes(field, file="status", process="self"):
    return int(re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{process}/{file}").read_text())[1]) * 1024 / 1e9


def measure_call(title, function):
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak resident size.
    before, start, cpu_start = read_gigabytes("VmRSS"), perf_counter(), process_time()
    result = function()
    seconds = f"{perf_counter() - start:.1f} s ({process_time() - cpu_start:.1f} s of CPU time)"
    print(f"{title}: {seconds}, peak {read_gigabytes('VmHWM'):.2f} GB, from {before:.2f} GB")
    return result


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--fraction", type=float, default=1)
    arguments = parser.parse_args()
    root = arguments.directory / f"fraction-{arguments.fraction:g}"
    if not root.exists():
        generate_dataset(root, arguments.fraction)
    dataset = measure_call(
        f"Open {(root / 'train.json').stat().st_size / 1e9:.2f} GB", lambda: read_dataset(root)
    )

    # Imported late, so that torch's memory is not in the measurement above.
    from assignkit.data.augment import AugmentConfig
    from assignkit.data.loader import TrainingBatches
    from assignkit.engine.metrics import coco_metrics

    loader = TrainingBatches(dataset.split("train"), AugmentConfig(), size=(320, 320), batch_size=4, seed=0)
    batches = loader.iterate_batches(0, lambda _: 0, workers=1)
    for _ in islice(batches, 30):
        (worker,) = multiprocessing.active_children()
    print(
        f"A loader worker's own memory: {read_gigabytes('Private_Dirty', 'smaps_rollup', worker.pid):.2f} GB"
    )
    batches.close()

    split = dataset.split("all").take(np.arange(round(VALIDATION * arguments.fraction)))
    rng = np.random.default_rng(1)
    object_rows = rng.integers(len(split.labels), size=DETECTIONS * len(split))
    labels = np.where(
        rng.random(len(object_rows)) < 0.3,
        split.labels[object_rows],
        rng.integers(CLASSES, size=len(object_rows)),
    )
    boxes = split.boxes[object_rows] + rng.normal(0, 3, (len(object_rows), 1))
    rows = np.column_stack(
        [split.ids[split.objects.image_indices[object_rows]], boxes, rng.random(len(object_rows)), labels]
    )
    measure_call(f"Score {len(rows):,} detections", lambda: coco_metrics(dataset, split, rows))


if __name__ == "__main__":
    main()
