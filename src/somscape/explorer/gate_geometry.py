"""Converting between a gate's shape and its vertices in a plot, whose axes run from 0 to 1.

The vertices of a rectangle are two opposite corners. A range is one with two open sides.
"""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np

from somscape._base.errors import InputError
from somscape.explorer.axes import Axis
from somscape.gating import shapes

type ShapeName = Literal["rectangle", "polygon"]

_OPEN_POSITION = 1e6  #: That of an open bound. A drag leaves it beyond half of this.


class Outline(NamedTuple):
    """A shape in one plot. It `is_exact` if `build_shape` would give that shape again."""

    shape: ShapeName
    vertices: np.ndarray
    is_exact: bool = True

    def to_polygon(self) -> np.ndarray:
        if self.shape == "polygon":
            return self.vertices
        (x0, y0), (x1, y1) = self.vertices
        return np.array([(x0, y0), (x1, y0), (x1, y1), (x0, y1)])


def parse_outline(shape: ShapeName, vertices: Sequence[Sequence[float]]) -> Outline:
    if (len(vertices) == 2) != (shape == "rectangle") or len(vertices) < 2:
        raise InputError("Bad request: a rectangle has 2 vertices, and a polygon 3 or more.")
    return Outline(shape, np.array(vertices, np.float64))


def build_shape(
    outline: Outline, axes: Sequence[Axis], gate_axes: Mapping[str, shapes.Axis]
) -> shapes.Shape:
    """Return the shape with that outline on the plot's `axes`. `gate_axes` is by column."""
    if outline.shape == "polygon":
        low, high = np.array([(axis.low, axis.high) for axis in axes]).T
        vertices = shapes.to_matrix(low + outline.vertices * (high - low))
        return shapes.Polygon(tuple(gate_axes[axis.name] for axis in axes), vertices)
    bounds = map(_to_bounds, axes, np.sort(outline.vertices.T), strict=True)
    sides = [(axis, b) for axis, b in zip(axes, bounds, strict=True) if b != (None, None)]
    if not sides:
        raise InputError("That gate has no bound on either axis.")
    return shapes.Rectangle(
        tuple(gate_axes[axis.name] for axis, _ in sides), tuple(b for _, b in sides)
    )


def _to_bounds(axis: Axis, positions: np.ndarray) -> tuple[float | None, float | None]:
    is_open = np.abs(positions) > _OPEN_POSITION / 2
    values = np.where(is_open, np.nan, axis.to_values(np.where(is_open, 0, positions)))
    if axis.transform.kind == "log" and values[0] <= axis.transform.parameters[0]:
        # All values below the floor are plotted at the floor.
        values[0] = values[1] if values[1] <= axis.transform.parameters[0] else np.nan
    low, high = (float(value) if np.isfinite(value) else None for value in values)
    return low, high


def find_outline(
    shape: shapes.Shape, columns: Sequence[str], gains: Sequence[float], axes: Sequence[Axis]
) -> Outline | None:
    """Return the outline of a `shape` on `columns`, or None if the plot's `axes` cannot show it."""
    names = [axis.name for axis in axes]
    if not (can_plot(shape) and set(columns) <= set(names)):
        return None
    assert not isinstance(shape, shapes.Boolean)
    order = [0, 1] if columns[0] == names[0] else [1, 0]
    own_axes = [axes[index] for index in order[: len(columns)]]
    is_exact = all(gain == 1 for gain in gains)
    has_same_scales = [a.transform for a in shape.axes] == [a.transform for a in own_axes]
    if isinstance(shape, shapes.Polygon) and is_exact and has_same_scales:
        low, high = np.array([(axis.low, axis.high) for axis in own_axes]).T
        return Outline("polygon", ((np.array(shape.vertices) - low) / (high - low))[:, order])
    values = shape.get_outline() / gains
    is_rectangle = isinstance(shape, shapes.Rectangle)
    if is_rectangle:
        values = np.array([values.min(axis=0), values.max(axis=0)])
    vertices = np.resize([[-np.inf] * 2, [np.inf] * 2], (len(values), 2))
    for index, axis, column in zip(order, own_axes, values.T, strict=False):
        vertices[:, index] = axis.to_positions(column)
    vertices = np.clip(np.nan_to_num(vertices), -_OPEN_POSITION, _OPEN_POSITION)
    return Outline("rectangle" if is_rectangle else "polygon", vertices, is_exact and is_rectangle)


def can_plot(shape: shapes.Shape) -> bool:
    """Tell whether `shape` lies on one or two columns of the data."""
    has_columns = not any(axis.ratio for axis in shape.axes)
    return has_columns and len(shape.axes) in (
        (2,) if isinstance(shape, shapes.Ellipsoid) else (1, 2)
    )
