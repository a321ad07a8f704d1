"""COCO's matching and accumulation for oriented boxes, by exact IoU.

hotcoco scores oriented boxes too, but clips every (detection, object) pair of an image and class, and an aerial image
has thousands of each. Here only pairs whose hulls intersect are clipped. hotcoco serves as a test oracle.
"""

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from assignkit.data import Kind, Split
from assignkit.evaluation.matching import get_image_indices, interpolate_precision
from assignkit.evaluation.overlaps import find_overlaps, rank_in_groups

_IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
_CHUNK_SIZE = 8192  # detections


def compute_oriented_precision_recall(
    class_count: int, split: Split, rows: np.ndarray, limits: list[int], area_ranges: list[list[float]]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the AP by (IoU threshold, class, area range), and the recall with a fourth axis for `limits`.

    An entry without objects is -1.

    Args:
        rows: (D, 8) image id, oriented box, score and label.
        limits: Ascending limits on the detections of one class in one image. The AP uses the last.
        area_ranges: The inclusive bounds of each range, in square pixels.
    """
    image_ids, scores, labels = rows[:, 0], rows[:, -2], rows[:, -1]
    rows = rows[np.lexsort((image_ids, -scores, labels))]
    ranks = rank_in_groups(get_image_indices(split, rows) * class_count + rows[:, -1].astype(np.int64))
    rows, ranks = rows[ranks < limits[-1]], ranks[ranks < limits[-1]]
    truth, (low, high) = split.truth, np.transpose(area_ranges)
    gt_areas, areas = (
        sides.prod(1, np.float64, keepdims=True) for sides in (truth.boxes[:, 2:4], rows[:, 3:5])
    )
    is_counted = (gt_areas >= low) & (gt_areas <= high) & (truth.kinds == Kind.OBJECT)[:, None]
    is_matched, is_true = _match_detections(split, rows, is_counted)
    is_false = ~is_matched & ((areas >= low) & (areas <= high))[:, None]

    precision = np.full((len(_IOU_THRESHOLDS), class_count, len(area_ranges)), -1.0)
    recall = np.full((*precision.shape, len(limits)), -1.0)
    starts = rows[:, -1].searchsorted(np.arange(class_count + 1))
    object_counts = np.stack(
        [np.bincount(truth.labels[mask], minlength=class_count) for mask in is_counted.T], 1
    )
    for label, area in np.argwhere(object_counts):
        span, object_count = slice(starts[label], starts[label + 1]), int(object_counts[label, area])
        for index in range(len(_IOU_THRESHOLDS)):
            is_positive = is_true[span, index, area]
            curve = interpolate_precision(
                is_positive[is_positive | is_false[span, index, area]], object_count
            )
            precision[index, label, area] = curve.mean()
            recall[index, label, area] = (ranks[span][is_positive, None] < limits).sum(0) / object_count
    return precision, recall


def _match_detections(
    split: Split, rows: np.ndarray, is_counted: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Match `rows` in their order, at T IoU thresholds and for A area ranges.

    A detection takes the unmatched annotation of highest IoU, and prefers those that are (G, A) `is_counted`. An ignore
    region may match many detections, and its IoU is the fraction of the detection that it covers.

    Returns:
        (D, T, A) whether a detection is matched, and whether its annotation is counted.
    """
    truth, is_region = split.truth, split.truth.kinds != Kind.OBJECT
    pairs = find_overlaps(
        rows[:, 1:-2], get_image_indices(split, rows), truth.boxes, truth.image_indices, _IOU_THRESHOLDS[0]
    )
    iou = np.where(is_region[pairs.gt_index], pairs.box_coverage, pairs.iou)
    is_eligible = (rows[pairs.box_index, -1] == truth.labels[pairs.gt_index]) & (iou >= _IOU_THRESHOLDS[0])
    box_index, gt_index, iou = (column[is_eligible] for column in (pairs.box_index, pairs.gt_index, iou))
    competes = ~is_region[gt_index]
    rounds = _schedule_rounds(box_index[competes], gt_index[competes], len(rows), len(is_region))[box_index]
    order = np.lexsort((gt_index, iou, box_index, rounds))

    shape = len(_IOU_THRESHOLDS), is_counted.shape[1]
    is_matched, is_true = np.zeros((2, len(rows), *shape), bool)
    is_taken = np.zeros((len(is_region), *shape), bool)
    is_boundary = np.diff(rounds[order]) | np.diff(box_index[order] // _CHUNK_SIZE)
    for chunk in np.split(order, np.flatnonzero(is_boundary) + 1) if len(order) else ():
        boxes, annotations, pair_count = box_index[chunk], gt_index[chunk], len(chunk)
        reaches = iou[chunk, None] >= _IOU_THRESHOLDS
        priority = (
            np.arange(pair_count, dtype=np.int32)[:, None] + np.int32(pair_count) * is_counted[annotations]
        )
        priority = np.where(reaches[..., None] & ~is_taken[annotations], priority[:, None], -1)
        firsts = np.flatnonzero(np.diff(boxes, prepend=-1))
        best = np.maximum.reduceat(priority, firsts)
        is_matched[boxes[firsts]], is_true[boxes[firsts]] = best >= 0, best >= pair_count
        _, thresholds, ranges = np.nonzero(best >= 0)
        taken = annotations[best[best >= 0] % pair_count]
        is_taken[taken, thresholds, ranges] = ~is_region[taken]
    return is_matched, is_true


def _schedule_rounds(
    box_index: np.ndarray, gt_index: np.ndarray, box_count: int, gt_count: int
) -> np.ndarray:
    """Return (D,) each detection's rank in its connected component of the pairs.

    Detections of equal rank compete for no object, so they can be matched at once.
    """
    size = box_count + gt_count
    graph = coo_array((np.ones(len(box_index), bool), (box_index, box_count + gt_index)), (size, size))
    return rank_in_groups(connected_components(graph, directed=False)[1][:box_count])
