"""`assignkit audit`."""

import re
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from assignkit.cli.options import AsJson, Data, Device, Overrides, Plugins
from assignkit.cli.plugins import import_plugins
from assignkit.errors import InputError

_JSON_KEYS = ("methods", "cause", "summary", "recommendation", "advice", "command", "page")
_ASSIGNER_KINDS = {"none": "static", "untrained": "dynamic, initial", "run": "dynamic"}


def run_command(
    data: Data,
    methods: Annotated[
        list[str] | None,
        Option(metavar="A,B", help="With any options: fcos,atss:topk=13. Default: every method."),
    ] = None,
    size: Annotated[str | None, Option(help="The input size. Default: train's, or the model's.")] = None,
    run: Annotated[
        Path | None,
        Option(
            help="Audit this model: a run, an Ultralytics .pt or .yaml file, or a transformers directory."
        ),
    ] = None,
    oriented: Annotated[
        bool, Option("--oriented", help="Audit oriented boxes. Default: no, or as --run.")
    ] = False,
    split: Annotated[str | None, Option(help="train, val or test. Default: the training images.")] = None,
    image_size: Annotated[
        str | None, Option(metavar="WxH", help="Assumed for annotations without images and sizes.")
    ] = None,
    max_images: Annotated[int | None, Option(help="Audit only this many evenly spaced images.")] = None,
    out: Annotated[
        Path | None, Option(help="The report, or a directory for it. Default: runs/audit-N.")
    ] = None,
    overrides: Overrides = None,
    device: Device = "auto",
    plugins: Plugins = None,
    as_json: AsJson = False,
) -> None:
    """Find the objects that each method leaves without usable positives, and what to change."""
    match = re.fullmatch(r"(\d{1,6})x(\d{1,6})", image_size or "")
    if image_size is not None and not match:
        raise InputError(f"--image-size must be a width and a height, such as 1024x768, got {image_size!r}.")
    import_plugins(plugins)
    from assignkit.analysis.audit import audit
    from assignkit.cli.findings import print_recommendation
    from assignkit.cli.output import print_json, print_table
    from assignkit.inference.loading import load
    from assignkit.runs.settings import parse_overrides

    settings: dict[str, Any] = ({} if size is None else {"size": size}) | parse_overrides(overrides or ())
    result = audit(
        data,
        methods,
        out,
        run=None if run is None else load(run, device),
        oriented=oriented,
        split=split,
        image_size=(int(match[2]), int(match[1])) if match else None,
        max_images=max_images,
        **settings,
    )
    if as_json:
        return print_json({key: getattr(result, key) for key in _JSON_KEYS})
    print(f"{len(result.split.labels):,} objects in {len(result.split):,} images")
    print_table(
        ["method", "assigner", "unassigned", "weak", "quality", "weight"],
        [
            (
                name,
                _ASSIGNER_KINDS[x.predictions],
                x.unassigned,
                x.weak,
                f"{x.quality:.2f}",
                f"{x.weight:.2f}",
            )
            for name, x in result.methods.items()
        ],
    )
    print(f"Report: {result.page}")
    print_recommendation([result.summary], result.recommendation)
