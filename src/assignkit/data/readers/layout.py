"""Assigning annotation files to splits.

Every file is assigned to a split, excluded by a config file or split list, or reported in an error.
"""

import filecmp
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from assignkit.data.images import is_image, lacks_decoder, list_images
from assignkit.data.readers.config import DatasetConfig
from assignkit.data.readers.diagnostics import Diagnostics, format_paths
from assignkit.data.readers.image_paths import ImageFinder, get_parent, strip_image_suffix
from assignkit.data.readers.pairing import (
    FileFormat,
    FilePairs,
    find_parallel_directories,
    get_directory_key,
    get_pairing_key,
)
from assignkit.data.readers.source import ImageSubset
from assignkit.data.readers.splits import IMAGE_WORDS, SPLIT_WORDS, infer_split, infer_splits, split_words
from assignkit.data.readers.text import read_head, read_lines
from assignkit.errors import InputError

# An image's name, then VOC's per-class flag or Paddle's annotation path.
_LIST_LINE = re.compile(r"(?P<name>.+?)(\s+(?P<flag>-1|0|1)|(?<=\.\w{3}|jpeg)[\s,]+(?P<xml>.+\.xml))?", re.I)
_ORPHAN_HINT = "Restore the image, move this file away, or write `missing_images: skip` in a data.yaml."

_Selection = dict[tuple[str | None, str], tuple[Path, DatasetConfig]]  # (split, image) -> (origin, config)


@dataclass(frozen=True)
class ReadContext:
    """The arguments of every reader."""

    path: Path  # The user's argument: `root`, or a file in it.
    root: Path
    configs: list[DatasetConfig]
    finder: ImageFinder
    diagnostics: Diagnostics
    masks: bool
    oriented: bool
    files: list[Path] = field(default_factory=list)  # The COCO, CVAT or WIDER FACE annotation files.


class AnnotationFile(NamedTuple):
    """A file that annotates many images (COCO, WIDER FACE), and its configured image directories."""

    path: Path
    split: str | None
    image_directories: list[Path]


class Record(NamedTuple):
    """An image of a split. `origin` is the list or directory that assigned it, and `config` applies to it."""

    split: str | None
    origin: Path
    image: str
    annotation: str | None
    config: DatasetConfig


def assign_files(context: ReadContext) -> list[AnnotationFile]:
    """Assign COCO or WIDER FACE files to splits: by the configs' entries, and otherwise by file name."""
    files, configs, root = set(context.files), context.configs, context.finder.root
    assigned, remaining_files = [], {file for file in files if file.is_relative_to(root)}
    configured_files = files.intersection(path for config in configs for _, path in config.list_entries())
    inferred_splits = {file: infer_split(file.relative_to(root).parts) or "train" for file in remaining_files}
    for config in configs:
        configured_splits = set[object]()  # Files of any other split are assigned by their names.
        for split, paths in config.entries.items():
            directories, found = list(filter(Path.is_dir, paths)), [path for path in paths if path in files]
            # `add_listed_subsets` divides a file by the split lists.
            has_lists = any(path.is_file() and path not in files for path in paths)
            searched = [path for path in directories if not any(file.is_relative_to(path) for file in found)]
            found += [
                file for file in sorted(files - configured_files) if any(map(file.is_relative_to, searched))
            ]
            assigned += [AnnotationFile(file, None if has_lists else split, directories) for file in found]
            configured_splits |= {split, "test", "trainval"} if found else set() if paths else {split}
        remaining_files -= {
            file
            for file in remaining_files
            if file.is_relative_to(config.directory) and inferred_splits[file] in configured_splits
        }
    for file, split in infer_splits(remaining_files - {file.path for file in assigned}, root).items():
        assigned.append(AnnotationFile(file, split or SPLIT_WORDS.get(file.parent.name.lower()), []))
    unlisted = files - {file.path for file in assigned}
    _report_unlisted(sorted(map(str, unlisted)), configs, context.diagnostics)
    return assigned


