"""Checks of a method on a small synthetic scene: its kernels against the torch backend, and its declarations."""

import logging
import math
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from assignkit.errors import InputError
from assignkit.losses.distributed import disable_all_reduce
from assignkit.ops.backend import (
    BackendName,
    disable_kernels,
    get_backend_name,
    is_backend_selected,
    use_backend,
)
from assignkit.ops.candidates import Candidates
from assignkit.ops.primitives import mark_priors
from assignkit.ops.scores import get_object_box
from assignkit.structures import Assignment, Grid, Objects, Predictions, Scene
from assignkit.structures.oriented import to_oriented

LossFactory = Callable[[Any, int], torch.nn.Module]

SAMPLE_CLASS_COUNT = 3
_IMAGE_SIZE = (96, 128)
# A large, a nested, an overlapping and a tiny box in the first image, and one box in the second.
_BOXES = [
    [9.3, 7.1, 101.2, 83.4],
    [31.7, 22.9, 78.1, 70.6],
    [50.4, 11.2, 120.9, 60.3],
    [4.6, 85.1, 7.3, 87.4],
]
_BOXES += [[20.2, 30.5, 61.8, 90.7]]
_ANGLES = [0.2, -0.7, 1.9, 0.4, -0.1]

_logger = logging.getLogger("assignkit")
_lock = threading.RLock()
_verified: set[tuple[Any, ...]] = set()


class SceneVariant(NamedTuple):
    """The properties of a scene that select different compiled kernels.

    Attributes:
        dtypes: The dtypes of the logits, boxes, objectness and quality; None for an absent output.
    """

    dtypes: tuple[torch.dtype | None, ...]
    strides: tuple[Any, ...] = (8, 16, 32)
    has_valid: bool = False
    is_padded: bool = False
    is_oriented: bool = False


def get_scene_variant(scene: Scene) -> SceneVariant:
    outputs = (
        getattr(scene.predictions, name, None) for name in ("logits", "boxes", "objectness", "quality")
    )
    return SceneVariant(
        tuple(None if output is None else output.dtype for output in outputs),
        scene.level_strides or (8, 16, 32),
        scene.valid is not None,
        scene.objects.capacity is not None,
        scene.objects.is_oriented,
    )


def create_sample_scene(variant: SceneVariant, device: torch.device) -> Scene:
    """Return a deterministic scene of two images, whose predictions require gradients."""
    grid = Grid(
        [[math.ceil(side / stride) for side in _IMAGE_SIZE] for stride in variant.strides], variant.strides
    )
    noise = torch.rand(2, len(grid), 7 + SAMPLE_CLASS_COUNT, generator=torch.Generator().manual_seed(0))
    corners = torch.cat([grid.points - 8 - 30 * noise[..., :2], grid.points + 8 + 30 * noise[..., 2:4]], 2)
    targets = torch.tensor(_BOXES)
    if variant.is_oriented:
        targets, corners = to_oriented(targets), to_oriented(corners)
        targets[:, 4], corners[..., 4] = torch.tensor(_ANGLES), noise[..., 4] - noise[..., 5]
    objects = Objects(targets, torch.tensor([0, 1, 2, 0, 1]), torch.tensor([0, 0, 0, 0, 1]), 2)
    values = 6 * noise[..., 7:] - 5, corners, 4 * noise[..., 4] - 2, 4 * noise[..., 5] - 2
    dtypes = variant.dtypes[0] or torch.float32, variant.dtypes[1] or torch.float32, *variant.dtypes[2:]
    logits, boxes, objectness, quality = (
        None if dtype is None else x.to(device, dtype).contiguous().requires_grad_()
        for x, dtype in zip(values, dtypes, strict=True)
    )
    assert logits is not None and boxes is not None
    return Scene(
        (objects.pad(objects.get_capacity(grid)) if variant.is_padded else objects).to(device),
        grid,
        Predictions(logits, boxes, objectness, quality=quality),
        _IMAGE_SIZE,
        noise[..., 6] < 0.9 if variant.has_valid else None,
        progress=0.99,
    )


def verify_first_use(method: Any, scene: Scene, create_loss: LossFactory | None = None) -> None:
    """Call `verify_kernels` if `scene` would use kernels by default, outside a graph capture."""
    if scene.device.type != "cuda" or is_backend_selected() or get_backend_name(scene.device) != "triton":
        return
    if not torch.cuda.is_current_stream_capturing():
        verify_kernels(method, get_scene_variant(scene), scene.device, create_loss)


