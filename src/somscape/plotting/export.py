"""Converting a scene to a PNG file or to inline SVG, without importing Matplotlib."""

import base64
import html
import io
import math
import os
from collections.abc import Iterator
from itertools import zip_longest
from pathlib import Path
from typing import Literal

import numpy as np
from PIL import Image, ImageDraw

from somscape.plotting.raster import encode_image
from somscape.plotting.scene import Circles, Paths, Raster, Scene, Text
from somscape.plotting.text import find_font, load_font

SCREEN_DPI, PRINT_DPI = 150, 300

_SUPERSAMPLING = 4  #: Pillow does not antialias shapes.
_SVG_ANCHORS = {"left": "start", "center": "middle", "right": "end"}
_PILLOW_ANCHORS = {"left": "ls", "center": "ms", "right": "rs"}


def save_scene(scene: Scene, path: str | os.PathLike[str], dpi: int = SCREEN_DPI) -> None:
    """Write a PNG, PDF or SVG file, according to the suffix of `path`."""
    if Path(path).suffix.lower() == ".png":
        Path(path).write_bytes(render_png(scene, dpi))
    else:
        from somscape.plotting.figure import SceneFigure

        SceneFigure.from_scene(scene, dpi).savefig(path)


def render_png(scene: Scene, dpi: int = SCREEN_DPI) -> bytes:
    scale = dpi / 72
    image = Image.new("RGB", (round(scene.width * scale), round(scene.height * scale)), "white")
    for shape in scene.shapes:
        xy = shape.xy * scale
        match shape:
            case Raster():
                left, top = np.rint(xy[0]).astype(int).tolist()
                size = np.rint(xy[1] - xy[0]).astype(int).tolist()
                pixels = Image.fromarray(shape.pixels).resize(size, Image.Resampling.NEAREST)
                image.paste(pixels, (left, top))
            case Text():
                _paste_text(image, shape, xy, scale)
            case Circles():
                for center, color in zip(xy, shape.colors, strict=True):
                    _paste_path(image, center[None], color, 2 * shape.radius * scale)
            case Paths():
                for vertices, color in zip(xy, shape.colors, strict=True):
                    _paste_path(image, vertices, color, shape.line_width * scale)
    buffer = io.BytesIO()
    image.save(buffer, "png", compress_level=1, dpi=(dpi, dpi))
    return buffer.getvalue()


def _paste_text(image: Image.Image, shape: Text, xy: np.ndarray, scale: float) -> None:
    font = load_font(find_font(shape.text, shape.bold), shape.size * scale)
    (x, y), anchor = np.rint(xy).astype(int).tolist(), _PILLOW_ANCHORS[shape.align]
    if not shape.vertical:
        ImageDraw.Draw(image).text((x, y), shape.text, shape.color, font, anchor)
        return
    left, top, right, bottom = map(int, font.getbbox(shape.text, anchor=anchor))
    mask = Image.new("L", (right - left, bottom - top))
    ImageDraw.Draw(mask).text((-left, -top), shape.text, 255, font, anchor)
    image.paste(shape.color, (x + top, y - right), mask.rotate(90, expand=True))


def _paste_path(image: Image.Image, vertices: np.ndarray, color: str, width: float) -> None:
    """Draw a polyline; a polygon if `width` is 0; or a disk if there is one vertex."""
    origin = np.floor(vertices.min(axis=0) - width / 2).astype(int)
    size = np.ceil(vertices.max(axis=0) + width / 2 + 0.5).astype(int) - origin
    mask = Image.new("L", (size * _SUPERSAMPLING).tolist())
    draw, points = ImageDraw.Draw(mask), ((vertices - origin) * _SUPERSAMPLING).tolist()
    if len(points) == 1:
        draw.circle(points[0], width / 2 * _SUPERSAMPLING, 255)
    elif width:
        draw.line(points, 255, round(width * _SUPERSAMPLING))
    else:
        draw.polygon(points, 255)
    image.paste(color, origin.tolist(), mask.reduce(_SUPERSAMPLING))


def render_svg(scene: Scene, label: str = "") -> str:
    """Return an `svg` element for an HTML page, described to screen readers by `label`."""
    width, height = math.ceil(scene.width), math.ceil(scene.height)
    return (
        f'<svg viewBox="0 0 {width} {height}" style="--width:{width}" role="img" '
        f'aria-label="{html.escape(label)}">{"".join(_format_elements(scene))}</svg>'
    )


def _format_elements(scene: Scene) -> Iterator[str]:
    for shape in scene.shapes:
        xy = shape.xy.round(1).tolist()
        match shape:
            case Raster():
                (left, top), (right, bottom) = xy
                file_format: Literal["png", "jpeg"] = "jpeg" if shape.extent else "png"
                is_small = max(shape.pixels.shape) <= 400
                encoded = encode_image(shape.pixels, file_format, quick=is_small)
                data = base64.b64encode(encoded).decode()
                yield (
                    f'<image x="{left}" y="{top}" width="{right - left:.1f}" '
                    f'height="{bottom - top:.1f}" preserveAspectRatio="none" '
                    f'image-rendering="{"auto" if shape.extent else "pixelated"}" '
                    f'href="data:image/{file_format};base64,{data}"/>'
                )
            case Text():
                yield (
                    f'<text transform="translate({xy[0]} {xy[1]}){" rotate(-90)" * shape.vertical}"'
                    f' font-size="{shape.size:.3g}" font-weight="{700 if shape.bold else 400}" '
                    f'fill="{shape.color}" text-anchor="{_SVG_ANCHORS[shape.align]}">'
                    f"{html.escape(shape.text)}</text>"
                )
            case Circles() | Paths():
                for points, color, tooltip in zip_longest(xy, shape.colors, shape.tooltips):
                    title = f"<title>{html.escape(tooltip)}</title>" if tooltip else ""
                    if isinstance(shape, Circles):
                        geometry = f'cx="{points[0]}" cy="{points[1]}" r="{shape.radius:.1f}"'
                        yield f'<circle {geometry} fill="{color}">{title}</circle>'
                        continue
                    stroke = f'fill="none" stroke="{color}" stroke-width="{shape.line_width:.1f}"'
                    paint = stroke if shape.line_width else f'fill="{color}"'
                    outline = " ".join([f"{x},{y}" for x, y in points])
                    yield f'<path d="M{outline}" {paint}>{title}</path>'
