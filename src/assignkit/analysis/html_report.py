"""Writing an HTML report: one file with inline styles, scripts and images, which makes no requests."""

import base64
import io
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from PIL import Image

from assignkit.errors import InputError
from assignkit.runs.atomic_write import write_atomically
from assignkit.runs.output_directory import lock_output_directory

_SIGNATURE = b'<!doctype html>\n<html lang="en" data-generator="assignkit">'
_MAX_NAME_LENGTH = 160


def resolve_report_path(out: str | Path, name: str) -> Path:
    """Return `out` if it names a file, or else `name`.html in that directory.

    Raises:
        InputError: If that path exists and is not an earlier report.
    """
    path = Path(out)
    if path.suffix.lower() not in (".html", ".htm") and not path.is_file():
        path /= f"{name}.html"
    if path.is_file():
        with path.open("rb") as file:
            if file.read(len(_SIGNATURE)) == _SIGNATURE:
                return path
    if path.exists():
        raise InputError(
            f"{path} is not an earlier report and will not be overwritten. Choose another --out."
        )
    return path


@contextmanager
def reserve_report_path(out: str | Path | None, name: str) -> Iterator[Path]:
    """Yield `resolve_report_path(out, name)`. If `out` is None, the directory is a new, locked runs/`name`-N."""
    with lock_output_directory(None, name) if out is None else nullcontext(out) as directory:
        yield resolve_report_path(directory, name)


def write_html(name: str, path: Path, **context: Any) -> None:
    """Render the template `name`.html to `path`. All text in `context` is escaped."""
    html = _create_environment().get_template(f"{name}.html").render(context)
    write_atomically(resolve_report_path(path, name), html.encode(errors="replace"))


def encode_image(image: Image.Image) -> str:
    """Return `image` as a JPEG data URI."""
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=80)
    return f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"


def truncate_name(name: object) -> str:
    """Return a user's name for something, cut to `_MAX_NAME_LENGTH` characters."""
    text = str(name)
    return text if len(text) <= _MAX_NAME_LENGTH else f"{text[: _MAX_NAME_LENGTH - 1]}…"


def quote_name(name: object) -> str:
    """Return a truncated class name in quotes, so that a numeric one is not read as a count."""
    return f'"{truncate_name(name)}"'


def format_percent(fraction: float) -> str:
    """Return `fraction` in whole percent. Only exact values are shown as 0% or 100%."""
    return "<1%" if 0 < fraction < 0.01 else ">99%" if 0.99 < fraction < 1 else f"{fraction:.0%}"


@cache
def _create_environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("assignkit.analysis"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "truncate_name": truncate_name,
        "quote_name": quote_name,
        "percent": format_percent,
        "thousands": "{:,}".format,
    }
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    return environment
