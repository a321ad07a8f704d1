"""File paths as text."""

import os
from pathlib import Path


def decode_path(path: Path | bytes) -> str:
    """Return `path` as valid Unicode for JSON, with undecodable bytes replaced."""
    return os.fsencode(path).decode(errors="replace")
