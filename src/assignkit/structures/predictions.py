"""The outputs of a detector's head for each prior."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass

from torch import Tensor

from assignkit.structures.validation import check_boxes, check_shape


@dataclass(frozen=True, eq=False)
class Predictions:
    """Raw outputs for the N priors of B images, in any floating dtype. Methods compute in float32.

    Attributes:
        logits: (B, N, C) class scores before the sigmoid.
        boxes: (B, N, 4) decoded boxes, pixel xyxy; or (B, N, 5) oriented boxes, as in `Objects`.
        objectness: (B, N) logits of a branch that multiplies the class scores.
        quality: (B, N) logits of a centerness or IoU branch. If it is None, losses with such a
            branch read `objectness`.
        deltas: (B, N, 4) the boxes as the head encoded them against the anchors. Derived from
            `boxes` if None.
        distributions: (B, N, 4, bins) logits over the distances to the left, top, right and bottom, in
            strides, from a head that predicts boxes that way.
        log_variances: (B, N, 4) ln of the variances of x1, y1, x2 and y2, in widths and heights of the prior.
        masks: (B, K, S, S) mask logits of the first K priors, which must include all positives. Each mask covers
            its prior's box.
        softmax: The scores are a softmax over C + 1 logits, of which the last means "no object".
    """

    logits: Tensor
    boxes: Tensor
    objectness: Tensor | None = None
    _: KW_ONLY
    quality: Tensor | None = None
    deltas: Tensor | None = None
    distributions: Tensor | None = None
    log_variances: Tensor | None = None
    masks: Tensor | None = None
    softmax: bool = False

    def __post_init__(self) -> None:
        check_shape("Predictions.logits", self.logits, "B", "N", "C")
        batch_size, prior_count, _ = self.logits.shape
        check_boxes("Predictions.boxes", self.boxes, batch_size, prior_count)
        trailing_shapes: dict[str, tuple[int | str, ...]] = {
            "objectness": (),
            "quality": (),
            "deltas": (4,),
            "log_variances": (4,),
            "distributions": (4, "bins"),
        }
        for name, trailing_shape in trailing_shapes.items():
            if getattr(self, name) is not None:
                check_shape(
                    f"Predictions.{name}", getattr(self, name), batch_size, prior_count, *trailing_shape
                )
        if self.masks is not None:
            check_shape("Predictions.masks", self.masks, batch_size, "K", "S", "S")

    @property
    def num_classes(self) -> int:
        """C, without the "no object" class of a softmax."""
        return self.logits.shape[2] - self.softmax
