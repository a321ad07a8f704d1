"""Removal of padding, and the steps for which a CPU uses NumPy or chunks that fit its cache."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from assignkit.structures import Objects, Pairs

CPU_CHUNK_SIZE = 1 << 18  # values for each thread
DEVICE_CHUNK_SIZE = 1 << 24  # values; on other devices, chunks only bound the memory

read_condition = bool


def get_chunk_rows(tensor: Tensor, width: int) -> int:
    """Return how many rows of `width` values make one chunk on the device of `tensor`."""
    chunk_size = CPU_CHUNK_SIZE * torch.get_num_threads() if tensor.is_cpu else DEVICE_CHUNK_SIZE
    return max(1, chunk_size // max(1, width))


def find_indices(mask: Tensor, capacity: int | None = None) -> Tensor:
    if mask.is_cpu:  # NumPy skips runs of False, and is several times faster.
        return torch.from_numpy(mask.numpy().ravel().nonzero()[0])
    return mask.flatten().nonzero().squeeze(1)


def sort_rows(values: Tensor, k: int | None = None) -> Tensor:
    """Return the `k` lowest values of the last axis, or all, in ascending order."""
    if not values.is_cpu:
        return values.sort().values[..., :k]
    array = values.contiguous().numpy()  # NumPy's sort is vectorized.
    if k is not None and array.shape[-1] > max(256, 2 * k):
        array = np.partition(array, k)[..., :k]
    return torch.from_numpy(np.sort(array)[..., :k])


def filter_pairs(pairs: Pairs, keep: Tensor | None, *values: Tensor) -> tuple[Any, ...]:
    if keep is None and not pairs.is_padded:
        return pairs.flatten(), *(x.flatten() for x in values)
    index = find_indices(pairs.mask if keep is None else pairs.restrict(keep).mask)
    return pairs.take(index), *(x.flatten().index_select(0, index) for x in values)


def prune_pairs(pairs: Pairs, find_required: Callable[[], Tensor]) -> Pairs:
    return filter_pairs(pairs, find_required())[0]


def concatenate_chunks(chunks: list[tuple[Any, ...]]) -> tuple[Any, ...]:
    """Concatenate one or more results of `filter_pairs`."""
    pairs, *values = zip(*chunks, strict=True)
    return chunks[0] if len(chunks) == 1 else (Pairs.concatenate(pairs), *map(torch.cat, values))


def get_object_rows(objects: Objects) -> Tensor | None:
    return (
        objects.assignable_rows
        if objects.capacity is None
        else torch.arange(sum(objects.counts), device=objects.boxes.device)
    )
