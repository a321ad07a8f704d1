"""Creation of assigners, losses and methods by name."""

from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from assignkit.errors import InputError
from assignkit.methods.base import Assigner, Loss
from assignkit.methods.registry import METHODS, list_methods
from assignkit.methods.verification import check_branch_has_loss, is_user_defined
from assignkit.methods.weightings import WEIGHTINGS, StageSpec, Weighting
from assignkit.options import parse_name_and_options
from assignkit.structures import Method


def list_weightings() -> list[str]:
    """Return the names of all weightings, sorted."""
    return sorted(WEIGHTINGS.entries)


def create_assigner(name: str, **options: Any) -> Assigner:
    """Return the assigner `name`, with its paper's defaults for the `options` that are not given.

    `name` may include options, as in "autoassign:prior=fixed". Options in `name` override `options`.
    """
    return METHODS.create(name, options)


def create_loss(name: str, num_classes: int, *, weighting: str | None = None, **options: Any) -> Loss:
    """Return the method's published loss, as a module. Pass its parameters, if it has any, to an optimizer.

    Args:
        name, options: As in `create_assigner`.
        num_classes: The number of classes, without a background class.
        weighting: A sampler or reweighting that replaces the method's own, such as "ohem" or "swn:clamp=1".
    """
    assigner = create_assigner(name, **options)
    return _create_weighted_loss(assigner, _create_weighting(weighting, name, assigner), num_classes)


def create_method(name: str, *, weighting: str | None = None, **options: Any) -> Method:
    """Return the method's specification, from which a model is built. The arguments are as in `create_loss`.

    Unless `options` override them, `min_positives` is 1 and the method's `train_defaults` apply.
    """
    return create_method_spec(name, weighting, options, check=True)


def create_method_spec(name: str, weighting: str | None, options: dict[str, Any], *, check: bool) -> Method:
    """As `create_method`. Without `check`, `weighting` is for another stage and need not support the method."""
    defaults = {"min_positives": 1} | create_assigner(name, **options).train_defaults
    assigner, rpn_assigner = create_assigner(name, **defaults | options), None
    if not assigner.soft:
        rpn_assigner = create_assigner(name, **defaults | assigner.rpn_defaults | options)
    instance = _create_weighting(weighting, name, assigner if check else None)
    has_variances = assigner.head.variances or (instance is not None and instance.requires_variances)
    return Method(
        name=parse_name_and_options(name)[0],
        assigner=assigner,
        make_loss=partial(_create_weighted_loss, assigner, instance),
        head=replace(assigner.head, variances=has_variances),
        model=assigner.model,
        weighting=instance,
        transform=assigner.transform,
        proposer=rpn_assigner,
    )


def create_published_assigners() -> dict[str, Assigner]:
    """Return each method's assigner with its defaults, by name. Methods with a required option are omitted."""
    assigners = {}
    for name in list_methods():
        with suppress(InputError):
            assigners[name] = create_assigner(name)
    return assigners


def _create_weighting(text: str | None, method_name: str, assigner: Assigner | None) -> Weighting | None:
    """Return the weighting that `text` names. Raise `InputError` if it does not support `assigner`."""
    weighting = None if text is None else WEIGHTINGS.create(text, {})
    if text is None or weighting is None or assigner is None or weighting.supports_method(assigner):
        return weighting
    name = parse_name_and_options(text)[0]
    methods = [key for key, other in create_published_assigners().items() if weighting.supports_method(other)]
    supported = ", ".join(
        key for key in list_weightings() if WEIGHTINGS.create(key, {}).supports_method(assigner)
    )
    raise InputError(
        f"The method {method_name} cannot be combined with the weighting {name}. "
        f"It takes {supported or 'none, as its loss weights its own samples'}. {name} works with: {', '.join(methods)}."
    )


def _create_weighted_loss(assigner: Assigner, weighting: Weighting | None, num_classes: int) -> Loss:
    if is_user_defined(assigner):
        check_branch_has_loss(assigner, Loss)
    if weighting is None:
        return Loss(assigner, num_classes)
    return weighting.create_loss(assigner, num_classes, StageSpec(assigner.compute_loss_terms))
