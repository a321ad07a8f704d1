"""The decoder's inputs: object queries and their reference boxes, which Efficient DETR calls "object containers"."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from assignkit.models.detr.config import DetrConfig
from assignkit.models.detr.flatten import compute_sine_encoding
from assignkit.models.detr.head import compute_inverse_sigmoid

_INITIAL_SIDE_LOGIT = -2.0  # for references that have no predicted size: 0.12 of the image


class Queries(NamedTuple):
    """Q queries for each image.

    Attributes:
        content: (B, Q, width).
        position: (B, Q, width) embeddings that are added to `content` to compute attention weights.
        reference: (B, Q, 4) box logits, or None.
        has_size: False if the references are points, whose size only initializes the box head.
        valid: (B, Q) False for padding. None if there is no padding.
    """

    content: Tensor
    position: Tensor
    reference: Tensor | None
    has_size: bool
    valid: Tensor | None


class DenseOutputs(NamedTuple):
    """The dense stage's (B, N, width) features, (B, N, 4) box logits, and (B, N) scores and validity."""

    features: Tensor
    boxes: Tensor
    scores: Tensor
    valid: Tensor

    def select_top(self, count: int) -> "DenseOutputs":
        """Return the `count` tokens of highest score, without NMS. Invalid tokens rank last."""
        index = find_top_indices(self.scores.masked_fill(~self.valid, -1), count)
        image = torch.arange(index.shape[0], device=index.device)[:, None]
        return DenseOutputs(*(field[image, index] for field in self))


def find_top_indices(scores: Tensor, count: int) -> Tensor:
    """Return (B, min(count, N)) the indices of the highest (B, N) `scores`, descending. Ties: lowest index first."""
    if torch.compiler.is_exporting():  # ONNX has no stable sort, and its TopK has this tie rule.
        return scores.topk(torch.sym_min(count, scores.shape[1])).indices
    return scores.argsort(dim=1, descending=True, stable=True)[:, :count]


class QueryInitializer(nn.Module):
    """Creates `count` queries from `config.query_source` and `config.reference_source`."""

    fixed_points: Tensor

    def __init__(self, width: int, count: int, config: DetrConfig) -> None:
        super().__init__()
        self.count, self._width = count, width
        self._query_source, self._reference_source = config.query_source, config.reference_source
        self._extra_count = config.extra_queries if config.reference_source == "dense" else 0
        is_learned = config.query_source == "learned"
        self.content = nn.Embedding(count + self._extra_count, width) if is_learned else None
        self.position = nn.Embedding(count, width) if config.reference_source in ("learned", "none") else None
        if config.reference_source == "learned":
            self.point = nn.Linear(width, 2)
            nn.init.xavier_uniform_(self.point.weight)
            nn.init.zeros_(self.point.bias)
        elif self.position is None:
            # The embedding of reference boxes. Its name is a key in saved weights.
            self.describe = nn.Sequential(nn.Linear(2 * width, width), nn.LayerNorm(width))
            if config.reference_source != "dense":
                points = _create_fixed_points(str(config.reference_source), count)
                self.register_buffer("fixed_points", compute_inverse_sigmoid(points), persistent=False)

    def forward(
        self, batch_size: int, dense: DenseOutputs | None, progress: float | Tensor | None
    ) -> Queries:
        """Return the queries, including the extra queries that remain at `progress`, which is None in inference.

        A tensor as `progress` keeps the shape static: the removed extra queries become padding.
        """
        count, selected = self.count, None
        if dense is not None and "dense" in (self._query_source, self._reference_source):
            selected = self._select_tokens(dense, progress)
            count = selected.valid.shape[1]

        def expand_rows(table: Tensor) -> Tensor:
            return table[:count].expand(batch_size, -1, -1)

        if selected is not None and self._reference_source == "dense":
            reference = selected.boxes.detach()
        elif self._reference_source == "none":
            reference = None
        else:
            points = self.fixed_points if self.position is None else self.point(self.position.weight).float()
            reference = expand_rows(nn.functional.pad(points, (0, 2), value=_INITIAL_SIDE_LOGIT))
        position = (
            self._embed_boxes(reference) if self.position is None else expand_rows(self.position.weight)
        )
        if selected is not None and self._query_source == "dense":
            content = selected.features
        else:
            content = torch.zeros_like(position) if self.content is None else expand_rows(self.content.weight)
        valid = None if selected is None else selected.valid
        return Queries(content, position, reference, self.position is None, valid)

    def _select_tokens(self, dense: DenseOutputs, progress: float | Tensor | None) -> DenseOutputs:
        if progress is None:
            return dense.select_top(self.count)
        count = self.count + self._extra_count * (1 - progress)
        if not isinstance(count, Tensor):
            return dense.select_top(round(count))
        selected = dense.select_top(self.count + self._extra_count)
        rank = torch.arange(selected.valid.shape[1], device=selected.valid.device)
        return selected._replace(valid=selected.valid & (rank < count.round()))

    def update_references(self, queries: Queries, boxes: Tensor) -> Queries:
        """Return `queries` with the (B, Q, 4) box logits `boxes`, detached, as their references."""
        boxes = boxes.detach()
        position = self._embed_boxes(boxes) if self.position is None else queries.position
        return queries._replace(position=position, reference=boxes, has_size=True)

    def _embed_boxes(self, boxes: Tensor | None) -> Tensor:
        assert boxes is not None
        return self.describe(compute_sine_encoding(boxes.sigmoid(), self._width // 2))


def _create_fixed_points(layout: str, count: int) -> Tensor:
    """Return (count, 2) points, normalized by the image size."""
    index = torch.arange(count)
    if layout == "center":
        return torch.full((count, 2), 0.5)
    if layout == "border":
        angle = index * (2 * math.pi / count)
        direction = torch.stack([angle.cos(), angle.sin()], 1)
        return 0.5 + 0.45 * direction / direction.abs().amax(1, keepdim=True)
    row_count = round(count**0.5)
    position = (index + 0.5) * row_count / count  # The integer part is the row, and the fraction is x.
    return torch.stack([position.frac(), (position.floor() + 0.5) / row_count], 1)
