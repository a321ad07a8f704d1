"""Elementwise kernels: a function at given pairs, with its gradient, and sums over classes."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from assignkit.ops.backends.triton.launch import BLOCK_SCALE, Generated, launch_kernel
from assignkit.ops.backends.triton.programs import (
    ClassLoopInput,
    TracedFunction,
    bind_program,
    get_backward_source,
    pack_tensors,
)
from assignkit.ops.candidates import Candidates
from assignkit.ops.negative_focal import compute_negative_terms, compute_scaling_derivative, scale_probability
from assignkit.ops.pair_view import ClassFunction, PairFunction, PairView, PerPrior
from assignkit.structures import Pairs

PAIR_BLOCK = 128 * BLOCK_SCALE
PRIOR_BLOCK = 32 * BLOCK_SCALE
CLASS_BLOCK = 16


def bind_function(
    candidates: Candidates, function: PairFunction, inputs: Mapping[str, Any]
) -> tuple[TracedFunction, list[Tensor]]:
    """Return `bind_program` of a score function. Its class sums are computed once for `candidates`."""
    scene, cache = candidates.scene, candidates.cache

    def get_class_sum(class_function: ClassFunction) -> Tensor:
        if class_function not in cache:
            logits = scene.predicted.logits
            cache[class_function] = logits.new_empty(scene.shape, dtype=torch.float32)
            outputs = cache[class_function], None, None
            _reduce_classes(
                _call_with_logits, logits, scene.predicted.objectness, outputs, function=class_function
            )
        return cache[class_function]

    return bind_program(scene, function, inputs, get_class_sum)


def evaluate_pairs(
    candidates: Candidates, pairs: Pairs, function: PairFunction, inputs: Mapping[str, Any]
) -> Any:
    (program, tensors), image = bind_function(candidates, function, inputs), candidates.scene.objects.image
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        # A table that was cached in inference mode cannot be saved for the backward pass.
        tensors = [tensor.clone() if tensor.is_inference() else tensor for tensor in tensors]
        values = _EvaluatePairs.apply(program, image, pairs, *tensors)
    else:
        values = _compute_values(program, image, pairs, tensors)
    parts = (
        values.split([math.prod(shape) for shape in program.shapes]) if program.returns_tuple else [values]
    )
    results = tuple(
        x.movedim(0, -1) if shape else x.squeeze(0) for x, shape in zip(parts, program.shapes, strict=True)
    )
    return results if program.returns_tuple else results[0]


class _EvaluatePairs(torch.autograd.Function):
    """The backward kernel evaluates the function again, so no intermediate value is stored."""

    @staticmethod
    def forward(
        ctx: Any, program: TracedFunction, object_image: Tensor, pairs: Pairs, *tensors: Tensor
    ) -> Tensor:
        ctx.save_for_backward(*tensors)
        ctx.arguments = program, object_image, pairs
        return _compute_values(program, object_image, pairs, tensors)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_values: Tensor) -> tuple[Tensor | None, ...]:
        (program, object_image, pairs), tensors = ctx.arguments, ctx.saved_tensors
        differentiable = tuple(index for index, is_needed in enumerate(ctx.needs_input_grad[3:]) if is_needed)
        gradients = {
            index: tensors[index].new_zeros(tensors[index].shape, dtype=torch.float32)
            for index in differentiable
        }
        grad_inputs = pack_tensors([gradients.get(index, tensor) for index, tensor in enumerate(tensors)])
        source = get_backward_source(program, differentiable)
        _launch_evaluation(source, tensors, grad_inputs, grad_values.contiguous(), object_image, pairs)
        return None, None, None, *map(gradients.get, range(len(tensors)))


def _compute_values(program: TracedFunction, object_image: Tensor, pairs: Pairs, tensors: Any) -> Tensor:
    values = object_image.new_empty(len(program.outputs), *pairs.prior.shape, dtype=torch.float32)
    _launch_evaluation(program.forward_source, tensors, None, values, object_image, pairs)
    return values


def _launch_evaluation(
    source: str, tensors: Any, grad_inputs: Any, values: Tensor, object_image: Tensor, pairs: Pairs
) -> None:
    launch_kernel(
        "evaluate_kernel",
        values.device,
        (-(-len(pairs) // PAIR_BLOCK),),
        pack_tensors(tensors),
        grad_inputs,
        values,
        object_image,
        pairs.owner.contiguous(),
        pairs.prior.contiguous(),
        pairs.mask.contiguous() if pairs.is_padded else None,
        len(pairs),
        Generated(source),
        len(values),
        PAIR_BLOCK,
    )


def compute_negative_focal(
    logits: Tensor,
    objectness: Tensor | None,
    scale: Tensor,
    gamma: float,
    grad_gamma: float,
    per_prior: bool,
    weight: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    loss, grad_objectness = logits.new_empty(len(logits)), logits.new_empty(len(logits), 1)
    objectness, outputs = None if objectness is None else objectness.T, (loss, logits, grad_objectness)
    inputs = {"scale": PerPrior(scale.T), "gamma": gamma, "grad_gamma": grad_gamma}
    inputs["weight"] = None if weight is None else ClassLoopInput(weight.view_as(logits)[None])
    _reduce_classes(_compute_negative, logits[None], objectness, outputs, **inputs)
    return loss if per_prior else loss.sum(), grad_objectness


def _call_with_logits(
    _: PairView, logit: Tensor, objectness: Tensor | None, function: PairFunction
) -> Tensor:
    return function(logit, objectness)


def _compute_negative(_: PairView, logit: Tensor, weight: Tensor | None, **inputs: Any) -> tuple[Any, ...]:
    scaled = logit if weight is None else scale_probability(logit, weight).where(weight < 1, logit)
    derivative = 1.0 if weight is None else compute_scaling_derivative(logit, scaled)
    loss, grad_logit, grad_objectness = compute_negative_terms(scaled, **inputs)
    return loss, grad_logit * derivative, 0.0 if grad_objectness is None else grad_objectness


def _reduce_classes(
    pair_function: PairFunction,
    logits: Tensor,
    objectness: Tensor | None,
    outputs: tuple[Any, ...],
    **inputs: Any,
) -> None:
    inputs |= {
        "logit": ClassLoopInput(logits),
        "objectness": None if objectness is None else PerPrior(objectness),
    }
    program, tensors = bind_program(None, pair_function, inputs)
    batch_size, prior_count, class_count = logits.shape
    launch_kernel(
        "reduce_classes_kernel",
        logits.device,
        (-(-prior_count // PRIOR_BLOCK), batch_size),
        pack_tensors(tensors),
        *outputs,
        prior_count,
        class_count,
        Generated(program.forward_source),
        PRIOR_BLOCK,
        CLASS_BLOCK,
    )
