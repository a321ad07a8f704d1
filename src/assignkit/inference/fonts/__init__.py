"""Font fallback for class names in any script. Matplotlib is imported lazily, because its import is slow."""

from collections.abc import Iterator
from functools import cache
from itertools import groupby
from pathlib import Path
from unicodedata import normalize

# Servers and containers usually have no CJK font, so the common characters ship with the package.
_CJK_FONT = Path(__file__).with_name("wqy-microhei-subset.ttf")


def split_by_font(text: str) -> list[tuple[str, Path]]:
    """Split `text` into runs of characters, each with the first font file that has their glyphs."""
    return [("".join(run), path) for path, run in groupby(normalize("NFC", text), _find_font)]


@cache
def _find_font(character: str) -> Path:
    """Return the first font with a glyph for `character`, or the default font if there is none."""
    from matplotlib.font_manager import get_font

    has_glyph = (path for path in _iterate_fonts() if get_font(path).get_char_index(ord(character)))
    return next(has_glyph, next(_iterate_fonts()))


def _iterate_fonts() -> Iterator[Path]:
    """Yield Matplotlib's default font, the packaged CJK font, then the installed fonts, regular ones first."""
    from matplotlib import get_data_path
    from matplotlib.font_manager import fontManager

    yield Path(get_data_path(), "fonts", "ttf", "DejaVuSans.ttf")
    yield _CJK_FONT
    for font in sorted(fontManager.ttflist, key=lambda f: (f.style != "normal", f.weight != 400, f.fname)):
        # "Last Resort" has a placeholder for every character. Matplotlib's list may name deleted files.
        if "lastresort" not in font.name.replace(" ", "").lower() and Path(font.fname).is_file():
            yield Path(font.fname)


def get_font_families(text: str) -> list[str]:
    """Return the `fontfamily` list with which Matplotlib can draw `text`."""
    from matplotlib.font_manager import fontManager, get_font

    paths = dict.fromkeys([next(_iterate_fonts()), *(path for _, path in split_by_font(text))])
    if _CJK_FONT in paths and all(Path(font.fname) != _CJK_FONT for font in fontManager.ttflist):
        fontManager.addfont(_CJK_FONT)
    return [get_font(path).family_name for path in paths]
