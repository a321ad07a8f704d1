"""The HTML report of an audit."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from PIL import Image

from assignkit.analysis.audit.candidate_config import CandidateConfig
from assignkit.analysis.audit.conflicts import ConflictAccumulator, WorstCase
from assignkit.analysis.audit.results import Audit
from assignkit.analysis.crops import Crop
from assignkit.analysis.html_report import write_html
from assignkit.analysis.model_inputs import read_input_image
from assignkit.data import Split
from assignkit.data.augment import Sizing
from assignkit.data.box_geometry import get_sides
from assignkit.data.pixel_format import DEFAULT_PIXEL_FORMAT
from assignkit.errors import InputError
from assignkit.evaluation.groups import compute_sizes
from assignkit.inference.layout import Preprocessor, compute_layouts
from assignkit.inference.loading import get_assigner_note
from assignkit.ops.boxes import is_inside_box
from assignkit.runs.run import Run

_MAX_DETAILED_METHODS = 30
_MAX_CLASSES = 100
_MAX_GRID_CELLS = 10  # A crop shows the finest level's points if it is at most this many cells wide.


def write_report(
    audit: Audit,
    configs: Mapping[str, CandidateConfig],
    accumulators: Mapping[CandidateConfig, ConflictAccumulator],
    examined: Split,
    classes: Sequence[str],
    run: Run | None,
    **context: str,
) -> None:
    """Write `audit.page`. The worst cases are taken from `accumulators`, which cover the objects of `examined`."""
    image_indices = examined.objects.image_indices
    pixel_format = DEFAULT_PIXEL_FORMAT if run is None else run.metadata.pixel_format

    @lru_cache(maxsize=16)
    def read_image(index: int, preprocessor: Sizing | Preprocessor) -> Image.Image | None:
        try:
            return read_input_image(examined, index, preprocessor, pixel_format)
        except InputError:  # The dataset has only annotations.
            return None

    def describe_case(case: WorstCase, config: CandidateConfig, boxes: np.ndarray) -> dict[str, Any]:
        image_index, box = int(image_indices[case.row]), boxes[case.row]
        crop = Crop.from_box(box, read_image(image_index, config.scenes.preprocessor))
        if crop.window[2] - crop.window[0] <= _MAX_GRID_CELLS * case.finest_stride:
            crop.add_points("grid", case.finest_points)
        if case.winner_row is not None:
            crop.add_box("other", boxes[case.winner_row])
        crop.add_box("object", box)
        crop.add_points("other", case.lost_points)
        crop.add_points("positive", case.kept_points)
        supervision = accumulators[config].supervision
        return {
            "crop": crop,
            "name": classes[examined.labels[case.row]],
            "file": examined.get_path(image_index).name,
            "size": get_sides(box[None])[0],
            "positives": int(supervision.level_positives[case.row].sum()),
            "weight": float(supervision.level_weights[case.row].sum()),
            "quality": float(supervision.quality[case.row]),
            "lost": len(case.lost_points),
            "winner": None if case.winner_row is None else classes[examined.labels[case.winner_row]],
            "contains_point": bool(
                is_inside_box(torch.from_numpy(case.finest_points), torch.from_numpy(box)).any()
            ),
        }

    def describe_cases(config: CandidateConfig) -> list[dict[str, Any]]:
        boxes = compute_layouts(examined, config.scenes.preprocessor).transform_objects(examined)
        return [
            describe_case(c, config, boxes)
            for c in accumulators[config].find_worst_cases(compute_sizes(boxes))
        ]

    def rank_class(name: str) -> tuple[int, int]:
        counts = [method.by_class[name] for method in audit.methods.values()]
        return sum(count.unassigned + count.weak for count in counts), counts[0].objects

    first = next(iter(audit.methods.values()))
    write_html(
        "audit",
        audit.page,
        audit=audit,
        methods=audit.methods,
        first=first,
        config=next(iter(configs.values())),
        run=run,
        assigner_note=get_assigner_note(run),
        classes=sorted(first.by_class, key=rank_class, reverse=True)[:_MAX_CLASSES],
        cases={
            name: describe_cases(config) for name, config in list(configs.items())[:_MAX_DETAILED_METHODS]
        },
        strides=sorted({stride for config in configs.values() for stride in config.scenes.strides}),
        **context,
    )
