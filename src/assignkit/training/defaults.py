"""The config of a new run, from the defaults, the model's preset and the user's settings."""

from collections.abc import Mapping
from itertools import product
from typing import Any, cast

from assignkit.errors import InputError, create_unknown_name_error
from assignkit.methods import Assigner, create_assigner
from assignkit.methods.factory import create_published_assigners
from assignkit.methods.weightings import WEIGHTINGS, Weighting
from assignkit.models import MODEL_SPECIFIC_SETTINGS, create_model_method
from assignkit.runs.config import Config
from assignkit.runs.settings import (
    convert_settings,
    convert_to_settings,
    create_configured_method,
    override_settings,
)
from assignkit.structures import Method
from assignkit.training.fine_tuning import inherit_settings
from assignkit.training.presets import METHOD_PRESETS, ORIENTED_DEFAULTS, PRESETS

_MAX_COARSEST_CELLS = 10  # Levels are added until the coarsest is at most this many cells across.


def resolve_config(settings: Mapping[str, Any]) -> Config:
    """Return the config of a new run: the defaults, overridden by the model's preset, then by the flat `settings`."""
    settings = inherit_settings(settings)
    user_config = convert_settings(override_settings({}, settings))
    weighting = None if user_config.weighting is None else WEIGHTINGS.create(user_config.weighting, {})
    method = user_config.method
    if "method" not in settings and (
        weighting or user_config.network.meta_anchor
    ):  # The default method supports neither.
        method = _select_hard_method(settings.get("model"), weighting, oriented=user_config.oriented)
    method_spec = create_configured_method(method)
    model = user_config.model if "model" in settings else method_spec.model
    if model not in PRESETS:
        raise create_unknown_name_error("model", model, PRESETS)
    if user_config.preset not in PRESETS[model]:
        raise create_unknown_name_error("preset", user_config.preset, PRESETS[model])
    preset = {"method": method, "model": model} | PRESETS[model][user_config.preset]
    preset |= METHOD_PRESETS.get((method_spec.name, user_config.preset), {})
    if user_config.oriented:
        preset |= ORIENTED_DEFAULTS
    if weighting and preset.get("optim.clip", True) is None:
        preset["optim.clip"] = weighting.max_grad_norm
    merged = override_settings(preset, settings)
    config = convert_settings(merged)
    method_spec = create_model_method(model, config.method, config.weighting)
    _reject_unused_settings(config)
    if config.oriented:
        _check_oriented_support(config, method_spec)
    return convert_settings(
        merged | {"network.strides": config.network.strides or _select_strides(config.size[1])}
    )


def _select_hard_method(model: str | None, weighting: Weighting | None, *, oriented: bool) -> str:
    """Return "maxiou", or "fcos" for `oriented` boxes, a model without anchors or a weighting that refuses "maxiou"."""
    uses_anchors = (
        model != "fcos"
        and not oriented
        and (weighting is None or weighting.supports_method(create_assigner("maxiou")))
    )
    return "maxiou" if uses_anchors else "fcos"


def _reject_unused_settings(config: Config) -> None:
    """Raise InputError if a setting that the model ignores differs from its default."""
    defaults = convert_to_settings(Config())
    changed = [key for key, value in convert_to_settings(config).items() if value != defaults[key]]
    for key, (prefix, models) in product(changed, MODEL_SPECIFIC_SETTINGS.items()):
        if key.startswith(prefix) and config.model not in models:
            verb = "use" if "." in key else "support"
            raise InputError(
                f"{config.model} does not {verb} {key}, which requires --model {', '.join(models)}."
            )


def _check_oriented_support(config: Config, method: Method) -> None:
    """Raise InputError if the assigner or the weighting of `method` takes only upright boxes."""
    if not cast(Assigner, method.assigner).supports_oriented:
        names = [
            name for name, assigner in create_published_assigners().items() if assigner.supports_oriented
        ]
        raise InputError(
            f"The method {config.method} takes only upright boxes. With --oriented, use: {', '.join(names)}."
        )
    if method.weighting is not None and not method.weighting.supports_oriented:
        raise InputError(f"The weighting {config.weighting} takes only upright boxes, not --oriented.")


def _select_strides(size: int) -> tuple[int, ...]:
    return tuple(
        stride for stride in (8, 16, 32, 64, 128) if stride <= 32 or size > _MAX_COARSEST_CELLS * stride // 2
    )
