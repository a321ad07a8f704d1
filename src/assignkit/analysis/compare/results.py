"""Ranking the entries of a comparison."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from assignkit.analysis.compare.jobs import count_steps
from assignkit.analysis.compare.metrics import RunScorer
from assignkit.analysis.compare.statistics import (
    Difference,
    Estimate,
    Interval,
    compute_differences,
    compute_estimates,
)
from assignkit.analysis.compare.study import Trial
from assignkit.data import Dataset, Split
from assignkit.errors import InputError, create_unknown_name_error
from assignkit.evaluation.matching import match_detections

MIN_CONCLUSIVE_AP = 0.005


@dataclass(frozen=True, kw_only=True)
class EntryResult:
    """One entry's metrics on the validation split. Groups without objects are omitted.

    Attributes:
        model: The name of its model, or the name of the YOLO file.
        ap: The mean COCO AP over its seeds.
        interval: The 95% confidence interval of that mean.
        overall: "ap", "ap50" and "recall". Recall is COCO's, over the IoU thresholds from 0.5 to 0.95.
        ap_by_size: By sqrt(area) at the first entry's input: "<8", "8-16", "16-32", "32-96" and "96+" pixels.
        recall_by_group: The recall of thin boxes, and by aspect ratio and crowding, at IoU 0.5 and each run's best F1.
        against: Its AP minus that of each other entry.
        runs: The run directory of each seed.
    """

    model: str
    ap: float
    interval: Interval
    overall: dict[str, Estimate]
    ap_by_size: dict[str, Estimate]
    recall_by_size: dict[str, Estimate]
    recall_by_group: dict[str, Estimate]
    ap_by_class: dict[str, Estimate]
    against: dict[str, Difference]
    steps: int
    runs: list[Path]


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """The result of `compare`.

    Attributes:
        methods: The entries that finished a run, by descending AP.
        failed: For each entry with failed runs, the reason by seed.
        split: The validation split.
    """

    methods: dict[str, EntryResult]
    failed: dict[str, dict[int, str]]
    page: Path
    split: Split = field(repr=False)
    trials: dict[str, list[Trial]] = field(repr=False)

    @property
    def inconclusive(self) -> bool:
        """Whether no entry reached `MIN_CONCLUSIVE_AP`, so that their order means nothing."""
        return all(result.ap < MIN_CONCLUSIVE_AP for result in self.methods.values())

    @property
    def winner(self) -> str | None:
        """The entry that is significantly better than every other, if there is one."""
        name, result = next(iter(self.methods.items()))
        is_best = result.against and all(d.detectable and (d.mean or 0) > 0 for d in result.against.values())
        return name if is_best and not self.inconclusive else None

    @property
    def verdict(self) -> str:
        """Which entries the best one is significantly better than, in words."""
        (best, result), *others = self.methods.items()
        if self.inconclusive:
            return f"The comparison is inconclusive: no entry reached an AP of {MIN_CONCLUSIVE_AP}. Train longer."
        if not others:
            return f"Only {best} has a result, so there is nothing to compare it with."
        if sum(value is not None for value in result.overall["ap"].values) < 2:
            return f"{best} has only one seed, so there is no detectable difference. Use 3 or more."
        tied = [name for name, difference in result.against.items() if not difference.detectable]
        worse = [name for name in result.against if name not in tied]
        if not worse:
            return f"There is no detectable difference between {best} and {_join_names(tied, 'or')}."
        remainder = f" It shows no detectable difference from {_join_names(tied, 'or')}." if tied else ""
        return f"{best} is better than {_join_names(worse, 'and')}.{remainder}"

    def detections(self, name: str) -> dict[int, np.ndarray]:
        """Return, by seed, the (D, 7) image id, x1, y1, x2, y2, score and label of the entry `name` on `split`."""
        if name not in self.methods:
            raise create_unknown_name_error("entry", name, self.methods)
        return {
            trial.config.seed: trial.read_detections() for trial in self.trials[name] if trial.is_finished
        }

    def recall(self, subset: np.ndarray, *, iou: float = 0.5, min_score: float = 0.0) -> dict[str, Estimate]:
        """Return each entry's recall of the objects in `subset`, with its confidence interval over the seeds.

        Args:
            subset: A (G,) mask of `split.boxes`, or rows of it. Ignore regions never count.
            iou: The lowest IoU of a match.
            min_score: The confidence threshold.
        """
        mask = np.zeros(len(self.split.labels), bool)
        try:
            mask[subset] = True
        except IndexError as error:
            raise InputError(f"subset must select among the split's {len(mask)} objects: {error}.") from None
        mask &= ~self.split.ignore
        if not mask.any():
            raise InputError("subset selects no object.")

        def compute_recall(trial: Trial) -> float:
            if not trial.is_finished:
                return np.nan
            scores = match_detections(self.split, trial.read_detections(), iou).object_scores
            return (scores[mask] >= max(0, min_score)).mean()

        values = [list(map(compute_recall, self.trials[name])) for name in self.methods]
        return dict(zip(self.methods, compute_estimates(np.array(values)), strict=True))


def rank_entries(
    dataset: Dataset, trials: Mapping[str, list[Trial]], scorer: RunScorer
) -> dict[str, EntryResult]:
    """Return the result of each entry that has a finished run, by descending AP."""
    metrics = {
        name: [scorer.compute_metrics(trial.read_detections()) if trial.is_finished else {} for trial in runs]
        for name, runs in trials.items()
        if any(trial.is_finished for trial in runs)
    }
    names, sample = list(metrics), next(run for runs in metrics.values() for run in runs if run)
    values = {
        key: np.array([[run.get(key) for run in runs] for runs in metrics.values()], float)
        for key, value in sample.items()
        if value is not None
    }
    tables: list[dict[str, dict[str, Estimate]]] = [{table: {} for table, _ in sample} for _ in names]
    for (table, column), matrix in values.items():
        for entry_tables, estimate in zip(tables, compute_estimates(matrix), strict=True):
            entry_tables[table][column] = estimate
    differences = compute_differences(values["overall", "ap"])
    order = sorted(range(len(names)), key=lambda index: -tables[index]["overall"]["ap"].mean)
    return {
        names[index]: EntryResult(
            model=Path(trials[names[index]][0].config.model).name,
            ap=tables[index]["overall"]["ap"].mean,
            interval=tables[index]["overall"]["ap"].interval,
            **tables[index],
            against={names[other]: differences[index, other] for other in order if other != index},
            steps=count_steps(trials[names[index]][0].config, dataset),
            runs=[trial.path for trial in trials[names[index]]],
        )
        for index in order
    }


def _join_names(names: list[str], conjunction: str) -> str:
    if len(names) > 4:
        return f"{len(names)} other entries"
    return f" {conjunction} ".join(filter(None, (", ".join(names[:-1]), names[-1])))
