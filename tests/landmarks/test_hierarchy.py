import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist
from sklearn.metrics import adjusted_rand_score

from somscape import Atlas
from somscape._compute.buffers import allocate_aligned, round_up
from somscape._compute.cpu.agglomeration import BINS, LARGE_FRACTION, MARGIN_BINS, compute_profiles
from somscape._compute.simd.operations import WIDTH
from somscape.landmarks.agglomeration import PENALTY, UNPENALIZED_COUNT, run_stages
from somscape.landmarks.graph import build_affinity_graph
from somscape.landmarks.hierarchy import DEFAULT_RULE, _assign_representatives, build_dendrogram
from somscape.landmarks.index import LandmarkIndex
from somscape.landmarks.kmeans import fit_kmeans
from somscape.landmarks.rare import cover_rare_groups


def make_graph(n_landmarks, seed=0, n_rows=3000):
    rows = np.random.default_rng(seed).normal(size=(n_rows, 5)).astype(np.float32)
    index = LandmarkIndex(rows[:n_landmarks] + 0.01)
    return rows, index.landmarks, build_affinity_graph(index, rows)


def test_graph_matches_numpy():
    rows, landmarks, graph = make_graph(90)
    ranked = cdist(rows, landmarks).argsort(axis=1)
    rank_weights = 1 / np.arange(1, 8)
    expected = np.zeros((90, 90))
    np.add.at(expected, (ranked[:, :1], ranked[:, 1:8]), rank_weights / rank_weights.sum())
    assert_allclose(graph.weights, expected + expected.T, atol=0.01)
    assert_array_equal(graph.counts, np.bincount(ranked[:, 0], minlength=90))


def merge_greedily(points, variances, weights, rule):
    clusters, merged = [[i] for i in range(len(points))], set()
    weights = weights / weights.sum(dtype=float)
    while len(clusters) > 1:
        members = np.array([np.isin(range(len(points)), cluster) for cluster in clusters], float)
        member_masses = members * weights.sum(axis=1)
        mass, size = member_masses.sum(axis=1), members.sum(axis=1)
        means = member_masses @ points / mass[:, None]
        moments = points**2 + variances[:, None] / points.shape[1]
        variance = member_masses @ moments / mass[:, None] - means**2
        squared_differences = (means[:, None] - means) ** 2
        fisher = (squared_differences / (variance[:, None] + variance)).sum(axis=2) + 0.1
        weight = members @ weights @ members.T + 1e-15 / (1 + squared_differences.sum(axis=2))
        joint_mass, scatter = np.add.outer(mass, mass), mass * variance.sum(axis=1)
        cost, joint_size = np.outer(mass, mass) / joint_mass / weight, np.add.outer(size, size)
        cost *= (np.outer(size, size) / joint_size) ** rule.size * joint_size**rule.joint_size
        cost *= (np.add.outer(scatter, scatter) / joint_mass) ** rule.variance
        cost *= fisher**4 / (fisher**4 + rule.separation**4)
        if len(clusters) > UNPENALIZED_COUNT:
            cost *= np.exp(PENALTY * np.maximum(joint_mass - LARGE_FRACTION, 0))
        np.fill_diagonal(cost, np.inf)
        a, b = sorted(np.unravel_index(cost.argmin(), cost.shape))
        clusters[a] += clusters.pop(b)
        merged.add(frozenset(clusters[a]))
    return merged


@pytest.mark.parametrize("n", [2, 7, 16, 45])
def test_merges_match_a_plain_greedy_search(n):
    _, landmarks, graph = make_graph(n, seed=n)
    variances, parts = np.random.default_rng(n).uniform(0.5, 2, n), np.zeros(n, np.int32)
    stages = [(parts, UNPENALIZED_COUNT, PENALTY), (parts, 1, 0.0)]
    clusters, merged = [frozenset([i]) for i in range(n)], set()
    for a, b in run_stages(landmarks, variances, graph.weights, DEFAULT_RULE, stages)[0]:
        clusters[a] |= clusters[b]
        merged.add(clusters[a])
    assert merged == merge_greedily(landmarks, variances, graph.weights, DEFAULT_RULE)


@pytest.mark.parametrize("n_columns", [1, 16, 37])
def test_profiles_match_numpy(n_columns):
    rows = np.random.default_rng(0).normal(size=(500, n_columns)).astype(np.float32)
    rows[200:] += 2
    actual = np.zeros((2, BINS + 2 * MARGIN_BINS))
    centers = allocate_aligned(2 * round_up(n_columns, WIDTH), np.float32)
    compute_profiles(rows, np.arange(500), np.int32([0, 200, 1, 200, 500, 2]), 0.5, centers, actual)

    groups = rows[:200], rows[200::2]
    for side, members in enumerate(groups):
        axis, offsets = (
            groups[1 - side].mean(axis=0) - members.mean(axis=0),
            members - members.mean(axis=0),
        )
        fraction = (offsets @ axis + (offsets**2).sum(axis=1) / (len(members) - 1)) / (axis @ axis)
        positions = (1 - fraction if side else fraction) * BINS + MARGIN_BINS
        assert_array_equal(actual[side], np.histogram(positions, range(actual.shape[1] + 1))[0])


