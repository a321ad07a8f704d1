"""Indexing of tables at pairs."""

import torch
from torch import Tensor

from assignkit.structures import Pairs, Scene


def gather_rows(table: Tensor, index: Tensor) -> Tensor:
    """Return `table[index]` for an (M,) or (M, D) table, with each of the D columns contiguous.

    An axis along which `index` is expanded has size 1 in the result, and broadcasts.
    """
    if index.dim() == 1 == table.dim():
        return table.index_select(0, index)
    if index.dim() == 2 and 0 in (strides := index.stride()):
        index = index[:, :1] if strides[1] == 0 else index[:1]
    flat_index = index if index.dim() == 1 else index.flatten()
    if table.dim() == 1:
        return table.index_select(0, flat_index).view(index.shape)
    if table.stride(0) == 1:
        columns = table.T.index_select(1, flat_index)
    elif table.shape[0] <= flat_index.shape[0]:
        columns = torch.stack(table.unbind(1)).index_select(1, flat_index)
    else:
        columns = torch.stack(table.index_select(0, flat_index).unbind(1))
    return columns.T if index.dim() == 1 else columns.T.view(*index.shape, table.shape[1])


def get_logit_indices(scene: Scene, pairs: Pairs) -> Tensor:
    """Return each pair's index in the flattened (B, N, C) logits: its prior, and its object's class."""
    labels = gather_rows(scene.objects.labels, pairs.owner)
    return labels.add(pairs.slot, alpha=scene.predicted.logits.shape[2])
