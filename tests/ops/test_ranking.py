"""Reductions, top-k selection and conflicts, against plain loops."""

from functools import partial

import torch
from hypothesis import given, strategies as st

import assignkit as ak
from assignkit import ops
from assignkit.ops import segment
from assignkit.ops.backends.torch.expansion import iterate_chunks
from assignkit.ops.backends.torch.sorting import select_group_topk
from assignkit.ops.ranking import encode_scores
from tests.strategies import quick_settings, scenes, select_lowest, to_pair_mask


@st.composite
def grouped_values(draw):
    """Values with many ties, in ascending groups of which some are empty."""
    generator = torch.Generator().manual_seed(draw(st.integers(0, 10_000)))
    count, size = draw(st.sampled_from([0, 1, 20, 5000])), draw(st.integers(1, 6))
    values = torch.randn(count, generator=generator).mul(draw(st.sampled_from([1, 100]))).round() / 4
    return values, torch.randint(size, (count,), generator=generator).sort().values, size + 1


@quick_settings
@given(grouped_values())
def test_segment_reductions_match_loops(case):
    values, group, size = case
    functions = [
        (segment.segment_sum, torch.sum),
        (segment.segment_max, torch.max),
        (segment.segment_min, torch.min),
    ]
    for function, reduce in [*functions, (segment.segment_logsumexp, lambda x: x.logsumexp(0))]:
        expected = [reduce(values[group == i]) if (group == i).any() else 0.0 for i in range(size)]
        torch.testing.assert_close(
            function(values, group, size), torch.tensor(expected), rtol=1e-5, atol=1e-5
        )


def test_logsumexp_of_a_single_value_has_its_gradient():
    values = torch.tensor([-200.0, 1.0, 1.0], requires_grad=True)
    segment.segment_logsumexp(values, torch.tensor([0, 2, 2]), 3).sum().backward()
    assert values.grad.tolist() == [1, 0.5, 0.5]


@quick_settings
@given(grouped_values(), st.sampled_from([1, 3, 10]))
def test_group_topk_and_ranks_break_ties_by_index(case, k):
    values, group, size = case
    index, scores = select_group_topk(torch.arange(len(values)), values, group, k, slice(0, size))
    rank = ops.segment_rank(values, group, size)
    assert torch.equal(ops.segment_rank(values.double(), group << 40), rank)
    for i in range(size):
        expected = sorted((group == i).nonzero().flatten().tolist(), key=(-values).tolist().__getitem__)
        assert index[i][scores[i] > -torch.inf].tolist() == expected[:k]
        assert rank[expected].tolist() == list(range(len(expected)))


def test_encoded_scores_keep_the_order_of_floats():
    values = torch.tensor([-torch.inf, -1e30, -1.0, -1e-45, 0.0, 1e-45, 1.0, 1.0000001, torch.inf])
    assert (encode_scores(values).diff() > 0).all()
    assert encode_scores(torch.tensor([-0.0, torch.nan])).tolist() == encode_scores(values[[4, 0]]).tolist()


def test_masked_mean_and_std():
    values = torch.tensor([[0.1, 0.1, 0.1, 0], [1.0, 2.0, 6.0, 0], [5.0, 0, 0, 0]])
    mean, std = ops.compute_masked_mean_std(values, ak.Pairs(*torch.zeros(3, 3, 4).long(), values > 0))
    assert torch.equal(mean.flatten(), torch.tensor([0.1, 3.0, 5.0]))
    torch.testing.assert_close(std.flatten(), torch.tensor([0, 7**0.5, 0]))


def compute_coarse_score(pair):
    return pair.class_logit.floor()


@quick_settings
@given(scenes(), st.sampled_from([1, 4]), st.booleans())
def test_topk_and_conflicts_match_dense_matrices(scene, k, has_upper_bound):
    objects, nearby = scene.objects, ops.Candidates(scene, partial(ops.compute_center_window, radius=2.5))
    table = scene.predictions.logits[objects.image, :, objects.labels].floor()
    upper_bound = (lambda pair: pair.class_logit) if has_upper_bound else None
    selected, score = ops.topk_per_object(nearby, compute_coarse_score, k, upper_bound=upper_bound)
    is_selected = to_pair_mask(scene, selected)
    assert torch.equal(
        is_selected,
        select_lowest(-table, to_pair_mask(scene, *(x for _, x in iterate_chunks(nearby))), k),
    )

    is_same_image, rows = objects.image[:, None] == objects.image, torch.arange(len(objects))[:, None]
    best_selecting = table.where(is_selected & is_same_image[..., None], -torch.inf).argmax(1)
    (resolved,) = ops.resolve_conflicts(scene, selected, score)
    assert torch.equal(to_pair_mask(scene, resolved), is_selected & (best_selecting == rows))

    selection_count = is_same_image.float() @ is_selected.float()
    is_best = table.where(is_same_image[..., None], -torch.inf).argmax(1) == rows
    reassigned = ops.reassign_conflicts(ops.Candidates(scene), selected, compute_coarse_score)
    assert torch.equal(to_pair_mask(scene, reassigned), is_best.where(selection_count > 1, is_selected))
