"""Drawing of detections on an image."""

from collections.abc import Sequence
from colorsys import hsv_to_rgb
from functools import lru_cache
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

from assignkit.data.masks import paste_mask
from assignkit.inference.fonts import split_by_font
from assignkit.models import Detections
from assignkit.structures.oriented import compute_corners, is_oriented

_HUE_STEP = 0.618034  # The golden ratio, so that no hue repeats.
_MASK_OPACITY = 115  # of 255


def draw_detections(image: Image.Image, detections: Detections, classes: Sequence[str]) -> Image.Image:
    """Return a copy of `image` with the box, mask, class name and score of each detection."""
    canvas = image.copy()
    draw_detections_in_place(canvas, detections, classes)
    return canvas


def draw_detections_in_place(
    image: Image.Image, detections: Detections, classes: Sequence[str], view_size: int | None = None
) -> None:
    """Draw on `image`, with higher scores on top. Lines and text scale with `view_size`, or else its long side."""
    view_size = view_size or max(image.size)
    draw, font_size = ImageDraw.Draw(image), max(10, view_size // 55)
    detections = detections[detections.scores.argsort(stable=True)]
    if detections.masks is not None:
        for mask, box, label in zip(
            detections.masks, detections.boxes, detections.labels.tolist(), strict=True
        ):
            pixels, x, y = paste_mask(mask.float().numpy(), box.tolist(), (image.height, image.width))
            if pixels.size:
                image.paste(
                    _get_class_color(label), (x, y), Image.fromarray(pixels.astype("uint8") * _MASK_OPACITY)
                )
    line_width = max(1, view_size // 300)
    columns = detections.boxes, detections.scores.tolist(), detections.labels.tolist()
    for box, score, label in zip(*columns, strict=True):
        color = _get_class_color(label)
        if is_oriented(box):
            corners = [(x, y) for x, y in compute_corners(box).tolist()]
            draw.line(corners + corners[:2], color, line_width, joint="curve")
            x, y = min(corners, key=lambda corner: corner[::-1])  # The label is at the highest corner.
        else:
            draw.rectangle(box.tolist(), outline=color, width=line_width)
            x, y = box[:2].tolist()
        text = f"{' '.join(classes[label].split())} {score:.2f}"
        segments = [(segment, _load_font(path, font_size)) for segment, path in split_by_font(text)]
        width, height = sum(font.getlength(segment) for segment, font in segments), round(1.2 * font_size)
        left, top = max(0, min(x, image.width - width - 4)), max(0, y - height)
        draw.rectangle((left, top, left + width + 4, top + height), fill=color)
        for segment, font in segments:
            draw.text(
                (left + 2, top + font_size), segment, "black", font, anchor="ls"
            )  # on a common baseline
            left += font.getlength(segment)


@lru_cache(64)
def _load_font(path: Path, size: int) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(path, size)


def _get_class_color(label: int) -> tuple[int, ...]:
    return tuple(round(255 * part) for part in hsv_to_rgb(label * _HUE_STEP % 1, 0.6, 1.0))
