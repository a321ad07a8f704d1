"""Exclusive access to a command's output directory."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import count, takewhile
from pathlib import Path

from filelock import FileLock, Timeout

from assignkit.errors import InputError
from assignkit.runs.atomic_write import report_write_error
from assignkit.runs.run_directory import LOCK_FILE_NAME, RunDirectory


@contextmanager
def lock_output_directory(path: str | Path | None, command: str, *, resume: bool = False) -> Iterator[Path]:
    """Create and lock an output directory, and yield its path.

    The operating system releases the lock when the process ends, however it ends. On exit, the directories that
    were created here are removed if they are still empty.

    Args:
        path: The directory. None: the first runs/`command`-N that does not exist.
        command: The name of the calling command.
        resume: Accept a directory that already has files.

    Raises:
        InputError: If the directory is locked, is not writable, or has files and `resume` is False.
    """
    candidates = [Path(path)] if path is not None else (Path("runs", f"{command}-{n}") for n in count(1))
    with ExitStack() as stack:
        for directory in candidates:
            if stack.enter_context(_create_directory(directory)):
                break
        if not directory.is_dir():
            raise InputError(f"{directory} already exists and will not be overwritten. Choose another --out.")
        stack.enter_context(_hold_lock(directory))
        if not resume and not RunDirectory(directory).is_unused():
            hint = ", or continue that run with --resume" if RunDirectory(directory).metadata.exists() else ""
            raise InputError(
                f"{directory} already exists and will not be overwritten. Choose another --out{hint}."
            )
        yield directory


@contextmanager
def _create_directory(directory: Path) -> Iterator[bool]:
    """Create `directory` atomically, and yield False if it exists. Remove the new directories on exit if empty."""
    missing_parents = list(takewhile(lambda parent: not parent.exists(), directory.parents))
    created_directories = []
    with report_write_error(directory):
        directory.parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileExistsError):
            directory.mkdir()
            created_directories = [directory, *missing_parents]
    try:
        yield bool(created_directories)
    finally:
        with suppress(OSError):
            for created_directory in created_directories:
                created_directory.rmdir()


@contextmanager
def _hold_lock(directory: Path) -> Iterator[None]:
    lock_path = directory / LOCK_FILE_NAME
    lock = FileLock(lock_path, blocking=False)
    with report_write_error(directory):
        try:
            lock.acquire()
        except Timeout:
            raise InputError(
                f"{directory} is in use by another assignkit command. Wait until it ends, or choose another --out."
            ) from None
    try:
        yield
    finally:
        # Unlinking before the release is safe: filelock rejects a lock that it obtained on an unlinked file.
        with suppress(OSError):
            lock_path.unlink()
        lock.release()
