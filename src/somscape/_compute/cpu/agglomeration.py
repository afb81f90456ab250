"""Kernels for the agglomerative clustering of landmarks, and the row density across each merge."""

from typing import NamedTuple

import numpy as np

from somscape._compute.jit import (
    FloatRows,
    Ints,
    Longs,
    OutDoubleRows,
    OutDoubles,
    OutFloatRows,
    OutFloats,
    OutIntRows,
    OutInts,
    inline,
    kernel,
)
from somscape._compute.simd.operations import (
    WIDTH,
    bitmask,
    count_trailing_zeros,
    fma,
    load,
    load_first,
    load_scalar,
    maximum,
    reduce_min,
    reduce_sum,
    splat,
    store,
)

#: A profile has this many bins between the two centers, and `MARGIN_BINS` more beyond each.
BINS, MARGIN_BINS = 8, 1
#: In a cluster that exceeds this fraction of the mass, `penalty` applies to the excess.
LARGE_FRACTION = 0.65


class Clusters(NamedTuple):
    """The state of an agglomeration. A cluster has the index of one of its landmarks."""

    weights: OutFloatRows  #: The edge weight between each pair, padded to whole vectors.
    means: OutFloatRows  #: Padded to whole vectors, like `variances`.
    variances: OutFloatRows  #: Of each column.
    masses: OutDoubles  #: The fraction of all edge weight.
    sizes: OutDoubles  #: The number of landmarks; 0 after a merge into another cluster.


class MergeRule(NamedTuple):
    """The constants of the cost of merging two clusters, which is

        H(masses) / weight · H(sizes)^size · (sum of sizes)^joint_size · V^variance
        · F⁴ / (F⁴ + separation⁴).

    H(a, b) is ab / (a + b), so the first factor is the inverse of the conductance. V is the
    mass-weighted mean of the two total variances, which keeps a compact cluster whole. F is
    Fisher's ratio summed over the columns: near 3.5 for the halves of a Gaussian, which the last
    factor therefore merges early.
    """

    size: float = 0.2
    joint_size: float = 0.5
    variance: float = 1.4
    separation: float = 4.5


@inline
def _compute_cost(clusters: Clusters, a: int, b: int, rule: MergeRule) -> tuple[float, ...]:
    """Return a merge's log cost, and the sum and maximum of its columns' Fisher ratios."""
    weights, means, variances, masses, sizes = clusters
    width, mass = means.shape[1], masses[a] + masses[b]
    fraction = masses[b] / mass
    ratios = max_ratios = squared_distances = pooled = splat(np.float32(0))
    for column in range(0, width, WIDTH):
        difference = load(means, a * width + column) - load(means, b * width + column)
        first, second = load(variances, a * width + column), load(variances, b * width + column)
        ratio = difference * difference / (first + second + 1e-30)
        ratios, max_ratios = ratios + ratio, maximum(ratio, max_ratios)
        squared_distances = fma(difference, difference, squared_distances)
        pooled = fma(first, 1 - fraction, fma(second, fraction, pooled))
    total_ratio = np.float64(reduce_sum(ratios))
    # Among clusters that share no edge, the nearest merge first.
    weight = weights[a, b] + 1e-15 / (1 + reduce_sum(squared_distances))
    cost = masses[a] * fraction / weight / (1 + (rule.separation / (total_ratio + 0.1)) ** 4)
    log_size = np.log(sizes[a] * sizes[b] / (sizes[a] + sizes[b]))
    log_cost = np.log(cost) + rule.size * log_size + rule.joint_size * np.log(sizes[a] + sizes[b])
    return (
        log_cost + rule.variance * np.log(reduce_sum(pooled) + 1e-30),
        total_ratio,
        np.float64(-reduce_min(-max_ratios)),
    )


@inline
def _find_partner(
    clusters: Clusters, a: int, parts: Ints, rule: MergeRule, penalty: float
) -> tuple[int, float]:
    """Return the cheapest cluster of the same part to merge with `a`, and the log cost."""
    weights, _, _, masses, sizes = clusters
    partner, min_cost = a, np.inf
    for min_weight in (0.0, -1.0):  # The second pass is for a cluster without edges.
        for start in range(0, len(sizes), WIDTH):
            mask = bitmask(load(weights, a * weights.shape[1] + start) > min_weight)
            while mask:
                b = start + count_trailing_zeros(mask)
                mask &= mask - 1
                if b != a and b < len(sizes) and sizes[b] and parts[b] == parts[a]:
                    cost = _compute_cost(clusters, a, b, rule)[0]
                    cost += penalty * max(masses[a] + masses[b] - LARGE_FRACTION, 0)
                    if cost < min_cost:
                        partner, min_cost = b, cost
        if partner != a:
            break
    return partner, min_cost


