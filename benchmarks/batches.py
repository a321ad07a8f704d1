"""The batches that are timed: the peers' workloads, real boxes, and extremes that nothing was tuned to."""

from dataclasses import dataclass, replace
from types import SimpleNamespace

import numpy as np
import torch
import workloads as synthetic

import assignkit as ak

STANDARD = ["coco", "yolo", "crowd", "lvis", "dense", "coco-boxes", "wider-boxes", "detr", "detr-crowd"]


@dataclass(frozen=True)
class Extreme:
    batch: int = 2
    side: int = 640
    classes: int = 20
    objects: int = 10  # in each image
    median_side: float = 60
    spread: float = 1.0  # of the sides' logarithms
    mode: str = "mid"

    def create_spec(self, *, queries):
        """Return the workload. With `queries`, it has 300 queries in each of six layers."""
        size, sides = (self.side, self.side), (self.median_side, self.spread)
        query_fields = (300, 6) if queries else ()
        return synthetic.Spec(
            self.batch, size, (8, 16, 32), self.classes, self.objects, 0, *sides, *query_fields
        )


EXTREMES = {
    "least": Extreme(batch=1, side=320, classes=1, objects=1),
    "small": Extreme(batch=1, side=320, objects=7, median_side=40),
    "batch-1": Extreme(batch=1, classes=80, objects=7),
    "batch-64": Extreme(batch=64, side=320, objects=7, median_side=40),
    "1536px": Extreme(batch=1, side=1536, objects=20, median_side=150),
    "1203-classes": Extreme(batch=1, side=320, classes=1203, median_side=40),
    "no-objects": Extreme(batch=4, objects=0),
    "5000-objects": Extreme(batch=1, side=384, classes=1, objects=5000, median_side=12, spread=0.5),
    "filling": Extreme(objects=20, median_side=10_000),
    "untrained": Extreme(objects=100, median_side=30, mode="init"),
    "shuffled": Extreme(objects=100, median_side=30, mode="shuffled"),
}


def load_real_boxes(workload, shared, seed):
    """Return a workload's spec, and the annotated boxes and labels of as many real images, scaled to fit it."""
    directory, images = shared / "data" / "boxes_only", []
    if workload == "coco-boxes":
        spec = synthetic.WORKLOADS["coco"]
        for line in (directory / "coco_val2017.txt").read_text().splitlines():
            images.append(np.array([box.split(",") for box in line.split()[1:]], dtype=np.float32))
    else:
        spec = replace(synthetic.WORKLOADS["crowd"], batch=16)
        dataset = ak.read_dataset(directory / "wider_face_val_bbx_gt.txt", images=False)
        for split in dataset.splits.values():
            images += [np.pad(split[i].boxes, ((0, 0), (0, 1))) for i in range(len(split))]
    images = [rows[(rows[:, 2:4] > rows[:, :2]).all(1)] for rows in images if len(rows)]
    selected = [torch.tensor(images[i]) for i in np.random.default_rng(seed).choice(len(images), spec.batch)]
    height, width = spec.image_size
    scale = 1.67 if workload == "coco-boxes" else 1.0  # 480 px to 800
    boxes = [
        rows[:, :4] * min(scale, width / rows[:, 2].max(), height / rows[:, 3].max()) for rows in selected
    ]
    image = torch.repeat_interleave(torch.tensor([len(rows) for rows in selected]))
    return spec, (torch.cat(boxes), torch.cat(selected)[:, 4].long(), image)


def orient_batch(batch, seed):
    """Rotate each object by a random angle, and each predicted box by that of the nearest object, with noise."""
    generator, device = torch.Generator().manual_seed(seed), batch.gt_boxes.device
    boxes, predicted = (ak.ops.to_oriented(x).cpu() for x in (batch.gt_boxes, batch.pred_boxes))
    boxes[:, 4] = torch.pi * (torch.rand(len(boxes), generator=generator) - 0.25)
    predicted[..., 4] = 0.1 * torch.randn(predicted.shape[:2], generator=generator)
    for image in batch.gt_image.unique().tolist():
        rows = boxes[batch.gt_image.cpu() == image]
        predicted[image, :, 4] += rows[torch.cdist(predicted[image, :, :2], rows[:, :2]).argmin(1), 4]
    batch.gt_boxes, batch.pred_boxes = boxes.to(device), predicted.to(device)
    return batch


def make_batches(peer, workload, shared, seed, device):
    """Return one batch for each decoder layer, on the priors that the peer uses."""
    mode = "mid"
    if extreme := EXTREMES.get(workload):
        spec, mode = extreme.create_spec(queries=peer.layout is None), extreme.mode
        objects = synthetic.make_objects(spec, seed, [extreme.objects] * spec.batch)
    elif spec := synthetic.WORKLOADS.get(workload):
        objects = synthetic.make_objects(spec, seed)
    else:
        spec, objects = load_real_boxes(workload, shared, seed)
    layout, batches = peer.layout and peer.layout(spec.image_size, spec.strides), []
    for layer in range(spec.layers):
        batch = synthetic.Batch(spec.batch, spec.classes, spec.image_size, layout, *objects)
        if peer.predictions:
            synthetic.add_predictions(
                batch, "init" if mode == "init" else "mid", 1000 * seed + layer, spec.queries
            )
            if mode == "shuffled":
                order = torch.randperm(batch.logits.shape[1], generator=torch.Generator().manual_seed(seed))
                batch.pred_boxes = batch.pred_boxes[:, order]
        batches.append(batch)
    if layout:  # The property `anchor_strides` would build a tensor on the CPU in each call of a peer.
        properties = {name: getattr(layout, name) for name in ("level_sizes", "anchor_strides")}
        layout = SimpleNamespace(**vars(layout), **properties)
        for batch in batches:
            batch.layout = layout
    for holder in filter(None, [*batches, layout]):
        vars(holder).update({k: v.to(device) for k, v in vars(holder).items() if isinstance(v, torch.Tensor)})
    return batches
