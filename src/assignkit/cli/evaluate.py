"""`assignkit eval`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from assignkit.cli.options import (
    AsJson,
    Data,
    Device,
    InferenceOverrides,
    MaxDetections,
    Plugins,
    ProposalFiles,
    TileSize,
    Tta,
    load_run,
)
from assignkit.cli.plugins import import_plugins

if TYPE_CHECKING:
    from assignkit.evaluation.scores import Scores


def run_command(
    run: Annotated[
        Path,
        Argument(
            help="A run directory, an Ultralytics .pt or .yaml file, a transformers directory, or a COCO results file."
        ),
    ],
    data: Data,
    split: Annotated[str, Option(help="train, val or test.")] = "val",
    protocol: Annotated[
        str | None,
        Option(
            help="coco, voc07 (11-point), voc (all-point), dota or wider. Default: coco, and the dataset's own."
        ),
    ] = None,
    wider_lists: Annotated[
        Path | None, Option(help="The directory of WIDER FACE's official easy, medium and hard lists.")
    ] = None,
    tta: Tta = False,
    tile: TileSize = None,
    save: Annotated[Path | None, Option(help="Write the detections here as a COCO results file.")] = None,
    out: Annotated[
        Path | None, Option(help="Write an HTML report with curves and the confusion matrix here.")
    ] = None,
    max_detections: MaxDetections = None,
    proposals: ProposalFiles = None,
    overrides: InferenceOverrides = None,
    device: Device = "auto",
    plugins: Plugins = None,
    as_json: AsJson = False,
) -> None:
    """Score a model by the protocol of COCO, VOC, DOTA or WIDER FACE, and count its errors by cause."""
    import_plugins(plugins)
    from assignkit.analysis.commands import format_command
    from assignkit.analysis.error_report import write_evaluation_report
    from assignkit.analysis.html_report import resolve_report_path
    from assignkit.cli.findings import print_error_causes
    from assignkit.cli.output import print_json
    from assignkit.engine.evaluate import evaluate
    from assignkit.errors import InputError
    from assignkit.evaluation.results_file import is_results_file

    page = None if out is None else resolve_report_path(out, "eval")
    if (is_file := is_results_file(run)) and overrides:
        raise InputError(f"--set needs a model, but {run} is a results file.")
    scores = evaluate(
        run if is_file else load_run(run, device, overrides),
        data,
        split,
        protocol=protocol,
        wider_lists=wider_lists,
        tta=tta,
        tile=tile,
        save=save,
        max_detections=max_detections,
        proposals=proposals or None,
    )
    if page is not None:
        write_evaluation_report(page, scores, model=run.name, data=data.absolute().name, split=split)
    if as_json:
        return print_json(scores)
    detections = f"{scores.max_detections} {'oriented ' * scores.oriented}detections"
    print(f"{scores.protocol} protocol on the {split} split, up to {detections} per image")
    _print_tables(scores)
    if scores.error_analysis is not None:
        print_error_causes(scores.error_analysis)
    if page is not None:
        print(f"Report: {page}")
    if not is_file:
        print(f"To find the main cause: {format_command('inspect', run, '--data', data, '--split', split)}")


def _print_tables(scores: "Scores") -> None:
    from assignkit.cli.output import print_table

    kinds = {"boxes": scores, "masks": scores.masks} if scores.masks else {"objects": scores}
    if scores.protocol in scores.protocols:  # Another protocol replaces COCO's tables.
        kinds = {}
    for kind, part in kinds.items():
        print_table(
            [kind, "AP", "AP50", "AP75", "recall"],
            [
                ("all", part.ap, part.ap50, part.ap75, part.ar),
                ("small", part.ap_small, "", "", part.ar_small),
                ("medium", part.ap_medium, "", "", part.ar_medium),
                ("large", part.ap_large, "", "", part.ar_large),
            ],
        )
    columns = {title: part.per_class for title, part in zip(("AP", "mask AP"), kinds.values(), strict=False)}
    if scores.protocols:
        print_table(["protocol", "AP50"], [(title, score.ap) for title, score in scores.protocols.items()])
    if len(scores.per_class) > 1:
        columns |= {title: score.per_class for title, score in scores.protocols.items()}
    if columns:
        rows = [(name, *(ap[name] for ap in columns.values())) for name in scores.per_class]
        print_table(["class", *columns], rows)
