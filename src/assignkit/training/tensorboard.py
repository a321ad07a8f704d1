"""A run's metrics as an event file for TensorBoard."""

import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from time import time, time_ns

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter

from assignkit.runs.atomic_write import report_write_error, write_atomically

_AXIS_COLUMNS = ("step", "seconds")


class EventWriter:
    """Writes the whole history to a new file in each session, so that a kill loses or duplicates no point.

    `SummaryWriter` is no faster, and on a full disk its background thread prints a traceback.
    """

    def __init__(self, directory: Path) -> None:
        self._path = directory / f"events.out.tfevents.{time_ns()}.assignkit"
        self._written_row_count = 0

    def write(self, history: Sequence[Mapping[str, float]]) -> None:
        """Append the rows of `history` that are new since the last call."""
        records = io.BytesIO()
        for row in history[self._written_row_count :]:
            event = Event(step=int(row["step"]), wall_time=time() - history[-1]["seconds"] + row["seconds"])
            for name, value in row.items():
                if name not in _AXIS_COLUMNS:
                    event.summary.value.add(tag=name.replace(".", "/", 1), simple_value=value)
            RecordWriter(records).write(event.SerializeToString())
        with report_write_error(self._path):
            if (
                self._written_row_count
            ):  # TensorBoard follows a file that grows, but not one that is replaced.
                with self._path.open("ab") as file:
                    file.write(records.getbuffer())
            else:
                for previous_file in self._path.parent.glob("events.out.tfevents.*.assignkit*"):
                    previous_file.unlink()
                write_atomically(self._path, records.getbuffer())
        self._written_row_count = len(history)
