"""Kernels that render rows as dots: colors are accumulated per pixel, then shaded."""

import numpy as np

from somscape._compute.jit import (
    Bytes,
    FloatRows,
    Floats,
    Ints,
    Longs,
    OutBytes,
    OutFloats,
    kernel,
)
from somscape._compute.simd.operations import fma, load, store


@kernel
def accumulate_dots(
    xy: FloatRows,
    codes: Ints,
    table: FloatRows,
    selected: Bytes,
    left: float,
    top: float,
    x_scale: float,
    y_scale: float,
    width: int,
    height: int,
    margin: int,
    offsets: Longs,
    coverage: Floats,
    sums: OutFloats,
    gray_sums: OutFloats,
) -> None:
    """Add each row's color, `table[code]`, to the four `sums` of the pixels that its dot covers.

    A row adds to `gray_sums` instead if its code is negative, or if `selected` is not empty and
    does not mark it. Rows within `margin` pixels of the edge are skipped, as is NaN.
    """
    for i in range(len(xy)):
        x, y = (xy[i, 0] - left) * x_scale, (top - xy[i, 1]) * y_scale
        if not ((x >= margin) & (x < width - margin) & (y >= margin) & (y < height - margin)):
            continue
        center = int(y) * width + int(x)
        if codes[i] < 0 or (len(selected) > 0 and selected[i] == 0):
            for j in range(len(offsets)):
                gray_sums[np.uint64(center + offsets[j])] += coverage[j]
        else:
            color = load(table, 4 * codes[i], 4)
            for j in range(len(offsets)):
                index = 4 * (center + offsets[j])
                store(sums, index, fma(color, coverage[j], load(sums, index, 4)))


@kernel
def shade_pixels(
    sums: OutFloats,
    gray_sums: OutFloats,
    ramp: FloatRows,
    tone_curve: FloatRows,
    steps_per_dot: np.float32,
    background: Floats,
    gray: Floats,
    image: OutBytes,
) -> None:
    """Composite the covered pixels onto `image`, which holds the background; zero the sums.

    A pixel gets its dots' mean color; with a `ramp`, the mean's first channel indexes the ramp.
    `tone_curve` gives an opacity and a brightness for each step in the number of dots.
    """
    last = np.float32(len(tone_curve) - 1)
    for pixel in range(len(gray_sums)):
        dot_count = sums[4 * pixel + 3]
        if dot_count + gray_sums[pixel] == 0:
            continue
        gray_opacity = tone_curve[int(min(gray_sums[pixel] * steps_per_dot, last)), 0]
        tone = int(min(dot_count * steps_per_dot, last))
        opacity, brightness = tone_curve[tone, 0], tone_curve[tone, 1]
        inverse_count = np.float32(1) / max(dot_count, np.float32(1e-6))
        level = min(int(sums[4 * pixel] * inverse_count + np.float32(0.5)), len(ramp) - 1)
        for channel in range(3):
            base = background[channel] + gray_opacity * (gray[channel] - background[channel])
            if len(ramp):
                color = ramp[level, channel]
            else:
                color = min(sums[4 * pixel + channel] * inverse_count * brightness, np.float32(255))
            image[3 * pixel + channel] = int(base + opacity * (color - base) + np.float32(0.5))
        gray_sums[pixel] = 0
        for channel in range(4):
            sums[4 * pixel + channel] = 0
