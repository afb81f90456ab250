"""A study's gates, with any that differ by sample, and the row filter by one of them."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from somscape._base.atomic import write_atomically
from somscape._base.errors import InputError
from somscape._base.formatting import format_list
from somscape._base.serialization import State
from somscape._data.batch import Exclusion
from somscape._data.source import Chunk, Source
from somscape._parallel.executor import get_executor
from somscape.gating.evaluation import (
    SampleEvaluator,
    UnusableGateError,
    bind_sample,
    get_sample_reader,
)
from somscape.gating.state import decode_trees, encode_trees
from somscape.gating.tree import Gate, GateTree, SampleGates, format_acquisition, resolve_path
from somscape.io.dataset import open_source
from somscape.io.protocols import SampleReader

if TYPE_CHECKING:
    import pandas as pd

logger = logging.getLogger("somscape")


@dataclass(frozen=True, repr=False)
class GateSet:
    """Gates and their hierarchy. `read_gates` returns one.

    Attributes
    ----------
    tree : the gates of any sample that is not among `samples`.
    samples : the gates of particular files.
    paths : the path of every gate, such as "Singlets/Live/CD3+".
    """

    tree: GateTree = field(default_factory=GateTree)
    samples: tuple[SampleGates, ...] = ()

    @cached_property
    def _gates(self) -> dict[str, Gate]:
        trees = (self.tree, *(sample.tree for sample in self.samples))
        return {gate.path: gate for tree in trees for gate in tree}

    @property
    def paths(self) -> list[str]:
        return list(self._gates)

    def __repr__(self) -> str:
        return f"<GateSet: {len(self._gates):,} gate(s), {len(self.samples):,} sample(s)>"

    def resolve_path(self, request: str) -> str:
        """Return the path that is `request`, or the only one that ends with it."""
        return resolve_path(request, self._gates)

    def apply(self, source: object, *, n_jobs: int = -1) -> pd.DataFrame:
        """Return a DataFrame of booleans, with a line for each row and a column for each gate.

        `source` is anything that `Atlas.fit` takes. A gate that only other samples have is False.
        """
        import pandas as pd

        opened = open_source(source)
        evaluator, chunks = self.bind(opened), opened.get_chunks()
        evaluator.log_notes()
        columns = {path: np.zeros(sum(c.n_rows for c in chunks), bool) for path in evaluator.paths}
        start = 0
        results = get_executor(opened, n_jobs).map(evaluator.evaluate, chunks)
        for chunk, masks in zip(chunks, results, strict=True):
            for path, mask in masks.items():
                columns[path][start : start + chunk.n_rows] = mask
            start += chunk.n_rows
        columns = {path: opened.restore_row_order(mask) for path, mask in columns.items()}
        return pd.DataFrame(columns, opened.get_row_labels(), copy=False)

    def bind(
        self, source: Source, paths: Sequence[str] | None = None, *, skip_unusable: bool = False
    ) -> GateEvaluator:
        """Check that `source` has the columns of the gates `paths`, by default all.

        With `skip_unusable` and no `paths`, a gate without its columns is omitted, with a note.
        """
        evaluators: dict[int, SampleEvaluator] = {}
        unlisted: list[str] = []
        skipped: dict[str, str] = {}
        for sample, chunk in {chunk.sample: chunk for chunk in source.get_chunks()}.items():
            name, reader = source.samples[sample], get_sample_reader(chunk)
            if (tree := self._find_tree(name, reader)) is None:
                tree = self.tree
                unlisted.append(name)
            if missing := [path for path in paths or () if path not in tree]:
                raise InputError(
                    f"The sample {name!r} has no gate {missing[0]!r}. Add the gate to it, or omit "
                    "that sample."
                )
            while sample not in evaluators:
                gates = tree.sort_dependencies([g.path for g in tree] if paths is None else paths)
                try:
                    evaluators[sample] = bind_sample(gates, source, reader, name)
                except UnusableGateError as error:
                    if not skip_unusable:
                        raise
                    skipped.setdefault(error.path, f"{error} It is omitted, with its descendants.")
                    tree = tree.without(error.path)
        used = {gate.path for evaluator in evaluators.values() for gate in evaluator.gates}
        notes = list(skipped.values())
        if unlisted and self.samples:
            notes.append(
                f"The workspace has no gates for {format_list(unlisted)}; its most common gates "
                "are used."
            )
        return GateEvaluator(
            [p for p in self._gates if p in used or not evaluators], evaluators, notes
        )

    def _find_tree(self, sample: str, reader: SampleReader | None) -> GateTree | None:
        file_name = reader.path.name if reader else ""
        names = {name.casefold() for name in (file_name, sample, f"{sample}.fcs")}
        acquisition = format_acquisition(reader.keywords) if reader else ""
        named = [entry for entry in self.samples if entry.file_name.casefold() in names]
        matches = (
            [entry for entry in named if entry.acquisition == acquisition]
            or [entry for entry in self.samples if entry.acquisition == acquisition != ""]
            or [entry for entry in named if not (entry.acquisition and acquisition)]
        )
        if any(entry.tree != matches[0].tree for entry in matches):
            raise InputError(
                f"The workspace has {len(matches)} samples that match {sample!r}, with different "
                "gates. Remove all but one."
            )
        return matches[0].tree if matches else None

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write Gating-ML 2, which has one set of gates for all samples: the most common."""
        from somscape.gating.writer import format_gating_ml

        content = format_gating_ml(self.tree)
        if len({entry.tree for entry in self.samples}) > 1:
            logger.warning("The samples' gates differ; only the most common ones are saved.")
        with write_atomically(path) as temporary_path:
            temporary_path.write_bytes(content)

    def select(self, path: str) -> GateSet:
        """Return the gate `path` and those that it depends on."""

        def select_gates(tree: GateTree) -> GateTree:
            return GateTree(tuple(tree.sort_dependencies([path] if path in tree else [])))

        samples = (entry._replace(tree=select_gates(entry.tree)) for entry in self.samples)
        return replace(self, tree=select_gates(self.tree), samples=tuple(samples))

    def to_state(self) -> State:
        names = [[entry.file_name, entry.acquisition] for entry in self.samples]
        return {"samples": names} | encode_trees([self.tree, *(e.tree for e in self.samples)])

    @classmethod
    def from_state(cls, state: State) -> GateSet:
        tree, *trees = decode_trees(state)
        entries = zip(state["samples"], trees, strict=True)
        return cls(tree, tuple(SampleGates(name, key, own) for (name, key), own in entries))


