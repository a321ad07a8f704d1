"""`predict`: detections in images and videos, as COCO result records and as annotated copies."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, nullcontext
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import Any

import msgspec
from rich.console import Console

from assignkit.console import create_console, show_progress
from assignkit.data.dataset import ProposalTable
from assignkit.data.proposals import read_proposals
from assignkit.errors import InputError, report_out_of_memory
from assignkit.evaluation.results import encode_json_list, paste_masks
from assignkit.inference.annotated_output import AnnotatedWriter
from assignkit.inference.arrays import MemoryImage
from assignkit.inference.detection import detect_readable
from assignkit.inference.inputs import NumberedSource, PredictInputs, iterate_sources, list_inputs
from assignkit.inference.limits import resolve_max_detections, resolve_min_score
from assignkit.inference.loading import ModelSource, configure_for_prediction, ensure_loaded
from assignkit.inference.video import is_video
from assignkit.models import Detections
from assignkit.models.detection_limit import configure_min_score
from assignkit.runs.atomic_write import write_atomically
from assignkit.runs.dataset_requirements import check_proposal_coverage, get_proposal_files
from assignkit.runs.output_directory import lock_output_directory
from assignkit.runs.paths import decode_path
from assignkit.runs.run import Run
from assignkit.structures.oriented import is_oriented, to_long_edge

DETECTIONS_FILE_NAME = "detections.json"
Records = list[dict[str, Any]]


class NumberedDirectory:
    """As `out`, selects the first unused runs/predict-N."""


@dataclass
class PredictResult:
    """The summary of `predict_each`.

    Attributes:
        min_score: The confidence threshold that was used.
        images: The number of images and video frames that were read.
        detections: The number of records.
        unreadable: The error message of each unreadable file.
        out: The output directory, if any.
    """

    min_score: float
    images: int = 0
    detections: int = 0
    unreadable: list[str] = field(default_factory=list)
    out: Path | None = None


def predict(
    run: ModelSource, images: PredictInputs, out: str | Path | None = None, **options: Any
) -> Records:
    """Detect objects, and return the records of all images in one list. The arguments are those of `predict_each`."""
    records: Records = []
    unreadable = predict_each(run, images, out, each=records.extend, **options).unreadable
    if unreadable and options.get("quiet"):
        warnings.warn(
            f"Unreadable files were skipped: {len(unreadable)}. The first: {unreadable[0]}", stacklevel=2
        )
    return records


@report_out_of_memory("eval_size", "tile", "max_detections")
def predict_each(
    run: ModelSource,
    images: PredictInputs,
    out: str | Path | NumberedDirectory | None = None,
    *,
    each: Callable[[Records], object] = lambda _: None,
    min_score: float | None = None,
    max_detections: int | None = None,
    tta: bool = False,
    tile: int | None = None,
    draw: bool = True,
    proposals: Sequence[str | Path] | None = None,
    quiet: bool = False,
) -> PredictResult:
    """Detect objects in any number of images, with two batches in memory at a time. Unreadable files are skipped.

    Args:
        run: Anything that `load` takes or returns.
        images: An image or video file, a directory of images, a PIL image, or an RGB array or tensor of shape
            (H, W), (H, W, C), (C, H, W) or a batch of those; or a list of any of them.
        out: A new or empty directory for detections.json and the annotated copies. None: write nothing.
        each: Called with the COCO result records of each image: `image_id` from 1, `file_name`, `category_id`,
            `category_name`, `bbox` as x, y, width and height in the pixels of the upright image, and `score`.
            A mask adds `segmentation`. A video adds `frame` and `time` in seconds. An oriented model adds `obb`:
            cx, cy, w, h in pixels and the clockwise angle in radians. `bbox` is then the upright box around it.
        min_score: The confidence threshold. None: the run's stored threshold, or else 0.3.
        max_detections: The limit per image. None: every detection that reaches `min_score`.
        tta: Test-time augmentation: four sizes, with and without a horizontal flip, merged by voting.
        tile: Detect at full resolution, in overlapping square tiles of this many pixels. None: resize the image.
        draw: Write each input into `out` with its detections drawn.
        proposals: COCO results files, for a model that generates no proposals. None: the run's proposal files.
        quiet: Print nothing.

    Returns:
        The numbers of images and detections, the errors of unreadable files, `min_score` and the output directory.
    """
    items = list_inputs(images)
    run = configure_for_prediction(ensure_loaded(run))
    min_score = resolve_min_score(min_score, run.metadata.min_score)
    exempt_score = min_score if max_detections is None else None
    is_merged = tta or tile is not None  # Merging also uses the detections below `min_score`.
    detect = configure_min_score(
        run.config.detect, min_score, exempt_score, discards_lower_scores=not is_merged
    )
    run = replace(run, config=msgspec.structs.replace(run.config, detect=detect))
    limit = resolve_max_detections(max_detections, run.metadata.max_detections)
    console, result = create_console(quiet=quiet), PredictResult(min_score)

    def report_unreadable(error: InputError) -> None:
        result.unreadable.append(str(error))
        if len(items) > 1 or result.images:
            console.print(f"Skipped {error}")

    def iterate_records(writer: AnnotatedWriter | None) -> Iterator[Records]:
        with show_progress(console, "Predicting") as set_progress:
            for source, detections in detect_readable(
                run, sources, limit, report_unreadable, tta=tta, tile=tile
            ):
                detections = detections[detections.scores >= min_score]
                if writer is not None:
                    writer.write(source, detections)
                records = _create_records(run, detections, source)
                each(records)
                result.images += 1
                result.detections += len(records)
                yield records
                set_progress(source.progress)
        if not result.images:
            raise InputError(result.unreadable[0] if len(items) == 1 else "None of the images could be read.")

    regions = _read_proposals(run, items, proposals, console)
    sources = iterate_sources(items, run.metadata.pixel_format, regions, report_unreadable)
    if out is None:
        for _ in iterate_records(None):
            pass
        return result
    with lock_output_directory(None if isinstance(out, NumberedDirectory) else out, "predict") as result.out:
        paths = [item for item in items if isinstance(item, Path)]
        with closing(AnnotatedWriter(run, result.out, paths, tile)) if draw else nullcontext() as writer:
            _write_records(iterate_records(writer), result.out / DETECTIONS_FILE_NAME, console)
    return result


def _read_proposals(
    run: Run,
    items: Sequence[Path | MemoryImage],
    requested_files: Sequence[str | Path] | None,
    console: Console,
) -> ProposalTable | None:
    if not (files := get_proposal_files(run, requested_files)):
        return None
    if not all(isinstance(item, Path) and not is_video(item) for item in items):
        raise InputError(
            f"{run.config.model} looks up its proposals by file name, so images must be image files."
        )
    proposals = read_proposals(files, list(map(str, items)))
    check_proposal_coverage(proposals, files, "images", console)
    return proposals


def _write_records(chunks: Iterator[Records], path: Path, console: Console) -> None:
    """Stream the records into `path`. After Ctrl-C or an error it is valid JSON with the records so far."""
    exceptions: list[BaseException] = []

    def iterate_until_exception() -> Iterator[Records]:
        try:
            yield from chunks
        except (KeyboardInterrupt, Exception) as exception:
            exceptions.append(exception)

    first_chunk = next(chunks)  # If the first image fails, the directory stays empty.
    write_atomically(path, encode_json_list(chain([first_chunk], iterate_until_exception())))
    if exceptions:
        console.print(f"Stopped early. {path} has the detections so far.")
        raise exceptions[0]


def _create_records(run: Run, detections: Detections, source: NumberedSource) -> Records:
    image_fields: dict[str, Any] = {
        "image_id": source.image_id,
        "file_name": None if source.path is None else decode_path(source.path),
    }
    if source.frame is not None:
        image_fields |= {"frame": source.frame.frame_index, "time": round(source.frame.seconds, 4)}
    rows = zip(detections.hulls.tolist(), detections.scores.tolist(), detections.labels.tolist(), strict=True)
    records = [
        {
            **image_fields,
            "category_id": run.metadata.category_ids[label],
            "category_name": run.classes[label],
            "bbox": [round(value, 2) for value in (x1, y1, x2 - x1, y2 - y1)],
            "score": round(score, 5),
        }
        for (x1, y1, x2, y2), score, label in rows
    ]
    if is_oriented(detections.boxes):
        for record, (*sides, angle) in zip(records, to_long_edge(detections.boxes).tolist(), strict=True):
            record["obb"] = [*(round(value, 2) for value in sides), round(angle, 5)]
    for record, mask in zip(records, paste_masks(detections, source.size) or [], strict=False):
        record["segmentation"] = mask.to_coco()
    return records
