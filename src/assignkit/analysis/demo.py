"""`demo`: draw a dataset, train on it, and visualize the result. It needs no files and no network."""

from dataclasses import dataclass
from pathlib import Path
from time import monotonic
from typing import Any

from PIL import Image

from assignkit.analysis.model_inputs import assign_stage, compute_scenes, read_batch
from assignkit.analysis.plot import plot
from assignkit.data import Split, read_dataset
from assignkit.data.images import read_image
from assignkit.data.shapes import draw_dataset
from assignkit.errors import report_out_of_memory
from assignkit.inference.detection import ImageSource, detect_images
from assignkit.inference.visualization import draw_detections
from assignkit.runs.output_directory import lock_output_directory
from assignkit.runs.run import Run, load
from assignkit.runs.settings import merge_settings
from assignkit.training.defaults import resolve_config
from assignkit.training.plots import save_figure
from assignkit.training.train import train

_SIZE = 192
_GRID_SHAPE = (3, 2)  # columns and rows of images
_TILE_SIZE = 2 * _SIZE
_MIN_SCORE = 0.4
# The shapes never touch, so NMS can be strict.
_SETTINGS: dict[str, Any] = {
    "size": _SIZE,
    "network.pretrained": False,
    "network.strides": (8, 16, 32),
    "detect.nms_iou": 0.4,
}


@dataclass(frozen=True, kw_only=True)
class Demo:
    """The validation AP that the demo reached, and the paths of its files."""

    ap: float
    ap50: float
    data: Path
    run: Path
    detections: Path
    weight_maps: Path


@report_out_of_memory("batch_size", "size")
def demo(
    out: str | Path | None = None,
    *,
    minutes: float = 1.8,
    quiet: bool = False,
    started: float | None = None,
    **settings: Any,
) -> Demo:
    """Train from random weights on drawn shapes, and write detections.png and weight_maps.png.

    Args:
        out: A new or empty directory. None: the first free runs/demo-N.
        minutes: The time budget, which includes drawing the dataset.
        quiet: Print nothing.
        started: The `time.monotonic()` from which the budget counts. None: now.
        settings: As for `train`.

    Returns:
        The validation AP and the output paths.
    """
    started = monotonic() if started is None else started
    settings = _SETTINGS | {"minutes": minutes} | merge_settings(None, settings)
    seed = resolve_config(settings).seed  # Bad settings raise before anything is written.
    with lock_output_directory(out, "demo") as directory:
        dataset = read_dataset(draw_dataset(directory / "data", size=_SIZE, seed=seed))
        trained = train(dataset, directory / "run", quiet=quiet, started=started, **settings)

        run, val = load(trained.run, "cpu"), dataset.split("val")
        detections, maps = directory / "detections.png", directory / "weight_maps.png"
        _draw_detection_grid(run, val).save(detections)
        _write_weight_maps(run, val, maps)
    return Demo(
        ap=trained.ap,
        ap50=trained.ap50,
        data=directory / "data",
        run=trained.run,
        detections=detections,
        weight_maps=maps,
    )


def _draw_detection_grid(run: Run, split: Split) -> Image.Image:
    (columns, rows), shape, pitch = _GRID_SHAPE, (_TILE_SIZE, _TILE_SIZE), _TILE_SIZE + 4
    canvas = Image.new("RGB", (columns * pitch - 4, rows * pitch - 4), "white")
    sources = [ImageSource(split.get_path(index), shape) for index in range(columns * rows)]
    for index, detections in enumerate(detect_images(run, sources, run.metadata.max_detections)):
        image = read_image(split.get_path(index)).resize(shape)
        drawn = draw_detections(image, detections[detections.scores >= _MIN_SCORE], run.classes)
        canvas.paste(drawn, (index % columns * pitch, index // columns * pitch))
    return canvas


def _write_weight_maps(run: Run, split: Split, path: Path) -> None:
    """Plot the first object of each class, at the first stage."""
    batch = read_batch(run, split, range(8))
    stage, scene = next(iter(compute_scenes(run, batch).items()))
    labels = batch.objects.labels.tolist()
    rows_by_class = {run.classes[label]: labels.index(label) for label in sorted(set(labels))}
    save_figure(plot(assign_stage(run, stage, scene), scene, batch.images, objects=rows_by_class), path)
