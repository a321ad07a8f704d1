"""The loss of every (prior, class) as a negative, with its value and gradient from a single pass."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from assignkit.ops.backend import get_backend
from assignkit.ops.negative_focal import compute_scaling_derivative, scale_probability
from assignkit.structures import Negatives


def compute_negative_loss(
    logits: Tensor,
    scale: Tensor,
    *,
    objectness: Tensor | None = None,
    negatives: Negatives | None = None,
    gather_indices: Tensor | None = None,
    gamma: float = 2.0,
    detach_focal_weight: bool = False,
    per_prior: bool = False,
) -> tuple[Tensor, Tensor]:
    """Sum scale * z^gamma * -ln(1 - z), for z = weight * sigmoid(logit) * sigmoid(objectness).

    It is accurate for logits of any magnitude and dtype, and stores nothing but the gradient.

    Args:
        logits: (B, N, C).
        scale: A scalar or (B, N), without gradient: the term's weight divided by its normalizer.
        objectness: (B, N) logits.
        negatives: The weights that are not 1. A positive has weight 0.
        gather_indices: (P,) indices into the flattened `logits` that the caller needs for its own terms. Gathering
            them here avoids a second dense gradient.
        detach_focal_weight: Treat z^gamma as a constant.
        per_prior: Sum over the classes only.

    Returns:
        The loss, a scalar or (B, N); and the (P,) gathered logits in float32.
    """
    indices = logits.new_empty(0, dtype=torch.int64) if gather_indices is None else gather_indices
    backend = get_backend(
        logits.device
    )  # On CUDA, backward runs in a thread that does not see `use_backend`.
    evaluate = partial(
        _evaluate_loss, backend, negatives, (gamma, 0.0 if detach_focal_weight else gamma, per_prior)
    )
    return _NegativeLoss.apply(logits, objectness, scale.detach(), indices, evaluate, backend.read_condition)


class _NegativeLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, Tensor]:
        *tensors, ctx.evaluate, ctx.read_condition = arguments
        ctx.save_for_backward(*tensors)
        loss, gathered, *ctx.gradients = ctx.evaluate(*tensors)
        return loss, gathered

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_loss: Tensor, grad_gathered: Tensor) -> tuple[Tensor | None, ...]:
        _, objectness, _, indices = tensors = ctx.saved_tensors
        # The stored gradient is returned without a copy, so a second backward computes it again.
        (grad_logits, grad_objectness), ctx.gradients = ctx.gradients or ctx.evaluate(*tensors)[2:], None
        if grad_loss.dim() or ctx.read_condition(grad_loss == 1) is not True:
            grad_logits.mul_(grad_loss[..., None])
        grad_logits.view(-1).index_add_(0, indices, grad_gathered)
        return grad_logits, None if objectness is None else grad_objectness * grad_loss, *[None] * 4


def _evaluate_loss(
    backend: Any,
    negatives: Negatives | None,
    options: tuple[float, float, bool],
    logits: Tensor,
    objectness: Tensor | None,
    scale: Tensor,
    indices: Tensor,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the loss, the gathered logits, and the gradients of the logits and of the objectness."""
    shape, buffer = (
        logits.shape[:2],
        logits.to(torch.float32, copy=True, memory_format=torch.contiguous_format),
    )
    flat, entry = buffer.view(-1), negatives and negatives.entry
    gathered, dense_weight = (
        flat.index_select(0, indices),
        [negatives.weight] if negatives and entry is None else [],
    )
    if negatives is not None and entry is not None:
        original = flat.index_select(0, entry)
        flat.scatter_reduce_(0, entry, scale_probability(original, negatives.weight), "amin")
        derivative = compute_scaling_derivative(original, flat.index_select(0, entry))
    columns = (
        None if objectness is None else objectness.float().reshape(-1, 1),
        scale.float().expand(shape).reshape(-1, 1),
    )
    # The backend overwrites the (B * N, C) logits with their gradient.
    loss, grad_objectness = backend.compute_negative_focal(
        buffer.flatten(0, 1), *columns, *options, *dense_weight
    )
    if entry is not None:
        flat.scatter_(0, entry, flat.index_select(0, entry).mul_(derivative))
    return loss.view(shape if options[2] else ()), gathered, buffer, grad_objectness.view(shape)
