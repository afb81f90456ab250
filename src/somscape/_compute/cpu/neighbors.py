"""Nearest-neighbor search in inverted lists: points sorted by landmark, of which a query scans few.

Queries that probe the same list share a tile, one query in each lane. A key is the float32 bit
pattern of a squared distance with a tag in its low bits, so that integer minima sort candidates.
A query's candidates are one int32 row: its keys, then its point indices, each padded to whole
registers. They depend on that query alone.
"""

import numpy as np

from somscape._compute.buffers import allocate_aligned, round_up
from somscape._compute.jit import FloatRows, Ints, OutFloatRows, OutFloats, OutInts, inline, kernel
from somscape._compute.simd.operations import (
    WIDTH,
    Lanes,
    bitmask,
    fma,
    gather,
    hide_from_optimizer,
    load,
    load_first,
    load_scalar,
    maximum,
    minimum,
    prefetch,
    reduce_sum,
    reinterpret,
    splat,
    store,
    transpose,
    where,
)

_EMPTY_KEY = 0x7FFFFFFF
_PANEL = 8  # Points measured in one pass over a tile.
_MIN_TAG_BITS = 10  # Keys then resolve squared distances to one part in 8,192.


def allocate_candidates(query_count: int, k: int) -> np.ndarray:
    """Return empty candidate rows, in which every point index is -1."""
    stride = round_up(k, WIDTH)
    candidates = allocate_aligned((query_count, 2 * stride), np.int32, None)
    candidates[:] = np.repeat(np.array([_EMPTY_KEY, -1], np.int32), stride)
    return candidates


def make_candidates(indices: np.ndarray, distances: np.ndarray, k: int) -> np.ndarray:
    """Return the candidate rows for the first `k` of known neighbors at float32 `distances`."""
    candidates, k = allocate_candidates(len(indices), k), min(k, indices.shape[1])
    candidates[:, :k] = np.square(distances[:, :k]).view(np.int32)
    get_point_indices(candidates, k)[:] = indices[:, :k]
    return candidates


