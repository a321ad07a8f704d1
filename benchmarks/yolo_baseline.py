"""The validation AP that YOLO11n reaches from random weights in a given time, scored as our runs are.

python benchmarks/yolo_baseline.py DATA --minutes 10 [--oriented]

It uses Ultralytics' recipe, with settings that help on a small dataset and a CPU: all cores, cached images, an
optimizer step for each batch of 8, and no intermediate validation. Only its training is timed.
"""

import argparse
import os
import tempfile
from pathlib import Path

import numpy as np
import torch

import assignkit as ak
from assignkit.engine.metrics import coco_metrics


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--size", type=int, default=320)
    parser.add_argument("--oriented", action="store_true", help="train YOLO11n-OBB, and score by exact IoU")
    args = parser.parse_args()
    threads = torch.get_num_threads()
    os.environ["YOLO_OFFLINE"] = "true"
    from ultralytics import YOLO

    from assignkit.analysis.compare.yolo_training import write_yolo_dataset

    dataset = ak.read_dataset(args.data, oriented=args.oriented)
    model = YOLO("yolo11n-obb.yaml" if args.oriented else "yolo11n.yaml")
    model.add_callback(
        "on_train_start", lambda _: torch.set_num_threads(threads)
    )  # Ultralytics leaves one core unused.
    with tempfile.TemporaryDirectory() as directory:
        metrics = model.train(
            data=write_yolo_dataset(dataset, Path(directory)),
            project=directory,
            imgsz=args.size,
            time=args.minutes / 60,
            **{"batch": 8, "nbs": 8, "cache": "ram", "val": False, "plots": False, "device": "cpu"},
        )
        epochs, split, rows = model.trainer.epoch + 1, dataset.split("val"), []
        for index in range(len(split)):
            (prediction,) = model.predict(
                str(split.get_path(index)), imgsz=args.size, conf=0.001, verbose=False
            )
            boxes = (prediction.obb if args.oriented else prediction.boxes).data.double().numpy()
            rows.append(np.column_stack([np.full(len(boxes), split.ids[index]), boxes]))
    scores = coco_metrics(dataset, split, np.concatenate(rows))
    print("| epochs | AP | AP50 | AP by Ultralytics' evaluator | AP50 by it |\n|--:|--:|--:|--:|--:|")
    print(
        f"| {epochs} | {scores.ap:.3f} | {scores.ap50:.3f} | {metrics.box.map:.3f} | {metrics.box.map50:.3f} |"
    )


if __name__ == "__main__":
    main()
