"""Projecting rows onto the map by their nearest landmarks (EmbedSOM; Kratochvíl et al. 2019)."""

import math

import numpy as np
from numpy.typing import ArrayLike

from somscape._base.errors import InputError
from somscape._base.validation import (
    Matrix,
    as_matrix,
    check_count,
    check_number,
    get_dense_rows,
    require_finite,
)
from somscape._compute.backend import ProjectionParams, ProjectionResult
from somscape._compute.cuda.arrays import allocate_on_device, to_host
from somscape._parallel.threads import map_chunks, run_chunks
from somscape.landmarks.index import LandmarkIndex, as_rows, get_block, require_assigned

#: The maximum distance of a confined row from its neighbors' bounding box, in map units.
MARGIN = 2.5
FOCUS = 0.25
_MAX_POSITION = 1e15  # Squares must fit in float32.


def as_positions(positions: ArrayLike, landmarks: np.ndarray) -> np.ndarray:
    """Return a validated float64 copy of the landmarks' positions on the map."""
    points = get_dense_rows(as_matrix(to_host(positions), "positions")).astype(np.float64)
    if len(points) != len(landmarks) or points.shape[1] > 3:
        raise InputError(
            f"positions has shape {points.shape} and the landmarks {landmarks.shape}; "
            "each landmark needs one position, of 1 to 3 coordinates."
        )
    if not np.abs(points).max(initial=0) <= _MAX_POSITION:
        require_finite(points, "positions")
        raise InputError(f"positions must be within ±{_MAX_POSITION:g}.")
    return points


class Projector:
    """Landmarks with positions, ready to project rows. Construction for new positions is cheap.

    With `confine`, a row stays within `MARGIN` of the bounding box of its neighbors, and
    a neighbor's score is divided by 1 + `FOCUS` ‖p - p₁‖², where p₁ is the nearest one's position.
    """

    def __init__(
        self,
        index: LandmarkIndex,
        positions: ArrayLike,
        n_neighbors: int = 10,
        boost: float = 2.0,
        adjust: float = 0.2,
        confine: bool = False,
    ) -> None:
        self.index = index
        self.positions = as_positions(positions, index.landmarks)
        origin = np.sort(self.positions, axis=0)[len(self.positions) // 2]
        self._params = ProjectionParams(
            self.positions,
            np.ascontiguousarray((self.positions - origin).T, np.float32),
            origin,
            min(check_count(n_neighbors, "n_neighbors"), len(self.positions)),
            check_number(boost, "boost", 0),
            check_number(adjust, "adjust", 0),
            MARGIN if confine else math.inf,
            FOCUS if confine else 0.0,
        )

    def compute_range(self) -> tuple[float, float]:
        """Return bounds on every coordinate of every confined row's position."""
        return self.positions.min() - MARGIN, self.positions.max() + MARGIN

    def _allocate_result(self, n_rows: int, template: object = None) -> ProjectionResult:
        return ProjectionResult(
            allocate_on_device(template, (n_rows, self.positions.shape[1]), np.float64),
            allocate_on_device(template, (n_rows,), np.int32),
            allocate_on_device(template, (n_rows,), np.float64),
        )

    def project_rows(self, X: Matrix, n_jobs: int | None = -1) -> ProjectionResult:
        """Return each row's position, nearest landmark and distance to it."""
        X = self.index.validate_rows(X)
        out = self._allocate_result(X.shape[0], X)

        def project_block(rows: slice) -> None:
            self.index.backend.project_rows(
                get_block(X, rows), self._params, _slice_result(out, rows)
            )

        run_chunks(project_block, self.index.make_blocks(X, self._params.n_neighbors), n_jobs)
        return out

    def find_neighbors(self, X: Matrix, n_jobs: int | None = -1) -> list[tuple[slice, object]]:
        """Search once for `project_neighbors`: 12 bytes per row and neighbor, or the GPU rows."""
        X, k = as_rows(X, self.index.landmarks), self._params.n_neighbors

        def search_block(rows: slice) -> tuple[slice, object]:
            return rows, self.index.backend.find_neighbors(get_dense_rows(X, rows), k)

        return list(map_chunks(search_block, self.index.make_blocks(X, k), n_jobs))

    def project_neighbors(
        self, neighbors: list[tuple[slice, object]], n_jobs: int | None = -1
    ) -> ProjectionResult:
        """Finish `project_rows`. Requires: `neighbors` from the same index and `n_neighbors`."""
        out = self._allocate_result(neighbors[-1][0].stop if neighbors else 0)

        def project_block(block: tuple[slice, object]) -> None:
            self.index.backend.project_neighbors(
                block[1], self._params, _slice_result(out, block[0])
            )

        run_chunks(project_block, neighbors, n_jobs)
        return out


def _slice_result(out: ProjectionResult, rows: slice) -> ProjectionResult:
    return ProjectionResult(out.positions[rows], out.landmark[rows], out.distance[rows])


def project(
    X: Matrix,
    landmarks: ArrayLike,
    positions: ArrayLike,
    n_neighbors: int = 10,
    boost: float = 2.0,
    adjust: float = 0.2,
    *,
    n_jobs: int | None = -1,
    device: str = "cpu",
) -> np.ndarray:
    """Project each row so that it relates to the `positions` as it does to the `landmarks`.

    Requires: finite values.
    Ensures: a row's position depends on no other row. Where all of its neighbors are equally
    far, or there are fewer than three landmarks, it is the mean position of the nearest ones.

    Parameters
    ----------
    X : array-like or sparse matrix of shape (n_rows, n_columns)
    landmarks : array-like of shape (n_landmarks, n_columns)
    positions : array-like of shape (n_landmarks, n_axes), with 1 to 3 axes
    n_neighbors : the number of nearest landmarks that determine a position.
    boost : increases the weight of the nearest of them.
    adjust : decreases the weight of a pair whose positions are far apart.
    device : "cpu" or "cuda". There, a CuPy or PyTorch `X` gives a result of the same type.

    Returns
    -------
    float64 ndarray of shape (n_rows, n_axes)
    """
    projector = Projector(LandmarkIndex(landmarks, device), positions, n_neighbors, boost, adjust)
    result = projector.project_rows(X, n_jobs)
    require_assigned(X, result.landmark)
    return result.positions
