"""`assignkit export`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from assignkit.cli.options import AsJson, MinScore, OptionalMaxDetections, Overrides, Plugins, RunPath
from assignkit.cli.plugins import import_plugins


def run_command(
    run: RunPath,
    out: Annotated[Path | None, Option(help="The ONNX file. Default: RUN/model.onnx.")] = None,
    min_score: MinScore = None,
    max_detections: OptionalMaxDetections = None,
    overrides: Overrides = None,
    plugins: Plugins = None,
    as_json: AsJson = False,
) -> None:
    """Write a run as one ONNX file, including its post-processing."""
    import_plugins(plugins)
    from assignkit.cli.output import print_json
    from assignkit.console import create_console
    from assignkit.inference.export import export
    from assignkit.runs.settings import parse_overrides

    settings = parse_overrides(overrides or ())
    with create_console().status("Exporting, which takes about a minute"):
        exported = export(run, out, min_score=min_score, max_detections=max_detections, **settings)
    if as_json:
        return print_json(exported)
    print(f"Wrote {exported.path}")
    print("Input: images, (batch, 3, height, width) float32 RGB from 0 to 255, resized as the metadata says")
    print(
        f"Outputs: {', '.join(exported.outputs)}, for scores of at least {exported.metadata['min_score']:.3g}"
    )
