"""The results of an audit."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from assignkit.analysis.audit.candidate_config import PredictionSource
from assignkit.analysis.audit.conflicts import Conflicts
from assignkit.analysis.audit.counts import Counts
from assignkit.analysis.audit.remedies import Remedy
from assignkit.analysis.commands import Recommendation
from assignkit.data import Split


@dataclass(frozen=True, kw_only=True)
class MethodAudit(Counts):
    """The supervision of the objects under one method. Groups without objects are omitted.

    Attributes:
        predictions: "none" for a static assigner, and otherwise "untrained" or "run".
        by_size: By sqrt(area) at the first entry's input: "<8", "8-16", "16-32", "32-96" and "96+" pixels.
        by_aspect_ratio: By the long side over the short side: "<2", "2-4" and "4+".
        by_crowding: "isolated", "overlapping" and "nested".
        contests: The conflicts between objects.
        remedies: The evaluated changes. They are computed only for the first five methods with undersupervised
            objects, and for a framework's model only for its own method. Otherwise empty.
    """

    predictions: PredictionSource
    by_size: dict[str, Counts]
    by_class: dict[str, Counts]
    by_aspect_ratio: dict[str, Counts]
    by_crowding: dict[str, Counts]
    contests: Conflicts
    remedies: list[Remedy]


@dataclass(frozen=True, kw_only=True)
class Audit:
    """The result of `audit`. The summary and the recommendation are about the first of `methods`.

    Attributes:
        methods: By entry. With a run, its own method comes first.
        cause: The main assignment problem, or None: "thin_boxes", "nested_objects", "overlapping_objects" or
            "unmatched_objects".
        summary: That problem and its extent, in words.
        split: The audited images, without ignore regions.
        positives: For each method, (G,) the positive counts of the objects in `split.boxes`.
    """

    methods: dict[str, MethodAudit]
    cause: str | None
    summary: str
    recommendation: Recommendation
    page: Path
    split: Split = field(repr=False)
    positives: dict[str, np.ndarray] = field(repr=False)

    @property
    def advice(self) -> str:
        """The summary, the recommended change and its evidence."""
        return f"{self.summary} {self.recommendation.change} {self.recommendation.evidence}"

    @property
    def command(self) -> str | None:
        """The command that tests the recommended change."""
        return self.recommendation.command
