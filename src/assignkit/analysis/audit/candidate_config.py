"""An audited configuration: an assigner, and the priors and predictions that it is given."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

from msgspec import structs

from assignkit.analysis.audit.scenes import InitialScenes, ModelScenes
from assignkit.analysis.audit.tiled_matching import MAX_EXACT_PAIRS, match_in_tiles
from assignkit.analysis.model_inputs import assign_stage, create_alternative_loss, get_stage_loss
from assignkit.data import Split
from assignkit.errors import InputError
from assignkit.inference.frameworks.base import FrameworkDetector
from assignkit.methods import Assigner, Loss, create_assigner
from assignkit.methods.hungarian import Hungarian
from assignkit.runs.run import Run
from assignkit.structures import Assignment, Grid, Scene
from assignkit.training.defaults import resolve_config

PredictionSource = Literal["none", "untrained", "run"]

DENSE_MODEL = {"model": "fcos"}  # It takes every method, with that method's own points or anchors.


@dataclass(frozen=True, eq=False, kw_only=True)
class CandidateConfig:
    """One method on one input size and pyramid.

    Attributes:
        method: Its name with any options, as in an entry.
        geometry: The settings that decide its input size and priors, without those that are None.
        is_run_method: It is the method of the audited run, with at most another `min_positives`.
        assign_scene: Assigns a scene of `scenes`, with any learned state.
    """

    method: str
    geometry: dict[str, Any]
    is_run_method: bool
    assigner: Assigner
    scenes: InitialScenes | ModelScenes
    assign_scene: Callable[[Scene], Assignment]

    @property
    def prediction_source(self) -> PredictionSource:
        if not self.assigner.requires_predictions:
            return "none"
        return "run" if isinstance(self.scenes, ModelScenes) else "untrained"

    def assign(self, scene: Scene) -> Assignment:
        """Assign `scene`. Hungarian matching runs in tiles if the scene is one grid with too many pairs."""
        image_count, prior_count = scene.shape
        is_oversized = image_count == 1 and len(scene.objects) * prior_count > MAX_EXACT_PAIRS
        if type(self.assigner) is Hungarian and isinstance(scene.priors, Grid) and is_oversized:
            return match_in_tiles(self.assigner, scene)
        return self.assign_scene(scene)


class ConfigFactory:
    """Creates an audit's configurations, which share forward passes if they run the model at the same input size.

    Args:
        run: The audited model, if any.
        split: The audited images, without ignore regions.
        num_classes: The number of labels in `split`.
    """

    def __init__(self, run: Run | None, split: Split, num_classes: int) -> None:
        self.run, self._split, self._num_classes = run, split, num_classes
        self.is_framework = run is not None and isinstance(run.model, FrameworkDetector)
        self._model_scenes: dict[tuple[int, int | None], ModelScenes] = {}

    def create_run_config(self, geometry: dict[str, Any]) -> CandidateConfig:
        """Return the run's own method and options. `geometry` overrides the run's."""
        assert self.run is not None
        geometry = get_run_geometry(self.run) | geometry
        scenes = self._get_model_scenes(geometry)
        if not self.is_framework:
            anchors = structs.asdict(self.run.config.network).items()
            keys = ("anchor_scale", "anchor_octaves", "anchor_ratios")
            geometry = {f"network.{key}": value for key, value in anchors if key in keys and value} | geometry
        assigner = get_stage_loss(self.run, scenes.stage).method
        config = self._create_candidate(self.run.config.method, geometry, assigner, is_run_method=True)
        if config.scenes is not scenes:
            return config
        return replace(config, assign_scene=partial(assign_stage, scenes.run, scenes.stage))

    def create_config(self, method: str, geometry: dict[str, Any]) -> CandidateConfig:
        """Return `method` with its published options, and with the `min_positives` of the run if there is one."""
        options = {}
        if self.run is not None:
            geometry = get_run_geometry(self.run) | geometry
            stage = self._get_model_scenes(geometry).stage
            options["min_positives"] = get_stage_loss(self.run, stage).method.min_positives
        return self._create_candidate(
            method, geometry, create_assigner(method, **options), is_run_method=False
        )

    def derive_config(
        self, config: CandidateConfig, geometry: dict[str, Any], min_positives: int | None = None
    ) -> CandidateConfig:
        """Return `config` with other settings in its `geometry`, or with another `min_positives`."""
        geometry, assigner = config.geometry | geometry, config.assigner
        if min_positives is not None:
            assigner = replace(assigner, min_positives=min_positives)
        elif config.is_run_method:
            return self.create_run_config(geometry)
        return self._create_candidate(config.method, geometry, assigner, is_run_method=config.is_run_method)

    def _create_candidate(
        self, method: str, geometry: dict[str, Any], assigner: Assigner, *, is_run_method: bool
    ) -> CandidateConfig:
        create = partial(CandidateConfig, method=method, is_run_method=is_run_method, assigner=assigner)
        if self._split.is_oriented and not assigner.supports_oriented:
            raise InputError(f"{method} takes only upright boxes, and the audited boxes are oriented.")
        if self.is_framework and (keys := geometry.keys() - {"size"}):
            raise InputError(f"A framework's model has its own priors, so {min(keys)} cannot be set.")
        if self.run is not None and (self.is_framework or is_run_method or assigner.requires_predictions):
            scenes = self._get_model_scenes(geometry)
            strides = self.run.config.network.strides
            has_run_strides = tuple(geometry.get("network.strides", strides)) == strides
            if self.is_framework or (has_run_strides and (is_run_method or scenes.strides)):
                loss = create_alternative_loss(
                    assigner, get_stage_loss(self.run, scenes.stage), scenes.sample
                )
                if not is_run_method:
                    loss.assign(scenes.sample)  # Raises InputError if the method cannot assign this model.
                sizes = {"size": scenes.run.config.inference_size, "max_size": scenes.run.config.max_size}
                geometry = {key: sizes.get(key, x) for key, x in geometry.items() if key != "eval_size"}
                return create(geometry=geometry, scenes=scenes, assign_scene=loss.assign)
        config = resolve_config(geometry | DENSE_MODEL | {"method": method})
        initial_scenes = InitialScenes(
            config, assigner, self._num_classes, is_oriented=self._split.is_oriented
        )
        initial_scenes.check_memory(self._split)
        resolved = {"size": config.inference_size, "network.strides": config.network.strides}
        resolved |= {"max_size": config.max_size} if config.max_size else {}
        return create(
            geometry={key: value for key, value in geometry.items() if key != "eval_size"} | resolved,
            scenes=initial_scenes,
            assign_scene=Loss(assigner, self._num_classes).eval().assign,
        )

    def _get_model_scenes(self, geometry: dict[str, Any]) -> ModelScenes:
        assert self.run is not None
        sizes = {key: value for key, value in geometry.items() if key in ("size", "max_size", "eval_size")}
        config = resolve_config(sizes)
        key = config.inference_size, config.max_size
        if key not in self._model_scenes:
            run = replace(
                self.run, config=structs.replace(self.run.config, eval_size=key[0], max_size=key[1])
            )
            if isinstance(run.model, FrameworkDetector):
                run = replace(run, model=run.model.replace(size=key[0]))
            self._model_scenes[key] = ModelScenes(run, self._split)
        return self._model_scenes[key]


def get_run_geometry(run: Run) -> dict[str, Any]:
    """Return the input size of `run`, and its strides unless it is a framework's model."""
    config = run.config
    geometry = {
        "size": config.inference_size,
        "max_size": config.max_size,
        "network.strides": config.network.strides,
    }
    return {key: value for key, value in geometry.items() if value}
