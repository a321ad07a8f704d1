"""Changes that could give undersupervised objects better positives. Each is evaluated by assigning again."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from math import log2
from typing import Any, Literal

import numpy as np
from msgspec import to_builtins

from assignkit.analysis.audit.batching import assign_split
from assignkit.analysis.audit.candidate_config import CandidateConfig, ConfigFactory, PredictionSource
from assignkit.analysis.audit.conflicts import ConflictAccumulator
from assignkit.analysis.audit.dataset_selection import get_object_rows, sample_objects
from assignkit.analysis.audit.scenes import InitialScenes
from assignkit.analysis.experiment_spec import format_setting, set_method_option
from assignkit.analysis.sampling import select_evenly
from assignkit.analysis.supervision import Supervision
from assignkit.data import Split
from assignkit.errors import InputError
from assignkit.evaluation.groups import group_by_crowding
from assignkit.runs.settings import merge_settings
from assignkit.training.defaults import resolve_config

RemedyKind = Literal["none", "min_positives", "method", "stride", "size"]  # by ascending training cost

_MAX_SIZE = 4096
_MIN_STRIDE = 4
_MIN_POSITIVES = (1, 4)
_ALTERNATIVE_METHODS = ("atss", "simota", "tal")  # tried besides the audited ones
_MAX_MODEL_IMAGES = 32


@dataclass(frozen=True, kw_only=True)
class Remedy:
    """One change, and the supervision of the examined objects after it.

    Attributes:
        change: A description of the change.
        entry: The change as an entry of `compare --methods`.
        undersupervised: How many objects are unassigned or weak, or lose their priors.
        positives: The mean number of positives per object.
        quality: The mean quality of an object's positives.
    """

    change: str
    kind: RemedyKind
    entry: str
    predictions: PredictionSource
    objects: int
    unassigned: int
    undersupervised: int
    positives: float
    quality: float


class RemedySearch:
    """Evaluates changes on `split`, or with a model on a few of its images that have undersupervised objects.

    Args:
        factory: Creates the changed configurations.
        split: The examined images, without ignore regions.
        audited: The supervision of `split` under each audited configuration. The first selects the images.
    """

    def __init__(
        self, factory: ConfigFactory, split: Split, audited: Mapping[CandidateConfig, Supervision]
    ) -> None:
        if factory.run is not None:
            images = np.unique(split.objects.image_indices[next(iter(audited.values())).is_undersupervised])
            images = images[select_evenly(len(images), _MAX_MODEL_IMAGES)]
            rows, split = get_object_rows(split, images), split.take(images)
            audited = {config: supervision.select_objects(rows) for config, supervision in audited.items()}
        self._factory, self._split, self._supervision = factory, split, dict(audited)
        self._alternatives = [config for config in audited if not config.is_run_method]
        self._is_examined = sample_objects(split) & (group_by_crowding(split).indices > 0)

    def find_remedies(self, base: CandidateConfig) -> list[Remedy]:
        """Return `base` unchanged, then each change and the best other method, by ascending `undersupervised`."""
        changes = list(self._iterate_changes(base))
        changes += [("method", f"method {other.method}", other) for other in self._list_alternatives(base)]
        self._assign([config for _, _, config in changes if config not in self._supervision], base)
        remedies = [self._create_remedy(kind, change, config, base) for kind, change, config in changes]
        remedies.sort(key=lambda remedy: (remedy.undersupervised, -remedy.quality))
        worse_methods = [remedy for remedy in remedies if remedy.kind == "method"][1:]
        unchanged = self._create_remedy("none", "no change", base, base)
        return [unchanged, *(remedy for remedy in remedies if remedy not in worse_methods)]

    def _iterate_changes(self, base: CandidateConfig) -> Iterator[tuple[RemedyKind, str, CandidateConfig]]:
        derive, strides = self._factory.derive_config, base.geometry.get("network.strides")
        for count in _MIN_POSITIVES:
            if base.assigner.min_positives < count:
                yield "min_positives", f"min_positives={count}", derive(base, {}, count)
        if not base.scenes.strides:
            return
        if strides and (stride := strides[0] // 2) >= _MIN_STRIDE:
            finer = derive(base, {"network.strides": (stride, *strides)})
            yield "stride", f"P{log2(stride):.0f} (stride {stride})", finer
        sizes = {key: 2 * value for key, value in base.geometry.items() if key in ("size", "max_size")}
        if max(sizes.values()) <= _MAX_SIZE:
            with suppress(InputError):  # It does not fit in memory.
                yield "size", f"input size {sizes['size']}", derive(base, sizes)

    def _list_alternatives(self, base: CandidateConfig) -> list[CandidateConfig]:
        def get_sizes(config: CandidateConfig) -> list[Any]:
            return [config.geometry.get(key) for key in ("size", "max_size", "network.strides")]

        if not base.scenes.strides:
            return []
        alternatives = [config for config in self._alternatives if get_sizes(config) == get_sizes(base)]
        for name in _ALTERNATIVE_METHODS:
            if not any(config.method == name for config in alternatives):
                geometry = {key: value for key, value in base.geometry.items() if "anchor" not in key}
                with suppress(InputError):
                    alternatives.append(self._factory.create_config(name, geometry))
                    self._alternatives.append(alternatives[-1])
        return [
            config
            for config in alternatives
            if type(config.assigner) is not type(base.assigner) and self._can_train(config)
        ]

    def _can_train(self, config: CandidateConfig) -> bool:
        """Return whether the audited model could be trained with the method of `config`."""
        run = self._factory.run
        if run is None or self._factory.is_framework:
            return (
                run is None or not config.assigner.soft
            )  # A soft method would replace the framework's loss.
        try:
            resolve_config(merge_settings(None, to_builtins(run.config) | {"method": config.method}))
        except InputError:
            return False
        return True

    def _assign(self, configs: list[CandidateConfig], base: CandidateConfig) -> None:
        """Record the supervision under each of `configs`.

        Examining conflicts is slow. It covers only the objects that lose their priors under `base`, unless these are
        at least a third of the undersupervised objects.
        """
        supervision = self._supervision[base]
        has_conflicts = 3 * supervision.loses_priors.sum() >= supervision.is_undersupervised.sum()
        is_examined = supervision.loses_priors | (self._is_examined & has_conflicts)
        accumulators = {
            config: ConflictAccumulator(is_examined, len(config.scenes.strides)) for config in configs
        }
        for batch in assign_split(configs, self._split):
            accumulators[batch.config].add(batch)
        self._supervision |= {config: accumulator.supervision for config, accumulator in accumulators.items()}

    def _create_remedy(
        self, kind: RemedyKind, change: str, config: CandidateConfig, base: CandidateConfig
    ) -> Remedy:
        method, supervision = config.method, self._supervision[config]
        # Without a run, the audit is of the published rule, and `compare` would set min_positives=1.
        is_published = kind == "none" and self._factory.run is None and isinstance(base.scenes, InitialScenes)
        if kind == "min_positives" or is_published:
            method = set_method_option(method, "min_positives", config.assigner.min_positives)
        settings = [
            format_setting(*item) for item in config.geometry.items() if item not in base.geometry.items()
        ]
        if kind == "size" and self._factory.run and self._factory.run.config.eval_size and base.is_run_method:
            settings += [] if self._factory.is_framework else [format_setting("eval_size", None)]
        return Remedy(
            change=change,
            kind=kind,
            entry="+".join([method, *settings]),
            predictions=config.prediction_source,
            objects=len(supervision.quality),
            unassigned=int((supervision.positives == 0).sum()),
            undersupervised=int(supervision.is_undersupervised.sum()),
            positives=float(supervision.positives.mean()),
            quality=float(supervision.quality.mean()),
        )
