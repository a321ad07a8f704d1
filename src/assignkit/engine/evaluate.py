"""`evaluate`: the AP of a run or a results file on a split of any dataset that shares classes with it."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np
from rich.console import Console

from assignkit.console import create_console, show_progress
from assignkit.data import Annotations, Dataset, Split, read_dataset
from assignkit.data.readers import ensure_dataset, load_dota_labels
from assignkit.data.readers.source import normalize_class_name
from assignkit.data.readers.wider_levels import find_levels, read_levels
from assignkit.engine.metrics import coco_metrics
from assignkit.engine.protocols import (
    DOTA,
    VOC_11_POINT,
    VOC_ALL_POINT,
    WIDER,
    dota_metrics,
    voc_metrics,
    wider_metrics,
)
from assignkit.errors import InputError, create_unknown_name_error, report_out_of_memory
from assignkit.evaluation.error_analysis import analyze_errors
from assignkit.evaluation.error_causes import classify_errors
from assignkit.evaluation.matching import CandidateScores
from assignkit.evaluation.results import Results, encode_json_list, iterate_coco_records
from assignkit.evaluation.results_file import is_results_file, match_records, read_records
from assignkit.evaluation.scores import Scores
from assignkit.evaluation.split_detection import detect_split
from assignkit.inference.layout import Layouts, compute_layouts
from assignkit.inference.limits import compute_max_detections, resolve_max_detections
from assignkit.inference.loading import ModelSource, adopt_classes, ensure_loaded, get_preprocessor
from assignkit.runs.atomic_write import check_replaceable, check_suffix, write_atomically
from assignkit.runs.dataset_requirements import get_proposal_files, prepare_dataset
from assignkit.runs.run import Run
from assignkit.runs.stored_split import restore_split

# protocol name -> (family of matching rules, title of the AP that replaces COCO's)
_PROTOCOLS = {
    "coco": ("coco", None),
    "voc07": ("voc", VOC_11_POINT),
    "voc": ("voc", VOC_ALL_POINT),
    "dota": ("dota", DOTA),
    "wider": ("wider", WIDER),
}
_DOTA_MAX_DETECTIONS = 2000  # The protocol has no limit. This is mmrotate's for a tile.
# A results file is a plain JSON list, so its records cannot identify the writer. This whitespace does: parsers
# ignore it, and it does not survive a program that rewrites the file.
_RESULTS_PREFIX = b"[ \t \t\t \t "


@report_out_of_memory("eval_size", "max_detections")
def evaluate(
    run: ModelSource,
    data: str | Path | Dataset,
    split: str = "val",
    *,
    protocol: str | None = None,
    wider_lists: str | Path | None = None,
    tta: bool = False,
    tile: int | None = None,
    save: str | Path | None = None,
    max_detections: int | None = None,
    proposals: Sequence[str | Path] | None = None,
    quiet: bool = False,
) -> Scores:
    """Score `run` on a split of `data`. Classes are matched by name.

    Args:
        run: Anything that `load` takes or returns, or a COCO results file whose name ends in .json. Its boxes are
            oriented if its records have an `obb`.
        data: A dataset, or its directory or annotation file.
        split: The split to score.
        protocol: The definition of `ap` and `per_class`: "coco", "voc07" (11-point), "voc" (all-point), "dota" or
            "wider". None: COCO, with the APs of a VOC, DOTA or WIDER FACE dataset's own protocol in `protocols`.
        wider_lists: The directory of wider_{easy,medium,hard}_val.mat. None: search the dataset for them.
        tta: Test-time augmentation: four sizes, with and without a horizontal flip, merged by voting.
        tile: Detect at full resolution, in overlapping square tiles of this many pixels. None: resize each image.
        save: Write the detections here as a COCO results file. Only a file that `save` wrote is replaced.
        max_detections: The limit per image. None: 100, or the largest number of objects in an image if that is higher.
            With protocol="dota", 2000 replaces 100. For a results file, the limit applies to each class.
        proposals: COCO results files, for a model that generates no proposals. None: the run's proposal files.
        quiet: Print nothing.

    Returns:
        The metrics of the protocol, from 0 to 1, and the errors by cause at the best F1.
    """
    if protocol is not None and protocol not in _PROTOCOLS:
        raise create_unknown_name_error("protocol", protocol, _PROTOCOLS)
    if wider_lists is not None and protocol not in (None, "wider"):
        raise InputError(f"--wider-lists are for the wider protocol, not for {protocol}.")
    console = create_console(quiet=quiet)
    needs_dota_labels = protocol == "dota" and not isinstance(data, Dataset)
    if is_results_file(run):
        options = {"tta": tta or None, "tile": tile, "save": save, "proposals": proposals}
        if name := next((name for name, value in options.items() if value is not None), None):
            raise InputError(f"{name} needs a model, but {run} is a results file.")
        records = read_records(Path(str(run)))
        dataset = ensure_dataset(data, oriented=records.is_oriented)
        dataset = load_dota_labels(dataset) if needs_dota_labels else dataset
        for note in dataset.notes:
            console.print(note)
        scorer = _Scorer(dataset, split, protocol, wider_lists, max_detections, console)
        sizes = scorer.split.sizes
        layouts = Layouts(sizes, np.zeros_like(sizes), sizes, np.ones(sizes.shape))
        return scorer.score_results(
            match_records(records, dataset, scorer.split, scorer.max_detections), layouts
        )

    run = ensure_loaded(run)
    if save is not None:
        _check_save_path(Path(save), get_proposal_files(run, proposals))
    if not isinstance(data, Dataset):
        seed = run.metadata.split_seed or 0
        data = read_dataset(data, seed=seed, masks=run.model.learns_masks, oriented=run.model.is_oriented)
    dataset = restore_split(data, run.metadata, split)
    if needs_dota_labels and not run.model.learns_masks:
        dataset = load_dota_labels(dataset)
    for note in dataset.notes:
        console.print(note)
    run = adopt_classes(run, dataset, console)
    dataset = prepare_dataset(run, dataset, [split], proposals, console)
    scorer = _Scorer(dataset, split, protocol, wider_lists, max_detections, console)
    images = scorer.split
    if run.model.learns_masks and not images.truth.has_mask.any():
        console.print(f"The {split} split has no masks, so only boxes are scored.")
    labels = _match_classes(run, dataset, console)
    candidates = CandidateScores(replace(images, objects=images.truth), labels)
    with show_progress(console, "Evaluating") as show:
        results = detect_split(
            run, images, scorer.max_detections, tta=tta, tile=tile, show=show, on_detections=candidates.add
        )
    results.rows[:, -1] = labels[results.rows[:, -1].astype(int)]
    if (labels < 0).any():
        results = results.take(np.flatnonzero(results.rows[:, -1] >= 0))
    if save is not None:
        write_atomically(
            Path(save), encode_json_list(iterate_coco_records(dataset, results, images), _RESULTS_PREFIX)
        )
    return scorer.score_results(results, compute_layouts(images, get_preprocessor(run)), candidates.scores)


class _Scorer:
    """A split and its protocol, checked before any detection. `evaluate` has the arguments."""

    def __init__(
        self,
        dataset: Dataset,
        split_name: str,
        protocol: str | None,
        wider_lists: str | Path | None,
        max_detections: int | None,
        console: Console,
    ) -> None:
        self._dataset, self.split = dataset, dataset.split(split_name)
        if self.split.ignore.all():
            raise InputError(f"{dataset.path}: the {split_name} split has no objects, so it has no AP.")
        default_family = "wider" if wider_lists else dataset.format
        self._family, self._title = _PROTOCOLS[protocol] if protocol else (default_family, None)
        self._levels = (
            _read_wider_levels(dataset, self.split, wider_lists, console) if self._family == "wider" else {}
        )
        default_limit = max(
            compute_max_detections(self.split), _DOTA_MAX_DETECTIONS if protocol == "dota" else 0
        )
        self.max_detections = resolve_max_detections(max_detections, default_limit)

    def score_results(
        self, results: Results, layouts: Layouts, candidate_scores: np.ndarray | None = None
    ) -> Scores:
        """Return the scores of `results` with their error analysis, whose sizes are measured in `layouts`."""
        errors = classify_errors(
            replace(self.split, objects=self.split.truth), results.rows, candidate_scores
        )
        analysis = analyze_errors(errors, self._dataset.classes, layouts)
        return msgspec.structs.replace(
            self._compute_scores(results),
            oriented=self.split.is_oriented,
            errors=analysis.error_counts,
            best_f1=analysis.operating_point,
            error_analysis=analysis,
        )

    def _compute_scores(self, results: Results) -> Scores:
        """Return the scores of the protocol's family. `ap` is that of the protocol itself, or else COCO's."""
        dataset, split, protocol_scores = self._dataset, self.split, {}
        if self._family == "voc":
            protocol_scores = voc_metrics(dataset, split, results)
        elif self._family == "dota":
            protocol_scores = dota_metrics(dataset, split, results)
        elif self._family == "wider":
            protocol_scores = wider_metrics(dataset, split, results, self._levels)
        if self._title is None:
            coco = coco_metrics(dataset, split, results, max_detections=self.max_detections)
            return msgspec.structs.replace(coco, protocols=protocol_scores)
        score = protocol_scores[self._title]
        return Scores(
            ap=score.ap,
            ap50=score.ap,
            per_class=score.per_class,
            protocol=self._title,
            max_detections=self.max_detections,
            protocols=protocol_scores,
        )


def _read_wider_levels(
    dataset: Dataset, split: Split, directory: str | Path | None, console: Console
) -> dict[str, Annotations]:
    """Return the official lists in `directory`, or else in the dataset if this is its own validation split."""
    if directory is None and split is dataset.splits.get("val") and dataset.split_seed is None:
        directory = find_levels(dataset)
    if directory is None:
        console.print(
            "For easy, medium and hard, give --wider-lists the ground_truth directory of the official tool."
        )
        return {}
    return read_levels(Path(directory), split)


def _check_save_path(path: Path, proposals: Sequence[str | Path]) -> None:
    if path.resolve() in {Path(file).resolve() for file in proposals}:
        raise InputError(f"{path} holds the proposals and will not be overwritten. Choose another --save.")
    check_replaceable(path, re.escape(_RESULTS_PREFIX), "results file of assignkit eval", "--save")
    check_suffix(path, ".json", "--save")


def _match_classes(run: Run, dataset: Dataset, console: Console) -> np.ndarray:
    """Return (C,) the label in `dataset` of each class of `run`, or -1 for a class that `dataset` lacks."""
    labels = {name: label for label, name in enumerate(dataset.classes)}
    run_classes = list(map(normalize_class_name, run.classes))
    if labels.keys().isdisjoint(run_classes):
        raise InputError(
            f"The run and {dataset.path} share no class: the run knows {list(run.classes)}, "
            f"and the dataset has {dataset.classes}."
        )
    if absent := [name for name in run_classes if name not in labels]:
        console.print(f"Not in this dataset, so their detections are dropped: {', '.join(absent)}.")
    if unknown_names := [name for name in labels if name not in run_classes]:
        console.print(f"Not known to this run, so their objects count as missed: {', '.join(unknown_names)}.")
    return np.array([labels.get(name, -1) for name in run_classes])
