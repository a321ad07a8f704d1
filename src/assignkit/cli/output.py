"""Results on stdout: one JSON object, or tables in which user-provided text is printed verbatim."""

import json
import re
import shutil
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

import msgspec
from rich import box
from rich.table import Table

from assignkit.console import create_console


def print_json(result: object) -> None:
    """Print a dataclass, a struct or a dict; paths become strings."""
    print(json.dumps(msgspec.to_builtins(result, enc_hook=str)))


def print_json_with_file(result: dict[str, object], key: str, file: Path) -> None:
    """Print `result` as JSON, with the content of the JSON `file` streamed under `key`."""
    head = json.dumps(msgspec.to_builtins(result | {key: None}, enc_hook=str))
    print(head.removesuffix("null}"), end="", flush=True)
    with file.open("rb") as content:
        shutil.copyfileobj(content, sys.stdout.buffer)
    print("}")


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str | int | float | None]]) -> None:
    """Print a table whose first column has names and the others numbers. None is a dash."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for index, heading in enumerate(headings):
        table.add_column(heading, justify="right" if index else "left", overflow="fold")
    for row in rows:
        table.add_row(
            *(
                "-" if x is None else f"{x:.3f}" if isinstance(x, float) else escape_control_characters(x)
                for x in row
            )
        )
    create_console(stderr=False).print(table, soft_wrap=False)


def escape_control_characters(value: object) -> str:
    """Return `value` as text that a terminal cannot interpret as commands."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], str(value))
