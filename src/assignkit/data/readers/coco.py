"""COCO: JSON files with lists of images, annotations and categories."""

import re
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from itertools import chain, count
from pathlib import Path

import msgspec
import numpy as np

from assignkit.data.dataset import Split
from assignkit.data.readers.coco_objects import Annotation, IdIndex, read_objects
from assignkit.data.readers.diagnostics import Diagnostics
from assignkit.data.readers.image_paths import get_image_root
from assignkit.data.readers.layout import AnnotationFile, ReadContext, assign_files
from assignkit.data.readers.records import Id, decode_file, decode_records, normalize_id
from assignkit.data.readers.source import ImageSubset, Source, create_split, make_names_unique, parse_size
from assignkit.data.readers.splits import infer_split
from assignkit.data.readers.text import LARGE_FILE_SIZE, read_head, view_bytes
from assignkit.errors import InputError

_SURROGATE_ID = 2**52  # The first replacement for image ids that a float64 row of detections cannot hold.
_EMPTY = msgspec.Raw(b"[]")
_SPLIT_ORDER = {"train": 0, "val": 2, "test": 3}  # The category ids of the first file take precedence.
_OTHER_TASK_NAME = re.compile(r"^(person_keypoints|stuff|panoptic|captions|labels)_")


class _Image(msgspec.Struct, gc=False):
    id: Id
    file_name: str = ""
    coco_url: str | None = None
    height: float | None = None
    width: float | None = None


class _Category(msgspec.Struct):
    id: int
    name: str | int
    supercategory: object = None


class _File(msgspec.Struct):
    images: msgspec.Raw
    categories: list[_Category]
    annotations: msgspec.Raw = msgspec.Raw()
    info: object = None


