"""The negative focal loss in chunks, with a series expansion for small scores on a CPU.

Every function takes (M, C) float32 logits and overwrites them with their gradient. `objectness` and
`scale` are (M, 1). They return the loss, which is (M,) if `per_prior`, and the gradient of the objectness.
"""

import torch
from torch import Tensor

from assignkit.ops.backends.torch.compaction import get_chunk_rows
from assignkit.ops.negative_focal import compute_negative_terms

MAX_SERIES_SCORE = 0.07  # up to this z, the series is within 2e-5 of the logarithm
ONE, TWO = torch.tensor([1.0, 2.0], dtype=torch.float32, device="cpu")


def _compute_exact(
    logits: Tensor, objectness: Tensor | None, scale: Tensor, gamma: float, grad_gamma: float, per_prior: bool
) -> tuple[Tensor, Tensor]:
    loss, _, grad_objectness = compute_negative_terms(logits, objectness, scale, gamma, grad_gamma)
    grad_objectness = (
        torch.zeros_like(scale) if grad_objectness is None else grad_objectness.sum(1, keepdim=True)
    )
    return loss.sum(1 if per_prior else None), grad_objectness


def _compute_series(
    x: Tensor,
    objectness: Tensor | None,
    scale: Tensor,
    gamma: float,
    grad_gamma: float,
    per_prior: bool,
    scratch: Tensor,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Use a series for z up to `MAX_SERIES_SCORE` (nearly all entries), as the logarithm takes half the CPU time.

    The other entries count as 0, and their flat indices and logits are returned too. `scratch` is (3, M, C).
    """
    p, z, half_loss = scratch
    torch.sigmoid(x, out=p)
    z = p if objectness is None else torch.mul(p, objectness.sigmoid(), out=z)
    large = torch.from_numpy((z.view(-1).numpy() > MAX_SERIES_SCORE).nonzero()[0])
    if 4 * len(large) > x.numel():
        return *_compute_exact(x, objectness, scale, gamma, grad_gamma, per_prior), large[:0], x.new_empty(0)
    large_logits = x.view(-1).index_select(0, large)
    z.view(-1).index_fill_(0, large, 0)
    power = torch.pow(z, gamma + 1, out=x).mul_(scale)
    torch.addcmul(z, z, z, value=1 / 6, out=half_loss)
    torch.sub(TWO, half_loss, out=half_loss)  # 2 z / -ln(1 - z) = 2 - z - z^2 / 6 - ...
    value = 2 * torch.div(power, half_loss, out=half_loss).sum(1 if per_prior else None)
    one_minus_z = torch.sub(ONE, z, out=z)
    if objectness is None:
        power.addcmul_(half_loss, one_minus_z, value=2 * grad_gamma)
        return value, torch.zeros_like(scale), large, large_logits
    grad_log_z = power.div_(one_minus_z).add_(half_loss, alpha=2 * grad_gamma)
    grad_objectness = grad_log_z.sum(1, keepdim=True).mul_(objectness.neg().sigmoid_())
    grad_log_z.addcmul_(grad_log_z, p, value=-1)
    return value, grad_objectness, large, large_logits


def _compute_chunks(
    logits: Tensor, objectness: Tensor | None, scale: Tensor, gamma: float, grad_gamma: float, per_prior: bool
) -> tuple[Tensor, Tensor]:
    classes = logits.shape[1]
    step = get_chunk_rows(logits, classes)
    spans = [slice(start, start + step) for start in range(0, max(1, len(logits)), step)]
    chunks = [(logits[rows], None if objectness is None else objectness[rows], scale[rows]) for rows in spans]
    if not logits.is_cpu:
        losses, gradients = zip(
            *(_compute_exact(*chunk, gamma, grad_gamma, per_prior) for chunk in chunks), strict=True
        )
        return torch.cat(losses) if per_prior else torch.stack(losses).sum(), torch.cat(gradients)

    scratch = logits.new_empty(3, *chunks[0][0].shape)
    results = (
        _compute_series(*chunk, gamma, grad_gamma, per_prior, scratch[:, : len(chunk[0])]) for chunk in chunks
    )
    losses, gradients, indices, large_logits = zip(*results, strict=True)
    entry = torch.cat([index + rows.start * classes for index, rows in zip(indices, spans, strict=True)])
    row, x = entry // classes, torch.cat(large_logits)
    loss, grad_large = _compute_exact(
        x[:, None], None if objectness is None else objectness[row], scale[row], gamma, grad_gamma, per_prior
    )
    logits.view(-1).scatter_(0, entry, x)
    grad_objectness = torch.cat(gradients)
    grad_objectness.view(-1).index_add_(0, row, grad_large.view(-1))
    if per_prior:
        return torch.cat(losses).index_add_(0, row, loss), grad_objectness
    return torch.stack(losses).sum() + loss, grad_objectness


# As an operator, the pass is one node to tracers and profilers, for any number of chunks.
torch.library.define(
    "assignkit::negative_focal",
    "(Tensor(a!) logits, Tensor? objectness, Tensor scale, float gamma, float grad_gamma, bool per_prior)"
    " -> (Tensor, Tensor)",
)
torch.library.impl("assignkit::negative_focal", "default", _compute_chunks)
compute_negative_focal = torch.ops.assignkit.negative_focal
