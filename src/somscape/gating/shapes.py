"""The axes of a gate, and the regions that it can have on them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Literal

import numpy as np

from somscape._base.errors import InputError
from somscape._base.polygons import find_points_in_polygon
from somscape.preprocessing.column_transformer import ColumnTransformer
from somscape.preprocessing.transforms import NONE, Transform

type Matrix = tuple[tuple[float, ...], ...]
_POINTS_PER_EDGE = 16
_ELLIPSE_POINT_COUNT = 128


def to_matrix(rows: Sequence[Sequence[float]] | np.ndarray) -> Matrix:
    return tuple(tuple(map(float, row)) for row in rows)


@dataclass(frozen=True)
class Compensation:
    """`matrix[i][j]` is the signal in `detectors[j]` of one unit of `dyes[i]`."""

    dyes: tuple[str, ...]
    detectors: tuple[str, ...]
    matrix: Matrix

    def __post_init__(self) -> None:
        if [len(row) for row in self.matrix] != [len(self.detectors)] * len(self.dyes):
            raise InputError("its compensation matrix lacks a value for some dye and detector.")

    @cached_property
    def inverse(self) -> np.ndarray:
        """The least-squares inverse, padded with columns of zeros to make it square."""
        if np.linalg.matrix_rank(self.matrix) < len(self.dyes):
            raise InputError("The compensation matrix of the gates has no inverse.")
        padding = len(self.detectors) - len(self.dyes)
        return np.pad(np.linalg.pinv(self.matrix), ((0, 0), (0, padding)))


@dataclass(frozen=True)
class Ratio:
    """Turns a value x into `a * (x - b) / (y - c)`, where y is the column `denominator`."""

    denominator: str
    a: float
    b: float
    c: float


@dataclass(frozen=True)
class Axis:
    """One dimension of a gate.

    Attributes
    ----------
    name, marker : the column, or the dye of a `Compensation`.
    transform : the scale on which a polygon's edges are straight.
    compensation : "source" for values as the source reads them. For FCS files, "none" for
        uncompensated values, "file" for the file's own matrix, or another matrix.
    gain : the factor from a stored value to the gate's unit; None for the file's $TIMESTEP.
    limits : values beyond them count as on them, as FlowJo draws them on the edge of a plot.
    """

    name: str
    transform: Transform = NONE
    marker: str | None = None
    compensation: Compensation | Literal["source", "none", "file"] = "source"
    gain: float | None = 1.0
    limits: tuple[float, float] | None = None
    ratio: Ratio | None = None


@dataclass(frozen=True)
class Rectangle:
    """`low <= x < high` for each axis's `(low, high)`, in input units. None is an open bound."""

    axes: tuple[Axis, ...]
    bounds: tuple[tuple[float | None, float | None], ...]

    def __post_init__(self) -> None:
        if not self.axes or len(self.axes) != len(self.bounds):
            raise InputError("a rectangle needs at least one axis, and bounds for each.")

    def contains(self, columns: Sequence[np.ndarray]) -> np.ndarray:
        """Return the mask of the rows inside, given each axis's input values. NaN is outside."""
        mask = np.ones(len(columns[0]), bool)
        for values, (low, high) in zip(columns, self.bounds, strict=True):
            if low is not None or high is None:
                mask &= values >= np.float64(-np.inf if low is None else low)
            if high is not None:
                mask &= values < np.float64(high)
        return mask

    def get_outline(self) -> np.ndarray:
        """Return the two ends of a range, or four corners, in input units; open ones infinite."""
        ends = [(-np.inf if a is None else a, np.inf if b is None else b) for a, b in self.bounds]
        if len(ends) == 1:
            return np.array(ends).T
        (left, right), (bottom, top) = ends[:2]
        return np.array([(left, bottom), (right, bottom), (right, top), (left, top)])


@dataclass(frozen=True)
class Polygon:
    """`vertices` are on the axes' transformed scales. The inside is by the even-odd rule."""

    axes: tuple[Axis, ...]
    vertices: Matrix

    def __post_init__(self) -> None:
        sizes = {len(self.axes), *map(len, self.vertices)}
        if sizes != {2} or len(self.vertices) < 3 or not np.isfinite(self.vertices).all():
            raise InputError("a polygon needs two axes and at least three finite vertices.")

    def contains(self, columns: Sequence[np.ndarray]) -> np.ndarray:
        return find_points_in_polygon(_transform(self.axes, columns), np.array(self.vertices))

    def get_outline(self) -> np.ndarray:
        """Return points along the edges, in input units, to draw on any scale."""
        starts = np.array(self.vertices)
        points = np.linspace(starts, np.roll(starts, -1, 0), _POINTS_PER_EDGE, False, axis=1)
        return _invert(self.axes, points.reshape(-1, 2))


@dataclass(frozen=True)
class Ellipsoid:
    """The points within Mahalanobis distance 1 of `center`, on the axes' transformed scales."""

    axes: tuple[Axis, ...]
    center: tuple[float, ...]
    covariance: Matrix

    def __post_init__(self) -> None:
        sizes = {len(self.center), len(self.covariance), *map(len, self.covariance)}
        if sizes != {len(self.axes)} or not np.linalg.eigvalsh(self.covariance).min() > 0:
            raise InputError("an ellipsoid needs a center and a positive definite covariance.")

    def contains(self, columns: Sequence[np.ndarray]) -> np.ndarray:
        offsets = (_transform(self.axes, columns) - self.center).T
        weights = np.ndenumerate(np.linalg.inv(self.covariance))
        return np.asarray(sum(w * offsets[i] * offsets[j] for (i, j), w in weights)) <= 1

    def get_outline(self) -> np.ndarray:
        """Return points on the boundary, in input units. Requires: two axes."""
        angles = np.linspace(0, 2 * np.pi, _ELLIPSE_POINT_COUNT, endpoint=False)
        circle = np.array([np.cos(angles), np.sin(angles)])
        return _invert(self.axes, (np.linalg.cholesky(self.covariance) @ circle).T + self.center)


@dataclass(frozen=True)
class Boolean:
    """Combines other gates. Each operand is a path, and whether its complement is used."""

    operator: Literal["and", "or"]
    operands: tuple[tuple[str, bool], ...]
    axes = ()

    def __post_init__(self) -> None:
        if not self.operands:
            raise InputError("a Boolean gate needs at least one operand.")


type Shape = Rectangle | Polygon | Ellipsoid | Boolean


def _transform(axes: Sequence[Axis], columns: Sequence[np.ndarray]) -> np.ndarray:
    transformed = [
        _get_transformer(t)(x[:, None])[:, 0] if (t := axis.transform).kind == "logicle" else t(x)
        for axis, x in zip(axes, columns, strict=True)
    ]
    return np.array(transformed, np.float64).T


@lru_cache(256)
def _get_transformer(logicle: Transform) -> ColumnTransformer:
    """Return one that interpolates, which is much faster than solving for each value."""
    return ColumnTransformer([""], [logicle])


def _invert(axes: Sequence[Axis], points: np.ndarray) -> np.ndarray:
    return np.array([axis.transform.inverse(y) for axis, y in zip(axes, points.T, strict=True)]).T