def verify_kernels(
    method: Any, variant: SceneVariant, device: torch.device, create_loss: LossFactory | None
) -> None:
    """Compare the backends on a sample scene, once. If they differ or Triton fails, log why and disable the kernels."""
    key = type(method), repr(method), variant, create_loss is None
    if key in _verified:
        return
    with _lock, torch.inference_mode(False), torch.enable_grad(), disable_all_reduce():
        if key in _verified:
            return

        def compute_results(backend: BackendName) -> dict[str, Tensor]:
            with use_backend(backend):
                return _compute_results(method, create_sample_scene(variant, device), create_loss)

        if (reason := _find_failure(compute_results, device)) is not None:
            _logger.warning(
                "The Triton kernels of %s failed their check, so the torch backend is used: %s",
                method,
                reason,
            )
            disable_kernels(device)
        _verified.add(key)


def _find_failure(
    compute_results: Callable[[BackendName], dict[str, Tensor]], device: torch.device
) -> str | None:
    try:
        expected = compute_results("torch")
    except Exception:  # A user's method may need inputs that the sample scene lacks.
        compute_results = partial(_compute_inside_mask, device)
        expected = compute_results("torch")
    try:
        difference = _find_difference(compute_results("triton"), expected)
    except Exception as error:  # Triton's compiler, its C launcher and the driver share no exception type.
        return f"{type(error).__name__}: {error}"
    is_random = difference is not None and _find_difference(compute_results("torch"), expected) is not None
    return None if is_random else difference


def _compute_inside_mask(device: torch.device, backend: BackendName) -> dict[str, Tensor]:
    """Run one kernel that needs no method, which shows whether Triton works on `device`."""
    scene = create_sample_scene(SceneVariant((None,) * 4), device)
    with use_backend(backend):
        return {"the mask of points inside boxes": mark_priors(Candidates(scene, get_object_box))}


def _find_difference(actual: dict[str, Tensor], expected: dict[str, Tensor]) -> str | None:
    for name, values in expected.items():
        tolerance = 2e-2 if values.dtype in (torch.float16, torch.bfloat16) else 1e-3
        error, scale = (
            (actual[name].float() - values.float()).abs().max().item(),
            values.float().abs().max().item(),
        )
        if not error <= tolerance * scale + 1e-7:
            return f"{name} differs by {error:.3g}, where its largest value is {scale:.3g}."
    return None


def _compute_results(method: Any, scene: Scene, create_loss: LossFactory | None) -> dict[str, Tensor]:
    assignment = method(scene)
    results = {"quality": assignment.quality, "positives": assignment.positives}
    if not assignment.soft:
        results["matched"] = assignment.matched
    if create_loss is None:
        return results
    loss = create_loss(method, SAMPLE_CLASS_COUNT).to(scene.device)
    terms, outputs = loss(scene), vars(scene.predicted) | dict(loss.named_parameters())
    leaves = {
        f"the gradient of {name}": x for name, x in outputs.items() if getattr(x, "requires_grad", False)
    }
    gradients = torch.autograd.grad(
        torch.stack(list(terms.values())).sum(), list(leaves.values()), materialize_grads=True
    )
    return (
        results
        | {name: term.detach() for name, term in terms.items()}
        | dict(zip(leaves, gradients, strict=True))
    )


def is_user_defined(method: object) -> bool:
    """Return whether the class of `method` is defined outside this package, and so is not covered by its tests."""
    return not type(method).__module__.startswith("assignkit.")


def check_unique_priors(method: object, assignment: Assignment) -> None:
    """Raise if a prior occurs in several pairs of a hard assignment. The Triton backend checks nothing."""
    if get_backend_name(assignment.scene.device) == "triton":
        return
    slot = assignment.pairs.slot.sort().values
    if len(repeated := slot[1:][slot.diff() == 0]):
        image, prior = divmod(int(repeated[0]), assignment.scene.shape[1])
        raise InputError(
            f"{type(method).__name__}.assign returned prior {prior} of image {image} in several pairs. "
            "Resolve conflicts between objects, or declare soft = True and pass soft=True to Assignment."
        )


def check_branch_has_loss(method: Any, create_loss: LossFactory) -> None:
    """Raise if the method's head declares a branch that its loss never reads."""
    if (branch := method.head.branch) is None:
        return
    dtypes = (
        torch.float32,
        torch.float32,
        *(torch.float32 if branch == x else None for x in ("objectness", "quality")),
    )
    has_gradient = True
    # A user's method may need inputs that the sample scene lacks.
    with (
        suppress(Exception),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.random.fork_rng([]),
        disable_all_reduce(),
    ):
        scene = create_sample_scene(SceneVariant(dtypes), torch.device("cpu"))
        torch.stack(list(create_loss(method, SAMPLE_CLASS_COUNT)(scene).values())).sum().backward()
        has_gradient = getattr(scene.predicted, branch).grad is not None
    if not has_gradient:
        raise InputError(
            f"{type(method).__name__} declares Head(branch={branch!r}), but no term of its loss reads "
            f"Predictions.{branch}. Add one, such as Positives.compute_branch_loss(target), or remove the branch."
        )
