"""transformers' DETR models."""

from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING
from transformers.utils import IMAGE_PROCESSOR_NAME

from assignkit.errors import InputError
from assignkit.inference.frameworks.base import (
    FrameworkDetector,
    NetworkInput,
    copy_network,
    normalize_boxes,
    restore_boxes,
)
from assignkit.inference.layout import Layout
from assignkit.models.config import DetectConfig
from assignkit.models.detections import Detections

_OFFLINE: dict[str, Any] = {"local_files_only": True, "trust_remote_code": False}


def load_detector(path: Path) -> "TransformersDetector":
    """Return the detector of a directory that `save_pretrained` wrote. No code in it is run."""
    try:
        network = transformers.AutoModelForObjectDetection.from_pretrained(path, **_OFFLINE)
    except Exception as error:  # transformers reports a bad directory with many exception types.
        reason = " ".join(str(error).split())[:300]
        raise InputError(f"{path} is not a loadable transformers detector: {reason}") from None
    return TransformersDetector(network.float(), path.absolute())


def wrap_model(model: Any) -> "TransformersDetector":
    """Return the detector of `model`, or of a `Trainer`'s model, which stays unchanged."""
    if isinstance(model, transformers.PreTrainedModel):
        return TransformersDetector(copy_network(model).float(), None)
    return TransformersDetector(copy_network(model.model).float(), None, model.processing_class)


def _load_processor(network: Any) -> Any:
    """Return the image processor that was saved with `network`, or else the default one of its architecture."""
    source = network.name_or_path
    if source and transformers.utils.cached_file(
        source, IMAGE_PROCESSOR_NAME, local_files_only=True, _raise_exceptions_for_missing_entries=False
    ):
        return transformers.AutoImageProcessor.from_pretrained(source, **_OFFLINE)
    if type(network.config) not in IMAGE_PROCESSOR_MAPPING:
        raise InputError(f"The {type(network).__name__} has no image processor. Save one in its directory.")
    return IMAGE_PROCESSOR_MAPPING[type(network.config)]["torchvision"]()


class TransformersDetector(FrameworkDetector):
    """`size` is the smallest value in the image processor's `size`, and the others scale with it."""

    def __init__(self, network: Any, path: Path | None, processor: Any = None) -> None:
        processor = processor or _load_processor(network)
        sizes = {name: value for name, value in dict(processor.size).items() if value}
        names = [str(network.config.id2label.get(label, label)) for label in range(network.config.num_labels)]
        has_names = any(name != f"LABEL_{label}" for label, name in enumerate(names))
        super().__init__(network, path, min(sizes.values()), names if has_names else None, len(names))
        self._processor = processor
        self._size_ratios = {name: value / self.size for name, value in sizes.items()}

    def compute_layout(self, height: int, width: int) -> Layout:
        return self.preprocess(torch.zeros(3, height, width, dtype=torch.uint8)).layout

    def preprocess(self, image: Tensor) -> NetworkInput:
        size = {name: round(ratio * self.size) for name, ratio in self._size_ratios.items()}
        inputs = self._processor(
            images=[image.cpu()],
            size=size,
            do_pad=False,
            input_data_format="channels_first",
            return_tensors="pt",
        )
        pixels = inputs["pixel_values"].to(image.device)
        input_size = pixels.shape[2], pixels.shape[3]
        return NetworkInput(pixels, Layout(input_size, (0, 0), input_size))

    def run_loss(self, pixels: Tensor, boxes: Tensor, labels: Tensor) -> None:
        self.network(
            pixel_values=pixels, labels=[{"class_labels": labels, "boxes": normalize_boxes(boxes, pixels)}]
        )

    def detect_image(self, image: Tensor, config: DetectConfig, max_detections: int) -> Detections:
        pixels, layout = self.preprocess(image)
        (output,) = self._processor.post_process_object_detection(
            self.network(pixel_values=pixels), threshold=config.min_score, target_sizes=[layout.size]
        )
        detections = Detections(output["boxes"], output["scores"], output["labels"]).select_top(
            max_detections
        )
        return restore_boxes(detections, layout, *image.shape[1:])