def is_coco(file: Path) -> bool:
    """Return whether `file` is a COCO detection file, or a corrupt file that looks like one."""
    if file.suffix.lower() != ".json" or (head := read_head(file).lstrip()).startswith(b"["):
        return False
    # The official download and CVAT annotate the images of instances_X.json again for other tasks.
    instances = file.with_name(_OTHER_TASK_NAME.sub("instances_", file.name))
    with suppress(ValueError):  # `instances` is absent, or a file is corrupt and is reported when it is read.
        if instances != file and _read_image_names(instances) >= _read_image_names(file):
            return False
    content = view_bytes(file)
    if len(content) > LARGE_FILE_SIZE and b'"categories"' in head + content[-LARGE_FILE_SIZE // 100 :]:
        return True  # Saves a pass over the file.
    try:
        values = msgspec.json.decode(content, type=dict[str, msgspec.Raw])
    except (ValueError, RecursionError):
        has_name = infer_split([file.stem]) or re.search("instances|annotation|coco", file.stem)
        return bool(has_name) or any(re.search(rb'"(images|annotations)"', text) for text in (head, content))
    if "annotations" not in values:
        return {"images", "categories"} <= values.keys() and not file.name.startswith("image_info")
    start = bytes(memoryview(values["annotations"])[:2000])
    is_other_task = b'"segments_info"' in start or (b'"caption"' in start and b'"category_id"' not in start)
    return bool({"images", "categories"} & values.keys()) and not is_other_task


def _read_image_names(file: Path) -> set[str]:
    images = decode_file(file, dict[str, msgspec.Raw], "a COCO annotation file").get("images", _EMPTY)
    return {image.file_name for image in msgspec.json.decode(images, type=list[_Image], strict=False)}


def read_coco(context: ReadContext) -> Source:
    """Read the files of a dataset. Labels are ordered by category id. Categories are matched across files by name."""
    surrogates: dict[Id, int] = {}
    results, is_upright, diagnostics = [], True, context.diagnostics
    for file in sorted(assign_files(context), key=lambda file: _SPLIT_ORDER.get(file.split or "", 1)):
        with diagnostics.collect_errors():
            content = decode_file(file.path, _File, "a COCO annotation file")
            # Label Studio states an image's size as stored, but shows it upright.
            is_upright &= isinstance(content.info, dict) and content.info.get("contributor") == "Label Studio"
            results.append((file, *_read_file(context, file, content, surrogates)))
    ids = _merge_categories([pair for *_, pairs in results for pair in pairs if pair], diagnostics)
    classes = sorted(ids, key=ids.__getitem__)
    labels = {name: label for label, name in enumerate(classes)}
    subsets = []
    for file, split, categories in results:
        label_map = np.array([labels[pair[0]] if pair else -1 for pair in categories], np.int64)
        boxes = replace(split.objects, labels=label_map[split.labels])
        subsets.append(ImageSubset(file.split, file.path, replace(split, objects=boxes, truth=boxes)))
    originals = {surrogate: original for original, surrogate in surrogates.items()}
    return Source(
        "coco", classes, sorted(ids.values()), subsets, is_upright=is_upright, original_ids=originals
    )


def _merge_categories(declared: list[tuple[str, int]], diagnostics: Diagnostics) -> dict[str, int]:
    """Map each category name to its id in the first file that declares it, or to a new id if that id is in use."""
    ids: dict[str, int] = {}
    used_ids, new_ids = set(), count(max((key for _, key in declared), default=0) + 1)
    for name, key in declared:
        if name not in ids:
            ids[name] = next(new_ids) if key in used_ids else key
            used_ids.add(key)
    if any(ids[name] != key for name, key in declared):
        diagnostics.warnings.append(f"The files' category ids differ. They were matched by name: {ids}.")
    return ids


def _read_file(
    context: ReadContext, file: AnnotationFile, content: _File, surrogates: dict[Id, int]
) -> tuple[Split, list[tuple[str, int] | None]]:
    """Return a file's images, and the category of each of their labels."""
    diagnostics = context.diagnostics
    if not content.annotations and file.split != "test":
        raise InputError(f"{file.path}: it has no `annotations`. Write `[]` if there are no objects.")
    images_location, objects_location = f"{file.path}, images", f"{file.path}, annotations"
    images = decode_records(content.images, _Image, images_location, diagnostics.errors)
    objects = decode_records(content.annotations or _EMPTY, Annotation, objects_location, diagnostics.errors)
    content.images = content.annotations = msgspec.Raw()  # Frees the text as soon as it is decoded.
    directories = list(map(str, _list_image_directories(file)))
    rows, row_by_path, paths, ids, sizes = IdIndex(), dict[object, int](), list[str](), [], []
    for index, image in chain.from_iterable(zip(*chunk, strict=True) for chunk in images):
        key, location = normalize_id(image.id), f"{images_location}[{index}]"
        if key in rows:
            diagnostics.errors.append(f"{location}: the image id {image.id!r} is used twice.")
            continue
        name = image.file_name or "/".join((image.coco_url or str(image.id)).split("/")[-2:])
        try:
            path = context.finder.find_image(name, directories, file.split, location)
        except InputError as error:
            diagnostics.errors.append(str(error))
            path = ""
        # Entries for one file are one image. Without the images, equal names may be placeholders.
        rows[key] = row_by_path.setdefault(path if context.finder.required else index, len(paths))
        size = parse_size(image.height, image.width)
        if rows[key] == len(paths):
            paths.append(path)
            is_usable = isinstance(key, int) and 0 <= key < _SURROGATE_ID
            ids.append(int(key) if is_usable else surrogates.setdefault(key, _SURROGATE_ID + len(surrogates)))
            sizes.append(size)
        elif path and size != sizes[rows[key]]:
            diagnostics.errors.append(f"{location}: an earlier entry states another size for {name!r}.")
        else:
            diagnostics.add_count("merged_images", location)
    declared = IdIndex((category.id, label) for label, category in enumerate(content.categories))
    boxes = read_objects(context, objects, rows, declared, objects_location)
    categories = _resolve_categories(file.path, content.categories, boxes.labels, diagnostics)
    split = create_split(paths, ids, sizes, boxes)
    return (split if all(paths) else split.take(np.flatnonzero(split.files))), categories


def _resolve_categories(
    file: Path, categories: list[_Category], labels: np.ndarray, diagnostics: Diagnostics
) -> list[tuple[str, int] | None]:
    """Return the name and id of each category, or None for the unused supercategory that Roboflow adds."""
    for category_id, occurrence_count in Counter(category.id for category in categories).items():
        if occurrence_count > 1:
            raise InputError(f"{file}: the category id {category_id} is declared {occurrence_count} times.")
    child_counts, names = Counter(str(category.supercategory) for category in categories), {}
    for category, box_count in zip(categories, np.bincount(labels, minlength=len(categories)), strict=True):
        is_parent = 0 < child_counts[str(category.name)] == len(categories) - 1
        if is_parent and box_count == 0 and category.supercategory != category.name:
            diagnostics.add_count("placeholder", f"{category.name!r} in {file}")
        else:
            names[category.id] = str(category.name).strip()
    names = dict(zip(names, make_names_unique(list(names.values()), names), strict=True))
    return [(names[category.id], category.id) if category.id in names else None for category in categories]


def _list_image_directories(file: AnnotationFile) -> list[Path]:
    """Return the usual locations of an annotation file's images, from the most specific to the root."""
    root = get_image_root(parent := file.path.parent)
    names = filter(None, (file.path.stem.removeprefix("instances_"), file.split))
    named = [directory / name for name in names for directory in (root, root / "images")]
    directories = dict.fromkeys([*file.image_directories, *named, parent, parent / "images", root / "images"])
    return [*filter(Path.is_dir, directories), root]
