"""`assignkit demo`."""

from pathlib import Path
from time import monotonic
from typing import Annotated, Any

from typer import Option

from assignkit.cli.options import AsJson, Overrides, Plugins
from assignkit.cli.plugins import import_plugins


def run_command(
    out: Annotated[Path | None, Option(help="A new output directory. Default: runs/demo-N.")] = None,
    method: Annotated[str, Option(help="Any method for a dense head.")] = "autoassign",
    minutes: Annotated[float, Option(help="The time budget.")] = 1.8,
    overrides: Overrides = None,
    plugins: Plugins = None,
    as_json: AsJson = False,
) -> None:
    """Generate a small dataset, train on it, and plot the detections and the learned weights."""
    started = monotonic()
    import_plugins(plugins)
    from assignkit.analysis.demo import demo
    from assignkit.cli.output import print_json
    from assignkit.runs.settings import parse_overrides

    settings: dict[str, Any] = {"method": method, "minutes": minutes} | parse_overrides(overrides or ())
    result = demo(out, started=started, **settings)
    if as_json:
        return print_json(result)
    print(f"Validation AP {result.ap:.3f}, AP50 {result.ap50:.3f} (COCO)")
    print(f"Detections:  {result.detections}\nWeight maps: {result.weight_maps}")
    print(f"Next, try:   assignkit eval {result.run} {result.data}")
