"""Testing which points lie in a polygon."""

import numpy as np

_BAND_COUNT = 2**12


def find_points_in_polygon(xy: np.ndarray, vertices: np.ndarray) -> np.ndarray:
    """Mark the points inside a polygon by the even-odd rule. NaN is outside.

    Points are sorted into horizontal bands, so that an edge is tested only against those near its
    own range of y, and the time hardly depends on the number of vertices.
    """
    low, high = vertices.min(axis=0), vertices.max(axis=0)
    x, y = xy.T
    rows = np.flatnonzero((x >= low[0]) & (x <= high[0]) & (y >= low[1]) & (y <= high[1]))
    scale = (_BAND_COUNT - 1) / max(high[1] - low[1], 1e-300)
    bands = ((y[rows] - low[1]) * scale).astype(np.uint16)
    rows = rows[np.argsort(bands, kind="stable")]
    offsets = np.append(0, np.bincount(bands, minlength=_BAND_COUNT).cumsum())
    vertex_bands = ((vertices[:, 1] - low[1]) * scale).astype(np.intp)
    x, y = x[rows].astype(np.float64), y[rows].astype(np.float64)
    inside = np.zeros(len(rows), bool)
    for i in range(len(vertices)):
        (x0, y0), (x1, y1) = vertices[i - 1], vertices[i]
        if y0 != y1:
            first, last = sorted([vertex_bands[i - 1], vertex_bands[i]])
            near = slice(offsets[first], offsets[last + 1])
            spans = (y0 > y[near]) != (y1 > y[near])
            inside[near] ^= spans & (x[near] < x0 + (y[near] - y0) * ((x1 - x0) / (y1 - y0)))
    mask = np.zeros(len(xy), bool)
    mask[rows] = inside
    return mask
