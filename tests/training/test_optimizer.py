import pytest
import torch
from torch import nn

from assignkit.runs.config import OptimConfig
from assignkit.runs.device import select_dtype
from assignkit.training.muon import Muon, orthogonalize_matrices
from assignkit.training.optimizer import WeightEma, compute_schedule, create_optimizers
from tests.run_helpers import create_untrained_run


def orthogonalize_one(matrix):
    """Orthogonalize `matrix` in a batch with others, which must not affect it."""
    return orthogonalize_matrices([torch.ones(16, 20), matrix, torch.eye(5)])[1]


@pytest.mark.parametrize("shape", [(16, 90), (90, 16), (24, 24)])
def test_orthogonalization_matches_reference_iteration(shape):
    matrices = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    expected = matrices.double() / matrices.norm(dim=(-2, -1), keepdim=True)
    for _ in range(5):
        gram = expected @ expected.mT
        expected = 3.4445 * expected + (-4.7750 * gram + 2.0315 * gram @ gram) @ expected
    torch.testing.assert_close(orthogonalize_one(matrices), expected.float(), atol=2e-3, rtol=0)
    assert not orthogonalize_one(torch.zeros(shape)).any()


def test_orthogonalization_is_bounded_for_low_rank_gradient():
    generator = torch.Generator().manual_seed(0)
    low_rank = torch.randn(48, 2, generator=generator) @ torch.randn(2, 960, generator=generator)
    assert torch.linalg.svdvals(orthogonalize_one(low_rank)).max() < 1.3


def test_muon_orthogonalizes_marked_groups_and_uses_adamw_for_others():
    kernel, bias, expected_bias = (
        nn.Parameter(torch.zeros(4, 9, 2, 2)),
        nn.Parameter(torch.ones(3)),
        nn.Parameter(torch.ones(3)),
    )
    groups = [
        {"params": [kernel], "lr": 1.0, "orthogonal": True},
        {"params": [bias], "lr": 0.1, "weight_decay": 0.2},
    ]
    muon, adamw = (
        Muon(groups, momentum=0.9),
        torch.optim.AdamW([expected_bias], 0.1, (0.9, 0.99), weight_decay=0.2),
    )
    kernel.grad = torch.randn(kernel.shape, generator=torch.Generator().manual_seed(0))
    bias.grad, expected_bias.grad = torch.arange(3.0), torch.arange(3.0)
    muon.step(), adamw.step()
    torch.testing.assert_close(bias, expected_bias)
    assert (kernel * kernel.grad).sum() < 0
    values = torch.linalg.svdvals(kernel.detach().flatten(1)) / (0.2 * 36**0.5)
    assert values.min() > 0.65 and values.max() < 1.25


def test_learning_rate_schedules():
    linear, steps = OptimConfig(warmup_steps=9), OptimConfig(warmup_steps=999, schedule="steps")
    assert [
        compute_schedule(linear, *points).lr_factor for points in [(0, 0), (9, 0.01), (500, 0.75)]
    ] == pytest.approx([0.1, 0.99, 0.25])
    points = [(0, 0), (59_000, 59 / 90), (60_000, 60 / 90), (80_000, 80 / 90), (10, 0.1)]
    assert [compute_schedule(steps, *x).lr_factor for x in points] == pytest.approx([0.001, 1, 0.1, 0.01, 1])


def test_parameter_groups_have_expected_learning_rate_and_decay():
    run = create_untrained_run({"network.pretrained": True, "optim.lr": 1.0})
    config = run.config
    (optimizer,) = create_optimizers(config, run.model, run.loss).values()
    groups = {p: g for g in optimizer.param_groups for p in g["params"]}
    assert groups.keys() == {p for p in run.create_module_dict().parameters() if p.requires_grad}
    prior = groups[run.loss.center_prior.sigma]
    assert (prior["peak_lr"], prior["weight_decay"], prior["orthogonal"]) == (
        config.optim.method_lr,
        0,
        False,
    )
    assert {groups[p]["peak_lr"] for p in run.model.backbone.parameters() if p in groups} == {
        config.optim.backbone_lr
    }
    assert not any(groups[p]["orthogonal"] for p in run.model.output_layers.parameters())
    assert not any(group["weight_decay"] for p, group in groups.items() if p.ndim == 1)


@pytest.mark.parametrize("convert", [float, torch.tensor])
def test_ema_decay_ramps_up(convert):
    model = nn.Linear(1, 1, bias=False)
    ema = WeightEma(model)
    for step, value, expected in [(0, 4.0, 4.0), (20, 8.0, 6.0), (10_000, 16.0, 7.0)]:
        nn.init.constant_(model.weight, value)
        weight = compute_schedule(OptimConfig(average=0.9), step, 0).ema_weight
        ema.update(convert(weight))
        assert ema.model.weight.item() == pytest.approx(expected)


@pytest.mark.parametrize(("is_native", "dtype"), [(True, torch.bfloat16), (False, torch.float32)])
def test_auto_precision_selects_bfloat16_only_if_native(monkeypatch, is_native, dtype):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: is_native)
    assert select_dtype("auto", torch.device("cpu")) == dtype


@pytest.mark.parametrize("shape", [(96, 400), (400, 96)])
def test_muon_orthogonalizes_a_large_matrix_in_blocks(shape):
    weight = nn.Parameter(torch.zeros(shape))
    weight.grad = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    Muon([{"params": [weight], "lr": 1.0, "orthogonal": True}], momentum=0.9).step()
    wide, gradient = (x if shape[0] == 96 else x.T for x in (weight.detach(), weight.grad))
    torch.testing.assert_close(wide[48:], -4 * orthogonalize_one(gradient[48:]), atol=1e-3, rtol=0)


@pytest.mark.parametrize("seed", range(5))
def test_padding_does_not_change_orthogonalization(seed):
    generator = torch.Generator().manual_seed(seed)
    shapes = torch.randint(2, 300, (8, 2), generator=generator).tolist()
    matrices = [torch.randn(shape, generator=generator) for shape in [*shapes, (96, 96)]]
    torch.testing.assert_close(
        orthogonalize_matrices(matrices, pad=True), orthogonalize_matrices(matrices), atol=2e-3, rtol=0
    )
