"""Detecting the formats at a path, and passing their files to each format's reader."""

import os
import re
from dataclasses import replace
from itertools import chain, filterfalse, islice
from pathlib import Path

import numpy as np

from assignkit.data.images import is_image, list_files, list_images
from assignkit.data.readers.coco import is_coco, read_coco
from assignkit.data.readers.config import CONFIG_SUFFIXES, DatasetConfig, Options, find_configs, read_config
from assignkit.data.readers.cvat import is_cvat, read_cvat
from assignkit.data.readers.diagnostics import EXPORT_HINT, Diagnostics
from assignkit.data.readers.dota import DOTA_FILES, read_dota
from assignkit.data.readers.geometry import fit_to_images
from assignkit.data.readers.image_paths import ImageFinder, get_image_root
from assignkit.data.readers.layout import ReadContext, add_listed_subsets, get_list_root, is_split_list
from assignkit.data.readers.pairing import FilePairs, find_parallel_directories
from assignkit.data.readers.source import Source
from assignkit.data.readers.splits import SPLIT_WORDS, infer_split
from assignkit.data.readers.voc import VOC_FILES, read_voc
from assignkit.data.readers.wider import is_wider, read_wider
from assignkit.data.readers.yolo.reader import YOLO_FILES, read_yolo
from assignkit.errors import InputError

_EXPECTED = (
    "Expected COCO (a .json file with images, annotations and categories), VOC (an .xml file for each image), "
    "YOLO (a data.yaml, or a .txt file for each image), DOTA (a .txt file for each image), CVAT (annotations.xml) "
    f"or WIDER FACE (wider_face_*_bbx_gt.txt). {EXPORT_HINT}"
)
_READERS = {
    "coco": read_coco,
    "cvat": read_cvat,
    "dota": read_dota,
    "voc": read_voc,
    "wider": read_wider,
    "yolo": read_yolo,
}
_PER_IMAGE_FORMATS = {"voc": VOC_FILES, "yolo": YOLO_FILES, "dota": DOTA_FILES}
_SPLIT_JSON = re.compile(rf"(instances_|annotations?_)?({'|'.join(SPLIT_WORDS)})\d*\.json", re.I)
_TOLERANCE = 2  # Pixels by which a box may differ between formats, through rounding and VOC's origin.


def read_source(
    path: Path, diagnostics: Diagnostics, *, images: bool, masks: bool, oriented: bool, prefers_dota: bool
) -> Source:
    """Read the raw annotations of the dataset at the absolute `path`. `load_dataset` has the other arguments."""
    if not path.exists():
        raise InputError(f"{path}: no such file or directory.")
    if path.name == "Annotations" and path.with_name("ImageSets").is_dir():
        path = path.parent
    root = path if path.is_dir() else get_list_root(path)
    finder = ImageFinder(get_image_root(root), required=images)
    files = _list_other_files(root) if path == root else []
    configs = find_configs(files) if path == root else [_describe_file(path, root, finder)]
    diagnostics.warnings += [f"{error} That split is left out." for each in configs for error in each.missing]
    context = ReadContext(path, root, configs, finder, diagnostics, masks, oriented)
    formats = _detect_formats(context, files, considers_dota=oriented or prefers_dota)
    if prefers_dota and "dota" in formats:
        formats = {"dota": formats["dota"]}
    name = _choose_format(context, formats) if len(formats) > 1 else next(iter(formats))
    source = _READERS[name](context := replace(context, files=formats[name]))
    if name in _PER_IMAGE_FORMATS:
        return source
    source = replace(source, subsets=add_listed_subsets(source.subsets, context))
    for config in (each for each in configs if images and not (each.options.format or diagnostics.errors)):
        for directory in (entry for _, entry in config.list_entries() if entry.is_dir()):
            _check_mixed_formats(directory, source, context)
    return source


def _check_mixed_formats(directory: Path, source: Source, context: ReadContext) -> None:
    """Raise for an image in a configured `directory` that has a VOC or YOLO file, but is not in `source`."""
    files = _list_other_files(directory)
    for spec in (spec for spec in (VOC_FILES, YOLO_FILES) if any(map(spec.has_name, files))):
        (pairs := FilePairs(spec, context.finder)).scan_directory(directory)
        used = {os.fsdecode(file) for subset in source.subsets for file in subset.images.files}
        for image in sorted(set(list_images(directory)) - used):
            for file in filter(spec.has_content, map(Path, pairs.annotations[image])):
                hint = f"Convert it, or write `format: {source.format}` in the YAML file to leave it out"
                raise InputError(f"{file}: its image is in no {source.format} file. {hint}.")


def _list_other_files(directory: Path) -> list[Path]:
    """Return the files that are not images, in `directory` and its parallel directories."""
    return list(
        map(Path, filterfalse(is_image, chain(*map(list_files, find_parallel_directories(directory)))))
    )


def _describe_file(file: Path, root: Path, finder: ImageFinder) -> DatasetConfig:
    """Return the config that is implied when the dataset path is the file `file`."""
    if (suffix := file.suffix.lower()) in CONFIG_SUFFIXES:
        return read_config(file)
    if suffix == ".xml" and not is_cvat(file):
        return DatasetConfig(root, {None: [file]}, Options(format="voc"))
    if suffix in (".json", ".xml") or is_wider(file) or root != file.parent or is_split_list(file, finder):
        return DatasetConfig(
            root, {infer_split([file.stem]) or SPLIT_WORDS.get(file.parent.name.lower()): [file]}
        )
    if suffix in (".zip", ".tar", ".gz", ".tgz"):
        raise InputError(f"{file}: this is an archive. Unpack it and give the directory.")
    raise InputError(f"{file}: not an annotation file. {_EXPECTED}")


