"""NumPy geometry of upright and oriented boxes, so that reading a dataset does not import PyTorch.

Upright boxes are (n, 4) xyxy. Oriented boxes are (n, 5): cx, cy, w, h, and an angle in radians, clockwise on screen.
Polygons are (n, k, 2): the x and y of k vertices.
"""

from itertools import product

import numpy as np

UNIT_SQUARE = np.array([[0.0, 0], [1, 0], [1, 1], [0, 1]])
# The vertex pairs of a quadrilateral: its sides and its diagonals, which include the sides of its convex hull.
_PAIR_STARTS, _PAIR_ENDS = [0, 1, 2, 3, 0, 1], [1, 2, 3, 0, 2, 3]
_CHUNK_SIZE = 8192  # quadrilaterals


def is_oriented(boxes: np.ndarray) -> bool:
    """Return whether `boxes` have five values each."""
    return boxes.shape[-1] == 5


def has_tilted_box(boxes: np.ndarray) -> bool:
    """Return whether any of the upright or oriented `boxes` is not axis-aligned, beyond the rounding of float32."""
    return is_oriented(boxes) and bool((np.abs(np.sin(2 * boxes[:, 4])) > 1e-5).any())


def get_sides(boxes: np.ndarray) -> np.ndarray:
    """Return (n, 2) the width and the height of upright or oriented `boxes`, along their own axes."""
    return boxes[:, 2:4] if is_oriented(boxes) else boxes[:, 2:] - boxes[:, :2]


def get_corners(boxes: np.ndarray) -> np.ndarray:
    """Return (n, 4, 2) the float64 corners of upright or oriented `boxes`, clockwise from a box's own top left."""
    boxes = boxes.astype(np.float64)
    if not is_oriented(boxes):
        return boxes[:, [[0, 1], [2, 1], [2, 3], [0, 3]]]
    return boxes[:, None, :2] + rotate_points((UNIT_SQUARE - 0.5) * boxes[:, None, 2:4], boxes[:, 4:])


def get_hulls(boxes: np.ndarray) -> np.ndarray:
    """Return (n, 4) the smallest upright box around each box. Upright `boxes` are returned unchanged."""
    return enclose_points(get_corners(boxes)).astype(boxes.dtype) if is_oriented(boxes) else boxes


def enclose_points(points: np.ndarray) -> np.ndarray:
    """Return (n, 4) the smallest upright box around each set of the (n, k, 2) `points`."""
    vertices = np.ascontiguousarray(points.swapaxes(0, 1))  # A reduction over the first axis is the fastest.
    return np.concatenate([vertices.min(0), vertices.max(0)], 1)


def rotate_points(points: np.ndarray, angles: np.ndarray | float) -> np.ndarray:
    """Rotate (..., 2) `points` about the origin by `angles` (...) in radians, clockwise on screen."""
    x, y, cos, sin = points[..., 0], points[..., 1], np.cos(angles), np.sin(angles)
    return np.stack([x * cos - y * sin, x * sin + y * cos], -1)


def scale_boxes(boxes: np.ndarray, scales: np.ndarray, offsets: np.ndarray | float = 0) -> np.ndarray:
    """Return upright or oriented `boxes` times `scales` plus `offsets`, which are (2,) or (n, 2) x and y.

    Unequal scales make a parallelogram of an oriented box. The result is then the smallest rectangle around it.
    """
    points = get_corners(boxes) if is_oriented(boxes) else boxes.reshape(-1, 2, 2)
    points = points * np.atleast_2d(scales)[:, None] + np.atleast_2d(offsets)[:, None]
    return fit_rectangles(points) if is_oriented(boxes) else points.reshape(-1, 4)


