"""Named regions of the map, which give each row inside them a population."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from somscape._base.errors import InputError
from somscape._base.polygons import find_points_in_polygon
from somscape._base.serialization import State
from somscape.landmarks.index import LandmarkIndex
from somscape.landmarks.projection import Projector
from somscape.landmarks.references import ReferenceProjector


@dataclass(frozen=True, eq=False)
class MapSnapshot:
    """All that positions rows on a map. A region keeps its own, so map edits change no row."""

    index: LandmarkIndex
    positions: np.ndarray
    projection: tuple[int, float, float]
    references: ReferenceProjector | None

    @cached_property
    def projector(self) -> Projector | ReferenceProjector:
        return self.references or Projector(self.index, self.positions, *self.projection, True)

    def differs_only_in_positions(self, other: MapSnapshot) -> bool:
        first, second = (m.references and m.references.lists for m in (self, other))
        return self.index is other.index and self.projection == other.projection and first is second

    def is_same_map(self, other: MapSnapshot) -> bool:
        is_comparable = self.differs_only_in_positions(other)
        return is_comparable and np.array_equal(self.positions, other.positions)


class RegionStep(NamedTuple):
    """A set operation with the rows of `landmarks`, of `region`, or inside the polygon `vertices`.

    The polygon is on the map, or in the plane of the two preprocessed `columns`.
    """

    operation: Literal["add", "remove", "intersect"] = "add"
    vertices: np.ndarray | None = None
    columns: Sequence[int] | None = None
    landmarks: np.ndarray | None = None
    region: Region | None = None


@dataclass(frozen=True, eq=False)
class Region:
    """The rows that `steps`, applied in order to an empty set, select on `map`."""

    map: MapSnapshot
    steps: tuple[RegionStep, ...]


class NamedRegion(NamedTuple):
    name: str
    region: Region


def find_region_rows(
    regions: Sequence[NamedRegion],
    matrix: np.ndarray,
    known: tuple[MapSnapshot, np.ndarray, np.ndarray] | None = None,
    n_jobs: int | None = -1,
) -> list[np.ndarray]:
    """Return each region's mask of preprocessed rows, projecting them once for each map.

    `known` is a map with the rows' positions and landmarks on it.
    """
    projections, masks = [known] if known else [], dict[Region, np.ndarray]()
    for region in _list_dependencies(regions):
        projection = next((p for p in projections if p[0].is_same_map(region.map)), None)
        if projection is None:
            positions, landmark, _ = region.map.projector.project_rows(matrix, n_jobs)
            projections.append(projection := (region.map, positions, landmark))
        _, positions, landmark = projection
        mask = np.zeros(len(matrix), bool)
        for step in region.steps:
            if step.region is not None:
                operand = masks[step.region]
            elif step.vertices is not None:
                is_on_map = step.columns is None
                points = positions.astype(np.float32) if is_on_map else matrix[:, step.columns]
                operand = find_points_in_polygon(points, step.vertices)
            else:
                operand = np.isin(landmark, np.asarray(step.landmarks))
            mask[~operand if step.operation == "intersect" else operand] = step.operation == "add"
        masks[region] = mask & (landmark >= 0)
    return [masks[region] for _, region in regions]


def has_references(regions: Sequence[NamedRegion]) -> bool:
    return any(region.map.references for region in _list_dependencies(regions))


def _list_dependencies(regions: Sequence[NamedRegion]) -> list[Region]:
    """Return the regions and all that their steps use, each after those that it uses."""
    ordered: dict[Region, None] = {}

    def visit(region: Region) -> None:
        for step in region.steps:
            if step.region is not None and step.region not in ordered:
                visit(step.region)
        ordered[region] = None

    for _, region in regions:
        visit(region)
    return list(ordered)


def save_regions(regions: Sequence[NamedRegion], current: MapSnapshot) -> State | None:
    """Return the regions' state. Maps that share landmarks and references save them once."""
    if not regions:
        return None
    ordered, maps, states = _list_dependencies(regions), [current], []
    for region in ordered:
        snapshot = region.map
        same = (i for i, other in enumerate(maps) if other.differs_only_in_positions(snapshot))
        state: State = {"positions": snapshot.positions, "map": next(same, None)}
        if state["map"] is None:
            state["landmarks"], state["projection"] = snapshot.index.landmarks, snapshot.projection
            state["references"] = snapshot.references and snapshot.references.to_state()
        steps = [
            step._asdict() | {"region": step.region and ordered.index(step.region)}
            for step in region.steps
        ]
        maps.append(snapshot)
        states.append(state | {"steps": steps})
    return {"regions": states, "names": [(name, ordered.index(region)) for name, region in regions]}


def load_regions(saved: State | None, current: MapSnapshot) -> tuple[NamedRegion, ...]:
    if not saved:
        return ()
    maps, column_count = [current], current.index.landmarks.shape[1]
    regions: list[Region] = []
    for state in saved["regions"]:
        positions = state["positions"]
        if state["map"] is None:
            index, projection = LandmarkIndex(state["landmarks"]), tuple(state["projection"])
            references = state["references"]
            references = references and ReferenceProjector.from_state(references, index, positions)
        else:
            base = maps[state["map"]]
            index, projection = base.index, base.projection
            references = base.references and base.references.with_positions(positions)
        maps.append(MapSnapshot(index, positions, projection, references))
        steps = tuple(
            RegionStep(
                **step | {"region": None if step["region"] is None else regions[step["region"]]}
            )
            for step in state["steps"]
        )
        polygons = [step.vertices for step in steps if step.vertices is not None]
        if not (
            maps[-1].projector.positions.shape[1] == 2
            and index.landmarks.shape[1] == column_count
            and all(0 <= column < column_count for step in steps for column in step.columns or ())
            and all(v.shape[1:] == (2,) and len(v) > 2 and np.isfinite(v).all() for v in polygons)
        ):
            raise InputError("its regions are corrupt.")
        regions.append(Region(maps[-1], steps))
    return tuple(NamedRegion(str(name), regions[index]) for name, index in saved["names"])
