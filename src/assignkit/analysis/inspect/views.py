"""The assignment of each stage of one image by each method."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from assignkit.analysis.model_inputs import (
    assign_stage,
    compute_scenes,
    create_alternative_loss,
    fix_seed,
    get_stage_loss,
)
from assignkit.analysis.plot_data import PriorLayer, extract_context_layers, extract_positives
from assignkit.data.loader import Batch
from assignkit.errors import InputError
from assignkit.methods import Assigner
from assignkit.models.fpn import FPN
from assignkit.runs.run import Run
from assignkit.structures import Assignment, Grid, Scene

_PROGRESS_VALUES = (0.0, 0.25, 0.5, 0.75, 1.0)  # at which a method with a schedule is shown


@dataclass(frozen=True, kw_only=True)
class View:
    """One assignment of one image.

    Attributes:
        method: The alternative method's name, or None for the model's own method.
        progress: None if the method has no schedule.
        strides: Empty without a grid.
        positive_counts: (G,) for each object.
        layers: "positives", and any context layers.
    """

    stage: str
    method: str | None
    progress: float | None
    strides: list[float]
    soft: bool
    positive_counts: np.ndarray
    layers: dict[str, PriorLayer]


class ViewBuilder:
    """Assigns images with the method that trained `run`, and with the `alternatives`.

    Attributes:
        errors: For an alternative that could not assign some stage, the reason.
    """

    def __init__(self, run: Run, alternatives: Mapping[str, Assigner]) -> None:
        self._run, self._alternatives = run, alternatives
        self.errors: dict[str, str] = {}

    def build_views(self, batch: Batch) -> list[View]:
        """Return the views of a batch of one image."""
        views: list[View] = []
        scenes, features = self._run_model(batch)
        for stage, scene in scenes.items():
            trained_loss, assign = get_stage_loss(self._run, stage), partial(assign_stage, self._run, stage)
            try:
                views += self._iterate_views(stage, None, trained_loss.method, assign, scene, features)
            except NotImplementedError:  # The loss of this stage has no assignment.
                continue
            for name, assigner in self._alternatives.items():
                try:
                    with fix_seed():
                        assign_alternative = create_alternative_loss(assigner, trained_loss, scene).assign
                        views += self._iterate_views(stage, name, assigner, assign_alternative, scene, [])
                except InputError as error:
                    self.errors[name] = str(error)
        return views

    def _run_model(self, batch: Batch) -> tuple[dict[str, Scene], list[Tensor]]:
        """Return the scenes, and the FPN features if the method transforms them in training."""
        features: list[Tensor] = []
        with ExitStack() as hooks:
            for module in self._run.model.modules() if self._run.method.transform else ():
                if isinstance(module, FPN):
                    hooks.enter_context(module.register_forward_hook(lambda _, __, out: features.extend(out)))
            return compute_scenes(self._run, batch), features

    def _iterate_views(
        self,
        stage: str,
        method: str | None,
        assigner: Assigner,
        assign: Callable[[Scene], Assignment],
        scene: Scene,
        features: list[Tensor],
    ) -> Iterator[View]:
        grid = scene.priors if isinstance(scene.priors, Grid) else None
        has_schedule = bool(features and grid) or assigner.uses_progress
        for progress in _PROGRESS_VALUES if has_schedule else (None,):
            assignment = assign(scene if progress is None else replace(scene, progress=progress))
            layers = {"positives": extract_positives(assignment, 0)} | extract_context_layers(assignment, 0)
            if features and grid:
                layers["depressed"] = self._find_depressed_cells(features, grid, progress)
            yield View(
                stage=stage,
                method=method,
                progress=progress,
                strides=list(scene.level_strides),
                soft=assignment.soft,
                positive_counts=assignment.positives.cpu().numpy(),
                layers=layers,
            )

    def _find_depressed_cells(self, features: list[Tensor], grid: Grid, progress: float | None) -> PriorLayer:
        """Return the cells in which the method's transform changes more channels than in the others."""
        assert self._run.method.transform is not None
        transformed = self._run.method.transform([level.clone() for level in features], progress)
        fractions = [
            (a != b)[0].float().mean(0).flatten() for a, b in zip(features, transformed, strict=True)
        ]
        is_depressed = torch.cat([level > (level.min() + level.max()) / 2 for level in fractions])
        prior, cpu_grid = np.flatnonzero(is_depressed.cpu()) * grid.priors_per_cell, grid.to("cpu")
        return PriorLayer(np.zeros_like(prior), cpu_grid.points.numpy()[prior], cpu_grid.level.numpy()[prior])
