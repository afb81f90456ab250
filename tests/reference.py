"""The landmark algorithms in plain float64 NumPy, and numerically difficult test data."""

import itertools

import numpy as np


def compute_squared_distances(X, landmarks):
    return ((np.asarray(X, float)[:, None] - np.asarray(landmarks, float)) ** 2).sum(axis=2)


def find_nearest(X, landmarks, k):
    squared_distances = compute_squared_distances(X, landmarks)
    indices = np.argsort(squared_distances, axis=1, kind="stable")[:, :k]
    return indices, np.sqrt(np.take_along_axis(squared_distances, indices, axis=1))


def project_rows(X, landmarks, positions, k=10, boost=2.0, adjust=0.2, focus=0, margin=np.inf):
    X, landmarks, positions = (np.asarray(a, float) for a in (X, landmarks, positions))
    settings = k, boost, adjust, focus, margin
    return np.array([_project_row(x, landmarks, positions, *settings) for x in X])


def _project_row(x, landmarks, positions, k, boost, adjust, focus, margin):
    distances = np.linalg.norm(landmarks - x, axis=1)
    ids = np.argsort(distances, kind="stable")[: k + 1]
    d = distances[ids]
    if len(landmarks) < 3 or d[0] == d[-1]:
        return positions[distances == d[0]].mean(axis=0)
    u = 1 / np.arange(1, len(d) + 1)
    mean = np.average(d, weights=u)
    score = np.exp((mean - d) * boost / np.sqrt(np.average((d - mean) ** 2, weights=u)))
    if k < len(landmarks):
        score = (score * -np.expm1(10 * (d - d[-1]) / d[-1]))[:k]
    m, p = landmarks[ids[:k]], positions[ids[:k]]
    score /= 1 + focus * ((p - p[0]) ** 2).sum(axis=1)
    A, b = 1e-5 * score.sum() * np.eye(p.shape[1]), 1e-5 * score @ p
    for i, j in itertools.combinations(range(len(m)), 2):
        direction, h = m[j] - m[i], p[j] - p[i]
        if direction.any() and h.any():
            t = (x - m[i]) @ direction / (direction @ direction)
            w = score[i] * score[j] * (1 + h @ h) ** -adjust * np.exp(-((t - 0.5) ** 2))
            A += w * np.outer(h, h) / (h @ h)
            b += w * h * (t + h @ p[i] / (h @ h))
    solution = np.linalg.solve(A, b)
    clamped = solution.clip(p.min(axis=0), p.max(axis=0))
    return clamped + (solution - clamped) / (1 + np.abs(solution - clamped) / margin)


def run_steps(X, landmarks, rows, rates):
    """Move every landmark toward each row in turn, at `rates(winner)`."""
    landmarks = np.array(landmarks, float)
    for x in np.asarray(X, float)[rows]:
        landmarks += rates(compute_squared_distances([x], landmarks).argmin())[:, None] * (
            x - landmarks
        )
    return landmarks


def run_kmeans_steps(X, landmarks, rows, alpha, gravity):
    n_landmarks = len(landmarks)
    return run_steps(
        X,
        landmarks,
        rows,
        lambda b: np.where(np.arange(n_landmarks) == b, alpha, gravity * alpha / n_landmarks),
    )


def run_som_steps(X, landmarks, positions, rows, alpha, sigma):
    grid_distances = compute_squared_distances(positions, positions)
    return run_steps(X, landmarks, rows, lambda b: alpha * np.exp(-grid_distances[b] / sigma**2))


def make_blobs(rng, n_rows, n_columns, n_groups=12):
    centers = rng.normal(0, 4, (n_groups, n_columns))
    return centers[rng.integers(n_groups, size=n_rows)] + rng.normal(size=(n_rows, n_columns))


def _add_outlier(X):
    X[-1] = 1e7
    return X


#: Each transforms ordinary rows into an edge case.
EDGE_CASES = {
    "ordinary": lambda X: X,
    "float32": lambda X: X.astype(np.float32),
    "timestamp": lambda X: X + np.eye(X.shape[1])[0] * 1.7e9,
    "tiny": lambda X: X * 1e-6,
    "minute": lambda X: X * 1e-60,
    "huge": lambda X: X * 1e60,
    "far point": _add_outlier,
    "far groups": lambda X: X + 1e4 * (np.arange(len(X)) % 3)[:, None],
    "ties": lambda X: np.round(X / 4),
    "binary": lambda X: X > 0,
    "one-hot": lambda X: np.eye(X.shape[1])[X.argmax(axis=1)],
    "one column": lambda X: X[:, :1],
    "constant column": lambda X: np.c_[X, np.full(len(X), 7.0)],
    "constant": lambda X: X * 0 + 3,
}


def make_edge_case(case_name, n_rows, n_landmarks, n_columns=9, seed=0):
    """Return rows and landmarks for one of `EDGE_CASES`."""
    points = EDGE_CASES[case_name](
        make_blobs(np.random.default_rng(seed), n_rows + n_landmarks, n_columns)
    )
    return points[:n_rows], points[n_rows:]


def load_golden_case(directory, file, case):
    with np.load(directory / file) as archive:
        return {
            key.split("/")[1]: archive[key][()] for key in archive if key.startswith(case + "/")
        }
