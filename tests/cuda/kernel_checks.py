"""The CUDA kernels against the CPU's and against NumPy.

`test_simulated.py` runs these in Numba's simulator, on few rows, as it makes a Python thread of
every GPU thread. `python -m tests.cuda.on_gpu` runs them on a GPU, on many.
"""

import importlib
import os
import pickle
import sys
import threading
import time

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from somscape import Atlas, InputError, OnlineKMeans, nearest, project
from somscape._compute.cuda import backend, runtime, search
from somscape.landmarks.index import LandmarkIndex
from somscape.landmarks.projection import Projector
from tests import reference
from tests.cuda import fakes

SIMULATED = os.environ.get("NUMBA_ENABLE_CUDASIM") == "1"
N_ROWS = 9 if SIMULATED else 3001

# The simulator's arithmetic is NumPy's, which warns of the infinities that the kernels rely on.
pytestmark = pytest.mark.filterwarnings("ignore:.* encountered in :RuntimeWarning")


@pytest.fixture(autouse=True)
def check_argument_types(monkeypatch):
    """The simulator takes any arguments, but a GPU only those of the kernel's signature."""
    launch = runtime.Kernel.launch

    def launch_checked(kernel, grid, stream, shared_bytes, arguments):
        actual = tuple(map(fakes.get_numba_type, arguments))
        assert actual == kernel.get_signature(arguments[0].dtype)
        launch(kernel, grid, stream, shared_bytes, arguments)

    if SIMULATED:
        monkeypatch.setattr(runtime.Kernel, "launch", launch_checked)


@pytest.fixture(autouse=True)
def serialize_threads(monkeypatch):
    """Let simulated threads run from barrier to barrier, unbroken by the loop that polls them."""

    def is_alive(thread):
        time.sleep(0)
        return threading.Thread.is_alive(thread)

    if SIMULATED:
        monkeypatch.setattr("numba.cuda.simulator.kernel.BlockThread.is_alive", is_alive)
        sys.setswitchinterval(1)


def make_positions(n_landmarks, n_axes=2):
    return np.random.default_rng(1).uniform(0, 10, (n_landmarks, n_axes))


def assert_search_matches_cpu(X, landmarks, k):
    indices, distances = nearest(X, landmarks, k, device="cuda")
    expected = nearest(X, landmarks, k)
    assert_array_equal(indices, expected[0])
    assert_allclose(distances, expected[1], rtol=1e-13)


