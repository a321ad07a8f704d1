"""The `assignkit` command. Each subcommand imports the library only when it runs, so that --help is fast."""

import gc
import io
import sys
import warnings
from collections.abc import Sequence

import typer

from assignkit.cli import audit, check, compare, demo, evaluate, export, inspect, predict, train
from assignkit.errors import InputError

app = typer.Typer(
    help="Label assignment for object detection: train on your data, see what is assigned, and choose a method.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command("demo")(demo.run_command)
app.command("check")(check.run_command)
app.command("train")(train.run_command)
app.command("eval")(evaluate.run_command)
app.command("predict")(predict.run_command)
app.command("export")(export.run_command)
app.command("audit")(audit.run_command)
app.command("inspect")(inspect.run_command)
app.command("compare")(compare.run_command)


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command. Bad input ends it with one message and exit status 2.

    Args:
        arguments: The command line. None: `sys.argv`; the process then also tunes its garbage collector.
    """
    if arguments is None:
        _defer_full_collections()
        # Pillow warns above half of the pixel limit that `open_image` enforces, but `--tile` supports such images.
        warnings.filterwarnings("ignore", "Image size .* exceeds limit")
    if isinstance(sys.stdout, io.TextIOWrapper):  # A pipe's encoding may lack the characters of a class name.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(arguments, prog_name="assignkit")
    except InputError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)


def _defer_full_collections() -> None:
    """Delay the first full garbage collection until PyTorch and timm have created their million objects."""
    gc.set_threshold(*gc.get_threshold()[:2], 200)
