"""Sample counts, uniformity, and agreement with torchvision's and mmdet's samplers."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from torch.nn.functional import cross_entropy
from torchvision.models.detection._utils import BalancedPositiveNegativeSampler

import assignkit as ak
from assignkit.methods.weightings import SamplerConfig, StageSpec
from assignkit.methods.weightings.stateless import OHEM
from assignkit.models.rcnn.losses import RoIAssigner
from tests.scenes import draw_scene_arguments, make_scene, with_ignore_regions


@pytest.mark.parametrize("by_loss", [False, True])
@pytest.mark.parametrize(
    ("sample_count", "fraction"), [(8, 0.25), (30, 0.5), (256, 0.5), (5000, 0.01), (7, 0), (7, 1)]
)
def test_sample_counts_match_torchvision(sample_count, fraction, by_loss):
    torch.manual_seed(0)
    for seed in range(8):
        scene = make_scene(**draw_scene_arguments(seed))
        before = ak.create_assigner("maxiou")(with_ignore_regions(scene) if seed % 2 else scene)
        after = ak.ops.sample_priors(
            before, sample_count, fraction, torch.rand(scene.shape) if by_loss else None
        ).matched
        positive, negative = BalancedPositiveNegativeSampler(sample_count, fraction)(list(before.matched + 1))
        assert (after >= 0).sum(1).tolist() == [int(each.sum()) for each in positive]
        assert (after == -1).sum(1).tolist() == [int(each.sum()) for each in negative]
        assert ((after == before.matched) | (after == -2)).all()


@pytest.mark.parametrize("valid_count", [420, 40])  # Rejection sampling succeeds only for the first.
def test_sampling_is_uniform(valid_count):
    torch.manual_seed(0)
    scene, trial_count = make_scene(counts=(6,)), 300
    before = ak.create_assigner("atss")(replace(scene, valid=(torch.arange(420) < valid_count)[None]))
    draws = torch.cat([ak.ops.sample_priors(before, 24, 0.25).matched for _ in range(trial_count)]) >= -1
    for group in (before.matched[0] >= 0, before.matched[0] == -1):
        counts = draws[:, group].sum(0).float()
        variance = counts.mean() * (1 - counts.mean() / trial_count)
        assert not group.any() or (counts - counts.mean()).abs().max() <= 4.5 * variance.sqrt()


def test_equal_losses_select_lowest_prior_index():
    before = ak.create_assigner("atss")(make_scene(counts=(6,)))
    after = ak.ops.sample_priors(before, 12, 0.25, torch.ones(before.scene.shape)).matched[0]
    assert torch.equal((after >= 0).nonzero(), (before.matched[0] >= 0).nonzero()[:3])
    assert torch.equal((after == -1).nonzero(), (before.matched[0] == -1).nonzero()[:9])


@pytest.mark.parametrize("seed", range(3))
def test_ohem_matches_mmdet(seed):
    pytest.importorskip("tests.adapters.mmdet_without_ops")
    samplers = pytest.importorskip("mmdet.models.task_modules.samplers")
    from mmdet.models.task_modules.assigners import AssignResult

    scene, assigner = make_scene(seed, counts=(7,)), RoIAssigner.from_threshold(0.5)
    boxes, logits = (
        scene.predictions.boxes,
        torch.randn(1, 420, 4, generator=torch.Generator().manual_seed(seed)),
    )
    scene = replace(
        scene, priors=ak.Proposals(boxes), predictions=ak.Predictions(logits, boxes, softmax=True)
    )
    matched = assigner(scene).matched[0]
    actual = (
        OHEM()
        .sample_priors(
            ak.Positives(assigner(scene)), StageSpec(assigner.compute_loss_terms, SamplerConfig(32, 0.25))
        )
        .matched[0]
    )

    def forward(_, regions):  # A region's first coordinate is its row.
        return {"cls_score": logits[0, regions[:, 1].long()]}

    def loss(cls_score, labels, **_):
        return {"loss_cls": cross_entropy(cls_score, labels, reduction="none")}

    context = SimpleNamespace(_bbox_forward=forward, bbox_head=SimpleNamespace(loss=loss, num_classes=3))
    sampler, rows = samplers.OHEMSampler(32, 0.25, context), torch.arange(420.0)[:, None].expand(-1, 4)
    result = AssignResult(7, matched + 1, None, scene.objects.labels[matched].where(matched >= 0, 3))
    assert (matched >= 0).sum() > 8
    assert torch.equal((actual >= 0).nonzero()[:, 0], sampler._sample_pos(result, 8, rows).sort().values)
    assert torch.equal((actual == -1).nonzero()[:, 0], sampler._sample_neg(result, 24, rows).sort().values)
