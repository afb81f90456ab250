"""Choosing a font for a text, measuring it, and fitting it to a width in points."""

import functools
import re
import textwrap
from importlib.util import find_spec
from pathlib import Path

from noto_cjk_sans_jp_regular import FONT_PATH
from PIL import ImageFont

FONT_SIZE = 8.0
CJK_FONT = str(FONT_PATH)

# Latin, Greek, Cyrillic, punctuation and mathematical signs need no font search.
_UNCOMMON_CHARACTER = re.compile(r"[^\x00-\u04ff\u1e00-\u1eff\u2000-\u22ff]")
_WHITESPACE_OR_CONTROL = re.compile(r"[ \x00-\x1f\x7f-\x9f\u2028\u2029]+")
_MEASURING_SIZE = 100


@functools.cache
def _get_default_font(bold: bool) -> str:
    """Return Matplotlib's default font file, without the cost of importing Matplotlib."""
    spec = find_spec("matplotlib")
    assert spec
    assert spec.origin
    return str(Path(spec.origin).parent / f"mpl-data/fonts/ttf/DejaVuSans{'-Bold' * bold}.ttf")


def find_font(text: str, bold: bool = False) -> str:
    """Return the path of the first font, ours or the system's, with every character of `text`."""
    if not _UNCOMMON_CHARACTER.search(text):
        return _get_default_font(bold)
    from matplotlib.font_manager import fontManager, get_font

    installed = sorted(
        font.fname
        for font in fontManager.ttflist
        if (font.style, font.weight) == ("normal", 400) and "Last Resort" not in font.name
    )
    for path in (_get_default_font(bold), CJK_FONT, *installed):
        if Path(path).is_file() and all(map(get_font(path).get_char_index, map(ord, text))):
            return path
    return CJK_FONT


@functools.lru_cache(64)
def load_font(path: str, size: float) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(path, size)


def clean_text(text: str) -> str:
    """Replace each run of whitespace and control characters with one space."""
    return _WHITESPACE_OR_CONTROL.sub(" ", text).strip()


@functools.lru_cache(4096)
def measure_text(text: str, size: float = FONT_SIZE, bold: bool = False) -> float:
    """Return the width of one line of text in points, with as much as possible in DejaVu Sans.

    That font is wider than the alternatives, which a browser may mix within the line.
    """
    text = clean_text(text)
    parts = _UNCOMMON_CHARACTER.sub("", text), "".join(_UNCOMMON_CHARACTER.findall(text))
    lengths = (load_font(find_font(p, bold), _MEASURING_SIZE).getlength(p) for p in parts if p)
    return sum(lengths) * size / _MEASURING_SIZE


def elide_text(text: str, width: float, size: float = FONT_SIZE, bold: bool = False) -> str:
    """Remove the middle of a text wider than `width`: names often differ only at their ends."""
    result, length = text, min(len(text), int(4 * width / size))
    while length > 2 and (
        len(result) > 4 * width / size or measure_text(result, size, bold) > width
    ):
        length -= 1
        result = f"{text[: (length + 1) // 2]}…{text[-(length // 2) :]}"
    return result


def wrap_text(
    text: str, width: float, size: float = FONT_SIZE, bold: bool = False, max_lines: int = 4
) -> list[str]:
    """Break a text into lines no wider than `width`; what exceeds `max_lines` is elided."""
    text = clean_text(elide_text(text, width * max_lines, size, bold))
    lines = [text] if text else []
    length = int(1.15 * len(text) * width / max(measure_text(text, size, bold), 1))
    while length > 1 and any(measure_text(line, size, bold) > width for line in lines):
        lines, length = textwrap.wrap(text, length), length - 1
    return lines
