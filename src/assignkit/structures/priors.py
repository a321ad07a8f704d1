"""Priors: a pyramid of regular grids, or irregular proposals."""

from __future__ import annotations

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from assignkit.errors import InputError
from assignkit.structures.compile_utils import create_handle
from assignkit.structures.validation import check_shape, parse_positive_integers


class LevelLayout(NamedTuple):
    """A grid's layout as tensors, shaped to broadcast against (2, L, G) with x before y."""

    offset: Tensor  # (1,) float32
    stride: Tensor  # (2, L, 1) float32
    cell_counts: Tensor  # (2, L, 1) float32: columns, rows
    first_prior: Tensor  # (L, 1) int64: index of the level's first prior
    pitch: Tensor  # (L, 1) int64: priors in one row


class Grid:
    """Priors on a feature pyramid. They are ordered by level, row, column and anchor.

    A grid caches its tensors on first use, so reuse it while the feature shapes are unchanged.

    Args:
        shapes: (height, width) of each level's feature map.
        strides: Pixels per cell on each level: a number, or (y, x) if they differ.
        offset: A cell's point is at (index + offset) * stride.
        anchors: (L, A, 4) each level's boxes, relative to a cell's point. Without them a prior's box
            is its cell, and methods that need anchors use one square of their published size.
        device: The device of its tensors. A `Scene` moves the grid to its objects' device.

    Attributes:
        priors_per_cell: A, the number of priors in a cell.
        sizes: The number of priors on each level.
        handle: The reference to this grid that a compiled loss takes as an input.
    """

    def __init__(
        self,
        shapes: Sequence[Sequence[int]],
        strides: Sequence[float | Sequence[float]],
        offset: float = 0.5,
        anchors: Tensor | Sequence[Tensor] | None = None,
        device: torch.device | str = "cpu",
    ) -> None:
        shapes = parse_positive_integers("Grid.shapes", shapes, "L", 2)
        if not hasattr(strides, "__len__") or len(shapes) != len(strides):
            raise InputError(
                f"A Grid needs one stride for each level, got {strides} for {len(shapes)} levels."
            )
        stride_pairs = [torch.as_tensor(stride, dtype=torch.float32).flatten().tolist() for stride in strides]
        if any(len(pair) not in (1, 2) or not min(pair) > 0 for pair in stride_pairs):
            raise InputError(
                f"Grid.strides must contain a positive number or (y, x) for each level, got {strides}."
            )
        if anchors is not None:
            if len({len(level) for level in anchors}) != 1:
                raise InputError("Grid.anchors must have the same number of anchors on every level.")
            anchors = torch.stack([torch.as_tensor(level) for level in anchors]).to(device, torch.float32)
            check_shape("Grid.anchors", anchors, len(shapes), "A", 4)
            if not (anchors[..., 2:] > anchors[..., :2]).all():
                raise InputError(
                    "Grid.anchors must be (x1, y1, x2, y2) boxes with a positive width and height."
                )
        self.strides: tuple[tuple[float, float], ...] = tuple((pair[0], pair[-1]) for pair in stride_pairs)
        self.offset = float(offset)
        self.anchors = anchors
        self.device = torch.device(device)
        self.priors_per_cell = 1 if anchors is None else anchors.shape[1]
        self._set_shapes([(int(h), int(w)) for h, w in shapes])

    def _set_shapes(self, shapes: list[tuple[int, int]]) -> None:
        self.shapes = tuple(shapes)
        self.sizes = tuple(h * w * self.priors_per_cell for h, w in self.shapes)
        self._prior_count = sum(self.sizes)
        self._exact_boxes: Tensor | None = None
        self._device_copies: dict[torch.device, Grid] = {}
        self._square_anchor_grids: dict[float | tuple[float, ...], Grid] = {}
        self.handle = create_handle(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, handle=create_handle(self))

    @classmethod
    def from_anchors(cls, anchors: Tensor, shapes: Sequence[Sequence[int]]) -> Grid:
        """Return the grid whose `boxes` equal another library's anchors.

        Args:
            anchors: (N, 4) pixel xyxy, ordered by level, row, column and anchor.
            shapes: (height, width) of each level's feature map.

        Raises:
            InputError: If no grid of these shapes has these anchors.
        """
        check_shape("anchors", anchors, "N", 4)
        shapes = parse_positive_integers("shapes", shapes, "L", 2)
        cell_counts = [h * w for h, w in shapes]
        if not len(anchors) or len(anchors) % sum(cell_counts):
            raise InputError(
                f"{len(anchors)} anchors is not a multiple of the {sum(cell_counts)} cells of shapes {shapes}."
            )
        boxes = anchors.detach().float().cpu()
        levels = boxes.double().reshape(sum(cell_counts), -1, 4).split(cell_counts)
        strides: list[tuple[float, float]] = []
        for level, (h, w) in zip(levels, shapes, strict=True):
            # An axis of one cell takes the other axis's stride, or else twice the previous level's.
            span = (level[-1] - level[0]).mean(0).clamp(min=1).tolist()
            measured = [round(length / (n - 1), 3) for length, n in ((span[1], h), (span[0], w)) if n > 1]
            measured = measured or [2 * max(strides[-1]) if strides else 2 * float(level[0].mean()) or 1.0]
            strides.append((measured[0], measured[-1]))
        offset = round(float(levels[0][0, :, ::2].mean()) / strides[0][1], 4)
        origins = [torch.tensor([x, y, x, y]) * offset for y, x in strides]
        relative = [level[0] - origin for level, origin in zip(levels, origins, strict=True)]
        grid = cls(shapes, strides, offset, relative)
        error = float((grid.boxes - boxes).abs().max())
        if not error < 0.01:
            raise InputError(
                f"These anchors do not form grids of shapes {shapes} (maximum error {error:.3g} px). "
                "They must be ordered by level, row, column and anchor."
            )
        grid._exact_boxes = grid.boxes = (
            boxes.T.contiguous().T
        )  # Bit-exact, so that IoUs tie as in that library.
        return grid

    def __len__(self) -> int:
        return self._prior_count

    def __repr__(self) -> str:
        return f"Grid(shapes={self.shapes}, strides={self.strides}, offset={self.offset}, A={self.priors_per_cell})"

    def to(self, device: torch.device | str) -> Grid:
        """Return this grid on `device`. The copy is cached, so that its tensors are built once."""
        device = torch.device(device)
        if device == self.device:
            return self
        if device not in self._device_copies:
            moved = self._device_copies[device] = self.with_shapes(self.shapes)
            moved.device, moved.anchors = device, None if self.anchors is None else self.anchors.to(device)
            if self._exact_boxes is not None:
                moved._exact_boxes = moved.boxes = self._exact_boxes.to(device)
        return self._device_copies[device]

    def with_shapes(self, shapes: Sequence[Sequence[int]]) -> Grid:
        """Return this grid with other (height, width) `shapes`. They are not validated, so they may be symbolic."""
        grid = copy(self)
        for name, member in vars(Grid).items():
            if isinstance(member, cached_property):
                vars(grid).pop(name, None)
        grid._set_shapes([(h, w) for h, w in shapes])
        return grid

    def with_anchors(self, anchors: Tensor) -> Grid:
        """Return this grid with other (L, A, 4) `anchors` of the same shape and device, without a synchronization."""
        grid = self.with_shapes(self.shapes)
        grid.anchors = anchors
        for name in ("levels", "level_table", "level", "prior_strides", "points"):
            setattr(grid, name, getattr(self, name))
        return grid

    def with_default_anchors(self, scale: float | tuple[float, ...]) -> Grid:
        """Return this grid if it has anchors, or else a cached copy with one square anchor per cell.

        `scale` is the anchor's side in strides: one number for all levels, or one number for each level.
        """
        if self.anchors is not None:
            return self
        if scale not in self._square_anchor_grids:
            grid = self.with_shapes(self.shapes)  # The constructor's validation would synchronize.
            grid.anchors = (self.cell_boxes * self.cell_boxes.new_tensor(scale).view(-1, 1, 1)).contiguous()
            self._square_anchor_grids[scale] = grid
        return self._square_anchor_grids[scale]

    @cached_property
    def levels(self) -> LevelLayout:
        """The layout of each level."""

        def create_column(values: object, dtype: torch.dtype) -> Tensor:
            return torch.tensor(values, dtype=dtype, device=self.device)[..., None]

        return LevelLayout(
            create_column(self.offset, torch.float32),
            create_column([[x for _, x in self.strides], [y for y, _ in self.strides]], torch.float32),
            create_column([[w for _, w in self.shapes], [h for h, _ in self.shapes]], torch.float32),
            create_column([0, *accumulate(self.sizes[:-1])], torch.int64),
            create_column([w * self.priors_per_cell for _, w in self.shapes], torch.int64),
        )

    @cached_property
    def level_table(self) -> Tensor:
        """(L, 4) int32 for kernels: each level's first prior index, height, width and anchors per cell."""
        starts = [0, *accumulate(self.sizes[:-1])]
        rows = [
            [start, *shape, self.priors_per_cell] for start, shape in zip(starts, self.shapes, strict=True)
        ]
        return torch.tensor(rows, dtype=torch.int32, device=self.device)

    # The tensors below are column-major, so that each coordinate is contiguous for gathering.

    @cached_property
    def level(self) -> Tensor:
        """(N,) each prior's level."""
        return torch.cat([torch.full((size,), i, device=self.device) for i, size in enumerate(self.sizes)])

    @cached_property
    def prior_strides(self) -> Tensor:
        """(N, 2) each prior's stride in x and y."""
        return self.levels.stride[..., 0].index_select(1, self.level).T

    @cached_property
    def points(self) -> Tensor:
        """(N, 2) x, y of each prior's cell."""
        levels = []
        for (height, width), (stride_y, stride_x) in zip(self.shapes, self.strides, strict=True):
            x, y = (
                torch.arange(count, device=self.device).float() + self.offset for count in (width, height)
            )
            prior_x = (x * stride_x).repeat_interleave(self.priors_per_cell)
            prior_y = (y * stride_y)[:, None].expand(-1, prior_x.shape[0])
            levels.append(torch.stack([prior_x.expand_as(prior_y), prior_y]).flatten(1))
        return torch.cat(levels, 1).T

    @cached_property
    def cell_boxes(self) -> Tensor:
        """(L, A, 4) the boxes of one cell, relative to its point: the anchors, or else the cell itself."""
        if self.anchors is not None:
            return self.anchors
        half_sizes = self.levels.stride.permute(1, 2, 0) / 2
        return torch.cat([-half_sizes, half_sizes], 2)

    @cached_property
    def boxes(self) -> Tensor:
        """(N, 4) each prior's box."""
        levels = zip(self.cell_boxes, self.shapes, strict=True)
        relative = torch.cat([cell.T.repeat(1, h * w) for cell, (h, w) in levels], 1)
        return (self.points.T.repeat(2, 1) + relative).T


@dataclass(frozen=True, eq=False)
class Proposals:
    """Irregular priors, different in each image: (B, N, 4) boxes. `Scene.valid` masks the padding."""

    boxes: Tensor

    def __post_init__(self) -> None:
        check_shape("Proposals.boxes", self.boxes, "B", "N", 4)

    def __len__(self) -> int:
        return self.boxes.shape[1]

    def to(self, device: torch.device | str) -> Proposals:
        """Return these proposals on `device`."""
        return self if self.boxes.device == device else Proposals(self.boxes.to(device))