def assert_projection_matches_cpu(X, landmarks, positions, *settings, **options):
    actual, expected = (
        Projector(LandmarkIndex(landmarks, device), positions, *settings, **options).project_rows(X)
        for device in ("cuda", "cpu")
    )
    assert_array_equal(actual.landmark, expected.landmark)
    assert_allclose(actual.distance, expected.distance, rtol=1e-13)
    assert_allclose(actual.positions, expected.positions, atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("case_name", reference.EDGE_CASES)
def test_edge_cases_match_cpu(case_name):
    X, landmarks = reference.make_edge_case(case_name, N_ROWS, 37 if SIMULATED else 203, 5)
    assert_search_matches_cpu(X, landmarks, 1)
    assert_projection_matches_cpu(X, landmarks, make_positions(len(landmarks)))


@pytest.mark.parametrize(
    ("n_columns", "n_landmarks", "k"),
    [(1, 1, 1), (3, 32, 11), (2, 33, 12), (3, 40, 33), (3, 40, 34), (64, 5, 5), (131, 33, 2)],
)
def test_boundary_shapes_match_cpu(n_columns, n_landmarks, k):
    assert_search_matches_cpu(
        *reference.make_edge_case("float32", N_ROWS, n_landmarks, n_columns), k
    )


def test_near_ties_are_decided_in_float64():
    rng = np.random.default_rng(0)
    for copies in (3, 7):  # Fewer and more than the candidate capacity.
        points = np.repeat(rng.normal(size=(5, 4)), copies, axis=0)
        assert_search_matches_cpu(
            rng.normal(size=(N_ROWS, 4)), points + rng.normal(0, 1e-9, points.shape), 1
        )


def test_ordinary_rows_need_no_full_scan(monkeypatch):
    if not SIMULATED:
        pytest.skip("only the simulator can watch a device function")
    monkeypatch.setattr(search, "scan_landmarks", None)
    assert_search_matches_cpu(*reference.make_edge_case("timestamp", N_ROWS, 50), 3)


@pytest.mark.parametrize("name", ["defaults", "wide", "all_landmarks", "three_d"])
def test_matches_the_original_programs(golden_dir, name):
    case = reference.load_golden_case(golden_dir, "projection.npz", name)
    expected, case["X"] = case.pop("expected")[:N_ROWS], case["X"][:N_ROWS]
    assert_allclose(project(**case, device="cuda"), expected, atol=2e-3)


@pytest.mark.parametrize(
    ("g", "k", "n_axes"), [(1, 10, 2), (2, 10, 1), (3, 10, 3), (9, 1, 2), (9, 8, 1), (36, 33, 3)]
)
def test_every_shape_of_projection_matches_numpy(g, k, n_axes, monkeypatch):
    monkeypatch.setattr(backend, "_SCRATCH_VALUES", 300)  # Threads take several rows each.
    X, landmarks = reference.make_edge_case("ordinary", min(N_ROWS, 40), g, 3)
    X[0], positions = landmarks[0], make_positions(g, n_axes)
    expected = reference.project_rows(X, landmarks, positions, k, 3.0, 1.0)
    actual = project(X, landmarks, positions, k, 3.0, 1.0, device="cuda")
    assert_allclose(actual, expected, atol=1e-3, rtol=1e-4)


def test_duplicate_collinear_and_offset_positions():
    X, landmarks = reference.make_edge_case("ordinary", N_ROWS, 20, 3)
    positions = np.arange(20)[:, None] // 2 * [1.0, 2.0]
    actual = project(X, landmarks, positions + 1e9, device="cuda") - 1e9
    assert_allclose(actual, project(X, landmarks, positions), atol=1e-3)


@pytest.mark.parametrize(("boost", "adjust"), [(0, 0), (1000, 0), (2, 1000)])
def test_extreme_params_match_cpu(boost, adjust):
    case = (
        *reference.make_edge_case("ordinary", N_ROWS, 20, 3),
        make_positions(20),
        10,
        boost,
        adjust,
    )
    # One pair outweighs all else 1e13-fold at the highest boost, which leaves three digits.
    assert_allclose(project(*case, device="cuda"), project(*case), atol=0.03)


def test_confined_projection_matches_cpu():
    assert_projection_matches_cpu(
        *reference.make_edge_case("float32", N_ROWS, 20, 3), make_positions(20, 3), 16, confine=True
    )


def test_invalid_and_overflowing_rows_are_marked():
    X, landmarks = reference.make_edge_case("binary", N_ROWS, 20, 6)
    X = X * 3.0
    X[1, 0], X[2, 5], X[3], X[4, 2] = np.nan, -np.inf, 1e200, 1e30
    assert_projection_matches_cpu(X, landmarks, make_positions(20), confine=True)
    with pytest.raises(InputError, match="NaN at row 1, column 0"):
        nearest(X, landmarks, device="cuda")


def test_projection_is_independent_of_block_and_cached_neighbors(monkeypatch):
    monkeypatch.setattr(backend, "_BLOCK_VALUES", 2**12)
    X, landmarks = reference.make_edge_case("float32", 256 + N_ROWS, 5, 2)
    index = pickle.loads(pickle.dumps(LandmarkIndex(landmarks, "cuda")))
    projector = Projector(index, make_positions(5), 2)
    expected = projector.project_rows(X, n_jobs=3)
    assert len(index.make_blocks(X)) > 1
    assert_allclose(expected.positions, project(X, landmarks, make_positions(5), 2), atol=1e-3)
    repeated = projector.project_neighbors(projector.find_neighbors(X[250:], n_jobs=1))
    for field, same in zip(expected, repeated, strict=True):
        assert_array_equal(field[250:], same)


@pytest.mark.parametrize(
    ("case_name", "n_columns", "n_landmarks"),
    [("timestamp", 2, 130), ("float32", 65, 3), ("ordinary", 2, 1)],
)
def test_sums_match_numpy_and_skip_invalid_rows(case_name, n_columns, n_landmarks, monkeypatch):
    monkeypatch.setattr(backend, "_SEGMENT_ROWS", 40)
    X, landmarks = reference.make_edge_case(case_name, 62 + N_ROWS, n_landmarks, n_columns)
    weights = np.random.default_rng(0).random(len(X))
    X[5, 1], X[-1, 0] = np.nan, -np.inf
    finite, index = np.isfinite(X).all(axis=1), LandmarkIndex(landmarks, "cuda")
    squared_distances = reference.compute_squared_distances(X[finite], landmarks)
    membership = np.eye(len(landmarks))[squared_distances.argmin(axis=1)].T * weights[finite]

    counts, sums, errors = index.compute_totals(X, weights)

    assert_allclose(counts, membership.sum(axis=1))
    assert_allclose(sums, membership @ X[finite])
    assert_allclose(errors, membership @ squared_distances.min(axis=1))
    assert_allclose(
        index.compute_kernel_sums(X, 1e-3), np.exp(-1e-3 * squared_distances).sum(axis=0), rtol=2e-6
    )


def test_sums_are_deterministic(monkeypatch):
    monkeypatch.setattr(backend, "_BLOCK_VALUES", 2**11 if SIMULATED else 2**20)
    monkeypatch.setattr(backend, "_SEGMENT_ROWS", 16)
    X, landmarks = reference.make_edge_case("ordinary", 140 if SIMULATED else 500_000, 3, 2)
    index = LandmarkIndex(landmarks, "cuda")
    one, three = (
        (*index.compute_totals(X, n_jobs=n), index.compute_kernel_sums(X, 0.1, n)) for n in (1, 3)
    )
    assert one[0].sum() == len(X)
    for first, second in zip(one, three, strict=True):
        assert_array_equal(first, second)


def test_no_rows_give_empty_results():
    assert nearest(np.empty((0, 3)), np.eye(3), 2, device="cuda")[0].shape == (0, 2)
    assert project(np.empty((0, 3)), np.eye(3), np.eye(3), device="cuda").shape == (0, 3)


def test_fitted_models_match_cpu():
    X = reference.make_blobs(np.random.default_rng(0), 4 * N_ROWS, 2, 3)
    actual, expected = (OnlineKMeans(3, device=device).fit(X) for device in ("cuda", "cpu"))
    assert_array_equal(actual.labels_, expected.labels_)
    assert_allclose(actual.cluster_centers_, expected.cluster_centers_)

    atlases = (Atlas(4, 2, layout="grid", device=device).fit(X) for device in ("cuda", "cpu"))
    actual, expected = (atlas.annotate(X).to_numpy() for atlas in atlases)
    assert_allclose(actual, expected, atol=2e-3)


@pytest.fixture(params=["cupy", "torch"])
def to_gpu(request, monkeypatch):
    """The function that copies a NumPy array to the GPU, in each library."""
    if SIMULATED:
        monkeypatch.setitem(sys.modules, request.param, getattr(fakes, request.param))
        monkeypatch.setattr(runtime.cuda, "as_cuda_array", fakes.as_cuda_array, raising=False)
    elif not importlib.util.find_spec(request.param):
        pytest.skip(f"{request.param} is not installed")
    library = importlib.import_module(request.param)
    return library.asarray if request.param == "cupy" else lambda X: library.as_tensor(X).cuda()


def test_device_arrays_give_device_results(to_gpu):
    X, landmarks = reference.make_edge_case("ties", N_ROWS, 6, 3)
    rows, positions = to_gpu(np.asfortranarray(X, np.int16)), make_positions(6)

    indices, distances = nearest(rows, to_gpu(landmarks), 2, device="cuda")
    result = project(to_gpu(X), landmarks, to_gpu(positions), device="cuda")

    assert type(indices) is type(distances) is type(result) is type(rows)
    assert indices.device == result.device == rows.device
    assert_array_equal((indices.tolist(), distances.tolist()), nearest(X, landmarks, 2))
    assert_allclose(result.tolist(), project(X, landmarks, positions), atol=1e-3)


def test_invalid_device_arrays_raise(to_gpu):
    for X, device, message in [
        (np.eye(2), "cpu", "is on the GPU"),
        (np.eye(3), "cuda", r"\(3, 3\).*\(2, 2\)"),
        (np.ones(2), "cuda", "two dimensions"),
        (np.eye(2) * 1j, "cuda", "real numbers"),
        (np.diag([1, np.nan]), "cuda", "NaN at row 1, column 1"),
    ]:
        with pytest.raises(InputError, match=message):
            nearest(to_gpu(X), np.eye(2), device=device)
