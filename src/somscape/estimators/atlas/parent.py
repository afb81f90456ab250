"""The row filter of a child atlas, which passes the rows of some populations of its parent."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from somscape._base.errors import InputError
from somscape._base.formatting import format_list, normalize_name
from somscape._base.serialization import State
from somscape._data.batch import Exclusion
from somscape._data.source import Chunk, Source
from somscape.estimators.atlas.state import AtlasState
from somscape.estimators.preprocessor import Preprocessor
from somscape.preprocessing.pipeline import BatchReader, Pipeline, RowFilter, Step

#: A population's name or a cluster's number, or several of them.
type PopulationQuery = str | int | Sequence[str | int]


@dataclass(frozen=True, eq=False)
class ParentFilter:
    """A pipeline step that excludes the rows outside `clusters` and `populations` of `state`.

    Attributes
    ----------
    pipeline : the parent's, without its filters, which precede this one in the child's pipeline.
    state : the parent's, without its references, which only position rows.
    populations : indices in `state.populations`.
    """

    preprocessor: Preprocessor
    pipeline: Pipeline
    state: AtlasState
    clusters: tuple[int, ...]
    populations: tuple[int, ...]
    name: str

    @classmethod
    def from_query(
        cls,
        preprocessor: Preprocessor,
        pipeline: Pipeline,
        state: AtlasState,
        query: PopulationQuery,
    ) -> ParentFilter:
        clusters: list[int] = []
        populations: list[int] = []
        names = []
        for item in np.ravel(np.array(query, object)):
            text = str(item).strip()
            if isinstance(item, str) and (matches := _match_populations(state.populations, text)):
                populations += matches
                names.append(state.populations[matches[0]] if len(matches) == 1 else text)
            else:
                clusters += _parse_clusters(text, state)
                names.append(f"cluster {text}")
        if not names:
            raise InputError("population must name at least one population or cluster.")
        if not state.names_rows:  # Clusters need only the nearest landmark, which is faster.
            names_by_cluster = enumerate(state.cluster_names)
            selected = {state.populations[code] for code in populations}
            clusters += [cluster for cluster, name in names_by_cluster if name in selected]
            populations = []
        state = replace(state, references=None)
        if not populations:
            state = replace(state, regions=(), classifier=None)
        pipeline, name = replace(pipeline, filters=()), " + ".join(dict.fromkeys(names))
        return cls(preprocessor, pipeline, state, tuple(clusters), tuple(populations), name)

    def bind(self, source: Source) -> RowFilter:
        reader = self.pipeline.bind(source)
        return partial(_filter_chunk, reader, self.state, self.clusters, self.populations)

    def to_state(self) -> State:
        return {
            "preprocessor": self.preprocessor.to_state(),
            "pipeline": self.pipeline.to_state(),
            "normalize": self.pipeline.normalize,
            "atlas": self.state.to_state(),
            "clusters": self.clusters,
            "populations": self.populations,
            "name": self.name,
        }

    @classmethod
    def from_state(cls, state: State) -> ParentFilter:
        preprocessor = Preprocessor.from_state(state["preprocessor"])
        return cls(
            preprocessor,
            Pipeline.from_state(state["pipeline"], preprocessor._columns, state["normalize"]),
            AtlasState.from_state(state["atlas"]),
            tuple(map(int, state["clusters"])),
            tuple(map(int, state["populations"])),
            str(state["name"]),
        )


def get_parent_names(filters: Sequence[Step[RowFilter]]) -> tuple[str, ...]:
    """Return the population of each ancestor, the outermost first."""
    return tuple(step.name for step in filters if isinstance(step, ParentFilter))


def _match_populations(names: Sequence[str], query: str) -> list[int]:
    """Return the indices of `query` and its descendants ("T/CD4" for "T"), else in any case."""
    for to_key in (str, partial(normalize_name, keep_separators=True)):
        prefix = to_key(f"{query}/")
        if matches := [i for i, name in enumerate(names) if to_key(f"{name}/").startswith(prefix)]:
            return matches
    return []


def _parse_clusters(text: str, state: AtlasState) -> list[int]:
    """Parse a cluster's number, or several as the tables write them: 3+7."""
    numbers = list(map(str, range(len(state.cluster_names))))
    parts = [part.strip() for part in text.split("+")]
    if not set(parts) <= set(numbers):
        named = f", and the populations {format_list(state.populations)}" * bool(state.populations)
        raise InputError(
            f"The atlas has no population or cluster {text!r}. It has the clusters 0 to "
            f"{numbers[-1]}{named}."
        )
    return list(map(int, parts))


def _filter_chunk(
    reader: BatchReader,
    state: AtlasState,
    clusters: tuple[int, ...],
    populations: tuple[int, ...],
    chunk: Chunk,
) -> np.ndarray:
    matrix = reader.read(chunk).values
    if populations and not (clusters or state.names or state.regions):  # It needs no search.
        indices = state.classify_rows(matrix, 1)[0]
        is_inside = np.isin(indices, populations)
    else:
        results = (state.compute_results if populations else state.assign_rows)(matrix, 1)
        indices = results["cluster"]
        is_inside = np.isin(indices, clusters)
        if populations:
            is_inside |= np.isin(results["population"], populations)
    codes = np.where(is_inside, np.int8(Exclusion.INCLUDED), np.int8(Exclusion.OUTSIDE_PARENT))
    codes[indices < 0] = Exclusion.MISSING_VALUE
    return codes
