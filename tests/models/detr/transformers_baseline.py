"""transformers' DETR losses and pipeline, as baselines for the tests and the benchmark."""

from types import SimpleNamespace

import torch
from PIL import Image
from torchvision.ops import box_convert

import assignkit as ak
from assignkit.models.detr.loss import DetrLoss
from assignkit.runs.run import Run
from assignkit.runs.run_directory import RunMetadata
from assignkit.training.defaults import resolve_config

CHECKPOINT = "facebook/detr-resnet-50"


class LossComparison:
    """Both losses on (layers, B, Q, C) logits and (layers, B, Q, 4) pixel boxes, each in its mask input form."""

    def __init__(self, objects, sizes, logits, boxes, *, softmax):
        from transformers.loss.loss_deformable_detr import DeformableDetrForObjectDetectionLoss
        from transformers.loss.loss_for_object_detection import ForObjectDetectionLoss

        self.objects, self.sizes, self.softmax = objects, sizes, softmax
        extent = sizes.flip(1).repeat(1, 2)
        self.logits = [layer.clone().requires_grad_() for layer in logits]
        self.boxes = [layer.clone().requires_grad_() for layer in boxes]
        relative = box_convert(boxes / extent[:, None], "xyxy", "cxcywh")
        self.relative = [layer.clone().requires_grad_() for layer in relative]
        targets = box_convert(objects.boxes / extent[objects.image], "xyxy", "cxcywh")
        rows = [objects.image == image for image in range(objects.batch_size)]
        self.labels = [{"class_labels": objects.labels[mask], "boxes": targets[mask]} for mask in rows]
        classes = logits.shape[3] - softmax
        # transformers fixes its class loss at weight 1, where Deformable DETR's paper has 2.
        self.loss = DetrLoss(ak.create_loss("hungarian", classes, class_weight=1), None)
        self.function = ForObjectDetectionLoss if softmax else DeformableDetrForObjectDetectionLoss
        self.config = SimpleNamespace(
            **dict(class_cost=1, bbox_cost=5, giou_cost=2, bbox_loss_coefficient=5, giou_loss_coefficient=2),
            **dict(eos_coefficient=0.1, focal_alpha=0.25, auxiliary_loss=True),
            num_labels=classes,
            decoder_layers=len(logits),
        )

    def compute_terms(self):
        layers = [ak.Predictions(*x, softmax=self.softmax) for x in zip(self.logits, self.boxes, strict=True)]
        scenes = {f"decoder.{i}": ak.Scene(self.objects, None, x, self.sizes) for i, x in enumerate(layers)}
        return self.loss.compute_stage_terms(scenes)

    def compute_baseline_outputs(self):
        logits, boxes = self.logits, self.relative
        return self.function(logits[-1], self.labels, "cpu", boxes[-1], self.config, logits, boxes)

    def compute_total(self):
        return torch.stack(list(self.compute_terms().values())).sum()

    def compute_baseline_total(self):
        return self.compute_baseline_outputs()[0]

    def compute_gradients(self, compute_total):
        """Return the total, and its gradients with respect to the logits, then the boxes in its mask format."""
        total = compute_total()
        gradients = torch.autograd.grad(total, self.logits + self.boxes + self.relative, allow_unused=True)
        return total.detach(), [gradient for gradient in gradients if gradient is not None]


def create_pretrained_run(dataset, **settings):
    """Return the checkpoint as a run on the dataset's classes, before any training."""
    metadata = RunMetadata(
        classes=tuple(dataset.classes),
        category_ids=tuple(dataset.category_ids),
        max_detections=100,
        counts={},
        split_seed=None,
    )
    run = Run.create(
        resolve_config({"model": "detr", "preset": "pretrained", **settings}), metadata, download=True
    )
    run.create_module_dict().eval()
    return run


@torch.no_grad()
def predict_with_transformers(files):
    """Return COCO results from transformers' processor, model and post-processing, one image at a time."""
    from transformers import AutoImageProcessor, DetrForObjectDetection

    processor = AutoImageProcessor.from_pretrained(CHECKPOINT)
    model, results = DetrForObjectDetection.from_pretrained(CHECKPOINT).eval(), []
    for image_id, file in files.items():
        image = Image.open(file).convert("RGB")
        outputs = model(**processor(images=image, return_tensors="pt"))
        (detections,) = processor.post_process_object_detection(outputs, 0.0, [image.size[::-1]])
        columns = box_convert(detections["boxes"], "xyxy", "xywh"), detections["scores"], detections["labels"]
        for box, score, label in zip(*(column.tolist() for column in columns), strict=True):
            results.append({"image_id": image_id, "category_id": label, "bbox": box, "score": score})
    return results
