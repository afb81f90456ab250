"""The settings that a client may change, with their limits."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field

#: Values are taken as JSON gives them: no string for a number, no infinity, no unknown key.
STRICT = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False, frozen=True)

#: A JSON object that is sent to or received from a client.
type Json = dict[str, Any]
type ViewName = Literal["map", "plot"]
Coordinate = Annotated[float, Field(ge=-1e9, le=1e9)]
Point = Annotated[list[Coordinate], Field(min_length=2, max_length=2)]

#: As `Style.second`: every row that is not in the first group.
ALL_OTHERS = -1


class Settings(BaseModel):
    model_config = STRICT

    def with_changes(self, changes: Mapping[str, object]) -> Self:
        return self.model_validate(self.model_dump() | dict(changes))


class ClientViewport(Settings):
    """A view's center, its scales in CSS pixels per unit, and its size in CSS pixels."""

    x: Coordinate
    y: Coordinate
    x_scale: float = Field(ge=1e-3, le=1e6)
    y_scale: float = Field(ge=1e-3, le=1e6)
    width: int = Field(ge=1, le=8192)
    height: int = Field(ge=1, le=8192)
    pixel_ratio: float = Field(default=1, ge=1, le=2)


class Style(Settings):
    """How rows are drawn. `first` and `second` index the levels of `grouping`."""

    by: Literal[
        "cluster",
        "sample",
        "column",
        "density",
        "novelty",
        "difference",
        "comparison",
        "batch",
        "quality",
    ] = "cluster"
    column: str = ""
    categorical: bool | None = None  #: None decides by the column's values.
    grouping: str = ""
    first: int = Field(default=0, ge=0)
    second: int = Field(default=ALL_OTHERS, ge=ALL_OTHERS)
    corrected: bool = True  #: False maps the rows without their batch correction.
    measure: str = ""
    significant_only: bool = True
    qualitative: Literal["distinct", "tab20", "colour-blind"] = "distinct"
    sequential: Literal["viridis", "magma", "plasma", "cividis", "turbo", "YlGnBu"] = "viridis"
    diverging: Literal["coolwarm", "PiYG_r", "Spectral_r"] = "coolwarm"
    opacity: float = Field(default=0.6, gt=0, le=1)
    dot_size: float = Field(default=1, ge=0.25, le=4)
    theme: Literal["light", "dark"] = "light"
    landmarks: bool = True
    edges: bool = False
    labels: bool = True


class PaneSettings(Settings):
    """What is shown beside the map: the plot of columns `x` and `y`, or `page` of the table.

    The plot shows the rows in `gate`, or all if it is empty, and `active_gate` can be dragged.
    """

    name: Literal["none", "plot", "heatmap", "table"] = "none"
    x: str
    y: str
    gate: str = ""
    active_gate: str = ""
    page: int = Field(default=0, ge=0, lt=2**31)


class TrainingSettings(Settings):
    """Whether training and layout run, and their parameters."""

    running: bool = False
    method: Literal["kmeans", "som"] = "kmeans"
    alpha: float = Field(default=0.01, gt=0, le=1)
    sigma: float = Field(default=1.1, ge=0.01, le=100)
    gravity: float = Field(default=0.01, ge=0, le=1)
    layout_running: bool = False
    layout: Literal["tsne", "graph"] = "tsne"
    graph_neighbors: int = Field(default=4, ge=1, le=50)
