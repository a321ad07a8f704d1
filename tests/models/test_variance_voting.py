"""Soft NMS with variance voting, against the algorithm written out one class and one box at a time."""

import math

import pytest
import torch

from assignkit.models import Detections
from assignkit.models.variance_voting import apply_variance_voting
from tests.oracles.formulas import iou


def compute_reference(candidates, log_variances):
    emitted = []
    for label in candidates.labels.unique().tolist():
        remaining = {
            i: float(candidates.scores[i]) for i in range(len(candidates)) if candidates.labels[i] == label
        }
        while remaining:
            best = max(remaining, key=remaining.get)
            overlaps = {i: float(iou(candidates.boxes[best], candidates.boxes[i])) for i in remaining}
            weights = {
                i: math.exp(-((1 - o) ** 2) / 0.01) / log_variances[i].exp()
                for i, o in overlaps.items()
                if o > 0.01
            }
            box = sum(weight * candidates.boxes[i] for i, weight in weights.items()) / sum(weights.values())
            emitted.append([remaining.pop(best), label, *box.tolist()])
            remaining = {i: score * math.exp(-(overlaps[i] ** 2) / 0.5) for i, score in remaining.items()}
            remaining = {i: score for i, score in remaining.items() if score >= 0.001}
    return torch.tensor(sorted(emitted, reverse=True)).view(-1, 6)


@pytest.mark.parametrize(("count", "max_detections"), [(0, 5), (1, 5), (40, 10), (40, 100)])
def test_variance_voting_matches_reference(count, max_detections):
    torch.manual_seed(count)
    boxes = torch.tensor([10, 10, 60, 60]) + 25 * torch.randint(2, (count, 1)) + 2 * torch.randn(count, 4)
    candidates, log_variances = (
        Detections(boxes, 0.01 + torch.rand(count), torch.randint(2, (count,))),
        torch.randn(count, 4),
    )
    kept = apply_variance_voting(candidates, log_variances, max_detections)
    table = torch.column_stack([kept.scores, kept.labels, kept.boxes])
    torch.testing.assert_close(
        table, compute_reference(candidates, log_variances)[:max_detections], atol=1e-4, rtol=1e-4
    )
