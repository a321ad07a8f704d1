"""Loading any supported model as a `Run`: a run directory, or a model of Ultralytics, torchvision or transformers."""

from collections.abc import Sequence
from dataclasses import replace
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

from msgspec import structs
from rich.console import Console
from torch import nn

from assignkit.data import Dataset
from assignkit.data.augment import Sizing
from assignkit.errors import InputError
from assignkit.inference.frameworks.base import FrameworkDetector
from assignkit.inference.limits import COCO_MAX_DETECTIONS
from assignkit.runs.config import Config
from assignkit.runs.device import select_device
from assignkit.runs.run import Run, load as load_run_directory
from assignkit.runs.run_directory import RunMetadata
from assignkit.runs.settings import merge_settings, resolve_loaded
from assignkit.structures import Head, Method

type ModelSource = str | Path | Run | nn.Module

ULTRALYTICS_SUFFIXES = (".pt", ".yaml", ".yml")
_FRAMEWORKS = ("ultralytics", "torchvision", "transformers")
_FRAMEWORK_SETTINGS = ("eval_size", "detect.nms_iou", "detect.min_score")


def load(
    run: ModelSource, device: str = "auto", *, classes: Sequence[str] | None = None, **settings: Any
) -> Run:
    """Load a model for `evaluate`, `predict`, `audit` and `inspect`. This needs no network.

    Args:
        run: A run directory, an Ultralytics `.pt` or `.yaml` file, a transformers directory, or a model that
            `attach` supports, which is copied.
        device: "auto", or a PyTorch device type.
        classes: The name of each label of a framework's model. None: its own names, or else the dataset's.
        settings: For a run directory, any setting that its weights do not depend on, such as `eval_size` and `detect`.
            For a framework's model, `eval_size`, `detect.nms_iou` and `detect.min_score`.

    Returns:
        The model in evaluation mode on `device`, with its settings and class names.
    """
    if isinstance(run, Run):
        raise InputError("run is already loaded. Pass its directory to load it with other settings.")
    path = Path(run) if isinstance(run, str | Path) else None
    if path is not None and (framework := _identify_framework(path)) is None:
        if classes is not None:
            raise InputError(f"classes is for a framework's model, but {path} is a run directory.")
        return load_run_directory(path, device, **settings)
    settings = merge_settings(None, settings)
    if unsupported := [key for key in settings if key not in _FRAMEWORK_SETTINGS]:
        raise InputError(
            f"A framework's model takes the settings {_FRAMEWORK_SETTINGS}, got {unsupported[0]}."
        )
    detector = _wrap_model(run) if path is None else import_framework(str(framework)).load_detector(path)
    if classes is not None:
        if len(classes) != detector.num_classes:
            raise InputError(f"classes must have {detector.num_classes} names, got {len(classes)}.")
        detector.class_names = list(classes)
    defaults = Config(
        model=detector.title,
        batch_size=1,
        precision="fp32",
        oriented=detector.is_oriented,
        detect=detector.default_config,
    )
    config = resolve_loaded(defaults, {"eval_size": detector.size} | settings)
    return _create_run(detector.replace(size=config.inference_size).to(select_device(device)), config)


def ensure_loaded(run: ModelSource) -> Run:
    """Return `run` if it is loaded, and otherwise load it with the default settings."""
    return run if isinstance(run, Run) else load(run)


def import_framework(name: str) -> ModuleType:
    """Return the module of `inference.frameworks` for the installed framework `name`."""
    if find_spec(name) is None:
        raise InputError(f"This model needs the package {name}. Install it with: pip install {name}")
    return import_module(f"assignkit.inference.frameworks.{name}")


def _identify_framework(path: Path) -> str | None:
    if path.is_dir():
        return "transformers" if (path / "config.json").is_file() else None
    return "ultralytics" if path.suffix in ULTRALYTICS_SUFFIXES else None


