"""The choice of similarity that MaxIoU and ATSS share. "nwd" is from Wang et al., 2021, arXiv 2110.13389."""

from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from assignkit import ops
from assignkit.methods.base import Assigner
from assignkit.options import PositiveFloat


@dataclass(frozen=True, kw_only=True)
class SimilarityAssigner(Assigner):
    """An assigner that compares anchors with objects by IoU, or by another similarity.

    Args:
        similarity: "iou", or a similarity that needs no overlap: the normalized Wasserstein distance ("nwd"), or
            1 / (1 + the Gaussians' KL divergence) ("rfla").
        scale: For "nwd", the distance in pixels at which the similarity is 1 / e: about the objects' mean size (C).
    """

    similarity: Literal["iou", "nwd", "rfla"] = "iou"
    scale: PositiveFloat = 12.8

    requires_predictions = False

    @property
    def metric(self) -> ops.Similarity:
        """Override this for another similarity."""
        if self.similarity == "iou":
            return ops.IOU
        return ops.Wasserstein(self.scale) if self.similarity == "nwd" else ops.Divergence()

    def compute_similarity(self, pair: ops.PairView) -> Tensor:
        return self.metric(pair)
