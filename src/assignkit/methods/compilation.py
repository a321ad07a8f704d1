"""A loss on padded objects as one custom operator, so that `torch.compile` does not trace its data-dependent shapes.

The forward operator runs the loss in eager mode and keeps its autograd graph, which the backward operator
differentiates. Python objects are passed as handles. Importing this module imports the compiler.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn

from assignkit.errors import InputError
from assignkit.losses.distributed import disable_all_reduce
from assignkit.methods.base import Loss
from assignkit.ops import use_backend
from assignkit.structures import Grid, Objects, Predictions, Proposals, Scene
from assignkit.structures.compile_utils import create_handle, resolve_handle

_PREDICTIONS = "logits", "boxes", "objectness", "quality", "deltas", "distributions", "log_variances", "masks"
_SCENE_FIELDS = "image_size", "valid", "progress"
_TAGS = torch.Tag.cudagraph_unsafe, torch.Tag.nondeterministic_seeded


def call_loss_operator(loss: Loss, scene: Scene) -> dict[str, Tensor]:
    """Return the terms of `loss` and set its `report`, with one node of the graph that the compiler is tracing."""
    priors, softmax = scene.priors, scene.predicted.softmax
    inputs = {name: x for name in _PREDICTIONS if (x := getattr(scene.predicted, name)) is not None}
    inputs |= {"proposals": priors.boxes} if isinstance(priors, Proposals) else {}
    handles = [loss.handle, scene.objects.handle] + ([priors.handle] if isinstance(priors, Grid) else [])
    layouts = [(name, x.dtype, [int(size) for size in x.shape[2:]]) for name, x in inputs.items()]
    query_count = 0 if isinstance(priors, Grid) else int(inputs["logits"].shape[1])
    guards = id(loss), loss.training
    terms, reports = _find_names(layouts, query_count, softmax, scene.progress is not None, guards, *handles)

    for name in _SCENE_FIELDS:  # As a tensor, a number that changes on each call causes no recompilation.
        if isinstance(value := getattr(scene, name), Tensor):
            inputs[name] = value
        elif isinstance(value, float):  # The compiler would specialize on torch.tensor(value).
            inputs[f"python.{name}"] = torch.ones((), dtype=torch.float64, device="cpu") * value
        elif value is not None:
            inputs[f"python.{name}"] = torch.tensor(value, device="cpu")
    inputs |= {f"loss.{name}": parameter for name, parameter in loss.named_parameters()}
    needs_grad = [torch.is_grad_enabled() and x.requires_grad for x in inputs.values()]
    names = "\n".join(inputs), "\n".join(terms + reports)
    values, _ = _compute_loss(list(inputs.values()), handles, needs_grad, softmax, *names)
    loss.report = {name: values[i].detach() for i, name in enumerate(reports, len(terms))}
    return {name: values[i] for i, name in enumerate(terms)}


def _create_scene(inputs: dict[str, Any], softmax: bool, objects: Objects, grid: Grid | None = None) -> Scene:
    predictions = Predictions(
        **{name: inputs[name] for name in _PREDICTIONS if name in inputs}, softmax=softmax
    )
    priors = Proposals(inputs["proposals"]) if "proposals" in inputs else grid
    return Scene(objects, priors, predictions, *map(inputs.get, _SCENE_FIELDS))


@torch.compiler.assume_constant_result
def _find_names(
    layouts: list[Any], query_count: int, softmax: bool, has_progress: bool, guards: object, *handles: Tensor
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Return the names of the terms and of the report, from one run on `meta` while the compiler traces.

    `layouts` has each input's name, dtype and dimensions after (B, N). `guards` has the other values that the names
    depend on: the compiler guards on every argument that is not a tensor.
    """
    loss, objects, *grid = map(resolve_handle, handles)
    loss, shape = deepcopy(loss).to("meta"), (objects.batch_size, len(grid[0]) if grid else query_count)
    inputs = {name: torch.empty(*shape, *sizes, dtype=dtype, device="meta") for name, dtype, sizes in layouts}
    inputs["image_size"] = torch.empty(2, device="meta")
    inputs |= {"progress": torch.empty((), device="meta")} if has_progress else {}
    with torch.no_grad(), use_backend("triton"), disable_all_reduce():
        terms = Loss.forward(loss, _create_scene(inputs, softmax, objects.to("meta"), *grid))
    return tuple(terms), tuple(loss.report)


