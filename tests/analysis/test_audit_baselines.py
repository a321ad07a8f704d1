"""Each object's positives are those that torchvision's and mmdet's own matchers give it."""

from math import ceil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torchvision.models.detection import FCOS
from torchvision.models.detection._utils import Matcher
from torchvision.ops import box_iou

import assignkit as ak
from tests.analysis.datasets import write_annotations

STRIDES = (8, 16, 32)


def import_mmdet():
    pytest.importorskip("tests.adapters.mmdet_without_ops")
    from mmdet import models
    from mmdet.utils import register_all_modules
    from mmengine.structures import InstanceData

    register_all_modules()
    return models, InstanceData


def create_method_grid(method, shapes):
    head = ak.create_assigner(method).head
    return ak.Grid(shapes, STRIDES, head.offset, head.anchors and head.anchors.boxes(STRIDES))


def match_torchvision_maxiou(boxes, shapes):
    return Matcher(0.5, 0.4, True)(box_iou(boxes, create_method_grid("maxiou", shapes).boxes))


def match_torchvision_fcos(boxes, shapes):
    model = SimpleNamespace(
        center_sampling_radius=1.5, head=SimpleNamespace(compute_loss=lambda *given: given[-1])
    )
    grid = create_method_grid("fcos", shapes)
    # In float32 it treats areas within 8 px² as equal.
    return FCOS.compute_loss(
        model, [{"boxes": boxes.double()}], None, [grid.boxes.double()], list(grid.sizes)
    )[0]


def match_mmdet_maxiou(boxes, shapes):
    models, instances = import_mmdet()
    truth = instances(bboxes=boxes, labels=torch.zeros(len(boxes), dtype=torch.int64))
    assigner = models.task_modules.MaxIoUAssigner(0.5, 0.4)
    return assigner.assign(instances(priors=create_method_grid("maxiou", shapes).boxes), truth).gt_inds - 1


def match_mmdet_atss(boxes, shapes):
    models, instances = import_mmdet()
    levels = models.task_modules.AnchorGenerator(list(STRIDES), [1.0], [8]).grid_priors(shapes, device="cpu")
    truth = instances(bboxes=boxes, labels=torch.zeros(len(boxes), dtype=torch.int64))
    priors = instances(priors=torch.cat(levels))
    return models.task_modules.ATSSAssigner(9).assign(priors, list(map(len, levels)), truth).gt_inds - 1


def match_mmdet_fcos(boxes, shapes):
    models, instances = import_mmdet()
    ranges = ((-1, 64), (64, 128), (128, 1e8))
    head = models.FCOSHead(
        len(boxes), 32, ranges, True, feat_channels=32, stacked_convs=1, strides=STRIDES, norm_cfg=None
    )
    points = head.prior_generator.grid_priors(shapes, device="cpu")
    labels = torch.cat(
        head.get_targets(points, [instances(bboxes=boxes, labels=torch.arange(len(boxes)))])[0]
    )
    return labels.where(labels < len(boxes), -1)


BASELINES = {
    "maxiou:low_quality=torchvision": match_torchvision_maxiou,
    "fcos:closed=false": match_torchvision_fcos,
    "maxiou": match_mmdet_maxiou,
    "atss": match_mmdet_atss,
    "fcos": match_mmdet_fcos,
}


def count_baseline_positives(method, split):
    """Return each object's positives at a long side of 320."""
    counts = []
    for sample in split:
        height, width = (round(side * 320 / max(sample.size)) for side in sample.size)
        boxes = torch.tensor(sample.boxes * (np.array([width, height] * 2) / (sample.size[::-1] * 2))).float()
        matched = BASELINES[method](
            boxes, [(ceil(height / 32) * 32 // s, ceil(width / 32) * 32 // s) for s in STRIDES]
        )
        counts += matched[matched >= 0].bincount(minlength=len(boxes)).tolist()
    return counts


@pytest.mark.parametrize("method", BASELINES)
def test_positives_equal_baseline_on_random_boxes(tmp_path, method):
    rng = np.random.default_rng(0)
    corners = rng.uniform(0, 1, (4, 60, 2)) * (600, 410)
    ends = np.minimum(
        corners + np.exp(rng.uniform(1.5, 6, (4, 60, 1)) + rng.normal(0, 0.3, (4, 60, 2))), (640, 450)
    )
    data = write_annotations(
        tmp_path, np.concatenate([corners, ends, np.zeros((4, 60, 1))], 2).tolist(), (640, 450)
    )
    result = ak.audit(data, method, tmp_path, size=320, quiet=True)
    expected = count_baseline_positives(method, result.split)
    assert result.positives[method].tolist() == expected
    assert result.methods[method].unassigned == expected.count(0) > 0


@pytest.mark.parametrize("method", BASELINES)
def test_unassigned_count_equals_baseline_on_wider_face(shared, tmp_path, method):
    result = ak.audit(shared / "data" / "wider_face", method, tmp_path, size=320, max_images=12, quiet=True)
    assert result.methods[method].unassigned == count_baseline_positives(method, result.split).count(0) > 0
