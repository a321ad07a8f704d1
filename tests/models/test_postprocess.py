import math

import pytest
import torch

from assignkit.models import DetectConfig, Detections
from assignkit.models.detections import apply_class_nms, apply_score_voting, apply_soft_voting
from assignkit.models.postprocess import filter_candidates, postprocess_predictions, suppress_duplicates
from assignkit.structures import Grid, Head, Predictions


def run_postprocess(boxes, scores, branch=0.5, max_detections=100, config=None, **head):
    logits = torch.tensor([scores]).logit()
    extra = torch.full(logits.shape[:2], branch).logit()
    predictions = Predictions(logits, torch.tensor([boxes], dtype=torch.float32), quality=extra)
    grid, size = Grid([(1, len(boxes))], [8]), torch.tensor([[100, 2000]])
    return postprocess_predictions(
        grid,
        predictions,
        size,
        Head(branch="quality", **head),
        config or DetectConfig(voting=None),
        max_detections,
    )[0]


@pytest.mark.parametrize(("formula", "score"), [("class", 0.9), ("product", 0.36), ("geometric", 0.6)])
def test_score_follows_the_heads_formula(formula, score):
    assert run_postprocess([[0, 0, 9, 9]], [[0.9]], 0.4, score=formula).scores.tolist() == pytest.approx(
        [score]
    )


def test_nms_is_per_class_at_the_heads_threshold():
    boxes, scores = [[0, 0, 10, 10], [0, 0, 10, 18]], [[0.9, 0.0], [0.8, 0.7]]  # IoU 0.56
    assert run_postprocess(boxes, scores, nms_iou=0.5).scores.tolist() == pytest.approx([0.9, 0.7])
    assert run_postprocess(boxes, scores, nms_iou=0.6).labels.tolist() == [0, 0, 1]
    assert len(run_postprocess(boxes, scores, nms_iou=0.6, config=DetectConfig(nms_iou=0.5))) == 2


def test_boxes_are_clipped_and_those_in_the_padding_dropped():
    assert run_postprocess([[-5, 90, 20, 120], [0, 110, 9, 120]], [[0.5], [0.9]]).boxes.tolist() == [
        [0, 90, 20, 100]
    ]


def test_max_detections_raises_the_candidate_limit():
    boxes, config = [[10 * i, 0, 10 * i + 9, 9] for i in range(150)], DetectConfig(candidates=20)
    assert [
        len(run_postprocess(boxes, [[0.5]] * 150, max_detections=max_detections, config=config))
        for max_detections in (100, 150)
    ] == [100, 150]


def test_score_voting_matches_the_paa_formula():
    pair = [[0, 0, 10, 10], [0, 0, 10, 12.5]], [[0.9, 0.0], [0.6, 0.5]]
    actual = run_postprocess(*pair, voting=True, config=DetectConfig(voting=None, consensus=0))
    assert torch.equal(run_postprocess(*pair, config=DetectConfig(voting=True)).boxes, actual.boxes)
    assert (
        run_postprocess(*pair).boxes[0, 3]
        == run_postprocess(*pair, voting=True, config=DetectConfig(voting=False)).boxes[0, 3]
        == 10
    )
    weight = 0.6 * math.exp(-(0.2**2) / 0.025)
    assert actual.boxes[:, 3].tolist() == pytest.approx([(0.9 * 10 + weight * 12.5) / (0.9 + weight), 12.5])
    assert actual.scores.tolist() == pytest.approx([0.9, 0.5])
    assert not len(run_postprocess([[0, 0, 9, 9]], [[0.0]], voting=True))


def test_soft_voting_merges_boxes_and_keeps_decayed_scores():
    boxes = torch.tensor([[0, 0, 10, 10], [0, 0, 10, 12.5], [0, 0, 10, 11], [0, 0, 10, 10]])
    detections = Detections(boxes, torch.tensor([0.9, 0.6, 0.5, 0.3]), torch.tensor([0, 0, 0, 1]))
    merged = apply_soft_voting(detections).select_top(10)
    assert merged.boxes[:, 3].tolist() == pytest.approx([(9 + 7.5 + 5.5) / 2, 10, 12.5])
    assert merged.scores.tolist() == pytest.approx([0.9, 0.3, 0.6 * 0.2])
    assert not len(apply_soft_voting(detections[:0]))


def test_consensus_ranks_a_box_with_votes_above_an_isolated_one():
    boxes = torch.tensor([[50.0, 50, 60, 60], *[[0, 0, 10, 10]] * 3])
    candidates = Detections(boxes, torch.tensor([0.9, 0.8, 0.8, 0.8]), torch.zeros(4, dtype=torch.int64))
    voted = apply_score_voting(candidates[:2], candidates, consensus=1.0).select_top()
    torch.testing.assert_close(voted.scores, torch.tensor([0.8 * 3 / 4, 0.9 / 2]))
    torch.testing.assert_close(voted.boxes, boxes[[1, 0]])


@pytest.mark.parametrize("max_count", [1, 5, 30, 500])
def test_nms_with_max_count_returns_a_prefix_of_full_nms(max_count):
    rng = torch.Generator().manual_seed(max_count)
    corners = torch.rand(400, 2, generator=rng) * 30
    scores, labels = torch.randint(20, (400,), generator=rng) / 20, torch.arange(400) % 2  # with many ties
    actual = Detections(torch.cat([corners, corners + 20], 1), scores, labels)
    assert torch.equal(apply_class_nms(actual, 0.5, max_count), apply_class_nms(actual, 0.5)[:max_count])


@pytest.mark.parametrize(
    "device",
    [
        "cpu",
        pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")),
    ],
)
@pytest.mark.parametrize("voting", [False, True])
@pytest.mark.parametrize("seed", range(4))
def test_batched_postprocessing_matches_per_image_postprocessing(seed, voting, device):
    generator = torch.Generator().manual_seed(seed)
    corners = torch.rand(4, 60, 2, generator=generator) * 60 - 10
    boxes = torch.cat([corners, corners + 25], 2).to(device)
    logits = torch.randn(4, 60, 3, generator=generator) + torch.tensor([0, -20, -6, -4])[:, None, None]
    predictions, grid = Predictions(logits.to(device), boxes), Grid([(6, 10)], [8])
    image_size, head = torch.tensor([[40, 64]] * 4, device=device), Head()
    config = DetectConfig(voting=voting)
    batch = postprocess_predictions(grid, predictions, image_size, head, config, 30)
    assert len(batch[0]) == 30 and len(batch[1]) == 0 and 0 < len(batch[2]) < 30
    every_pair = boxes.repeat_interleave(3, 1), predictions.logits.sigmoid().flatten(1)
    labels = torch.arange(3, device=device).repeat(4, 60)
    for actual, (candidates, _) in zip(
        batch, filter_candidates(*every_pair, labels, image_size, 0.01), strict=True
    ):
        expected = suppress_duplicates(candidates, None, head, config, 30)
        torch.testing.assert_close(vars(actual[:]), vars(expected[:]))
        torch.testing.assert_close(vars(actual.candidates.select_top()), vars(candidates.select_top()))
