"""The content of a table, for the `table` macro."""

from collections.abc import Sequence
from typing import NamedTuple

from somscape.comparison.effect_plots import FormattedEffect


class Cell(NamedTuple):
    text: str
    style: str = ""  #: "text" for a cell that wraps, or "significant".


class Row(NamedTuple):
    label: str
    color: str
    cells: Sequence[Cell]


class Table(NamedTuple):
    row_header: str
    headers: Sequence[str]
    rows: Sequence[Row]

    @property
    def text_headers(self) -> list[str]:
        cells = zip(self.headers, self.rows[0].cells if self.rows else [], strict=False)
        return [header for header, cell in cells if cell.style == "text"]

    @property
    def size(self) -> int:
        """The number of the page's breakpoints (phone, tablet, desktop) that it is too wide for."""
        width = 120
        for index, header in enumerate(self.headers):
            lengths = [len(word) * 1.15 for word in header.split()]
            cells = [row.cells[index] for row in self.rows[:50]]
            lengths += [min(len(text), 10 if style == "text" else 20) for text, style in cells]
            width += int(8 * max(lengths, default=0)) + 18
        return sum(width > limit for limit in (350, 700, 1060))


def make_effect_cells(effect: FormattedEffect) -> list[Cell]:
    style = "significant" * effect.is_significant
    return [Cell(effect.change, style), Cell(effect.interval), Cell(effect.q, style)]
