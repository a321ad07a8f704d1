"""Each primitive on both backends, against dense matrices."""

from functools import partial

import pytest
import torch
from torch.nn.functional import logsigmoid, softplus

import assignkit as ak
from assignkit import ops
from assignkit.ops import get_object_box
from tests.kernels.backend import KERNEL_DEVICE, use_kernels
from tests.scenes import make_scene, map_outputs, move_scene


@pytest.fixture(params=["torch", "triton"])
def backend(request):
    with use_kernels() if request.param == "triton" else ops.use_backend("torch"):
        yield


def create_scene(seed=1, layout="plain"):
    scene = make_scene(seed, layout, "integer", "high", "random", counts=(3, 0, 2))
    return move_scene(ak.create_assigner("tal").prepare_scene(scene), KERNEL_DEVICE)


def compute_coarse_score(pair):
    """Rounded, so that many scores are equal."""
    return pair.class_logit.floor()


def compute_dense_scores(scene, *, inside):
    """Return (G, N) `compute_coarse_score`, with -inf outside the candidates."""
    objects = scene.objects
    mask = scene.valid[objects.image]
    if inside:
        mask &= ops.is_inside_box(scene.grid.points, objects.boxes[:, None])
    return scene.predictions.logits[objects.image, :, objects.labels].floor().where(mask, -torch.inf)


@pytest.mark.parametrize("per_level", [False, True])
@pytest.mark.parametrize("window", [get_object_box, None])
def test_topk_breaks_ties_by_prior_index(backend, window, per_level):
    scene, k = create_scene(layout="anchors" if per_level else "plain"), 5
    pairs, scores = ops.topk_per_object(
        ops.Candidates(scene, window), compute_coarse_score, k, per_level=per_level
    )
    dense, sizes = compute_dense_scores(scene, inside=window is not None), scene.grid.sizes
    expected_priors, expected_scores, start = [], [], 0
    for level in dense.split(sizes if per_level else sum(sizes), 1):
        values, index = level.sort(dim=1, descending=True, stable=True)
        expected_scores.append(values[:, :k])
        expected_priors.append(index[:, :k] + start)
        start += level.shape[1]
    mask = torch.cat(expected_scores, 1) > -torch.inf
    assert torch.equal(pairs.mask, mask)
    assert torch.equal(pairs.prior[mask], torch.cat(expected_priors, 1)[mask])
    assert torch.equal(scores, torch.cat(expected_scores, 1).where(mask, 0))


@pytest.mark.parametrize("window", [get_object_box, None])
def test_best_object_breaks_ties_by_object_index(backend, window):
    scene = create_scene()
    pairs, pair_scores = ops.best_object_per_prior(ops.Candidates(scene, window), compute_coarse_score)
    slot = pairs.slot[pairs.mask]
    owner = slot.new_full(scene.shape, -1).put_(slot, pairs.owner[pairs.mask])
    scores = pair_scores.new_full(scene.shape, -torch.inf).put_(slot, pair_scores[pairs.mask])
    dense = compute_dense_scores(scene, inside=window is not None)
    for image in range(3):
        expected, index = dense.where((scene.objects.image == image)[:, None], -torch.inf).cpu().max(0)
        assert torch.equal(scores[image].cpu(), expected)
        assert torch.equal(owner[image].cpu(), index.where(expected > -torch.inf, -1))


@pytest.mark.parametrize("layout", ["uneven", "anchors"])
def test_expansion_lists_each_inside_pair_once(backend, layout):
    scene = create_scene(layout=layout)
    ((_, pairs),) = ops.expand_candidates(ops.Candidates(scene, get_object_box))
    expected = compute_dense_scores(scene, inside=True) > -torch.inf
    assert torch.equal(torch.stack([pairs.owner, pairs.prior], 1)[pairs.mask], expected.nonzero())
    marked = ops.mark_priors(ops.Candidates(scene, get_object_box))
    assert torch.equal(marked.flatten().nonzero()[:, 0], pairs.slot[pairs.mask].unique())


def test_expansion_clips_windows_to_the_box(backend):
    scene = create_scene()
    ((_, pairs),) = ops.expand_candidates(
        ops.Candidates(scene, partial(ops.compute_center_window, radius=99))
    )
    assert pairs.mask.sum() == (compute_dense_scores(scene, inside=True) > -torch.inf).sum()


