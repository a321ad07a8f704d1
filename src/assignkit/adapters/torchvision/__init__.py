"""torchvision's RetinaNet, FCOS, Faster R-CNN and Mask R-CNN."""

from typing import Any

from torchvision.models.detection import FCOS, FasterRCNN, KeypointRCNN, RetinaNet

from assignkit.adapters.patching import Adapter
from assignkit.adapters.torchvision.dense import DenseCriterion
from assignkit.adapters.torchvision.rcnn import RCNNMatcher
from assignkit.errors import InputError

__all__ = ["DenseCriterion", "RCNNMatcher"]


def create_adapter(model: Any, method: str | None, **options: Any) -> Adapter:
    """Return the verified adapter of `model`."""
    if not isinstance(model, RetinaNet | FCOS | FasterRCNN) or isinstance(model, KeypointRCNN):
        raise InputError(f"{type(model).__name__} is not supported. Expected RetinaNet, FCOS or an R-CNN.")
    return (RCNNMatcher if isinstance(model, FasterRCNN) else DenseCriterion)(model, method, **options)
