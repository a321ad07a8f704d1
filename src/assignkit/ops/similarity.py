"""Similarities of a prior's box and an object, from 0 to 1, each with a bound on the distance of their centers."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from assignkit.ops.boxes import compute_centers, iou
from assignkit.ops.pair_view import PairView

MAX_OFFSET = 1e7  # pixels


class Similarity(ABC):
    """A score function. Instances must be hashable."""

    @abstractmethod
    def __call__(self, pair: PairView) -> Tensor:
        """Return the similarity of `pair.prior_box` and `pair.object_box`."""

    def compute_max_offset(self, prior_size: Tensor, object_size: Tensor, minimum: Tensor) -> Tensor:
        """Return (2, ...) the largest center distance on each axis at which the similarity can reach `minimum`.

        It is negative if no distance does. The sizes are (2, ...) widths and heights, and all arguments broadcast.
        Overriding it only saves time.
        """
        return torch.full_like(prior_size + object_size, MAX_OFFSET)


class IoU(Similarity):
    def __call__(self, pair: PairView) -> Tensor:
        return iou(pair.prior_box, pair.object_box)

    def compute_max_offset(self, prior_size: Tensor, object_size: Tensor, minimum: Tensor) -> Tensor:
        # IoU >= t means that the intersection is at least t / (1 + t) of the sum of both areas.
        intersection = (object_size.prod(0) + prior_size.prod(0)).mul_(minimum / (1 + minimum))
        max_overlap = torch.minimum(object_size, prior_size)
        min_overlap = intersection / max_overlap.flip(0)
        offset = (object_size + prior_size).mul_(0.5).sub_(min_overlap)
        return offset.masked_fill_(min_overlap > max_overlap, -MAX_OFFSET)


@dataclass(frozen=True)
class Wasserstein(Similarity):
    """exp(-W / scale), where W is the Wasserstein distance in pixels of the Gaussians that the boxes enclose."""

    scale: float

    def __call__(self, pair: PairView) -> Tensor:
        # The squared differences of the centers and of the half sizes add up to half those of the corners.
        x1, y1, x2, y2 = (pair.prior_box - pair.object_box).square_().unbind(-1)
        return (x1 + x2).add_(y1 + y2).mul_(0.5).sqrt_().div_(-self.scale).exp_()

    def compute_max_offset(self, prior_size: Tensor, object_size: Tensor, minimum: Tensor) -> Tensor:
        squared_offset = (self.scale * minimum.log()).square() - (prior_size - object_size).square().sum(
            0
        ) / 4
        return _compute_root(squared_offset).expand(2, *squared_offset.shape)


@dataclass(frozen=True)
class Divergence(Similarity):
    """1 / (1 + KL(prior || object)) of the Gaussians that the boxes enclose, the prior's scaled by `shrink`."""

    shrink: float = 1.0

    def __call__(self, pair: PairView) -> Tensor:
        prior_size, object_size = (box[..., 2:] - box[..., :2] for box in (pair.prior_box, pair.object_box))
        offset = (compute_centers(pair.prior_box) - pair.object_center).mul_(2).div_(object_size)
        terms = offset.square_().add_(self._compute_size_term(prior_size, object_size))
        return torch.add(*terms.unbind(-1)).mul_(0.5).add_(1).reciprocal_()

    def compute_max_offset(self, prior_size: Tensor, object_size: Tensor, minimum: Tensor) -> Tensor:
        size_term = self._compute_size_term(prior_size, object_size).sum(0)
        return _compute_root(2 * (1 / minimum - 1) - size_term) * (object_size / 2)

    def _compute_size_term(self, prior_size: Tensor, object_size: Tensor) -> Tensor:
        """Return twice the divergence on each axis for equal centers."""
        ratio = (prior_size * self.shrink / object_size).square_()
        return (ratio - 1).sub_(ratio.log())


def _compute_root(square: Tensor) -> Tensor:
    return square.sqrt().nan_to_num_(-MAX_OFFSET).clamp_(max=MAX_OFFSET)


IOU = IoU()
