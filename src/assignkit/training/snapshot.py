"""A copy of many tensors that is taken and restored in a few kernels."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor


def view_flat(tensor: Tensor) -> Tensor:
    """Return a 1-d view of a dense `tensor` in memory order, which `flatten` would copy if channels-last."""
    return tensor.as_strided((tensor.numel(),), (1,))


def copy_from_flat(flat: Tensor, views: Sequence[Tensor]) -> None:
    """Copy consecutive ranges of `flat` into the 1-d `views`: the inverse of `torch.cat(views)`."""
    torch._foreach_copy_(list(views), flat.split([len(view) for view in views]))


class Snapshot:
    """The values that dense `tensors` have at construction."""

    @torch.no_grad()
    def __init__(self, tensors: Iterable[Tensor]) -> None:
        groups: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
        for tensor in tensors:
            groups.setdefault((tensor.device, tensor.dtype), []).append(view_flat(tensor))
        self._groups = [(views, torch.cat(views)) for views in groups.values()]

    @torch.no_grad()
    def restore(self, unless: Tensor | None = None) -> None:
        """Write the values back, except if the 0-d bool tensor `unless` is True. It does not synchronize."""
        for views, saved in self._groups:
            copy_from_flat(saved if unless is None else torch.cat(views).where(unless, saved), views)
