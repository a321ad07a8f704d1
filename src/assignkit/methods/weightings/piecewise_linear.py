"""Exact evaluation of a ReLU network of one input on millions of values, from a few hundred evaluations.

Between two knots, where a pre-activation changes its sign, the output and its parameter gradient are linear.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from assignkit.ops.gather import gather_rows
from assignkit.ops.primitives import find_indices, sort_rows

KNOTS_PER_LAYER = 512  # The static capacity on the Triton backend. A layer of 64 units has about 100 knots.


class LinearSegments(NamedTuple):
    """The (S,) minimum, maximum, mean and number of the values in each linear segment, in ascending order."""

    low: Tensor
    high: Tensor
    mean: Tensor
    size: Tensor

    def interpolate_function(self, values: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
        """Return (M,) `function` at the (M,) `values` of the segments, from its values at their endpoints."""
        segment = torch.bucketize(values, self.high).clamp_(max=len(self.high) - 1)
        tables = self.low, (self.high - self.low).clamp_(min=1e-30), function(self.low), function(self.high)
        low, width, start, end = (gather_rows(table, segment) for table in tables)
        return start.lerp(end, ((values - low) / width).clamp_(0, 1))


@torch.no_grad()
def find_segments(values: Tensor, network: Callable[[Tensor], list[Tensor]], depth: int) -> LinearSegments:
    """Group the finite elements of the (M,) `values` by the linear segments of `network`.

    `network` maps (K,) inputs to a list that starts with `depth` pre-activations of shape (K, U).
    """
    values = sort_rows(torch.nn.functional.pad(values, (0, 1), value=torch.inf))
    count = (values < torch.inf).sum(0, keepdim=True)
    knots = torch.cat([values[:1], values[count - 1]]).nan_to_num_(0, 0)
    for layer in range(depth):  # Each layer is linear between the knots of the previous ones.
        outputs = network(knots)[layer]
        before, after = outputs[:-1].flatten(), outputs[1:].flatten()
        index = find_indices((before > 0) != (after > 0), KNOTS_PER_LAYER)
        interval, fraction = index // outputs.shape[1], (before / (before - after))[index].nan_to_num_(0)
        knots = sort_rows(torch.cat([knots, knots[interval].lerp(knots[interval + 1], fraction.clamp(0, 1))]))
    stop = torch.searchsorted(values, knots, right=True).minimum(count)
    size = stop.diff(prepend=stop.new_zeros(1))
    low, high = values[stop - size], values[stop - 1]
    # The values ascend, so the running sum before a segment is small relative to the segment's values.
    mean = (values.cumsum(0)[stop - 1].diff(prepend=values.new_zeros(1)) / size).clamp_(low, high)
    return LinearSegments(low.nan_to_num_(0, 0), high.nan_to_num_(0, 0), mean.nan_to_num_(0, 0), size.float())
