"""Imports the files given by --plugin, which is the only way in which a command executes a user's code."""

import sys
import traceback
from collections.abc import Iterable
from contextlib import redirect_stdout
from importlib.machinery import SourceFileLoader
from importlib.util import module_from_spec, spec_from_loader
from pathlib import Path
from zlib import crc32

from assignkit.errors import InputError


def import_plugins(paths: Iterable[Path] | None) -> None:
    """Import each file once."""
    for path in paths or ():
        if not path.is_file():
            raise InputError(f"The plugin {path} is not a file.")
        name = f"assignkit_plugin_{crc32(bytes(path.resolve())):08x}"
        if name not in sys.modules:
            _import_file(name, path)


def _import_file(name: str, path: Path) -> None:
    file = str(path.resolve())
    loader = SourceFileLoader(name, file)
    spec = spec_from_loader(name, loader)
    assert spec is not None
    sys.modules[name] = module_from_spec(spec)  # `dataclass` looks its module up in `sys.modules`.
    sys.path.append(str(Path(file).parent))  # The plugin may import modules in its directory.
    try:
        with redirect_stdout(sys.stderr):  # Stdout is for results.
            loader.exec_module(sys.modules[name])
    except Exception as error:
        del sys.modules[name]
        line_numbers = [
            frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file
        ]
        location = f" at line {line_numbers[-1]}" if line_numbers else ""
        raise InputError(f"The plugin {path} failed{location}: {type(error).__name__}: {error}") from error
