"""A thumbnail of one object for a report, with boxes and prior points drawn on it."""

from dataclasses import dataclass, field

import numpy as np
from PIL import Image

from assignkit.analysis.html_report import encode_image
from assignkit.data.box_geometry import get_corners, get_hulls

_THUMBNAIL_SIZE = 128
_HALF_SIDE_FACTOR = 0.8  # of the box's longer side
_MIN_HALF_SIDE = 16.0  # pixels
_MAX_POINTS = 100  # of one style


def compute_crop_window(box: np.ndarray) -> np.ndarray:
    """Return the xyxy square that shows the upright or oriented `box` with some context."""
    x1, y1, x2, y2 = get_hulls(box[None])[0].tolist()
    center, long_side = np.array([x1 + x2, y1 + y2]) / 2, max(x2 - x1, y2 - y1)
    half_side = max(_MIN_HALF_SIDE, _HALF_SIDE_FACTOR * long_side)
    return np.concatenate([center - half_side, center + half_side])


@dataclass(frozen=True)
class Crop:
    """A `window` of an image. Its `boxes` (corners) and `points` run from 0 to 100 in it, each with a CSS class."""

    image_uri: str | None
    window: np.ndarray
    boxes: list[tuple[str, list[float]]] = field(default_factory=list)
    points: list[tuple[str, list[float]]] = field(default_factory=list)

    @classmethod
    def from_box(cls, box: np.ndarray, image: Image.Image | None) -> "Crop":
        """Crop `image` around `box`. Magnified pixels are not interpolated."""
        window = compute_crop_window(box)
        if image is None:
            return cls(None, window)
        is_magnified = window[2] - window[0] < _THUMBNAIL_SIZE
        resampling = Image.Resampling.NEAREST if is_magnified else Image.Resampling.BILINEAR
        size = _THUMBNAIL_SIZE, _THUMBNAIL_SIZE
        return cls(
            encode_image(image.transform(size, Image.Transform.EXTENT, window.tolist(), resampling)), window
        )

    def add_box(self, style: str, box: np.ndarray) -> None:
        """Draw an upright or oriented `box` in the image's pixels."""
        self.boxes.append(
            (style, self._normalize_points(get_corners(box[None])[0]).round(1).ravel().tolist())
        )

    def add_points(self, style: str, points: np.ndarray) -> None:
        """Draw the first `_MAX_POINTS` of the (P, 2) `points` that lie in the window."""
        normalized = self._normalize_points(points)
        visible = normalized[((normalized > 0) & (normalized < 100)).all(1)][:_MAX_POINTS]
        self.points.extend((style, point) for point in visible.round(1).tolist())

    def _normalize_points(self, points: np.ndarray) -> np.ndarray:
        start, end = self.window[:2], self.window[2:]
        return 100 * (points - start) / (end - start)
