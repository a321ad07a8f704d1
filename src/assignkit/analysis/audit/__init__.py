"""`audit`: which objects does each method leave without usable positives, and which change would help?"""

import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from rich.console import Console

from assignkit.analysis.audit import dataset_selection as selection
from assignkit.analysis.audit.batching import assign_split
from assignkit.analysis.audit.candidate_config import DENSE_MODEL, CandidateConfig, ConfigFactory
from assignkit.analysis.audit.conflicts import ConflictAccumulator
from assignkit.analysis.audit.counts import GroupCounter
from assignkit.analysis.audit.remedies import Remedy, RemedySearch
from assignkit.analysis.audit.report import write_report
from assignkit.analysis.audit.results import Audit, MethodAudit
from assignkit.analysis.audit.summary import conclude_audit
from assignkit.analysis.experiment_spec import Methods, format_setting, read_entries
from assignkit.analysis.html_report import reserve_report_path
from assignkit.analysis.model_inputs import relabel_split
from assignkit.analysis.sampling import select_evenly
from assignkit.analysis.supervision import Supervision
from assignkit.console import create_console, show_progress
from assignkit.data import Dataset, Split
from assignkit.data.readers import ensure_box_kind
from assignkit.errors import InputError, report_out_of_memory
from assignkit.evaluation.groups import Grouping, group_boxes, group_by_crowding
from assignkit.inference.layout import compute_layouts
from assignkit.inference.loading import ModelSource, adopt_classes, ensure_loaded, get_assigner_note
from assignkit.methods.factory import create_published_assigners
from assignkit.runs.config import Config
from assignkit.runs.dataset_requirements import prepare_dataset
from assignkit.runs.settings import merge_settings
from assignkit.runs.stored_split import restore_split
from assignkit.training.auto_config import resolve_for_split
from assignkit.training.defaults import resolve_config

_SUPPORTED_SETTINGS = ("method", "size", "max_size", "eval_size", "preset", "network.")
_MAX_METHODS_WITH_REMEDIES = 5

type Accumulators = dict[CandidateConfig, ConflictAccumulator]


