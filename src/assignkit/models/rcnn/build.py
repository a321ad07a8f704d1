"""The two-stage models by name, and validation of the method and the weighting that they are given."""

from collections.abc import Callable
from functools import partial

from assignkit.errors import InputError
from assignkit.methods import create_method, list_weightings
from assignkit.methods.factory import create_method_spec, create_published_assigners
from assignkit.methods.weightings import WEIGHTINGS
from assignkit.models.detector import Detector
from assignkit.models.model_spec import ModelSpec
from assignkit.models.rcnn.detector import RCNN
from assignkit.models.rcnn.iou_net import IoUNet
from assignkit.structures import Method

MODELS: dict[str, Callable[[ModelSpec], Detector]] = {
    "faster-rcnn": RCNN,
    "mask-rcnn": partial(RCNN, has_masks=True),
    "fast-rcnn": partial(RCNN, has_rpn=False),
    "iou-net": IoUNet,
}


def create_model_method(model: str, name: str, weighting: str | None) -> Method:
    """Return the method `name` with `weighting`, for the two-stage `model`.

    The method assigns the first stage and the weighting applies to the second, so they are validated separately.

    Raises:
        InputError: `model` does not support the method or the weighting.
    """
    method = create_method_spec(name, weighting, {}, check=False)
    if model == "fast-rcnn" and method.assigner != create_method("maxiou").assigner:
        raise InputError(
            f"fast-rcnn cannot use the method {name}: it has no first stage to assign. It can use maxiou, "
            "whose threshold is the setting rcnn.iou."
        )
    if method.proposer is None:
        hard_methods = ", ".join(
            other for other, assigner in create_published_assigners().items() if not assigner.soft
        )
        raise InputError(
            f"{model} samples anchors, so it cannot use the soft method {name}. It can use: {hard_methods}."
        )
    if weighting is not None and not _supports_weighting(model, weighting):
        supported = ", ".join(other for other in list_weightings() if _supports_weighting(model, other))
        raise InputError(f"{model} cannot use the weighting {weighting}. It can use: {supported}.")
    return method


def _supports_weighting(model: str, name: str) -> bool:
    weighting = WEIGHTINGS.create(name, {})
    # IoU-guided NMS has no variance voting.
    return weighting.supports_softmax and not (model == "iou-net" and weighting.requires_variances)
