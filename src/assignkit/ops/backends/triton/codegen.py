"""Generates the Triton source of a traced graph, and of its reverse-mode derivative.

A generated function takes `inputs`, a flat tuple of each tensor followed by its encoded strides, and the in-bounds
indices `image`, `owner`, `prior` and `pair`, which broadcast against each other.
"""

from collections.abc import Collection, Sequence
from itertools import accumulate
from typing import NamedTuple

from assignkit.ops.backends.triton.tracing import Graph, Node

_TIE_WEIGHT = "tl.where({0} == {1}, 0.5 * {grad}, tl.where(%s, {grad}, 0.0))"

# Each operation's expression, then the gradient of each differentiable operand. `div_rn` and `sqrt_rn` round as a
# CPU does, so equal IoUs are equal on both backends.
TEMPLATES: dict[str, tuple[str | None, ...]] = {
    "add": ("{0} + {1}", "{grad}", "{grad}"),
    "sub": ("{0} - {1}", "{grad}", "-{grad}"),
    "mul": ("{0} * {1}", "{grad} * {1}", "{grad} * {0}"),
    "div": ("tl.div_rn({0}, {1})", "{grad} / {1}", "-{grad} * ({result} / {1})"),
    "pow": ("tl.exp(tl.log({0}) * {1})", "{grad} * {1} * tl.exp(tl.log({0}) * ({1} - 1.0))"),
    "minimum": (
        "tl.minimum({0}, {1}, tl.PropagateNan.ALL)",
        _TIE_WEIGHT % "{0} < {1}",
        _TIE_WEIGHT % "{1} < {0}",
    ),
    "maximum": (
        "tl.maximum({0}, {1}, tl.PropagateNan.ALL)",
        _TIE_WEIGHT % "{0} > {1}",
        _TIE_WEIGHT % "{1} > {0}",
    ),
    "where": ("tl.where({0}, {1}, {2})", None, "tl.where({0}, {grad}, 0.0)", "tl.where({0}, 0.0, {grad})"),
    "neg": ("-{0}", "-{grad}"),
    "abs": ("tl.abs({0})", "tl.where({0} == 0.0, 0.0, tl.where({0} < 0.0, -{grad}, {grad}))"),
    "exp": ("tl.exp({0})", "{grad} * {result}"),
    "exp2": ("tl.exp2({0})", "{grad} * {result} * 0.6931471805599453"),
    "log": ("tl.log({0})", "{grad} / {0}"),
    "log1p": ("log1p({0})", "{grad} / ({0} + 1.0)"),
    "sqrt": ("tl.sqrt_rn({0})", "0.5 * {grad} / {result}"),
    "sigmoid": ("sigmoid({0})", "{grad} * {result} * (1.0 - {result})"),
    "softplus": ("tl.where({0} < 0.0, 0.0, {0}) + log1p(tl.exp(-tl.abs({0})))", "{grad} * sigmoid({0})"),
    "atan": ("atan({0})", "{grad} / ({0} * {0} + 1.0)"),
    "sin": ("tl.sin({0})", "{grad} * tl.cos({0})"),
    "cos": ("tl.cos({0})", "-{grad} * tl.sin({0})"),
    "floor": ("tl.floor({0})",),
    "detach": ("{0}",),
    "bool": ("{0} != 0.0",),
    "float": ("tl.where({0}, 1.0, 0.0)",),
    "float32": ("{0}", "{grad}"),
    "float16": ("{0}.to(tl.float16).to(tl.float32)", "{grad}"),
    "bfloat16": ("{0}.to(tl.bfloat16).to(tl.float32)", "{grad}"),
    "gt": ("{0} > {1}",),
    "ge": ("{0} >= {1}",),
    "lt": ("{0} < {1}",),
    "le": ("{0} <= {1}",),
    "eq": ("{0} == {1}",),
    "ne": ("tl.where({0} == {1}, false, true)",),  # Triton's != is False for NaN.
    "and": ("{0} & {1}",),
    "or": ("{0} | {1}",),
    "xor": ("{0} ^ {1}",),
    "not": ("~{0}",),
}


class InputLayout(NamedTuple):
    """How a tensor is indexed: the names of the indices of its leading axes, and the shape of the remaining axes."""

    axes: tuple[str, ...]
    shape: tuple[int, ...] = ()


def encode_stride(stride: int) -> int:
    """Return an odd number above 1. Triton would compile again for a stride of 1 or a multiple of 16."""
    return 2 * stride + 3


def generate_forward(graph: Graph, layouts: Sequence[InputLayout], outputs: Sequence[int]) -> str:
    """Return the parameters and body of a function that returns the tuple of the nodes `outputs`."""
    lines = [
        *_generate_values(graph, layouts, outputs),
        f"return ({''.join(f'v{index}, ' for index in outputs)})",
    ]
    return _format_function("inputs, image, owner, prior, pair", lines)


