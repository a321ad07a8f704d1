"""PAA (arXiv 2007.08103), with scikit-learn's mixture."""

import warnings
from dataclasses import dataclass

import numpy as np
import torch

from tests.oracles.base import Oracle
from tests.oracles.formulas import giou, select_topk
from tests.oracles.maxiou import MaxIoU


def fit_mixture(costs):
    """Each sorted cost's component, 0 being the one initialized at the minimum, and its log density."""
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.mixture import GaussianMixture

    samples = costs.cpu().numpy()[:, None]
    mixture = GaussianMixture(
        2,
        weights_init=[0.5, 0.5],
        means_init=samples[[0, -1]],
        precisions_init=np.ones((2, 1, 1)),
        init_params="random",
    )
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        mixture.fit(samples)
    return mixture.predict(samples), mixture.score_samples(samples)


@dataclass(kw_only=True)
class PAA(Oracle):
    topk: int = 9
    threshold: float = 0.1
    variant: str = "official"

    def select_positives(self, costs):
        """Return which of an object's sorted candidates are positive."""
        official = self.variant == "official"
        if len(costs) > 1:
            component, density = fit_mixture(costs)
            if (component == 0).any():
                prefix = np.arange(len(costs)) <= np.where(component == 0, density, -np.inf).argmax()
                return torch.from_numpy(prefix if official else prefix & (component == 0))
        return torch.full((len(costs),), official)

    def assign(self, image):
        rule, box_weight = ("torchvision", 1.0) if self.variant == "official" else ("mmdet", 1.3)
        prematched, _ = MaxIoU(high=self.threshold, low=self.threshold, low_quality=rule).assign(image)
        costs = image.compute_focal_cost()[0] + box_weight * (1 - giou(image.predicted, image.boxes))
        matched = torch.full_like(prematched, -1)
        for i, cost in enumerate(costs):
            levels = [
                ((prematched == i) & (image.level == level)).nonzero()[:, 0] for level in image.level.unique()
            ]
            candidates = torch.cat([level[select_topk(-cost[level], self.topk)] for level in levels])
            candidates = candidates[cost[candidates].argsort(stable=True)]
            matched[candidates[self.select_positives(cost[candidates])]] = i
        return matched, 1

    def compute_terms(self, targets):
        min_normalizer = len(targets.images) if self.variant == "mmdet" else 1
        return {
            "cls": targets.focal() / max(targets.count, min_normalizer),
            "bbox": 1.3 * targets.weighted_giou(targets.iou),
            "iou": 0.5 * targets.compute_branch_loss(targets.iou),
        }
