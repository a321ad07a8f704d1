"""The plot of a run's metrics."""

import io
import re
from collections.abc import Mapping, Sequence
from math import ceil
from pathlib import Path
from typing import TYPE_CHECKING

from assignkit.runs.atomic_write import write_atomically

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_COLUMN_COUNT = 3
_PANEL_PATTERNS = {
    "Training loss": r"loss.*",
    "Validation": r"(mask_)?ap\d*",
    "Positives per object": r"assign\.(.+\.)?positives",
    "Fraction of objects": r"assign\.(.+\.)?(rescued|unassigned)",
    "Fraction of positives by level": r"assign\.(.+\.)?stride.+",
    "Loss report": r"report\..+",
}


def plot_history(history: Sequence[Mapping[str, float]], title: str, path: Path) -> None:
    """Plot the losses, the validation AP, the assignment statistics and the loss report by epoch, as a PNG."""
    from matplotlib.figure import Figure  # A lazy import, which does not delay the first step.

    names = list(dict.fromkeys(name for row in history for name in row))
    panels = {
        heading: columns
        for heading, pattern in _PANEL_PATTERNS.items()
        if (columns := [name for name in names if re.fullmatch(pattern, name)])
    }
    row_count = ceil(len(panels) / _COLUMN_COUNT)
    figure = Figure(figsize=(13, 3.6 * row_count))
    figure.subplots_adjust(0.05, 0.15 / row_count, 0.98, 1 - 0.2 / row_count, hspace=0.4)
    figure.suptitle(title, parse_math=False)
    for panel_index, (heading, columns) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(row_count, _COLUMN_COUNT, panel_index)
        for name in columns:
            rows = [row for row in history if name in row]
            label = name.removeprefix("assign.").removeprefix("report.")
            axes.plot([row["epoch"] for row in rows], [row[name] for row in rows], ".-", label=label)
        axes.update_datalim([(0, 0)], updatex=False)
        axes.set_title(heading, y=1)  # Without `y`, Matplotlib measures every tick to position the title.
        axes.set_xlabel("epoch")
        axes.grid(alpha=0.3)
        for text in axes.legend(frameon=False, fontsize="small", ncols=ceil(len(columns) / 8)).get_texts():
            text.set_parse_math(False)
    save_figure(figure, path)


def save_figure(figure: "Figure", path: Path) -> None:
    """Write `figure` to `path` atomically, as a PNG."""
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=110)
    write_atomically(path, buffer.getbuffer())
