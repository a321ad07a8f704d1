"""Comparison of a dataset with the one that a run was started on."""

import hashlib

import msgspec
import numpy as np

from assignkit.data import Dataset
from assignkit.errors import InputError
from assignkit.runs.run_directory import RunMetadata


def compute_fingerprint(dataset: Dataset) -> str:
    """Return a SHA-256 digest of the class names, image names, sizes and annotations of the train and val splits.

    It includes the masks if `dataset` has them, and does not depend on the dataset's location, format or ids.
    """
    digest = hashlib.sha256(msgspec.json.encode(dataset.classes))
    for split in map(dataset.split, ("train", "val")):
        digest.update(
            b"\0".join(file.replace(b"\\", b"/").rpartition(b"/")[2] for file in split.files.tolist())
        )
        # An angle near 0 has a rounding error that depends on the processor. The annotated corners do not.
        boxes = split.boxes if split.objects.corners is None else split.objects.corners.astype(np.float32)
        for column in (split.sizes, split.offsets, boxes, split.labels, split.kinds, split.truth.areas):
            digest.update(np.ascontiguousarray(column))
        if (masks := split.objects.masks) is not None:
            for index in range(len(split.labels)):
                digest.update(masks[index] + b"\0")
    return digest.hexdigest()


def count_images_and_objects(dataset: Dataset) -> dict[str, tuple[int, int]]:
    """Return (image count, object count) for each split."""
    return {name: (len(split), len(split.labels)) for name, split in dataset.splits.items()}


def has_saved_counts(dataset: Dataset, metadata: RunMetadata, split_name: str) -> bool:
    """Return whether a split has the run's image and object counts.

    Format 1 also counted the duplicate objects and repeated image entries that the readers now drop.
    """
    image_count, object_count = count_images_and_objects(dataset).get(split_name, (0, 0))
    saved_image_count, saved_object_count = metadata.counts[split_name]
    dropped = dataset.counts if metadata.fingerprint is None else {}
    # A different number of images changes a random split.
    merged_image_count = dropped.get("merged_images", 0) if metadata.split_seed is None else 0
    has_image_count = 0 <= saved_image_count - image_count <= merged_image_count
    return has_image_count and 0 <= saved_object_count - object_count <= dropped.get("duplicate", 0)


def check_same_data(dataset: Dataset, metadata: RunMetadata) -> None:
    """Raise InputError unless `dataset` has the run's annotations. A format 1 run stores only their counts."""
    if not all(has_saved_counts(dataset, metadata, name) for name in metadata.counts):
        counts = count_images_and_objects(dataset)
        actual_counts = {name: counts[name] for name in metadata.counts}
        difference = f"(images, objects) were {metadata.counts} and are now {actual_counts}"
        if metadata.fingerprint is None:
            difference += (
                ". If the run read only some of these annotation files, name them in a YAML file "
                "(train: a.json, val: b.json) and pass that as the dataset"
            )
    elif metadata.fingerprint is None and dataset.split_seed != metadata.split_seed:
        difference = f"the split's seed was {metadata.split_seed} and is now {dataset.split_seed}"
    elif metadata.fingerprint not in (None, compute_fingerprint(dataset)):
        difference = "the boxes, labels, masks, image names, image sizes or their order differ"
    else:
        return
    raise InputError(
        f"The run was started on other data than {dataset.path}: {difference}. Restore the data, or start a new run."
    )
