"""The one-to-one head: it rescores a dense head's predictions, so that each object keeps one high score.

YOLO26 trains a second full head from one positive per object, which takes far more steps than a short run has. This
head starts from the dense head's scores, as PSS does (Zhou et al., arXiv 2101.11782), and reads their local maxima
over cells and levels, as DeFCN does (Wang et al., arXiv 2012.03544).
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate, max_pool2d

_HIDDEN_CHANNELS = 32
# For each neighborhood of `_compute_neighborhood_maxima`: by how much a higher score in it initially lowers a logit.
_INITIAL_PENALTIES = (3.0, 1.0, 1.5, 1.5, 0.5)
_MAX_MARGIN = 2.0  # in logits
_MIN_PROBABILITY = 1e-7
_EMPTY_LOGIT = -30.0  # the maximum of an empty neighborhood; below the logit of `_MIN_PROBABILITY`
# Scores in half precision often tie. A pseudorandom offset of at most 1e-3 on each logit leaves one local maximum.
_TIE_MULTIPLIER, _TIE_MODULUS, _TIE_SCALE = 389, 1021, 1e-6


class OneToOneHead(nn.Module):
    """Adds an offset to the logits of each prior, and subtracts a penalty for each neighborhood with a higher score.

    A two-layer perceptron predicts both, from the prior's features and its margins to the neighborhoods' maxima.
    """

    def __init__(self, channels: int, priors_per_cell: int) -> None:
        super().__init__()
        self._priors_per_cell, neighborhood_count = priors_per_cell, len(_INITIAL_PENALTIES)
        self.feature_layer = nn.Conv2d(channels, _HIDDEN_CHANNELS, 1, bias=False)
        self.margin_layer = nn.Linear(2 * neighborhood_count + 1, _HIDDEN_CHANNELS)
        self.output = nn.Linear(_HIDDEN_CHANNELS, 1 + neighborhood_count)
        nn.init.normal_(self.output.weight, std=0.01)
        self.output.bias = nn.Parameter(torch.tensor([0.0, *_INITIAL_PENALTIES]))

    def forward(self, features: Sequence[Tensor], scores: Tensor) -> Tensor:
        """Return (B, N, C) float32 logits, given each level's (B, channels, h, w) `features` and (B, N, C) `scores`."""
        scores = scores.clamp(_MIN_PROBABILITY, 1 - _MIN_PROBABILITY)
        logits = (scores / (1 - scores)).log()
        tie_offsets = torch.arange(scores.shape[1], device=scores.device) * _TIE_MULTIPLIER % _TIE_MODULUS
        # (B, cells, priors per cell, 1). The other inputs of the perceptron broadcast over the priors of a cell.
        best = (logits.amax(-1) + tie_offsets * _TIE_SCALE).unflatten(1, (-1, self._priors_per_cell, 1))
        shapes = [level.shape[-2:] for level in features]
        levels = best.amax((2, 3)).split([height * width for height, width in shapes], 1)
        maxima = _compute_neighborhood_maxima(
            [x.reshape(-1, 1, *shape) for x, shape in zip(levels, shapes, strict=True)]
        )
        margins = _flatten_levels(maxima) - best
        is_exceeded = (margins > 0).float()
        inputs = torch.cat([is_exceeded, margins.clamp(-_MAX_MARGIN, _MAX_MARGIN), best / 2 + 1], -1)
        hidden = self.margin_layer(inputs) + _flatten_levels(list(map(self.feature_layer, features)))
        outputs = self.output(hidden.relu_()).float()
        return logits + (outputs[..., 0] - (outputs[..., 1:] * is_exceeded).sum(-1)).flatten(1)[..., None]


def _compute_neighborhood_maxima(levels: Sequence[Tensor]) -> list[Tensor]:
    """Return (B, 5, h, w) for each of the (B, 1, h, w) `levels`, finest first: the maxima of 5 neighborhoods.

    They are 3x3 and 7x7 cells of its level; 3x3 cells' area on all finer levels; 3x3 cells of the next coarser level;
    and 3x3 cells of each level beyond that.
    """
    near = [max_pool2d(level, 3, 1, 1) for level in levels]
    finer = [torch.full_like(levels[0], _EMPTY_LOGIT)]
    for level in levels[:-1]:
        finer.append(max_pool2d(finer[-1].maximum(level), 3, 2, 1))
    coarser = [torch.full_like(levels[-1], _EMPTY_LOGIT).repeat(1, 2, 1, 1)]
    for level, above in zip(levels[-2::-1], near[:0:-1], strict=True):
        coarser.insert(
            0, interpolate(torch.cat([above, coarser[0].amax(1, keepdim=True)], 1), level.shape[-2:])
        )
    return [
        torch.cat([own, max_pool2d(own, 5, 1, 2), max_pool2d(below, 3, 1, 1), above], 1)
        for own, below, above in zip(near, finer, coarser, strict=True)
    ]


def _flatten_levels(levels: Sequence[Tensor]) -> Tensor:
    """Return the (B, D, h, w) `levels` as (B, cells, 1, D)."""
    return torch.cat([level.flatten(2).transpose(1, 2) for level in levels], 1)[:, :, None]