def add_listed_subsets(subsets: list[ImageSubset], context: ReadContext) -> list[ImageSubset]:
    """Append to `subsets` the subset of unsplit images that each split list or configured directory selects."""
    entries = [entry for config in context.configs for entry in config.list_entries()]
    unsplit_subsets, errors = (
        [subset for subset in subsets if subset.split in (None, "trainval")],
        context.diagnostics.errors,
    )
    if not entries and len(unsplit_subsets) == len(subsets):
        lists = (file for file in context.root.glob("*.txt") if is_split_list(file, context.finder))
        entries = [(split, file) for file, split in infer_splits(lists, context.root).items()]
    for split, path in (entry for entry in entries if entry[0] and entry[1] not in context.files):
        images = list_images(path) if unsplit_subsets and path.is_dir() else [str(path)]
        for _, line in (
            read_lines(path) if unsplit_subsets and path.is_file() and not is_image(path.name) else ()
        ):
            images += context.finder.search_images(line, split)
        masks = (
            (subset.images, np.isin(subset.images.files, list(map(os.fsencode, images))))
            for subset in unsplit_subsets
        )
        subsets += [
            ImageSubset(split, path, each.take(mask.nonzero()[0])) for each, mask in masks if mask.any()
        ]
        if split != "test" and not errors and all(subset.split != split for subset in subsets):
            errors.append(f"{path}: no annotation file covers this {split} entry.")
    return subsets


def _report_unlisted(files: list[str], configs: list[DatasetConfig], diagnostics: Diagnostics) -> None:
    """Count the annotation `files` that no config lists.

    They are an error if a config has a path that does not exist, because that path may be a typo for them.
    """
    if files:
        diagnostics.add_count("unlisted", files[0], len(files))
        hint = f"Correct or remove that key, as {files[0]} is in no split."
        diagnostics.errors += [f"{error} {hint}" for config in configs for error in config.missing]


def get_list_root(file: Path) -> Path:
    """Return the directory to which the names in a split list are relative."""
    return next((path.parent for path in file.parents[:2] if path.name.lower() == "imagesets"), file.parent)


def _match_first_lines(file: Path) -> list[re.Match[str]]:
    lines = re.findall(r"(?m)^\s*([^#\s].*?)\s*$", read_head(file)[:2000].decode(errors="replace"))
    return list(filter(None, map(_LIST_LINE.fullmatch, lines)))


def is_split_list(file: Path, finder: ImageFinder) -> bool:
    """Return whether a text file lists images: by its location in VOC's `ImageSets`, or its first lines."""
    is_text = file.suffix.lower() in (".txt", ".lst", ".list")
    if not is_text or get_list_root(file) != file.parent:
        return is_text and file.parent.name.lower() in ("imagesets", "main")
    names = [match["name"].removesuffix(".xml") for match in _match_first_lines(file)]
    is_found = infer_split([file.stem]) and any(finder.search_images(name, None) for name in names)
    return bool(is_found) or any(map(is_image, names[:1]))


