"""`OnlineKMeans`: k-means landmarks as a scikit-learn estimator."""

import warnings
from functools import partial

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import ClusterMixin
from sklearn.exceptions import ConvergenceWarning

from somscape._base.validation import MAX_LANDMARKS, Matrix, Seed, check_count, check_number
from somscape._data.batch import RowResults
from somscape.estimators.base import Data, accepts_dask
from somscape.estimators.landmark_estimator import LandmarkEstimator, LandmarkParams
from somscape.landmarks.index import LandmarkIndex
from somscape.landmarks.kmeans import fit_kmeans
from somscape.landmarks.som import FINAL_SIGMA


class OnlineKMeans(ClusterMixin, LandmarkEstimator):
    """K-means that fits millions of rows at once, or a stream row by row.

    Parameters
    ----------
    n_clusters : at most 8,192. With fewer distinct rows, there are as many centers as those.
    alpha : the minimum rate at which `partial_fit` moves a center toward a row, so a center follows
        about its last `1 / alpha` rows; at 0 it is the mean of them all.

    Attributes
    ----------
    cluster_centers_ : ndarray of shape (n_clusters, n_columns)
    labels_, inertia_ : after `fit` on rows in memory, their centers and summed squared distances.
    preprocessor_ : what chose and transformed the columns, if the rows came from files.
    """

    def __init__(
        self,
        n_clusters: int = 8,
        *,
        alpha: float = 0.001,
        random_state: Seed = 0,
        n_jobs: int = -1,
        device: str = "cpu",
    ) -> None:
        self.n_clusters = n_clusters
        self.alpha = alpha
        self.random_state = random_state
        self.n_jobs = n_jobs
        self.device = device

    def _parse_params(self) -> LandmarkParams:
        n_clusters = check_count(self.n_clusters, "n_clusters", 1, MAX_LANDMARKS)
        alpha = check_number(self.alpha, "alpha", 0, 1)
        return LandmarkParams(n_clusters, alpha, None, FINAL_SIGMA)

    def _fit_landmarks(
        self, rows: Matrix, weights: np.ndarray | None, rng: np.random.Generator
    ) -> np.ndarray:
        n_clusters = self._params.n_landmarks
        centers = fit_kmeans(rows, n_clusters, rng, weights, device=self.device, n_jobs=self.n_jobs)
        if len(centers) < n_clusters:
            message = (
                f"X has only {len(centers)} distinct rows, so there are that many clusters "
                f"and not {n_clusters}."
            )
            warnings.warn(message, ConvergenceWarning, stacklevel=4)
        return centers

    def fit_predict(
        self, X: Data, y: None = None, sample_weight: ArrayLike | None = None
    ) -> np.ndarray:
        """Fit, and return each row's cluster."""
        self.fit(X, sample_weight=sample_weight)
        return self.labels_ if "labels_" in self.__dict__ else self.predict(X)

    @accepts_dask
    def transform(self, X: Data) -> np.ndarray:
        """Return each row's distance to every center."""
        return self._map_rows(X, partial(_compute_distances, self._get_index()))["distances"]

    @property
    def _n_features_out(self) -> int:
        return len(self.cluster_centers_)


def _compute_distances(index: LandmarkIndex, rows: Matrix, n_jobs: int | None) -> RowResults:
    return {"distances": index.compute_distances(rows, n_jobs)}
