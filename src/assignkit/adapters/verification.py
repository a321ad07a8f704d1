"""Runs a framework's loss on a small synthetic batch, to detect a changed hook point or algorithm at `attach`."""

import inspect
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module, metadata

import torch
from torch import Tensor

from assignkit.adapters.attachment import Attachment
from assignkit.adapters.dispatch import MIN_VERSIONS
from assignkit.cuda_graph import intercept_all_reduce
from assignkit.errors import InputError
from assignkit.structures import Objects

LossFunction = Callable[[], Mapping[str, Tensor]]

_OBSERVED = "It keeps its own assigner, which assignkit only observes."
_REPLACED = "assignkit's loss replaces it."
VALUE_DIFFERENCE = "its result on a test batch differs"
TOLERANCE = 5e-5
PROBE_SIZE = (256, 640)
PROBE_BOXES = {
    "ordinary": [[301.3, 61.7, 372.9, 150.2], [421.1, 43.4, 610.6, 231.8], [52.2, 171.3, 83.7, 199.6]],
    "tiny": [[101.2, 45.3, 106.7, 50.9], [217.6, 202.1, 220.3, 213.4], [137.4, 226.2, 149.1, 235.7]],
    "long and thin": [[33.4, 241.3, 335.2, 247.8], [61.7, 19.2, 583.3, 31.9], [627.4, 3.3, 634.1, 253.6]],
    "overlapping": [[121.3, 71.2, 229.4, 180.7], [124.9, 75.6, 234.1, 182.3], [150.4, 99.1, 203.8, 152.2]],
}


def create_probe_objects(num_classes: int, scale: float = 1.0) -> Objects:
    """Return `PROBE_BOXES` times `scale`, as three objects in the first image and nine in the second."""
    boxes = torch.tensor(list(PROBE_BOXES.values()), dtype=torch.float32).flatten(0, 1) * scale
    index = torch.arange(len(boxes))
    return Objects(boxes, index % num_classes, (index >= 3).long(), 2)


@contextmanager
def isolate_probe(device: torch.device | str = "cpu") -> Iterator[None]:
    """Run with a fixed CPU seed, with autograd, and without autocast or collectives, whatever the caller uses."""
    autocast = torch.autocast(torch.device(device).type, enabled=False)
    with torch.random.fork_rng([]), torch.inference_mode(False), torch.enable_grad(), autocast:
        torch.default_generator.manual_seed(0)
        with intercept_all_reduce(lambda _: None):
            yield


def find_hook_change(target: object, name: str, parameters: str, base: type | None = None) -> str | None:
    """Return how the method `name` of `target` differs from the expected one, or None.

    Args:
        parameters: The expected parameter names, separated by spaces.
        base: The class whose implementation must not be overridden.
    """
    label, method = f"{type(target).__name__}.{name}", getattr(target, name, None)
    if not callable(method):
        return f"{label} does not exist"
    if (actual := list(inspect.signature(method).parameters)) != parameters.split():
        return f"{label} takes ({', '.join(actual)}), expected ({', '.join(parameters.split())})"
    is_overridden = base is not None and getattr(method, "__func__", None) is not getattr(base, name, None)
    return f"{label} is overridden" if is_overridden else None


def find_difference(native: LossFunction, replacement: LossFunction, *inputs: Tensor) -> str | None:
    """Return the first term, or gradient with respect to `inputs`, in which two losses differ, or None."""

    def differentiate_loss(compute_loss: LossFunction) -> dict[str, Tensor]:
        terms = dict(compute_loss())
        total = sum(term.sum() for term in terms.values())
        gradients = torch.autograd.grad(total, inputs, materialize_grads=True) if inputs else ()  # type: ignore[arg-type]
        return terms | {f"gradient {index}": gradient for index, gradient in enumerate(gradients)}

    try:
        expected, actual = differentiate_loss(native), differentiate_loss(replacement)
        if names := expected.keys() ^ actual.keys():
            return f"its loss differs in the terms {sorted(names)}"
        for name, value in expected.items():
            if not (actual[name] - value).abs().max() <= TOLERANCE * value.abs().max() + 1e-7:
                return f"{VALUE_DIFFERENCE} in {name}"
    except Exception as error:  # A changed framework may raise any type.
        return f"a test batch raised {error!r}"
    return None


def handle_change(handle: Attachment, framework: str, change: str | None, *stage_names: str) -> None:
    """If `change` is not None, warn once and make these stages observers, or raise if one of them has a method."""
    if change is None:
        return
    version = next((package.version for package in metadata.distributions(name="assignkit")), "(source)")
    message = (
        f"With {framework} {import_module(framework).__version__}, this model differs from what assignkit "
        f"{version} expects of {framework} {MIN_VERSIONS[framework]} and later: {change}."
    )
    for stage in map(handle.stages.__getitem__, stage_names):
        if stage.name is not None:
            raise InputError(f"{stage.name} cannot be attached. {message}")
        stage.is_observer = True
    if not handle.has_warned:
        handle.has_warned = True
        warnings.warn(f"{message} {_OBSERVED if stage_names else _REPLACED}", stacklevel=2)


def try_stages(handle: Attachment, framework: str, compute_loss: Callable[[], object], *names: str) -> None:
    """Run `compute_loss` at the start and the end of the schedule, and check that it calls these stages."""
    stages, change = [handle.stages[name] for name in names], None
    try:
        for handle.progress in (0.0, 1.0):
            compute_loss()
        if any(stage.assignment is None for stage in stages):
            change = "its loss does not call the expected assigner"
    except InputError as error:
        raise InputError(f"{handle.method_spec} cannot be attached to this model. {error}") from None
    except Exception as error:  # A changed framework may raise any type.
        change = f"a test batch raised {error!r}"
    handle_change(handle, framework, change, *names)
    handle.progress = None
    for stage in stages:
        stage.assignment = None
        stage.reset()
