"""`assignkit compare`."""

from functools import partial
from pathlib import Path
from time import monotonic
from typing import Annotated

from typer import Context, Option

from assignkit.cli.options import (
    AsJson,
    Backbone,
    BatchSize,
    Data,
    NmsFree,
    Oriented,
    Overrides,
    Plugins,
    Preset,
    ProposalFiles,
    Size,
    TrainingDevice,
    Weighting,
    collect_settings,
)
from assignkit.cli.plugins import import_plugins

_JSON_KEYS = ("methods", "verdict", "winner", "inconclusive", "failed", "page")


def run_command(
    context: Context,
    data: Data,
    methods: Annotated[
        list[str] | None,
        Option(
            metavar="A,B",
            help="Entries, with options, a weighting or settings if any: "
            "atss,autoassign:prior=fixed,maxiou+swn,fcos+size=640.",
        ),
    ] = None,
    ablation: Annotated[
        str | None, Option(help="A paper's table: autoassign, mal, swn or efficient-detr.")
    ] = None,
    seeds: Annotated[int | None, Option(help="Runs of each entry. Default: 3.")] = None,
    minutes: Annotated[float | None, Option(help="The time budget for all runs together.")] = None,
    epochs: Annotated[int | None, Option(help="The budget of each run. Default: as for train.")] = None,
    out: Annotated[
        Path | None, Option(help="A new directory, or an earlier comparison's. Default: runs/compare-N.")
    ] = None,
    resume: Annotated[bool, Option("--resume", help="Take the entries and settings from --out.")] = False,
    jobs: Annotated[
        int | None, Option(help="Parallel runs. Default: up to four per GPU, and one on a CPU.")
    ] = None,
    model: Annotated[
        str | None,
        Option(
            help="As for train, or an Ultralytics .pt or .yaml file. Default: one that all entries can share."
        ),
    ] = None,
    weighting: Weighting = None,
    proposals: ProposalFiles = None,
    preset: Preset = None,
    oriented: Oriented = None,
    nms_free: NmsFree = None,
    backbone: Backbone = None,
    size: Size = None,
    batch_size: BatchSize = None,
    seed: Annotated[int | None, Option(help="The first seed. Default: 0.")] = None,
    device: TrainingDevice = None,
    config: Annotated[Path | None, Option(help="A YAML file of settings for every entry.")] = None,
    overrides: Overrides = None,
    plugins: Plugins = None,
    as_json: AsJson = False,
) -> None:
    """Train several methods alike, and rank them with intervals."""
    started = monotonic()
    import_plugins(plugins)
    from assignkit.analysis.compare import compare
    from assignkit.analysis.experiment_spec import parse_settings
    from assignkit.cli.output import print_json, print_table

    context.params["overrides"] = None  # --set may have yolo.* keys, which only `parse_settings` accepts.
    result = compare(
        data,
        methods,
        out,
        ablation=ablation,
        seeds=seeds,
        jobs="auto" if jobs is None else jobs,
        resume=resume,
        config=config,
        started=started,
        prepare=partial(import_plugins, plugins),
        **collect_settings(context) | parse_settings(overrides or ()),
    )
    if as_json:
        return print_json({key: getattr(result, key) for key in _JSON_KEYS})
    rows = []
    for name, entry in result.methods.items():
        difference = entry.overall["ap"].behind
        if result.inconclusive or difference is None:
            against = "inconclusive" if result.inconclusive else ""
        else:
            against = f"{difference.mean:+.3f}" if difference.detectable else "no detectable difference"
        rows.append((name, entry.model, entry.ap, "{:.3f} to {:.3f}".format(*entry.interval), against))
    print_table(["entry", "model", "AP", "95% interval", "against the best"], rows)
    for title, key in (("AP by size, px", "ap_by_size"), ("recall at the best F1", "recall_by_group")):
        tables = {name: getattr(entry, key) for name, entry in result.methods.items()}
        print_table(
            [title, *next(iter(tables.values()))],
            [(name, *(estimate.mean for estimate in table.values())) for name, table in tables.items()],
        )
    for name, reasons in result.failed.items():
        print(f"{name}: {len(reasons)} of its runs failed. {next(iter(reasons.values()))}")
    print(f"{result.verdict}\nReport: {result.page}")