@inline
def _merge_clusters(clusters: Clusters, a: int, b: int) -> None:
    weights, means, variances, masses, sizes = clusters
    width, fraction = means.shape[1], masses[b] / (masses[a] + masses[b])
    for offset in range(a * width, (a + 1) * width, WIDTH):
        other = offset + (b - a) * width
        difference = load(means, other) - load(means, offset)
        variance = fma(difference * fraction, difference, load(variances, offset)) * (1 - fraction)
        store(variances, offset, fma(load(variances, other), fraction, variance))
        store(means, offset, fma(difference, fraction, load(means, offset)))
    masses[a], sizes[a], sizes[b] = masses[a] + masses[b], sizes[a] + sizes[b], 0
    for start in range(0, len(sizes), WIDTH):
        mask = bitmask(load(weights, b * weights.shape[1] + start) > 0)
        while mask:
            other = start + count_trailing_zeros(mask)
            mask &= mask - 1
            weights[a, other] = weights[other, a] = weights[a, other] + weights[b, other]
            weights[other, b] = 0


@kernel
def agglomerate(
    clusters: Clusters,
    parts: Ints,
    rule: MergeRule,
    penalty: float,
    costs: OutDoubles,
    partners: OutInts,
    joint_sizes: OutDoubles,
    merges: OutIntRows,
    ratios: OutDoubleRows,
) -> None:
    """Fill `merges` with the cheapest pairs in order; a merged cluster keeps the first index.

    Only clusters with equal `parts` merge, and there must be enough of those to fill `merges`.
    `ratios` gets the Fisher ratios of `_compute_cost`. `costs`, `partners` and `joint_sizes` are
    zeroed buffers. A second call continues from the first.
    """
    sizes, n_merges = clusters.sizes, 0
    for a in range(len(sizes)):
        costs[a] = -np.inf if sizes[a] else np.inf
    while n_merges < len(merges):
        a, min_cost = 0, np.inf
        for i in range(len(costs)):
            if load_scalar(costs, i) < min_cost:
                a, min_cost = i, load_scalar(costs, i)
        b = partners[a]
        # A cost is stale, and at worst too low, if either cluster has changed since.
        if sizes[b] and sizes[a] + sizes[b] == joint_sizes[a]:
            merges[n_merges, 0], merges[n_merges, 1] = a, b
            _, ratios[n_merges, 0], ratios[n_merges, 1] = _compute_cost(clusters, a, b, rule)
            _merge_clusters(clusters, a, b)
            costs[b], n_merges = np.inf, n_merges + 1
        partners[a], costs[a] = _find_partner(clusters, a, parts, rule, penalty)
        joint_sizes[a] = sizes[a] + sizes[partners[a]]


@kernel
def compute_profiles(
    rows: FloatRows, order: Longs, spans: Ints, unit: float, centers: OutFloats, out: OutDoubleRows
) -> None:
    """Count the rows of two clusters in bins along the line from one center to the other.

    A merge has two rows in `out`, and a start, stop and step into `order` for each cluster in
    `spans`. A row is excluded from its own center, since in high dimensions any split would
    otherwise appear bimodal. `centers` is a buffer for two rows, padded to whole vectors; `unit`
    scales distances to about 1.
    """
    n_columns, width = rows.shape[1], len(centers) // 2
    for group in range(len(out)):
        if group % 2 == 0:
            origin = order[spans[3 * group]] * n_columns
            for side in range(2):
                span = 3 * (group + side)
                members = range(spans[span], spans[span + 1], spans[span + 2])
                for offset in range(0, n_columns, WIDTH):
                    reference = load_first(rows, origin + offset, n_columns - offset)
                    sums = splat(np.float32(0))
                    for i in members:
                        x = load_first(
                            rows, load_scalar(order, i) * n_columns + offset, n_columns - offset
                        )
                        sums += x - reference
                    store(centers, side * width + offset, reference + sums / len(members))
        side = group % 2
        members = range(spans[3 * group], spans[3 * group + 1], spans[3 * group + 2])
        for i in members:
            dot = length = squared_norm = splat(np.float32(0))
            for offset in range(0, n_columns, WIDTH):
                center = load(centers, side * width + offset)
                axis = (load(centers, (1 - side) * width + offset) - center) * unit
                x = (
                    load_first(rows, load_scalar(order, i) * n_columns + offset, n_columns - offset)
                    - center
                ) * unit
                dot, length = fma(x, axis, dot), fma(axis, axis, length)
                squared_norm = fma(x, x, squared_norm)
            fraction = reduce_sum(dot + squared_norm / (len(members) - 1)) / reduce_sum(length)
            position = (1 - fraction if side else fraction) * BINS + MARGIN_BINS
            if 0 <= position < out.shape[1]:
                out[group, int(position)] += 1