def _detect_formats(
    context: ReadContext, files: list[Path], *, considers_dota: bool
) -> dict[str, list[Path]]:
    """Return the formats to consider, each with its per-split files or with its first per-image file.

    Unless `considers_dota` is True, DOTA's files are only considered if there is no other format.
    """
    root, configs = context.root, context.configs
    entries = [entry for config in configs for _, entry in config.list_entries()]
    stated = {"coco": [entry for entry in entries if entry.suffix.lower() == ".json"]}
    stated |= {"wider": list(filter(is_wider, entries)), "cvat": list(filter(is_cvat, entries))}
    stated_format = next((name for name in stated if stated[name]), None)
    outside = {e if e.is_dir() else e.parent for e in entries if not e.is_relative_to(root)}
    if not stated_format or configs[0].file:  # Otherwise the user's path is the only annotation file.
        files = [*(files or _list_other_files(root)), *chain(*map(_list_other_files, outside))]
    formats = {
        name: [*stated[name], *filter(has_format, files)]
        for name, has_format in (("coco", is_coco), ("wider", is_wider), ("cvat", is_cvat))
    }
    if stated_format and configs[0].directory == root:
        return {stated_format: formats[stated_format]}
    if formats["coco"]:  # Then a val.json of another structure must be reported, and not skipped.
        formats["coco"] += [file for file in files if _SPLIT_JSON.fullmatch(file.name)]
    chosen: set[str] = {config.options.format for config in configs if config.options.format}
    for name, spec in _PER_IMAGE_FORMATS.items():
        # Upright labels beside DOTA's are a conversion of them, perhaps with other hulls or classes.
        is_skipped = name == "dota" and not considers_dota and any(formats.values())
        formats[name] = (
            [] if is_skipped else list(islice(filter(spec.has_content, filter(spec.has_name, files)), 1))
        )
    if (
        context.path == root != get_image_root(root) and not chosen
    ):  # The user's directory has one kind of label.
        formats["dota"] = list(islice(filter(DOTA_FILES.has_content, root.rglob("*.txt")), 1))
        chosen = {"dota"} if formats["dota"] else set()
    if context.path != root and not chosen:  # The user's file is a config or a list of a per-image format.
        chosen = {name for name in _PER_IMAGE_FORMATS if formats[name]}
    if chosen := chosen or {name for name in formats if formats[name]}:
        return {name: formats[name] for name in sorted(chosen)}
    if not configs and not any(map(YOLO_FILES.has_name, files)):
        raise InputError(f"{root}: found no labels in this directory. {_EXPECTED}")
    return {"yolo": []}  # Its reader reports the invalid rows, or where it looked for labels.


def _choose_format(context: ReadContext, formats: dict[str, list[Path]]) -> str:
    """Return the format that contains the objects of all other `formats`.

    If a config has YOLO's `names`, only the sets of annotated images are compared. For oriented boxes, a format
    without angles is left out if another has them.
    """
    is_yolo_stated = "yolo" in formats and any(config.options.names for config in context.configs)
    summaries: dict[str, dict[object, np.ndarray]] = {}
    scratch, lenient = Diagnostics(), DatasetConfig(context.root, options=Options(missing_labels="skip"))
    trial = replace(context, configs=[*context.configs, lenient], diagnostics=scratch, oriented=False)
    tilted_formats = []
    for name in sorted(formats, key=lambda name: (name != "yolo" or not is_yolo_stated, name != "dota")):
        with scratch.collect_errors():
            scratch.counts.clear()
            source = _READERS[name](replace(trial, files=formats[name]))
            tilted_formats += [name] if scratch.counts["rotated"] else []
            summary = summaries[name] = {}
            for *_, split in source.subsets:
                split = split if is_yolo_stated else fit_to_images(split, source, Diagnostics())[0]
                for sample in map(split.__getitem__, np.flatnonzero(split.objects.counts).tolist()):
                    rows = slice(0 if is_yolo_stated else None)
                    key = sample.path.name, *sorted(source.classes[label] for label in sample.labels[rows])
                    boxes = np.sort(sample.boxes[rows].clip(0, sample.size[::-1] * 2), axis=0)
                    summary[key] = np.maximum(boxes, summary.get(key, boxes))  # Base names may repeat.
    if context.oriented and 0 < len(tilted_formats) < len(formats):
        upright_formats = ", ".join(name for name in formats if name not in tilted_formats)
        context.diagnostics.warnings.append(
            f"Of several formats, those without angles are not read: {upright_formats}."
        )
        formats = {name: formats[name] for name in tilted_formats}
        return _choose_format(context, formats) if len(formats) > 1 else tilted_formats[0]
    items = [item for summary in summaries.values() for item in summary.items()]
    for name, summary in summaries.items() if is_yolo_stated or not scratch.errors else ():
        if all(key in summary and np.allclose(summary[key], boxes, atol=_TOLERANCE) for key, boxes in items):
            others = " or ".join(f"`format: {other}`" for other in formats if other != name)
            hint = f"For another, write {others} in a data.yaml."
            context.diagnostics.warnings.append(
                f"Of several formats, {name} is read: it covers the others. {hint}"
            )
            return name
    examples = ", ".join(f"{name} ({file})" for name, files in formats.items() for file in files[:1])
    hint = " ".join(["Choose one with `format: NAME` in a data.yaml.", *scratch.errors[:1]])
    raise InputError(f"{context.path}: the labels differ between the formats {examples}. {hint}")
