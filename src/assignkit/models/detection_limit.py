"""Exempting detections above a user's confidence threshold from the default limit on their number."""

import warnings
from typing import Any

import msgspec
import torch
from torch import Tensor

from assignkit.models.config import DetectConfig

MAX_EXEMPT_COUNT = 10_000  # NMS and voting are quadratic in the number of candidates.


class UncappedDetectConfig(DetectConfig, frozen=True, kw_only=True):
    """Candidates with a score of at least `exempt_score` are kept beyond `candidates` and `max_detections`.

    The caller uses no detection below `min_output_score`, so a model may omit those.
    """

    exempt_score: Any  # float or Tensor
    min_output_score: Any = 0.0  # float or Tensor


def configure_min_score(
    config: DetectConfig,
    min_score: float | Tensor,
    exempt_score: float | Tensor | None,
    *,
    discards_lower_scores: bool = False,
) -> DetectConfig:
    """Return a copy of `config` that keeps scores above `min_score`, and has `exempt_score` unless that is None.

    `config.min_score` is never increased, because lower scores take part in score voting. In an export, both
    scores are tensors of the graph.
    """
    threshold = config.min_score
    fields: dict[str, Any] = msgspec.structs.asdict(config)
    fields["min_score"] = (
        min_score.relu().clamp(max=threshold) if isinstance(min_score, Tensor) else min(min_score, threshold)
    )
    if exempt_score is None:
        return DetectConfig(**fields)
    fields |= {"exempt_score": exempt_score, "min_output_score": min_score if discards_lower_scores else 0.0}
    return UncappedDetectConfig(**fields)


def get_min_output_score(config: DetectConfig) -> float | Tensor:
    """Return the score below which the caller uses no detection."""
    return config.min_output_score if isinstance(config, UncappedDetectConfig) else 0.0


def expand_detection_limit(limit: int, scores: Tensor, config: DetectConfig) -> int:
    """Return `limit`, or the largest number of exempt scores in a row of the (..., K) `scores` if that is more."""
    if not isinstance(config, UncappedDetectConfig):
        return limit
    count: Any = (scores >= config.exempt_score).sum(-1).flatten().amax(0).item()
    if not torch.compiler.is_exporting() and count > max(limit, MAX_EXEMPT_COUNT):
        warnings.warn(
            f"Over {MAX_EXEMPT_COUNT:,} candidate boxes in an image reach min_score={config.exempt_score}, so "
            "the lowest scores were dropped. Raise min_score, or set max_detections.",
            stacklevel=1,
        )
    return torch.sym_max(limit, torch.sym_min(count, MAX_EXEMPT_COUNT))
