"""The settings of a comparison's entry that Ultralytics' trainer runs."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from assignkit.analysis.experiment_spec import YOLO_PREFIX
from assignkit.errors import InputError
from assignkit.inference.loading import ULTRALYTICS_SUFFIXES
from assignkit.options import NonNegativeInt, PositiveInt

_ALIASES = {"yolo.epochs": "epochs", "yolo.batch": "batch_size", "yolo.imgsz": "size"}


class YoloConfig(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """One YOLO training.

    Attributes:
        model: The path of a `.pt` checkpoint to fine-tune, or of a `.yaml` definition.
        method: "native" or a registered method, with any options.
        size: Ultralytics' `imgsz`.
        oriented: Whether `model` predicts oriented boxes.
        yolo: Further arguments of its trainer.
    """

    model: str
    method: str
    weighting: str | None = None
    size: PositiveInt
    epochs: PositiveInt = 100
    batch_size: PositiveInt = 16
    seed: NonNegativeInt = 0
    device: str = "auto"
    workers: NonNegativeInt | None = None
    oriented: bool = False
    yolo: dict[str, bool | int | float | str] = {}


def is_yolo_model(model: object) -> bool:
    """Return whether the `model` setting names an Ultralytics file."""
    return isinstance(model, str | Path) and Path(model).suffix in ULTRALYTICS_SUFFIXES


def create_yolo_config(settings: Mapping[str, Any], defaults: Mapping[str, Any]) -> YoloConfig:
    """Return the config of the flat `settings`, whose `model` is an Ultralytics file."""
    fields = {_ALIASES.get(key, key): value for key, value in settings.items()}
    arguments = {
        k.removeprefix(YOLO_PREFIX): fields.pop(k) for k in sorted(fields) if k.startswith(YOLO_PREFIX)
    }
    if unsupported := fields.keys() - YoloConfig.__struct_fields__:
        raise InputError(
            f"A YOLO model does not read {min(unsupported)}. It takes size, epochs, batch_size, seed, device, "
            "workers, weighting and yolo.ARGUMENT."
        )
    path = Path(fields["model"])
    fields = dict(defaults) | fields | {"model": str(path.absolute() if path.exists() else path)}
    try:
        return msgspec.convert(fields | {"yolo": arguments}, YoloConfig, strict=False)
    except msgspec.ValidationError as error:
        raise InputError(f"Invalid setting for a YOLO model: {error}") from None
