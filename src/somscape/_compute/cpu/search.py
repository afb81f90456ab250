"""Kernels for the exact search of each row's nearest landmarks.

Lower bounds in int16 or float32 arithmetic select candidates. The low bits of a bound hold the
landmark's index, so integer minima sort them. The candidates are then ranked in float64. A row is
verified when its k-th distance is below the bound of every other landmark; any other row gets a
full scan.
"""

from typing import NamedTuple

import numpy as np

from somscape._compute.cpu.packed_landmarks import PackedLandmarks, Precision
from somscape._compute.cpu.tiles import (
    MAX_INT16_NORM,
    PAD,
    PANEL,
    TILE,
    compute_exact_distances,
    compute_panel_distances,
    compute_panel_distances_int16,
    load_row_values,
    pack_tile,
    quantize_tile,
)
from somscape._compute.jit import (
    DoubleRows,
    FloatRows,
    Ints,
    OutDoubleRows,
    OutDoubles,
    OutFloats,
    OutInts,
    inline,
    kernel,
)
from somscape._compute.simd.operations import (
    Lanes,
    bitmask,
    convert,
    count_trailing_zeros,
    extract_lane,
    hide_from_optimizer,
    load,
    load_scalar,
    maximum,
    minimum,
    reinterpret,
    splat,
    splat_like,
    sqrt,
    store,
    store_first,
)

#: The first id of a row that `scan_unverified_rows` has yet to process.
NEEDS_FULL_SCAN = -2
_EMPTY = 0x5F600000  # Above every bound, as an integer (1.6e9) and as a float (1.6e19).
_MAX_FLOAT32_NORM = 1e17  # So that float32 bounds stay below that.


class SearchResult(NamedTuple):
    """The `k` nearest landmarks of a block's rows, by tile.

    Entry `rank` of row `order[t * TILE + i]` is at index `(t * k + rank) * TILE + i`.
    """

    order: Ints
    ids: OutInts
    squared_distances: OutDoubles
    k: int


class SearchWorkspace(NamedTuple):
    """The buffers of `select_candidates`, for one tile."""

    rows: OutDoubles
    tile: OutFloats
    center_distances: OutFloats
    candidates: OutInts  #: `k` entries per row, and some extra entries.
    bounds: OutDoubles  #: The lower bounds of the extra entries.


@inline
def _compute_row_terms(
    tile: np.ndarray, norms: Lanes, n_columns: int, use_int16: bool, shrink: float
) -> Lanes:
    """Finish packing a tile, and return the term that each row adds to its bounds."""
    return quantize_tile(tile, n_columns) if use_int16 else reinterpret(norms * shrink, np.int32)


@inline
def _compute_tagged_bounds(
    tile: np.ndarray,
    terms: Lanes,
    use_int16: bool,
    packed: PackedLandmarks,
    slot: int,
    id_mask: int,
) -> tuple[Lanes, Lanes, Lanes, Lanes]:
    """Return a panel's candidate entries: bounds with the landmark index in the low bits."""
    panels, norms, ids = packed.values, packed.norms, packed.ids
    if use_int16:
        a, b, c, d = compute_panel_distances_int16(tile, panels, norms, slot)
    else:
        p, q, r, s = compute_panel_distances(
            tile, reinterpret(terms, np.float32), panels, norms, slot
        )
        a, b = reinterpret(p, np.int32), reinterpret(q, np.int32)
        c, d = reinterpret(r, np.int32), reinterpret(s, np.int32)
    return (
        a & ~id_mask | load_scalar(ids, slot),
        b & ~id_mask | load_scalar(ids, slot + 1),
        c & ~id_mask | load_scalar(ids, slot + 2),
        d & ~id_mask | load_scalar(ids, slot + 3),
    )


@inline
def _decode_bound(entries: Lanes, terms: Lanes, use_int16: bool, id_mask: int) -> Lanes:
    """Return the lower bound on the squared distance that `entries` encode."""
    if use_int16:
        return convert((entries & ~id_mask) + terms, np.float32) * 2
    return reinterpret(entries & ~id_mask, np.float32)


