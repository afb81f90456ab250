"""Refining a map of landmarks: choosing references, and giving them positions by t-SNE."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from somscape._compute.cpu.neighbors import get_point_indices, make_candidates
from somscape._compute.cpu.reference_projection import NEIGHBOR_COUNT, interpolate_positions
from somscape.landmarks.index import LandmarkIndex
from somscape.landmarks.neighbors import InvertedLists, ProbeRule
from somscape.landmarks.references import ReferenceProjector, choose_probe_count
from somscape.landmarks.spreading import spread_positions
from somscape.landmarks.tsne import EdgeLists, build_edge_lists, optimize_positions

DEFAULT_REFERENCE_COUNT = 32_768
MAX_REFERENCES = 2**24
_MIN_REFERENCES = 8
_CANDIDATES_PER_NEIGHBOR = 16
_MIN_GRAPH_PROBES, _LONG_LIST_PROBES, _LONG_LIST = 6, 4, 512
_START_SCALE = 0.5
_START_NOISE = 0.3
_BANDWIDTH = 2.0
_ANCHOR_RATE = 0.5
_SPREAD_ROWS = 65_536


class _Stage(NamedTuple):
    """The neighbors of each reference in t-SNE's graph, and the exaggeration of each step."""

    neighbor_count: int
    exaggerations: list[float]


_COMPLETE_STAGE = _Stage(30, [2.0] * 20 + [1.0] * 60)
_SAMPLED_STAGE = _Stage(16, [3.0] * 12 + [1.0] * 48)
_SECOND_STAGE = _Stage(24, [2.0] * 6 + [1.0] * 46)


