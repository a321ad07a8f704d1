"""Messages and progress bars on stderr. User-provided text is never interpreted as markup."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn


def create_console(*, quiet: bool = False, stderr: bool = True) -> Console:
    """Return a console that prints text verbatim."""
    return Console(stderr=stderr, quiet=quiet, markup=False, emoji=False, highlight=False, soft_wrap=True)


@contextmanager
def show_progress(
    console: Console, title: str, initial_progress: float = 0.0
) -> Iterator[Callable[[float], None]]:
    """Show a progress bar if `console` is a terminal. Yield a function that sets the progress, from 0 to 1."""
    columns = TextColumn(title, markup=False), BarColumn(), TaskProgressColumn(), TimeRemainingColumn()
    is_hidden = console.quiet or not console.is_terminal
    with Progress(*columns, console=console, transient=True, disable=is_hidden, refresh_per_second=2) as bar:
        task = bar.add_task(title, total=1.0, completed=initial_progress)  # type: ignore[arg-type]
        yield lambda progress: bar.update(task, completed=progress)
