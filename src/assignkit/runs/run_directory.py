"""The files of a run directory. Each is replaced atomically, so a kill leaves the previous version intact."""

import csv
import io
from collections.abc import Callable, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec
import safetensors.torch
import torch
from torch import Tensor

from assignkit.data.pixel_format import DEFAULT_PIXEL_FORMAT, PixelFormat
from assignkit.errors import InputError
from assignkit.runs import settings
from assignkit.runs.atomic_write import get_partial_path, stage_file, write_atomically
from assignkit.runs.config import Config
from assignkit.runs.migration import FORMAT, fill_added_settings, migrate_config, migrate_metadata

LOCK_FILE_NAME = ".assignkit.lock"


class StoredSplit(msgspec.Struct, frozen=True, kw_only=True):
    """The images of a random split, in order, each with the checksums of its file and of its boxes.

    A key is the file's base name, or its path from the images' common directory if the base name is not unique.
    """

    train: dict[str, tuple[int, int]]
    val: dict[str, tuple[int, int]]


class RunMetadata(msgspec.Struct, frozen=True, kw_only=True):
    """The content of run.json: the properties of the dataset that a run was trained on.

    Attributes:
        classes: The names, in label order.
        category_ids: Each class's id in the dataset, for COCO results.
        max_detections: The limit on detections per image: 100, or the largest number of objects in an image.
        counts: The (image count, object count) of the train and val splits.
        split_seed: The seed of the random validation split; None if the dataset has a validation split.
        data: The path of the dataset in the last training session.
        fingerprint: The digest of the annotations. None for a format 1 run that has not been resumed since.
        split: The images of the train and val splits if they were split randomly. Also None in format 1.
        pixel_format: The conversion of images to 8-bit RGB that the model was trained with.
        min_score: The confidence threshold with the best validation F1 of the saved weights. None for a run that
            was started before this was stored.
    """

    format: int = FORMAT
    classes: tuple[str, ...]
    category_ids: tuple[int, ...]
    max_detections: int
    counts: dict[str, tuple[int, int]]
    split_seed: int | None
    data: str | None = None
    fingerprint: str | None = None
    split: StoredSplit | None = None
    pixel_format: PixelFormat = DEFAULT_PIXEL_FORMAT
    min_score: float | None = None


class RunDirectory:
    """Reads and writes one run's files. Nothing read from it is executed."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.metadata = self.path / "run.json"
        self.config = self.path / "config.yaml"
        self.weights = self.path / "weights.safetensors"
        self.checkpoint = self.path / "checkpoint.pt"
        self.metrics = self.path / "metrics.csv"
        self.plot = self.path / "metrics.png"
        self.tensorboard = self.path / "tensorboard"

    def write_settings(self, config: Config, metadata: RunMetadata) -> None:
        """Write config.yaml and run.json. A kill in between leaves a partial run.json, which `is_unused` recognizes."""
        with stage_file(self.metadata, _encode_metadata(metadata)):
            write_atomically(self.config, msgspec.yaml.encode(config))

    def write_metadata(self, metadata: RunMetadata) -> None:
        write_atomically(self.metadata, _encode_metadata(metadata))

    def remove_settings(self) -> None:
        self.metadata.unlink(missing_ok=True)
        self.config.unlink(missing_ok=True)

    def is_unused(self) -> bool:
        """Return whether the directory is empty, or has only the files of an interrupted `write_settings`."""
        partial_metadata = get_partial_path(self.metadata)
        entries = set(islice(self.path.iterdir(), 5)) - {self.path / LOCK_FILE_NAME}
        return not entries or (
            partial_metadata in entries
            and entries <= {partial_metadata, self.config, get_partial_path(self.config)}
        )

    def read_settings(self) -> tuple[Config, RunMetadata]:
        """Return the config and the metadata, migrated to the current format."""
        if not self.metadata.is_file():
            was_interrupted = self.path.is_dir() and self.is_unused()
            hint = (
                " If training was stopped before it wrote that file, start it again without --resume."
                if was_interrupted
                else ""
            )
            raise InputError(f"{self.path} is not a run directory: it has no {self.metadata.name}.{hint}")
        content = _parse_file(self.metadata, lambda path: msgspec.json.decode(path.read_bytes(), type=dict))
        version = _parse_file(self.metadata, lambda _: content["format"])
        if version not in (1, FORMAT):
            raise InputError(
                f"{self.metadata} is in format {version}, and this assignkit reads formats 1 to {FORMAT}."
            )

        def parse_metadata(_: Path) -> RunMetadata:
            return msgspec.convert(migrate_metadata(content) if version == 1 else content, RunMetadata)

        def parse_config(path: Path) -> Config:
            nested = settings.read_yaml(path)
            return settings.resolve_saved(
                migrate_config(nested) if version == 1 else fill_added_settings(nested)
            )

        metadata = _parse_file(self.metadata, parse_metadata)
        return _parse_file(self.config, parse_config), metadata

    def write_weights(self, weights: Mapping[str, Tensor]) -> None:
        cpu_weights = {name: tensor.cpu().contiguous() for name, tensor in weights.items()}
        write_atomically(self.weights, safetensors.torch.save(cpu_weights))

    def read_weights(self, module: torch.nn.Module) -> None:
        """Load the weights file into `module`."""
        weights = self.read_weight_tensors()
        _parse_file(self.weights, lambda _: module.load_state_dict(weights))

    def read_weight_tensors(self) -> dict[str, Tensor]:
        if not self.weights.exists():
            raise InputError(f"{self.weights} is missing: the run has not reached its first evaluation.")
        return _parse_file(self.weights, safetensors.torch.load_file)

    def write_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        buffer = io.BytesIO()
        torch.save(checkpoint, buffer)
        write_atomically(self.checkpoint, buffer.getbuffer())

    def read_checkpoint[T](self, restore: Callable[[dict[str, Any]], T]) -> T:
        """Return `restore(checkpoint)`. An error in it is reported as a corrupt checkpoint."""
        return _parse_file(self.checkpoint, lambda path: restore(torch.load(path, "cpu", weights_only=True)))

    def write_metrics(self, history: Sequence[Mapping[str, float]]) -> None:
        text = io.StringIO()
        writer = csv.DictWriter(text, list(dict.fromkeys(key for row in history for key in row)))
        writer.writeheader()
        writer.writerows({key: f"{value:.6g}" for key, value in row.items()} for row in history)
        write_atomically(self.metrics, text.getvalue().encode())


def _encode_metadata(metadata: RunMetadata) -> bytes:
    return msgspec.json.format(msgspec.json.encode(metadata))


def _parse_file[T](path: Path, parse: Callable[[Path], T]) -> T:
    try:
        return parse(path)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except Exception as error:  # Each parser has its own error types for a corrupt file.
        reason = " ".join(str(error).split())[:200]
        raise InputError(f"{path} is corrupt, or belongs to another run: {reason}") from error
