"""Finding the image that an annotation names, also when the name comes from another computer."""

import os
import re
import unicodedata
from collections.abc import Sequence
from functools import cache, cached_property
from pathlib import Path
from urllib.parse import unquote

from assignkit.data.images import is_image, list_images
from assignkit.data.readers.diagnostics import format_paths
from assignkit.data.readers.splits import ANNOTATION_WORDS, infer_split
from assignkit.errors import InputError

_ANNOTATION_DIRECTORY = rf"(?i)annotations?[_-].*|(.*[_-])?({'|'.join(ANNOTATION_WORDS)})|wider_face_split"


def get_image_root(directory: Path) -> Path:
    """Return the directory that contains the images of the annotation files in `directory`."""
    return directory.parent if re.fullmatch(_ANNOTATION_DIRECTORY, directory.name) else directory


def get_parent(path: str) -> str:
    """Return the directory of a normalized path, without the cost of building a Path."""
    return path.rpartition(os.sep)[0]


def strip_image_suffix(name: str) -> str:
    """Return `name` without its suffix if that is an image suffix."""
    return name.rpartition(".")[0] if is_image(name) else name


def casefold_path(path: str | Path) -> tuple[str, ...]:
    """Return a path's components as a file system that ignores case and Unicode form compares them."""
    return tuple(unicodedata.normalize("NFC", str(path)).casefold().replace("\\", "/").split("/"))


class ImageFinder:
    """Finds images under a dataset's root. If `required` is False, `find_image` does not require a file to exist."""

    def __init__(self, root: Path, *, required: bool = True) -> None:
        self.root, self.required = root, required
        # One listing of a directory is much faster than a `stat` for each file.
        self._list_file_names = cache(lambda directory: set(next(os.walk(directory), ((), (), ()))[2]))

    def find_image(self, name: str, directories: Sequence[object], split: str | None, location: str) -> str:
        """Return the image `name` in the first of `directories` that has it, else the only search result.

        Results under the last directory take precedence. `location` names the record in error messages.
        """
        name = name.replace("\\", "/")
        tried = []
        for directory in map(str, directories):
            if name in self._list_file_names(directory):
                return f"{directory}{os.sep}{name}"
            # Strings, because building a Path costs more than the system call.
            tried.append(path := os.path.normpath(os.path.join(directory, name)))  # noqa: PTH118
            if not self.required or os.path.isfile(path):  # noqa: PTH113
                return path
        # Label Studio names local files by a URL, such as /data/local-files/?d=set/a%20b.jpg.
        url_name = unquote(name).rpartition("?d=")[2]
        matches = self.search_images(name, split) or self.search_images(url_name, split)
        matches = [path for path in matches if path.startswith(f"{directories[-1]}{os.sep}")] or matches
        if len(matches) == 1:
            return matches[0]
        problem = f"is missing. Tried {format_paths(tried)} and all of {self.root}"
        problem = f"could be any of {format_paths(matches)}" if matches else problem
        hint = "A data.yaml can state its directory: `train: [ANNOTATION_FILE, IMAGE_DIRECTORY]`"
        raise InputError(f"{location}: the image {name!r} {problem}. {hint}.")

    def search_images(self, name: str, split: str | None) -> list[str]:
        """Return the images with this base name, or this stem if `name` has no image suffix.

        If the directories in `name`, or the directories of its split, exist under the root, the image must be in them,
        so that a file with the same base name never replaces a missing image.
        """
        parts = casefold_path(name)
        candidates = self._by_stem.get(strip_image_suffix(parts[-1]), {})
        allowed = next(filter(None, (self._by_hint.get(parts[i:-1]) for i in range(len(parts)))), candidates)
        matches: dict[str | None, list[str]] = {}
        for directory in sorted(candidates.keys() & allowed):
            files = (
                f for f in candidates[directory] if not is_image(name) or casefold_path(f)[-1] == parts[-1]
            )
            matches.setdefault(self._splits[directory], []).extend(files)
        if expected := split if split and split in self._by_hint else infer_split(parts[-3:-1]):
            return matches.get(expected) or matches.get(None, []) + matches.get("trainval", [])
        return [file for files in matches.values() for file in files]

    @cached_property
    def _by_stem(self) -> dict[str, dict[str, list[str]]]:
        index: dict[str, dict[str, list[str]]] = {}
        for file in list_images(self.root):
            stem = strip_image_suffix(casefold_path(file)[-1])
            index.setdefault(stem, {}).setdefault(get_parent(file), []).append(file)
        return index

    @cached_property
    def _splits(self) -> dict[str, str | None]:
        directories = set[str]().union(*self._by_stem.values())
        return {path: infer_split(Path(path).relative_to(self.root).parts) for path in directories}

    @cached_property
    def _by_hint(self) -> dict[object, set[str]]:
        """The image directories, by their split and by each suffix of their path."""
        index: dict[object, set[str]] = {}
        for directory, split in self._splits.items():
            parts = casefold_path(directory)
            for hint in (split, *(parts[start:] for start in range(len(parts)))):
                index.setdefault(hint, set()).add(directory)
        return index
