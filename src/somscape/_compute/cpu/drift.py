"""The drift statistic of a stream, its bootstrap simulation, and missing values."""

import math

import numpy as np

from somscape._compute.cpu.kernel_values import TILE, exp2_double
from somscape._compute.jit import (
    DoubleRows,
    Doubles,
    FloatRows,
    Longs,
    OutBytes,
    OutDoubleRows,
    OutDoubles,
    OutFloatRows,
    OutFloats,
    OutInts,
    inline,
    kernel,
)
from somscape._compute.simd.operations import (
    HALF,
    WIDTH,
    Lanes,
    absolute,
    convert,
    fma,
    load,
    load_first,
    load_scalar,
    maximum,
    minimum,
    reduce_min,
    reduce_sum,
    splat,
    store,
    where,
)

#: Features and columns are padded to a multiple of this, on any processor.
BLOCK = 32
#: The number of rows that share each load of the landmarks and of the basis.
GROUP = 4
#: The rows of the table of column parameters. The last two are reciprocals of alarm limits.
CENTER, RECIPROCAL_SCALE, VARIES, SHIFT_WEIGHT, RUN_WEIGHT = range(5)
#: The rows of the table of column statistics: three moving averages of standardized values, the
#: last value, and how often in a row it has been repeated.
MEAN, MEAN_SQUARE, CLIPPED_MEAN, LAST_VALUE, RUN_LENGTH = range(5)
#: Clipping bounds in standard deviations, which limit the influence of one outlier.
_MOMENT_CLIP, _SHIFT_CLIP = 100.0, 6.0
#: A column counts as missing once its missing values outnumber its present ones by this many.
MISSING_LIMIT = 20


@inline
def _evaluate_group(
    table: DoubleRows, center: Doubles, scale: float, rows: FloatRows, first: int, out: OutDoubles
) -> None:
    """Evaluate the RBF kernel for `GROUP` rows from `first`, padding with the last row."""
    width, size = len(center), table.shape[1]
    start, stride = GROUP * size, width + HALF  # Of the centered rows, each followed by its norm.
    for i in range(GROUP):
        offset, squared = min(first + i, len(rows) - 1) * width, splat(0.0)
        for j in range(0, width, HALF):
            x = convert(load_first(rows, offset + j, width - j, HALF), np.float64)
            x -= load_first(center, j, width - j)
            store(out, start + i * stride + j, x)
            squared = fma(x, x, squared)
        out[start + i * stride + width] = -scale * reduce_sum(squared)
    for j in range(0, size, TILE):
        x, offset = load(table, width * size + j, TILE), start + width
        sum0, sum1 = x + load_scalar(out, offset), x + load_scalar(out, offset + stride)
        sum2 = x + load_scalar(out, offset + 2 * stride)
        sum3 = x + load_scalar(out, offset + 3 * stride)
        for column in range(width):
            x, offset = load(table, column * size + j, TILE), start + column
            sum0 = fma(x, load_scalar(out, offset), sum0)
            sum1 = fma(x, load_scalar(out, offset + stride), sum1)
            sum2 = fma(x, load_scalar(out, offset + 2 * stride), sum2)
            sum3 = fma(x, load_scalar(out, offset + 3 * stride), sum3)
        store(out, j, sum0)
        store(out, size + j, sum1)
        store(out, 2 * size + j, sum2)
        store(out, 3 * size + j, sum3)
    for j in range(0, GROUP * size, TILE):
        store(out, j, exp2_double(minimum(0, load(out, j, TILE))))


@inline
def _whiten(basis: DoubleRows, values: OutDoubles) -> None:
    """Multiply a group's kernel values by the lower triangular `basis`, in place."""
    size = len(basis)
    for j in range(0, size, TILE):
        sum0 = sum1 = sum2 = sum3 = splat(0.0, TILE)
        for k in range(j, size):
            basis_row = load(basis, k * size + j, TILE)
            sum0 = fma(basis_row, load_scalar(values, k), sum0)
            sum1 = fma(basis_row, load_scalar(values, size + k), sum1)
            sum2 = fma(basis_row, load_scalar(values, 2 * size + k), sum2)
            sum3 = fma(basis_row, load_scalar(values, 3 * size + k), sum3)
        store(values, j, sum0)
        store(values, size + j, sum1)
        store(values, 2 * size + j, sum2)
        store(values, 3 * size + j, sum3)