class DatasetLayout:
    """The `records` of a format with one annotation file per image (VOC, YOLO)."""

    def __init__(self, context: ReadContext, file_format: FileFormat) -> None:
        self.root, self.configs, self.diagnostics = context.root, context.configs, context.diagnostics
        self.pairs = FilePairs(file_format, context.finder)
        configured_only = context.path != self.root and context.path.suffix.lower() in (".txt", ".xml")
        self._selected_keys: set[object] = set()  # Pairing keys of the selected images and directories.
        self._unlabelled: set[Path] = set()  # The directories without labels that no entry names.
        self.pairs.scan_directory(self.root)
        self.configs = self._find_split_lists() + context.configs
        selected: _Selection = {}
        for config in self.configs:
            for split, entry in config.list_entries():
                for image in self._select_images(entry, split, report_errors=bool(split or configured_only)):
                    selected.setdefault((split, image), (entry, config))
        if not configured_only:
            selected |= self._assign_unselected({image for _, image in selected})
        images_with_split = {image for split, image in selected if split not in (None, "trainval")}
        records = [
            Record(split, origin, image, self._get_annotation(image), config)
            for (split, image), (origin, config) in selected.items()
            if split not in (None, "trainval") or image not in images_with_split
        ]
        self._check_annotations(records, configured_only)
        self.records = [record for record in records if record.annotation or self._is_background(record)]

    def _find_split_lists(self) -> list[DatasetConfig]:
        """Return a config for each directory with split lists, unless a config with entries applies to it."""
        files = [file for file in self.pairs.other_files if is_split_list(file, self.pairs.finder)]
        files = [f for f in files if f.is_relative_to(self.root) and not self._find_config(f).entries]
        found: dict[Path, DatasetConfig] = {}
        for file, split in infer_splits(files, self.root).items():
            if "_" in file.stem and any(m["flag"] for m in _match_first_lines(file)[:1]):  # CLASS_SPLIT.txt
                if (plain_list := file.with_name(file.name.rpartition("_")[2])) in files:
                    continue
                split = SPLIT_WORDS.get(plain_list.stem.lower(), split)
            config = DatasetConfig(get_list_root(file), {}, self._find_config(file).options)
            found.setdefault(config.directory, config).entries.setdefault(split, []).append(file)
        return list(found.values())

    def _find_config(self, path: Path) -> DatasetConfig:
        """Return the innermost config whose directory contains `path`, or else an empty config."""
        enclosing_configs = (config for config in self.configs if path.is_relative_to(config.directory))
        return max(
            enclosing_configs,
            key=lambda config: len(config.directory.parts),
            default=DatasetConfig(self.root),
        )

    def _select_images(self, entry: Path, split: str | None, *, report_errors: bool) -> list[str]:
        """Return the images of a directory, an image, an annotation file or a list."""
        self.pairs.scan_directory(entry if entry.is_dir() else entry.parent)
        if entry.is_dir():
            prefix, pairs = f"{entry}{os.sep}", self.pairs.annotations.items()
            images = [image for image, files in pairs if any(p.startswith(prefix) for p in (image, *files))]
            if not images and split == "train":
                raise InputError(f"{entry}: no images in this directory.")
            self._selected_keys |= set(map(get_directory_key, {entry, *map(get_parent, images)}))
            return images
        if is_image(entry.name) or entry.suffix.lower() == ".xml":
            self._selected_keys.add(key := get_pairing_key(str(entry)))
            return [str(entry)] if is_image(entry.name) else self.pairs.images.get(key, [])
        images, root = [], get_list_root(entry)
        for number, line in filter(lambda item: item[1][0] != "#", read_lines(entry)):
            with (self.diagnostics if report_errors else Diagnostics()).collect_errors():
                images += self._resolve_line(line, root, split, f"{entry}, line {number}")
        return images

    def _resolve_line(self, line: str, root: Path, split: str | None, location: str) -> list[str]:
        """Return the image on a line of a list whose names are relative to `root`."""
        match, finder = _LIST_LINE.fullmatch(line := line.replace("\\", "/")), self.pairs.finder
        name, annotation = (match["name"].removesuffix(".xml"), match["xml"]) if match else (line, None)
        # The whole line comes first, as a stem may end in a number that looks like a flag.
        keys = [
            get_pairing_key(os.path.normpath(f"{root / strip_image_suffix(stem)}.txt"))
            for stem in (line, name)
        ]
        self._selected_keys.update(keys)
        images = self.pairs.images.get(keys[0]) or self.pairs.images.get(keys[1], [])
        if len(images) != 1 and is_image(name):
            images = [finder.find_image(name, [root, self.root], split, location)]
        elif not (images := images or finder.search_images(name, split)):
            self.diagnostics.add_count("listed_only", location)
        if images and images[0] not in self.pairs.annotations:
            self.pairs.scan_directory(Path(images[0]).parent)
        if images and annotation and (root / annotation).is_file():
            self.pairs.orphans.pop(get_pairing_key(annotation := os.path.normpath(root / annotation)), None)
            self.pairs.annotations[images[0]] = [annotation]
        return images

    def _get_group_key(self, directory: str) -> tuple[str, ...]:
        """Return a key that `train/images` shares with `valid/images`, and `images/a` with `images/b`."""
        path = Path(os.path.relpath(directory, self.root))
        top = next((each for each in (path, *path.parents) if IMAGE_WORDS & {*split_words(each.name)}), path)
        return tuple(word for word in " ".join(get_directory_key(top)).split() if word not in SPLIT_WORDS)

    def _assign_unselected(self, selected: set[str]) -> _Selection:
        """Assign images by the names of their directories, to the splits that their config does not list."""
        groups: dict[tuple[str, str], list[str]] = {}  # By the directories of the image and its annotation.
        for image, files in self.pairs.annotations.items():
            if image not in selected:
                groups.setdefault((get_parent(image), get_parent([*files, image][0])), []).append(image)
        labelled = {get_parent(image) for image, files in self.pairs.annotations.items() if files}
        group_keys = set(map(self._get_group_key, labelled))
        siblings = {(p.parent.parent, p.name) for p in map(Path, labelled) if p.name in IMAGE_WORDS}
        for directory in sorted({directory for directory, _ in groups} - labelled):
            # Plots, previews, and test images whose labels are withheld, are not part of the dataset.
            is_test = infer_split((path := Path(directory)).parts[-2:]) == "test"
            is_related = (
                self._get_group_key(directory) in group_keys or (path.parent.parent, path.name) in siblings
            )
            if is_test or path == self.root or not is_related:
                images = groups.pop((directory, directory))
                self.diagnostics.add_count("no_annotation", images[0], len(images))
            elif len(list(find_parallel_directories(path))) == 1:
                self._unlabelled.add(path)
        paths_in_root = {
            key: [path for path in map(Path, key) if path.is_relative_to(self.root)] for key in groups
        }
        splits = infer_splits({path for paths in paths_in_root.values() for path in paths}, self.root)
        assigned: _Selection = {}
        configured_group_keys = set(map(self._get_group_key, set(map(get_parent, selected))))
        for key, paths in filter(lambda item: item[1], paths_in_root.items()):
            config, split = self._find_config(paths[0]), splits[paths[0]] or splits[paths[-1]]
            configured_splits = {"train" if name == "trainval" else name for name in config.entries}
            is_unrelated = (
                config.file and config.entries and self._get_group_key(key[0]) not in configured_group_keys
            )
            if is_unrelated or (split if split in ("val", "test") else "train") in configured_splits:
                files = [file for image in groups[key] for file in self.pairs.annotations[image]]
                _report_unlisted(files, [config], self.diagnostics)
                self.diagnostics.add_count("no_annotation", key[0], max(len(groups[key]) - len(files), 0))
            else:
                self._selected_keys.add(get_directory_key(key[1]))
                assigned |= dict.fromkeys(((split, image) for image in groups[key]), (Path(key[0]), config))
        return assigned

    def _get_annotation(self, image: str) -> str | None:
        if len(files := self.pairs.annotations.get(image, [])) > 1:
            files = [file for file in files if self.pairs.format.has_content(Path(file))] or files[:1]
            if not all(filecmp.cmp(files[0], file, shallow=False) for file in files[1:]):
                self.diagnostics.errors.append(
                    f"{format_paths(files)} annotate the same image differently. Keep one."
                )
        return files[0] if files else None

    def _check_annotations(self, records: list[Record], configured_only: bool) -> None:
        """Report to `diagnostics` each annotation file that matches several images or no image."""
        images: dict[str, str] = {}
        for _, _, image, file, _ in records:
            if file and (other := images.setdefault(file, image)) != image:
                hint = "Keep one, or list the images of each split in a data.yaml"
                self.diagnostics.errors.append(f"{file}: its image could be {other} or {image}. {hint}.")
        for key, file in self.pairs.orphans.items():
            config = self._find_config(Path(file))
            is_selected = key in self._selected_keys or get_pairing_key(file)[0] in self._selected_keys
            if not is_selected and (config.entries or not Path(file).is_relative_to(self.root)):
                _report_unlisted([] if configured_only else [file], [config], self.diagnostics)
            elif any(each.options.missing_images for each in self.configs):
                self.diagnostics.add_count("no_image", file)
            else:
                problem = f"the image {Path(file).stem!r} is missing, or has another annotation file"
                self.diagnostics.errors.append(f"{file}: {problem}. {_ORPHAN_HINT}")

    def _is_background(self, record: Record) -> bool:
        """Return whether to use an image that has no annotation file."""
        needs_policy = record.origin in self._unlabelled or Path(record.image).with_suffix(".json").exists()
        default = None if needs_policy else self.pairs.format.missing_labels
        policy = record.config.options.missing_labels or default
        if lacks_decoder(record.image):
            self.diagnostics.add_count("no_decoder", record.image)
        elif policy == "background":
            self.diagnostics.add_count("no_label_file", record.image)
            return True
        elif policy or record.split == "test":  # Benchmarks withhold the annotations of their test images.
            self.diagnostics.add_count("no_annotation", record.image)
        else:
            hint = "write `missing_labels: background` if it has no objects, else `missing_labels: skip`"
            self.diagnostics.errors.append(f"{record.image}: no annotation file. In a data.yaml, {hint}.")
        return False
