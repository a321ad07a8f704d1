"""Parsing a user's YAML, with limits on alias expansion and nesting depth."""

import math
from typing import Any

import yaml

from assignkit.errors import InputError

_MAX_EXPANSION = 2_000_000  # characters
_MAX_DEPTH = 20


def parse_yaml(text: str | bytes, location: str, loader: Any = yaml.BaseLoader) -> Any:
    """Return the content of `text`. The default `loader` builds only strings, so "no" and "01" are kept."""
    expansion, lengths, open_nodes = 0.0, dict[object, float](), []  # Lengths count aliases as written out.
    try:
        for event in yaml.parse(text, loader):
            if isinstance(event, yaml.AliasEvent):
                expansion += lengths.get(event.anchor, 0)
            elif isinstance(event, yaml.NodeEvent):
                lengths[event.anchor] = math.inf  # An alias inside its own anchor is infinite.
                open_nodes.append((event.anchor, event.start_mark.index + expansion))  # type: ignore[union-attr]
            if isinstance(event, yaml.ScalarEvent | yaml.CollectionEndEvent):
                anchor, start = open_nodes.pop()
                lengths[anchor] = event.end_mark.index + expansion - start  # type: ignore[union-attr]
            if expansion > _MAX_EXPANSION:
                raise ValueError(f"its aliases exceed the expansion limit of {_MAX_EXPANSION:,} characters")
            if len(open_nodes) > _MAX_DEPTH:
                raise ValueError(f"it exceeds the limit of {_MAX_DEPTH} nesting levels")
        return yaml.load(text, loader)
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"{location} is not valid YAML: {' '.join(str(error).split())}") from None
