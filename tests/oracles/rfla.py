"""RFLA (arXiv 2208.08738)."""

from dataclasses import dataclass

import torch

from tests.oracles.base import Oracle
from tests.oracles.formulas import field_similarity, ltrb, select_topk

RECEPTIVE_FIELDS = {4: 35, 8: 91, 16: 267, 32: 427, 64: 555, 128: 811}


@dataclass(kw_only=True)
class RFLA(Oracle):
    topk: int = 3
    topk2: int = 1
    shrink: float = 0.9
    field: float | None = None

    def get_receptive_fields(self, image):
        if image.grid.anchors is not None:
            return image.anchors
        nearest = [
            min(RECEPTIVE_FIELDS, key=lambda s: max(s / max(stride), max(stride) / s))
            for stride in image.grid.strides
        ]
        sides = torch.tensor([self.field or RECEPTIVE_FIELDS[stride] / 2 / stride for stride in nearest])
        half = image.strides / 2 * sides.to(image.strides)[image.level, None]
        return torch.cat([image.points - half, image.points + half], 1)

    def assign(self, image):
        matched = torch.full_like(image.index, -1)
        for k, shrink in [
            (self.topk2, self.shrink),
            (self.topk, 1.0),
        ]:  # The first stage overwrites the second.
            score = field_similarity(image.boxes, self.get_receptive_fields(image), shrink)
            if k:  # Only scores of at least the k-th highest need a stable sort.
                thresholds = score.topk(min(k, score.shape[1])).values[:, -1]
                for i, (row, threshold) in enumerate(zip(score, thresholds, strict=True)):
                    best = (row >= threshold).nonzero()[:, 0]
                    matched[best[select_topk(row[best], k)]] = i
        return matched, 1

    def compute_terms(self, targets):
        sides = ltrb(targets.gather_priors("points"), targets.boxes).view(-1, 2, 2).clamp(min=0.01)
        centerness = (sides.amin(1) / sides.amax(1)).prod(1).sqrt()
        box_loss, branch = targets.weighted_giou(centerness), targets.compute_branch_loss(centerness)
        return {"cls": targets.focal() / targets.count, "bbox": box_loss, "centerness": branch}
