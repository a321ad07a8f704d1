"""Pairing images with their annotation files, for the formats that have one file per image (VOC, YOLO)."""

import operator
import os
import re
from collections.abc import Callable, Iterator
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from assignkit.data.images import is_image, list_files, list_images
from assignkit.data.readers.image_paths import ImageFinder, casefold_path
from assignkit.data.readers.splits import CONTENT_TYPE_WORDS, infer_split, split_words

_ROLABELIMG_DIRECTORY = re.compile(r"(ro|rotated?)[-_ ]xmls?", re.I)


class FileFormat(NamedTuple):
    """How to recognize the annotation files of one format."""

    has_name: Callable[[str | Path], bool]
    has_content: Callable[[Path], bool]  # Not called for a file that has the stem of an image.
    get_image_name: Callable[[Path], str]  # The name that the file states, or "".
    missing_labels: str | None  # The default of that option. None: an unlabeled image is an error.


@lru_cache(maxsize=4096)
def get_directory_key(directory: str | Path) -> tuple[str, ...]:
    """Return a key that `images/train` shares with `labels/train`, and `train_images` with `train_xml`."""
    names = (
        " ".join(w for w in split_words(name) if w not in CONTENT_TYPE_WORDS)
        for name in Path(directory).parts
        if not _ROLABELIMG_DIRECTORY.fullmatch(name)
    )
    return tuple(name for name in names if name not in ("", "data"))


def get_pairing_key(path: str) -> tuple[tuple[str, ...], str]:
    """Return a key that an image shares with its annotation file."""
    directory, _, name = path.rpartition(os.sep)
    return get_directory_key(directory), casefold_path(name.rpartition(".")[0])[-1]


def find_parallel_directories(directory: Path) -> Iterator[Path]:
    """Yield `directory` and its counterparts for other content, such as `labels/train` for `images/train`."""
    yield directory
    for ancestor in (directory, *directory.parents):
        if CONTENT_TYPE_WORDS & {*split_words(ancestor.name)} and os.access(ancestor.parent, os.R_OK):
            for sibling in sorted(set(ancestor.parent.iterdir()) - {ancestor}):
                parallel, words = sibling / directory.relative_to(ancestor), set(split_words(sibling.name))
                is_related = CONTENT_TYPE_WORDS & words and get_directory_key(sibling) == get_directory_key(
                    ancestor
                )
                if is_related and parallel.is_dir():
                    yield parallel


class FilePairs:
    """An index of the images and annotation files in the directories scanned so far."""

    def __init__(self, file_format: FileFormat, finder: ImageFinder) -> None:
        self.format, self.finder = file_format, finder
        self.annotations: dict[str, list[str]] = {}  # image path -> its annotation files, possibly empty
        # The image paths by pairing key: their own key, and the key of their annotation file.
        self.images: dict[object, list[str]] = {}
        self.orphans: dict[object, str] = {}  # The annotation files without an image, by key.
        self.other_files: list[Path] = []
        self._directories: list[Path] = []

    def scan_directory(self, directory: Path) -> None:
        """Pair the files in `directory` and its parallel directories: by key, else by a search for the image's name."""
        if any(map(directory.is_relative_to, self._directories)):
            return
        files, images, unpaired = [], [], []
        for path in find_parallel_directories(directory):
            scanned = tuple(f"{known}{os.sep}" for known in self._directories)
            files += [file for file in list_files(path) if not (is_image(file) or file.startswith(scanned))]
            images += [image for image in list_images(path) if not image.startswith(scanned)]
            self._directories.append(path)
        for image in images:
            self.images.setdefault(get_pairing_key(image), []).append(image)
            self.annotations.setdefault(image, [])
        for file in files:
            if self.format.has_name(file) and (candidates := self.images.get(get_pairing_key(file))):
                self.add_pair(file, candidates)
            elif self.format.has_name(file) and self.format.has_content(Path(file)):
                unpaired.append(file)
            else:
                self.other_files.append(Path(file))
        labelled = {Path(image).parent for image in images if unpaired and self.annotations[image]}
        for file in unpaired:
            if matches := self._search_images(Path(file), labelled):
                self.images[get_pairing_key(file)] = self.add_pair(file, matches)
            else:
                self.orphans[get_pairing_key(file)] = file

    def _search_images(self, file: Path, labelled: set[Path]) -> list[str]:
        """Return the images with the stem of `file` outside `labelled` directories, else the images `file` names."""
        split = infer_split(file.parts[-3:-1])
        matches = self.finder.search_images(f"{file.parent.name}/{file.stem}", split)
        if matches := [image for image in matches if Path(image).parent not in labelled]:
            return matches
        name = self.format.get_image_name(file)
        matches = [path for path in self.finder.search_images(name, split) if not self.annotations.get(path)]
        if matches or self.finder.required:
            return matches
        return [str(file.with_name(Path(name).name if Path(name).stem == file.stem else f"{file.stem}.jpg"))]

    def add_pair(self, annotation: str, images: list[str]) -> list[str]:
        """Assign the file `annotation` to the `images` whose paths match it best, and return these images."""
        if len(images) > 1:
            name = Path(self.format.get_image_name(file := Path(annotation))).name
            scores = [
                (sum(map(operator.eq, path.parts, file.parts)), path.stem == file.stem, path.name == name)
                for path in map(Path, images)
            ]
            images = [image for image, score in zip(images, scores, strict=True) if score == max(scores)]
        for image in images:
            self.annotations.setdefault(image, []).append(annotation)
        return images
