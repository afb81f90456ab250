import pytest
from matplotlib.ft2font import FT2Font

from somscape.plotting.names import format_number, format_percent
from somscape.plotting.text import elide_text, find_font, measure_text, wrap_text

LONG_NAME = "CD45RA- CCR7+ central memory CD4 T cells, activated, second subset"


@pytest.mark.parametrize(
    "text", ["γδ T", "制御性T細胞", "调节性细胞", "조절 세포", "Клетки", "תאים"]
)
@pytest.mark.parametrize("bold", [False, True])
def test_the_font_has_every_character(text, bold):
    font = FT2Font(find_font(text, bold))
    assert all(font.get_char_index(ord(character)) for character in text)


@pytest.mark.parametrize("text", [LONG_NAME, "W" * 40, "制御性細胞" * 8])
def test_wrapped_lines_fit_and_lose_no_character(text):
    lines = wrap_text(text, 130, bold=True)
    assert 1 < len(lines) <= 4
    assert max(measure_text(line, bold=True) for line in lines) <= 130
    assert "".join(lines).replace(" ", "") == text.replace(" ", "")


@pytest.mark.parametrize("text", [LONG_NAME, "a" * 1_000_000 + "subset"])
def test_elided_text_fits_and_retains_both_ends(text):
    elided = elide_text(text, 100)
    assert 85 < measure_text(elided) <= 100
    assert elided.startswith(text[:6])
    assert elided.endswith("subset")
    assert elide_text("B cells", 100) == "B cells"


def test_small_numbers_are_not_rounded_to_zero():
    assert list(map(format_percent, [0, 2e-5, 2e-4, 0.25])) == ["0.0%", "<0.01%", "0.02%", "25.0%"]
    assert list(map(format_number, [-0.004, 2, 1234.5, float("nan")])) == [
        "−0.004",
        "2.00",
        "1,234",
        "–",
    ]
