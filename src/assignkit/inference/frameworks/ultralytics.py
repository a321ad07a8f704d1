"""Ultralytics' YOLO and RT-DETR models."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torchvision.ops import box_convert
from ultralytics import utils
from ultralytics.cfg import CFG_FLOAT_KEYS, CFG_FRACTION_KEYS, get_cfg
from ultralytics.data.augment import LetterBox
from ultralytics.engine.model import Model
from ultralytics.nn import tasks
from ultralytics.utils.nms import non_max_suppression

from assignkit.adapters.ultralytics.training import STATE_ATTRIBUTE
from assignkit.errors import InputError
from assignkit.inference.frameworks.base import (
    NATIVE,
    FrameworkDetector,
    NetworkInput,
    copy_network,
    normalize_boxes,
    restore_boxes,
)
from assignkit.inference.layout import Layout
from assignkit.models.config import DetectConfig
from assignkit.models.detections import Detections

_VALIDATION_NMS_IOU = 0.7
_HYPERPARAMETERS = (CFG_FLOAT_KEYS | CFG_FRACTION_KEYS) - {"time", "conf", "iou", "workspace"}
_HYPERPARAMETERS |= {"epochs", "batch", "optimizer", "cos_lr", "close_mosaic", "nbs", "rect"}
TRAINABLE_TASKS = {tasks.DetectionModel: "detect", tasks.OBBModel: "obb"}
_NETWORK_CLASSES = {
    "detect": tasks.DetectionModel,
    "segment": tasks.SegmentationModel,
    "pose": tasks.PoseModel,
    "obb": tasks.OBBModel,
}


def load_network(path: Path) -> Any:
    """Return the network of a `.pt` checkpoint, or an untrained one with seed 0 for a `.yaml` file.

    A checkpoint is opened only by Ultralytics' restricted loader, and is never downloaded.
    """
    is_checkpoint = path.suffix == ".pt"
    if is_checkpoint and not path.is_file():
        raise InputError(f"{path}: no such file.")
    try:
        return _load_checkpoint(path.absolute()) if is_checkpoint else _build_network(path)
    except InputError:
        raise
    except Exception as error:  # Ultralytics reports a bad file with many exception types.
        reason = " ".join(str(error).split())[:300]
        raise InputError(
            f"{path} is not a loadable Ultralytics model: {type(error).__name__}: {reason}"
        ) from None


def _load_checkpoint(path: Path) -> Any:
    checkpoint, _ = tasks.torch_safe_load(str(path), safe_only=True)
    network: Any = checkpoint.get("ema") or checkpoint.get("model")
    if not issubclass(type(network), nn.Module) or not isinstance(getattr(network, "yaml", None), dict):
        raise InputError(f"{path} holds no Ultralytics model under the key 'model' or 'ema'.")
    network.criterion = None  # A stored criterion refers to the device that it was trained on.
    network.args = checkpoint.get("train_args") or {}
    return network.float()


def _build_network(path: Path) -> Any:
    definition = tasks.yaml_model_load(path)
    if "head" not in definition:
        raise InputError(f"{path} is not an Ultralytics model definition: it has no key 'head'.")
    task = tasks.guess_model_task(definition)
    if task not in _NETWORK_CLASSES:
        raise InputError(
            f"{path} defines a model for the task {task!r}. Supported: {', '.join(_NETWORK_CLASSES)}."
        )
    is_rtdetr = "rtdetr" in definition["head"][-1][-2].lower()
    return create_network(tasks.RTDETRDetectionModel if is_rtdetr else _NETWORK_CLASSES[task], definition)


def create_network(network_class: Any, definition: dict[str, Any], num_classes: int | None = None) -> Any:
    """Return an untrained network with seed 0, from the parsed content of a `.yaml` file."""
    definition = deepcopy(definition) | ({"nc": num_classes} if num_classes else {})
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return network_class(definition, ch=definition.get("channels", 3), verbose=False)


def get_train_args(network: Any) -> dict[str, Any]:
    """Return the training arguments of `network`, except for names that the installed Ultralytics does not define."""
    args = getattr(network, "args", {})
    stored = args if isinstance(args, dict) else vars(args)
    return {name: value for name, value in stored.items() if name in utils.DEFAULT_CFG_DICT}


def get_input_size(network: Any) -> int:
    """Return the `imgsz` that `network` was trained at, or else the default."""
    size = int(np.max(get_train_args(network).get("imgsz") or 0))
    return size if size > 0 else utils.DEFAULT_CFG_DICT["imgsz"]


def get_hyperparameters(network: Any) -> dict[str, Any]:
    """Return the numeric training arguments and the optimizer of `network` that differ from the defaults."""
    return {
        name: value
        for name, value in get_train_args(network).items()
        if name in _HYPERPARAMETERS and value not in (None, -1, utils.DEFAULT_CFG_DICT[name])
    }


def load_detector(path: Path) -> "UltralyticsDetector":
    """Return the detector of a `.pt` or `.yaml` file."""
    return UltralyticsDetector(load_network(path), path.absolute() if path.exists() else path)


def wrap_model(model: Any) -> "UltralyticsDetector":
    """Return the detector of a `YOLO` object or of a bare network, which stay unchanged."""
    network = model.model if isinstance(model, Model) else model
    if not isinstance(network, nn.Module):
        raise InputError(f"An exported Ultralytics model is not supported, got {network}. Load its .pt file.")
    path = Path(getattr(network, "pt_path", None) or "")
    return UltralyticsDetector(copy_network(network), path.absolute() if path.is_file() else None)


class UltralyticsDetector(FrameworkDetector):
    """Letterboxes images to a square for assignment, as in training, and to the smallest rectangle for detection."""

    default_config = DetectConfig(min_score=0.001)

    def __init__(self, network: Any, path: Path | None) -> None:
        args = get_train_args(network)
        network.args = get_cfg()
        vars(network.args).update(args, overlap_mask=False)
        if not isinstance(network, tasks.DetectionModel):
            raise InputError(f"Ultralytics' {type(network).__name__} is not a detector.")
        num_classes = network.nc = network.model[-1].nc
        names = [str(network.names.get(label, label)) for label in range(num_classes)]
        has_names = names != [str(label) for label in range(num_classes)]
        super().__init__(network, path, get_input_size(network), names if has_names else None, num_classes)
        self.is_trainable = type(network) in TRAINABLE_TASKS
        self.is_oriented = isinstance(network, tasks.OBBModel)
        self._is_rtdetr = isinstance(network, tasks.RTDETRDetectionModel)

    @property
    def assigner_note(self) -> str | None:
        if self.method_name != NATIVE or self.path is None or self.path.suffix != ".pt":
            return None
        state = getattr(self.network, STATE_ATTRIBUTE, None)
        if isinstance(state, dict) and state.get("method"):
            reason = f"but the checkpoint records training with {state['method']}"
        else:
            reason = "because the checkpoint records no method"
        return (
            f"{self.title} is analyzed with Ultralytics' native assigner, {reason}. To analyze it with another "
            "method, call ak.attach(model, METHOD) on its YOLO object, and pass that object to ak.audit or "
            "ak.inspect. --methods METHOD shows another method next to the native one."
        )

    def get_nms_iou(self, config: DetectConfig) -> float | None:
        if self._is_rtdetr or self.network.end2end:
            return None
        default_iou = utils.PREDICT_IOU if self.is_predicting else _VALIDATION_NMS_IOU
        return default_iou if config.nms_iou is None else config.nms_iou

    def rebuild_for_classes(self, classes: Sequence[str]) -> FrameworkDetector | None:
        if self.method_name != NATIVE:
            return None
        network = create_network(type(self.network), self.network.yaml, len(classes))
        network.load(self.network, verbose=False)
        network.args, network.names = self.network.args, dict(enumerate(classes))
        setattr(network, STATE_ATTRIBUTE, getattr(self.network, STATE_ATTRIBUTE, None))
        detector = UltralyticsDetector(network.to(next(self.parameters()).device), self.path)
        return detector.replace(size=self.size)

    def _create_letterbox(self, *, is_square: bool) -> Any:
        stride = int(self.network.stride.max())
        side = -(-self.size // stride) * stride
        return LetterBox(
            side, auto=not (is_square or self._is_rtdetr), scale_fill=self._is_rtdetr, stride=stride
        )

    def compute_layout(self, height: int, width: int) -> Layout:
        return _get_layout(self._create_letterbox(is_square=True), height, width)

    def preprocess(self, image: Tensor, *, is_square: bool = True) -> NetworkInput:
        letterbox = self._create_letterbox(is_square=is_square)
        array = letterbox(image=np.ascontiguousarray(image.permute(1, 2, 0).cpu().numpy()))
        pixels = torch.from_numpy(array).to(image.device).permute(2, 0, 1)[None] / 255
        if self.network.yaml.get("channels", 3) == 1:
            pixels = (pixels * pixels.new_tensor([0.299, 0.587, 0.114])[:, None, None]).sum(1, keepdim=True)
        return NetworkInput(pixels.contiguous(), _get_layout(letterbox, *image.shape[1:]))

    def run_loss(self, pixels: Tensor, boxes: Tensor, labels: Tensor) -> None:
        """Masks and keypoints are not read from the dataset, so each object gets its box as a mask, and no keypoint."""
        batch = {
            "img": pixels,
            "bboxes": normalize_boxes(boxes, pixels),
            "cls": labels[:, None].float(),
            "batch_idx": boxes.new_zeros(len(boxes)),
        }
        head = self.network.model[-1]
        if hasattr(head, "proto"):
            y, x = (torch.arange(2, side, 4, device=pixels.device) for side in pixels.shape[2:])
            x1, y1, x2, y2 = boxes.T[..., None, None]
            batch["masks"] = ((x >= x1) & (x < x2) & (y[:, None] >= y1) & (y[:, None] < y2)).byte()
            batch["sem_masks"] = pixels.new_zeros(1, len(y), len(x))
        if hasattr(head, "kpt_shape"):
            batch["keypoints"] = boxes.new_zeros(len(boxes), head.kpt_shape[0], 3)
        self.network.loss(batch)

    def detect_image(self, image: Tensor, config: DetectConfig, max_detections: int) -> Detections:
        pixels, layout = self.preprocess(image, is_square=False)
        nms_iou = self.get_nms_iou(config)
        candidates: list[Tensor] = []
        (rows,) = non_max_suppression(
            self.network(pixels),
            config.min_score,
            1.0 if nms_iou is None else nms_iou,
            multi_label=not self.is_predicting,
            max_det=max_detections,
            nc=self.num_classes,
            rotated=self.is_oriented,
            end2end=nms_iou is None,
            candidates=candidates,
        )

        def convert_rows(rows: Tensor) -> Detections:
            boxes = rows[:, [0, 1, 2, 3, -1]] if self.is_oriented else rows[:, :4]
            if self._is_rtdetr:
                boxes = box_convert(boxes, "cxcywh", "xyxy") * pixels.shape[-1]
            return restore_boxes(Detections(boxes, rows[:, 4], rows[:, 5].long()), layout, *image.shape[1:])

        return replace(convert_rows(rows), candidates=convert_rows(candidates[0]) if candidates else None)


def _get_layout(letterbox: Any, height: int, width: int) -> Layout:
    parameters = letterbox.get_params({"img": np.empty((height, width, 0))})
    return Layout(parameters["new_unpad"][::-1], (parameters["top"], parameters["left"]), parameters["size"])
