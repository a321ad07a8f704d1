"""Mapping YOLO class ids to class names, which may differ between directories."""

import re
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from assignkit.data.readers.config import DatasetConfig, is_config, read_config
from assignkit.data.readers.diagnostics import Diagnostics, format_paths
from assignkit.data.readers.pairing import get_directory_key
from assignkit.data.readers.source import make_names_unique
from assignkit.data.readers.text import read_lines
from assignkit.errors import InputError

_MAX_UNUSED_IDS = 100  # Applies without class names. The limit is at least ten times the number of used ids.


@dataclass
class NameList:
    """The class names that `file` states, blank lines included, and the first location of each id in use."""

    file: Path
    names: tuple[str, ...]
    locations: dict[int, str] = field(default_factory=dict)


def is_names_file(path: str | Path) -> bool:
    """Return whether a path has the name of a list of class names."""
    return bool(re.search(r"([/\\]classes\.txt|\.names|_darknet\.labels)$", str(path), re.I))


class ClassNames:
    """Finds the list of names for each directory of label files, and merges those lists by name."""

    def __init__(self, files: list[Path]) -> None:
        self._read_names = cache(_read_names)
        self._files = [file for file in files if is_names_file(file) or is_config(file)]
        self._lists: dict[Path, NameList] = {}
        self.find_list = cache(self._find_list)

    def _find_list(self, config: DatasetConfig, directory: str) -> NameList:
        """Return the names in `config`, else the nearest name list above `directory`, else the only name list."""
        file, names = config.file or config.directory, tuple(map(str, range(config.options.nc)))
        if isinstance(stated := config.options.names, list):
            names = tuple(name or str(key) for key, name in enumerate(stated))
        elif files := [Path(str(stated))] if stated else list(filter(self._read_names, self._files)):
            proximity = {
                file: (len(key), Path(directory).is_relative_to(file.parent), len(file.parts))
                for file in files
                if (key := get_directory_key(file.parent)) == get_directory_key(directory)[: len(key)]
            }
            files = [file for file in proximity if proximity[file] == max(proximity.values())] or files
            if len(set(map(self._read_names, files))) > 1:
                hint = "Put the right classes.txt there, or write `names: FILE` in a data.yaml"
                raise InputError(f"{directory}: the class names in {format_paths(files)} differ. {hint}.")
            file, names = files[0], self._read_names(files[0])
        return self._lists.setdefault(file, NameList(file, names))

    def merge_lists(self, diagnostics: Diagnostics) -> tuple[list[str], dict[tuple[Path, int], int]]:
        """Return the merged class names, and the label of each (name list file, class id)."""
        lists = {}
        for file in sorted(self._lists, key=lambda file: (len(file.parts), file)):
            resolve = _resolve_blanks if self._lists[file].names else _number_classes
            names = resolve(self._lists[file], diagnostics)
            lists[file] = make_names_unique(names, range(len(names)))
        if len(set(map(tuple, lists.values()))) > 1:
            diagnostics.warnings.append(f"The classes of {format_paths(lists)} were matched by name.")
        classes = list(dict.fromkeys(name for names in lists.values() for name in names))
        labels = {name: label for label, name in enumerate(classes)}
        return classes, {(file, key): labels[name] for file in lists for key, name in enumerate(lists[file])}


def _read_names(file: Path) -> tuple[str, ...]:
    """Return the lines up to the last name, blank ones included; or the names that a config file lists."""
    if is_config(file):
        return tuple(names) if isinstance(names := read_config(file).options.names, list) else ()
    lines = dict(read_lines(file))
    return tuple(lines.get(index + 1, "") for index in range(max(lines, default=0)))


def _number_classes(name_list: NameList, diagnostics: Diagnostics) -> list[str]:
    """Return the ids as names. An outlier id is an error, because it would define a class for every lower id."""
    used, max_id = name_list.locations, max(name_list.locations, default=-1)
    if max_id + 1 - len(used) > max(_MAX_UNUSED_IDS, 10 * len(used)):
        hint = "Correct it, or state the classes in a classes.txt or with `nc` in a data.yaml"
        raise InputError(f"{used[max_id]}: the class id {max_id} implies {max_id + 1:,} classes. {hint}.")
    diagnostics.warnings.append("The classes are numbered, as no data.yaml or classes.txt names them.")
    return list(map(str, range(max_id + 1)))


def _resolve_blanks(name_list: NameList, diagnostics: Diagnostics) -> list[str]:
    """Return the names. The ids in use tell whether a blank line is only spacing or an unnamed class."""
    file, lines, used = name_list.file, name_list.names, sorted(name_list.locations)
    names = list(filter(None, lines))
    if max(used, default=0) >= len(names):
        diagnostics.warnings.append(f"The labels count the blank lines of {file}, so those are classes.")
        return [line or str(key) for key, line in enumerate(lines)]
    if (shifted := [key for key in used if lines[key] != names[key]]) and all(lines[key] for key in used):
        problem = f"the class {shifted[0]} could be {lines[shifted[0]]!r} or {names[shifted[0]]!r}"
        hint = "Delete the line, or write a name on it if it is a class"
        raise InputError(f"{file}, line {lines.index('') + 1}: this line is blank, so {problem}. {hint}.")
    return names
