"""`plot`: an assignment on its image, as a matplotlib figure."""

import io
from collections.abc import Mapping, Sequence
from math import ceil
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import hsv_to_rgb
from matplotlib.figure import Figure
from matplotlib.patches import Circle, Polygon, Rectangle
from PIL import Image

from assignkit.analysis.crops import compute_crop_window
from assignkit.analysis.plot_data import COLORMAP, HUE_STEP, PriorLayer, extract_positives
from assignkit.data.box_geometry import get_corners, get_sides
from assignkit.data.images import read_image
from assignkit.errors import InputError, create_unknown_name_error
from assignkit.inference.fonts import get_font_families
from assignkit.structures import Assignment, Grid, Scene

_PANEL_SIZE = 4.0  # inches
_MAX_COLUMNS = 4
_BRIGHTNESS = 0.7  # The image is also half desaturated, so that the points stand out.
_WARNING_COLOR = "#ff4d4d"


class _NotebookFigure(Figure):
    """A figure that a notebook displays even if pyplot was never imported."""

    def _repr_png_(self) -> bytes:
        self.savefig(buffer := io.BytesIO(), format="png")
        return buffer.getvalue()


def plot(
    assignment: Assignment | Mapping[str, Assignment],
    scene: Scene | None = None,
    image: Any = None,
    *,
    index: int = 0,
    objects: Sequence[int] | Mapping[str, int] | None = None,
    value: str = "weight",
) -> Figure:
    """Draw each object's box and its positives in one color, and circle unassigned objects in red.

    Args:
        assignment: An `Assignment`, or a mapping from titles to assignments, which are drawn side by side.
        scene: The scene that was assigned. None: `assignment.scene`.
        image: A path or a PIL image, which is stretched to `Scene.image_size`; or the network's input as an
            array or tensor, channels first or last, normalized or not; or a batch or list of such images; or None.
        index: Which image of the batch to draw.
        objects: Rows of the scene's objects, or such rows by title. Each gets a column with a map of each
            pyramid level, in place of the whole image.
        value: What the points' opacity and the maps show: "weight", a name in `Assignment.terms`,
            "negative weight", "IoU" or "class score".

    Returns:
        A matplotlib figure, which is not registered with pyplot.
    """
    assignments = dict(assignment) if isinstance(assignment, Mapping) else {"": assignment}
    if not assignments or not all(isinstance(item, Assignment) for item in assignments.values()):
        raise InputError(f"plot takes an Assignment, or several by title, got {type(assignment).__name__}.")
    scene = next(iter(assignments.values())).scene if scene is None else scene
    if not isinstance(scene, Scene) or any(
        len(a.scene.objects) != len(scene.objects) for a in assignments.values()
    ):
        raise InputError("plot's second argument must be the Scene that was assigned.")
    if objects is not None:
        rows_by_title = (
            dict(objects) if isinstance(objects, Mapping) else {f"object {row}": row for row in objects}
        )
        if not rows_by_title or not all(0 <= row < len(scene.objects) for row in rows_by_title.values()):
            raise InputError(
                f"objects must be rows of the scene's {len(scene.objects)} objects, got {objects}."
            )
        return _draw_level_maps(assignments, scene, image, rows_by_title, value)
    if not 0 <= index < scene.objects.batch_size:
        raise InputError(f"index must be one of the batch's {scene.objects.batch_size} images, got {index}.")

    pixels, columns = _convert_image(image, scene, index), min(len(assignments), _MAX_COLUMNS)
    rows, (height, width) = ceil(len(assignments) / columns), pixels.shape[:2]
    side = _PANEL_SIZE * (1.6 if len(assignments) == 1 else 1) / max(height, width)
    figure = _NotebookFigure(
        figsize=(columns * max(3, side * width), rows * (side * height + 0.6)), layout="constrained"
    )
    for panel_index, (title, item) in enumerate(assignments.items(), 1):
        axes = figure.add_subplot(rows, columns, panel_index)
        _draw_image(
            axes, _BRIGHTNESS * (pixels + pixels.mean(2, keepdims=True)) / 2, np.array([0, 0, width, height])
        )
        _draw_overview(axes, title, item, _extract_layer(item, index, value), index, value)
    return figure