@kernel
def sort_by_group(
    floats: FloatRows,
    doubles: DoubleRows,
    precision: Precision,
    packed: PackedLandmarks,
    id_mask: int,
    rows: OutDoubles,
    tile: OutFloats,
    order: Ints,
    group_ids: OutInts,
    counts: OutInts,
    sorted_order: OutInts,
) -> None:
    """Store each row's nearest group in `group_ids`, and sort `order` by it. `counts` must be 0."""
    center, scale, use_int16, shrink, _ = precision
    n_columns = floats.shape[1] + doubles.shape[1]
    for offset in range(0, len(order), TILE):
        row_norms = pack_tile(floats, doubles, order, offset, center, scale, rows, tile)
        terms = _compute_row_terms(tile, row_norms, n_columns, use_int16, shrink)
        best = splat(np.int32(_EMPTY), TILE)
        for slot in range(packed.starts[len(counts)], len(packed.norms), PANEL):
            a, b, c, d = _compute_tagged_bounds(tile, terms, use_int16, packed, slot, id_mask)
            best = minimum(minimum(minimum(a, b), minimum(c, d)), best)
        store(group_ids, offset, minimum(best & id_mask, len(counts) - 1))
    for i in range(len(order)):
        counts[np.uint32(group_ids[i])] += 1
    start = 0
    for group in range(len(counts)):
        counts[group], start = start, start + counts[group]
    for i in range(len(order)):
        group_id = np.uint32(group_ids[i])
        sorted_order[np.uint32(counts[group_id])] = order[i]
        counts[group_id] += 1


@inline
def _insert_candidates(candidates: np.ndarray, a: Lanes, b: Lanes, c: Lanes, d: Lanes) -> Lanes:
    """Merge four entries into the sorted `candidates`, and return the last entry."""
    entry, offset = a, 0
    while offset < len(candidates):
        entry = load(candidates, offset, TILE)
        entry, a = minimum(entry, a), maximum(entry, a)
        entry, b = minimum(entry, b), maximum(entry, b)
        entry, c = minimum(entry, c), maximum(entry, c)
        entry, d = minimum(entry, d), maximum(entry, d)
        store(candidates, offset, entry)
        offset = hide_from_optimizer(offset + TILE)
    return entry


@inline
def _insert_result(
    ids: np.ndarray,
    squared_distances: np.ndarray,
    offset: int,
    rank: int,
    landmark: int,
    squared_distance: float,
) -> None:
    """Insert a landmark into a row's sorted results, at `rank` or before it."""
    index = offset + rank * TILE
    while index > offset:
        previous_distance = load_scalar(squared_distances, index - TILE)
        previous_id = load_scalar(ids, index - TILE)
        if previous_distance < squared_distance or (
            previous_distance == squared_distance and previous_id < landmark
        ):
            break
        squared_distances[np.uint64(index)], ids[np.uint64(index)] = previous_distance, previous_id
        index -= TILE
    squared_distances[np.uint64(index)], ids[np.uint64(index)] = squared_distance, landmark


@inline
def _rerank_exact(
    rows: np.ndarray,
    i: int,
    exact: np.ndarray,
    candidates: np.ndarray,
    id_mask: int,
    bounds: np.ndarray,
    result: SearchResult,
    offset: int,
) -> bool:
    """Sort one row's results, then rank its extra candidates; return whether it is verified."""
    _, ids, squared_distances, k = result
    for rank in range(1, k):
        index = offset + rank * TILE
        _insert_result(
            ids,
            squared_distances,
            offset,
            rank,
            load_scalar(ids, index),
            load_scalar(squared_distances, index),
        )
    last = offset + (k - 1) * TILE
    for extra in range(k * TILE + i, len(candidates), TILE):
        if load_scalar(squared_distances, last) < load_scalar(bounds, extra - k * TILE):
            return True
        j = load_scalar(candidates, extra) & id_mask
        squared_distance = extract_lane(
            compute_exact_distances(rows, i * exact.shape[1], 0, exact, (j, j, j, j)), 0
        )
        if squared_distance < load_scalar(squared_distances, last) or (
            squared_distance == load_scalar(squared_distances, last) and j < load_scalar(ids, last)
        ):
            _insert_result(ids, squared_distances, offset, k - 1, j, squared_distance)
    return False


