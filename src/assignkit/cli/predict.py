"""`assignkit predict`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from assignkit.cli.options import (
    AsJson,
    Device,
    InferenceOverrides,
    MinScore,
    ModelPath,
    OptionalMaxDetections,
    Plugins,
    ProposalFiles,
    TileSize,
    Tta,
    load_run,
)
from assignkit.cli.plugins import import_plugins


def run_command(
    run: ModelPath,
    images: Annotated[list[Path], Argument(help="Image files, directories of images, or video files.")],
    out: Annotated[
        Path | None, Option(help="A new directory for the results. Default: runs/predict-N.")
    ] = None,
    min_score: MinScore = None,
    max_detections: OptionalMaxDetections = None,
    tta: Tta = False,
    tile: TileSize = None,
    draw: Annotated[bool, Option(help="Write each input with its detections drawn.")] = True,
    proposals: ProposalFiles = None,
    overrides: InferenceOverrides = None,
    device: Device = "auto",
    plugins: Plugins = None,
    as_json: AsJson = False,
) -> None:
    """Detect objects in images and videos, and write COCO JSON and annotated copies."""
    import_plugins(plugins)
    from assignkit.cli.output import print_json_with_file
    from assignkit.engine.predict import DETECTIONS_FILE_NAME, NumberedDirectory, predict_each

    result = predict_each(
        load_run(run, device, overrides),
        images,
        out or NumberedDirectory(),
        min_score=min_score,
        max_detections=max_detections,
        tta=tta,
        tile=tile,
        draw=draw,
        proposals=proposals or None,
    )
    assert result.out is not None
    if as_json:
        summary = {
            "out": result.out,
            "images": result.images,
            "min_score": result.min_score,
            "unreadable": result.unreadable,
        }
        return print_json_with_file(summary, "detections", result.out / DETECTIONS_FILE_NAME)
    print(
        f"{result.detections} detections with a score of at least {result.min_score:.3g} are in {result.out}"
    )
    if result.unreadable:
        print(f"Unreadable files: {len(result.unreadable)}")
