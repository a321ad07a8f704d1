"""Traces elementwise PyTorch into a graph of scalar operations.

A `SymbolicTensor` stands for the values of one pair: a scalar, or a short last axis such as a box's coordinates.
That axis is unrolled, so indexing and reductions over it generate no operation.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np
import torch

from assignkit.errors import InputError

COMPARISONS = ("gt", "ge", "lt", "le", "eq", "ne")
LOGICAL_OPERATIONS = ("and", "or", "xor", "not")


class Node(NamedTuple):
    """A scalar operation. `operands` are indices of earlier nodes; `argument` is a constant or an input's address."""

    operation: str
    operands: tuple[int, ...]
    is_bool: bool
    argument: Any = None


class Graph:
    """Nodes in evaluation order, without duplicates. All values are float32 or bool."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self._indices: dict[Node, int] = {}

    def add_node(self, node: Node) -> int:
        if node not in self._indices:
            self._indices[node] = len(self.nodes)
            self.nodes.append(node)
        return self._indices[node]

    def add_operation(self, operation: str, *operands: int) -> int:
        """Add an operation, converting its operands to the types that it takes."""
        is_bool = [self.nodes[operand].is_bool for operand in operands]
        if operation == "where":
            expected = [True, *[is_bool[1] and is_bool[2]] * 2]
        else:
            expected = [operation in LOGICAL_OPERATIONS] * len(operands)
        converted = tuple(
            operand
            if actual == target
            else self.add_node(Node("bool" if target else "float", (operand,), target))
            for operand, actual, target in zip(operands, is_bool, expected, strict=True)
        )
        return self.add_node(Node(operation, converted, operation in COMPARISONS or expected[-1]))

    def add_input(self, input_index: int, shape: tuple[int, ...], is_bool: bool) -> SymbolicTensor:
        indices = [
            self.add_node(Node("load", (), is_bool, (input_index, index))) for index in np.ndindex(shape)
        ]
        return SymbolicTensor(self, np.array(indices).reshape(shape))

    def to_symbolic(self, value: Any) -> SymbolicTensor:
        """Return `value`, a symbolic tensor or Python numbers, as a symbolic tensor."""
        if isinstance(value, SymbolicTensor):
            return value
        if isinstance(value, torch.Tensor):
            raise InputError(
                f"A score function uses a tensor of shape {tuple(value.shape)} that is not one of its inputs. "
                "Pass it as PerObject, PerPrior, PerClass or PerPair, or use a Python number."
            )
        values = np.asarray(value)
        indices = [self.add_node(Node("constant", (), False, repr(float(x)))) for x in values.flat]
        constant = SymbolicTensor(self, np.array(indices).reshape(values.shape))
        return _apply_operation("ne", constant, 0) if values.dtype == bool else constant


class SymbolicTensor:
    """Node indices in an array, which shares memory with its views as a tensor does."""

    dtype = torch.float32

    def __init__(self, graph: Graph, indices: np.ndarray) -> None:
        self.graph, self.indices = graph, indices

    @property
    def shape(self) -> tuple[int, ...]:
        return self.indices.shape

    def __getitem__(self, index: Any) -> SymbolicTensor:
        if not isinstance(index, tuple) or index[0] is not Ellipsis:
            raise InputError(
                f"A score function may index only the last axis, as in box[..., 0], got {index!r}."
            )
        return SymbolicTensor(self.graph, self.indices[index])

    def __bool__(self) -> bool:
        raise InputError("A score function cannot branch on a tensor value. Use torch.where.")

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("__"):
            raise AttributeError(name)
        return partial(_call_operator, name, self)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = (
            function.__name__.strip("_") if function.__name__.startswith("__") else function.__name__,
            dict(kwargs or {}),
        )
        if kwargs.pop("inplace", False):
            name += "_"
        if name == "where":  # The function takes the condition first, and the method takes it second.
            args = (args[1], args[0], *args[2:])
        return _call_operator(name, *args, **kwargs)


def _call_operator(name: str, *args: Any, **kwargs: Any) -> Any:
    implementation = OPERATORS.get(name.removesuffix("_"))
    if implementation is None:
        raise InputError(
            f"A score function calls the operator {name!r}, which the Triton backend does not support. "
            f"It supports: {', '.join(sorted(OPERATORS))}."
        )
    result = implementation(*args, **kwargs)
    if name.endswith("_"):
        args[0].indices[...] = result.indices
        return args[0]
    return result


def _apply_operation(operation: str, *operands: Any) -> SymbolicTensor:
    graph = next(x.graph for x in operands if isinstance(x, SymbolicTensor))
    elements = np.broadcast(*(graph.to_symbolic(x).indices for x in operands))
    indices = [graph.add_operation(operation, *map(int, element)) for element in elements]
    return SymbolicTensor(graph, np.array(indices).reshape(elements.shape))


def _trace_where(x: Any, condition: Any, other: Any) -> SymbolicTensor:
    return _apply_operation("where", condition, x, other)


def _scale_operand(x: Any, factor: float) -> Any:
    return x if factor == 1 else x * factor


def _trace_clamp(x: Any, min: Any = None, max: Any = None) -> SymbolicTensor:
    x = x if min is None else _trace_where(min, x < min, x)
    return x if max is None else _trace_where(max, x > max, x)


def _trace_power(x: Any, exponent: Any) -> Any:
    if isinstance(exponent, SymbolicTensor):
        power = _apply_operation(
            "mul", exponent, x.log() if isinstance(x, SymbolicTensor) else math.log(x)
        ).exp()
        return _trace_where(power, (exponent != 0) | (x != 0), 1) if isinstance(x, SymbolicTensor) else power
    if exponent in (0.5, -0.5):
        return x.sqrt() if exponent > 0 else x.rsqrt()
    if exponent == round(exponent) and abs(exponent) <= 8:
        product = reduce(operator.mul, [x] * abs(int(exponent))) if exponent else _fill_like(x, 1)
        return product.reciprocal() if exponent < 0 else product.clone()
    return _apply_operation("pow", x, exponent)


def _fill_like(x: SymbolicTensor, value: float) -> SymbolicTensor:
    return x.graph.to_symbolic(np.full(x.shape, value))


def _replace_non_finite(x: Any, nan: float = 0.0, posinf: Any = None, neginf: Any = None) -> SymbolicTensor:
    largest = torch.finfo(torch.float32).max
    finite = _trace_where(largest if posinf is None else posinf, x == math.inf, x)
    return _trace_where(
        nan, x != x, _trace_where(-largest if neginf is None else neginf, x == -math.inf, finite)
    )


def _convert_dtype(x: Any, dtype: torch.dtype) -> SymbolicTensor:
    if dtype not in (torch.float32, torch.float16, torch.bfloat16, torch.bool):
        raise InputError(f"A score function computes in float32 and bool, got a conversion to {dtype}.")
    if dtype == torch.float32 and not any(x.graph.nodes[index].is_bool for index in x.indices.flat):
        return x
    return x != 0 if dtype == torch.bool else _apply_operation(str(dtype).removeprefix("torch."), x)


def _check_last_axis(dim: int) -> None:
    if dim != -1:
        raise InputError(f"A score function may use only the last axis, dim=-1, got dim={dim}.")


def _unbind_last_axis(x: SymbolicTensor, dim: int = 0) -> tuple[SymbolicTensor, ...]:
    _check_last_axis(dim)
    return tuple(x[..., index] for index in range(x.shape[-1]))


def _chunk_last_axis(x: SymbolicTensor, chunks: int, dim: int = 0) -> tuple[SymbolicTensor, ...]:
    _check_last_axis(dim)
    return tuple(SymbolicTensor(x.graph, part) for part in np.split(x.indices, chunks, -1))


def _join_last_axis(
    join: Callable[..., np.ndarray], tensors: Sequence[SymbolicTensor], dim: int = 0
) -> SymbolicTensor:
    _check_last_axis(dim)
    return SymbolicTensor(tensors[0].graph, join([x.indices for x in tensors], -1))


def _reduce_last_axis(
    operation: str, x: SymbolicTensor, dim: int = 0, keepdim: bool = False
) -> SymbolicTensor:
    result = reduce(partial(_apply_operation, operation), _unbind_last_axis(x, dim))
    return result[..., None] if keepdim else result


_UNARY = ("neg", "abs", "exp", "exp2", "log", "log1p", "sqrt", "sigmoid", "softplus", "atan", "sin", "cos")
_REDUCTIONS = {"sum": "add", "prod": "mul", "amax": "maximum", "amin": "minimum", "all": "and", "any": "or"}

OPERATORS: dict[str, Callable[..., Any]] = {
    **{
        name: partial(_apply_operation, name)
        for name in (*_UNARY, *COMPARISONS, "floor", "mul", "div", "minimum", "maximum", "detach")
    },
    **{f"logical_{name}": partial(_apply_operation, name) for name in LOGICAL_OPERATIONS},
    **{name: partial(_reduce_last_axis, operation) for name, operation in _REDUCTIONS.items()},
    "add": lambda x, other, alpha=1: _apply_operation("add", x, _scale_operand(other, alpha)),
    "sub": lambda x, other, alpha=1: _apply_operation("sub", x, _scale_operand(other, alpha)),
    "addcmul": lambda x, a, b, value=1: x + _scale_operand(a, value) * b,
    "addcdiv": lambda x, a, b, value=1: x + _scale_operand(a, value) / b,
    "lerp": lambda x, end, weight: x + (end - x) * weight,
    "square": lambda x: x * x,
    "pow": _trace_power,
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / x.sqrt(),
    "hypot": lambda x, y: (x * x + y * y).sqrt(),
    "log_sigmoid": lambda x: -(-x).softplus(),
    "ceil": lambda x: -(-x).floor(),
    "relu": lambda x: _trace_where(0, x <= 0, x),
    "clamp": _trace_clamp,
    "clamp_min": lambda x, min: _trace_clamp(x, min=min),
    "clamp_max": lambda x, max: _trace_clamp(x, max=max),
    "tanh": lambda x: 2 * (2 * x).sigmoid() - 1,
    "where": _trace_where,
    "masked_fill": lambda x, mask, value: _trace_where(value, mask, x),
    "nan_to_num": _replace_non_finite,
    "isfinite": lambda x: x.abs() < math.inf,
    "mean": lambda x, dim=0, keepdim=False: x.sum(dim, keepdim) / x.shape[-1],
    "float": lambda x: _convert_dtype(x, torch.float32),
    "to": _convert_dtype,
    "clone": lambda x: SymbolicTensor(x.graph, x.indices.copy()),
    "full_like": _fill_like,
    "zeros_like": lambda x: _fill_like(x, 0),
    "ones_like": lambda x: _fill_like(x, 1),
    "new_tensor": lambda x, values: x.graph.to_symbolic(values),
    "broadcast_tensors": lambda *tensors: tuple(
        SymbolicTensor(tensors[0].graph, x) for x in np.broadcast_arrays(*(x.indices for x in tensors))
    ),
    "unbind": _unbind_last_axis,
    "chunk": _chunk_last_axis,
    "cat": partial(_join_last_axis, np.concatenate),
    "stack": partial(_join_last_axis, np.stack),
}


def _add_python_operators() -> None:
    names = {
        "truediv": "div",
        "invert": "logical_not",
        **{name: f"logical_{name}" for name in ("and", "or", "xor")},
    }
    for method in (*COMPARISONS, "neg", "abs", "add", "sub", "mul", "pow", *names):
        name = names.get(method, method)
        setattr(SymbolicTensor, f"__{method}__", lambda *args, name=name: _call_operator(name, *args))
        if method not in (*COMPARISONS, "neg", "abs", "invert"):
            setattr(SymbolicTensor, f"__r{method}__", lambda x, y, name=name: _call_operator(name, y, x))
            setattr(
                SymbolicTensor, f"__i{method}__", lambda x, y, name=name: _call_operator(f"{name}_", x, y)
            )


_add_python_operators()
