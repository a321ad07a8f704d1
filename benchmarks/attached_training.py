"""Train YOLO11n on BCCD from random weights with an attached method, until it passes a target AP50.

python benchmarks/attached_training.py --methods native simota autoassign

"native" is attached without a method, and "unattached" is plain Ultralytics.
"""

import argparse
import os
import tempfile
import time
from pathlib import Path

import torch

import assignkit as ak

DATA = Path(os.environ.get("ASSIGNKIT_SHARED", Path(__file__).resolve().parents[2] / "shared")) / "data"
SETTINGS = {
    "batch": 8,
    "nbs": 8,
    "optimizer": "AdamW",
    "lr0": 0.002,
    "warmup_epochs": 1,
    "warmup_bias_lr": 0,
    "mosaic": 0,
    "scale": 0.3,
    "flipud": 0.5,
    "translate": 0.5,
    "cache": "ram",
    "device": "cpu",
    "plots": False,
    "val": False,
    "save": False,
    "deterministic": False,
}


def train_yolo(method, args):
    """Return one row of the result table."""
    os.environ["YOLO_OFFLINE"] = "true"
    from ultralytics import YOLO

    from assignkit.analysis.compare.yolo_training import write_yolo_dataset

    def configure_cpu(trainer):
        torch.set_num_threads(args.threads)  # The trainer overrides OMP_NUM_THREADS.
        trainer.model.to(memory_format=torch.channels_last)

    def initialize_small_boxes(trainer):
        # By default every box starts 15 strides wide. Its IoU with a platelet weights the loss, and is then near 0.
        for branch in trainer.model.model[-1].cv2:
            branch[-1].bias.data.copy_(-0.9 * torch.arange(16.0).repeat(4))

    def crop_training_images(trainer):
        # Random crops keep the objects' size in pixels at a fraction of a step's cost. Validation sees whole images.
        trainer.train_loader.dataset.transforms[0][-1].size = args.crop_size, args.crop_size

    def schedule_validation(trainer):
        trainer.args.val = trainer.args.save = (trainer.epoch + 1) % 5 == 0

    def stop_at_target(trainer):
        if trainer.args.val:
            print("AP50 by class:", trainer.validator.metrics.box.ap50.round(3), flush=True)
            trainer.stop |= bool(trainer.metrics["metrics/mAP50(B)"] > args.target)
            trainer.stop |= trainer.epoch + 1 >= args.max_epochs

    model = YOLO("yolo11n.yaml")
    handle = None if method == "unattached" else ak.attach(model, None if method == "native" else method)
    model.add_callback("on_train_start", configure_cpu)
    model.add_callback("on_train_start", crop_training_images)
    if not args.default_boxes:
        model.add_callback("on_train_start", initialize_small_boxes)
    model.add_callback("on_train_epoch_start", schedule_validation)
    model.add_callback("on_fit_epoch_end", stop_at_target)
    start = time.process_time()
    with tempfile.TemporaryDirectory() as directory:
        data = write_yolo_dataset(ak.read_dataset(DATA / "bccd"), Path(directory))
        boxes = model.train(
            data=data, epochs=args.epochs, imgsz=args.image_size, project=directory, **SETTINGS
        ).box
    minutes, epochs = (time.process_time() - start) / 60, model.trainer.epoch + 1
    unassigned = f"{handle.unassigned / handle.objects:.1%}" if handle else ""
    scores = " | ".join(f"{score:.3f}" for score in (boxes.map, boxes.map50, boxes.ap50[0]))
    return f"| {method} | {epochs} | {scores} | {unassigned} | {minutes:.1f} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--methods", nargs="+", default=["native", "simota", "autoassign"])
    parser.add_argument("--epochs", type=int, default=50, help="length of the learning rate schedule")
    parser.add_argument(
        "--max-epochs", type=int, default=50, help="stop at the first validation from this epoch"
    )
    parser.add_argument("--image-size", type=int, default=320)
    parser.add_argument("--crop-size", type=int, default=160, help="side of the training crops, in pixels")
    parser.add_argument("--default-boxes", action="store_true", help="keep the framework's initial box size")
    parser.add_argument("--target", type=float, default=0.8, help="stop at this validation AP50")
    parser.add_argument("--threads", type=int, default=1)
    args = parser.parse_args()
    for method in args.methods:
        print(
            "| Method | Epochs | AP | AP50 | Platelets, AP50 | Unassigned | CPU minutes |",
            train_yolo(method, args),
            sep="\n",
        )


if __name__ == "__main__":
    main()
