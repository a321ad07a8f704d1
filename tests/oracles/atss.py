"""ATSS (arXiv 1912.02424)."""

from dataclasses import dataclass

import torch

from tests.oracles.base import Oracle
from tests.oracles.formulas import center, compute_similarity, resolve_conflicts, select_topk


@dataclass(kw_only=True)
class ATSS(Oracle):
    topk: int = 9
    similarity: str = "iou"
    scale: float = 12.8

    def compute_scores(self, image):
        return compute_similarity(self.similarity, image.boxes, image.anchors, self.scale)

    def assign(self, image):
        distance = (image.points - center(image.boxes)).square().sum(2)
        levels = [distance[:, image.level == level] for level in image.level.unique()]
        candidates = torch.cat(
            [select_topk(-level, self.topk * image.grid.priors_per_cell) for level in levels], 1
        )
        overlaps = self.compute_scores(image).double()
        candidate_scores = overlaps[candidates].view(len(overlaps), -1)
        threshold = candidate_scores.mean(1) + (
            candidate_scores.std(1) if candidate_scores.shape[1] > 1 else 0
        )
        is_selected = candidates & (overlaps >= threshold[:, None]) & image.is_inside(image.boxes, 0.01)
        return resolve_conflicts(is_selected, overlaps), 1

    def compute_terms(self, targets):
        return targets.compute_centerness_terms(box_weight=2, use_hulls=True)
