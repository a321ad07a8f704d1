"""The results of an inspection."""

from dataclasses import dataclass
from pathlib import Path

from assignkit.analysis.audit.remedies import Remedy
from assignkit.analysis.commands import Recommendation
from assignkit.analysis.inspect.diagnosis import Finding
from assignkit.analysis.inspect.groups import GroupResult
from assignkit.evaluation.error_analysis import ErrorAnalysis, OperatingPoint


@dataclass(frozen=True, kw_only=True)
class MethodCounts:
    """One method's assignment counts on the viewer's images. `positives` is the mean per object."""

    objects: int
    unassigned: int
    positives: float


@dataclass(frozen=True, kw_only=True)
class Inspection(GroupResult):
    """The result of `inspect`. Positives are those of the model's first stage, at the end of training.

    Attributes:
        annotated: False for an image outside the dataset, whose objects are the model's own detections.
        min_score: The confidence threshold.
        by_size: By sqrt(area) at the input: "<8", "8-16", "16-32", "32-96" and "96+" pixels.
        by_aspect_ratio: By the long side over the short side: "<2", "2-4" and "4+".
        by_crowding: "isolated", "overlapping" and "nested".
        by_positives: By the number of positives.
        methods: By stage, then by name. The model's own method comes first.
        errors: The misses plus the false positives of each cause.
        best_f1: The threshold with the best F1, whatever `min_score` is.
        error_analysis: The errors at `min_score`. Without annotated objects it is None, as are `summary` and
            `recommendation`.
        summary: The main cause, and whether it is label assignment, in words.
        findings: The causes, by descending number of errors.
        remedies: The changes that were evaluated, if the main cause is label assignment.
    """

    images: int
    annotated: bool
    min_score: float
    by_size: dict[str, GroupResult]
    by_class: dict[str, GroupResult]
    by_aspect_ratio: dict[str, GroupResult]
    by_crowding: dict[str, GroupResult]
    by_positives: dict[str, GroupResult]
    methods: dict[str, dict[str, MethodCounts]]
    errors: dict[str, int]
    best_f1: OperatingPoint | None
    error_analysis: ErrorAnalysis | None
    summary: str | None
    recommendation: Recommendation | None
    findings: list[Finding]
    remedies: list[Remedy]
    page: Path
