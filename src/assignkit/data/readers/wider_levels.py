"""WIDER FACE's official lists of the easy, medium and hard faces of its validation images."""

import io
from pathlib import Path

import numpy as np

from assignkit.data.dataset import Annotations, Dataset, Kind, Split
from assignkit.data.images import list_files
from assignkit.data.readers.image_paths import get_image_root
from assignkit.data.readers.text import view_bytes
from assignkit.errors import InputError


def find_levels(dataset: Dataset) -> Path | None:
    """Return the directory within a dataset that holds the lists, if there is one."""
    root = dataset.path if dataset.path.is_dir() else get_image_root(dataset.path.parent)
    return next((Path(file).parent for file in list_files(root) if file.endswith("wider_easy_val.mat")), None)


def read_levels(directory: Path, split: Split) -> dict[str, Annotations]:
    """Return the official annotations of `split` per difficulty level. Faces outside a level are ignore regions."""
    file = directory / "wider_face_val.mat"
    names = [str(name.item()) if name.size == 1 else "" for name in _read_cells(file, "file_list", None)]
    faces = _read_cells(file, "face_bbx_list", 4)
    index_by_name = dict(zip(names, range(len(faces)), strict=False))
    try:
        indices = [index_by_name[split.get_path(image).stem] for image in range(len(split))]
    except KeyError as error:
        raise InputError(f"{file} does not list {error.args[0]}.jpg. It is for the val split.") from None
    offsets = np.cumsum([0, *(len(faces[index]) for index in indices)])
    boxes = np.concatenate([faces[index] for index in indices])
    boxes[:, 2:] += boxes[:, :2]
    levels, labels, areas = {}, np.zeros(len(boxes), np.int64), np.full(len(boxes), np.nan)
    for level in ("easy", "medium", "hard"):
        file = directory / f"wider_{level}_val.mat"
        chosen, kinds = _read_cells(file, "gt_list", 1), np.full(len(boxes), Kind.DIFFICULT, np.uint8)
        for start, index in zip(offsets, indices, strict=False):
            if len(chosen) != len(faces) or not np.isin(chosen[index] - 1, range(len(faces[index]))).all():
                raise InputError(f"{file} does not fit the faces in wider_face_val.mat.")
            kinds[start + chosen[index].astype(int) - 1] = Kind.OBJECT
        levels[level] = Annotations(offsets, boxes, labels, kinds, areas)
    return levels


def _read_cells(file: Path, key: str, columns: int | None) -> list[np.ndarray]:
    """Return each image's entry in a MATLAB cell array of events, as rows of `columns` numbers if given."""
    from scipy.io import loadmat

    content = view_bytes(file)
    try:
        events = loadmat(io.BytesIO(content), variable_names=[key])[key]
        cells = [np.asarray(cell) for event in events.flat for cell in event.flat]
        return cells if columns is None else [cell.astype(float).reshape(-1, columns) for cell in cells]
    except Exception as error:  # scipy has many error types for a corrupt file.
        raise InputError(f"{file}: not one of WIDER FACE's official lists ({error!r}).") from None
