"""Converting a scene to a Matplotlib figure, without pyplot."""

import io
import os
from typing import IO, Any

import matplotlib
from matplotlib.artist import Artist
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.collections import LineCollection, PatchCollection, PolyCollection
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.patches import Circle
from matplotlib.text import Text as TextArtist
from matplotlib.transforms import Affine2D

from somscape.plotting.scene import Circles, Paths, Raster, Scene, Text
from somscape.plotting.text import find_font

_METADATA_WITHOUT_DATE = {"pdf": {"CreationDate": None}, "svg": {"Date": None}}


class SceneFigure(Figure):
    """A figure that displays in a notebook, and saves reproducibly with text as text.

    Each raster is an `Axes`, a map's in its coordinates. Other shapes belong to the figure itself.
    """

    @classmethod
    def from_scene(cls, scene: Scene, dpi: int) -> SceneFigure:
        figure = cls((scene.width / 72, scene.height / 72), dpi, facecolor="white")
        figure.set_layout_engine("none")
        FigureCanvasAgg(figure)
        to_fractions = Affine2D().scale(1 / scene.width, -1 / scene.height).translate(0, 1)
        transform = to_fractions + figure.transFigure
        for zorder, shape in enumerate(scene.shapes):
            if isinstance(shape, Raster):
                (left, top), (right, bottom) = to_fractions.transform(shape.xy)
                axes = figure.add_axes((left, bottom, right - left, top - bottom), zorder=zorder)
                axes.set_axis_off()
                axes.imshow(
                    shape.pixels,
                    aspect="auto",
                    interpolation="none" if shape.extent else "nearest",
                    origin="upper",
                    extent=shape.extent,
                )
            elif isinstance(shape, Text):
                _add_text(figure, shape).set(transform=transform, zorder=zorder)
            else:
                figure.add_artist(_create_collection(shape)).set(transform=transform, zorder=zorder)
        return figure

    def savefig(self, fname: str | os.PathLike[str] | IO[bytes], **options: Any) -> None:  # type: ignore[override]
        file_format = options.get("format") or str(fname).rpartition(".")[2].lower()
        if file_format in _METADATA_WITHOUT_DATE:
            options.setdefault("metadata", _METADATA_WITHOUT_DATE[file_format])
        elif file_format == "png":
            options.setdefault("pil_kwargs", {"compress_level": 2})
        # Matplotlib embeds every font as TrueType under type 42, which corrupts an OpenType font.
        fonts = {text.get_fontproperties().get_file() for text in self.findobj(TextArtist)}
        font_type = 3 if any(font and not str(font).endswith(".ttf") for font in fonts) else 42
        with matplotlib.rc_context(
            {"pdf.fonttype": font_type, "svg.fonttype": "none", "svg.hashsalt": "somscape"}
        ):
            super().savefig(fname, **options)

    def _repr_png_(self) -> bytes:
        buffer = io.BytesIO()
        self.savefig(buffer, format="png", dpi=150)
        return buffer.getvalue()


def _add_text(figure: Figure, shape: Text) -> Artist:
    font = FontProperties(
        family=["DejaVu Sans", "sans-serif"],
        weight="bold" if shape.bold else "normal",
        size=shape.size,
        fname=find_font(shape.text, shape.bold),
    )
    return figure.text(
        shape.xy[0],
        shape.xy[1],
        shape.text,
        color=shape.color,
        fontproperties=font,
        horizontalalignment=shape.align,
        rotation=90 * shape.vertical,
        rotation_mode="anchor",
        usetex=False,
        parse_math=False,
    )


def _create_collection(shape: Circles | Paths) -> Artist:
    if isinstance(shape, Circles):
        circles = [Circle(center, shape.radius) for center in shape.xy]
        return PatchCollection(circles, facecolors=shape.colors, linewidths=0)
    if shape.line_width:
        return LineCollection(list(shape.xy), colors=shape.colors, linewidths=shape.line_width)
    return PolyCollection(list(shape.xy), facecolors=shape.colors, linewidths=0)
