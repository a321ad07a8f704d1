"""The conclusion of an audit: its main assignment problem, and one recommendation."""

from pathlib import Path

import numpy as np

from assignkit.analysis.audit.candidate_config import CandidateConfig
from assignkit.analysis.audit.recommendations import recommend_remedy
from assignkit.analysis.audit.remedies import Remedy
from assignkit.analysis.commands import Recommendation, format_command
from assignkit.analysis.html_report import format_percent, truncate_name
from assignkit.analysis.supervision import Supervision, describe_problem, group_by_assignment_problem
from assignkit.data import Split
from assignkit.evaluation.groups import group_by_crowding
from assignkit.inference.layout import compute_layouts
from assignkit.runs.run import Run

_MIN_AFFECTED_FRACTION = 0.02  # A rarer problem does not justify another method or more resolution.


def conclude_audit(
    name: str,
    config: CandidateConfig,
    supervision: Supervision,
    remedies: list[Remedy],
    *,
    split: Split,
    run: Run | None,
    data: Path,
) -> tuple[str | None, str, Recommendation]:
    """Return the main problem of `config` or None, a summary of it, and the recommendation.

    Args:
        name: The entry's name.
        config: The audited configuration.
        supervision: The supervision of the objects of `split` under `config`, including conflicts.
        remedies: Empty if no object is undersupervised.
        split: The examined images.
        run: The audited model, if any.
        data: The dataset's path.
    """
    name, is_undersupervised = truncate_name(name), supervision.is_undersupervised
    stride = min(config.scenes.strides, default=0)
    boxes = compute_layouts(split, config.scenes.preprocessor).transform_objects(split)
    groups = group_by_assignment_problem(supervision, boxes, group_by_crowding(split), stride)
    affected = {problem: mask & is_undersupervised for problem, mask in groups.items()}
    problem = max(affected, key=lambda key: affected[key].sum())
    is_unassigned, fraction = supervision.positives == 0, float(affected[problem].mean())
    if fraction >= _MIN_AFFECTED_FRACTION:
        summary = (
            f"{describe_problem(problem, stride)}: with {name}, {affected[problem].sum():,} of the "
            f"{len(boxes):,} examined objects are undersupervised for this reason, and "
            f"{(affected[problem] & is_unassigned).sum():,} of those are unassigned."
        )
        return problem, summary, recommend_remedy(problem, remedies, config, run, data)

    usable = format_percent(float(np.mean(~is_undersupervised)))
    summary = f"No assignment problem: {name} gives {usable} of the examined objects usable positives."
    if is_unassigned.any() and not config.assigner.min_positives:
        cheap_remedies = [remedy for remedy in remedies if remedy.kind in ("none", "min_positives")]
        if (recommendation := recommend_remedy(problem, cheap_remedies, config, run, data)).command:
            return None, summary, recommendation
    has_path = run is not None and run.path is not None
    return (
        None,
        summary,
        Recommendation(
            change=f"Keep {name}.",
            evidence=f"The mean quality of its positives is {supervision.quality.mean():.2f}. "
            "If a trained model misses objects, inspect finds the cause.",
            command=format_command("inspect", run.path, "--data", data.absolute())
            if run and has_path
            else None,
        ),
    )
