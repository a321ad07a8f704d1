"""Compare the three label forms of HIT-UAV, and time the evaluation and the loader on oriented boxes.

python benchmarks/oriented_data.py ../shared/data/hit_uav_obb [--device cuda]
"""

import argparse
import shutil
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path

import hotcoco
import numpy as np
import torch

import assignkit as ak
from assignkit.data import Annotations, Dataset
from assignkit.data.augment import AugmentConfig
from assignkit.data.dataset import concatenate_splits
from assignkit.data.loader import TrainingBatches
from assignkit.engine.metrics import coco_metrics
from assignkit.engine.protocols import dota_metrics


def compare_forms(source: Path) -> None:
    """Print the IoU of the DOTA and YOLO-OBB boxes with roLabelImg's, which are the native labels."""
    splits = {}
    for name in ("rotate_xml", "labelTxt", "labels"):
        with tempfile.TemporaryDirectory() as directory:
            for path in (*source.glob("*/images"), *source.glob(f"*/{name}")):
                shutil.copytree(path, Path(directory) / path.relative_to(source))
            splits[name] = concatenate_splits(list(ak.read_dataset(directory, oriented=True).splits.values()))
    native = splits.pop("rotate_xml")
    hulls, limits = native.objects.hulls, native.sizes[native.objects.image_indices, ::-1]
    is_inside = (hulls[:, :2] >= 0).all(1) & (hulls[:, 2:] <= limits).all(1)
    for name, split in splits.items():
        iou = ak.ops.iou(torch.from_numpy(split.boxes), torch.from_numpy(native.boxes)).numpy()
        for title, part in (("inside the image", iou[is_inside]), ("across its border", iou[~is_inside])):
            print(f"{name}, {len(part)} boxes {title}: lowest IoU {part.min():.4f}, mean {part.mean():.4f}")


def measure_seconds(title: str, call: Callable[[], object]) -> None:
    start = time.process_time()
    result = call()
    print(f"{title}: {time.process_time() - start:.2f} s of CPU time ({result})")


def time_evaluation(dataset: Dataset, image_count: int = 20, object_count: int = 1000) -> None:
    """Score two jittered detections for each of many small objects of one class, on images of 1024 px."""
    rng, count = np.random.default_rng(0), image_count * object_count
    boxes = rng.uniform((0, 0, 15, 6, -1.5), (1024, 1024, 40, 15, 1.5), (count, 5))
    offsets, labels = np.arange(0, count + 1, object_count), np.zeros(count, np.int64)
    truth = Annotations(offsets, boxes, labels, labels.astype(np.uint8), np.full(count, np.nan))
    split = replace(dataset.split("train").take(np.arange(image_count)), objects=truth, truth=truth)
    ids = split.ids[truth.image_indices]
    rows = np.column_stack([ids, boxes, np.zeros(count), labels]).repeat(2, 0)
    rows[:, 1:6] += rng.normal(0, (1, 1, 1, 1, 0.05), (2 * count, 5))
    rows[:, 6] = rng.random(2 * count)

    def score_with_hotcoco() -> float:
        records = [
            {"image_id": int(r[0]), "category_id": 0, "obb": r[1:6], "score": r[6]} for r in rows.tolist()
        ]
        annotations = [
            {
                "id": index + 1,
                "image_id": int(ids[index]),
                "category_id": 0,
                "obb": box,
                "area": box[2] * box[3],
            }
            for index, box in enumerate(boxes.tolist())
        ]
        images = [{"id": image_id, "width": 1024, "height": 1024} for image_id in split.ids.tolist()]
        coco = hotcoco.COCO(
            {"images": images, "annotations": annotations, "categories": [{"id": 0, "name": "a"}]}
        )
        evaluator = hotcoco.COCOeval(coco, coco.load_res(records), "obb")
        evaluator.params.max_dets = [1, 10, 2 * object_count]
        evaluator.evaluate()
        evaluator.accumulate()
        return float(np.asarray((evaluator.eval or {})["precision"])[..., 0, -1].mean())

    measure_seconds("COCO AP", lambda: coco_metrics(dataset, split, rows, max_detections=2 * object_count).ap)
    measure_seconds("COCO AP by hotcoco", score_with_hotcoco)
    measure_seconds("DOTA AP", lambda: dota_metrics(dataset, split, rows)["DOTA"].ap)


def time_loader(source: Path, device: torch.device, batch_count: int = 50) -> None:
    """Print the time of a cached batch of 8 mosaics at 320 px. On a CPU, it is CPU time."""
    clock = time.process_time if device.type == "cpu" else time.perf_counter
    for oriented, rotation in ((False, 0), (True, 0), (True, 180)):
        split = ak.read_dataset(source, oriented=oriented).split("val")
        create_loader = partial(TrainingBatches, size=(320, 320), batch_size=8, seed=0, cache_bytes=1 << 30)
        loader = create_loader(split, AugmentConfig(rotation=rotation), device=device)
        batches = loader.iterate_batches(0, lambda _: 0)
        for batch in islice(batches, 10):
            batch.images.cpu()
        start = clock()
        for batch in islice(batches, batch_count):
            batch.images[0, 0, 0, 0].item()
        print(f"{oriented=}, {rotation=}: {(clock() - start) / batch_count * 1000:.1f} ms per batch")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--device", type=torch.device, default="cpu")
    arguments = parser.parse_args()
    time_loader(arguments.data, arguments.device)
    if arguments.device.type == "cpu":
        compare_forms(arguments.data)
        time_evaluation(ak.read_dataset(arguments.data, oriented=True))