def _wrap_model(model: Any) -> FrameworkDetector:
    while isinstance(model, nn.parallel.DistributedDataParallel) or "_orig_mod" in getattr(
        model, "_modules", ()
    ):
        (model,) = model.children()
    packages = [base.__module__.partition(".")[0] for base in type(model).__mro__]
    if (framework := next((name for name in packages if name in _FRAMEWORKS), None)) is None:
        raise InputError(
            f"run must be a path or a model of {', '.join(_FRAMEWORKS)}, got {type(model).__name__}."
        )
    return import_framework(framework).wrap_model(model)


def _create_run(detector: FrameworkDetector, config: Config) -> Run:
    labels, loss = tuple(range(detector.num_classes)), detector.attachment.loss
    metadata = RunMetadata(
        classes=tuple(detector.class_names or map(str, labels)),
        category_ids=labels,
        max_detections=COCO_MAX_DETECTIONS,
        counts={},
        split_seed=None,
    )
    method = Method(
        name=detector.method_name,
        assigner=loss.assign,
        make_loss=lambda _: loss,
        head=Head(),
        model=config.model,
    )
    weighting = detector.attachment.first_stage.loss_arguments.get("weighting")
    config = structs.replace(config, method=detector.method_text, weighting=weighting)
    return Run(config, metadata, method, detector, loss, detector.path)


def configure_for_prediction(run: Run) -> Run:
    """Return `run` with its framework's NMS defaults for prediction, which may differ from those for validation."""
    if not isinstance(run.model, FrameworkDetector):
        return run
    return replace(run, model=run.model.replace(is_predicting=True))


def get_assigner_note(run: Run | None) -> str | None:
    """Return which assigner is assumed for `run` and how to name another, or None if its method is known."""
    return run.model.assigner_note if run is not None and isinstance(run.model, FrameworkDetector) else None


def get_preprocessor(run: Run) -> Sizing | FrameworkDetector:
    """Return the preprocessor that resizes the images of `run`, for `compute_layouts`."""
    if isinstance(run.model, FrameworkDetector):
        return run.model
    return Sizing(run.config.inference_size, run.config.max_size)


def adopt_classes(run: Run, dataset: Dataset, console: Console, *, may_rebuild: bool = False) -> Run:
    """Return `run` with the class names of `dataset`, if it is a framework's model without names of its own.

    Args:
        run: A loaded model.
        dataset: The dataset that it is about to run on.
        console: Receives a note on how the labels were mapped.
        may_rebuild: Give a model that lacks some of the classes a new class head, as fine-tuning would.
    """
    detector = run.model
    if not isinstance(detector, FrameworkDetector):
        return run
    is_definition = detector.path is not None and detector.path.suffix in ULTRALYTICS_SUFFIXES[1:]
    labels = None if detector.class_names else detector.infer_labels(dataset)
    used_labels = {label for split in dataset.splits.values() for label in set(split.labels.tolist())}
    lacks_classes = labels is None and any(dataset.classes[label] not in run.classes for label in used_labels)
    if (is_definition or (may_rebuild and lacks_classes)) and (
        rebuilt := detector.rebuild_for_classes(dataset.classes)
    ):
        if not is_definition:
            console.print(f"{detector.title} lacks classes of {dataset.path}, so it gets a new class head.")
        rebuilt.class_names = dataset.classes
        return _create_run(rebuilt, run.config)
    if detector.class_names:
        return run
    if labels is None:
        raise InputError(
            f"{detector.title} has {detector.num_classes} unnamed labels, which do not map to the "
            f"{len(dataset.classes)} classes of {dataset.path}. Name them with ak.load(model, classes=[...])."
        )
    names = [f"unused label {label}" for label in range(detector.num_classes)]
    for label, name in zip(labels, dataset.classes, strict=True):
        names[label] = name
    console.print(
        f'{detector.title} has no class names. Its label {labels[0]} is taken to be "{dataset.classes[0]}".'
    )
    return _create_run(detector.replace(class_names=names), run.config)