@pytest.mark.parametrize("seed", range(3))
def test_cuts_are_nested_and_have_the_requested_count(seed):
    rows, landmarks, graph = make_graph(60, seed)
    dendrogram = build_dendrogram(landmarks, graph, rows)
    for count in range(2, 61):
        coarse, fine = dendrogram.cut(count - 1), dendrogram.cut(count)
        assert len(set(zip(coarse, fine, strict=True))) == fine.max() + 1 == count
        assert (np.diff(np.bincount(fine, dendrogram.counts)) <= 0).all()


@pytest.mark.parametrize(("n_blobs", "n_columns"), [(2, 2), (5, 3), (17, 8), (30, 40)])
def test_auto_counts_well_separated_blobs(n_blobs, n_columns):
    rng = np.random.default_rng(n_blobs)
    centers = rng.normal(size=(n_blobs, n_columns))
    centers *= 12 / np.sort(cdist(centers, centers), axis=1)[:, 1:].min(initial=12)
    blobs = rng.integers(n_blobs, size=6000)
    atlas = Atlas(n_references=0).fit(centers[blobs] + rng.normal(size=(6000, n_columns)))
    assert atlas.n_clusters_ == n_blobs
    assert adjusted_rand_score(blobs, atlas.labels_) == 1


def test_heavy_tails_make_no_giant_cluster():
    rows = np.random.default_rng(0).lognormal(0, 1.5, (10_000, 8))
    assert (Atlas(n_clusters=10, n_references=0).fit(rows).labels_ == 0).mean() < 0.75


def test_dominant_cluster_is_not_split_beside_an_overlapping_small_one():
    rng = np.random.default_rng(0)
    small = rng.random(10_000) < 0.05
    rows = rng.normal(size=(10_000, 6)) + np.outer(small, [5, 0, 0, 0, 0, 0])
    assert adjusted_rand_score(small, Atlas(n_clusters=2, n_references=0).fit(rows).labels_) > 0.9


def test_rare_group_outside_the_kmeans_sample_gets_a_cluster():
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(60_000, 12)).astype(np.float32)
    rows[-30:, :4] += 6
    before = fit_kmeans(rows[:20_000], 256, rng)
    index = LandmarkIndex(cover_rare_groups(LandmarkIndex(before), rows))
    graph = build_affinity_graph(index, rows)
    clusters = build_dendrogram(index.landmarks, graph, rows).cut()[graph.nearest[:, 0]]
    assert_array_equal(np.flatnonzero(clusters == clusters[-1]), range(59_970, 60_000))


def make_four_groups(seed, n_rows=3000, n_columns=5):
    rng = np.random.default_rng(seed)
    labels = rng.integers(4, size=n_rows)
    return rng.normal(size=(n_rows, n_columns)) + 8 * np.eye(4, n_columns)[labels], labels


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("value", "n_outliers"), [(9999, 1), (-1e9, 1), (200, 4)])
def test_outliers_do_not_change_the_clusters(seed, value, n_outliers):
    X, labels = make_four_groups(seed)
    X[range(n_outliers), range(n_outliers)] = value
    atlas = Atlas(layout="grid", random_state=seed).fit(X)
    assert atlas.n_clusters_ == 4
    assert adjusted_rand_score(labels[n_outliers:], atlas.labels_[n_outliers:]) > 0.99


@pytest.mark.parametrize("seed", range(2))
def test_repeated_rows_do_not_change_the_clusters(seed):
    X, labels = make_four_groups(seed, 1000)
    repeats = np.random.default_rng(seed).integers(3, 6, len(X))
    atlas = Atlas(layout="grid", random_state=seed).fit(X.repeat(repeats, axis=0))
    assert adjusted_rand_score(labels, atlas.predict(X)) > 0.99


def test_clusters_without_edges_merge_nearest_first():
    rng = np.random.default_rng(0)
    labels = rng.choice(4, 4000, p=[0.4, 0.1, 0.1, 0.4])
    X = rng.normal(size=(4000, 2)) + np.c_[[0, 30, 300, 330], [0] * 4][labels]
    assert adjusted_rand_score(labels // 2, Atlas(200, 2, layout="grid").fit(X).labels_) == 1


@pytest.mark.parametrize("n_columns", [2, 10, 50])
def test_gaussian_noise_has_no_separated_clusters(n_columns, caplog):
    atlas = Atlas(layout="grid").fit(np.random.default_rng(0).normal(size=(3000, n_columns)))
    assert not pickle.loads(pickle.dumps(atlas)).has_separated_clusters_
    assert "No separated groups were found" in caplog.text


def test_groups_are_reported_as_separated(caplog):
    assert Atlas(layout="grid").fit(make_four_groups(0)[0]).has_separated_clusters_
    assert "No separated groups" not in caplog.text


def test_dominant_cluster_is_not_split_among_many_small_ones():
    rng = np.random.default_rng(0)
    labels = rng.choice(15, 12_000, p=[0.93] + [0.005] * 14)
    X = rng.normal(size=(12_000, 15)) + 9 * np.eye(15)[labels]
    assert adjusted_rand_score(labels, Atlas(layout="grid").fit(X).labels_) == 1


def test_undoing_a_merge_detaches_the_enclosed_part():
    """A rare group (1) has merged with the tail (2) of a large cluster (0), and then with that."""
    pairs, counts = np.array([[1, 2], [0, 1]]), np.array([1000, 50, 10])
    merges, _ = _assign_representatives(pairs, counts, np.array([[True, False], [False, False]]))
    assert_array_equal(merges, [[2, 1], [0, 2]])
