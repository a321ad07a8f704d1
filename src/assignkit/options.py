"""Options of methods and weightings: typed dataclass fields, whose values are converted from text and validated."""

import math
import re
from dataclasses import dataclass, fields
from functools import cache
from typing import (
    Annotated,
    Any,
    ClassVar,
    Literal,
    get_args,
    get_origin,
    get_type_hints,
)

import msgspec
import numpy as np

from assignkit.errors import InputError, create_unknown_name_error

NonNegativeInt = Annotated[int, msgspec.Meta(ge=0)]
PositiveInt = Annotated[int, msgspec.Meta(ge=1)]
PositiveFloat = Annotated[float, msgspec.Meta(gt=0, le=1e9)]
NonNegativeFloat = Annotated[float, msgspec.Meta(ge=0, le=1e9)]
Fraction = Annotated[float, msgspec.Meta(ge=0, le=1)]


@cache
def _get_field_types(method: type) -> dict[str, Any]:
    return get_type_hints(method, include_extras=True)


def convert_option(method: type, name: str, value: object) -> Any:
    """Return `value` as the type that `method` declares for the option `name`, or raise `InputError`."""
    field_type = _get_field_types(method)[name]
    choices = [
        str(c) for k in (field_type, *get_args(field_type)) if get_origin(k) is Literal for c in get_args(k)
    ]
    if value in ("none", "None", "null") and type(None) in get_args(field_type) and value not in choices:
        return None
    if value is None and "none" in get_args(field_type):
        return "none"
    try:
        value = msgspec.convert(
            value.item() if isinstance(value, np.generic) else value, field_type, strict=False
        )
    except msgspec.ValidationError as error:
        if choices:
            raise create_unknown_name_error(f"value for {name}:", value, choices) from None
        raise InputError(f"Option {name} cannot be {value!r}. {error}.") from None
    if isinstance(value, float) and not math.isfinite(value):
        raise InputError(f"Option {name} must be finite, got {value}.")
    return value


def parse_name_and_options(text: str) -> tuple[str, dict[str, str]]:
    """Split "name:key=value,key=value" into the name and its options. A colon may replace a comma."""
    name, *parts = (part.strip() for part in re.split("[:,]", text))
    for part in parts:
        if "=" not in part:
            raise InputError(
                f"In {text!r}, {part!r} is not an option. Write them as {name}:key=value,key=value."
            )
    return name, {key.strip(): value.strip() for key, _, value in (part.partition("=") for part in parts)}


@dataclass(frozen=True, kw_only=True)
class Options:
    """A frozen dataclass whose fields are converted to their declared types."""

    registered_names: ClassVar[tuple[str, ...]] = ()  # the names under which this class is registered

    def __post_init__(self) -> None:
        for option in fields(self):
            value = convert_option(type(self), option.name, getattr(self, option.name))
            object.__setattr__(self, option.name, value)