def apply_public_scores(pair):
    logit, iou = pair.class_logit, pair.predicted_iou
    box_loss = ops.compute_smooth_l1(ops.compute_delta_errors(pair, (1, 1, 1, 1)), 0.1).sum(-1)
    class_terms = (
        ops.compute_probability(logit)
        + ops.compute_focal_gain(logit, gamma=1.5)
        + ops.compute_focal_cost(pair)
    )
    return class_terms + box_loss + ops.compute_giou_loss(pair) + ops.compute_power(iou, 0.8) + iou.log()


def test_public_scores_have_finite_gradients_beside_padding(backend):
    scene = map_outputs(create_scene(), lambda x: x.requires_grad_())
    pairs, iou = ops.topk_per_object(
        ops.Candidates(scene, get_object_box), ops.get_predicted_iou, 12, threshold=0.0
    )
    assert not iou.requires_grad
    assert not pairs.mask.all()
    total = ops.evaluate_pairs(scene, pairs, apply_public_scores).sum()
    for gradient in torch.autograd.grad(total, [scene.predictions.logits, scene.predictions.boxes]):
        assert gradient.isfinite().all()
        assert gradient.any()


def apply_every_operator(pair, weight):
    x, box, y = pair.class_logit, pair.predicted_box / 100, pair.objectness
    positive, is_low = x.abs() + 0.5, x < y
    logical = (is_low & (x >= 0)) | ((x <= 1) ^ ~(y > 0)) | (x == y) | (x != x) | x.isfinite().logical_not()
    in_place = x.clone().mul_(weight).sub_(y, alpha=2).clamp_(-1, 1)
    return (
        x.exp2()
        + positive.log()
        + positive.log1p()
        + positive.sqrt()
        + positive.rsqrt()
        + positive.reciprocal(),
        x.sigmoid() + softplus(x) + logsigmoid(x) + (3 * x).atan() + x.sin() + x.cos() + x.floor() + x.ceil(),
        positive**1.7 + x**3 + positive**-2 + 2**x + torch.hypot(x, y) + x.square().exp().log() + x.relu(),
        x.addcmul(y, weight, value=2)
        + x.addcdiv(y, positive)
        + x.lerp(y, 0.3)
        + x.minimum(y) * x.maximum(y.detach()),
        torch.where(logical, -x, y) + x.masked_fill(is_low, 3) + is_low.float() + x.nan_to_num() + in_place,
        box.sum(-1) + box.prod(-1) + box.amax(-1) - box.amin(-1) + box.mean(-1) + x.to(torch.float32),
        (box > 0.5).all(-1) * x
        + (box > 0.5).any(-1)
        + torch.full_like(x, 2)
        + torch.ones_like(x)
        + torch.zeros_like(x),
        (torch.cat(box.chunk(2, -1)[::-1], -1) * box.new_tensor([1, 2, 3, 4])).sum(-1),
        x.tanh() + x.clamp_min(0.1) + x.clamp_max(0.2) + positive**y,
        torch.stack(box.unbind(-1)[1:], -1)[..., 1] + ops.ciou(pair.object_box, pair.predicted_box),
    )


def test_operator_table_matches_torch_in_value_and_gradient():
    scene = map_outputs(create_scene(), lambda x: x.requires_grad_())
    weight = torch.linspace(0.5, 1.5, 5, device=scene.device).requires_grad_()
    index = torch.arange(200, device=scene.device)
    pairs, results = ak.Pairs.from_indices(scene, index % 5, index * 2, index % 7 > 0), []
    leaves = [scene.predictions.logits, scene.predictions.boxes, scene.predictions.objectness, weight]
    for context in (use_kernels(), ops.use_backend("torch")):
        with context:
            values = ops.evaluate_pairs(scene, pairs, apply_every_operator, weight=ops.PerObject(weight))
        results.append([*values, *torch.autograd.grad(sum(values).sum(), leaves)])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda pair: pair.class_logit.erf(), "operator 'erf'"),
        (lambda pair: pair.object_box.sum(0), "dim=0"),
        (lambda pair: pair.class_logit if pair.class_logit > 0 else 0, "torch.where"),
        (lambda pair: pair.class_logit * torch.ones(5), "PerObject"),
    ],
)
def test_unsupported_score_function_raises_input_error(function, message):
    with pytest.raises(ak.InputError, match=message):
        ops.topk_per_object(ops.Candidates(move_scene(create_scene(), "meta")), function, 3)


def test_backend_selection():
    assert [ops.get_backend_name(device) for device in ("cpu", "mps", "meta")] == ["torch", "torch", "triton"]
    with ops.use_backend("torch"):
        assert ops.get_backend_name("meta") == "torch"
    with pytest.raises(ak.InputError, match="triton"), ops.use_backend("trition"):
        pass
