"""Decoding and encoding of videos, one frame at a time, with PyAV."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from assignkit.errors import InputError
from assignkit.runs.atomic_write import report_write_error

_SUFFIXES = (".avi", ".flv", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".mts", ".ts", ".webm", ".wmv")
_DEFAULT_FRAME_RATE = Fraction(25)


class FrameInfo(NamedTuple):
    """The position of a frame in its video.

    Attributes:
        frame_index: Counted from 0.
        seconds: The presentation time, from the first frame.
        frame_rate: The video's average number of frames per second.
        progress: The fraction of the video before this frame; 0 if its duration is unknown.
    """

    frame_index: int
    seconds: float
    frame_rate: Fraction
    progress: float


def is_video(path: Path) -> bool:
    """Return whether `path` is a file with the suffix of a video."""
    return path.suffix.lower() in _SUFFIXES and path.is_file()


def read_frames(path: Path) -> Iterator[tuple[Image.Image, FrameInfo]]:
    """Yield each upright RGB frame. Raise InputError where the file cannot be decoded."""
    import av

    index = -1
    try:
        # Without the whitelist, a playlist with the suffix of a video could make FFmpeg open URLs.
        with av.open(str(path.absolute()), options={"protocol_whitelist": "file"}) as container:
            for stream in container.streams.video[:1]:
                rate = stream.average_rate or _DEFAULT_FRAME_RATE
                frame_rate = Fraction(rate.numerator, rate.denominator)
                duration, start = (container.duration or 0) / av.time_base, None
                for index, frame in enumerate(container.decode(stream)):
                    time = float(index / frame_rate) if frame.time is None else frame.time
                    start = time if start is None else start
                    progress = min(1.0, (time - start) / duration) if duration else 0.0
                    image = frame.to_image().rotate(frame.rotation, expand=True)
                    yield image, FrameInfo(index, time - start, frame_rate, progress)
    except av.FFmpegError as error:
        location = f" after frame {index}" if index >= 0 else ""
        raise InputError(f"{path}: cannot read this video{location} ({error.strerror}).") from None
    if index < 0:
        raise InputError(f"{path}: has no video frames.")


@contextmanager
def write_video(
    path: Path, frame_rate: Fraction, size: tuple[int, int]
) -> Iterator[Callable[[Image.Image], None]]:
    """Yield a function that appends a frame to an H.264 file of (height, width) `size`.

    The file is playable after any exit from the block, including an exception.
    """
    import av

    with report_write_error(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with av.open(str(path.absolute()), "w") as container:
            stream = container.add_stream("libx264", frame_rate, {"preset": "veryfast"})
            # 4:2:0 chroma needs even sides.
            stream.cctx.height, stream.cctx.width = (side + side % 2 for side in size)

            def append_frame(image: Image.Image) -> None:
                with report_write_error(path):
                    container.mux(stream.encode(av.VideoFrame.from_image(image)))

            try:
                yield append_frame
            finally:
                container.mux(stream.encode())
