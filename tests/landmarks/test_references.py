"""Choosing references and projecting rows by them, against plain NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse import eye_array
from scipy.spatial.distance import cdist

from somscape.landmarks.index import LandmarkIndex
from somscape.landmarks.neighbors import InvertedLists
from somscape.landmarks.references import ReferenceProjector
from somscape.landmarks.refinement import select_references
from somscape.landmarks.spreading import spread_positions


def make_projector(reference_count, column_count, axis_count=2, landmark_count=12, scale=1):
    rng = np.random.default_rng(0)
    index = LandmarkIndex(scale * rng.normal(size=(landmark_count, column_count)))
    rows = (scale * rng.normal(size=(reference_count, column_count))).astype(np.float32)
    table = rng.normal(0, 2, (reference_count, 2 * axis_count)).astype(np.float32)
    positions = rng.normal(size=(landmark_count, axis_count))
    return ReferenceProjector(InvertedLists.from_rows(index, rows)[0], table, positions, positions)


def make_queries(row_count, column_count):
    return np.random.default_rng(1).normal(size=(row_count, column_count)).astype(np.float32)


def project_row(row, projector, probe_count):
    lists = projector.lists
    probes = cdist([row], lists.index.landmarks)[0].argsort()[:probe_count]
    scanned = np.flatnonzero(np.isin(np.arange(len(lists.sizes)).repeat(lists.sizes), probes))
    squared_distances = cdist([row], lists.rows[scanned], "sqeuclidean")[0].astype("f4")
    squared_distances.view("i4")[:] &= ~1023  # The search keeps 13 bits of each mantissa.
    nearest = squared_distances.argsort(kind="stable")[:8]
    coordinates, positions = np.hsplit(projector.table[scanned[nearest]], 2)

    def weigh(points, power):
        return squared_distances[nearest] ** -2 / (1 + cdist(points, coordinates) ** 2) ** power

    mode = coordinates[weigh(coordinates, 1).sum(axis=1).argmax()]
    mode = np.average(coordinates, axis=0, weights=weigh([mode], 2)[0])
    return np.average(positions, axis=0, weights=weigh([mode], 2)[0])


@pytest.mark.parametrize(
    ("reference_count", "column_count", "axis_count", "probe_count"),
    [(5, 1, 1, 12), (40, 8, 2, 12), (400, 19, 3, 3), (15000, 3, 2, 3)],
)
def test_projection_matches_numpy(reference_count, column_count, axis_count, probe_count):
    projector = make_projector(reference_count, column_count, axis_count)
    X = make_queries(101, column_count)
    expected = [project_row(row, projector, probe_count) for row in X]
    assert_allclose(projector.project_rows(X).positions, expected, atol=5e-3)


@pytest.mark.parametrize("reference_count", [400, 2000])
def test_position_depends_on_neither_batch_nor_thread_count(reference_count):
    projector, X = make_projector(reference_count, 5), make_queries(9000, 5)
    expected = projector.project_rows(X, 1).positions
    assert_array_equal(projector.project_rows(X[::-1], 3).positions[::-1], expected)
    for row in range(20):
        assert_array_equal(projector.project_rows(X[row : row + 1]).positions[0], expected[row])


@pytest.mark.parametrize("scale", [1e-30, 1, 1e30])
@pytest.mark.parametrize("reference_count", [400, 2000])
def test_reference_lands_on_its_position(reference_count, scale):
    projector = make_projector(reference_count, 5, scale=scale)
    assert_array_equal(
        projector.project_rows(projector.lists.rows).positions, projector.table[:, 2:]
    )


def test_extreme_rows_stay_in_range_and_invalid_rows_get_nan():
    projector = make_projector(6, 4, landmark_count=200)  # Most rows probe only empty lists.
    projector = projector.with_positions(3 * projector.positions)
    X = make_queries(200, 4)
    X[0, 0], X[1, 0], X[2] = np.nan, np.inf, 3e38
    positions, landmark, _ = projector.project_rows(X)
    low, high = projector.compute_range()
    assert np.isnan(positions[:2]).all()
    assert (landmark[:2] == -1).all()
    assert low <= positions[2:].min() < positions[2:].max() <= high
    assert projector.project_rows(X[:0]).positions.shape == (0, 2)


def test_rows_follow_their_landmark():
    projector, X = make_projector(400, 5), make_queries(300, 5)
    before, landmark, _ = projector.project_rows(X)
    positions = projector.positions.copy()
    positions[3] += [7, -2]
    after = projector.with_positions(positions).project_rows(X).positions
    assert_allclose(after - before, (landmark == 3)[:, None] * [7, -2], atol=1e-5)


def test_references_keep_their_positions_when_a_landmark_is_removed():
    projector = make_projector(400, 5)
    index = LandmarkIndex(projector.index.landmarks[1:])
    projector = projector.with_positions(2 * projector.positions)
    edited, rows = projector.with_landmarks(index, projector.positions[1:]), projector.lists.rows
    assert_array_equal(edited.project_rows(rows).positions, projector.project_rows(rows).positions)


def test_selection_has_rare_groups_and_no_duplicates():
    rows = np.vstack([np.zeros((500, 3)), -np.zeros((9, 3)), make_queries(2000, 3)]).astype("f4")
    rows[-5:] += 50
    landmarks, distances = LandmarkIndex([[1, 1, 1], [50, 50, 50]]).find_nearest(rows)
    chosen = select_references(rows, landmarks[:, 0], distances[:, 0], 100)
    assert_array_equal(chosen, np.r_[0, 509:602, distances.argmax(), 2504:2509])


def test_spreading_expands_specks_and_keeps_islands_apart():
    rng = np.random.default_rng(0)
    centers = np.repeat([[0, 0], [30, 0]], 500, axis=0)
    points = centers + rng.normal(0, 0.4, centers.shape)
    offsets = spread_positions(points, eye_array(1000, format="csr")) - centers
    assert offsets.std() > 0.8
    assert np.abs(offsets).max() < 6
