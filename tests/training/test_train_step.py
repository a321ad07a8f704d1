from copy import deepcopy

import pytest
import torch
from torch import nn

import assignkit as ak
from assignkit.data.loader import Batch
from assignkit.runs.device import create_accelerator
from assignkit.training.loss_scaler import LossScaler
from assignkit.training.optimizer import compute_schedule
from assignkit.training.train_step import TrainStep
from tests.run_helpers import create_untrained_run
from tests.tiny import TINY

LEARNING_RATE = 0.125


class LossWithOptimizer(ak.Loss):
    """Its parameter always has the gradient `slope`, and its buffer accumulates the loss."""

    def __init__(self, method):
        super().__init__(method, 2)
        self.value, self.slope = nn.Parameter(torch.zeros(())), 2.0
        self.register_buffer("seen", torch.zeros(()))

    def create_optimizer(self):
        return torch.optim.SGD(self.parameters(), LEARNING_RATE, momentum=0.5)

    def compute_terms(self, scene):
        terms = super().compute_terms(scene) | {"own": self.slope * self.value}
        self.seen += sum(terms.values()).detach()
        self.report = {"value": self.value.detach().clone(), "undefined": torch.tensor(torch.nan)}
        return terms


def create_train_step(**settings):
    run = create_untrained_run({"method": "atss"} | settings)
    config = run.config
    return (
        TrainStep(config, run.model, LossWithOptimizer(run.method.assigner), create_accelerator("cpu")),
        config,
        run.model,
    )


def create_batch():
    images = torch.randint(256, (2, 3, 64, 64), generator=torch.Generator().manual_seed(0)).byte()
    objects = ak.Objects(torch.tensor([[8.0, 8, 40, 50]]), torch.tensor([1]), torch.tensor([0]), 2)
    return Batch(images, torch.full((2, 2), 64), objects)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_loss_optimizer_follows_schedule_from_its_own_learning_rate(precision):
    train_step, config, _ = create_train_step(precision=precision)
    step_metrics = next(
        filter(None, (train_step.run(create_batch(), 3, 0.5).read() for _ in range(20)))
    )  # float16 skips steps until its loss scale fits
    assert train_step.loss.value.item() == pytest.approx(
        -2 * LEARNING_RATE * compute_schedule(config.optim, 3, 0.5).lr_factor
    )
    assert step_metrics.metric_sums["report.value"] == (0, 1)


def test_loss_optimizer_gradient_does_not_affect_model_clipping():
    models = []
    for slope in (1.0, 1e6):
        train_step, _, model = create_train_step(**{"optim.name": "sgd"})
        train_step.loss.slope = slope
        train_step.run(create_batch(), 0, 0.5)
        models.append(model.state_dict())
    torch.testing.assert_close(*models, rtol=0, atol=0)


def test_skipped_step_changes_no_parameter_or_loss_buffer():
    train_step, _, model = create_train_step()
    train_step.run(create_batch(), 0, 0.5)
    before = deepcopy([train_step.loss.state_dict(), list(model.parameters())])
    train_step.loss.slope = torch.inf
    assert train_step.run(create_batch(), 1, 0.5).read() is None
    torch.testing.assert_close(
        [train_step.loss.state_dict(), list(model.parameters())], before, rtol=0, atol=0
    )


def test_both_optimizers_resume_and_statistics_change_no_weight():
    first, second = create_train_step()[0], create_train_step()[0]
    first.run(create_batch(), 0, 0.5)
    second.load_state_dict(deepcopy(first.state_dict()))
    assert "assign.positives" in first.run(create_batch(), 1, 0.6, with_statistics=True).read().metric_sums
    assert "assign.positives" not in second.run(create_batch(), 1, 0.6).read().metric_sums
    torch.testing.assert_close(*(x.state_dict()["objective"] for x in (first, second)), rtol=0, atol=0)


def test_batch_size_one_with_1x1_feature_map_raises_input_error(shapes, tmp_path):
    settings = TINY | {"batch_size": 1, "size": 32}
    with pytest.raises(ak.InputError, match="batch_size"):
        ak.train(shapes, tmp_path, steps=1, quiet=True, **settings)


def test_loss_scaler_matches_grad_scaler():
    actual, expected = LossScaler(torch.device("cpu"), 3), torch.amp.GradScaler("cpu", growth_interval=3)
    parameter = nn.Parameter(torch.zeros(()))
    optimizer = torch.optim.SGD([parameter], 0.0)
    for is_finite in torch.rand(60, generator=torch.Generator().manual_seed(0)) < 0.75:
        parameter.grad = expected.scale(1 / is_finite.float())
        expected.unscale_(optimizer)
        expected.update()
        actual.update(is_finite)
        assert actual.state_dict().items() <= expected.state_dict().items()
    restored = LossScaler(torch.device("cpu"))
    restored.load_state_dict(expected.state_dict())
    assert restored.state_dict() == actual.state_dict()