def get_point_indices(candidates: np.ndarray, k: int) -> np.ndarray:
    return candidates[:, candidates.shape[1] // 2 :][:, :k]


def get_squared_distances(candidates: np.ndarray, k: int) -> np.ndarray:
    """Return the approximate squared distances; NaN where the point index is -1."""
    return (candidates[:, :k] & ~get_tag_mask(k)).view(np.float32)


def get_tag_mask(k: int) -> int:
    return (1 << max(_MIN_TAG_BITS, (4 * k).bit_length())) - 1


def scan_lists(
    queries: np.ndarray,
    points: np.ndarray,
    offsets: np.ndarray,
    probes: np.ndarray,
    k: int,
    candidates: np.ndarray,
) -> None:
    """Merge into `candidates` the `k` nearest points in the lists that `probes` gives each query.

    List `j` is `points[offsets[j] : offsets[j + 1]]`. A probe of -1 is skipped.
    """
    if not probes.size:
        return
    tile_size = round_up(points.shape[1], WIDTH) * WIDTH
    _scan_lists(
        queries,
        points,
        offsets,
        np.ravel(probes),
        k,
        get_tag_mask(k),
        np.zeros(len(offsets) + 1, np.int32),
        np.zeros(probes.size + 2 * WIDTH, np.int32),
        allocate_aligned(tile_size + WIDTH * WIDTH, np.float32, None),
        allocate_aligned(candidates.shape[1] * (WIDTH + 1), np.int32, None),
        candidates.reshape(-1),
    )


@inline
def _group_by_list(probes: Ints, query_count: int, starts: OutInts, members: OutInts) -> None:
    """Counting sort: list `j` is probed by the queries `members[starts[j] : starts[j + 1]]`."""
    probe_count = len(probes) // query_count
    for i in range(len(probes)):
        starts[np.uint64(load_scalar(probes, i) + 1)] += 1
    total = 0
    for j in range(len(starts)):
        starts[j], total = total, total + starts[j]
    for query in range(query_count):
        i = query * probe_count
        while i < (query + 1) * probe_count:
            bucket = np.uint64(load_scalar(probes, i) + 1)
            members[np.uint64(starts[bucket])] = query
            starts[bucket] += 1
            i = hide_from_optimizer(i + 1)


@inline
def _pack_queries(
    queries: FloatRows, members: Ints, first: int, count: int, tile: OutFloats
) -> None:
    """Transpose `count` queries into `tile`; the remaining lanes repeat the last."""
    column_count, staging = queries.shape[1], len(tile) - WIDTH * WIDTH
    for column in range(0, column_count, WIDTH):
        for lane in range(WIDTH):
            offset = load_scalar(members, first + min(lane, count - 1)) * column_count + column
            store(tile, staging + lane * WIDTH, load_first(queries, offset, column_count - column))
        transpose(tile, staging, WIDTH, tile, column * WIDTH, WIDTH)


@inline
def _accumulate(x: Lanes, points: FloatRows, offset: int, total: Lanes) -> Lanes:
    difference = x - load_scalar(points, offset)
    return fma(difference, difference, total)


@inline
def _insert(
    keys: OutInts, k: int, distances: tuple[Lanes, ...], tag: int, count: int, tag_mask: int
) -> None:
    """Merge the first `count` of four squared distances, tagged from `tag` on, into `keys`."""
    a = reinterpret(distances[0], np.int32) & ~tag_mask | (tag if count > 0 else _EMPTY_KEY)
    b = reinterpret(distances[1], np.int32) & ~tag_mask | (tag + 1 if count > 1 else _EMPTY_KEY)
    c = reinterpret(distances[2], np.int32) & ~tag_mask | (tag + 2 if count > 2 else _EMPTY_KEY)
    d = reinterpret(distances[3], np.int32) & ~tag_mask | (tag + 3 if count > 3 else _EMPTY_KEY)
    offset = 0
    while offset < k * WIDTH:
        key = load(keys, offset)
        key, a = minimum(key, a), maximum(key, a)
        key, b = minimum(key, b), maximum(key, b)
        key, c = minimum(key, c), maximum(key, c)
        key, d = minimum(key, d), maximum(key, d)
        store(keys, offset, key)
        offset = hide_from_optimizer(offset + WIDTH)


@inline
def _scan_segment(
    tile: OutFloats, points: FloatRows, start: int, stop: int, k: int, tag_mask: int, keys: OutInts
) -> None:
    """Merge `points[start:stop]` into the tile's sorted `keys`, with tags from `k` on."""
    column_count, last = points.shape[1], (stop - 1) * points.shape[1]
    for first in range(start, stop, _PANEL):
        base = first * column_count
        a = b = c = d = e = f = g = h = splat(np.float32(0))
        j = 0
        while j < column_count:
            x = load(tile, j * WIDTH)
            a = _accumulate(x, points, base + j, a)
            b = _accumulate(x, points, min(base + column_count, last) + j, b)
            c = _accumulate(x, points, min(base + 2 * column_count, last) + j, c)
            d = _accumulate(x, points, min(base + 3 * column_count, last) + j, d)
            e = _accumulate(x, points, min(base + 4 * column_count, last) + j, e)
            f = _accumulate(x, points, min(base + 5 * column_count, last) + j, f)
            g = _accumulate(x, points, min(base + 6 * column_count, last) + j, g)
            h = _accumulate(x, points, min(base + 7 * column_count, last) + j, h)
            j = hide_from_optimizer(j + 1)
        threshold, tag = load(keys, (k - 1) * WIDTH), k + first - start
        if bitmask(reinterpret(minimum(minimum(a, b), minimum(c, d)), np.int32) < threshold):
            _insert(keys, k, (a, b, c, d), tag, stop - first, tag_mask)
        if bitmask(reinterpret(minimum(minimum(e, f), minimum(g, h)), np.int32) < threshold):
            _insert(keys, k, (e, f, g, h), tag + 4, stop - first - 4, tag_mask)


@kernel
def _scan_lists(
    queries: FloatRows,
    points: FloatRows,
    offsets: Ints,
    probes: Ints,
    k: int,
    tag_mask: int,
    starts: OutInts,
    members: OutInts,
    tile: OutFloats,
    keys: OutInts,
    candidates: OutInts,
) -> None:
    """A tag below `k` is the rank of an earlier candidate; any other is a point of the segment."""
    stride = len(keys) // (2 * WIDTH + 2)
    staging, previous = stride * WIDTH, 2 * stride * WIDTH
    segment_size = (tag_mask + 1 - k) // _PANEL * _PANEL
    _group_by_list(probes, len(queries), starts, members)
    for j in range(len(offsets) - 1):
        for first in range(starts[j], starts[j + 1], WIDTH):
            count = min(WIDTH, starts[j + 1] - first)
            _pack_queries(queries, members, first, count, tile)
            for i in range(first + count, first + count + WIDTH):
                prefetch(queries, load_scalar(members, i) * queries.shape[1])
                prefetch(queries, (load_scalar(members, i) + 1) * queries.shape[1] - 1)
                prefetch(candidates, load_scalar(members, i) * 2 * stride)
            for start in range(offsets[j], offsets[j + 1], segment_size):
                for rank in range(0, stride, WIDTH):
                    for lane in range(WIDTH):
                        row = load_scalar(members, first + min(lane, count - 1)) * 2 * stride
                        store(keys, staging + lane * WIDTH, load(candidates, row + rank))
                    transpose(keys, staging, WIDTH, keys, rank * WIDTH, WIDTH)
                for rank in range(k):
                    store(keys, rank * WIDTH, load(keys, rank * WIDTH) & ~tag_mask | rank)

                stop = min(start + segment_size, offsets[j + 1])
                _scan_segment(tile, points, start, stop, k, tag_mask, keys)

                for rank in range(0, stride, WIDTH):
                    transpose(keys, rank * WIDTH, WIDTH, keys, staging + rank, stride)
                for lane in range(count):
                    row = load_scalar(members, first + lane) * 2 * stride
                    for rank in range(0, stride, WIDTH):
                        store(keys, previous + rank, load(candidates, row + stride + rank))
                    for rank in range(0, stride, WIDTH):
                        key = load(keys, staging + lane * stride + rank)
                        tag = key & tag_mask
                        earlier = gather(keys, minimum(tag, k - 1) + previous)
                        indices = where(tag < k, earlier, tag + (start - k))
                        store(candidates, row + rank, key)
                        store(candidates, row + stride + rank, indices)


def rerank(queries: np.ndarray, points: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Sort each row of `indices` in place by float32 squared distance, and return those.

    An index of -1 gets infinity.
    """
    squared_distances = np.empty(indices.shape, np.float32)
    _rerank(queries, points, indices.reshape(-1), squared_distances)
    return squared_distances


@kernel
def _rerank(queries: FloatRows, points: FloatRows, indices: OutInts, out: OutFloatRows) -> None:
    column_count, k = points.shape[1], out.shape[1]
    for query in range(len(queries)):
        for rank in range(k):
            index, total = indices[query * k + rank], splat(np.float32(0))
            for column in range(0, column_count if index >= 0 else 0, WIDTH):
                x = load_first(queries, query * column_count + column, column_count - column)
                x -= load_first(points, index * column_count + column, column_count - column)
                total = fma(x, x, total)
            distance, slot = reduce_sum(total) if index >= 0 else np.float32(np.inf), rank
            while slot and out[query, slot - 1] > distance:
                out[query, slot] = out[query, slot - 1]
                indices[query * k + slot] = indices[query * k + slot - 1]
                slot -= 1
            out[query, slot], indices[query * k + slot] = distance, index
