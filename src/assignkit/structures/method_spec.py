"""A method's specification. Models, commands and adapters read it, and never branch on the method's name."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import log
from typing import Any, Literal

import torch
from torch import Tensor, nn

from assignkit.structures.assignment import Assignment
from assignkit.structures.scene import Scene

Transform = Callable[[Sequence[Tensor], float | None], list[Tensor]]


@dataclass(frozen=True, kw_only=True)
class Anchors:
    """The anchors of a cell, centered on its point.

    Attributes:
        scale: The smallest anchor's side, in strides.
        octaves: The number of sizes per doubling.
        ratios: The aspect ratios, height / width.
        stds: The divisors of the four deltas (x, y, w, h).
        sizes: Explicit anchors, which replace `scale`, `octaves` and `ratios`: pairs of a stride and the (width,
            height) of its anchors, in pixels. A level with an unlisted stride scales the nearest stride's anchors.
    """

    scale: float = 8.0
    octaves: int = 1
    ratios: tuple[float, ...] = (1.0,)
    stds: tuple[float, float, float, float] = (0.1, 0.1, 0.2, 0.2)
    sizes: tuple[tuple[float, tuple[tuple[float, float], ...]], ...] = ()

    def __len__(self) -> int:
        return len(self.sizes[0][1]) if self.sizes else self.octaves * len(self.ratios)

    def boxes(self, strides: Sequence[float]) -> Tensor:
        """Return (L, A, 4) boxes in pixels, relative to a cell's point, for `Grid(anchors=...)`.

        Args:
            strides: The stride of each level. Within a level, the octave varies fastest, then the ratio.
        """
        if self.sizes:
            nearest = [min(self.sizes, key=lambda item: abs(log(item[0] / stride))) for stride in strides]
            half_sizes = torch.stack([torch.tensor(sizes) / (2 * stride) for stride, sizes in nearest])
        else:
            sides = torch.tensor([self.scale * 2 ** (i / self.octaves) for i in range(self.octaves)])
            sqrt_ratios = torch.tensor(self.ratios).sqrt()[:, None]
            half_sizes = torch.stack([sides / sqrt_ratios, sides * sqrt_ratios], -1).view(-1, 2) / 2
        level_strides = torch.tensor(strides, dtype=torch.float32)[:, None, None]
        return level_strides * torch.cat([-half_sizes, half_sizes], -1)


@dataclass(frozen=True, kw_only=True)
class Head:
    """The dense head that a method requires, and the postprocessing of its outputs.

    Attributes:
        offset: A cell's point is at (index + offset) * stride.
        anchors: None for a method that works on points.
        branch: The extra logit on the box tower, named as its field in `Predictions`.
        score: "class" is the class probability, "product" multiplies it by the branch's, and
            "geometric" is the square root of that product.
        class_prior: The initial probability of each class.
        branch_prior: The initial probability of the branch.
        nms_iou: The IoU threshold of class-wise NMS.
        voting: After NMS, replace each box by the weighted mean of the boxes that overlap it (PAA).
        variances: Also predict `log_variances`, for variance voting in soft NMS (KL loss).
    """

    offset: float = 0.5
    anchors: Anchors | None = None
    branch: Literal["objectness", "quality"] | None = None
    score: Literal["class", "product", "geometric"] = "class"
    class_prior: float = 0.01
    branch_prior: float = 0.5
    nms_iou: float = 0.6
    voting: bool = False
    variances: bool = False


@dataclass(frozen=True, kw_only=True)
class Method:
    """A method with all of its options set.

    Attributes:
        name: Its registered name.
        assigner: Maps a `Scene` to an `Assignment`.
        make_loss: Takes the number of classes. The module that it returns holds all of the method's
            learned state, maps a `Scene` to a dict of weighted scalars, and has `assign(scene)`.
        head: The dense head that it requires.
        model: The name of its default model.
        weighting: The weighting, which `make_loss` and `head` already include. None for the method's own loss.
        transform: Maps the pyramid's features and the training progress to new features. For training only.
        proposer: The assigner with its defaults for a region proposal network. None for a soft method.
    """

    name: str
    assigner: Callable[[Scene], Assignment]
    make_loss: Callable[[int], nn.Module]
    head: Head
    model: str
    weighting: Any = None
    transform: Transform | None = None
    proposer: Callable[[Scene], Assignment] | None = None