@kernel
def compute_features(
    table: DoubleRows,
    center: Doubles,
    scale: float,
    basis: DoubleRows,
    rows: FloatRows,
    scratch: OutDoubles,
    out: OutFloatRows,
) -> None:
    """Write each row's coordinates for the kernel `2**(-scale ‖x - v‖²)`.

    A column of `table` is `2 scale (v - center)` for a landmark v, then `-scale ‖v - center‖²`.
    The last coordinate is the norm of the residual outside the landmarks' span. Without it, rows
    far from every landmark would map to the origin. `scratch` needs
    `GROUP * (size + width + BLOCK)` values.
    """
    size = len(basis)
    for first in range(0, len(rows), GROUP):
        _evaluate_group(table, center, scale, rows, first, scratch)
        _whiten(basis, scratch)
        for i in range(min(GROUP, len(rows) - first)):
            squared_norm = splat(0.0, TILE)
            for j in range(0, size, TILE):
                coordinates = load(scratch, i * size + j, TILE)
                squared_norm = fma(coordinates, coordinates, squared_norm)
                store(out, (first + i) * size + j, convert(coordinates, np.float32))
            out[first + i, size - 1] = math.sqrt(max(1 - reduce_sum(squared_norm), 0))


@inline
def _update_average(stats: OutDoubleRows, offset: int, values: Lanes, rates: Lanes) -> Lanes:
    average = fma(values - load(stats, offset), rates, load(stats, offset))
    store(stats, offset, average)
    return average


@inline
def _update_columns(
    rows: FloatRows, i: int, params: DoubleRows, rate: float, stats: OutDoubleRows, is_regular: bool
) -> float:
    """Update `stats` with the finite values of row `i`; return the highest level of a column.

    `is_regular` asserts that the row is finite and no column is constant, which halves the work.
    """
    width, stride = rows.shape[1], stats.shape[1]
    shift_levels = run_levels = splat(0.0)
    for j in range(0, width, HALF):
        x = convert(load_first(rows, i * width + j, width - j, HALF), np.float64)
        center = load(params, CENTER * stride + j)
        z = (x - center) * load(params, RECIPROCAL_SCALE * stride + j)
        z = minimum(maximum(z, -_MOMENT_CLIP), _MOMENT_CLIP)
        clipped = minimum(maximum(z, -_SHIFT_CLIP), _SHIFT_CLIP)
        last, previous_run = (
            load(stats, LAST_VALUE * stride + j),
            load(stats, RUN_LENGTH * stride + j),
        )
        run, rates = where(absolute(x - last) <= 0, previous_run + 1, 0), splat(rate)
        if not is_regular:
            # In a constant column, any other value is an extreme one.
            differs = where(absolute(x - center) > absolute(center) * 1e-6, splat(_SHIFT_CLIP), 0)
            clipped = where(load(params, VARIES * stride + j) > 0, clipped, differs)
            finite = absolute(x) < np.inf
            z, clipped, rates = (
                where(finite, z, 0),
                where(finite, clipped, 0),
                where(finite, rates, 0),
            )
            x, run = where(finite, x, last), where(finite, run, previous_run)
        _update_average(stats, MEAN * stride + j, z, rates)
        _update_average(stats, MEAN_SQUARE * stride + j, z * z, rates)
        shift = absolute(_update_average(stats, CLIPPED_MEAN * stride + j, clipped, rates))
        store(stats, LAST_VALUE * stride + j, x)
        store(stats, RUN_LENGTH * stride + j, run)
        shift_levels = maximum(shift_levels, shift * load(params, SHIFT_WEIGHT * stride + j))
        run_levels = maximum(run_levels, run * load(params, RUN_WEIGHT * stride + j))
    return -reduce_min(-maximum(shift_levels, where(run_levels > 1, minimum(run_levels, 2), 0)))