@kernel
def select_candidates(
    floats: FloatRows,
    doubles: DoubleRows,
    precision: Precision,
    packed: PackedLandmarks,
    id_mask: int,
    exact: DoubleRows,
    group_ids: Ints,
    workspace: SearchWorkspace,
    result: SearchResult,
) -> tuple[int, int]:
    """Find the `k` nearest landmarks; return the counts of unverified rows and visited slots.

    Requires: the buffer of `result.squared_distances` is 8 values longer than the array.
    """
    center, scale, use_int16, shrink, slack = precision
    _, norms, _, starts, radii, probe_order = packed
    rows, tile, center_distances, candidates, bounds = workspace
    order, ids, squared_distances, k = result
    n_groups, width, unit = len(radii), len(center), 1 / (scale * scale)
    n_columns = floats.shape[1] + doubles.shape[1]
    n_unverified = n_visited = 0
    for first in range(0, len(order), TILE):
        row_norms = pack_tile(floats, doubles, order, first, center, scale, rows, tile)
        terms = _compute_row_terms(tile, row_norms, n_columns, use_int16, shrink)
        for slot in range(starts[n_groups], len(norms), PANEL):
            for i, entries in enumerate(
                _compute_tagged_bounds(tile, terms, use_int16, packed, slot, id_mask)
            ):
                offset = (slot + i - starts[n_groups]) * TILE
                store(center_distances, offset, _decode_bound(entries, terms, use_int16, id_mask))

        worst = splat(np.int32(_EMPTY), TILE)
        for offset in range(0, len(candidates), TILE):
            store(candidates, offset, worst)
        search_radius = splat(np.float32(np.inf), TILE)
        probe_offset = load_scalar(group_ids, load_scalar(order, first + TILE // 2)) * n_groups
        for probe in range(n_groups):
            group = load_scalar(probe_order, probe_offset + probe)
            radius = search_radius + load_scalar(radii, group)
            if not bitmask(~(load(center_distances, group * TILE, TILE) > radius * radius)):
                continue
            n_visited += load_scalar(starts, group + 1) - load_scalar(starts, group)
            for slot in range(load_scalar(starts, group), load_scalar(starts, group + 1), PANEL):
                a, b, c, d = _compute_tagged_bounds(tile, terms, use_int16, packed, slot, id_mask)
                if bitmask(minimum(minimum(a, b), minimum(c, d)) < worst):
                    worst = _insert_candidates(candidates, a, b, c, d)
            search_radius = sqrt(_decode_bound(worst, terms, use_int16, id_mask)) * (1 + 1e-6)

        result_offset = first * k
        overflows = unverified = bitmask(
            ~(row_norms < (MAX_INT16_NORM**2 if use_int16 else _MAX_FLOAT32_NORM))
        )
        for rank in range(k):
            offset = result_offset + rank * TILE
            store(ids, offset, load(candidates, rank * TILE, TILE) & id_mask)
            for i in range(0, TILE, 4):
                j = offset + i
                first_pair = load_scalar(ids, j), load_scalar(ids, j + 1)
                panel_ids = (*first_pair, load_scalar(ids, j + 2), load_scalar(ids, j + 3))
                store(
                    squared_distances,
                    j,
                    compute_exact_distances(rows, i * width, width, exact, panel_ids),
                )
        for offset in range(result_offset + TILE, result_offset + k * TILE, TILE):
            unverified |= bitmask(
                load(squared_distances, offset - TILE, TILE)
                >= load(squared_distances, offset, TILE)
            )
        for offset in range(0, len(bounds), TILE):
            bound = sqrt(
                _decode_bound(load(candidates, k * TILE + offset, TILE), terms, use_int16, id_mask)
            )
            lower_bound = convert(maximum(bound * (1 - 1e-6) - slack, 0), np.float64)
            store(bounds, offset, lower_bound * lower_bound * unit)
        unverified |= bitmask(
            ~(load(squared_distances, result_offset + (k - 1) * TILE, TILE) < load(bounds, 0, TILE))
        )
        while unverified:
            i = count_trailing_zeros(unverified)
            unverified &= unverified - 1
            if overflows >> i & 1 or not _rerank_exact(
                rows, i, exact, candidates, id_mask, bounds, result, result_offset + i
            ):
                ids[result_offset + i] = NEEDS_FULL_SCAN
                n_unverified += 1
    return n_unverified, n_visited


@kernel
def scan_unverified_rows(
    floats: FloatRows,
    doubles: DoubleRows,
    exact: DoubleRows,
    n_landmarks: int,
    row: OutDoubles,
    result: SearchResult,
) -> None:
    """Compare unverified rows with every landmark. A row that is not finite gets -1 and NaN."""
    order, ids, squared_distances, k = result
    for index in range(len(order)):
        offset = index // TILE * TILE * k + index % TILE
        if load_scalar(ids, offset) != NEEDS_FULL_SCAN:
            continue
        for column in range(0, exact.shape[1], PAD):
            store(row, column, load_row_values(floats, doubles, load_scalar(order, index), column))
        n_found, worst = 0, np.inf
        for j in range(0, n_landmarks, 4):
            panel_distances = compute_exact_distances(row, 0, 0, exact, (j, j + 1, j + 2, j + 3))
            if not bitmask(panel_distances < splat_like(panel_distances, worst)):
                continue
            for i in range(min(4, n_landmarks - j)):
                if extract_lane(panel_distances, i) < worst:
                    _insert_result(
                        ids,
                        squared_distances,
                        offset,
                        min(n_found, k - 1),
                        j + i,
                        extract_lane(panel_distances, i),
                    )
                    n_found += 1
                    if n_found >= k:
                        worst = load_scalar(squared_distances, offset + (k - 1) * TILE)
        if n_found < k:
            for rank in range(k):
                ids[offset + rank * TILE], squared_distances[offset + rank * TILE] = -1, np.nan


@kernel
def compute_all_distances(
    points: DoubleRows, exact: DoubleRows, squared_distances: OutDoubleRows
) -> None:
    """Compute the squared distances from padded `points` to every padded landmark."""
    for j in range(0, len(exact), 4):
        for i in range(len(squared_distances)):
            panel_distances = compute_exact_distances(
                points, i * exact.shape[1], 0, exact, (j, j + 1, j + 2, j + 3)
            )
            store_first(
                squared_distances,
                i * squared_distances.shape[1] + j,
                min(4, squared_distances.shape[1] - j),
                panel_distances,
            )


@kernel
def unpack_result(result: SearchResult, indices: OutInts, distances: OutDoubles) -> None:
    """Write `result` row by row. Its squared distances are replaced by their square roots."""
    order, ids, squared_distances, k = result
    for first in range(0, len(order), TILE):
        for offset in range(first * k, (first + TILE) * k, TILE):
            store(squared_distances, offset, sqrt(load(squared_distances, offset, TILE)))
        for i in range(min(TILE, len(order) - first)):
            row, rank = load_scalar(order, first + i) * k, 0
            while rank < k:
                offset, target = first * k + rank * TILE + i, np.uint64(row + rank)
                indices[target] = load_scalar(ids, offset)
                distances[target] = load_scalar(squared_distances, offset)
                rank = hide_from_optimizer(rank + 1)
