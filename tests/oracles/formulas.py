"""Box geometry, loss terms and selection. Boxes broadcast against each other along their leading axes.

The overlaps of oriented boxes come from `ak.ops`, which tests/ops/test_oriented.py compares with Shapely.
"""

import math

import torch
import torch.nn.functional as F

import assignkit as ak


def is_oriented(*boxes):
    return any(x.shape[-1] == 5 for x in boxes)


def align(boxes, references):
    """Return the form of each oriented box whose angle is nearest to that of its reference."""
    if not is_oriented(boxes):
        return boxes
    turns = ((references[..., 4:] - boxes[..., 4:]) / (math.pi / 2)).round().detach()
    sizes = torch.where(turns % 2 == 1, size(boxes).flip(-1), size(boxes))
    return torch.cat([center(boxes).expand_as(sizes), sizes, boxes[..., 4:] + turns * math.pi / 2], -1)


def center(boxes):
    return boxes[..., :2] if is_oriented(boxes) else (boxes[..., :2] + boxes[..., 2:]) / 2


def size(boxes):
    return boxes[..., 2:4] if is_oriented(boxes) else boxes[..., 2:] - boxes[..., :2]


def area(boxes):
    return size(boxes)[..., 0] * size(boxes)[..., 1]


def _intersection_and_union(a, b):
    width = (torch.minimum(a[..., 2], b[..., 2]) - torch.maximum(a[..., 0], b[..., 0])).clamp(min=0)
    height = (torch.minimum(a[..., 3], b[..., 3]) - torch.maximum(a[..., 1], b[..., 1])).clamp(min=0)
    intersection = width * height
    return intersection, area(a) + area(b) - intersection


def _enclosing_size(a, b):
    return torch.maximum(a[..., 2:], b[..., 2:]) - torch.minimum(a[..., :2], b[..., :2])


def iou(a, b):
    if is_oriented(a, b):
        return ak.ops.iou(a, b)
    intersection, union = _intersection_and_union(a, b)
    return intersection / union


def giou(a, b):
    if is_oriented(a, b):
        return ak.ops.giou(a, b)
    intersection, union = _intersection_and_union(a, b)
    enclosing_area = _enclosing_size(a, b).prod(-1)
    return intersection / union - (enclosing_area - union) / enclosing_area


def ciou(a, b):
    """As in its paper, the coefficient of the aspect term has no gradient."""
    overlap = iou(a, b)
    distance = (center(a) - center(b)).square().sum(-1) / _enclosing_size(a, b).square().sum(-1)
    aspect = 4 / math.pi**2 * (torch.atan2(*size(a).unbind(-1)) - torch.atan2(*size(b).unbind(-1))) ** 2
    return overlap - distance - aspect * (aspect / (1 - overlap + aspect + 1e-7)).detach()


def nwd(a, b, scale):
    return (
        -((center(a) - center(b)).square() + (size(a) - size(b)).square() / 4).sum(-1).sqrt() / scale
    ).exp()


def field_similarity(objects, fields, shrink=1.0):
    """1 / (1 + KL(field || object)), the deviations being half the sides."""
    ratio = (size(fields) * shrink / size(objects)) ** 2
    squared_offset = (2 * (center(fields) - center(objects)) / size(objects)) ** 2
    return 1 / (1 + (squared_offset + (ratio - 1 - ratio.log())).sum(-1) / 2)


def compute_similarity(kind, objects, anchors, scale):
    return {"iou": iou, "nwd": lambda a, b: nwd(a, b, scale), "rfla": field_similarity}[kind](
        objects, anchors
    )


def ltrb(points, boxes):
    if is_oriented(boxes):
        offset, angle = points - center(boxes), boxes[..., 4]
        axes = torch.stack([angle.cos(), angle.sin()], -1), torch.stack([-angle.sin(), angle.cos()], -1)
        offset = torch.stack([(offset * axis).sum(-1) for axis in axes], -1)
        return torch.cat([size(boxes) / 2 + offset, size(boxes) / 2 - offset], -1)
    return torch.cat([points - boxes[..., :2], boxes[..., 2:] - points], -1)


def centerness(points, boxes):
    sides = ltrb(points, boxes)
    near, far = torch.minimum(sides[..., :2], sides[..., 2:]), torch.maximum(sides[..., :2], sides[..., 2:])
    return (near / far).prod(-1).sqrt()


def deltas(boxes, anchors, stds):
    shift, scale = (center(boxes) - center(anchors)) / size(anchors), (size(boxes) / size(anchors)).log()
    return torch.cat([shift, scale], -1) / boxes.new_tensor(stds)


def smooth_l1(error, beta):
    error = error.abs()
    return torch.where(error < beta, error**2 / (2 * beta), error - beta / 2) if beta else error


def bce(logits, target):
    return -target * F.logsigmoid(logits) - (1 - target) * F.logsigmoid(-logits)


def quality_focal(logits, target):
    return (target - logits.sigmoid()) ** 2 * bce(logits, target)


def focal(logits, target):
    return (0.25 * target + 0.75 * (1 - target)) * quality_focal(logits, target)


def select_topk(scores, k):
    """True at the k largest of each row; ties go to the lowest index. `k` is a number or a column."""
    order = scores.argsort(dim=-1, descending=True, stable=True)
    return order.argsort(dim=-1) < k


def compute_dynamic_k(overlaps, topk):
    """(G, 1) the sum of each object's best IoUs, rounded down, and at least 1."""
    return overlaps.topk(min(topk, overlaps.shape[1])).values.sum(1, keepdim=True).floor().clamp(min=1)


def resolve_conflicts(is_selected, priority):
    """(N,) among the objects that selected each prior, the one of highest priority, or -1."""
    return priority.masked_fill(~is_selected, -math.inf).argmax(0).masked_fill(~is_selected.any(0), -1)


def gather_matched(values, matched):
    """(N,) each prior's entry of a (G, N) matrix, and 0 for non-positives."""
    return values.gather(0, matched.clamp(min=0)[None])[0].masked_fill(matched < 0, 0)
