"""Traversal of the autograd graph, which shows how the layers of any architecture are connected."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor


def find_upstream_nodes(outputs: Sequence[Tensor]) -> set[Any]:
    """Return the autograd nodes that `outputs` depend on."""
    stack: list[Any] = [output.grad_fn for output in outputs]
    visited = set()
    while stack:
        node = stack.pop()
        if node is not None and node not in visited:
            visited.add(node)
            stack += [parent for parent, _ in node.next_functions]
    return visited


def find_upstream_parameters(outputs: Sequence[Tensor]) -> set[Tensor]:
    """Return the parameters that `outputs` depend on."""
    return {node.variable for node in find_upstream_nodes(outputs) if hasattr(node, "variable")}