@dataclass(frozen=True)
class GateEvaluator:
    """A gate set that is bound to one source. It is picklable.

    Attributes
    ----------
    paths : the gates that any of the source's samples has.
    samples : by the index of each sample that has rows.
    """

    paths: list[str]
    samples: Mapping[int, SampleEvaluator]
    notes: Sequence[str]

    def evaluate(self, chunk: Chunk) -> dict[str, np.ndarray]:
        """Return the mask of the rows in each gate of the chunk's sample, by path."""
        return self.samples[chunk.sample].evaluate(chunk)

    def log_notes(self) -> None:
        for note in self.notes:
            logger.warning(note)


@dataclass(frozen=True)
class GateFilter:
    """The pipeline step that excludes the rows outside the gate `path`."""

    gates: GateSet
    path: str

    @classmethod
    def from_request(cls, gates: GateSet, request: str) -> GateFilter:
        path = gates.resolve_path(request)
        return cls(gates.select(path), path)

    def bind(self, source: Source) -> _BoundFilter:
        return _BoundFilter(self.gates.bind(source, [self.path]), self.path)

    def to_state(self) -> State:
        return {"gates": self.gates.to_state(), "path": self.path}

    @classmethod
    def from_state(cls, state: State) -> GateFilter:
        return cls(GateSet.from_state(state["gates"]), state["path"])


@dataclass(frozen=True)
class _BoundFilter:
    evaluator: GateEvaluator
    path: str

    def __call__(self, chunk: Chunk) -> np.ndarray:
        return ~self.evaluator.evaluate(chunk)[self.path] * np.int8(Exclusion.OUTSIDE_GATE)
