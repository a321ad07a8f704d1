"""The entries of `--methods`: `METHOD[:option=value,...][+WEIGHTING][+setting=value]...`."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from assignkit.errors import InputError
from assignkit.runs.settings import merge_settings, parse_overrides

YOLO_PREFIX = "yolo."  # of the settings that go to Ultralytics' trainer

Methods = str | Sequence[str] | Mapping[str, str | Mapping[str, Any]]

# A comma ends an entry, unless it is inside brackets or precedes another option.
_ENTRY_SEPARATOR = re.compile(r",(?![^\[]*\])(?!\s*[\w.]+\s*=)")
_SETTING_SEPARATOR = re.compile(r"\+(?=\s*[A-Za-z])")


def read_entries(methods: Methods) -> dict[str, dict[str, Any]]:
    """Return the flat settings of each entry, by its name. A repeated name gets the suffix " #2"."""
    if isinstance(methods, Mapping):
        entries = {
            str(name): _parse_entry(entry) if isinstance(entry, str) else flatten_settings(entry)
            for name, entry in methods.items()
        }
    else:
        lists = [methods] if isinstance(methods, str) else methods
        texts = [text for line in lists for part in _ENTRY_SEPARATOR.split(line) if (text := part.strip())]
        entries = {}
        for index, text in enumerate(texts):
            repeat_count = texts[:index].count(text)
            entries[f"{text} #{repeat_count + 1}" if repeat_count else text] = _parse_entry(text)
    if not entries:
        raise InputError("No method is named. Give a list, such as --methods atss,simota,autoassign.")
    return entries


def flatten_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return nested or dotted `settings` as a flat dict. Keys that start with `YOLO_PREFIX` are not validated."""
    yolo = {YOLO_PREFIX + key: value for key, value in settings.get("yolo", {}).items()}
    yolo |= {key: value for key, value in settings.items() if key.startswith(YOLO_PREFIX)}
    return merge_settings(None, {k: v for k, v in settings.items() if k != "yolo" and k not in yolo}) | yolo


def parse_settings(texts: Iterable[str]) -> dict[str, Any]:
    """Return the flat settings of `key=value` strings, which may include those with `YOLO_PREFIX`."""
    settings: dict[str, Any] = {}
    for text in texts:
        key, _, value = (part.strip() for part in text.partition("="))
        settings |= {key: _parse_scalar(value)} if key.startswith(YOLO_PREFIX) else parse_overrides([text])
    return settings


def _parse_scalar(text: str) -> Any:
    try:
        return json.loads({"True": "true", "False": "false"}.get(text, text))
    except ValueError:
        return text


def format_setting(key: str, value: object) -> str:
    """Return `key=value` in the syntax of an entry and of `--set`."""
    return f"{key}={value if isinstance(value, str) else json.dumps(value, separators=(',', ':'))}"


def set_method_option(method: str, option: str, value: object) -> str:
    """Return `method`, a name with any options, with `option` set to `value`."""
    method = re.sub(rf"(?<=[:,])\s*{option}\s*=[^,:]*[,:]?", "", method).rstrip(",:")
    return f"{method}{',' if ':' in method else ':'}{format_setting(option, value)}"


def add_loss_arguments(entry: str, arguments: Mapping[str, str]) -> str:
    """Return `entry` with the `weighting` or `loss` in `arguments`, which are those of `attach`."""
    method, *extras = _SETTING_SEPARATOR.split(entry)
    if "loss" in arguments:
        method = set_method_option(method, "loss", arguments["loss"])
    return "+".join(filter(None, [method, arguments.get("weighting"), *extras]))


def _parse_entry(text: str) -> dict[str, Any]:
    method, *extras = (part.strip() for part in _SETTING_SEPARATOR.split(text))
    return {"method": method} | parse_settings(
        extra if re.match(r"[\w.]+\s*=", extra) else f"weighting={extra}" for extra in extras
    )
