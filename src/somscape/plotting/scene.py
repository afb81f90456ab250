"""A figure as a list of shapes, independent of its output format.

Importing Matplotlib and drawing its axes takes longer than mapping a small file. So each figure is
laid out once, as a `Scene`, and only PDF files and the Python interface convert it to Matplotlib.
Coordinates are in points, from the top left corner.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from somscape.plotting.text import FONT_SIZE, clean_text, wrap_text

type Alignment = Literal["left", "center", "right"]

TEXT_COLOR, MUTED_COLOR, LINE_COLOR = "#1f2933", "#5d6976", "#b8c0c8"


class Text(NamedTuple):
    """One line, with `xy` on its baseline. Vertical text reads upward."""

    xy: np.ndarray
    text: str
    size: float
    color: str
    align: Alignment
    bold: bool
    vertical: bool


class Paths(NamedTuple):
    """Polylines of shape (n_paths, n_vertices, 2), or polygons if `line_width` is 0."""

    xy: np.ndarray
    colors: Sequence[str]
    line_width: float
    tooltips: Sequence[str]


class Circles(NamedTuple):
    xy: np.ndarray
    colors: Sequence[str]
    radius: float
    tooltips: Sequence[str]


class Raster(NamedTuple):
    """RGB pixels between the corners `xy`: a map if it has an `extent`, else a grid of cells."""

    xy: np.ndarray
    pixels: np.ndarray
    extent: tuple[float, float, float, float] | None


type Shape = Text | Paths | Circles | Raster


@dataclass
class Scene:
    """Shapes in drawing order, on a white rectangle. Tooltips appear only in the report."""

    width: float
    height: float
    shapes: list[Shape] = field(default_factory=list)

    def add_text(
        self,
        x: float,
        y: float,
        text: str,
        *,
        size: float = FONT_SIZE,
        color: str = TEXT_COLOR,
        align: Alignment = "left",
        bold: bool = False,
        vertical: bool = False,
    ) -> None:
        """Add a line of text whose capital letters are centered on `y`, or on `x` if `vertical`."""
        if text := clean_text(text):
            xy = np.array([x + 0.36 * size, y] if vertical else [x, y + 0.36 * size])
            self.shapes.append(Text(xy, text, size, color, align, bold, vertical))

    def add_paths(
        self,
        xy: ArrayLike,
        colors: str | Sequence[str] = LINE_COLOR,
        line_width: float = 0.6,
        tooltips: Sequence[str] = (),
    ) -> None:
        if len(xy := np.asarray(xy, float)):
            colors = [colors] * len(xy) if isinstance(colors, str) else colors
            self.shapes.append(Paths(xy, colors, line_width, tooltips))

    def add_rectangles(
        self, boxes: ArrayLike, colors: str | Sequence[str], tooltips: Sequence[str] = ()
    ) -> None:
        """Add filled rectangles, each given as left, top, width and height."""
        boxes = np.reshape(boxes, (-1, 2, 2))
        corners = boxes[:, :1] + boxes[:, 1:] * [[0, 0], [1, 0], [1, 1], [0, 1]]
        self.add_paths(corners, colors, 0, tooltips)

    def add_circles(
        self,
        xy: ArrayLike,
        colors: str | Sequence[str],
        radius: float,
        tooltips: Sequence[str] = (),
    ) -> None:
        if len(xy := np.asarray(xy, float)):
            colors = [colors] * len(xy) if isinstance(colors, str) else colors
            self.shapes.append(Circles(xy, colors, radius, tooltips))

    def add_raster(
        self,
        box: tuple[float, float, float, float],
        pixels: np.ndarray,
        extent: tuple[float, float, float, float] | None = None,
    ) -> None:
        self.shapes.append(Raster(np.reshape(box, (2, 2)).cumsum(axis=0), pixels, extent))

    def add_scene(self, x: float, y: float, scene: Scene) -> None:
        self.shapes += [shape._replace(xy=np.add(shape.xy, (x, y))) for shape in scene.shapes]


def stack_scenes(scenes: Sequence[Scene | None], gap: float = 0) -> Scene:
    """Arrange scenes from top to bottom, skipping None and those without height."""
    return arrange_grid([scene for scene in scenes if scene and scene.height], 1, gap)


def arrange_grid(
    scenes: Sequence[Scene], column_count: int, gap: float = 12, *, align_bottom: bool = False
) -> Scene:
    """Arrange scenes in rows of `column_count`; a column is as wide as its widest scene."""
    column_count = min(column_count, len(scenes))
    widths = [max(s.width for s in scenes[i::column_count]) + gap for i in range(column_count)]
    grid = Scene(max(sum(widths) - gap, 0), 0)
    for start in range(0, len(scenes), column_count or 1):
        row = scenes[start : start + column_count]
        top, height = grid.height + gap * bool(start), max(scene.height for scene in row)
        for column, scene in enumerate(row):
            grid.add_scene(
                sum(widths[:column]), top + (height - scene.height) * align_bottom, scene
            )
        grid.height = top + height
    return grid


def draw_heading(title: str, subtitle: str, width: float, size: float = FONT_SIZE) -> Scene:
    """Draw a bold title above a smaller subtitle, both wrapped to `width`."""
    scene = Scene(width, 0)
    styles = (title, size, True, TEXT_COLOR), (subtitle, size / 2 + 3, False, MUTED_COLOR)
    for text, font_size, bold, color in styles:
        for line in wrap_text(text, width, font_size, bold):
            y = scene.height + 0.7 * font_size
            scene.add_text(0, y, line, size=font_size, color=color, bold=bold)
            scene.height += 1.4 * font_size
    return scene


class Chart(NamedTuple):
    """The panels of one figure. A file has them in a grid; the report reflows them."""

    panels: Sequence[Scene]
    title: str = ""
    subtitle: str = ""
    legend: Scene | None = None
    column_count: int = 4
    align_bottom: bool = True

    def compose(self) -> Scene:
        """Return the whole figure, with its heading, its legend and a margin."""
        grid = arrange_grid(self.panels, self.column_count, align_bottom=self.align_bottom)
        heading = draw_heading(self.title, self.subtitle, max(grid.width, 260), size=11)
        content = stack_scenes([heading, self.legend, grid], gap=8)
        page = Scene(content.width + 24, content.height + 24)
        page.add_scene(12, 12, content)
        return page
