"""MAL's schedules, its depression, and its released variant."""

from dataclasses import replace
from itertools import pairwise

import pytest
import torch

import assignkit as ak
from assignkit.methods.mal import SCHEDULES
from tests.methods.comparison import assert_like_oracle, assert_same_run, run_method
from tests.scenes import draw_scene_arguments, make_scene, make_scene_from_boxes


@pytest.mark.parametrize("seed", range(4))
def test_released_variant_without_depression_equals_freeanchor(seed):
    scene = replace(make_scene(**draw_scene_arguments(seed)), progress=None)
    actual, expected = (
        run_method("mal:variant=released,depression=none", scene),
        run_method("freeanchor:topk=40", scene),
    )
    assert_same_run(actual, expected, tolerance=0)
    assert ak.create_method("mal:variant=released,depression=none").transform is None


def test_variant_sets_default_bag_size_and_class_prior():
    paper, released = ak.create_assigner("mal"), ak.create_assigner("mal:variant=released")
    assert (paper.topk, paper.head.class_prior) == (50, 0.01)
    assert (released.topk, released.head.class_prior) == (40, 0.02)
    assert ak.create_assigner("mal:variant=released,topk=50").topk == 50


@pytest.mark.parametrize("convert", [float, torch.tensor])
def test_positive_count_decreases_from_topk_to_one(convert):
    scene = make_scene_from_boxes([[30, 20, 110, 100]], predictions="learning")
    steps = [0.0, 0.01, 0.02, 0.1, 0.5, 0.97, 0.98, 0.981, 1.0]
    assignments = [
        ak.create_assigner("mal")(replace(scene, progress=convert(progress))) for progress in steps
    ]
    assert [len(each.pairs) for each in assignments] == [50, 50, 50, 46, 26, 2, 2, 1, 1]
    for earlier, later in pairwise(assignments):
        assert set(later.pairs.prior.tolist()) <= set(earlier.pairs.prior.tolist())
    assert assignments[-1].candidates.mask.sum() == 50


@pytest.mark.parametrize("progress", [0, 0.3, 0.9, 1])
def test_selection_matches_oracle_at_any_progress(progress):
    assert_like_oracle("mal", replace(make_scene(layout="anchors"), progress=progress))


@pytest.mark.parametrize("counts", [(3,), (0,)])
def test_progress_is_required(counts):
    scene = replace(make_scene(counts=counts), progress=None)
    with pytest.raises(ak.InputError, match=r"Scene\.progress"):
        ak.create_loss("mal", 3)(scene)
    assert len(ak.create_assigner("mal", selection="top-1")(scene).pairs) <= counts[0]


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        ("constant", [0.5, 0.5, 0.5, 0.5, 0.5]),
        ("step", [0, 0.1, 0.3, 0.4, 0.5]),
        ("symmetric-step", [0, 0.3, 0.5, 0.2, 0]),
        ("linear", [0, 0.125, 0.25, 0.375, 0.5]),
        ("symmetric-linear", [0, 0.25, 0.5, 0.25, 0]),
        ("sigmoid", [0.0033, 0.0379, 0.25, 0.4621, 0.4967]),
        ("symmetric-sigmoid", [0.0033, 0.0379, 0.25, 0.0379, 0.0033]),
        ("log", [0, 0.2559, 0.3702, 0.4447, 0.5]),
        ("symmetric-log", [0, 0.3702, 0.5, 0.3702, 0]),
    ],
)
def test_depression_schedule_values(schedule, expected):
    assert ak.create_assigner("mal", depression=schedule).transform is not None
    progress = torch.tensor([0, 0.25, 0.5, 0.75, 1])
    fractions = SCHEDULES[schedule](progress, progress.minimum(1 - progress)).tolist()
    assert fractions == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(("progress", "tenths"), [(0, 0), (0.1, 1), (0.3, 3), (0.5, 5), (0.8, 2), (1, 0)])
def test_depression_scales_positions_of_highest_attention(progress, tenths):
    generator = torch.Generator().manual_seed(0)
    levels = [
        torch.randn(2, 6, *shape, generator=generator).requires_grad_()
        for shape in [(10, 13), (3, 3), (1, 1)]
    ]
    for level, depressed in zip(levels, ak.create_method("mal").transform(levels, progress), strict=True):
        factors = torch.ones_like(level)
        for image, factor in zip(level.detach(), factors, strict=True):
            attention = sum(channel.mean() * channel for channel in image).flatten()
            factor.flatten(1)[:, attention.argsort(descending=True)[: len(attention) * tenths // 10]] = 0.25
        assert torch.equal(depressed, level * factors)
        assert torch.equal(torch.autograd.grad(depressed.sum(), level)[0], factors)


def test_ties_at_the_cutoff_are_not_depressed():
    level = torch.tensor([5.0, 3, 3, 3, 3, 3, 1, 1]).view(1, 1, 2, 4)
    (depressed,) = ak.create_method("mal:depression=constant,factor=0").transform([level], 0.5)
    assert depressed.flatten().tolist() == [0, 3, 3, 3, 3, 3, 1, 1]


def test_paper_factor_and_channel_depression():
    level = torch.tensor([[4.0, 2, 1, 1], [1, 1, 1, 1]]).view(1, 2, 1, 4)  # the attention is 9, 5, 3, 3
    (paper,) = ak.create_method("mal:depression=constant,factor=none").transform([level], 0.5)
    assert paper.flatten().tolist() == [4, 2, 4, 4, 1, 1, 4, 4]
    (both,) = ak.create_method("mal:depression=constant,factor=0,channels=true").transform([level], 0.5)
    assert both.flatten().tolist() == [0, 0, 0, 0, 0, 0, 1, 1]


def test_training_scales_only_box_loss_of_paper_variant():
    scene = make_scene()
    published, trained = (
        ak.create_loss("mal", 3)(scene),
        ak.create_method("mal", min_positives=0).make_loss(3)(scene),
    )
    assert trained["cls"] == published["cls"]
    assert trained["bbox"].item() == pytest.approx(published["bbox"].item() / 8)
    assert ak.create_method("mal:variant=released").assigner.box_scale == 1
