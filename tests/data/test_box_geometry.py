import numpy as np
import pytest
import shapely

from assignkit.data.box_geometry import (
    clip_polygons,
    compute_areas,
    fit_rectangles,
    get_corners,
    get_hulls,
    scale_boxes,
)
from tests.data.oriented import compute_polygon_iou, sample_boxes, to_polygon


def test_corners_and_hulls_equal_shapely():
    boxes = sample_boxes(np.random.default_rng(0), 100)
    polygons = list(map(to_polygon, boxes))
    assert shapely.equals_exact(
        shapely.normalize(shapely.polygons(get_corners(boxes))), shapely.normalize(polygons), 1e-9
    ).all()
    np.testing.assert_allclose(get_hulls(boxes), shapely.bounds(polygons))


def test_fitted_rectangle_encloses_any_four_points_with_least_area():
    points = np.random.default_rng(0).uniform(9900, 10_000, (300, 4, 2))
    boxes = fit_rectangles(points)
    expected = shapely.oriented_envelope(shapely.multipoints(points))
    np.testing.assert_allclose(boxes[:, 2] * boxes[:, 3], shapely.area(expected), rtol=1e-6)
    assert all(
        to_polygon(box).buffer(1e-6).contains(shapely.multipoints(each))
        for box, each in zip(boxes, points, strict=True)
    )
    assert (boxes[:, 2] >= boxes[:, 3]).all()
    assert ((boxes[:, 4] >= -np.pi / 2) & (boxes[:, 4] < np.pi / 2)).all()


def test_fitting_the_corners_of_many_boxes_returns_the_boxes():
    boxes = sample_boxes(np.random.default_rng(1), 9000, sides=(4, 20)) + np.array([0, 0, 20, 0, 0])
    boxes[:, 4] = boxes[:, 4] * 0.39
    np.testing.assert_allclose(fit_rectangles(get_corners(boxes)), boxes, atol=1e-9)


@pytest.mark.parametrize("points", [[[3, 4]] * 4, [[0, 0], [1, 1], [3, 3], [2, 2]]])
def test_points_without_area_give_a_short_side_of_zero(points):
    assert fit_rectangles(np.array([points], float))[0, 3] == pytest.approx(0, abs=1e-12)


def test_clipped_area_equals_shapely_for_convex_and_concave_quadrilaterals():
    points = np.random.default_rng(2).uniform(-1, 2, (600, 4, 2))
    points = points[shapely.is_valid(shapely.polygons(points))]
    expected = shapely.area(shapely.intersection(shapely.polygons(points), shapely.box(0, 0, 1, 1)))
    np.testing.assert_allclose(compute_areas(clip_polygons(points)), expected, atol=1e-12)


def test_scaling_moves_both_kinds_of_box():
    scales, offsets = np.array([2, 2]), np.array([10, 20])
    assert scale_boxes(np.array([[1, 2, 3, 4]]), np.array([2, 3]), offsets).tolist() == [[12, 26, 16, 32]]
    (scaled,) = scale_boxes(np.array([[5, 6, 4, 8, 0.3]]), scales, offsets)
    assert compute_polygon_iou(to_polygon(scaled), to_polygon([20, 32, 8, 16, 0.3])) == pytest.approx(1)
    assert scale_boxes(np.zeros((0, 5)), scales).shape == (0, 5)
