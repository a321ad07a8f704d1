"""The split that a path's name suggests, and the validation split of a dataset that has none."""

import hashlib
import re
import unicodedata
from collections.abc import Iterable, Sequence
from heapq import nsmallest
from pathlib import Path

import numpy as np

from assignkit.data.dataset import SPLIT_ALIASES, Split
from assignkit.data.readers.diagnostics import CONFIG_HINT, Diagnostics
from assignkit.errors import InputError

VALIDATION_FRACTION = 0.2
MAX_VALIDATION_IMAGES = 5000
SPLIT_WORDS = SPLIT_ALIASES | {"trainval": "trainval"}
IMAGE_WORDS = {"jpegimages", "images", "image", "imgs", "img"}
ANNOTATION_WORDS = {
    *"annotation annotations anno annos ann anns annfiles label labels labeltxt json jsons xml xmls".split()  # noqa: SIM905
}
CONTENT_TYPE_WORDS = IMAGE_WORDS | ANNOTATION_WORDS
_NEUTRAL_WORDS = CONTENT_TYPE_WORDS | {"instances", "coco", "data", "set", "bbx", "gt", "v", "txt", "list"}
_VARIANT = re.compile(r"[/_. -]+(backups?|bak|old|copy|orig|original|archive|fold[_-]?\d+)(?![a-z])", re.I)
_TRAINVAL = re.compile("(?<!train_)train[-_+ ](val(id|idation)?|test[-_ ]split)(?![a-z])")
_WORD_BOUNDARY = re.compile("(?<=[a-z])(?=[A-Z])|(?<=train|valid)(?=set)|(?<=val)(?=set)|(?<=test)(?=set)")


def split_words(name: str) -> list[str]:
    """Return the lowercase words, numbers and symbols in a file name, without separators."""
    return re.findall(r"[^\W\d_]+|\d+|[^\w\s.-]", unicodedata.normalize("NFC", name).casefold())


def _find_mentions(names: Sequence[str], shared: Iterable[str] = ()) -> list[tuple[int, str]]:
    """Return (rank, split) for each split word in nested names, the most reliable first.

    Rank 0 is a name that is only a split, rank 1 one that ends in it, and rank 2 any other mention.
    The first occurrence of each `shared` split belongs to the dataset's name and is skipped.
    """
    mentions, skipped = list[tuple[int, str]](), set(shared)
    for name in names:
        text = _TRAINVAL.sub("trainval", _WORD_BOUNDARY.sub(" ", name).lower())
        words = [word for word in re.findall("[a-z]+", text) if word not in _NEUTRAL_WORDS]
        for index, word in enumerate(words):
            if (split := SPLIT_WORDS.get(word)) in skipped:
                skipped.remove(split)
            elif split:
                mentions.append((0 if len(words) == 1 else 1 if index == len(words) - 1 else 2, split))
    return sorted(reversed(mentions), key=lambda mention: mention[0])


def infer_split(names: Sequence[str]) -> str | None:
    """Return the split, or "trainval", that nested names such as ("images", "val2017") suggest."""
    return next((split for _, split in _find_mentions(names)), None)


def infer_splits(paths: Iterable[Path], root: Path) -> dict[Path, str | None]:
    """Infer the splits of related paths below `root`. A split word in all paths is part of the dataset's name."""
    names = {path: path.relative_to(root).parts for path in sorted(paths)}
    mentioned = [{split for _, split in _find_mentions(parts)} for parts in names.values()]
    shared = set.intersection(*mentioned) if len(mentioned) > 1 else set()
    found = {path: _find_mentions(parts, shared) or _find_mentions(parts) for path, parts in names.items()}
    titles = {
        path: {*split_words(" ".join(parts))} - CONTENT_TYPE_WORDS - {"test"} for path, parts in names.items()
    }
    unnamed, originals = [titles[path] for path in found if not found[path]], dict[object, Path]()
    for path, mentions in found.items():
        # The word may be a class, as in val/train, or part of a title, as in blood_test beside flasks.
        best = [mention for mention in mentions if mention[0] == mentions[0][0] and mention[1] != "trainval"]
        is_title = best[:1] in ([(2, "val")], [(2, "test")], [(1, "test")]) and titles[path] not in unnamed
        if (unnamed and is_title) or (len(set(best)) > 1 and best[0][0] != 1):
            raise InputError(f"{path}: its split is ambiguous. Rename it, or write {CONFIG_HINT}.")
        words = split_words(_VARIANT.sub("", name := "/".join(["", *names[path]])).replace("/", " "))
        original = originals.setdefault(tuple(word for word in words if word not in CONTENT_TYPE_WORDS), path)
        if _VARIANT.findall(name) != _VARIANT.findall("/".join(["", *names[original]])):
            hint = f"Move one out of the dataset, or write {CONFIG_HINT}"
            raise InputError(f"{original} and {path} look like versions of the same data. {hint}.")
    return {path: mentions[0][1] if mentions else None for path, mentions in found.items()}


def sample_validation_split(train: Split, seed: int, diagnostics: Diagnostics) -> dict[str, Split]:
    """Divide images into "train" and "val". Only the seed and the file names determine the result."""
    if len(train) == 1:
        diagnostics.warnings.append("The only training image also serves as the validation split.")
        return {"train": train, "val": train}
    count = min(max(round(len(train) * VALIDATION_FRACTION), 1), MAX_VALIDATION_IMAGES)
    names = ((file.replace(b"\\", b"/").rpartition(b"/")[2], file) for file in train.files.tolist())
    keys = [(hashlib.sha256(b"%d %s" % (seed, name)).digest(), file) for name, file in names]
    is_validation = np.zeros(len(train), bool)
    is_validation[nsmallest(count, range(len(train)), key=keys.__getitem__)] = True
    outcome = f"{count} of the {len(train)} training images were set aside as one (seed {seed})"
    diagnostics.warnings.append(f"There is no validation split, so {outcome}.")
    return {
        "train": train.take(np.flatnonzero(~is_validation)),
        "val": train.take(np.flatnonzero(is_validation)),
    }
