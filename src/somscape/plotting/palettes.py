"""Colors for categories and for quantities, as rows of 8-bit red, green and blue."""

import colorsys
import functools

import numpy as np

from somscape._data.sampling import compute_sampling_keys

#: For rows that have no value or no cluster.
MISSING_COLOR = np.array([190, 194, 200], np.uint8)

# The first, which go to the largest clusters, differ the most. All contrast with white and black.
_CATEGORY_COLORS = """
    3b7dd8 f28522 2ea44f df3b45 9160d1 17b5c4 e86bb5 a3732e a8bd1f 1f7a72
    f2c014 a62d74 7fb2f0 fa8f7d 6fcf97 5546b8 b34a17 c9a0ea 5f7f1d 6b8299
    d12fc4 d9b27c 14609e 8f3f3f 48d6d0 857a12 f5a3c7 7a4f86 63c232 8c8ff5
"""
# Distinct from the populations' colors, and safe for color-blind readers; the reference is gray.
_GROUP_COLORS = "4d5a6a d55e00 009e73 0072b2 cc79a7 e69f00 56b4e9"
# Evenly spaced samples of the color maps that the report uses, so it need not import Matplotlib.
_RAMP_SAMPLES = {
    "viridis": """
        440154 471669 472a79 433c84 3c4d8a 355d8c 2e6c8e 287a8e 23898d
        1e978a 20a585 2eb27c 45bf6f 64cb5d 88d547 afdc2e d7e219 fde724
    """,
    "magma_r": """
        fbfcbf fde1a3 fec689 feaa74 fc8e63 f7715b ec585f d9466a c23a75
        a9327c 912a80 792281 61187f 4a1079 301065 1a1041 09071f 000003
    """,
    "coolwarm": """
        3a4cc0 4c66d6 5f7ee7 7395f4 87aafc 9cbcfe b0cbfb c3d5f2 d5dbe5
        e4d8d1 efcdbb f6bda4 f6aa8c f29375 e9795e db5c4a c93b37 b30326
    """,
}


def parse_hex_colors(text: str) -> np.ndarray:
    return np.frombuffer(bytes.fromhex(text), np.uint8).reshape(-1, 3)


def format_hex_color(color: np.ndarray) -> str:
    """Return a color in the notation of CSS and Matplotlib."""
    return "#" + bytes(color.astype(np.uint8)).hex()


def get_category_colors(count: int) -> np.ndarray:
    """Return `count` colors. A category keeps its color when more are added."""
    listed = parse_hex_colors(_CATEGORY_COLORS)
    generated = [
        colorsys.hls_to_rgb(hue, (0.38, 0.52, 0.66)[i % 3], (0.7, 0.45)[i % 2])
        for i, hue in enumerate(compute_sampling_keys(np.arange(count - len(listed))))
    ]
    return np.vstack([listed, np.reshape(generated, (-1, 3)) * 255]).astype(np.uint8)[:count]


def get_group_colors(count: int) -> np.ndarray:
    """Return `count` colors for groups of samples."""
    listed = parse_hex_colors(_GROUP_COLORS)
    return listed[:count] if count <= len(listed) else get_category_colors(count)


@functools.cache
def get_color_ramp(name: str = "viridis") -> np.ndarray:
    """Return the 256 colors of a Matplotlib color map, read-only."""
    if name in _RAMP_SAMPLES:
        samples = parse_hex_colors(_RAMP_SAMPLES[name])
        levels = np.linspace(0, 255, len(samples))
        channels = [np.interp(range(256), levels, channel) for channel in samples.T]
        colors = np.rint(np.column_stack(channels)).astype(np.uint8)
    else:
        from matplotlib import colormaps

        colors = colormaps[name](np.linspace(0, 1, 256), bytes=True)[:, :3].copy()
    colors.flags.writeable = False
    return colors


def compute_value_range(values: np.ndarray) -> tuple[float, float]:
    """Return limits for a color scale that are robust to outliers."""
    finite = values[np.isfinite(values)]
    if not finite.size:
        return 0.0, 1.0
    low, high = np.quantile(finite, [0.01, 0.995])
    if low == high:
        low, high = finite.min(), finite.max()
    return float(low), float(high if high > low else low + max(1, abs(low)))


def compute_levels(values: np.ndarray, limits: tuple[float, float]) -> np.ndarray:
    """Return each value's index into a ramp of 256 colors, clipped to `limits`; -1 for NaN."""
    levels = np.clip((values - limits[0]) * (255 / (limits[1] - limits[0])) + 0.5, 0, 255)
    return np.where(np.isnan(levels), -1, levels).astype(np.int32)


def map_value_colors(
    values: np.ndarray, limits: tuple[float, float], ramp: str = "viridis"
) -> np.ndarray:
    """Return a color for each value, and `MISSING_COLOR` for NaN."""
    return np.vstack([get_color_ramp(ramp), MISSING_COLOR])[compute_levels(values, limits)]