def generate_backward(
    graph: Graph, layouts: Sequence[InputLayout], outputs: Sequence[int], differentiable: Collection[int]
) -> str:
    """Return the parameters and body of a function that adds the gradients of the inputs `differentiable`.

    `grad_inputs` has the form of `inputs`. `grad_outputs` has one row of `pair_count` values for each output.
    """
    requires_grad: list[bool] = []
    for node in graph.nodes:
        is_leaf = node.operation == "load" and node.argument[0] in differentiable
        requires_grad.append(is_leaf or any(requires_grad[operand] for operand, _ in _get_derivatives(node)))

    lines, terms = _generate_values(graph, layouts, outputs), [list[str]() for _ in graph.nodes]
    lines += [line for index in differentiable for line in _generate_pointer("grad_inputs", layouts, index)]
    for row, index in enumerate(outputs):
        terms[index].append(f"tl.load(grad_outputs + {row} * pair_count + pair)")
    for index, node in reversed(list(enumerate(graph.nodes))):
        if not (requires_grad[index] and terms[index]):
            continue
        lines.append(f"g{index} = {' + '.join(f'({term})' for term in terms[index])}")
        if node.operation == "load":
            address = _format_address("grad_inputs", *node.argument)
            lines.append(f"tl.atomic_add({address}, g{index}, mask, sem='relaxed')")
        for operand, template in _get_derivatives(node):
            names = [f"v{x}" for x in node.operands]
            terms[operand].append(template.format(*names, grad=f"g{index}", result=f"v{index}"))
    return _format_function(
        "inputs, grad_inputs, grad_outputs, pair_count, image, owner, prior, pair, mask", lines
    )


def _get_derivatives(node: Node) -> list[tuple[int, str]]:
    templates = TEMPLATES[node.operation][1:] if node.operands and not node.is_bool else ()
    return [
        (operand, template) for operand, template in zip(node.operands, templates, strict=False) if template
    ]


def _generate_values(graph: Graph, layouts: Sequence[InputLayout], outputs: Sequence[int]) -> list[str]:
    """Return the statements that compute the nodes on which `outputs` depend."""
    lines, required = ["true, false = tl.full((), 1, tl.int1), tl.full((), 0, tl.int1)"], set(outputs)
    for index, node in reversed(list(enumerate(graph.nodes))):
        required.update(node.operands if index in required else ())
    for index in reversed(range(len(layouts))):  # The labels are the last input if they index another input.
        lines += _generate_pointer("inputs", layouts, index)
    for index, node in ((index, graph.nodes[index]) for index in sorted(required)):
        if node.operation == "constant":
            expression = f"tl.full((), float('{node.argument}'), tl.float32)"
        elif node.operation == "load":
            value = f"tl.load({_format_address('inputs', *node.argument)})"
            expression = f"{value} != 0" if node.is_bool else f"{value}.to(tl.float32)"
        else:
            expression = str(TEMPLATES[node.operation][0]).format(*(f"v{x}" for x in node.operands))
        # The interpreter broadcasts a scalar comparison in its operands' dtype. The compiler removes this select.
        lines.append(
            f"v{index} = tl.where({expression}, true, false)" if node.is_bool else f"v{index} = {expression}"
        )
    return lines


def _generate_pointer(name: str, layouts: Sequence[InputLayout], input_index: int) -> list[str]:
    """Return the statements that compute the address of an input at the pair, and the strides of its other axes."""
    start = [0, *accumulate(1 + len(axes) + len(shape) for axes, shape in layouts)][input_index]
    axes, shape = layouts[input_index]
    strides = [f"({name}[{start + i}] // 2 - 1)" for i in range(1, 1 + len(axes) + len(shape))]
    indices = [f"tl.load(inputs_{len(layouts) - 1})" if axis == "label" else axis for axis in axes]
    address = " + ".join(
        [f"{name}[{start}]", *(f"{i} * {x}" for i, x in zip(indices, strides, strict=False))]
    )
    element_strides = (f"{name}_{input_index}_{i} = {x}" for i, x in enumerate(strides[len(axes) :]))
    return [f"{name}_{input_index} = {address}", *element_strides]


def _format_address(name: str, input_index: int, element: tuple[int, ...]) -> str:
    pointer = f"{name}_{input_index}"
    return " + ".join(
        [pointer, *(f"{index} * {pointer}_{axis}" for axis, index in enumerate(element) if index)]
    )


def _format_function(parameters: str, lines: Sequence[str]) -> str:
    return "\n    ".join([f"({parameters}):", *lines]) + "\n"
