"""Assigning a split with several configurations, a batch at a time."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from math import inf
from typing import NamedTuple

import numpy as np

from assignkit.analysis.audit.candidate_config import CandidateConfig
from assignkit.analysis.audit.tiled_matching import MAX_EXACT_PAIRS
from assignkit.data import Split
from assignkit.methods.hungarian import Hungarian
from assignkit.structures import Assignment, Scene


class AssignedBatch(NamedTuple):
    """One batch under one configuration. `rows` are its objects' rows in the split."""

    config: CandidateConfig
    rows: np.ndarray
    scene: Scene
    assignment: Assignment


def assign_split(
    configs: Sequence[CandidateConfig],
    split: Split,
    images: np.ndarray | None = None,
    on_progress: Callable[[float], None] = lambda _: None,
) -> Iterator[AssignedBatch]:
    """Yield the assignment of every batch under every configuration.

    Args:
        configs: The configurations to run. Configurations with the same `scenes` share each scene.
        split: The images, without ignore regions.
        images: The indices of the images to assign. None: all.
        on_progress: Receives the fraction done.
    """
    images = np.arange(len(split)) if images is None else images
    groups = defaultdict(list)
    for config in configs:
        groups[config.scenes].append(config)
    done_count, total_count = 0, len(configs) * int(split.objects.counts[images].sum())
    for scenes, group in groups.items():
        has_cost_matrix = any(isinstance(config.assigner, Hungarian) for config in group)
        for rows, scene in scenes.iterate_scenes(split, images, MAX_EXACT_PAIRS if has_cost_matrix else inf):
            for config in group:
                yield AssignedBatch(config, rows, scene, config.assign(scene))
                done_count += len(rows)
                on_progress(done_count / total_count)