@report_out_of_memory("size", "max_images")
def audit(
    data: str | Path | Dataset,
    methods: Methods | None = None,
    out: str | Path | None = None,
    *,
    run: ModelSource | None = None,
    oriented: bool = False,
    split: str | None = None,
    image_size: tuple[int, int] | None = None,
    max_images: int | None = None,
    quiet: bool = False,
    **settings: Any,
) -> Audit:
    """Assign every object of a split with each method, without augmentation, and write an HTML report.

    Args:
        data: A dataset, or its directory or annotation file. Annotations that state image sizes need no images.
        methods: Entries, as for `compare`. None: every registered method that takes the boxes.
        out: The report, or a directory for it. None: the first unused runs/audit-N.
        run: Anything that `load` takes or returns. Its own method and settings are audited first, and the other
            methods get its predictions. None: each method's published algorithm, at initialization.
        oriented: Audit oriented boxes, as for an oriented `Dataset`. With `run`, its kind of box is audited.
        split: None: the training images.
        image_size: The (height, width) to assume for missing images whose size is not stated. It is enlarged to
            contain their boxes.
        max_images: Audit only this many evenly spaced images.
        quiet: Print nothing.
        settings: `size`, `max_size` and `network.strides`, as for `train`. With `run` they default to its own.
            Without `run`, the size is chosen as in `train`, and the finest stride is the published 8.

    Returns:
        The counts of each method, the main problem of the first method, and one recommendation.
    """
    for option, value in {"max_images": max_images, "image_size": image_size}.items():
        if value is not None and np.min(value) < 1:
            raise InputError(f"{option} must be positive, got {value}.")
    entries = read_entries(
        sorted(create_published_assigners(), key=Config().method.__ne__) if methods is None else methods
    )
    shared, console = merge_settings(None, settings), create_console(quiet=quiet)
    with reserve_report_path(out, "audit") as page:
        model = None if run is None else ensure_loaded(run)
        for entry in entries.values():  # Invalid settings raise before the data is read.
            _check_settings(shared | entry, None if model is None else model.config.method)

        if model is not None and oriented and not model.model.is_oriented:
            raise InputError("oriented is set, but the audited model predicts upright boxes.")
        oriented = model.model.is_oriented if model else oriented or getattr(data, "is_oriented", False)
        if not isinstance(data, Dataset):
            seed = model and model.metadata.split_seed
            data = selection.read_annotations(
                data, seed or 0, assume_sizes=image_size is not None, oriented=oriented
            )
        data = ensure_box_kind(data, oriented=oriented)
        if model is not None:
            data = restore_split(data, model.metadata, split or "train")
            model = adopt_classes(model, data, console, may_rebuild=True)
        split = split or selection.get_default_split_name(data)
        if model is not None and model.model.needs_proposals:
            data = prepare_dataset(model, data, [split], None, console)
        images = selection.select_images(data, split, image_size)
        images = images.take(select_evenly(len(images), max_images or len(images)))
        for note in filter(None, [*data.notes, get_assigner_note(model)]):
            console.print(note)
        if model is None:
            training_images = selection.fill_missing_sizes(next(iter(data.splits.values())), image_size)
            shared = {"size": _resolve_training_config(shared, training_images, console).size} | shared
        else:
            images = relabel_split(model, data, images)
        classes = data.classes if model is None else list(model.classes)
        factory = ConfigFactory(model, images, len(classes))
        configs = _create_configs(
            factory, entries, shared, skip_unsupported=methods is None and (oriented or factory.is_framework)
        )

        with show_progress(console, "Auditing") as on_progress:
            supervision, examined_images, accumulators = _assign_all(
                list(configs.values()), images, on_progress
            )
            examined = images.take(examined_images)
            remedies = _find_remedies(factory, examined, accumulators)

        first_name, first = next(iter(configs.items()))
        boxes = compute_layouts(images, first.scenes.preprocessor).transform_objects(images)
        groupings = group_boxes(boxes, images.labels, classes, group_by_crowding(images))
        rows = selection.get_object_rows(images, examined_images)
        cause, summary, recommendation = conclude_audit(
            first_name,
            first,
            accumulators[first].supervision,
            remedies.get(first, []),
            split=examined,
            run=model,
            data=data.path,
        )
        result = Audit(
            methods={
                name: _summarize_method(
                    config, supervision[config], groupings, accumulators[config], rows, remedies
                )
                for name, config in configs.items()
            },
            cause=cause,
            summary=summary,
            recommendation=recommendation,
            page=page,
            split=images,
            positives={name: supervision[config].positives for name, config in configs.items()},
        )
        write_report(
            result, configs, accumulators, examined, classes, model, data=data.path.name, split=split
        )
        return result


def _check_settings(settings: dict[str, Any], run_method: str | None) -> None:
    is_run_method = settings["method"] == run_method  # It may be a framework's native assigner.
    resolve_config(settings | DENSE_MODEL | ({"method": Config().method} if is_run_method else {}))
    if unsupported := [key for key in settings if not key.startswith(_SUPPORTED_SETTINGS)]:
        raise InputError(
            f"audit does not read {unsupported[0]}. It takes size, max_size, preset, network.strides and "
            "network.anchor_*."
        )


def _resolve_training_config(settings: dict[str, Any], split: Split, console: Console) -> Config:
    """Return what `train` would choose for `split`. The audit takes its size, and only reports its strides."""
    settings = settings | {"oriented": split.is_oriented}
    config, notes = resolve_for_split(settings | DENSE_MODEL, split)
    for note in notes:
        if "--size" in note:
            console.print(note)
    strides = config.network.strides
    if strides != resolve_config({"size": config.size} | settings | DENSE_MODEL).network.strides:
        console.print(
            f"train would add a level of stride {strides[0]} for these objects. The audit uses the published "
            f"strides. To audit that level too, add --set {shlex.quote(format_setting('network.strides', strides))}."
        )
    return config


