"""Atomic file writes, and checks that an output path overwrites no file of the user."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from assignkit.errors import InputError

Content = bytes | memoryview | Iterable[bytes]
_SIGNATURE_BYTES = 128


def check_replaceable(path: Path, signature: bytes, kind: str, flag: str = "--out") -> None:
    """Raise InputError if `path` exists, unless the start of its content matches the regex `signature`.

    Args:
        kind: The type of file that may be replaced, for the message.
        flag: The option that gave `path`, for the message.
    """
    if path.is_file():
        with path.open("rb") as file:
            if re.match(signature, file.read(_SIGNATURE_BYTES), re.DOTALL):
                return
    if path.exists():
        raise InputError(
            f"{path} is not an earlier {kind} and will not be overwritten. Choose another {flag}."
        )


def check_suffix(path: Path, suffix: str, flag: str) -> None:
    """Raise InputError if `path`, given by the option `flag`, has a suffix other than `suffix`."""
    if path.suffix.lower() not in ("", suffix):
        raise InputError(
            f"{flag} is {path}, but the file is written as {suffix[1:].upper()}, not as {path.suffix}. "
            f"Use a name that ends in {suffix}."
        )


def write_atomically(path: Path, content: Content) -> None:
    """Replace `path` with `content`, bytes or chunks of bytes, or leave it unchanged. Create its parent directories."""
    with stage_file(path, content):
        pass


@contextmanager
def report_write_error(path: Path) -> Iterator[None]:
    """Convert an OSError, such as a full disk, into an InputError that names `path`."""
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from None


@contextmanager
def stage_file(path: Path, content: Content) -> Iterator[None]:
    """Write `content` to a temporary file on entry, and rename it to `path` on exit unless an exception is raised."""
    partial_path = get_partial_path(path)
    with report_write_error(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial_path.open("wb") as file:
                file.writelines([content] if isinstance(content, bytes | memoryview) else content)
                file.flush()
                os.fsync(file.fileno())
            yield
            partial_path.replace(path)
        finally:
            partial_path.unlink(missing_ok=True)


def get_partial_path(path: Path) -> Path:
    """Return the temporary path at which `path` is written."""
    return path.parent / f"{path.name}.partial"
