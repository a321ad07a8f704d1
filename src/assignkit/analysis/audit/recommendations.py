"""Choosing one of the remedies for an assignment problem."""

from pathlib import Path
from typing import get_args

from assignkit.analysis.audit.candidate_config import CandidateConfig, get_run_geometry
from assignkit.analysis.audit.remedies import Remedy, RemedyKind
from assignkit.analysis.commands import (
    Recommendation,
    can_retrain,
    format_compare_command,
    get_loss_arguments,
)
from assignkit.analysis.supervision import THIN_BOXES
from assignkit.inference.frameworks.base import NATIVE, FrameworkDetector
from assignkit.runs.run import Run

# fraction of the undersupervised objects by which a lower-cost remedy may be worse than the best
_TOLERANCE = 0.05


def select_remedy(problem: str, remedies: list[Remedy]) -> Remedy | None:
    """Return the remedy to recommend, or None if no change helps. `remedies[0]` is the unchanged baseline.

    Thin boxes get more resolution: as measured in docs/tiny-objects.md, that raises AP, and more positives on the
    same features do not.
    """
    unchanged, *changes = remedies
    changes.sort(key=lambda remedy: get_args(RemedyKind).index(remedy.kind))
    resolution_changes = [remedy for remedy in changes if remedy.kind in ("stride", "size")]
    if problem == THIN_BOXES and resolution_changes:
        return resolution_changes[0]
    helpful = [remedy for remedy in changes if remedy.undersupervised < unchanged.undersupervised]
    limit = min((r.undersupervised for r in helpful), default=0) + _TOLERANCE * unchanged.undersupervised
    return next((remedy for remedy in helpful if remedy.undersupervised <= limit), None)


def recommend_remedy(
    problem: str, remedies: list[Remedy], config: CandidateConfig, run: Run | None, data: Path
) -> Recommendation:
    """Return the recommendation for `problem`, a key of `group_by_assignment_problem`.

    Args:
        problem: The main problem of `config`.
        remedies: From `RemedySearch.find_remedies(config)`.
        config: The audited configuration.
        run: The audited model, if any.
        data: The dataset's path.
    """
    unchanged, remedy = remedies[0], select_remedy(problem, remedies)
    if remedy is None:
        return Recommendation(
            change="Keep the assigner, and review the annotations of these objects.",
            evidence=f"No tested change lowers the {unchanged.undersupervised:,} undersupervised objects.",
            command=None,
        )
    before, after = unchanged.undersupervised, remedy.undersupervised
    quality = f"the mean quality of the positives from {unchanged.quality:.2f} to {remedy.quality:.2f}"
    if after < before:
        evidence = [
            f"On {remedy.objects:,} examined objects, it takes the undersupervised ones from {before:,} to "
            f"{after:,}, and {quality}."
        ]
    else:  # `select_remedy` returns such a remedy only for thin boxes.
        evidence = [
            f"On {remedy.objects:,} examined objects, it does not lower the number of undersupervised ones "
            f"({before:,} without it, {after:,} with it), and takes {quality}.",
            "It is recommended because the boxes are thinner than the finest stride, and it doubles their size "
            "relative to that stride.",
        ]
    if (unchanged.predictions, remedy.predictions) == ("run", "untrained"):
        evidence.append("The changed model is measured at initialization.")
    other_method = next((other for other in remedies if other.kind == "method"), None)
    if other_method is not None and other_method is not remedy:
        evidence.append(
            f"Of the other assigners, {other_method.entry} leaves the fewest, {other_method.undersupervised:,}. "
            "That count does not rank methods by AP."
        )
    if problem == THIN_BOXES and remedy.kind in ("stride", "size"):
        evidence.append("More positives on the same features rarely make a thin box detectable.")
    verb = "Add the pyramid level" if remedy.kind == "stride" else "Train with"
    return Recommendation(
        change=f"{verb} {remedy.change}.",
        evidence=" ".join(evidence),
        command=_format_remedy_command(unchanged, remedy, config, run, data),
    )


def _format_remedy_command(
    unchanged: Remedy, remedy: Remedy, config: CandidateConfig, run: Run | None, data: Path
) -> str | None:
    """Return a `compare` of the two entries, or an `attach` call for a model that only the user can train."""
    if can_retrain(run):
        stored = {} if run is None or isinstance(run.model, FrameworkDetector) else get_run_geometry(run)
        geometry = {key: value for key, value in config.geometry.items() if stored.get(key) != value}
        geometry |= {"oriented": True} if run is None and config.scenes.is_oriented else {}
        return format_compare_command(data, run, geometry, [unchanged.entry, remedy.entry])
    if run is None or not isinstance(run.model, FrameworkDetector) or remedy.kind == "size":
        return None
    name, _, option = remedy.entry.partition(":")
    keywords = "".join(f", {key}={value!r}" for key, value in get_loss_arguments(run, remedy.entry).items())
    return f"ak.attach(model, {option if name == NATIVE else repr(remedy.entry)}{keywords})"
