"""Dynamic loss scaling for float16."""

import torch
from torch import Tensor

_INITIAL_SCALE = 2.0**16


class LossScaler:
    """A loss scale with the update rule and checkpoint keys of `torch.amp.GradScaler`, and public state tensors.

    A graph runner has to save and restore that state, which `GradScaler` creates lazily and keeps private.
    """

    def __init__(self, device: torch.device, growth_interval: int = 2000) -> None:
        self._growth_interval = growth_interval
        self.scale = torch.full((), _INITIAL_SCALE, device=device)
        self.finite_step_count = torch.zeros((), dtype=torch.int32, device=device)

    def update(self, is_finite: Tensor) -> None:
        """Halve the scale after a non-finite step, and double it after `growth_interval` finite steps."""
        self.finite_step_count.add_(1).mul_(is_finite).remainder_(self._growth_interval)
        self.scale.mul_(torch.where(is_finite, 1.0 + (self.finite_step_count == 0), 0.5))

    def state_dict(self) -> dict[str, float]:
        return {"scale": self.scale.item(), "_growth_tracker": self.finite_step_count.item()}

    def load_state_dict(self, state: dict[str, float]) -> None:
        self.scale.fill_(state["scale"])
        self.finite_step_count.fill_(state["_growth_tracker"])
