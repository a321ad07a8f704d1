"""torchvision's RetinaNet, FCOS, Faster R-CNN and Mask R-CNN."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torchvision.ops import batched_nms

from assignkit.data import Dataset
from assignkit.inference.frameworks.base import FrameworkDetector, NetworkInput, copy_network, ensure_attached
from assignkit.inference.layout import Layout
from assignkit.models.config import DetectConfig
from assignkit.models.detections import Detections


def wrap_model(model: Any) -> "TorchvisionDetector":
    """Return the detector of `model`, which stays unchanged."""
    network = copy_network(model)
    ensure_attached(network)  # Rejects an unsupported model before its attributes are read.
    return TorchvisionDetector(network)


class TorchvisionDetector(FrameworkDetector):
    """The model resizes images itself. `size` is its `min_size`, and `max_size` scales with it."""

    def __init__(self, network: Any) -> None:
        self._is_two_stage = hasattr(network, "roi_heads")
        if self._is_two_stage:
            num_classes = network.roi_heads.box_predictor.cls_score.out_features
            network.roi_heads.mask_roi_pool = None  # Only boxes are analyzed.
        else:
            num_classes = network.head.classification_head.num_classes
        super().__init__(network, None, network.transform.min_size[-1], None, num_classes)
        self._max_size_ratio = network.transform.max_size / self.size
        self._nms_iou = self._postprocessor.nms_thresh
        self.default_config = DetectConfig(min_score=self._postprocessor.score_thresh)
        # The model returns its candidates, and `detect_image` applies its NMS.
        self._postprocessor.nms_thresh, self._postprocessor.detections_per_img = 1.0, sys.maxsize

    @property
    def _postprocessor(self) -> Any:
        return self.network.roi_heads if self._is_two_stage else self.network

    def get_nms_iou(self, config: DetectConfig) -> float:
        return self._nms_iou if config.nms_iou is None else config.nms_iou

    def infer_labels(self, dataset: Dataset) -> Sequence[int] | None:
        """Label 0 is usually background. A model with more labels uses the category ids, as COCO's weights do."""
        category_ids, class_count = dataset.category_ids, len(dataset.classes)
        if self.num_classes == class_count + 1:
            return range(1, class_count + 1)
        if self.num_classes == class_count:
            return None if self._is_two_stage else range(class_count)
        return category_ids if min(category_ids) > 0 and max(category_ids) < self.num_classes else None

    def _configure_transform(self) -> Any:
        transform = self.network.transform
        transform.min_size, transform.max_size = (self.size,), round(self.size * self._max_size_ratio)
        return transform

    def compute_layout(self, height: int, width: int) -> Layout:
        images, _ = self._configure_transform()([torch.empty(3, height, width, device="meta")])
        return Layout(images.image_sizes[0], (0, 0), tuple(images.tensors.shape[2:]))

    def preprocess(self, image: Tensor) -> NetworkInput:
        self._configure_transform()
        size = image.shape[1], image.shape[2]
        return NetworkInput(image[None] / 255, Layout(size, (0, 0), size))

    def run_loss(self, pixels: Tensor, boxes: Tensor, labels: Tensor) -> None:
        network = self.network
        modules = [network, network.rpn, network.roi_heads] if self._is_two_stage else [network]
        try:
            for module in modules:  # Not their children, so that normalization layers stay in eval mode.
                module.training = True
            network(list(pixels), [{"boxes": boxes, "labels": labels}])
        finally:
            network.eval()

    def detect_image(self, image: Tensor, config: DetectConfig, max_detections: int) -> Detections:
        self._postprocessor.score_thresh = config.min_score
        (output,) = self.network(list(self.preprocess(image).pixels))
        candidates = Detections(output["boxes"], output["scores"], output["labels"])
        nms_iou = self.get_nms_iou(config)
        kept = batched_nms(candidates.boxes, candidates.scores, candidates.labels, nms_iou)[:max_detections]
        return replace(candidates[kept], candidates=candidates)
