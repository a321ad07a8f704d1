"""`inspect`: why a model misses objects, which positives they get in training, and what to change."""

from collections.abc import Sequence
from pathlib import Path
from typing import cast

from assignkit.analysis.audit.candidate_config import ConfigFactory
from assignkit.analysis.audit.recommendations import recommend_remedy
from assignkit.analysis.audit.remedies import RemedySearch
from assignkit.analysis.experiment_spec import Methods, read_entries
from assignkit.analysis.html_report import reserve_report_path
from assignkit.analysis.inspect.diagnosis import Finding, diagnose_errors
from assignkit.analysis.inspect.groups import GroupSummarizer, group_by_positive_count
from assignkit.analysis.inspect.images import read_run_dataset, select_image, select_split_images
from assignkit.analysis.inspect.inference_pass import (
    find_errors,
    measure_supervision,
    select_examples,
    select_viewer_images,
)
from assignkit.analysis.inspect.recommendations import recommend_for_finding
from assignkit.analysis.inspect.report import ReportData, write_report
from assignkit.analysis.inspect.results import Inspection, MethodCounts
from assignkit.analysis.inspect.views import View, ViewBuilder
from assignkit.analysis.model_inputs import read_batch, remove_ignore_regions
from assignkit.console import create_console, show_progress
from assignkit.data import Dataset, Split
from assignkit.errors import InputError, report_out_of_memory
from assignkit.evaluation.error_analysis import analyze_errors, compute_best_f1
from assignkit.evaluation.groups import group_boxes, group_by_crowding
from assignkit.inference.frameworks.base import FrameworkDetector
from assignkit.inference.layout import compute_layouts
from assignkit.inference.loading import (
    ModelSource,
    adopt_classes,
    ensure_loaded,
    get_assigner_note,
    get_preprocessor,
)
from assignkit.methods import Assigner, create_method
from assignkit.runs.run import Run

_DEFAULT_ALTERNATIVES = "fcos,atss,paa,ota,simota,autoassign"
_MAX_ALTERNATIVES = 24