def select_references(
    rows: np.ndarray, landmarks: np.ndarray, distances: np.ndarray, count: int
) -> np.ndarray:
    """Return the indices of about `count` distinct rows, given each row's nearest landmark.

    So that rare groups are present, each landmark gets a minimum, and the rows farthest from any
    landmark are included. The rest are the first rows.
    """
    # Equal rows are equally far from their landmark, so only ties need comparing.
    sorted_distances = np.sort(distances)
    tied_values = sorted_distances[1:][sorted_distances[1:] == sorted_distances[:-1]]
    tied = np.flatnonzero(np.isin(distances, tied_values))
    records = (rows[tied] + np.float32(0)).view(f"V{rows.shape[1] * rows.itemsize}")
    is_distinct = np.ones(len(rows), bool)
    is_distinct[np.delete(tied, np.unique(records, return_index=True)[1])] = False
    indices = np.flatnonzero(is_distinct)
    if len(indices) <= count:
        return indices
    sizes = np.bincount(landmarks[indices])
    order = np.argsort(landmarks[indices].astype(np.uint16), kind="stable")
    ranks = np.arange(len(order)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    is_chosen = np.zeros(len(indices), bool)
    is_chosen[order[ranks < max(count // (2 * len(sizes)), 1)]] = True
    is_chosen |= distances[indices] > sorted_distances[-(count // 64) - 1]
    is_chosen[np.flatnonzero(~is_chosen)[: max(count - is_chosen.sum(), 0)]] = True
    return indices[is_chosen]


def fit_references(
    index: LandmarkIndex,
    positions: np.ndarray,
    rows: np.ndarray,
    count: int,
    *,
    total_rows: int = 0,
    is_anchored: bool = False,
    n_jobs: int | None = -1,
) -> ReferenceProjector | None:
    """Refine the landmarks' map with about `count` of `rows`; None if too few are distinct.

    Parameters
    ----------
    positions : the landmarks', about one unit apart.
    rows : finite, float32 and in random order; a sample of `total_rows`, if that is more.
    is_anchored : whether the landmarks keep `positions`, or else follow their references.
    """
    if not count:
        return None
    landmarks, distances = (found[:, 0] for found in index.find_nearest(rows, 1, n_jobs))
    chosen = select_references(rows, landmarks, distances, count)
    if len(chosen) < _MIN_REFERENCES:
        return None
    is_sampled = len(chosen) < 0.8 * max(total_rows, len(rows))
    lists = InvertedLists.from_landmarks(index, rows, landmarks[chosen], chosen)[0]
    scale = _START_SCALE * math.sqrt(len(chosen) / len(positions))
    start, noise = np.repeat(positions, lists.sizes, axis=0), _START_NOISE
    stage = _SAMPLED_STAGE if is_sampled else _COMPLETE_STAGE
    if len(chosen) > 2 * DEFAULT_REFERENCE_COUNT:  # Fewer references converge in fewer steps.
        subset = rows[chosen[: 4 * DEFAULT_REFERENCE_COUNT]]
        coarse = fit_references(
            index,
            positions,
            subset,
            DEFAULT_REFERENCE_COUNT,
            is_anchored=is_anchored,
            n_jobs=n_jobs,
        )
        assert coarse is not None
        start, noise = coarse.project_rows(lists.rows, n_jobs).positions, 0.01 / scale
        stage = _SECOND_STAGE
    center = np.median(positions, axis=0)  # Subtracted, so that float32 resolves the steps.
    start = (start - center + np.random.default_rng(0).normal(0, noise, start.shape)) * scale

    edges, candidates = _build_graph(lists, stage.neighbor_count, is_sampled, n_jobs)
    constrain = _make_constraint((positions - center) * scale, lists.sizes) if is_anchored else None
    coordinates = spread = optimize_positions(start, edges, stage.exaggerations, constrain, n_jobs)
    if candidates is not None:
        others = rows[np.delete(np.arange(len(rows)), chosen)[: 2 * len(chosen)][:_SPREAD_ROWS]]
        probes = index.find_nearest(others, choose_probe_count(lists), n_jobs)[0]
        candidates = np.vstack([candidates, lists.scan(others, NEIGHBOR_COUNT, probes)])
        spread = spread_positions(coordinates, _compute_weights(candidates, coordinates))
    table = np.hstack([coordinates / _BANDWIDTH, spread / scale + center], dtype=np.float32)
    projector = ReferenceProjector(lists, table, positions, positions)
    if is_anchored:
        return projector
    anchors = projector.project_rows(index.landmarks, n_jobs).positions.astype(np.float64)
    return ReferenceProjector(lists, table, anchors, anchors)


def _build_graph(
    lists: InvertedLists, k: int, is_sampled: bool, n_jobs: int | None
) -> tuple[EdgeLists, np.ndarray | None]:
    """Return t-SNE's graph and, for sampled references, each one's candidates among the others."""
    count = len(lists.rows)
    k = min(k, count // 4)
    minimum = _LONG_LIST_PROBES if count > _LONG_LIST * len(lists.sizes) else _MIN_GRAPH_PROBES
    probe_count = max(_CANDIDATES_PER_NEIGHBOR * k * len(lists.sizes) // count, minimum)
    neighbors, distances = lists.search_self(k, ProbeRule(probe_count), n_jobs)
    neighbors, distances = neighbors.copy(), distances.copy()  # Contiguous, for speed.
    # Distances relative to the fourth neighbor's. Where they jump, the edge leaves a small group.
    distances /= np.maximum(distances[:, min(3, k // 2), None], 1e-30)
    distances.clip(1e-3, 1e6, out=distances)
    candidates = make_candidates(neighbors, distances, NEIGHBOR_COUNT) if is_sampled else None
    typical = np.median(distances[:: count // 1024 + 1], axis=0)
    affinities = np.divide(typical, distances, out=distances).clip(1e-2, 1, out=distances)
    np.square(np.square(affinities, out=affinities), out=affinities)
    affinities /= np.sqrt(np.arange(3, k + 3, dtype=np.float32))
    affinities /= affinities.sum(axis=1, keepdims=True)
    return build_edge_lists(neighbors, affinities), candidates


def _make_constraint(anchors: np.ndarray, sizes: np.ndarray) -> Callable[[np.ndarray], None]:
    """Return a function that moves the mean of each landmark's references toward its anchor."""
    anchors, sizes = anchors[sizes > 0], sizes[sizes > 0]
    starts = np.cumsum(sizes) - sizes

    def constrain(points: np.ndarray) -> None:
        errors = anchors - np.add.reduceat(points, starts) / sizes[:, None]
        points += np.repeat((_ANCHOR_RATE * errors).astype(np.float32), sizes, axis=0)

    return constrain


def _compute_weights(candidates: np.ndarray, coordinates: np.ndarray) -> csr_array:
    """Return the matrix that turns the references' positions into those of the candidates' rows."""
    candidates = candidates[get_point_indices(candidates, 1)[:, 0] >= 0]
    table = np.hstack([coordinates / _BANDWIDTH, coordinates])
    positions = np.empty((len(candidates), coordinates.shape[1]), np.float32)
    weights = np.empty((len(candidates), NEIGHBOR_COUNT), np.float32)
    interpolate_positions(candidates, table, positions, weights)
    indices = get_point_indices(candidates, NEIGHBOR_COUNT).clip(0).ravel()
    offsets = np.arange(0, weights.size + 1, NEIGHBOR_COUNT, dtype=np.int32)
    return csr_array((weights.ravel(), indices, offsets), (len(weights), len(table)))
