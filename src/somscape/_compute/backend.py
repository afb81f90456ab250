"""The operations of a device on one block of rows and one set of landmarks."""

from importlib.util import find_spec
from typing import Any, NamedTuple, Protocol

import numpy as np

from somscape._base.errors import InputError
from somscape._base.validation import check_choice

DEVICES = ("cpu", "cuda")


class ProjectionResult(NamedTuple):
    """The projection of rows. A row that is not finite has NaN, -1 and NaN."""

    positions: np.ndarray  #: float64, one column for each axis of the map.
    landmark: np.ndarray  #: int32, the nearest one.
    distance: np.ndarray  #: float64, to that landmark.


class LandmarkTotals(NamedTuple):
    """The weight, the weighted sum and the squared error of each landmark's rows, in float64."""

    counts: np.ndarray
    sums: np.ndarray
    squared_errors: np.ndarray


class ProjectionParams(NamedTuple):
    """The landmark positions and the hyperparameters of the projection."""

    positions: np.ndarray
    axes: np.ndarray  #: The positions minus `origin`, in float32, one row for each axis.
    origin: np.ndarray
    n_neighbors: int  #: At most the number of landmarks.
    boost: float
    adjust: float
    margin: float  #: The maximum distance of a row from its neighbors' bounding box.
    focus: float  #: The penalty on a neighbor's squared map distance from the nearest one.


class Backend(Protocol):
    """Landmarks prepared on a device. Blocks are C-ordered float32 or float64 rows.

    All methods are thread-safe.
    """

    def get_block_size(self, n_rows: int, k: int = 1) -> int:
        """Return the rows per block for a search of `k` landmarks for each of `n_rows`."""

    def find_nearest(self, block: np.ndarray, indices: np.ndarray, distances: np.ndarray) -> None:
        """Fill in each row's nearest landmarks, as many as the outputs have columns."""

    def project_rows(
        self, block: np.ndarray, params: ProjectionParams, out: ProjectionResult, /
    ) -> None: ...

    def find_neighbors(self, block: np.ndarray, n_neighbors: int) -> Any:
        """Return the position-independent input of `project_neighbors` for a block."""

    def project_neighbors(
        self, neighbors: Any, params: ProjectionParams, out: ProjectionResult, /
    ) -> None: ...

    def compute_totals(self, block: np.ndarray, weights: np.ndarray | None) -> LandmarkTotals: ...

    def compute_kernel_sums(self, block: np.ndarray, gamma: float) -> np.ndarray: ...


def check_device(device: str) -> str:
    """Return `device` if it is one of `DEVICES` and can be used on this machine."""
    if check_choice(device, "device", DEVICES) == "cuda":
        if not find_spec("numba_cuda"):
            raise InputError(
                "The device 'cuda' needs the package numba-cuda. Install somscape with the "
                "extra [cuda], or use the device 'cpu'."
            )
        from somscape._compute.cuda.runtime import require_gpu

        require_gpu()
    return device
