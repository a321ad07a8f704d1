"""Running a model over the inspected images: its errors, and the supervision of each object."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from assignkit.analysis.audit.batching import assign_split
from assignkit.analysis.audit.candidate_config import CandidateConfig
from assignkit.analysis.audit.conflicts import ConflictAccumulator
from assignkit.analysis.audit.dataset_selection import sample_objects
from assignkit.analysis.inspect.images import annotate_with_detections
from assignkit.analysis.plot_data import extract_positives
from assignkit.analysis.sampling import select_evenly
from assignkit.analysis.supervision import Supervision
from assignkit.data import Split
from assignkit.evaluation.error_causes import CAUSES, Errors, classify_errors
from assignkit.evaluation.groups import compute_sizes
from assignkit.evaluation.matching import CandidateScores
from assignkit.evaluation.split_detection import detect_split
from assignkit.inference.limits import compute_max_detections
from assignkit.runs.run import Run

_VIEWER_IMAGE_COUNT = 6
_EXAMPLES_PER_CAUSE = 8
_PSEUDO_LABEL_SCORE = 0.3  # or half the highest score, if that is lower
_MIN_DRAWN_WEIGHT = 0.1  # relative to the object's highest weight


@dataclass(frozen=True, kw_only=True)
class SupervisionPass:
    """The `supervision` of the objects, and for some rows the (P, 2) `positive_points` that carry weight."""

    supervision: Supervision
    positive_points: dict[int, np.ndarray]


def find_errors(
    run: Run,
    split: Split,
    min_score: float | None,
    on_progress: Callable[[float], None],
    *,
    is_annotated: bool,
) -> Errors:
    """Return the errors of `run` on `split`. Without annotations, confident detections become the objects."""
    max_detections = max(compute_max_detections(split), run.metadata.max_detections)
    candidates = CandidateScores(split)
    results = detect_split(run, split, max_detections, show=on_progress, on_detections=candidates.add)
    if is_annotated:
        return classify_errors(split, results.rows, candidates.scores, min_score)
    scores = results.rows[:, -2]
    min_score = min(_PSEUDO_LABEL_SCORE, scores.max(initial=0) / 2) if min_score is None else min_score
    split = annotate_with_detections(split, results.rows[scores >= min_score])
    return classify_errors(split, results.rows, None, min_score)


def measure_supervision(
    config: CandidateConfig, split: Split, drawn_rows: np.ndarray, on_progress: Callable[[float], None]
) -> SupervisionPass:
    """Assign `split`, which has no ignore regions, and keep the positives of the objects in `drawn_rows`."""
    accumulator, points = ConflictAccumulator(sample_objects(split), len(config.scenes.strides)), {}
    for batch in assign_split([config], split, None, on_progress):
        accumulator.add(batch)
        for gt_index in np.flatnonzero(np.isin(batch.rows, drawn_rows)).tolist():
            layer = extract_positives(batch.assignment, int(batch.scene.objects.image[gt_index]))
            is_drawn = (layer.gt_index == gt_index) & (layer.normalize_value("weight") >= _MIN_DRAWN_WEIGHT)
            points[int(batch.rows[gt_index])] = layer.points[is_drawn]
    return SupervisionPass(supervision=accumulator.supervision, positive_points=points)


def select_viewer_images(errors: Errors) -> list[int]:
    """Return the indices of a typical image, the most crowded image, the two with most misses, and a sample."""
    split = errors.split
    object_counts, miss_counts = (
        np.bincount(split.objects.image_indices[mask], minlength=len(split))
        for mask in (~split.ignore, errors.is_missed)
    )
    images = object_counts.argsort(kind="stable")[min(len(split) - 1, (object_counts == 0).sum()) :]
    worst = images[(-miss_counts[images]).argsort(kind="stable")][:2]
    selected = [
        images[len(images) * 2 // 3],
        images[-1],
        *worst,
        *images[select_evenly(len(images), _VIEWER_IMAGE_COUNT)],
    ]
    return list(dict.fromkeys(map(int, selected)))[:_VIEWER_IMAGE_COUNT]


def select_examples(causes: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """Return indices of each of the (N,) `causes`, evenly spaced from the smallest of the N `boxes` up."""
    order = compute_sizes(boxes).argsort(kind="stable")
    sorted_causes = causes[order]
    groups = [order.compress(sorted_causes == cause) for cause in range(len(CAUSES))]
    return np.concatenate([group[select_evenly(len(group), _EXAMPLES_PER_CAUSE)] for group in groups])
