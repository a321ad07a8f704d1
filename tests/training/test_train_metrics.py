from math import nan

import pytest
import torch

import assignkit as ak
from assignkit.training.train_metrics import (
    accumulate_metrics,
    compute_assignment_statistics,
    create_metric_sums,
    prefix_report,
    reduce_metrics,
)

# Four points at stride 8 lie in the first box, and none in the second. The third is an ignore region.
BOXES = [[2.0, 2, 18, 18], [41, 41, 43, 43], [50, 2, 60, 12]]


def create_scene(offset=0.5):
    zeros = torch.zeros(3, dtype=torch.int64)
    objects = ak.Objects(torch.tensor(BOXES), zeros, zeros, 1, torch.tensor([False, False, True]))
    grid = ak.Grid([(8, 8), (4, 4)], [8, 16], offset)
    return ak.Scene(objects, grid, ak.Predictions(torch.zeros(1, 80, 1), grid.boxes[None]), (64, 64))


def compute_metrics(method, scenes, **options):
    sums = compute_assignment_statistics(ak.create_loss(method, num_classes=1, **options), scenes)
    return reduce_metrics(
        create_metric_sums({name: float(value) for name, value in sums.items()}, object_count=2)
    )


def test_hard_method_statistics_match_manual_count():
    levels = {"assign.stride8": 1, "assign.stride16": 0}
    without_fallback = {"assign.positives": 2, "assign.rescued": 0, "assign.unassigned": 0.5}
    assert compute_metrics("fcos", {"dense": create_scene()}, radius=None) == without_fallback | levels
    with_fallback = {"assign.positives": 2.5, "assign.rescued": 0.5, "assign.unassigned": 0}
    assert (
        compute_metrics("fcos", {"dense": create_scene()}, radius=None, min_positives=1)
        == with_fallback | levels
    )


def test_soft_method_positives_are_weighted():
    uniform = compute_metrics(
        "autoassign:prior=none,confidence=none", {"dense": create_scene()}, min_positives=1
    )
    assert uniform == pytest.approx(
        {
            "assign.positives": (5 + 1) / 2,
            "assign.rescued": 0.5,
            "assign.unassigned": 0,
            "assign.stride8": (4 / 5 + 1) / 2,
            "assign.stride16": 1 / 5 / 2,
        }
    )
    assert (
        1 < compute_metrics("autoassign", {"dense": create_scene()}, min_positives=1)["assign.positives"] < 3
    )


def test_only_last_numbered_stage_is_reported():
    stages = {"dense": create_scene(), "decoder.0": create_scene(), "decoder.1": create_scene(offset=0.25)}
    metrics = compute_metrics("fcos", stages, radius=None)
    assert {name.split(".")[1] for name in metrics} == {"dense", "decoder"}
    assert (metrics["assign.dense.unassigned"], metrics["assign.decoder.unassigned"]) == (0.5, 0)


def test_loss_without_assignment_has_no_statistics():
    assert compute_assignment_statistics(ak.Loss(ak.Assigner(), 1), {"dense": create_scene()}) == {}


def test_means_exclude_undefined_values():
    total = {}
    for part in [{"a": (1, 1), "b": (0, 0)}, {"a": (nan, 1)}, {"a": (5, 2)}]:
        accumulate_metrics(total, part)
    assert reduce_metrics(total) == {"a": 2}


def test_report_floats_are_averaged_and_integers_summed():
    total, report = {}, {"weight": torch.tensor(0.0), "lost": torch.tensor(0)}
    for values in [(1, 3), (2, 4)]:
        accumulate_metrics(
            total, create_metric_sums(dict(zip(prefix_report(report), values, strict=True)), object_count=0)
        )
    assert reduce_metrics(total) == {"report.weight": 1.5, "count.lost": 7}
