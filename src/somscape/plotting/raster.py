"""Rendering any number of points as an RGB image, for the figures and the explorer."""

import io
import math
from typing import Literal, NamedTuple

import numpy as np

from somscape._data.sampling import compute_sampling_keys
from somscape.plotting.palettes import compute_levels, get_color_ramp

#: The background, and the color of rows that have none. The first must match viewer.css.
THEMES = {"light": ((255, 255, 255), (208, 212, 220)), "dark": ((16, 19, 26), (58, 64, 80))}

_TONE_STEPS = 8  #: Entries of the tone curve for each dot on a pixel.
_SATURATED_BRIGHTNESS = {"light": 0.68, "dark": 1.35}
_LEVEL_TABLE = np.c_[np.arange(256), np.zeros((256, 2)), np.ones(256)].astype(np.float32)


def to_plane(positions: np.ndarray) -> np.ndarray:
    """Return positions in two dimensions: a third is dropped, and one is jittered into a strip."""
    if positions.shape[1] > 1:
        return positions[:, :2]
    height = max(float(np.ptp(positions)), 1) / 10 if len(positions) else 0
    return np.column_stack([positions, compute_sampling_keys(np.arange(len(positions))) * height])


class Viewport(NamedTuple):
    """A rectangle of the map: its center, pixels per map unit, and size in pixels."""

    x: float
    y: float
    scale: float
    width: int
    height: int
    aspect: float = 1  #: The vertical scale, relative to `scale`.

    @classmethod
    def from_points(cls, xy: np.ndarray, size: int, anchors: np.ndarray | None = None) -> Viewport:
        """Enclose all `anchors`, and all points except outliers.

        The longer side has `size` pixels, and the shorter at least half as many.
        """
        xy = xy[:: len(xy) // 50_000 + 1]
        xy = xy[np.isfinite(xy).all(axis=1)]
        corners = [np.quantile(xy, [0.001, 0.999], axis=0)] if len(xy) else []
        enclosed = np.vstack([*corners, *([] if anchors is None else [anchors])] or [np.zeros(2)])
        low, high = enclosed.min(axis=0), enclosed.max(axis=0)
        longer = float((high - low).max())
        if longer <= 1e-6 * np.abs(enclosed).max():  # The points differ only by rounding.
            longer = 1.0
        sides = np.maximum(high - low, longer / 2) + 0.08 * longer
        scale, (x, y) = size / float(sides.max()), ((low + high) / 2).tolist()
        return cls(x, y, scale, *(round(side * scale) for side in sides.tolist()))

    def resize(self, size: int) -> Viewport:
        """Return the same rectangle with `size` pixels on its longer side."""
        factor = size / max(self.width, self.height)
        width, height = round(self.width * factor), round(self.height * factor)
        return self._replace(scale=self.scale * factor, width=width, height=height)

    @property
    def extent(self) -> tuple[float, float, float, float]:
        """Left, right, bottom and top, in map units."""
        dx, dy = self.width / self.scale / 2, self.height / (self.scale * self.aspect) / 2
        return self.x - dx, self.x + dx, self.y - dy, self.y + dy


class ColorTable(NamedTuple):
    """The color of each point: `table[codes]`, or gray where a code is negative.

    A row of `table` is red, green, blue and 1. With a `ramp`, its first number is an index into
    that ramp instead, so that overlapping points show their mean value and not their mean color.
    """

    codes: np.ndarray
    table: np.ndarray
    ramp: np.ndarray | None = None

    @classmethod
    def from_categories(cls, codes: np.ndarray, colors: np.ndarray) -> ColorTable:
        table = np.column_stack([colors, np.ones(len(colors))]).astype(np.float32)
        return cls(np.ascontiguousarray(codes, np.int32), table)

    @classmethod
    def from_levels(cls, levels: np.ndarray, ramp: str = "viridis") -> ColorTable:
        return cls(levels, _LEVEL_TABLE, get_color_ramp(ramp))

    @classmethod
    def from_values(
        cls, values: np.ndarray, limits: tuple[float, float], ramp: str = "viridis"
    ) -> ColorTable:
        return cls.from_levels(compute_levels(values, limits), ramp)


class DotRenderer:
    """Renders points as dots, reusing its buffers. Only one thread may use it at a time."""

    def __init__(self) -> None:
        self._sums = self._gray_sums = np.zeros(0, np.float32)

    def render(
        self,
        xy: np.ndarray,
        colors: ColorTable,
        viewport: Viewport,
        radius: float,
        *,
        opacity: float = 0.6,
        weight: float = 1,
        saturation: int = 128,
        theme: str = "light",
        selected: np.ndarray | None = None,
    ) -> np.ndarray:
        """Return an image of shape (height, width, 3), shaded by the density of dots.

        Parameters
        ----------
        radius, opacity : of one dot; `radius` is in pixels.
        weight : the number of dots that each point counts as in the shading.
        saturation : the number of dots on a pixel at which the shading ends.
        selected : a mask; the other points are gray.
        """
        from somscape._compute.cpu.raster import accumulate_dots, shade_pixels

        coverage = compute_dot_coverage(radius)
        margin = len(coverage) // 2
        width, height = viewport.width + 2 * margin, viewport.height + 2 * margin
        if len(self._gray_sums) < width * height:
            self._sums = np.zeros(4 * width * height, np.float32)
            self._gray_sums = np.zeros(width * height, np.float32)
        buffers = self._sums[: 4 * width * height], self._gray_sums[: width * height]
        rows, columns = np.nonzero(coverage)
        accumulate_dots(
            np.ascontiguousarray(xy, np.float32),
            colors.codes,
            colors.table,
            np.zeros(0, np.uint8) if selected is None else selected.view(np.uint8),
            viewport.x - width / 2 / viewport.scale,
            viewport.y + height / 2 / (viewport.scale * viewport.aspect),
            viewport.scale,
            viewport.scale * viewport.aspect,
            width,
            height,
            margin,
            (rows - margin) * width + columns - margin,
            coverage[rows, columns],
            *buffers,
        )
        background, gray = np.array(THEMES[theme], np.float32)
        image = np.tile(background.astype(np.uint8), (width, 1))[None].repeat(height, axis=0)
        ramp = (np.zeros((0, 3)) if colors.ramp is None else colors.ramp).astype(np.float32)
        tone_curve = _compute_tone_curve(opacity, saturation, theme)
        steps = np.float32(_TONE_STEPS * weight)
        shade_pixels(*buffers, ramp, tone_curve, steps, background, gray, image.ravel())
        return image[margin : height - margin, margin : width - margin]


def compute_dot_coverage(radius: float) -> np.ndarray:
    """Return the fraction of each pixel of a square that a dot covers."""
    radius = max(radius, 0.5)
    margin = max(math.ceil(radius - 0.6), 0)
    rows, columns = np.ogrid[-margin : margin + 1, -margin : margin + 1]
    coverage = np.clip(radius + 0.5 - np.hypot(rows, columns), 0, 1).astype(np.float32)
    return np.where(coverage > 0.1, coverage, 0)


def _compute_tone_curve(opacity: float, saturation: int, theme: str) -> np.ndarray:
    """Return the opacity and the brightness of a pixel, by the number of dots on it."""
    dots = np.arange(saturation * _TONE_STEPS) / _TONE_STEPS
    opacities = np.minimum(dots, 1) * (1 - (1 - opacity) ** np.maximum(dots, 1))
    density = np.log1p(dots) / np.log1p(saturation)
    brightness = 1 + (_SATURATED_BRIGHTNESS[theme] - 1) * density**2
    return np.column_stack([opacities, brightness]).astype(np.float32)


def render_points(
    xy: np.ndarray, colors: ColorTable, viewport: Viewport, point_count: int | None = None
) -> np.ndarray:
    """Render a figure's points, larger if they are few.

    Panels that are to be compared pass one `point_count`, which gives them one dot size.
    """
    spacing = math.sqrt(viewport.width * viewport.height / max(point_count or len(xy), 1))
    radius = min(0.4 * spacing, max(viewport.width, viewport.height) / 150)
    opacity = 0.55 if colors.ramp is None else 0.85
    return DotRenderer().render(xy, colors, viewport, radius, opacity=opacity, saturation=24)


def encode_image(
    image: np.ndarray, file_format: Literal["png", "jpeg"] = "png", *, quick: bool = False
) -> bytes:
    """Return an image as a PNG or JPEG file; a `quick` JPEG has subsampled color."""
    from PIL import Image

    buffer = io.BytesIO()
    quality, subsampling = (80, "4:2:0") if quick else (88, "4:4:4")
    Image.fromarray(image).save(
        buffer, file_format, compress_level=2, quality=quality, subsampling=subsampling
    )
    return buffer.getvalue()
