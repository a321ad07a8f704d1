"""The overlap of two oriented boxes, in elementwise and differentiable arithmetic that a score function may use.

Every formula works in the frame of one of the boxes, so large coordinates do not cancel.
"""

from functools import cached_property, reduce
from operator import or_

from torch import Tensor

from assignkit.structures.oriented import rotate_vector, unbind_oriented

MIN_AREA = 1e-20  # prevents 0 / 0, and is below any area of float32 pixel coordinates
MIN_SLOPE_DIVISOR = 1e-9  # pixels; an edge that changes less along an axis is perpendicular to it


class BoxPair:
    """Upright or oriented boxes `a` and `b`, paired by broadcasting.

    Attributes:
        a_half, b_half: Half the width and half the height.
        cos, sin: Of the angle of `a` relative to `b`.
        offset_in_b, offset_in_a: From the center of `b` to that of `a`, along the sides of either box.
    """

    def __init__(self, a: Tensor, b: Tensor) -> None:
        (ax, ay, aw, ah, a_angle), (bx, by, bw, bh, b_angle) = unbind_oriented(a), unbind_oriented(b)
        self.a_half, self.b_half = (aw.relu() / 2, ah.relu() / 2), (bw.relu() / 2, bh.relu() / 2)
        angle = a_angle - b_angle
        self.cos, self.sin = angle.cos(), angle.sin()
        self.offset_in_b = rotate_vector(ax - bx, ay - by, b_angle.cos(), -b_angle.sin())
        self.offset_in_a = rotate_vector(*self.offset_in_b, self.cos, -self.sin)

    @cached_property
    def _projections(self) -> list[tuple[Tensor, Tensor, Tensor]]:
        """On each axis of `b`, then of `a`: the center distance, that box's half side and the other's half extent."""
        cos, sin, projections = self.cos.abs(), self.sin.abs(), []
        frames = (self.offset_in_b, self.b_half, self.a_half), (self.offset_in_a, self.a_half, self.b_half)
        for (x, y), own, (width, height) in frames:
            projections.append((x.abs(), own[0], width * cos + height * sin))
            projections.append((y.abs(), own[1], width * sin + height * cos))
        return projections

    def compute_iou_and_union(self) -> tuple[Tensor, Tensor]:
        """Return the exact IoU, and the area of the union."""
        (x, y), (half_width, half_height) = self.offset_in_b, self.a_half
        ux, uy = half_width * self.cos, half_width * self.sin
        vx, vy = half_height * -self.sin, half_height * self.cos
        diagonals = (ux + vx, uy + vy), (ux - vx, uy - vy)
        corners = [(x + dx, y + dy) for dx, dy in diagonals] + [(x - dx, y - dy) for dx, dy in diagonals]
        a_area, b_area = 4 * half_width * half_height, 4 * self.b_half[0] * self.b_half[1]
        smaller_area = a_area.minimum(b_area)
        intersection = _compute_clipped_area(corners, y, *self.b_half).relu().minimum(smaller_area)
        # Nested and separate boxes get results without rounding, so that equal IoUs tie as they do for upright boxes.
        fits = [distance + other <= own for distance, own, other in self._projections]
        is_apart = reduce(or_, [distance >= own + other for distance, own, other in self._projections])
        intersection = smaller_area.where(fits[0] & fits[1] | fits[2] & fits[3], intersection).masked_fill(
            is_apart, 0
        )
        union = (a_area + b_area - intersection).clamp(min=MIN_AREA)
        return intersection / union, union

    def compute_enclosing_area(self) -> Tensor:
        """Return the area of the smallest rectangle around both boxes that is parallel to one of them."""
        sides = [own + other + gap.maximum((own - other).abs()) for gap, own, other in self._projections]
        return (sides[0] * sides[1]).minimum(sides[2] * sides[3])

    def compute_variances(self, scale: float, min_variance: Tensor | float = 0.0) -> list[Tensor]:
        """Return the variances of the Gaussians: `a` and `b` on their own axes, then `a` on the axes of `b`.

        A variance is `scale` times the square of a half side, plus `min_variance`.
        """
        a_x, a_y, b_x, b_y = (
            (x.square() * scale + min_variance).clamp(min=1e-9) for x in (*self.a_half, *self.b_half)
        )
        cos, sin = self.cos.square(), self.sin.square()
        return [a_x, a_y, b_x, b_y, a_x * cos + a_y * sin, a_x * sin + a_y * cos]


