"""Muon (Jordan et al., 2024): orthogonalized momentum for hidden weight matrices; AdamW for all other parameters."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)  # from the paper
_BLOCK_ROWS = 48
_MIN_PADDED_WIDTH = 128
_ADAMW_UPDATE_RMS = 0.2  # Scaling to the typical AdamW update lets both use one learning rate.


def compute_orthogonalizers(grams: Tensor, iterations: int = 5) -> Tensor:
    """Given the (count, m, m) Gram matrices X X^T, return the symmetric P for which P X has singular values near 1.

    Every Newton-Schulz iteration multiplies X by a polynomial of its Gram matrix, so no iteration needs X.
    """
    a, b, c = _NEWTON_SCHULZ_COEFFICIENTS
    square_norm = grams.diagonal(dim1=-2, dim2=-1).sum(-1).clamp_(min=1e-24)[..., None, None]
    grams, product = grams / square_norm, None
    for remaining in reversed(range(iterations)):
        factor = torch.baddbmm(grams, grams, grams, beta=b, alpha=c)
        factor.diagonal(dim1=-2, dim2=-1).add_(a)
        product = factor if product is None else factor @ product
        if remaining:
            grams = factor @ grams @ factor
    assert product is not None
    return product * square_norm.rsqrt_()


def _view_blocks(matrix: Tensor) -> Tensor:
    """Return a (count, m, n) view of `matrix` as equal blocks of m <= 48 rows. A tall matrix is transposed first."""
    wide = matrix.T if matrix.shape[0] > matrix.shape[1] else matrix
    rows = len(wide)
    count = next(count for count in range(-(-rows // _BLOCK_ROWS), rows + 1) if rows % count == 0)
    return wide.unflatten(0, (count, -1))


def _stack_blocks(blocks: Sequence[Tensor], height: int, width: int) -> Tensor:
    """Concatenate (count, m, n) tensors, padded with zeros to (count, `height`, `width`)."""
    stacked = blocks[0].new_zeros(sum(map(len, blocks)), height, width)
    for target, block in zip(stacked.split(list(map(len, blocks))), blocks, strict=True):
        target[:, : block.shape[1], : block.shape[2]] = block
    return stacked


def orthogonalize_matrices(matrices: Sequence[Tensor], *, pad: bool = False) -> list[Tensor]:
    """Return each of the 2-d `matrices` with its blocks, as split by `_view_blocks`, orthogonalized.

    Orthogonalizing whole matrices would take a third of a training step on a CPU. Blocks of equal height share one
    batched Newton-Schulz iteration.

    Args:
        pad: Zero-pad the blocks to one height and a few widths, and multiply blocks of equal width in one batch.
            That gives the same result with more arithmetic in fewer kernels.
    """
    blocks, results = list(map(_view_blocks, matrices)), list(matrices)
    buckets: dict[int, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
    for index, (_, height, width) in enumerate(block.shape for block in blocks):
        if pad:
            height, width = _BLOCK_ROWS, max(_MIN_PADDED_WIDTH, 1 << (width - 1).bit_length())
        buckets[height][width if pad else index].append(index)  # Unpadded, each matrix is its own bucket.
    for height, by_width in buckets.items():
        stacks = [
            _stack_blocks([blocks[i] for i in indices], height, width) if pad else blocks[indices[0]]
            for width, indices in by_width.items()
        ]
        factors = compute_orthogonalizers(torch.cat([stack @ stack.mT for stack in stacks]))
        for indices, stack, factor in zip(
            by_width.values(), stacks, factors.split(list(map(len, stacks))), strict=True
        ):
            # The product keeps the memory layout of `stack`, because a transposing pass is slow on a CPU.
            products = factor @ stack if stack.is_contiguous() else (stack.mT @ factor).mT
            for index, padded in zip(indices, products.split([len(blocks[i]) for i in indices]), strict=True):
                product = padded[:, : blocks[index].shape[1], : blocks[index].shape[2]]
                is_tall = matrices[index].shape[0] > matrices[index].shape[1]
                results[index] = product.permute(2, 0, 1).flatten(1) if is_tall else product.flatten(0, 1)
    return results


class Muon(torch.optim.Optimizer):
    """Groups marked `orthogonal` take Muon's update, the others AdamW's. Weight decay is decoupled in both.

    On a CPU without native bfloat16, a step of timm's or PyTorch's Muon takes 13 times as long on the default model
    (benchmarks/optimizers.py). They orthogonalize whole matrices, one at a time, in bfloat16.

    Args:
        fused: Minimize kernel launches and keep all state on the device. A group's `lr` may then be a tensor.
    """

    def __init__(self, groups: Iterable[dict[str, Any]], *, momentum: float, fused: bool = False) -> None:
        super().__init__(
            groups, {"momentum": momentum, "weight_decay": 0.0, "orthogonal": False, "fused": fused}
        )

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        matrices: list[tuple[Tensor, Tensor, Tensor]] = []  # parameter, update direction, learning rate
        for group in self.param_groups:
            parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
            if parameters and group["orthogonal"]:
                lr = torch.as_tensor(group["lr"], device=parameters[0].device)
                torch._foreach_mul_(parameters, 1 - group["lr"] * group["weight_decay"])
                directions = self._update_momentum(parameters, group["momentum"])
                matrices += [(*pair, lr) for pair in zip(parameters, directions, strict=True)]
            elif parameters:
                self._step_adamw(parameters, group)
        # Channels last is how convolutions are stored, and the order of the columns does not matter.
        flattened = [direction.movedim(1, -1).flatten(1) for _, direction, _ in matrices]
        updates = orthogonalize_matrices(flattened, pad=self.defaults["fused"])
        for (parameter, _, lr), update in zip(matrices, updates, strict=True):
            weights = parameter.movedim(1, -1)
            weights.addcmul_(
                update.reshape(weights.shape), lr, value=-_ADAMW_UPDATE_RMS * max(update.shape) ** 0.5
            )

    def _get_state(self, name: str, parameters: list[Any]) -> list[Tensor]:
        for parameter in parameters:
            if name not in self.state[parameter]:
                device = parameter.device if self.defaults["fused"] else "cpu"
                initial = torch.zeros((), device=device) if name == "step" else torch.zeros_like(parameter)
                self.state[parameter][name] = initial
        return [self.state[parameter][name] for parameter in parameters]

    def _update_momentum(self, parameters: list[Any], momentum: float) -> Sequence[Tensor]:
        """Update the momentum buffers, and return the Nesterov directions."""
        gradients = [parameter.grad for parameter in parameters]
        averages = self._get_state("average", parameters)
        torch._foreach_lerp_(averages, gradients, 1 - momentum)
        return torch._foreach_lerp(gradients, averages, momentum)

    def _step_adamw(self, parameters: list[Any], group: dict[str, Any]) -> None:
        adamw(
            parameters,
            [parameter.grad for parameter in parameters],
            self._get_state("average", parameters),
            self._get_state("square", parameters),
            [],
            self._get_state("step", parameters),
            foreach=not group["fused"],
            fused=group["fused"],
            amsgrad=False,
            beta1=group["momentum"],
            beta2=0.99,
            lr=group["lr"],
            weight_decay=group["weight_decay"],
            eps=1e-8,
            maximize=False,
        )
