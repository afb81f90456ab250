"""gates.csv: the number of rows in each gate of each sample."""

from collections import Counter
from functools import partial

import numpy as np

from somscape._data.source import Chunk, Source
from somscape._parallel.executor import get_executor
from somscape.gating.gate_set import GateEvaluator, GateFilter, GateSet
from somscape.io.metadata_table import write_metadata_table
from somscape.preprocessing.pipeline import RowFilter, Step
from somscape.workflows.output_directory import Staging
from somscape.workflows.tables import Table

GATES_NAME = "gates.csv"


def write_gate_counts(staging: Staging, gates: GateSet, source: Source, n_jobs: int) -> list[str]:
    """Count every row, whatever the row filters exclude, as FlowJo does. Return the warnings."""
    evaluator, chunks = gates.bind(source, skip_unusable=True), source.get_chunks()
    counts: list[Counter[str]] = [Counter() for _ in source.samples]
    results = get_executor(source, n_jobs).map(partial(_count_chunk, evaluator), chunks)
    for chunk, chunk_counts in zip(chunks, results, strict=True):
        counts[chunk.sample].update(chunk_counts)
    order = {path: index for index, path in enumerate(evaluator.paths)}
    lines = [
        (sample, gate)
        for sample, bound in evaluator.samples.items()
        for gate in sorted(bound.gates, key=lambda gate: order[gate.path])
    ]
    triples = [[counts[i][path] for path in (gate.path, gate.parent, "")] for i, gate in lines]
    inside, parent, total = np.array(triples, np.int64).reshape(-1, 3).T
    table: Table = {
        "sample": [source.samples[sample] for sample, _ in lines],
        "gate": [gate.path for _, gate in lines],
        "parent": [gate.parent for _, gate in lines],
        "count": inside,
        "parent_count": parent,
        "percent_of_parent": (100 * inside / np.where(parent, parent, np.nan)).astype(np.float32),
        "percent_of_total": (100 * inside / total).astype(np.float32),
    }
    write_metadata_table(staging.add_output(GATES_NAME), table)
    return list(evaluator.notes)


def describe_gate_filters(filters: tuple[Step[RowFilter], ...]) -> list[str]:
    paths = [step.path for step in filters if isinstance(step, GateFilter)]
    return [f"Only the rows inside the gate {path} were analyzed." for path in paths]


def _count_chunk(evaluator: GateEvaluator, chunk: Chunk) -> dict[str, int]:
    masks = evaluator.evaluate(chunk)
    return {"": chunk.n_rows} | {path: int(np.count_nonzero(mask)) for path, mask in masks.items()}