def fit_rectangles(polygons: np.ndarray) -> np.ndarray:
    """Return (n, 5) the oriented box of least area around each polygon, with w >= h and an angle in [-pi/2, pi/2).

    Args:
        polygons: (n, k, 2). Four vertices may be in any order. Any other number must form a convex polygon.
    """
    if len(polygons) > _CHUNK_SIZE:
        return np.concatenate(
            list(map(fit_rectangles, np.array_split(polygons, len(polygons) // _CHUNK_SIZE + 1)))
        )
    origins = polygons[:, 0] @ (1, 1j)
    vertices = (polygons @ (1, 1j) - origins[:, None]).T  # (k, n) complex numbers x + iy
    edges = (
        vertices[_PAIR_ENDS] - vertices[_PAIR_STARTS]
        if len(vertices) == 4
        else np.roll(vertices, -1, 0) - vertices
    )
    # One side of the smallest rectangle lies along an edge of the convex hull.
    lengths = np.abs(edges)
    directions = np.divide(edges, lengths, out=np.ones_like(edges), where=lengths > 0)
    aligned = vertices[:, None] * directions.conj()
    low, high = (reduce(aligned.real, 0) + 1j * reduce(aligned.imag, 0) for reduce in (np.min, np.max))
    best = ((high - low).real * (high - low).imag).argmin(0), np.arange(len(polygons))
    sides, direction = (high - low)[best], directions[best]
    centers = origins + (low + high)[best] / 2 * direction
    direction = np.where(sides.real < sides.imag, direction * 1j, direction)
    angles = (np.angle(direction) + np.pi / 2) % np.pi - np.pi / 2
    angles[angles.astype(np.float32) >= np.float32(np.pi / 2)] = -np.pi / 2
    long_sides, short_sides = np.maximum(sides.real, sides.imag), np.minimum(sides.real, sides.imag)
    return np.column_stack([centers.real, centers.imag, long_sides, short_sides, angles])


def sort_vertices(polygons: np.ndarray) -> np.ndarray:
    """Return (n, k, 2) `polygons` with their vertices in clockwise order about their mean, so that no edges cross."""
    x, y = (polygons - polygons.mean(1, keepdims=True)).transpose(2, 0, 1)
    return np.take_along_axis(polygons, np.arctan2(y, x).argsort(1)[..., None], 1)


def compute_areas(polygons: np.ndarray) -> np.ndarray:
    """Return (n,) the area of each of the (n, k, 2) `polygons`."""
    x, y = (polygons - polygons[:, :1]).transpose(2, 0, 1)
    return np.abs((x[:, :-1] * y[:, 1:] - x[:, 1:] * y[:, :-1]).sum(1)) / 2


def to_frame(polygons: np.ndarray, frames: np.ndarray) -> np.ndarray:
    """Return (n, k, 2) `polygons` in the coordinates in which their (n, 4, 2) parallelogram is `UNIT_SQUARE`.

    The `frames` must have a positive area.
    """
    (ax, ay), (bx, by) = ((frames[:, corner] - frames[:, 0]).T[..., None] for corner in (1, 3))
    x, y = (polygons - frames[:, :1]).transpose(2, 0, 1)
    return np.stack([x * by - y * bx, y * ax - x * ay], -1) / (ax * by - ay * bx)[..., None]


def clip_polygons(polygons: np.ndarray) -> np.ndarray:
    """Return (n, m, 2) the part of each polygon inside `UNIT_SQUARE`, by Sutherland and Hodgman's algorithm.

    A result with fewer than m vertices repeats its first one. A polygon outside the square becomes a single point.
    """
    rows = np.arange(len(polygons))[:, None]
    for axis, is_upper in product((0, 1), (False, True)):
        depths = 1 - polygons[..., axis] if is_upper else polygons[..., axis]
        if (is_inside := depths >= 0).all():
            continue
        following = np.arange(1 - polygons.shape[1], 1)
        crosses = is_inside != is_inside[:, following]
        steps = depths - depths[:, following]
        fractions = depths / np.where(crosses, steps, 1)
        crossings = polygons + (polygons[:, following] - polygons) * fractions[..., None]
        candidates = np.concatenate([polygons, crossings], 2).reshape(len(polygons), -1, 2)
        is_kept = np.stack([is_inside, crosses], 2).reshape(len(polygons), -1)
        order = (~is_kept).argsort(1, kind="stable")[:, : max(1, is_kept.sum(1).max())]
        polygons = candidates[rows, np.where(is_kept[rows, order], order, order[:, :1])]
    return polygons
