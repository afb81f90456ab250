"""Barnes-Hut t-SNE kernels (van der Maaten 2014), on a k-d tree with one SIMD vector per leaf.

A point is a record of four float32 values: x, y, z and one unused. Unused axes are zero. The tree
is a binary heap: node `i` has the children `2i` and `2i + 1`, and the nodes from `leaf_count` on
are the leaves. `slots[LEAF_SIZE * leaf + lane]` is a point's index, or -1 in the last leaf's tail.
"""

import numpy as np

from somscape._compute.jit import (
    Floats,
    Ints,
    Longs,
    OutDoubles,
    OutFloats,
    OutInts,
    OutLongs,
    inline,
    kernel,
)
from somscape._compute.simd.operations import (
    Lanes,
    bitmask,
    convert,
    extract_lane,
    fma,
    gather,
    hide_from_optimizer,
    iota,
    load,
    load_first,
    load_scalar,
    maximum,
    minimum,
    prefetch,
    reduce_min,
    reduce_sum,
    reinterpret,
    splat,
    sqrt,
    store,
    where,
)

LEAF_SIZE = 16
#: A point's edges are padded, with zero weights, to a multiple of this.
EDGE_BLOCK = 8
#: The float32 values in a record.
RECORD = 4
DAMPING = 0.05
_NODE_BLOCK = 8
_INDEX_MASK = 0xFFFFFFFF
_MAX_STEP = 5.0
_MIN_SQUARED_GAP = 0.1  # So that points that nearly coincide act as one, even on each other.


