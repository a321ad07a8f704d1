"""Traces a score function once, and binds the result to the tensors of a call."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from assignkit.errors import InputError
from assignkit.ops.backends.triton.codegen import (
    InputLayout,
    encode_stride,
    generate_backward,
    generate_forward,
)
from assignkit.ops.backends.triton.tracing import Graph
from assignkit.ops.boxes import compute_centers
from assignkit.ops.pair_view import (
    ClassFunction,
    PairFunction,
    PairView,
    PerClass,
    PerObject,
    PerPair,
    PerPrior,
)
from assignkit.structures import Proposals, Scene


class ClassLoopInput(NamedTuple):
    """A (B, N, C) input of the kernel that iterates over classes, where `owner` is the class index."""

    tensor: Tensor


_AXES: dict[type, tuple[str, ...]] = {
    PerObject: ("owner",),
    PerPrior: ("image", "prior"),
    PerClass: ("image", "prior", "label"),
    PerPair: ("pair",),
    ClassLoopInput: ("image", "prior", "owner"),
}
_SCENE_INPUTS: dict[str, tuple[InputLayout, Callable[[Any], Any]]] = {
    "labels": (InputLayout(("owner",)), lambda scene: scene.objects.labels),
    "object_box": (InputLayout(("owner",), (4,)), lambda scene: scene.objects.boxes),
    "prior_box": (InputLayout(("prior",), (4,)), lambda scene: scene.grid.boxes),
    "proposal": (InputLayout(("image", "prior"), (4,)), lambda scene: scene.reference_boxes),
    "prior_point": (InputLayout(("prior",), (2,)), lambda scene: scene.grid.points),
    "prior_stride": (InputLayout(("prior",), (2,)), lambda scene: scene.grid.prior_strides),
    "predicted_box": (InputLayout(("image", "prior"), (4,)), lambda scene: scene.predicted.boxes),
    "class_logit": (InputLayout(_AXES[PerClass]), lambda scene: scene.predicted.logits),
    "objectness": (InputLayout(("image", "prior")), lambda scene: scene.predicted.objectness),
    "predicted_deltas": (InputLayout(("image", "prior"), (4,)), lambda scene: scene.predicted.deltas),
    "level": (InputLayout(("prior",)), lambda scene: scene.grid.level),
}


class _TensorSpec(NamedTuple):
    layout: InputLayout
    is_bool: bool


class _SceneSpec(NamedTuple):
    level_strides: tuple[float, ...] = ()
    has_proposals: bool = False
    absent_inputs: tuple[str, ...] = ()
    is_oriented: bool = False


@dataclass(eq=False)
class TracedFunction:
    """A traced function.

    Attributes:
        input_keys: For each input tensor, its kind ("keyword", "scene" or "class_sum") and its name or function.
        outputs: The nodes of the results, flattened.
        shapes: The shape of each result for one pair.
        returns_tuple: Whether the function returned a tuple.
    """

    graph: Graph
    input_keys: list[tuple[str, Any]] = field(default_factory=list)
    layouts: list[InputLayout] = field(default_factory=list)
    outputs: list[int] = field(default_factory=list)
    shapes: list[tuple[int, ...]] = field(default_factory=list)
    returns_tuple: bool = False

    @cached_property
    def forward_source(self) -> str:
        return generate_forward(self.graph, self.layouts, self.outputs)


def bind_program(
    scene: Scene | None,
    function: PairFunction,
    inputs: Mapping[str, Any],
    get_class_sum: Callable[[ClassFunction], Tensor] | None = None,
) -> tuple[TracedFunction, list[Tensor]]:
    """Return the traced `function` and its input tensors. `scene` may be None if it reads only `inputs`."""
    specs = []
    for name, value in inputs.items():
        if (axes := _AXES.get(type(value))) is not None:
            shape = () if type(value) is PerPair else tuple(value.tensor.shape[len(axes) :])
            value = _TensorSpec(InputLayout(axes, shape), value.tensor.dtype == torch.bool)
        elif isinstance(value, Tensor):
            raise InputError(f"The input {name} must be wrapped in PerObject, PerPrior, PerClass or PerPair.")
        specs.append((name, value))
    scene_spec = _SceneSpec()
    if scene is not None:
        optional = ("objectness", "predicted_deltas") if scene.predictions is not None else ()
        absent = tuple(name for name in optional if _SCENE_INPUTS[name][1](scene) is None)
        has_proposals = isinstance(scene.priors, Proposals)
        scene_spec = _SceneSpec(scene.level_strides, has_proposals, absent, scene.objects.is_oriented)
    program = _trace_function(function, tuple(specs), scene_spec)
    loaders: dict[str, Any] = {
        "keyword": lambda name: (
            inputs[name].tensor.flatten() if type(inputs[name]) is PerPair else inputs[name].tensor
        ),
        "scene": lambda name: _SCENE_INPUTS[name][1](scene),
        "class_sum": get_class_sum,
    }
    return program, [loaders[kind](key) for kind, key in program.input_keys]


def pack_tensors(tensors: Sequence[Tensor]) -> tuple[Any, ...]:
    """Return the `inputs` argument of a generated function."""
    packed: list[Any] = []
    for tensor in tensors:
        packed.append(tensor)
        packed += map(encode_stride, tensor.stride())
    return tuple(packed)


@lru_cache(maxsize=256)
def get_backward_source(program: TracedFunction, differentiable: tuple[int, ...]) -> str:
    return generate_backward(program.graph, program.layouts, program.outputs, differentiable)


@lru_cache(maxsize=256)
def _trace_function(
    function: PairFunction, specs: tuple[tuple[str, Any], ...], scene_spec: _SceneSpec
) -> TracedFunction:
    program = TracedFunction(Graph())

    def add_input(kind: str, key: Any, layout: InputLayout, is_bool: bool = False) -> Any:
        if (kind, key) not in program.input_keys:
            program.input_keys.append((kind, key))
            program.layouts.append(layout)
        return program.graph.add_input(program.input_keys.index((kind, key)), layout.shape, is_bool)

    def load_attribute(name: str, *arguments: Any) -> Any:
        match name, arguments:
            case "object_center", _:
                return compute_centers(load_attribute("object_box"))
            case "level_value", (values,):
                level = load_attribute("level")
                result = torch.full_like(level, values[0])
                for index, value in enumerate(values[1:], 1):
                    result = result.masked_fill(level == index, value)
                return result
            case "class_sum", (class_function, where):
                sums = add_input("class_sum", class_function, InputLayout(_AXES[PerPrior]))
                return sums if where is None else sums.where(where, 0)
        name = "proposal" if name == "prior_box" and scene_spec.has_proposals else name
        layout = _SCENE_INPUTS[name][0]
        if scene_spec.is_oriented and name in ("object_box", "predicted_box"):
            layout = layout._replace(shape=(5,))
        return None if name in scene_spec.absent_inputs else add_input("scene", name, layout)

    inputs = {name: add_input("keyword", name, *x) if isinstance(x, _TensorSpec) else x for name, x in specs}
    result = function(PairView(load_attribute, scene_spec.level_strides), **inputs)
    if any("label" in layout.axes for layout in program.layouts):
        program.input_keys.append(("scene", "labels"))
        program.layouts.append(_SCENE_INPUTS["labels"][0])
    program.returns_tuple = isinstance(result, tuple)
    results = [program.graph.to_symbolic(x).indices for x in (result if program.returns_tuple else (result,))]
    program.outputs, program.shapes = [int(i) for x in results for i in x.flat], [x.shape for x in results]
    return program
