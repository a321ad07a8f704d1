"""Writing of images and videos with their detections drawn."""

import io
import os
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from pathlib import Path

from PIL import Image

from assignkit.inference.inputs import NumberedSource
from assignkit.inference.video import write_video
from assignkit.inference.visualization import draw_detections_in_place
from assignkit.models import Detections
from assignkit.runs.atomic_write import write_atomically
from assignkit.runs.run import Run

_MAX_JPEG_SIDE = 65_500


class AnnotatedWriter:
    """Writes each input of `predict` below `directory`, at its path relative to the common parent of all `paths`.

    Args:
        tile_size: Lines and labels are sized for a tile instead of the whole image. None: no tiles.
    """

    def __init__(self, run: Run, directory: Path, paths: Iterable[Path], tile_size: int | None) -> None:
        self._run, self._directory, self._paths, self._tile_size = run, directory, set(paths), tile_size
        parents = [parent.resolve() for parent in {path.parent for path in self._paths}]
        self._root = os.path.commonpath(parents) if parents else ""
        self._open_video = ExitStack()
        self._append_frame: Callable[[Image.Image], None]

    def write(self, source: NumberedSource, detections: Detections) -> None:
        """Write one image, or append one frame to its video."""
        image = source.read(self._run.metadata.pixel_format)
        draw_detections_in_place(image, detections, self._run.classes, self._tile_size)
        if source.frame is None:
            content = io.BytesIO()
            image.thumbnail((_MAX_JPEG_SIDE, _MAX_JPEG_SIDE))
            image.save(content, "JPEG", quality=90)
            write_atomically(self._get_output_path(source, ".jpg"), content.getbuffer())
            return
        if source.frame.frame_index == 0:
            self.close()
            video = write_video(self._get_output_path(source, ".mp4"), source.frame.frame_rate, source.size)
            self._append_frame = self._open_video.enter_context(video)
        self._append_frame(image)

    def close(self) -> None:
        """Finish the video that is being written, if any."""
        self._open_video.close()

    def _get_output_path(self, source: NumberedSource, suffix: str) -> Path:
        """Return the output path: a.png maps to a.png.jpg. If both of these are inputs, a.png.jpg gets another .jpg."""
        if (path := source.path) is None:  # No file input is written with this suffix.
            return self._directory / f"{source.image_id}.jpeg"
        keeps_name = path.suffix == suffix and path.with_suffix("") not in self._paths
        name = path.name if keeps_name else path.name + suffix
        return self._directory / path.parent.resolve().relative_to(self._root) / name
