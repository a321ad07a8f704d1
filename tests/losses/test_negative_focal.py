"""The one-pass negative loss, against autograd on the formula in float64."""

from unittest.mock import patch

import pytest
import torch
from hypothesis import given, strategies as st
from torch.nn.functional import logsigmoid

from assignkit.losses import compute_negative_loss
from assignkit.ops.backends.torch import compaction
from assignkit.structures import Negatives
from tests.strategies import quick_settings


def compute_dense_loss(logits, objectness, weight, scale, gamma):
    factors = [logits.double()] + (
        [] if objectness is None else [objectness.double()[..., None].expand_as(logits)]
    )
    z = weight.double() * sum(map(logsigmoid, factors)).exp()
    complement = (-factors[0]).sigmoid()  # 1 - p * o, without cancellation
    complement = (
        complement if objectness is None else complement + factors[0].sigmoid() * (-factors[1]).sigmoid()
    )
    log = torch.where(z < 0.5, (-z.clamp(max=0.5)).log1p(), (1 - weight.double() + weight * complement).log())
    return -(scale[..., None] * z**gamma * log).sum()


@quick_settings
@given(
    seed=st.integers(0, 1000),
    center=st.sampled_from([-12, -4.6, 0, 30]),
    spread=st.sampled_from([0.01, 1, 5, 60]),
    gamma=st.sampled_from([0.0, 1.5, 2.0]),
    with_objectness=st.booleans(),
    chunk_size=st.sampled_from([64, 1 << 18]),
)
def test_value_and_gradients(seed, center, spread, gamma, with_objectness, chunk_size):
    generator = torch.Generator().manual_seed(seed)
    logits = (center + spread * torch.randn(2, 50, 7, generator=generator)).requires_grad_()
    objectness = (center / 2 + spread * torch.randn(2, 50, generator=generator)).requires_grad_()
    leaves, objectness = ([logits, objectness], objectness) if with_objectness else ([logits], None)
    scale = torch.rand(2, 50, generator=generator).round() * 0.3
    entry, entry_weight = (
        torch.randint(700, (80,), generator=generator),
        torch.randint(3, (80,), generator=generator) / 2,
    )
    weight = torch.ones(700).scatter_reduce_(0, entry, entry_weight, "amin").view_as(logits)

    with patch.object(compaction, "CPU_CHUNK_SIZE", chunk_size):
        settings = {"objectness": objectness, "negatives": Negatives(entry, entry_weight), "gamma": gamma}
        loss, gathered = compute_negative_loss(logits, scale, gather_indices=entry, **settings)
    expected = compute_dense_loss(logits, objectness, weight, scale, gamma)
    assert loss.item() == pytest.approx(expected.item(), rel=5e-5, abs=1e-30)
    assert torch.equal(gathered, logits.flatten()[entry])
    for actual, reference in zip(
        torch.autograd.grad(3 * loss, leaves), torch.autograd.grad(3 * expected, leaves), strict=True
    ):
        torch.testing.assert_close(
            actual, reference, rtol=1e-4, atol=1e-6 * reference.abs().max().item() + 1e-30
        )


def test_gathered_logits_add_their_gradient_in_a_second_backward():
    logits = torch.linspace(-6, 2, 12).view(1, 4, 3).requires_grad_()
    loss, gathered = compute_negative_loss(logits, torch.tensor(1.0), gather_indices=torch.tensor([5, 5, 0]))
    (loss_gradient,) = torch.autograd.grad(loss, logits, retain_graph=True)
    (total_gradient,) = torch.autograd.grad(loss + gathered.sum(), logits)
    torch.testing.assert_close(
        (total_gradient - loss_gradient).flatten(), torch.tensor([5, 5, 0]).bincount(minlength=12).float()
    )
