"""Packing a tile of rows into SIMD lanes, and its squared distances to four landmarks at a time.

Kernels take their rows as two matrices, one float32 and one float64, of which one is empty.
"""

import numpy as np

from somscape._compute.buffers import allocate_aligned, round_up
from somscape._compute.jit import inline
from somscape._compute.simd.operations import (
    REGISTERS,
    WIDTH,
    Lanes,
    add_pairs,
    convert,
    dot_pairs,
    fma,
    hide_from_optimizer,
    load,
    load_first,
    load_scalar,
    prefetch,
    reinterpret,
    splat,
    store,
    transpose,
)

#: The rows in a tile, whose accumulators for one panel fill half of the registers.
TILE = WIDTH * REGISTERS // 8
#: The landmarks in a panel, as in a blocked matrix product.
PANEL = 4
#: Packed rows and exact landmarks are padded with zeros to a multiple of this many columns.
PAD = max(WIDTH, 8)
#: The maximum norm of a row or landmark in int16, so that no sum overflows.
MAX_INT16_NORM = 32_000

_NO_FLOATS, _NO_DOUBLES = np.empty((0, 0), np.float32), np.empty((0, 0))


def split_by_dtype(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the two matrices that a kernel takes for C-ordered float32 or float64 rows."""
    return (rows, _NO_DOUBLES) if rows.itemsize == 4 else (_NO_FLOATS, rows)


def pad_points(points: np.ndarray) -> np.ndarray:
    """Return `points` in float64, zero-padded to multiples of `PANEL` rows and `PAD` columns."""
    n_points, n_columns = points.shape
    result = allocate_aligned((round_up(n_points, PANEL), round_up(n_columns, PAD)), np.float64)
    result[:n_points, :n_columns] = points
    return result


def make_tile_order(n_rows: int) -> np.ndarray:
    """Return the row indices, padded to a multiple of `TILE` with the last index."""
    order = np.arange(round_up(n_rows, TILE), dtype=np.int32)
    order[n_rows:] = n_rows - 1
    return order


def allocate_tile_buffers(width: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the `rows` and `tile` buffers of `pack_tile`."""
    rows = allocate_aligned(TILE * width, np.float64, None)
    return rows, allocate_aligned((TILE + WIDTH) * width, np.float32, None)


@inline
def load_row_values(floats: np.ndarray, doubles: np.ndarray, row: int, column: int) -> Lanes:
    """Return `PAD` values of a row in float64, with zeros past its end."""
    if len(floats):
        offset, n_remaining = row * floats.shape[1] + column, floats.shape[1] - column
        return convert(load_first(floats, offset, n_remaining, PAD), np.float64)
    return load_first(doubles, row * doubles.shape[1] + column, doubles.shape[1] - column, PAD)


@inline
def pack_tile(
    floats: np.ndarray,
    doubles: np.ndarray,
    order: np.ndarray,
    offset: int,
    center: np.ndarray,
    scale: float,
    rows: np.ndarray,
    tile: np.ndarray,
) -> Lanes:
    """Copy `TILE` rows from `order[offset]` to `rows`; center, scale and transpose into `tile`.

    Returns their squared norms in the tile.
    """
    width = len(center)
    scratch_offset = TILE * width
    for first in range(0, TILE, WIDTH):
        for i in range(WIDTH):
            row = load_scalar(order, offset + first + i)
            next_row, column = load_scalar(order, min(offset + TILE + first + i, len(order) - 1)), 0
            while column < width:
                if len(floats):
                    prefetch(floats, next_row * floats.shape[1] + column)
                else:
                    prefetch(doubles, next_row * doubles.shape[1] + column)
                    prefetch(doubles, next_row * doubles.shape[1] + column + 8)
                values = load_row_values(floats, doubles, row, column)
                store(rows, (first + i) * width + column, values)
                scaled = (values - load(center, column, PAD)) * scale
                store(tile, scratch_offset + i * width + column, convert(scaled, np.float32))
                column = hide_from_optimizer(column + PAD)
        for column in range(0, width, WIDTH):
            transpose(tile, scratch_offset + column, width, tile, column * TILE + first, TILE)
    norms, column = splat(np.float32(0), TILE), 0
    while column < floats.shape[1] + doubles.shape[1]:
        x = load(tile, column * TILE, TILE)
        norms, column = fma(x, x, norms), hide_from_optimizer(column + 1)
    return norms


@inline
def compute_panel_distances(
    tile: np.ndarray, row_norms: Lanes, panels: np.ndarray, norms: np.ndarray, slot: int
) -> tuple[Lanes, Lanes, Lanes, Lanes]:
    """Return ‖x‖² + ‖m‖² - 2 x·m for the tile's rows and the four landmarks from `slot` on."""
    a, b = row_norms + load_scalar(norms, slot), row_norms + load_scalar(norms, slot + 1)
    c, d = row_norms + load_scalar(norms, slot + 2), row_norms + load_scalar(norms, slot + 3)
    n_columns, column = panels.shape[1] // PANEL, 0
    while column < n_columns:
        x, offset = load(tile, column * TILE, TILE), slot * n_columns + column * PANEL
        a, b = fma(x, load_scalar(panels, offset), a), fma(x, load_scalar(panels, offset + 1), b)
        c, d = (
            fma(x, load_scalar(panels, offset + 2), c),
            fma(x, load_scalar(panels, offset + 3), d),
        )
        column = hide_from_optimizer(column + 1)
    return a, b, c, d


@inline
def quantize_tile(tile: np.ndarray, n_columns: int) -> Lanes:
    """Round a tile, in place, to int16 with two columns per lane; return half its squared norms.

    The result is undefined for a row whose norm exceeds `MAX_INT16_NORM`.
    """
    norms = splat(np.int32(0), TILE)
    for pair in range((n_columns + 1) // 2):
        # Adding 1.5 * 2**23 leaves the nearest integer in the low bits.
        low = reinterpret(load(tile, 2 * pair * TILE, TILE) + 12582912.0, np.int32)
        high = reinterpret(load(tile, (2 * pair + 1) * TILE, TILE) + 12582912.0, np.int32)
        pairs = low & 0xFFFF | high << 16
        store(tile, pair * TILE, reinterpret(pairs, np.float32))
        norms += dot_pairs(pairs, pairs)
    return norms >> 1


@inline
def _splat_int32(panels: np.ndarray, offset: int) -> Lanes:
    return reinterpret(splat(load_scalar(panels, offset), TILE), np.int32)


@inline
def compute_panel_distances_int16(
    tile: np.ndarray, panels: np.ndarray, norms: np.ndarray, slot: int
) -> tuple[Lanes, Lanes, Lanes, Lanes]:
    """Return ‖m‖² / 2 - x·m in int32, for a quantized tile and int16 panels."""
    a, b = _splat_int32(norms, slot), _splat_int32(norms, slot + 1)
    c, d = _splat_int32(norms, slot + 2), _splat_int32(norms, slot + 3)
    n_pairs, pair = panels.shape[1] // PANEL, 0
    while pair < n_pairs:
        x, offset = (
            reinterpret(load(tile, pair * TILE, TILE), np.int32),
            slot * n_pairs + pair * PANEL,
        )
        a += dot_pairs(x, _splat_int32(panels, offset))
        b += dot_pairs(x, _splat_int32(panels, offset + 1))
        c += dot_pairs(x, _splat_int32(panels, offset + 2))
        d += dot_pairs(x, _splat_int32(panels, offset + 3))
        pair = hide_from_optimizer(pair + 1)
    return a, b, c, d


@inline
def compute_exact_distances(
    rows: np.ndarray, offset: int, step: int, landmarks: np.ndarray, ids: tuple[int, int, int, int]
) -> Lanes:
    """Return four float64 squared distances, in the first four of eight lanes.

    They are between the rows at `offset`, `offset + step` and so on, and the landmarks `ids`. Every
    exact distance is computed here, so all search paths return the same bits.
    """
    width = landmarks.shape[1]
    a = b = c = d = splat(0.0, 8)
    j = 0
    while j < width:
        p = load(rows, offset + j, 8) - load(landmarks, ids[0] * width + j, 8)
        q = load(rows, offset + step + j, 8) - load(landmarks, ids[1] * width + j, 8)
        r = load(rows, offset + 2 * step + j, 8) - load(landmarks, ids[2] * width + j, 8)
        s = load(rows, offset + 3 * step + j, 8) - load(landmarks, ids[3] * width + j, 8)
        a, b, c, d = fma(p, p, a), fma(q, q, b), fma(r, r, c), fma(s, s, d)
        j = hide_from_optimizer(j + 8)
    halves = add_pairs(add_pairs(a, b), add_pairs(c, d))
    return add_pairs(halves, halves)
