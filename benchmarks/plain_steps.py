"""The two landmark steps as plain compiled loops, which is how BlosSOM runs them."""

import numpy as np
from numba import njit


@njit(fastmath=True, inline="always")
def _find_winner(x, landmarks):
    winner, min_distance = 0, np.float32(3e38)
    for i in range(len(landmarks)):
        squared_distance = np.float32(0)
        for j in range(len(x)):
            squared_distance += (x[j] - landmarks[i, j]) ** 2
        if squared_distance < min_distance:
            winner, min_distance = i, squared_distance
    return winner


@njit(fastmath=True)
def run_kmeans_steps(X, landmarks, rows, alpha, gravity):
    moved = landmarks.copy()
    for row in rows:
        x = X[row]
        winner = _find_winner(x, moved)
        for i in range(len(moved)):
            rate = np.float32(alpha if i == winner else gravity * alpha / len(moved))
            for j in range(len(x)):
                moved[i, j] += rate * (x[j] - moved[i, j])
    return moved


@njit(fastmath=True)
def run_som_steps(X, landmarks, positions, rows, alpha, sigma):
    moved = landmarks.copy()
    for row in rows:
        x = X[row]
        winner = _find_winner(x, moved)
        for i in range(len(moved)):
            dx, dy = positions[i, 0] - positions[winner, 0], positions[i, 1] - positions[winner, 1]
            rate = np.float32(alpha) * np.exp((dx * dx + dy * dy) * np.float32(-1 / sigma**2))
            for j in range(len(x)):
                moved[i, j] += rate * (x[j] - moved[i, j])
    return moved