@inline
def _partition(keys: OutLongs, start: int, stop: int, split: int) -> None:
    """Branch-free quickselect: move the smallest of distinct `keys[start:stop]` before `split`."""
    while start < split < stop:
        first, middle, last = keys[start], keys[(start + stop) // 2], keys[stop - 1]
        pivot, end = max(min(first, middle), min(max(first, middle), last)), start
        pivot = max(pivot, min(first, last) + 1)
        for i in range(start, stop):
            key = load_scalar(keys, i)
            keys[np.uint64(i)], keys[np.uint64(end)] = load_scalar(keys, end), key
            end += key < pivot
        start, stop = (end, stop) if end <= split else (start, end)


@inline
def _split_node(points: Floats, keys: OutLongs, start: int, stop: int, split: int) -> None:
    """Partition the points of `keys[start:stop]` at `split`, along their longest axis."""
    low = high = load(points, (keys[start] & _INDEX_MASK) * RECORD, RECORD)
    for i in range(start, stop):
        point = load(points, (load_scalar(keys, i) & _INDEX_MASK) * RECORD, RECORD)
        low, high = minimum(low, point), maximum(high, point)
    axis, extents = 0, high - low
    for other in range(1, 3):
        if extract_lane(extents, other) > extract_lane(extents, axis):
            axis = other
    origin, scale = extract_lane(low, axis), 2**30 / max(extract_lane(extents, axis), 1e-20)
    for i in range(start, stop):
        index = load_scalar(keys, i) & _INDEX_MASK
        coordinate = (load_scalar(points, index * RECORD + axis) - origin) * scale
        keys[np.uint64(i)] = np.int64(coordinate) << 32 | index
    _partition(keys, start, stop, split)


@kernel
def find_node_ranges(point_count: int, sizes: OutLongs, starts: OutLongs) -> None:
    """Give each node its range of `build_subtree`'s keys. `starts` is zero."""
    leaf_count = len(sizes) // 2
    for node in range(2 * leaf_count - 1, 0, -1):
        if node >= leaf_count:
            sizes[node] = min(LEAF_SIZE, point_count - (node - leaf_count) * LEAF_SIZE)
        else:
            sizes[node] = sizes[2 * node] + sizes[2 * node + 1]
    for node in range(1, leaf_count):
        starts[2 * node], starts[2 * node + 1] = starts[node], starts[node] + sizes[2 * node]


@kernel
def build_subtree(
    points: Floats,
    sizes: Longs,
    starts: Longs,
    root: int,
    stop_node: int,
    keys: OutLongs,
    slots: OutInts,
) -> None:
    """Split `root` and its descendants below `stop_node`, and fill in the slots of the leaves.

    The low 32 bits of `keys` are a permutation of the points.
    """
    leaf_count, first, width = len(sizes) // 2, root, 1
    while first < stop_node:
        for node in range(first, min(first + width, stop_node)):
            start = starts[node]
            if node < leaf_count:
                _split_node(points, keys, start, start + sizes[node], start + sizes[2 * node])
                continue
            indices = load_first(keys, start, sizes[node], LEAF_SIZE)
            lanes = where(iota(LEAF_SIZE) < sizes[node], convert(indices, np.int32), -1)
            store(slots, (node - leaf_count) * LEAF_SIZE, lanes)
        first, width = 2 * first, 2 * width


@inline
def _load_leaf(points: Floats, slots: Ints, leaf: int) -> tuple[Lanes, Lanes, Lanes, Lanes]:
    """Return the x, y, z and mass of a leaf's slots."""
    indices = load(slots, leaf * LEAF_SIZE, LEAF_SIZE)
    offsets = where(indices < 0, load_scalar(slots, leaf * LEAF_SIZE), indices) * RECORD
    masses = convert(minimum(indices + 1, 1), np.float32)
    return gather(points, offsets), gather(points, offsets + 1), gather(points, offsets + 2), masses


@kernel
def summarize_tree(points: Floats, slots: Ints, sources: OutFloats, variances: OutFloats) -> None:
    """Write each node's center and mass to `sources`, followed by each slot's point and mass."""
    leaf_count = len(slots) // LEAF_SIZE
    is_mass = iota(RECORD) == 3
    for leaf in range(leaf_count):
        mean = squares = splat(np.float32(0), RECORD)
        first, node = (2 * leaf_count + leaf * LEAF_SIZE) * RECORD, leaf_count + leaf
        for lane in range(LEAF_SIZE):
            index = load_scalar(slots, leaf * LEAF_SIZE + lane)
            point = where(is_mass, min(index + 1, 1), load(points, max(index, 0) * RECORD, RECORD))
            store(sources, first + lane * RECORD, point)
            mean = fma(point, min(index + 1, 1), mean)
        mass = extract_lane(mean, 3)
        mean /= mass
        for lane in range(np.int64(mass)):
            difference = load(sources, first + lane * RECORD, RECORD) - mean
            squares = fma(difference, difference, squares)
        store(sources, node * RECORD, where(is_mass, mass, mean))
        variances[node] = reduce_sum(squares) / mass
    for node in range(leaf_count - 1, 0, -1):
        left = load(sources, 2 * node * RECORD, RECORD)
        right = load(sources, (2 * node + 1) * RECORD, RECORD)
        mass = extract_lane(left + right, 3)
        fraction, difference = extract_lane(right, 3) / mass, where(is_mass, 0, right - left)
        store(sources, node * RECORD, where(is_mass, mass, fma(difference, fraction, left)))
        between = variances[2 * node] + fraction * reduce_sum(difference * difference)
        variances[node] = (1 - fraction) * between + fraction * variances[2 * node + 1]


@inline
def _list_sources(
    sources: Floats, variances: Floats, leaf: int, radius: float, theta: float, queue: OutInts
) -> int:
    """Traverse the tree breadth first, without branches, for the leaf node `leaf`.

    Writes the sources that act on the leaf to `queue`, from `2 * len(variances)` on, and returns
    their end. A node acts as one source if its spread is below `theta` times its distance.
    """
    node_count, center = len(variances), leaf * RECORD
    head, tail, near_end, end = 0, 1, node_count + 1, 2 * node_count
    queue[0] = 1
    while head < tail:
        count = min(tail - head, _NODE_BLOCK)
        nodes = load_first(queue, head, count, _NODE_BLOCK)
        dx = gather(sources, nodes * RECORD) - load_scalar(sources, center)
        dy = gather(sources, nodes * RECORD + 1) - load_scalar(sources, center + 1)
        dz = gather(sources, nodes * RECORD + 2) - load_scalar(sources, center + 2)
        gaps = maximum(sqrt(fma(dx, dx, fma(dy, dy, dz * dz))) - radius, 0)
        far = bitmask(gather(variances, nodes) < fma(gaps, gaps, _MIN_SQUARED_GAP) * theta**2)
        near = bitmask(nodes >= node_count // 2) & ~far
        opened, stop = ~(far | near), head + count
        while head < stop:
            node = load_scalar(queue, head)
            queue[np.uint64(end)] = queue[np.uint64(near_end)] = node
            store(queue, tail, iota(2) + 2 * node)
            end, near_end, tail = end + (far & 1), near_end + (near & 1), tail + 2 * (opened & 1)
            far, near, opened, head = (
                far >> 1,
                near >> 1,
                opened >> 1,
                hide_from_optimizer(head + 1),
            )
    for i in range(node_count + 1, near_end):
        first = node_count + (load_scalar(queue, i) - node_count // 2) * LEAF_SIZE
        store(queue, end, iota(LEAF_SIZE) + first)
        end += LEAF_SIZE
    return end


@inline
def _sum_forces(
    x: Lanes, y: Lanes, z: Lanes, sources: Floats, queue: Ints, i: int, end: int, is_3d: bool
) -> tuple[Lanes, Lanes, Lanes, Lanes]:
    """Return the forces of the sources `queue[i:end]` along each axis, and the kernels' sum."""
    force_x = force_y = force_z = total = dz = splat(np.float32(0), LEAF_SIZE)
    while i < end:
        source = load_scalar(queue, i) * RECORD
        dx, dy = x - load_scalar(sources, source), y - load_scalar(sources, source + 1)
        if is_3d:
            dz = z - load_scalar(sources, source + 2)
        q = 1 / fma(dx, dx, fma(dy, dy, fma(dz, dz, 1)))
        weighted = q * load_scalar(sources, source + 3)
        total, q = total + weighted, q * weighted
        force_x, force_y = fma(q, dx, force_x), fma(q, dy, force_y)
        if is_3d:
            force_z = fma(q, dz, force_z)
        i = hide_from_optimizer(i + 1)
    return force_x, force_y, force_z, total


@kernel
def compute_repulsion(
    points: Floats,
    slots: Ints,
    sources: Floats,
    variances: Floats,
    axis_count: int,
    theta: float,
    first_leaf: int,
    stop_leaf: int,
    queue: OutInts,
    forces: OutFloats,
    kernel_sums: OutDoubles,
) -> None:
    """Write each point's Σ q² (y - y'), and each leaf's Σ q, where q = 1 / (1 + ‖y - y'‖²).

    `queue` has room for `2 * len(variances) + len(slots) + 1` entries.
    """
    start = 2 * len(variances)
    for leaf in range(first_leaf, stop_leaf):
        node = len(variances) // 2 + leaf
        x, y, z, masses = _load_leaf(points, slots, leaf)
        dx, dy = x - sources[node * RECORD], y - sources[node * RECORD + 1]
        dz = z - sources[node * RECORD + 2]
        radius = np.sqrt(-reduce_min(-fma(dx, dx, fma(dy, dy, dz * dz))))
        end = _list_sources(sources, variances, node, radius, theta, queue)
        if axis_count == 3:  # Constant flags give each case a loop of its own.
            force_x, force_y, force_z, total = _sum_forces(
                x, y, z, sources, queue, start, end, True
            )
        else:
            force_x, force_y, force_z, total = _sum_forces(
                x, y, z, sources, queue, start, end, False
            )
        kernel_sums[leaf] = reduce_sum((total - 1) * masses)
        for lane in range(np.int64(sources[node * RECORD + 3])):
            offset = np.uint64(load_scalar(slots, leaf * LEAF_SIZE + lane) * RECORD)
            forces[offset] = extract_lane(force_x, lane)
            forces[offset + np.uint64(1)] = extract_lane(force_y, lane)
            forces[offset + np.uint64(2)] = extract_lane(force_z, lane)


@inline
def _gather_pairs(pairs: Longs, offsets: Lanes) -> tuple[Lanes, Lanes]:
    """Gather two adjacent float32 values with one load for each lane."""
    bits = gather(pairs, offsets)
    low, high = convert(bits, np.int32), convert(bits >> 32, np.int32)
    return reinterpret(low, np.float32), reinterpret(high, np.float32)


@kernel
def step_points(
    points: Floats,
    pairs: Longs,
    edge_offsets: Longs,
    targets: Ints,
    weights: Floats,
    forces: Floats,
    axis_count: int,
    repulsion: float,
    learning_rate: float,
    momentum: float,
    start: int,
    stop: int,
    velocities: OutFloats,
    new_points: OutFloats,
    new_pairs: OutFloats,
) -> None:
    """Take a gradient step with momentum. `pairs` has each point's x and y, which suits the cache.

    The gradient is the attraction along the edges, less `repulsion` times `forces`. It is divided
    by `DAMPING` plus the point's attractive stiffness (a Jacobi preconditioner). An edge's
    attraction has the factor 1 - 2q⁴, which gives it a rest length of 0.43; without one, a small
    group collapses to a point.
    """
    axes = iota(RECORD)
    for index in range(start, stop):
        offset = index * RECORD
        sum_x = sum_y = sum_z = stiffness = splat(np.float32(0), EDGE_BLOCK)
        edge = load_scalar(edge_offsets, index)
        while edge < load_scalar(edge_offsets, index + 1):
            others = load(targets, edge, EDGE_BLOCK)
            x, y = _gather_pairs(pairs, others)
            dx, dy = load_scalar(points, offset) - x, load_scalar(points, offset + 1) - y
            dz = splat(np.float32(0), EDGE_BLOCK)
            if axis_count == 3:
                dz = load_scalar(points, offset + 2) - gather(points, others * RECORD + 2)
            closeness = 1 / fma(dx, dx, fma(dy, dy, fma(dz, dz, 1)))
            weight = load(weights, edge, EDGE_BLOCK) * closeness
            closeness *= closeness
            q = weight * fma(closeness * closeness, -2, 1)
            sum_x, sum_y, sum_z = fma(q, dx, sum_x), fma(q, dy, sum_y), fma(q, dz, sum_z)
            stiffness, edge = stiffness + weight, hide_from_optimizer(edge + EDGE_BLOCK)
        gradient = where(axes == 0, reduce_sum(sum_x), splat(np.float32(0), RECORD))
        gradient = where(axes == 1, reduce_sum(sum_y), gradient)
        gradient = where(axes == 2, reduce_sum(sum_z), gradient)
        gradient = fma(load(forces, offset, RECORD), -repulsion, gradient)
        rate = learning_rate / (reduce_sum(stiffness) + DAMPING)
        velocity = fma(load(velocities, offset, RECORD), momentum, gradient * -rate)
        velocity = minimum(maximum(velocity, -_MAX_STEP), _MAX_STEP)
        store(velocities, offset, velocity)
        point = load(points, offset, RECORD) + velocity
        store(new_points, offset, point)
        store(new_pairs, 2 * index, load(new_points, offset, 2))


@kernel
def count_edges(neighbors: Ints, k: int, reverse_ranks: OutInts, degrees: OutLongs) -> None:
    """Count each point's edges in the symmetric graph of `k` neighbors; -1 is no neighbor.

    `reverse_ranks` gets a point's rank among the neighbors of each of its neighbors, or -1.
    """
    for edge in range(len(neighbors)):
        source, target = edge // k, load_scalar(neighbors, edge)
        prefetch(neighbors, load_scalar(neighbors, min(edge + 16, len(neighbors) - 1)) * k)
        if target < 0:
            continue
        found = splat(np.int32(k), EDGE_BLOCK)
        for rank in range(0, k, EDGE_BLOCK):
            others = load_first(neighbors, target * k + rank, k - rank, EDGE_BLOCK)
            found = minimum(found, where(others == source, iota(EDGE_BLOCK) + rank, k))
        reverse = reduce_min(found)
        reverse_ranks[edge] = reverse if reverse < k else -1
        degrees[source] += 1
        degrees[target] += reverse == k


@kernel
def fill_edges(
    neighbors: Ints,
    k: int,
    reverse_ranks: Ints,
    affinities: Floats,
    cursors: OutLongs,
    targets: OutInts,
    weights: OutFloats,
) -> None:
    """Write the edges from each point's cursor on, with the mean of both directions' affinities."""
    for edge in range(len(neighbors)):
        source, target, reverse = edge // k, neighbors[edge], reverse_ranks[edge]
        if target < 0:
            continue
        weight = (affinities[edge] + (affinities[target * k + reverse] if reverse >= 0 else 0)) / 2
        targets[cursors[source]], weights[cursors[source]] = target, weight
        cursors[source] += 1
        if reverse < 0:
            targets[cursors[target]], weights[cursors[target]] = source, weight
            cursors[target] += 1
