"""The rows of each gate, which are evaluated again only for the gates that an edit changes."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from somscape._data.source import Chunk
from somscape._parallel.threads import map_chunks
from somscape.explorer.dataset_cache import DatasetCache
from somscape.explorer.selection import Selection
from somscape.gating.evaluation import SampleEvaluator
from somscape.gating.gate_set import GateEvaluator, GateSet
from somscape.gating.tree import Gate, GateTree


def list_trees(gates: GateSet) -> list[GateTree]:
    return [gates.tree, *(sample.tree for sample in gates.samples)]


def map_trees(gates: GateSet, function: Callable[[GateTree], GateTree]) -> GateSet:
    """Replace the common tree, and that of every sample, by `function(tree)`."""
    samples = tuple(sample._replace(tree=function(sample.tree)) for sample in gates.samples)
    return replace(gates, tree=function(gates.tree), samples=samples)


class EvaluatedGate(NamedTuple):
    """A gate's rows, and the version of it that most of the explored samples have.

    Attributes
    ----------
    columns, gains : for each axis, the data's column and the factor from it to the gate's unit.
    varies : whether any sample of the gate set has another version.
    """

    gate: Gate
    columns: list[str]
    gains: list[float]
    varies: bool
    rows: Selection
    row_count: int


@dataclass(frozen=True, eq=False)
class GatedRows:
    """A gate set, evaluated on the explored rows.

    Attributes
    ----------
    by_path : the gates that any explored sample has, in the order of the gate set.
    notes : which gates or samples the last evaluation found no match for.
    """

    gates: GateSet = field(default_factory=GateSet)
    by_path: Mapping[str, EvaluatedGate] = field(default_factory=dict)
    notes: Sequence[str] = ()

    def list_depth_first(self, parent: str = "", depth: int = 0) -> Iterator[tuple[str, int]]:
        """Yield the path and depth of each descendant of `parent`, after its own parent's."""
        for path, evaluated in self.by_path.items():
            if evaluated.gate.parent == parent:
                yield path, depth
                yield from self.list_depth_first(path, depth + 1)

    def update(self, gates: GateSet, data: DatasetCache) -> GatedRows:
        """Evaluate `gates` on `data`, reusing the rows of the gates that are unchanged."""
        stale = self._find_stale_paths(gates)

        def select_stale(tree: GateTree) -> GateTree:
            return GateTree(tuple(tree.sort_dependencies(g.path for g in tree if g.path in stale)))

        by_path = {path: gate for path, gate in self.by_path.items() if path not in stale}
        notes: Sequence[str] = ()
        if stale:
            # Gates find a sample's file through its chunks, so they take the source's own.
            evaluator = map_trees(gates, select_stale).bind(data.source, skip_unusable=True)
            by_path, notes = _evaluate_gates(gates, evaluator, data) | by_path, evaluator.notes
        return GatedRows(gates, {p: by_path[p] for p in gates.paths if p in by_path}, notes)

    def _find_stale_paths(self, gates: GateSet) -> set[str]:
        trees, old_trees = list_trees(gates), list_trees(self.gates)
        if len(trees) != len(old_trees):
            return set(gates.paths)
        stale: set[str] = set()
        for tree, old_tree in zip(trees, old_trees, strict=True):
            for gate in tree.sort_dependencies(gate.path for gate in tree):
                is_unchanged = gate.path in old_tree and old_tree[gate.path] == gate
                if not (is_unchanged and stale.isdisjoint(gate.dependencies)):
                    stale.add(gate.path)
        return stale


def _evaluate_gates(
    gates: GateSet, evaluator: GateEvaluator, data: DatasetCache
) -> dict[str, EvaluatedGate]:
    def evaluate_chunk(chunk: Chunk) -> dict[str, np.ndarray]:
        return {path: np.packbits(mask) for path, mask in evaluator.evaluate(chunk).items()}

    blocks, no_bits = list(map_chunks(evaluate_chunk, data.source_chunks)), np.zeros(1, np.uint8)
    samples = defaultdict[Gate, list[SampleEvaluator]](list)
    for sample in evaluator.samples.values():
        for gate in sample.gates:
            samples[gate].append(sample)
    by_frequency = sorted(samples, key=lambda gate: len(samples[gate]))
    results = {}
    for path, gate in {gate.path: gate for gate in by_frequency}.items():
        sample, axes = samples[gate][0], gate.shape.axes
        masks = [
            np.unpackbits(block.get(path, no_bits), count=chunk.n_rows)
            for block, chunk in zip(blocks, data.source_chunks, strict=True)
        ]
        results[path] = EvaluatedGate(
            gate,
            [sample.inputs[i].names[j] for i, j in (sample.columns[axis][0] for axis in axes)],
            [axis.gain or sample.time_step for axis in axes],
            any(path in tree and tree[path] != gate for tree in list_trees(gates)),
            Selection(np.packbits(np.concatenate(masks)), data.row_count),
            int(sum(map(np.count_nonzero, masks))),
        )
    return results
