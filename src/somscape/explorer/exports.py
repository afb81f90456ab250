"""Writing the edited map: its atlas, its rows, its landmarks, or a results directory."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from somscape._base.errors import InputError
from somscape._data.columns import make_unique_names
from somscape._parallel.threads import map_chunks
from somscape.explorer.autosave import compute_map_digest, merge_names
from somscape.explorer.categories import to_strings
from somscape.explorer.loading import SavedResults, load_data
from somscape.explorer.path_sandbox import ATLAS_SUFFIX
from somscape.explorer.session import Session
from somscape.explorer.workspace import Workspace
from somscape.gating.writer import format_gating_ml
from somscape.io.metadata_table import escape_formula
from somscape.io.result_columns import read_typed_table
from somscape.workflows.loading import load_atlas
from somscape.workflows.output_directory import read_manifest
from somscape.workflows.progress import ProgressTracker
from somscape.workflows.study import OutputOptions, map_files, rewrite_results

type ExportType = Literal["atlas", "rows", "selection", "landmarks", "gates", "results", "update"]
type Escape = Callable[[str], str]
type WriteTable = Callable[[pa.Table], object]


def get_default_names(session: Session) -> dict[ExportType, str]:
    """Return the exports that are possible now, with an unused name for each."""
    find_name, loaded = session.sandbox.find_free_name, session.workspace.loaded
    names: dict[ExportType, str] = {"atlas": find_name("edited", ATLAS_SUFFIX)}
    names["rows"] = find_name("rows", ".csv")
    if session.workspace.selection is not None:
        names["selection"] = find_name("selection", ".csv")
    names["landmarks"] = find_name("landmarks", ".csv")
    if session.workspace.edit.gates.tree:
        names["gates"] = find_name("gates", ".xml")
    if loaded.files and loaded.subset is None:
        names["results"] = find_name("edited-results")
    if loaded.results is not None:
        names["update"] = loaded.results.directory.name
    return names


def write_export(session: Session, export_type: ExportType, name: str) -> str:
    """Write one export, and return the notice for the user."""
    if export_type not in get_default_names(session):
        raise InputError(f"There is no {export_type} to export.")
    if export_type == "update":
        return _update_results(session)
    if export_type == "atlas":
        session.save_atlas(
            session.workspace, name := name.removesuffix(ATLAS_SUFFIX) + ATLAS_SUFFIX
        )
    elif export_type == "gates":
        return _write_gates(session, name)
    elif export_type == "results":
        _write_results(session, session.sandbox.require_new(name))
    else:
        _write_table(session, export_type, name)
    return f"Wrote {session.sandbox.output_directory / name}."


def _write_gates(session: Session, name: str) -> str:
    gates = session.workspace.edit.gates
    with session.sandbox.create_file(name) as path:
        path.write_bytes(format_gating_ml(gates.tree))
    notice = f"Wrote {session.sandbox.output_directory / name}."
    if any(sample.tree != gates.tree for sample in gates.samples):
        notice += " The samples' gates differ; the file has the most common ones."
    return notice


def _create_tracker(session: Session) -> ProgressTracker:
    return ProgressTracker(lambda *_: session.check_cancellation())


def _update_results(session: Session) -> str:
    workspace, loaded = session.workspace, session.workspace.loaded
    assert loaded.results is not None
    directory, opened_atlas = loaded.results.directory, loaded.results.atlas
    saved_atlas, edit, conflicts = load_atlas(directory), workspace.edit, ""
    digest = compute_map_digest(saved_atlas)
    if digest == compute_map_digest(workspace.base.to_atlas()):
        edit, conflicts = merge_names(edit, workspace.base, saved_atlas)
    elif (digest, saved_atlas.cluster_names_) != (
        compute_map_digest(opened_atlas),
        opened_atlas.cluster_names_,
    ):
        raise InputError(
            f"Another run has changed {directory} since it was opened, and an update would "
            "erase that. Export a new results folder instead."
        )
    atlas, sheet = edit.to_atlas(), None
    if loaded.sheet != loaded.results.sheet:  # Its columns join those that the results have.
        sheet = {**read_manifest(directory).sample_sheet, **loaded.sheet}
    rewrite_results(directory, atlas, sample_sheet=sheet, progress=_create_tracker(session))
    workspace.rebase(edit)
    workspace.loaded = replace(loaded, results=SavedResults.from_directory(directory, atlas))
    if any(path.parent == directory / "rows" for path in loaded.files):
        # The inputs are gone, and their copies in rows/ have just been replaced.
        session.open_workspace(load_data(directory, device=atlas.device), depth=0)
    return f"Wrote {directory}.{conflicts}"


def _write_results(session: Session, directory: Path) -> None:
    workspace, loaded = session.workspace, session.workspace.loaded
    atlas, output = workspace.edit.to_atlas(), OutputOptions(directory, sheet_columns=loaded.sheet)
    map_files(atlas, loaded.dataset, output, fit=False, progress=_create_tracker(session))
    workspace.exported = workspace.edit


def _write_table(session: Session, export_type: ExportType, name: str) -> None:
    is_csv = name.lower().endswith(".csv")
    if not (is_csv or name.lower().endswith(".parquet")):
        raise InputError("End the name in .csv or .parquet.")
    escape, workspace = escape_formula if is_csv else str, session.workspace
    with session.sandbox.create_file(name) as path:
        if export_type == "landmarks":
            table = _build_landmark_table(workspace, escape)
            schema, tables = table.schema, iter([table])
        else:
            schema, tables = _build_row_tables(workspace, export_type == "selection", escape)
        with (_open_csv if is_csv else _open_parquet)(path, schema) as write_table:
            for table in tables:
                write_table(table)
                session.check_cancellation()


def _build_landmark_table(workspace: Workspace, escape: Escape) -> pa.Table:
    edit = workspace.edit
    columns = {
        "landmark": np.arange(len(edit.ids)),
        "map_x": edit.positions[:, 0],
        "map_y": edit.positions[:, 1],
        "cluster": edit.state.clusters,
        "population": list(map(escape, edit.landmark_names)),
        "rows": workspace.project_all().count_by_landmark(len(edit.ids)),
    }
    values = edit.features.preprocessor.inverse_transform(edit.index.landmarks)
    names = make_unique_names([*columns, *edit.features.names])
    return pa.table([*columns.values(), *values.T], names)


def _build_row_tables(
    workspace: Workspace, selected_only: bool, escape: Escape
) -> tuple[pa.Schema, Iterator[pa.Table]]:
    """Return the schema of all samples together, and a table with that schema for each chunk."""
    dataset, atlas, selection = (
        workspace.loaded.dataset,
        workspace.edit.to_atlas(),
        workspace.selection,
    )
    reader, chunks = atlas._pipeline.bind(dataset), dataset.get_chunks()
    result_schema = replace(
        atlas._result_schema, populations=tuple(map(escape, atlas.populations_))
    )
    rows = (
        np.flatnonzero(selection.mask)
        if selected_only and selection
        else np.arange(workspace.data.row_count)
    )
    mask = np.zeros(dataset.n_rows, bool)
    mask[workspace.loaded.to_dataset_rows(rows)] = True
    masks = np.split(mask, np.cumsum([chunk.n_rows for chunk in chunks[:-1]], dtype=int))

    def build_table(index: int) -> pa.Table:
        chunk = chunks[index]
        stop = chunk.start + chunk.n_rows
        results = result_schema.to_arrow(reader.read(chunk).apply(atlas._state.compute_results))
        table = read_typed_table(chunk.part, chunk.start, stop, result_schema, ())
        sample = pa.repeat(escape(dataset.samples[chunk.sample]), chunk.n_rows)
        columns = [*table.columns, *results.values(), sample, np.arange(chunk.start, stop)]
        names = make_unique_names([*table.column_names, *results, "sample", "row"])
        return pa.table(columns, names).filter(masks[index])

    indices = [index for index in range(len(chunks)) if masks[index].any()]
    one_per_sample = {chunks[index].sample: index for index in indices}.values()
    schemas = list(map_chunks(lambda index: build_table(index).schema, one_per_sample))
    try:
        schema = pa.unify_schemas(schemas, promote_options="permissive")
    except pa.ArrowException as error:
        raise InputError(
            f"The samples do not fit in one table ({error}). Export a results folder."
        ) from error

    def build_unified_table(index: int) -> pa.Table:
        tables = [schema.empty_table(), build_table(index)]
        return pa.concat_tables(tables, promote_options="permissive").cast(schema)

    return schema, map_chunks(build_unified_table, indices)


@contextmanager
def _open_parquet(path: Path, schema: pa.Schema) -> Iterator[WriteTable]:
    with pyarrow.parquet.ParquetWriter(path, schema) as writer:
        yield writer.write_table


@contextmanager
def _open_csv(path: Path, schema: pa.Schema) -> Iterator[WriteTable]:
    def flatten_table(table: pa.Table) -> pa.Table:
        columns = [c if pa.types.is_primitive(c.type) else to_strings(c) for c in table.columns]
        return pa.table(columns, list(map(escape_formula, schema.names)))

    with pyarrow.csv.CSVWriter(path, flatten_table(schema.empty_table()).schema) as writer:
        yield lambda table: writer.write_table(flatten_table(table))
