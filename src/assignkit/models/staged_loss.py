"""The loss of a model whose stages each have their own."""

from collections.abc import Mapping
from typing import cast

import torch
from torch import Tensor, nn

from assignkit.methods import Loss
from assignkit.structures import Assignment, Scene


class StagedLoss(Loss):
    """One loss per stage, by name. Called on a single scene, it is the loss of `main_stage`, whose report it has."""

    def __init__(self, losses: Mapping[str, Loss], main_stage: str) -> None:
        super().__init__(losses[main_stage].method, losses[main_stage].num_classes)
        self.losses, self._main_stage = nn.ModuleDict(losses), main_stage

    def _create_state(self) -> None:
        """The learned state belongs to the stages' losses."""

    @property
    def has_static_shapes(self) -> bool:
        return all(self.get_stage(name).has_static_shapes for name in self.losses)

    def get_stage(self, name: str) -> Loss:
        return cast(Loss, self.losses[name])

    def compute_stage_terms(self, scenes: Mapping[str, Scene]) -> dict[str, Tensor]:
        terms = super().compute_stage_terms(scenes)
        self.report = self.get_stage(self._main_stage).report
        return terms

    def assign(self, scene: Scene) -> Assignment:
        return self.get_stage(self._main_stage).assign(scene)

    def compute_terms(self, scene: Scene) -> dict[str, Tensor]:
        return self.get_stage(self._main_stage).compute_terms(scene)

    def create_optimizer(self) -> torch.optim.Optimizer | None:
        return self.get_stage(self._main_stage).create_optimizer()
