"""The unified loss (Cai et al., 2020, arXiv 2006.06568): sampling and weighting are both a factor on each sample."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from torch import Tensor

from assignkit.errors import InputError
from assignkit.losses import Positives, Term
from assignkit.losses.terms import reduce_terms
from assignkit.methods.base import Assigner, Loss, create_oriented_error
from assignkit.methods.registry import Registry
from assignkit.ops.sampling import sample_priors
from assignkit.options import Options
from assignkit.structures import Assignment, Scene


class SamplerConfig(NamedTuple):
    """The number of priors sampled per image, and the maximum fraction of positives among them."""

    sample_count: int
    positive_fraction: float


class StageSpec(NamedTuple):
    """The detector stage that is weighted: its loss terms, its sampler if it always samples, and its mask loss."""

    compute_loss_terms: Callable[[Positives], dict[str, Term]]
    sampler: SamplerConfig | None = None
    has_masks: bool = False


@dataclass(frozen=True, kw_only=True)
class Weighting(Options):
    """The base class of weightings. Its fields are the options, and its class attributes the capabilities."""

    requires_variances: ClassVar[bool] = False  # The head must predict `Predictions.log_variances`.
    requires_soft_targets: ClassVar[bool] = False
    samples_by_loss: ClassVar[bool] = False  # `sample_priors` reads the predictions.
    supports_softmax: ClassVar[bool] = True  # It can weight the second stage of an R-CNN.
    supports_oriented: ClassVar[bool] = True  # It takes oriented boxes, if the method does.
    max_grad_norm: ClassVar[float | None] = None  # Applies if the training preset does not clip.

    def supports_method(self, method: Assigner) -> bool:
        """Return whether this weighting can be combined with `method`."""
        has_targets = method.has_soft_targets or not self.requires_soft_targets
        return method.supports_weighting and not method.soft and has_targets

    def sample_priors(self, positives: Positives, stage: StageSpec) -> Assignment:
        """Return the assignment of `positives`, with only the sampled priors valid."""
        return sample_priors(positives.assignment, *stage.sampler) if stage.sampler else positives.assignment

    def weight_terms(self, positives: Positives, terms: dict[str, Term]) -> dict[str, Term]:
        """Return the stage's `terms` with this weighting's factors."""
        return terms

    def create_loss(self, method: Assigner, num_classes: int, stage: StageSpec) -> "WeightedLoss":
        """Return the loss module. A weighting with learned state overrides this instead of `weight_terms`."""
        return WeightedLoss(method, num_classes, self, stage)


WEIGHTINGS: Registry[Weighting] = Registry("weighting", Weighting)


class WeightedLoss(Loss):
    """The terms of `stage` on the assignment of `method`, sampled and weighted by `weighting`."""

    def __init__(self, method: Assigner, num_classes: int, weighting: Weighting, stage: StageSpec) -> None:
        super().__init__(method, num_classes)
        self.weighting, self.stage_spec = weighting, stage

    def create_positives(self, assignment: Assignment) -> Positives:
        """Return the positives of `assignment`, with the method's learned state."""
        return Positives(assignment, getattr(self, self.method.state_name))

    def sample_priors(self, scene: Scene) -> Assignment:
        """Return the sampled assignment, without the values that a subclass's `assign` adds for visualization."""
        return self.weighting.sample_priors(self.create_positives(super().assign(scene)), self.stage_spec)

    def assign(self, scene: Scene) -> Assignment:
        return self.sample_priors(scene)

    def _validate_scene(self, scene: Scene) -> None:
        super()._validate_scene(scene)
        if scene.objects.is_oriented and not self.weighting.supports_oriented:
            raise create_oriented_error(self.weighting)

    def compute_terms(self, scene: Scene) -> dict[str, Tensor]:
        positives = self.create_positives(self.sample_priors(scene))
        terms = self.stage_spec.compute_loss_terms(positives)
        return reduce_terms(self.weighting.weight_terms(positives, terms))

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, weighting={self.weighting}"


def get_single_term[T](terms: dict[str, Term], term_type: type[T]) -> tuple[str, T]:
    """Return the name and the value of the only term of `term_type`."""
    matches = [(name, term) for name, term in terms.items() if isinstance(term, term_type)]
    if len(matches) != 1:
        raise InputError(f"A weighting needs a loss with one {term_type.__name__}, got {len(matches)}.")
    return matches[0]