def _draw_overview(
    axes: Axes, title: str, assignment: Assignment, layer: PriorLayer, index: int, value: str
) -> None:
    objects, has_grid = assignment.scene.objects.to("cpu"), isinstance(assignment.scene.priors, Grid)
    rows, is_unassigned = np.flatnonzero(objects.image.numpy() == index), assignment.unassigned.cpu().numpy()
    ignore = np.zeros(len(objects), bool) if objects.ignore is None else objects.ignore.numpy()
    hues = 0.1 + 0.75 * (np.arange(len(objects)) * HUE_STEP % 1)  # Red is kept for the warning.
    colors = hsv_to_rgb(np.column_stack([hues, np.full_like(hues, 0.6), np.ones_like(hues)]))
    for row, box in zip(rows, objects.boxes.numpy()[rows], strict=True):
        if is_unassigned[row]:
            radius = 0.5 * np.hypot(*get_sides(box[None])[0]) + 0.015 * axes.get_xlim()[1]
            axes.add_patch(
                Circle(
                    get_corners(box[None])[0].mean(0), radius, fill=False, color=_WARNING_COLOR, linewidth=2.2
                )
            )
        else:
            _draw_box(axes, box, "grey" if ignore[row] else colors[row], 0.9)
    if not has_grid and "prior" in layer.boxes:
        for row, box in zip(layer.gt_index, layer.boxes["prior"], strict=True):
            _draw_box(axes, box, colors[row], 0.6, "--")
    strength = layer.normalize_value(value)
    area = (10 + 34 * strength) * (1 + 0.6 * layer.level) / max(1, axes.get_xlim()[1] / 256)
    drawn = np.argsort(-area, kind="stable")
    drawn = drawn[strength[drawn] >= 0.02] if assignment.soft else drawn
    if len(drawn):
        points, gt_index, drawn_strength = layer.points[drawn], layer.gt_index[drawn], strength[drawn]
        point_areas, point_colors = area[drawn], colors[gt_index]
        alpha = np.sqrt(drawn_strength).clip(0 if assignment.soft else 0.4)
        x, y = points.T
        axes.scatter(x, y, point_areas, point_colors, alpha=alpha, ec="k", lw=0.5)
    unassigned_count, object_count = int(is_unassigned[rows].sum()), int((~ignore[rows]).sum())
    axes.set_title(title, parse_math=False, fontweight="bold", fontfamily=get_font_families(title))
    axes.set_xlabel(
        f"{unassigned_count} of {object_count} objects unassigned"
        if unassigned_count
        else "every object has a positive",
        color="#c62828" if unassigned_count else "#444444",
    )


def _draw_level_maps(
    assignments: Mapping[str, Assignment],
    scene: Scene,
    image: Any,
    rows_by_title: Mapping[str, int],
    value: str,
) -> Figure:
    """Draw a column for each assignment and object: the crop, then a row for each pyramid level."""
    columns = [
        (f"{name} {title}".strip(), item, row)
        for name, item in assignments.items()
        for title, row in rows_by_title.items()
    ]
    grids = [item.scene.priors if isinstance(item.scene.priors, Grid) else None for _, item, _ in columns]
    levels = max(len(grid.shapes) if grid else 1 for grid in grids)
    figure = _NotebookFigure(figsize=(2.1 * len(columns) + 0.5, 2.2 * levels + 2.8), layout="constrained")
    figure.suptitle(f"Each positive's {value}\n(brightest: the object's largest)", parse_math=False)
    panels = figure.subplots(1 + levels, len(columns), squeeze=False)
    for column, (title, assignment, row), grid in zip(panels.T, columns, grids, strict=True):
        index, box = int(scene.objects.image[row]), scene.objects.boxes[row].cpu().numpy()
        pixels, layer = _convert_image(image, scene, index), _extract_layer(assignment, index, value)
        strength = layer.normalize_value(value) * (layer.gt_index == row)
        for panel_index, axes in enumerate(column):
            _draw_image(
                axes,
                0.6 * pixels.mean(2, keepdims=True).repeat(3, 2) if panel_index else pixels,
                compute_crop_window(box),
            )
            _draw_box(axes, box, "cyan", 1)
        column[0].set_title(title, parse_math=False, fontfamily=get_font_families(title))
        for level, (stride_y, stride_x) in enumerate(grid.strides if grid else [(4.0, 4.0)]):
            axes, on_level = column[1 + level], np.flatnonzero((layer.level == level) & (strength > 1e-3))
            for prior in on_level[strength[on_level].argsort()]:
                corner = layer.points[prior] - (stride_x / 2, stride_y / 2)
                color, alpha = colormaps[COLORMAP](strength[prior]), 0.85 * strength[prior] ** 0.5
                axes.add_patch(Rectangle(corner, stride_x, stride_y, fc=color, alpha=alpha))
            if grid:
                fraction = strength[on_level].sum() / max(strength.sum(), 1e-12)
                axes.set_title(f"stride {stride_y:g}: {fraction:.0%} of the sum", fontsize=9)
    return figure


