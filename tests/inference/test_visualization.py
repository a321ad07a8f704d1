import io
import warnings

import pytest
import torch
from matplotlib.figure import Figure
from PIL import Image

from assignkit.inference.fonts import get_font_families, split_by_font
from assignkit.inference.visualization import draw_detections
from assignkit.models import Detections


def draw_label(name):
    detections = Detections(torch.tensor([[10.0, 30, 90, 60]]), torch.tensor([0.9]), torch.tensor([0]))
    return draw_detections(Image.new("RGB", (800, 80)), detections, [name]).tobytes()


@pytest.mark.parametrize("characters", ["猫狗", "貓魚", "ねこ", "ネコ", "고양", "жя"])
def test_class_names_are_drawn_with_distinct_glyphs(characters):
    """A font draws every missing character as the same box."""
    assert len({draw_label(name) for name in (*characters, "\U0010fffd")}) == 3


def test_text_is_split_by_font_after_normalization():
    decomposed_hangul = "\u1100\u1169"  # as macOS stores it in file names
    assert [run for run, _ in split_by_font(f"é 猫{decomposed_hangul} 0.9")] == ["é ", "猫고", " 0.9"]


def test_matplotlib_finds_glyphs_in_the_returned_families():
    figure = Figure(figsize=(2, 1))
    figure.suptitle("cat 猫 고양이", fontfamily=get_font_families("cat 猫 고양이"))
    with warnings.catch_warnings(record=True, action="always") as caught:
        figure.savefig(io.BytesIO(), format="png")
    assert [str(warning.message) for warning in caught if "Glyph" in str(warning.message)] == []
