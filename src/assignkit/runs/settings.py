"""Conversion of a YAML file, command-line flags and keywords into a validated `Config`.

Settings are passed around as a flat dict with dotted keys, such as {"optim.lr": 0.01}.
"""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import yaml

from assignkit.data.readers.yaml_text import parse_yaml
from assignkit.errors import InputError, create_unknown_name_error
from assignkit.methods import create_method, list_methods
from assignkit.options import parse_name_and_options
from assignkit.runs.config import Config
from assignkit.structures import Method

_BUDGET_KEYS = ("epochs", "steps", "minutes")
_MUTABLE_ON_RESUME = (
    *_BUDGET_KEYS,
    "device",
    "precision",
    "cuda_graph",
    "workers",
    "cache_mb",
    "eval_every",
    "early_stopping",
    "trackers",
    "proposals",
)
_MUTABLE_ON_LOAD = (
    "eval_size",
    "batch_size",
    "precision",
    "proposals",
    "detect.",
    "rcnn.candidates",
    "rcnn.proposal_iou",
    "rcnn.test_proposals",
    "rcnn.guided",
    "rcnn.refine_steps",
)
_ANCHOR_KEYS = ("network.anchor_scale", "network.anchor_octaves", "network.anchor_ratios")
_KEY_ABBREVIATIONS = {"backbone": "network.backbone", "meta_anchor": "network.meta_anchor"}
_KEYS = {
    key
    for name, value in msgspec.to_builtins(Config()).items()
    for key in ([f"{name}.{field}" for field in value] if isinstance(value, dict) else [name])
}


def parse_overrides(overrides: Iterable[str]) -> dict[str, Any]:
    """Return the flat settings of `key=value` strings. The values are parsed as YAML."""
    settings = {}
    for override in overrides:
        key, equals, text = (part.strip() for part in override.partition("="))
        if not equals:
            raise InputError(f"Expected key=value, such as optim.lr=0.002, got {override!r}.")
        settings[key] = parse_yaml(text, f"The value of {key}", _SettingsLoader)
    return _flatten_settings(settings)


def read_yaml(file: str | Path) -> dict[str, Any]:
    """Return the settings of a YAML file, nested as they are written."""
    try:
        content = parse_yaml(Path(file).read_bytes(), str(file), _SettingsLoader) or {}
    except OSError as error:
        raise InputError(f"Cannot read the config file {file}: {error.strerror}.") from None
    if not isinstance(content, dict):
        raise InputError(
            f"{file} must contain settings as 'key: value' lines, got a {type(content).__name__}."
        )
    return content


