"""The limits on the number and the scores of detections."""

from assignkit.data import Split
from assignkit.errors import InputError

COCO_MAX_DETECTIONS = 100
DEFAULT_MIN_SCORE = 0.3


def compute_max_detections(split: Split) -> int:
    """Return the limit on detections per image: COCO's 100, or the largest number of objects per image."""
    return int(split.objects.counts.max(initial=COCO_MAX_DETECTIONS))


def resolve_max_detections(requested: int | None, default: int) -> int:
    """Return the validated `requested` limit on detections, or `default` if it is None."""
    if requested is not None and requested < 1:
        raise InputError(f"max_detections must be at least 1, got {requested}.")
    return requested or default


def resolve_min_score(requested: float | None, stored: float | None) -> float:
    """Return the confidence threshold: `requested`, validated; else the run's `stored` threshold; else 0.3."""
    if requested is None:
        return DEFAULT_MIN_SCORE if stored is None else stored
    if not 0 <= requested <= 1:
        raise InputError(f"min_score must be between 0 and 1, got {requested}.")
    return requested