@kernel
def find_column_extremes(
    rows: FloatRows, params: DoubleRows, rate: float, stats: OutDoubleRows, out: OutDoubleRows
) -> None:
    """Write the largest absolute value that each column statistic reaches over `rows`."""
    for i in range(len(rows)):
        _update_columns(rows, i, params, rate, stats, False)
        for j in range(0, stats.size, TILE):
            store(out, j, maximum(load(out, j, TILE), absolute(load(stats, j, TILE))))


@kernel
def track_rows(
    features: FloatRows,
    rows: FloatRows,
    reference: Doubles,
    params: DoubleRows,
    rate: float,
    threshold: float,
    low: float,
    high: float,
    offset: OutDoubles,
    stats: OutDoubleRows,
    peak_stats: OutDoubleRows,
    summary: OutDoubles,
    history: OutDoubles,
    first_row: int,
    bin_size: int,
    is_regular: bool,
) -> int:
    """Process rows until the level leaves the range from `low` to `high`; return their number.

    `offset` is the moving centroid minus `reference`. `summary` holds the current and the peak
    level, and `peak_stats` the column statistics at that peak. `history` holds the highest level of
    each `bin_size` rows. A row whose features are NaN is skipped.
    """
    size, (bin_index, bin_offset) = len(offset), divmod(first_row, bin_size)
    for i in range(len(rows)):
        if bin_offset == bin_size:
            bin_index, bin_offset = bin_index + 1, 0
        bin_offset += 1
        if np.isnan(load_scalar(features, i * size)):
            continue
        squared = splat(0.0, TILE)
        for j in range(0, size, TILE):
            target = convert(load(features, i * size + j, TILE), np.float64)
            previous = load(offset, j, TILE)
            updated = fma(target - load(reference, j, TILE) - previous, rate, previous)
            store(offset, j, updated)
            squared = fma(updated, updated, squared)
        if is_regular:  # Each branch is specialized for its constant.
            column_level = _update_columns(rows, i, params, rate, stats, True)
        else:
            column_level = _update_columns(rows, i, params, rate, stats, False)
        summary[0] = level = max(math.sqrt(reduce_sum(squared) / threshold), column_level)
        history[bin_index] = max(history[bin_index], level)
        if level >= summary[1]:
            summary[1] = level
            for j in range(0, stats.size, TILE):
                store(peak_stats, j, load(stats, j, TILE))
        if not low <= level < high:
            return i + 1
    return len(rows)


@kernel
def simulate_run(
    features: FloatRows,
    starts: Longs,
    n_streams: int,
    block: int,
    n_steps: int,
    offset: OutFloats,
    rate: float,
    centroid: OutFloats,
) -> float:
    """Return the largest squared distance in one run over blocks of rows drawn from `starts`.

    A step adds up `n_streams` rows and `offset`. Blocks wrap around the end of `features`.
    """
    n_rows, size = features.shape
    peak = 0.0
    for step in range(0, n_steps, block):
        first = step // block * n_streams
        for block_offset in range(min(block, n_steps - step)):
            squared = splat(np.float32(0))
            for j in range(0, size, WIDTH):
                target = load(offset, j)
                for stream in range(first, first + n_streams):
                    row = load_scalar(starts, stream) + block_offset
                    target += load(features, (row - n_rows * (row >= n_rows)) * size + j)
                updated = fma(target - load(centroid, j), rate, load(centroid, j))
                store(centroid, j, updated)
                squared = fma(updated, updated, squared)
            peak = max(peak, reduce_sum(squared))
    return peak


@kernel
def track_missing(rows: FloatRows, balances: OutInts, is_missing: OutBytes, out: OutBytes) -> None:
    """Update each column's balance of missing values; set `out` where `is_missing` toggles."""
    for i in range(len(rows)):
        for j in range(len(balances)):
            step = -1 if math.isfinite(rows[i, j]) else 1
            balances[j] = min(max(balances[j] + step, 0), MISSING_LIMIT)
            if balances[j] == (0 if is_missing[j] else MISSING_LIMIT):
                is_missing[j] ^= 1
                out[i * len(balances) + j] = 1
