"""`SOM`: a self-organizing map as a scikit-learn estimator."""

import math
from functools import partial

import numpy as np

from somscape._base.errors import InputError
from somscape._base.validation import MAX_LANDMARKS, Matrix, Seed, check_count, check_number
from somscape._data.batch import RowResults
from somscape.estimators.base import Data, accepts_dask
from somscape.estimators.landmark_estimator import LandmarkEstimator, LandmarkParams
from somscape.landmarks.index import LandmarkIndex
from somscape.landmarks.projection import Projector
from somscape.landmarks.som import FINAL_SIGMA, fit_som, make_grid_positions


class SOM(LandmarkEstimator):
    """A self-organising map: landmarks on a grid, on which neighbours are alike.

    Parameters
    ----------
    grid_shape : the nodes along each of 1 to 3 axes, at most 8,192 in all; numbered in C order.
    sigma : the width of the neighbourhood, exp(-steps² / sigma²), at the end of `fit` and in
        `partial_fit`. A wider one gives a smoother map that lies farther from the rows.
    alpha : as in `OnlineKMeans`.

    Attributes
    ----------
    cluster_centers_ : ndarray of shape (n_nodes, n_columns)
    positions_ : ndarray of shape (n_nodes, n_axes), each node's position on the grid.
    labels_, inertia_, preprocessor_ : as in `OnlineKMeans`.
    """

    def __init__(
        self,
        grid_shape: tuple[int, ...] = (10, 10),
        *,
        sigma: float = FINAL_SIGMA,
        alpha: float = 0.001,
        random_state: Seed = 0,
        n_jobs: int = -1,
        device: str = "cpu",
    ) -> None:
        self.grid_shape = grid_shape
        self.sigma = sigma
        self.alpha = alpha
        self.random_state = random_state
        self.n_jobs = n_jobs
        self.device = device

    def _parse_params(self) -> LandmarkParams:
        if np.ndim(self.grid_shape) != 1 or not 1 <= len(self.grid_shape) <= 3:
            raise InputError(
                f"grid_shape must list 1 to 3 sides, such as (10, 10); got {self.grid_shape!r}."
            )
        sides = [check_count(side, "Each side of grid_shape") for side in self.grid_shape]
        return LandmarkParams(
            check_count(math.prod(sides), "The number of nodes in grid_shape", 1, MAX_LANDMARKS),
            check_number(self.alpha, "alpha", 0, 1),
            make_grid_positions(sides),
            check_number(self.sigma, "sigma", 1e-3, 1e6),
        )

    def _fit_landmarks(
        self, rows: Matrix, weights: np.ndarray | None, rng: np.random.Generator
    ) -> np.ndarray:
        _, _, grid, sigma = self._params
        assert grid is not None
        return fit_som(
            rows, grid, rng, weights, sigma=sigma, device=self.device, n_jobs=self.n_jobs
        )

    @property
    def positions_(self) -> np.ndarray:
        self._require_fitted()
        return np.array(self._stream.positions)

    @accepts_dask
    def transform(self, X: Data) -> np.ndarray:
        """Return each row's position among the nodes, as `project` gives it, near the grid."""
        project = partial(_project_rows, self._get_index(), self.positions_)
        return self._map_rows(X, project)["positions"]

    @property
    def _n_features_out(self) -> int:
        return self.positions_.shape[1]


def _project_rows(
    index: LandmarkIndex, grid: np.ndarray, rows: Matrix, n_jobs: int | None
) -> RowResults:
    return {"positions": Projector(index, grid, confine=True).project_rows(rows, n_jobs).positions}