class _LossCall(nn.Module):
    """One call of `loss`, without the hooks that the compiler has traced. It owns the call's autograd graph."""

    values: Tensor

    def __init__(self, loss: Loss, leaves: list[Tensor]) -> None:
        super().__init__()
        self.loss, self.leaves = loss, leaves

    def forward(self, scene: Scene, names: list[str]) -> None:
        results = Loss.forward(self.loss, scene) | self.loss.report
        if results.keys() != set(names):
            raise InputError(
                f"A compiled loss must return the same names as on meta, {names}, got {list(results)}."
            )
        self.values = torch.stack([results[name].float() for name in names])


@contextmanager
def _enable_autograd() -> Iterator[None]:
    """Enable autograd and the tracking of views, which the dispatcher disables inside an operator."""
    with (
        torch.inference_mode(False),
        torch._C._SetExcludeDispatchKeyGuard(torch.DispatchKey.ADInplaceOrView, False),
    ):
        yield


@torch.library.custom_op("assignkit::compute_loss", mutates_args=(), tags=_TAGS)
def _compute_loss(
    tensors: list[Tensor],
    handles: list[Tensor],
    needs_grad: list[bool],
    softmax: bool,
    input_names: str,
    output_names: str,
) -> tuple[Tensor, Tensor]:
    """Return one value for each line of `output_names`, and the handle of the `_LossCall`."""
    loss, *structures = map(resolve_handle, handles)
    with _enable_autograd():
        tensors = [x.detach().requires_grad_(flag) for x, flag in zip(tensors, needs_grad, strict=True)]
        inputs: dict[str, Any] = dict(zip(input_names.split("\n"), tensors, strict=True))
        inputs |= {
            name: x.tolist() for name in _SCENE_FIELDS if (x := inputs.get(f"python.{name}")) is not None
        }
        parameters = {name: x for name, x in inputs.items() if name.startswith("loss.")}
        call, scene = (
            _LossCall(loss, [x for x in tensors if x.requires_grad]),
            _create_scene(inputs, softmax, *structures),
        )
        torch.func.functional_call(call, parameters, (scene, output_names.split("\n")))
    handle = create_handle(call)
    vars(handle.untyped_storage())["target"] = (
        call  # It is freed with the tensors that are saved for backward.
    )
    return call.values.detach(), handle


@torch.library.custom_op("assignkit::compute_loss_gradients", mutates_args=(), tags=_TAGS)
def _compute_gradients(
    grad_values: Tensor, handle: Tensor, tensors: list[Tensor], needs_grad: list[bool]
) -> list[Tensor]:
    """Return the gradients of the call's leaves. Passing `tensors` keeps the compiler from reusing their memory."""
    call = resolve_handle(handle)
    with _enable_autograd():
        gradients = torch.autograd.grad(
            call.values, call.leaves, grad_values, retain_graph=True, materialize_grads=True
        )
    # An operator must return contiguous tensors that alias no other.
    counts = Counter(x.untyped_storage().data_ptr() for x in (grad_values, *gradients))
    return [
        x.contiguous() if counts[x.data_ptr()] == 1 else x.clone(memory_format=torch.contiguous_format)
        for x in gradients
    ]


@_compute_loss.register_fake
def _allocate_values(tensors: list[Tensor], *arguments: Any) -> tuple[Tensor, Tensor]:
    values = tensors[0].new_empty(arguments[-1].count("\n") + 1, dtype=torch.float32)
    return values, torch.empty(1, dtype=torch.int64, device="cpu")


@_compute_gradients.register_fake
def _allocate_gradients(
    grad_values: Tensor, handle: Tensor, tensors: list[Tensor], needs_grad: list[bool]
) -> list[Tensor]:
    return [x.new_empty(x.shape) for x, flag in zip(tensors, needs_grad, strict=True) if flag]


def _save_inputs(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    tensors, handles, ctx.needs_grad, *_ = inputs
    ctx.handle_count = len(handles)
    ctx.save_for_backward(output[1], *tensors)


def _differentiate_loss(
    ctx: Any, grad_values: Tensor, _: Tensor | None
) -> tuple[list[Tensor | None] | None, ...]:
    handle, *tensors = ctx.saved_tensors
    gradients = iter(_compute_gradients(grad_values, handle, tensors, ctx.needs_grad))
    return (
        [next(gradients) if flag else None for flag in ctx.needs_grad],
        [None] * ctx.handle_count,
        *[None] * 4,
    )


_compute_loss.register_autograd(_differentiate_loss, setup_context=_save_inputs)