@report_out_of_memory("eval_size", "batch_size", "max_images")
def inspect(
    run: ModelSource,
    image: str | Path | None = None,
    out: str | Path | None = None,
    *,
    methods: Methods | None = None,
    data: str | Path | Dataset | None = None,
    split: str = "val",
    max_images: int = 100,
    min_score: float | None = None,
    quiet: bool = False,
) -> Inspection:
    """Find the causes of a model's errors, and write an HTML report that also draws its assignment.

    Args:
        run: Anything that `load` takes or returns.
        image: An image path, or the name of an image in the dataset. None: several images of `split`.
        out: The report, or a directory for it. None: the first unused runs/inspect-N.
        methods: Other methods to draw on the same predictions, with any options. None: six common methods.
        data: The dataset. None: the dataset that `run` was trained on.
        split: The split to inspect.
        max_images: How many evenly spaced images to analyze.
        min_score: The confidence threshold. None: the threshold with the best F1.
        quiet: Print nothing.

    Returns:
        The errors by cause, the recall and the supervision of each group, and one recommendation.
    """
    if max_images < 1 or not 0 <= (min_score or 0) <= 1:
        raise InputError(
            f"max_images must be positive and min_score from 0 to 1, got {max_images} and {min_score}."
        )
    with reserve_report_path(out, "inspect") as page:
        model, console = ensure_loaded(run), create_console(quiet=quiet)
        alternatives = _create_alternatives(methods, model)
        dataset = read_run_dataset(model, data, is_required=image is None)
        if dataset is not None:
            model = adopt_classes(model, dataset, console)
        if assigner_note := get_assigner_note(model):
            console.print(assigner_note)
        if image is None:
            images, is_annotated = (
                select_split_images(model, cast(Dataset, dataset), split, max_images, console),
                True,
            )
        else:
            images, is_annotated = select_image(model, dataset, Path(image), console)

        with show_progress(console, "Detecting") as on_progress:
            errors = find_errors(model, images, min_score, on_progress, is_annotated=is_annotated)
        images, objects = errors.split, remove_ignore_regions(errors.split)
        layouts = compute_layouts(images, get_preprocessor(model))
        boxes, object_causes = layouts.transform_objects(objects), errors.object_causes[~images.ignore]
        factory = ConfigFactory(model, objects, len(model.classes))
        config = factory.create_run_config({})
        with show_progress(console, "Assigning") as on_progress:
            assigned = measure_supervision(
                config, objects, select_examples(object_causes, boxes), on_progress
            )

        # A framework's loss takes no ignore regions.
        viewer_split = objects if isinstance(model.model, FrameworkDetector) else images
        builder = ViewBuilder(model, alternatives)
        views = {
            i: builder.build_views(read_batch(model, viewer_split, [i])) for i in select_viewer_images(errors)
        }
        config_names = model.config.method, model.config.weighting, "one-to-one head" * model.config.nms_free
        own_name = f"{'+'.join(filter(None, config_names))} (trained)"
        method_counts = _count_positives(views, viewer_split, own_name)
        for name in alternatives if methods is not None else ():
            if not any(name in stage for stage in method_counts.values()):
                raise InputError(f"{name} cannot assign any stage of this model. {builder.errors[name]}")

        supervision, analysis, findings, remedies, recommendation = assigned.supervision, None, [], [], None
        if is_annotated and dataset is not None and len(boxes):
            analysis = analyze_errors(errors, model.classes, layouts)
            stride = min(config.scenes.strides, default=0)
            findings = diagnose_errors(errors, supervision, boxes, stride, model.classes)
            if findings and findings[0].is_assignment:
                remedies = RemedySearch(factory, objects, {config: supervision}).find_remedies(config)
                recommendation = recommend_remedy(findings[0].cause, remedies, config, model, dataset.path)
            else:
                recommendation = recommend_for_finding(
                    next(iter(findings), None), errors, model, dataset.path, split
                )

        summarizer = GroupSummarizer(errors.is_missed[~images.ignore], supervision)
        groupings = group_boxes(boxes, objects.labels, model.classes, group_by_crowding(objects))
        result = Inspection(
            **vars(summarizer.summarize_objects()),
            images=len(images),
            annotated=is_annotated,
            min_score=errors.threshold,
            by_size=summarizer.summarize_groups(groupings["size"]),
            by_class=summarizer.summarize_groups(groupings["class"]),
            by_aspect_ratio=summarizer.summarize_groups(groupings["aspect_ratio"]),
            by_crowding=summarizer.summarize_groups(groupings["crowding"]),
            by_positives=summarizer.summarize_groups(
                group_by_positive_count(supervision.positives, supervision.fallbacks)
            ),
            methods=method_counts,
            errors=analysis.error_counts if analysis else {},
            best_f1=compute_best_f1(images, errors.detections) if analysis else None,
            error_analysis=analysis,
            summary=_summarize_findings(findings) if analysis else None,
            recommendation=recommendation,
            findings=findings,
            remedies=remedies,
            page=page,
        )
        write_report(
            result,
            ReportData(run=model, errors=errors, assigned=assigned, viewer_split=viewer_split, views=views),
            own_name=own_name,
            assigner_note=assigner_note,
            selected_methods=[] if methods is None else list(alternatives),
            data=f"{len(images)} images of the {split} split" if image is None else Path(image).name,
        )
        return result


def _create_alternatives(methods: Methods | None, run: Run) -> dict[str, Assigner]:
    """Return the assigner of each entry, with the options that training would give it."""
    entries = read_entries(_DEFAULT_ALTERNATIVES if methods is None else methods)
    if len(entries) > _MAX_ALTERNATIVES:
        raise InputError(f"A report can show {_MAX_ALTERNATIVES} methods, got {len(entries)}.")
    for name, settings in entries.items():
        if settings.keys() != {"method"}:
            raise InputError(f"The entry {name!r} must be a method and its options, without other settings.")
    assigners = {
        name: cast(Assigner, create_method(entry["method"]).assigner) for name, entry in entries.items()
    }
    return {name: a for name, a in assigners.items() if methods is not None or a != run.method.assigner}


def _summarize_findings(findings: Sequence[Finding]) -> str:
    if not findings:
        return "The model makes no errors on these images."
    main, total = findings[0], sum(finding.errors for finding in findings)
    verdict = "Label assignment is the cause" if main.is_assignment else "Label assignment is not the cause"
    return f"{main.title}. {verdict} of these errors, which are {main.errors:,} of {total:,}."


def _count_positives(
    views: dict[int, list[View]], split: Split, own_name: str
) -> dict[str, dict[str, MethodCounts]]:
    counts: dict[str, dict[str, list[int]]] = {}
    for index, image_views in views.items():
        for view in image_views:
            if view.progress in (None, 1):
                positives = counts.setdefault(view.stage, {}).setdefault(view.method or own_name, [])
                positives += view.positive_counts[~split[index].ignore].tolist()
    return {
        stage: {
            name: MethodCounts(objects=len(x), unassigned=x.count(0), positives=sum(x) / max(1, len(x)))
            for name, x in methods.items()
        }
        for stage, methods in counts.items()
    }