def merge_settings(file: str | Path | None, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the flat settings of a YAML `file`, overridden by `settings`, which may be nested or dotted."""
    if file is None:
        return _flatten_settings(settings)
    file_settings, overrides = _flatten_settings(read_yaml(file)), _flatten_settings(settings)
    if (
        "preset" in file_settings
        and overrides.get("preset", file_settings["preset"]) != file_settings["preset"]
    ):
        raise InputError(
            f"{file} is written for the preset {file_settings['preset']}, so another cannot be chosen with it."
        )
    return override_settings(file_settings, overrides)


def resolve_saved(settings: Mapping[str, Any]) -> Config:
    """Return the config that a run saved. Every setting must be present: no default or preset applies."""
    flat = _flatten_settings(settings)
    if missing_keys := sorted(_KEYS - flat.keys()):
        raise InputError(f"Missing settings: {', '.join(missing_keys)}.")
    config = convert_settings(flat)
    create_configured_method(config.method)  # Reports a method whose plugin is not loaded.
    return config


def resolve_resumed(saved: Config, settings: Mapping[str, Any]) -> Config:
    """Return the config of a resumed run. Only the budget and the hardware settings may differ from `saved`."""
    config = convert_settings(override_settings(convert_to_settings(saved), settings))
    return _check_changes(saved, config, _MUTABLE_ON_RESUME, "resume")


def resolve_loaded(saved: Config, settings: Mapping[str, Any]) -> Config:
    """Return the config for inference. Only settings that the weights do not depend on may differ from `saved`."""
    allowed = _MUTABLE_ON_LOAD + (_ANCHOR_KEYS if saved.network.meta_anchor else ())
    return _check_changes(
        saved, convert_settings({**convert_to_settings(saved), **settings}), allowed, "load"
    )


def create_configured_method(method: str) -> Method:
    """Return `create_method(method)`. The error for an unknown name mentions --plugin."""
    try:
        return create_method(method)
    except InputError as error:
        if method.partition(":")[0] in list_methods():
            raise
        raise InputError(f"{error} A user-defined method needs its --plugin.") from None


def _check_changes(saved: Config, config: Config, allowed: tuple[str, ...], action: str) -> Config:
    saved_settings = convert_to_settings(saved)
    for key, value in convert_to_settings(config).items():
        if value != saved_settings[key] and not key.startswith(allowed):
            names = ", ".join(f"{name}*" if name.endswith(".") else name for name in allowed)
            is_anchor_key = action == "load" and key in _ANCHOR_KEYS
            hint = (
                " The anchors may also change in a run that was trained with meta_anchor."
                if is_anchor_key
                else ""
            )
            raise InputError(
                f"Cannot {action} with {key}={value!r}: the run was started with {saved_settings[key]!r}. "
                f"Only {names} may change.{hint}"
            )
    return config


def override_settings(base: Mapping[str, Any], settings: Mapping[str, Any]) -> dict[str, Any]:
    """Merge two flat dicts. A budget in `settings` replaces that of `base`, so --minutes removes the epoch limit."""
    cleared = (
        dict.fromkeys(_BUDGET_KEYS) if any(settings.get(key) is not None for key in _BUDGET_KEYS) else {}
    )
    return {**base, **cleared, **settings}


def convert_to_settings(config: Config) -> dict[str, Any]:
    """Return `config` as a flat dict."""
    return _flatten_settings(msgspec.to_builtins(config))


def _flatten_settings(settings: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in settings.items():
        key = f"{prefix}{name}"
        if isinstance(value, Mapping):
            flat |= _flatten_settings(value, f"{key}.")
        else:
            key = _KEY_ABBREVIATIONS.get(key, key)
            if key not in _KEYS:
                raise create_unknown_name_error("setting", key, _KEYS)
            flat |= _expand_setting(key, value)
    return flat


def _expand_setting(key: str, value: Any) -> dict[str, Any]:
    """Return the normalized settings for one key. A model name with options expands into several."""
    if key == "model" and isinstance(value, str) and ":" in value:  # retinanet:meta_anchor=true
        model, options = parse_name_and_options(value)
        return {"model": model} | parse_overrides(f"{name}={text}" for name, text in options.items())
    if key == "weights" and isinstance(value, str | Path):
        return {key: str(Path(value).absolute())}
    if key == "trackers" and isinstance(value, str):
        return {key: (value,)}
    if key == "proposals" and isinstance(value, str | Path | list | tuple):
        # Absolute paths, because the files may be read again from another working directory.
        paths = [value] if isinstance(value, str | Path) else value
        return {key: tuple(str(Path(str(path)).absolute()) for path in paths)}
    return {key: value.tolist() if isinstance(value, np.generic | np.ndarray) else value}


def convert_settings(settings: Mapping[str, Any]) -> Config:
    """Return the validated `Config` of flat `settings`. Missing keys take their defaults."""
    nested: dict[str, Any] = {}
    for key, value in settings.items():
        group, _, name = key.rpartition(".")
        (nested.setdefault(group, {}) if group else nested)[name] = (
            _parse_size(value) if key == "size" else value
        )
    try:
        return msgspec.convert(nested, Config, strict=False)
    except msgspec.ValidationError as error:
        problem, _, location = str(error).partition(" - at `$.")
        key = re.split(r"[\[`]", location)[0]
        subject = (
            f"Invalid value {settings[key]!r} for {key}"
            if key in settings
            else f"Invalid {key or 'run'} settings"
        )
        raise InputError(f"{subject}: {problem}.") from None


def _parse_size(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return value
    if not re.fullmatch(r"\d+(:\d+)?", str(value)):
        raise InputError(
            f"Invalid value {value!r} for size: expected pixels such as 320, or a range such as 480:960."
        )
    sides = str(value).split(":")
    return int(sides[0]), int(sides[-1])


class _SettingsLoader(yaml.SafeLoader):
    """YAML without its base-60 numbers, which would read the size 32:48 as 1968."""

    def construct_integer(self, node: yaml.ScalarNode) -> int | str:
        return node.value if ":" in node.value else self.construct_yaml_int(node)


_SettingsLoader.add_constructor("tag:yaml.org,2002:int", _SettingsLoader.construct_integer)
