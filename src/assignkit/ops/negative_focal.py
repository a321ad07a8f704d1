"""The focal loss of a negative, scale * z^gamma * -ln(1 - z), and its gradients, as an elementwise function."""

import math

import torch
from torch import Tensor

LINEAR_LOGIT = 40.0  # Above this logit, the loss is linear in it.
MAX_LOGIT = 80.0  # Up to this logit, exp fits in float32.
ABOVE_ONE = 1 + torch.finfo(torch.float32).eps


def compute_negative_terms(
    logit: Tensor, objectness: Tensor | None, scale: Tensor, gamma: float, grad_gamma: float
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return the loss and its gradients with respect to `logit` and `objectness`.

    Here z = sigmoid(logit) * sigmoid(objectness). If `objectness` is None, its factor is 1 and its gradient None.

    `logit` is overwritten with its gradient. The computation uses the odds r = z / (1 - z), which keep their precision
    for logits of any magnitude. `grad_gamma` is `gamma`, or 0 to treat z^gamma as a constant.
    """
    excess = (logit if objectness is None else logit.minimum(objectness)).sub(LINEAR_LOGIT).relu_()
    odds = logit.sub_(excess).clamp_(max=MAX_LOGIT).mul_(math.log2(math.e)).exp2_()
    odds_plus_one = odds + 1
    if objectness is None:
        z = odds / odds_plus_one
    else:
        no_object = (excess - objectness).sigmoid_()
        divisor = (odds * no_object).add_(1)
        z = odds.mul_(objectness.sigmoid()) / odds_plus_one
        odds.div_(divisor)
    # Two upper bounds on -ln(1 - z) = ln(1 + r): the logarithm is tight for large r, and the trapezoid rule for small
    # r. Their minimum is within 2e-5 of log1p, which is many times slower on some processors.
    loss = (odds + ABOVE_ONE).log_().minimum(z.lerp(odds, 0.5))
    focal_weight = z.pow_(gamma).mul_(scale)
    grad_log_z = odds.add_(loss, alpha=grad_gamma).mul_(focal_weight)
    grad_objectness = None if objectness is None else no_object.mul_(grad_log_z)
    return loss.add_(excess).mul_(focal_weight), grad_log_z.div_(odds_plus_one), grad_objectness


def scale_probability(logit: Tensor, weight: Tensor) -> Tensor:
    """Return the logit of weight * sigmoid(logit)."""
    return (weight / logit.neg().exp_().add_(1 - weight)).log_()


def compute_scaling_derivative(logit: Tensor, scaled_logit: Tensor) -> Tensor:
    """Return the derivative of `scale_probability` with respect to `logit`, given its result `scaled_logit`."""
    return scaled_logit.clamp(max=MAX_LOGIT).exp_().add_(1) / logit.clamp(max=MAX_LOGIT).exp_().add_(1)
