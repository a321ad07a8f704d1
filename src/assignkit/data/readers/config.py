"""Reading a dataset's config file: a YAML file for any format, or Darknet's `.data` file."""

import os
import re
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, Literal

import msgspec

from assignkit.data.dataset import SPLIT_ALIASES
from assignkit.data.readers.diagnostics import format_paths
from assignkit.data.readers.splits import infer_split
from assignkit.data.readers.text import quote_truncated, read_head, read_lines, read_text
from assignkit.data.readers.yaml_text import parse_yaml
from assignkit.errors import InputError

CONFIG_SUFFIXES = (".yaml", ".yml", ".data")
_KEYS = rb"""(?im)(^|[{,] *)["']?(names["']? *[:=]|train["']? *[:=](?!(\s|#.*\n)*(true|false|\w+:\s)))"""


class Options(msgspec.Struct):
    """The keys of a config file besides its splits. A string in `names` is the file that lists them."""

    path: str = ""
    format: Literal["coco", "voc", "yolo", "wider", "dota", "cvat"] | None = None
    missing_labels: Literal["background", "skip"] | None = None
    missing_images: Literal["skip"] | None = None
    names: list[str] | dict[int, str] | str | None = None
    nc: Annotated[int, msgspec.Meta(ge=0, lt=100_000)] = 0
    task: str | None = None


class DatasetConfig(msgspec.Struct, eq=False):
    """The files below `directory` that belong to each split, and the options for reading them."""

    directory: Path
    entries: dict[str | None, list[Path]] = {}  # Annotation files, images, lists of images or directories.
    options: Options = msgspec.field(default_factory=Options)
    file: Path | None = None  # None for split lists that were found by name, and for the user's own path.
    missing: list[str] = []  # A message for each optional entry that does not exist.

    def list_entries(self) -> list[tuple[str | None, Path]]:
        return [(split, path) for split, paths in self.entries.items() for path in paths]


def find_configs(files: list[Path]) -> list[DatasetConfig]:
    """Read the outermost config files. Several in one directory must agree."""
    configs: list[DatasetConfig] = []
    for file in sorted(filter(is_config, files), key=lambda file: len(file.parts)):
        outer = next((config for config in configs if file.is_relative_to(config.directory)), None)
        if not outer:
            configs.append(read_config(file))
        elif outer.directory == file.parent:
            config = read_config(file)
            if (config.entries, config.options.names) != (outer.entries, outer.options.names):
                raise InputError(f"{outer.file} and {file} differ. Give the path of the one to use.")
    return configs


def is_config(file: Path) -> bool:
    """Return whether a file has the conventional name of a config file, or one of its characteristic keys."""
    has_name = re.fullmatch(r"data(set)?\.ya?ml", file.name)
    return file.suffix.lower() in CONFIG_SUFFIXES and bool(has_name or re.search(_KEYS, read_head(file)))


def read_config(file: Path) -> DatasetConfig:
    """Read a config file and resolve its paths."""
    content: dict[str, Any]
    if is_darknet := file.suffix.lower() == ".data":
        pairs = (line.partition(" #")[0].partition("=") for _, line in read_lines(file))
        content = {key.strip().replace("classes", "nc"): value.strip() for key, _, value in pairs}
    elif not isinstance(content := parse_yaml(read_text(file), str(file)), dict):
        raise InputError(f"{file}: expected a mapping with keys such as `train`, `val` and `names`.")
    content = {k.strip().lower(): v for k, v in content.items() if v not in ("", "~", "null", "None")}
    content |= {"format": str(content["format"]).lower()} if "format" in content else {}
    try:
        config = DatasetConfig(
            file.parent, {}, options := msgspec.convert(content, Options, strict=False), file
        )
    except msgspec.ValidationError as error:
        raise InputError(f"{file}: invalid value ({error}).") from None
    options.task = "pose" if "kpt_shape" in content else options.task
    # Darknet resolves the paths in cfg/obj.data from the parent of cfg.
    bases = [file.parent / options.path.replace("\\", "/"), *file.parents[: 1 + is_darknet]]
    for key, value in content.items():
        # CVAT writes `NAME: NAME.txt` for a subset of any name.
        is_subset = key != "names" and f"/{value}".lower().endswith(f"/{key}.txt")
        if not (split := SPLIT_ALIASES.get(key)) and not is_subset:
            continue
        paths = value if isinstance(value, list) else [value]
        if not all(isinstance(path, str) for path in paths):
            raise InputError(f"{file}: `{key}` must be a path or a list of paths.")
        try:
            resolved = [_resolve_path(path, bases, file, key) for path in paths]
            config.entries.setdefault(split, []).extend(resolved)
        except InputError as error:
            # Exporters write `val` and `test` whether or not those splits have images.
            if split == "train" or paths is value or value.lower().endswith(".json"):
                raise
            config.missing.append(str(error))
    if isinstance(names := options.names, dict):
        if set(names) != set(range(len(names))):
            raise InputError(
                f"{file}: the keys of `names` must count from 0, got {quote_truncated(str([*names]))}."
            )
        options.names = names = [names[label] for label in range(len(names))]
    if isinstance(names, str):
        options.names = str(_resolve_path(names, bases, file, "names"))
    elif names is not None and options.nc not in (0, len(names)):
        raise InputError(f"{file}: `nc` is {options.nc}, but `names` has {len(names)} entries.")
    return config


def _resolve_path(entry: str, bases: list[Path], file: Path, key: str) -> Path:
    """Try `entry` from each base, then without leading directories while it still names the same split."""
    # A lone slash means the dataset's directory, not the file system's root.
    parts = PurePosixPath(entry.replace("\\", "/").rstrip("/")).parts or (".",)
    tails = [parts[start:] for start in range(len(parts)) if infer_split(parts[start:]) == infer_split(parts)]
    tried = [Path(os.path.normpath(base.joinpath(*tail))) for tail in tails for base in bases]
    if path := next(filter(os.path.exists, tried), None):
        return path
    raise InputError(f"{file}: `{key}: {entry}` does not exist. Tried {format_paths(tried)}.")