def _divide_safely(dividend: Tensor, divisor: Tensor) -> Tensor:
    """Return the quotient, or a bounded value where `divisor` is 0. The caller multiplies that value by 0."""
    return dividend / divisor.masked_fill(divisor.abs() < MIN_SLOPE_DIVISOR, 1)


def _compute_clipped_area(
    corners: list[tuple[Tensor, Tensor]], center_y: Tensor, half_width: Tensor, half_height: Tensor
) -> Tensor:
    """Return the area of a polygon within |x| <= `half_width` and |y| <= `half_height`.

    Clamping the polygon's outline to that rectangle gives the outline of the intersection, whose area is the integral
    of y dx along it. No vertex list is built, and the result is continuous in the corners, so equal boxes and shared
    edges are no special cases. The corners run counterclockwise on screen.
    """
    left, top = -half_width, -half_height
    origin = center_y.clamp(top, half_height).detach()  # Any value gives the same sum; this one rounds least.
    vertices = [(x, y, x.clamp(left, half_width)) for x, y in corners]
    areas = []
    for (x0, y0, start), (x1, y1, end) in zip(vertices, vertices[1:] + vertices[:1], strict=True):
        # The edge is cut to the rectangle's columns, and then the mean of its clamped y is taken.
        slope = _divide_safely(y1 - y0, x1 - x0)
        y0, y1 = y0 + (start - x0) * slope, y1 + (end - x1) * slope
        low, high = y0.clamp(top, half_height), y1.clamp(top, half_height)
        excess = ((y0 - low) + (y1 - high)) * _divide_safely(high - low, y1 - y0)
        areas.append((end - start) * ((low - origin) + (high - origin) + excess))
    return ((areas[0] + areas[2]) + (areas[1] + areas[3])) / 2


def prob_iou(a: Tensor, b: Tensor, min_variance: Tensor | float = 0.0, eps: float = 0.0) -> Tensor:
    """Return (...) ProbIoU, in [0, 1]: 1 minus the Hellinger distance of the boxes' Gaussians (arXiv 2106.06072).

    Args:
        a, b: Upright or oriented boxes. A side s has the variance s^2 / 12, so a square's angle has no effect.
        min_variance: Square pixels added to every variance, which bounds the gradient for tiny boxes.
        eps: Added to the determinants in both denominators.
    """
    pair = BoxPair(a, b)
    a_x, a_y, b_x, b_y, rotated_x, rotated_y = pair.compute_variances(1 / 3, min_variance)
    (u, v), (x, y) = pair.offset_in_a, pair.offset_in_b
    a_determinant, b_determinant = a_x * a_y, b_x * b_y
    determinant = a_determinant + b_determinant + b_x * rotated_y + b_y * rotated_x  # of the covariances' sum
    quadratic = a_y * u.square() + a_x * v.square() + b_y * x.square() + b_x * y.square()
    ratio = determinant / (4 * a_determinant.sqrt() * b_determinant.sqrt() + eps)
    distance = (quadratic / (determinant + eps) * 0.25 + ratio.log() * 0.5).clamp(1e-7, 100)
    return (1 - (1 - distance.neg().exp() + 1e-7).sqrt()).relu()


def kld(a: Tensor, b: Tensor) -> Tensor:
    """Return (...) KL(a || b) of the Gaussians whose standard deviations are the half sides (arXiv 2106.01883)."""
    pair = BoxPair(a, b)
    (a_x, a_y, b_x, b_y, rotated_x, rotated_y), (x, y) = pair.compute_variances(1), pair.offset_in_b
    trace = (x.square() + rotated_x) / b_x + (y.square() + rotated_y) / b_y
    return ((trace + (b_x / a_x * (b_y / a_y)).log()) * 0.5 - 1).relu()


def gwd(a: Tensor, b: Tensor) -> Tensor:
    """Return (...) the Wasserstein distance in pixels of the same Gaussians as in `kld` (arXiv 2101.11952)."""
    pair = BoxPair(a, b)
    (a_x, a_y, b_x, b_y, _, _), (x, y) = pair.compute_variances(1), pair.offset_in_b
    # The trace of the covariances' geometric mean is sqrt(parallel^2 + excess). This form is exact for equal boxes.
    (aw, ah), (bw, bh) = pair.a_half, pair.b_half
    parallel, excess = aw * bw + ah * bh, (a_y - a_x) * (b_x - b_y) * pair.sin.square()
    root = (parallel.square() + excess).clamp(min=MIN_AREA).sqrt()
    square = (
        x.square() + y.square() + (aw - bw).square() + (ah - bh).square() - 2 * excess / (root + parallel)
    )
    return square.clamp(min=1e-12).sqrt()
