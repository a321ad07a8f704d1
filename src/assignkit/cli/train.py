"""`assignkit train`."""

import os
from pathlib import Path
from time import monotonic
from typing import Annotated

from typer import Context, Option

from assignkit.cli.options import (
    AsJson,
    Backbone,
    BatchSize,
    Data,
    Model,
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


def run_command(
    context: Context,
    data: Data,
    out: Annotated[Path | None, Option(help="A new directory for the run. Default: runs/train-N.")] = None,
    method: Annotated[
        str | None,
        Option(
            help="The assignment method, optionally followed by options: autoassign:prior=fixed. Default: autoassign."
        ),
    ] = None,
    model: Model = None,
    weighting: Weighting = None,
    proposals: ProposalFiles = None,
    preset: Preset = None,
    weights: Annotated[
        Path | None,
        Option(metavar="RUN", help="Start from the weights of this run. Classes are matched by name."),
    ] = None,
    oriented: Oriented = None,
    nms_free: NmsFree = None,
    backbone: Backbone = None,
    size: Size = None,
    epochs: Annotated[int | None, Option(help="The budget in epochs. Default: 50.")] = None,
    minutes: Annotated[float | None, Option(help="The time budget for the whole command.")] = None,
    batch_size: BatchSize = None,
    seed: Annotated[int | None, Option(help="Default: 0.")] = None,
    device: TrainingDevice = None,
    config: Annotated[Path | None, Option(help="A YAML file of settings, which flags override.")] = None,
    overrides: Overrides = None,
    resume: Annotated[bool, Option("--resume", help="Continue the run in --out.")] = False,
    plugins: Plugins = None,
    as_json: AsJson = False,
) -> None:
    """Train a detector, and report its AP on the validation split."""
    started = monotonic()
    import_plugins(plugins)
    from assignkit.cli.output import print_json
    from assignkit.training.train import train

    result = train(data, out, config=config, resume=resume, started=started, **collect_settings(context))
    if os.environ.get("RANK", "0") != "0":  # Only rank 0 prints the result.
        return
    if as_json:
        return print_json(result)
    protocol = f"COCO, up to {result.max_detections} detections"
    print(f"Validation AP {result.ap:.3f}, AP50 {result.ap50:.3f} ({protocol})")
    if result.mask_ap is not None:
        print(f"Validation mask AP {result.mask_ap:.3f}, AP50 {result.mask_ap50:.3f}")
    print(
        f"{result.epochs:.4g} epochs in {result.seconds:.0f} s, {result.data_wait:.0%} of it waiting for data"
    )
    if result.skipped_steps:
        print(
            f"{result.skipped_steps} of {result.steps} steps were skipped: the loss or a gradient was not finite"
        )
    print(f"The run is in {result.run}")
