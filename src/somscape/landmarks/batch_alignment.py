"""Fitting the maps that align batches with each other, or a new batch with a saved reference."""

from collections.abc import Sequence

import numpy as np

from somscape._compute.cpu.batch_correction import compute_memberships
from somscape._parallel.threads import map_chunks
from somscape.landmarks.batch_reference import (
    NO_FLOOR,
    BatchMap,
    BatchReference,
    BatchRows,
    Overlap,
    QuantileMap,
    compute_strata,
)
from somscape.landmarks.index import LandmarkIndex
from somscape.landmarks.kmeans import fit_kmeans

_MAX_LANDMARKS, _ROWS_PER_LANDMARK = 32, 40
#: The memberships' softness in each round. Soft ones bridge a large shift, and sharp ones then
#: separate populations.
_QUANTILE_SOFTNESS, _OFFSET_SOFTNESS = (4, 3, 2, 1, 1), 1
_OFFSET_ROUNDS, _NEW_BATCH_ROUNDS = 2, 8
#: Batches start translated if that multiplies the distance between them by less than this.
_TRANSLATION_GAIN, _TRANSLATION_ROUNDS = 0.85, 8
_PROBE_ROWS, _KMEANS_ROWS = 768, 8192


def align_batches(
    batches: Sequence[BatchRows],
    origins: np.ndarray,
    n_leading: int,
    rng: np.random.Generator,
    n_jobs: int | None,
) -> tuple[BatchReference, list[BatchMap], list[float]]:
    """Return the reference, each batch's map, and the fraction that each shares with the others.

    Requires: two batches or more, whose rows are in random order. `origins` is each column's
    value for an input of 0. The first `n_leading` columns decide which rows are alike.
    """
    pooled = np.concatenate([batch.values for batch in batches])
    groups = np.concatenate([batch.groups for batch in batches])
    tapers = _find_tapers(pooled, origins)
    bounds = np.cumsum([len(batch.values) for batch in batches])[:-1]
    subset = rng.permutation(len(pooled))[:_KMEANS_ROWS]
    n_landmarks = int(np.clip(len(pooled) // _ROWS_PER_LANDMARK, 1, _MAX_LANDMARKS))

    def summarize(
        blocks: list[np.ndarray], start: np.ndarray | None, softness: float, *, refit: bool = True
    ) -> tuple[BatchReference, list[Overlap]]:
        rows = np.concatenate(blocks)
        leading = rows[subset, :n_leading]
        landmarks = start
        if refit or landmarks is None:
            count = n_landmarks if start is None else len(start)
            landmarks = fit_kmeans(leading, count, rng, start=start, max_epochs=3, n_jobs=n_jobs)
        spread = np.mean(_measure_distances(leading, landmarks) ** 2) + 1e-6 * leading.var(0).sum()
        bandwidth = float(softness * spread / np.sqrt(n_leading)) or 1.0
        memberships = compute_memberships(rows, landmarks, bandwidth)
        strata = compute_strata(memberships, groups, groups.max() + 1)
        reference = BatchReference.from_rows(rows, strata, landmarks, bandwidth, tapers, n_jobs)
        parts = np.split(strata, bounds)
        return reference, [reference.measure_overlap(part, is_included=True) for part in parts]

    def fit_maps(
        inputs: Sequence[BatchRows], reference: BatchReference, overlaps: list[Overlap]
    ) -> tuple[list[QuantileMap], list[np.ndarray]]:
        pairs = zip(inputs, overlaps, strict=True)
        points = list(map_chunks(lambda pair: reference.match_quantiles(*pair), pairs, n_jobs))
        maps = [QuantileMap.from_points(*pair, tapers[0]) for pair in _recenter_points(points)]
        return maps, [f.apply(batch.values) for f, batch in zip(maps, inputs, strict=True)]

    blocks, landmarks = _translate_if_closer([batch.values for batch in batches], n_leading), None
    for softness in _QUANTILE_SOFTNESS:
        reference, overlaps = summarize(blocks, landmarks, softness)
        (first_maps, blocks), landmarks = (
            fit_maps(batches, reference, overlaps),
            reference.landmarks,
        )
    mapped = blocks
    for index in range(_OFFSET_ROUNDS):
        reference, overlaps = summarize(
            blocks, reference.landmarks, _OFFSET_SOFTNESS, refit=not index
        )
        offsets = list(map(reference.estimate_offsets, mapped, overlaps, strict=True))
        blocks = list(map(reference.subtract_offsets, mapped, offsets, strict=True))
    reference, overlaps = summarize(blocks, reference.landmarks, _OFFSET_SOFTNESS, refit=False)
    # The maps are fitted to what `BatchMap.apply` computes with this last reference.
    blocks = list(map(reference.subtract_offsets, mapped, offsets, strict=True))
    shifted = [BatchRows(rows, b.groups) for rows, b in zip(blocks, batches, strict=True)]
    second_maps, _ = fit_maps(shifted, reference, overlaps)
    maps = list(map(BatchMap, first_maps, offsets, second_maps, strict=True))
    return reference, maps, [float(overlap.shared.sum()) for overlap in overlaps]


def align_new_batch(batch: BatchRows, reference: BatchReference) -> tuple[BatchMap, float]:
    """Return the map of a batch that `reference` does not include, and its shared fraction."""

    def measure_overlap(rows: np.ndarray) -> Overlap:
        strata = reference.assign_strata(rows, batch.groups)
        return reference.measure_overlap(strata, is_included=False)

    def fit_map(inputs: BatchRows, overlap: Overlap) -> QuantileMap:
        points = reference.match_quantiles(inputs, overlap)
        return QuantileMap.from_points(*points, reference.tapers[0])

    [rows] = _translate_if_closer([batch.values], reference.landmarks.shape[1], reference)
    for _ in range(_NEW_BATCH_ROUNDS):
        first = fit_map(batch, measure_overlap(rows))
        rows = mapped = first.apply(batch.values)
    for _ in range(_OFFSET_ROUNDS):
        offsets = reference.estimate_offsets(mapped, measure_overlap(rows))
        rows = reference.subtract_offsets(mapped, offsets)
    overlap = measure_overlap(rows)
    second = fit_map(BatchRows(rows, batch.groups), overlap)
    return BatchMap(first, offsets, second), float(overlap.shared.sum())


def _find_tapers(rows: np.ndarray, origins: np.ndarray) -> np.ndarray:
    """Return each column's floor, and the width over which offsets fade toward it.

    A floor is a minimum that many rows share. It is 0 if many rows lie just below it, evenly and
    not as a tail: mass cytometers spread their zeros over (-1, 0].
    """
    lowest, highest = rows.min(axis=0), rows.max(axis=0)
    below, near_lowest = (
        (rows <= limit).mean(axis=0) for limit in (origins, (origins + lowest) / 2)
    )
    is_even = (below > 0.01) & (near_lowest > below / 4)
    has_zeros = is_even | ((rows == origins).mean(axis=0) > 0.01)
    floors = np.where((rows == lowest).mean(axis=0) > 0.01, lowest, NO_FLOOR)
    floors = np.where(has_zeros & (origins - lowest < 0.1 * (highest - origins)), origins, floors)
    return np.array([floors, rows.std(axis=0) / 2 + 1e-30], np.float32)


def _measure_distances(rows: np.ndarray, targets: np.ndarray) -> np.ndarray:
    leading = np.ascontiguousarray(rows[:, : targets.shape[1]], np.float32)
    return LandmarkIndex(targets).find_nearest(leading, 1, 1)[1][:, 0]


def _translate_if_closer(
    blocks: list[np.ndarray], n_leading: int, reference: BatchReference | None = None
) -> list[np.ndarray]:
    """Translate each batch if that brings its rows much closer to the others', or to `reference`.

    That is so for a shift that leaves little overlap, and not for a difference in composition.
    Translations are found by iterating nearest neighbors, from 0 and from the batches' means.
    """
    count = max(_PROBE_ROWS // len(blocks), 16)
    probes = np.array([rows[np.arange(count) % len(rows), :n_leading] for rows in blocks], float)
    means = probes.mean(axis=1)
    center = means.mean(axis=0)
    if reference is not None:
        center = np.average(reference.means[:, :n_leading], 0, reference.counts)
    codes, stride = np.arange(len(blocks)).repeat(count), len(blocks) * count // _PROBE_ROWS or 1
    penalties = np.where(codes[:, None] == codes[::stride], np.float32(np.inf), np.float32(0))

    def find_residuals(shifts: np.ndarray) -> np.ndarray:
        rows = (probes - center - shifts[:, None]).reshape(-1, n_leading).astype(np.float32)
        targets = rows[::stride] if reference is None else reference.landmarks - center
        scores = (targets**2).sum(axis=1) / 2 - rows @ targets.T
        nearest = (scores + penalties if reference is None else scores).argmin(axis=1)
        return (rows - targets[nearest]).reshape(probes.shape)

    def measure_separation(shifts: np.ndarray) -> float:
        return float(np.median(np.median(np.linalg.norm(find_residuals(shifts), axis=2), axis=1)))

    def refine_shifts(shifts: np.ndarray) -> np.ndarray:
        rate = 1 - 1 / len(blocks) if reference is None else 1  # The others move too.
        for _ in range(_TRANSLATION_ROUNDS):
            shifts = shifts + rate * np.median(find_residuals(shifts), axis=1)
        return shifts

    best = zeros = np.zeros_like(means)
    for candidate in map(refine_shifts, (zeros, means - center)):
        if measure_separation(candidate) < _TRANSLATION_GAIN * measure_separation(best):
            best = candidate
    padded = np.pad(best, [(0, 0), (0, blocks[0].shape[1] - n_leading)]).astype(np.float32)
    return [rows - shift for rows, shift in zip(blocks, padded, strict=True)]


def _recenter_points(
    points: list[tuple[np.ndarray, np.ndarray]],
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Move the common target so that the batches' shifts average to 0 at every value.

    Otherwise the target would be the batches' mixture, which is wider than any of them.
    """
    recentered = [(inputs, np.empty_like(outputs)) for inputs, outputs in points]
    for j in range(len(points[0][0])):
        ends = np.array([outputs[j, [0, -1]] for _, outputs in points])
        grid = np.linspace(ends.min(), ends.max(), 256)
        shifts = [np.interp(grid, y[j], x[j] - y[j]) for x, y in points]
        # A batch has little say far outside its own range.
        excess = np.maximum(ends[:, :1] - grid, grid - ends[:, 1:]).clip(0)
        weights = 1 / (1 + (excess / (np.ptp(ends) / 8 or 1)) ** 4)
        targets = np.maximum.accumulate(grid + np.average(shifts, 0, weights))
        for (_, outputs), (_, moved) in zip(points, recentered, strict=True):
            moved[j] = np.interp(outputs[j], grid, targets)
    return recentered