def _extract_layer(assignment: Assignment, index: int, value: str) -> PriorLayer:
    layer = extract_positives(assignment, index)
    if value not in layer.values:
        raise create_unknown_name_error("value", value, layer.values)
    return layer


def _draw_image(axes: Axes, pixels: np.ndarray, window: np.ndarray) -> None:
    axes.imshow(pixels, extent=(0, pixels.shape[1], pixels.shape[0], 0))
    axes.set(xlim=window[[0, 2]], ylim=window[[3, 1]], xticks=[], yticks=[], facecolor="black")


def _draw_box(axes: Axes, box: np.ndarray, color: Any, width: float, style: str = "-") -> None:
    (corners,) = get_corners(box[None])
    axes.add_patch(Polygon(corners, fill=False, color=color, linewidth=width, linestyle=style, zorder=2))


def _convert_image(image: Any, scene: Scene, index: int) -> np.ndarray:
    """Return `image` as (H, W, 3) values from 0 to 1, in the scene's pixels."""
    size = None
    if scene.image_size is not None:
        size = tuple(
            torch.as_tensor(scene.image_size).expand(scene.objects.batch_size, 2)[index].int().tolist()
        )
    if isinstance(image, list | tuple) or getattr(image, "ndim", 0) == 4:
        if len(image) <= index:
            raise InputError(f"Image {index} of the batch is to be drawn, but only {len(image)} are given.")
        image = image[index]
    if image is None:
        extent = torch.cat([scene.objects.hulls[:, 2:].cpu(), torch.full((1, 2), 32.0)]).amax(0).ceil()
        return np.full((*(size or extent.flip(0).int().tolist()), 3), 0.2)
    image = read_image(image) if isinstance(image, str | Path) else image
    if isinstance(image, Image.Image):
        return np.asarray(image.convert("RGB").resize(size[::-1] if size else image.size)) / 255
    if not isinstance(image, torch.Tensor | np.ndarray):
        raise InputError(
            f"image must be a path, a PIL image, an array or a tensor, got {type(image).__name__}."
        )
    pixels = image.detach().float().cpu().numpy() if isinstance(image, torch.Tensor) else image.astype(float)
    pixels = pixels[..., None] if pixels.ndim == 2 else pixels
    if pixels.ndim == 3 and pixels.shape[2] not in (1, 3, 4):
        pixels = np.moveaxis(pixels, 0, 2)
    if pixels.ndim != 3 or pixels.shape[2] not in (1, 3, 4):
        raise InputError(
            f"image must have 1, 3 or 4 channels, first or last, got shape {tuple(image.shape)}."
        )
    pixels = pixels[..., :3] if pixels.shape[2] > 1 else pixels.repeat(3, 2)
    pixels = np.nan_to_num(pixels)
    low, high = pixels.min(), pixels.max()
    if low < 0 or high > 255:  # normalized, or more than 8 bits
        return (pixels - low) / max(high - low, 1e-12)
    return pixels / 255 if high > 1 else pixels