def _create_configs(
    factory: ConfigFactory,
    entries: dict[str, dict[str, Any]],
    shared: dict[str, Any],
    *,
    skip_unsupported: bool,
) -> dict[str, CandidateConfig]:
    """Return the configuration of each entry. The run's method comes first, named by any matching entry."""
    configs, run_methods = {}, list[str]()
    if factory.run is not None:
        run_methods = [factory.run.config.method, factory.run.method.name]
        names = (name for name, entry in entries.items() if entry in [{"method": m} for m in run_methods])
        configs[next(names, factory.run.config.method)] = factory.create_run_config(shared)
    for name, entry in entries.items():
        geometry = shared | entry
        method = geometry.pop("method")
        try:
            if name not in configs:
                is_run_method = method in run_methods
                configs[name] = (
                    factory.create_run_config(geometry)
                    if is_run_method
                    else factory.create_config(method, geometry)
                )
        except InputError:
            if not skip_unsupported:
                raise
    return configs


def _assign_all(
    configs: list[CandidateConfig], split: Split, on_progress: Callable[[float], None]
) -> tuple[dict[CandidateConfig, Supervision], np.ndarray, Accumulators]:
    """Return the supervision of `split`, the indices of the images examined for conflicts, and their accumulators."""
    supervision = {c: Supervision.create_empty(len(split.labels), len(c.scenes.strides)) for c in configs}

    def examine_images(images: np.ndarray) -> Accumulators:
        examined, rows = split.take(images), selection.get_object_rows(split, images)
        is_examined = (
            np.ones(len(rows), bool) if selection.is_small(split) else selection.sample_objects(examined)
        )
        accumulators = {c: ConflictAccumulator(is_examined, len(c.scenes.strides)) for c in configs}
        for batch in assign_split(configs, examined, None, on_progress):
            accumulators[batch.config].add(batch)
            supervision[batch.config].record_assignment(rows[batch.rows], batch.assignment)
        return accumulators

    sampled_images = selection.sample_images(split)
    accumulators = examine_images(sampled_images)
    for batch in assign_split(
        configs, split, np.setdiff1d(np.arange(len(split)), sampled_images), on_progress
    ):
        supervision[batch.config].record_assignment(batch.rows, batch.assignment)
    images = selection.add_images_with_unassigned(
        sampled_images, split, (s.positives for s in supervision.values())
    )
    return supervision, images, examine_images(images) if len(images) > len(sampled_images) else accumulators


def _find_remedies(
    factory: ConfigFactory, examined: Split, accumulators: Accumulators
) -> dict[CandidateConfig, list[Remedy]]:
    audited = {config: accumulator.supervision for config, accumulator in accumulators.items()}
    candidates = list(audited)[: 1 if factory.is_framework else None]
    configs = [config for config in candidates if audited[config].is_undersupervised.any()]
    remedies, search = {}, None
    for config in configs[:_MAX_METHODS_WITH_REMEDIES]:
        if search is None or factory.run is not None:  # With a model, each search selects its own images.
            search = RemedySearch(factory, examined, {config: audited[config]} | audited)
        remedies[config] = search.find_remedies(config)
    return remedies


def _summarize_method(
    config: CandidateConfig,
    supervision: Supervision,
    groupings: dict[str, Grouping],
    accumulator: ConflictAccumulator,
    examined_rows: np.ndarray,
    remedies: dict[CandidateConfig, list[Remedy]],
) -> MethodAudit:
    counter = GroupCounter(supervision, config.scenes.strides)
    class_names, size_names = (
        [groupings[key].names[index] for index in groupings[key].indices[examined_rows]]
        for key in ("class", "size")
    )
    return MethodAudit(
        **vars(counter.count_objects()),
        predictions=config.prediction_source,
        by_size=counter.count_groups(groupings["size"]),
        by_class=counter.count_groups(groupings["class"]),
        by_aspect_ratio=counter.count_groups(groupings["aspect_ratio"]),
        by_crowding=counter.count_groups(groupings["crowding"]),
        contests=accumulator.summarize_conflicts(class_names, size_names),
        remedies=remedies.get(config, []),
    )
