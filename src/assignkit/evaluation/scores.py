"""The result types of an evaluation."""

import msgspec
import numpy as np

from assignkit.evaluation.error_analysis import ErrorAnalysis, OperatingPoint


class ProtocolScore(msgspec.Struct, frozen=True):
    """An AP from 0 to 1, and that of each class. None where there is no object."""

    ap: float | None
    per_class: dict[str, float | None]

    @classmethod
    def of(cls, per_class: dict[str, float | None]) -> "ProtocolScore":
        known = [ap for ap in per_class.values() if ap is not None]
        return cls(float(np.mean(known)) if known else None, per_class)


class Scores(msgspec.Struct, frozen=True, kw_only=True):
    """COCO's twelve metrics, from 0 to 1, and the AP of each class. None where there is no such object.

    `ar1` and `ar10` are the recalls with 1 and 10 detections of a class in an image; every other metric
    allows `max_detections`. `masks` holds the same for masks, if they were scored, and `protocols` the APs
    by the rules of VOC, WIDER FACE or DOTA.

    `evaluate` also sets `oriented`, whether the boxes are; `best_f1`; the `error_analysis` at its threshold; and
    `errors`: the misses plus the false positives of each cause.
    """

    ap: float | None
    ap50: float | None
    ap75: float | None = None
    ap_small: float | None = None
    ap_medium: float | None = None
    ap_large: float | None = None
    ar1: float | None = None
    ar10: float | None = None
    ar: float | None = None
    ar_small: float | None = None
    ar_medium: float | None = None
    ar_large: float | None = None
    per_class: dict[str, float | None]
    protocol: str
    max_detections: int
    oriented: bool = False
    mask_ap: float | None = None
    mask_ap50: float | None = None
    masks: "Scores | None" = None
    protocols: dict[str, ProtocolScore] = {}
    errors: dict[str, int] | None = None
    best_f1: OperatingPoint | None = None
    error_analysis: ErrorAnalysis | None = None

    @property
    def headline(self) -> dict[str, float]:
        """AP and AP50, and those of the masks if they were scored."""
        names = ["ap", "ap50", *(["mask_ap", "mask_ap50"] if self.masks else [])]
        return {name: getattr(self, name) or 0.0 for name in names}
