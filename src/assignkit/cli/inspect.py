"""`assignkit inspect`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from assignkit.cli.options import AsJson, Device, InferenceOverrides, ModelPath, Plugins, ProposalFiles
from assignkit.cli.plugins import import_plugins


def run_command(
    run: ModelPath,
    image: Annotated[
        Path | None, Argument(help="A file, or the name of one in the dataset. Default: several of --split.")
    ] = None,
    methods: Annotated[
        list[str] | None,
        Option(metavar="A,B", help="Other methods to draw on the same predictions: atss,paa,ota."),
    ] = None,
    data: Annotated[
        Path | None, Option(help="The dataset. Default: the one that the run was trained on.")
    ] = None,
    split: Annotated[str, Option(help="train, val or test.")] = "val",
    max_images: Annotated[int, Option(help="How many evenly spaced images to analyze.")] = 100,
    min_score: Annotated[
        float | None, Option(help="The confidence threshold. Default: the one with the best F1.")
    ] = None,
    out: Annotated[
        Path | None, Option(help="The report, or a directory for it. Default: runs/inspect-N.")
    ] = None,
    proposals: ProposalFiles = None,
    overrides: InferenceOverrides = None,
    device: Device = "auto",
    plugins: Plugins = None,
    as_json: AsJson = False,
) -> None:
    """Find why a model misses objects, see their positives, and get one recommendation."""
    import_plugins(plugins)
    from assignkit.analysis.inspect import inspect
    from assignkit.cli.findings import print_error_causes, print_recommendation
    from assignkit.cli.output import print_json, print_table
    from assignkit.inference.loading import load
    from assignkit.runs.settings import parse_overrides

    settings: dict[str, Any] = {"device": device} | ({"proposals": proposals} if proposals else {})
    result = inspect(
        load(run, **settings | parse_overrides(overrides or ())),
        image,
        out,
        methods=methods,
        data=data,
        split=split,
        max_images=max_images,
        min_score=min_score,
    )
    if as_json:
        return print_json(result)
    print_table(
        ["method", "stage", "objects", "unassigned", "positives per object"],
        [
            (name, stage, counts.objects, counts.unassigned, f"{counts.positives:.1f}")
            for stage, stage_methods in result.methods.items()
            for name, counts in stage_methods.items()
        ],
    )
    if result.error_analysis is not None:
        groups = {f"size {name} px": group for name, group in result.by_size.items()}
        groups |= {f"aspect ratio {name}": group for name, group in result.by_aspect_ratio.items()}
        print_table(
            ["group", "objects", "recall", "positives", "weight", "undersupervised"],
            [
                (name, x.objects, x.recall, f"{x.positives:.1f}", f"{x.weight:.2f}", x.undersupervised)
                for name, x in (groups | result.by_crowding).items()
            ],
        )
        print_error_causes(result.error_analysis)
    print(f"Report: {result.page}")
    if result.summary and result.recommendation:
        evidence = [finding.evidence for finding in result.findings[:1] if finding.is_assignment]
        print_recommendation([result.summary, *evidence], result.recommendation)
