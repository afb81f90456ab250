"""Greedy k-means++ (Arthur and Vassilvitskii 2007), with four candidates for each seed."""

import numpy as np

from somscape._compute.buffers import allocate_aligned, round_up
from somscape._compute.cpu.packed_landmarks import AffineScaling
from somscape._compute.cpu.tiles import TILE
from somscape._compute.jit import (
    DoubleRows,
    FloatRows,
    Floats,
    OutDoubleRows,
    OutFloatRows,
    OutLongs,
    inline,
    kernel,
)
from somscape._compute.simd.operations import (
    Lanes,
    fma,
    load,
    load_scalar,
    minimum,
    reduce_sum,
    splat,
    store,
)

# The work arrays have a row for each of four candidates, then this row for the chosen seeds.
_SEEDS = 4
_WORK_PER_CALL = 2**30


@inline
def _sample_row(
    min_distances: np.ndarray, weights: np.ndarray, potentials: np.ndarray, threshold: float
) -> int:
    """Sample a row with probability proportional to its weight times its `min_distances`."""
    tile = row = 0
    for candidate in range(potentials.shape[1]):
        if potentials[_SEEDS, candidate] > 0:
            tile = candidate
            if threshold < potentials[_SEEDS, tile]:
                break
            threshold -= potentials[_SEEDS, tile]
    for candidate in range(tile * TILE, (tile + 1) * TILE):
        potential = min_distances[_SEEDS, candidate] * weights[candidate]
        if potential > 0:
            row = candidate
            threshold -= potential
            if threshold < 0:
                break
    return row


@inline
def _compute_candidate_distances(
    tiles: np.ndarray, tile: int, offsets: tuple[int, ...]
) -> tuple[Lanes, Lanes, Lanes, Lanes]:
    size = tiles.shape[1]
    a = b = c = d = splat(np.float32(0), TILE)
    for offset in range(0, size, TILE):
        x = load(tiles, tile * size + offset, TILE)
        p = x - load_scalar(tiles, offsets[0] + offset)
        q = x - load_scalar(tiles, offsets[1] + offset)
        r = x - load_scalar(tiles, offsets[2] + offset)
        s = x - load_scalar(tiles, offsets[3] + offset)
        a, b, c, d = fma(p, p, a), fma(q, q, b), fma(r, r, c), fma(s, s, d)
    return a, b, c, d


@inline
def _get_row_offset(tiles: np.ndarray, row: int) -> int:
    return row // TILE * tiles.shape[1] + row % TILE


@kernel
def _add_seeds(
    tiles: FloatRows,
    weights: Floats,
    uniforms: DoubleRows,
    min_distances: OutFloatRows,
    potentials: OutDoubleRows,
    seeds: OutLongs,
) -> int:
    """Choose a seed for each row of `uniforms`, until all distances are 0; return the count."""
    n_rows = min_distances.shape[1]
    for n_seeds in range(len(seeds)):
        potential = 0.0
        for tile in range(len(tiles)):
            potential += potentials[_SEEDS, tile]
        if potential == 0:
            return n_seeds
        for trial in range(4):
            potentials[trial, 0] = _sample_row(
                min_distances, weights, potentials, uniforms[n_seeds, trial] * potential
            )
        rows = (
            int(potentials[0, 0]),
            int(potentials[1, 0]),
            int(potentials[2, 0]),
            int(potentials[3, 0]),
        )
        first_pair = _get_row_offset(tiles, rows[0]), _get_row_offset(tiles, rows[1])
        offsets = (*first_pair, _get_row_offset(tiles, rows[2]), _get_row_offset(tiles, rows[3]))
        for tile in range(len(tiles)):
            before = load(min_distances, _SEEDS * n_rows + tile * TILE, TILE)
            for trial, squared_distance in enumerate(
                _compute_candidate_distances(tiles, tile, offsets)
            ):
                after = minimum(squared_distance, before)
                store(min_distances, trial * n_rows + tile * TILE, after)
                potentials[trial, tile] = reduce_sum(after * load(weights, tile * TILE, TILE))
        best, min_potential = 0, np.inf
        for trial in range(4):
            remaining = 0.0
            for tile in range(len(tiles)):
                remaining += potentials[trial, tile]
            if remaining < min_potential:
                best, min_potential = trial, remaining
        for tile in range(len(tiles)):
            potentials[_SEEDS, tile] = potentials[best, tile]
            store(
                min_distances,
                _SEEDS * n_rows + tile * TILE,
                load(min_distances, best * n_rows + tile * TILE, TILE),
            )
        seeds[n_seeds] = rows[best]
    return len(seeds)


def choose_seeds(
    points: np.ndarray, weights: np.ndarray, n_seeds: int, rng: np.random.Generator
) -> np.ndarray:
    """Return the indices of up to `n_seeds` points that are distinct in float32."""
    n_points, n_columns = points.shape
    n_rows = round_up(n_points, TILE)
    rows, row_weights = np.zeros((n_rows, n_columns), np.float32), np.zeros(n_rows, np.float32)
    rows[:n_points] = AffineScaling.from_points(points).transform(points)
    row_weights[:n_points] = weights / weights.max()
    tiles = allocate_aligned((n_rows // TILE, n_columns, TILE), np.float32, None)
    tiles[:] = rows.reshape(-1, TILE, n_columns).transpose(0, 2, 1)
    min_distances = allocate_aligned((_SEEDS + 1, n_rows), np.float32, 1e32)
    potentials = np.tile(
        row_weights.reshape(-1, TILE).sum(axis=1, dtype=np.float64) * 1e32, (_SEEDS + 1, 1)
    )
    uniforms, seeds = rng.random((n_seeds, 4)), np.empty(n_seeds, np.int64)
    step, n_found = max(_WORK_PER_CALL // rows.size, 1), 0
    for start in range(0, n_seeds, step):
        part = slice(start, start + step)
        n_found += _add_seeds(
            tiles.reshape(len(tiles), -1),
            row_weights,
            uniforms[part],
            min_distances,
            potentials,
            seeds[part],
        )
    return seeds[:n_found]
