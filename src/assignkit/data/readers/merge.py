"""Merging a dataset's image subsets into splits. Subsets that contradict each other are an error."""

from collections import Counter

import numpy as np

from assignkit.data.dataset import Sample, Split, concatenate_splits
from assignkit.data.readers.diagnostics import CONFIG_HINT, Diagnostics, format_paths
from assignkit.data.readers.source import ImageSubset


def merge_subsets(
    subsets: list[ImageSubset], classes: list[str], diagnostics: Diagnostics
) -> dict[str, Split]:
    """Return the non-empty splits. Unsplit and "trainval" images are the train split if no subset is "train"."""
    subsets = [subset._replace(split=None) if subset.split == "trainval" else subset for subset in subsets]
    if len(subsets) > 1:
        subsets = _drop_repeated_images(sorted(subsets, key=lambda subset: subset.split is None), diagnostics)
    groups: dict[str | None, list[ImageSubset]] = {}
    for subset in filter(lambda subset: len(subset.images), subsets):
        groups.setdefault(subset.split, []).append(subset)
    # If other images are unsplit, a directory such as `valid` may be named after a class and not a split.
    conflicting_subsets = groups.get("train") or [
        subset for subset in subsets if subset.split and subset.origin.name in classes
    ]
    if (unsplit_subsets := groups.get(None)) and conflicting_subsets:
        origins, other = format_paths(subset.origin for subset in unsplit_subsets), conflicting_subsets[0]
        problem = f"{origins}: images such as {unsplit_subsets[0].images.get_path(0)}"
        reason = f"are in no split, and {other.origin} is taken for the {other.split} split"
        diagnostics.errors.append(f"{problem} {reason}. Move them, or write {CONFIG_HINT}.")
    splits: dict[str, Split] = {}
    for name, group in groups.items():
        split = splits.setdefault(name or "train", concatenate_splits([subset.images for subset in group]))
        if len(group) > 1:
            repeated = np.delete(np.arange(len(split)), np.unique(split.ids, return_index=True)[1])
            split.ids[repeated] = split.ids.max() + 1 + np.arange(len(repeated))
            diagnostics.add_count("renumbered", group[-1].origin, len(repeated))
    return splits


def _drop_repeated_images(subsets: list[ImageSubset], diagnostics: Diagnostics) -> list[ImageSubset]:
    """Keep each image only in the first subset of its split, and in an unsplit subset only if no split has it."""
    seen: dict[tuple[str | None, bytes], tuple[ImageSubset, int]] = {}  # The split None stands for any split.
    conflicts, result, subset_counts = {}, [], Counter(subset.split for subset in subsets)
    for subset in subsets:
        kept = []
        for index, file in enumerate(subset.images.files.tolist()):
            first, first_index = entry = seen.setdefault((subset.split, file), (subset, index))
            if first is subset and first_index == index:
                kept.append(index)
                other = seen.setdefault((None, file), entry)[0]
                if other.split != subset.split and "train" in (subset.split, other.split):
                    diagnostics.add_count("leaked", subset.images.get_path(index))
                    # Several files per split that share images are cross-validation folds.
                    if min(subset_counts[subset.split], subset_counts[other.split]) > 1:
                        conflicts[other.origin, subset.origin] = (
                            f"put {subset.images.get_path(index)} in two splits"
                        )
            elif _get_objects(first.images[first_index]) != _get_objects(subset.images[index]):
                conflicts[first.origin, subset.origin] = (
                    f"annotate {subset.images.get_path(index)} differently"
                )
        is_complete = len(kept) == len(subset.images)
        result.append(
            subset if is_complete else subset._replace(images=subset.images.take(np.array(kept, int)))
        )
    hint = f"Move the unused files out of the dataset, or write {CONFIG_HINT}"
    diagnostics.errors += [f"{a} and {b} {problem}. {hint}." for (a, b), problem in conflicts.items()]
    return result


def _get_objects(sample: Sample) -> set[tuple[float, ...]]:
    return set(map(tuple, np.column_stack([sample.labels, sample.kinds, sample.boxes]).tolist()))
