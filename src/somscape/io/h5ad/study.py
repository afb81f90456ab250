"""Concatenating the AnnData files of a study's samples into one, a chunk at a time."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse

from somscape._data.arrow import to_strings
from somscape._data.results import ResultSchema
from somscape._data.schema import EARLIER_RESULT
from somscape.io.anndata import get_obs_key
from somscape.io.dataset import Dataset, SampleChunk, read
from somscape.io.h5ad import builder
from somscape.io.h5ad.elements import list_children, open_file
from somscape.io.h5ad.reader import H5adReader
from somscape.io.h5ad.writer import MAP_KEY, encode_results, make_obs_keys, replace_results


def write_study(
    path: Path,
    inputs: Dataset,
    sample_paths: Sequence[Path],
    schema: ResultSchema,
    sample_sheet: Mapping[str, Sequence[str]],
    inherited_columns: Collection[str],
) -> None:
    """Concatenate `sample_paths`, the .h5ad files that were written for the samples of `inputs`.

    X has the variables that all samples share. obs has every sample's columns, and categoricals
    for the sample and for each column of `sample_sheet`, whose `inherited_columns` came from obs.
    """
    samples = {}
    for name, reader, file in zip(inputs.samples, inputs.parts, sample_paths, strict=True):
        keys = ("layer", "obsm") if isinstance(reader, H5adReader) else ()
        if reader.n_rows:
            samples[name] = read(file, **{k: v for k, v in inputs.options.items() if k in keys})
    dataset = read(samples)
    common, chunks = set(dataset.common), dataset.get_chunks()
    variables = [column for column in dataset.schema if column.name in common]
    variable_names = [column.name for column in variables]
    sheet = {"sample": inputs.samples} | {k: v for k, v in sample_sheet.items() if k != "sample"}
    replaced = sheet.keys() & {*inherited_columns, inputs.options.get("sample_column")}
    index_name, *names = (
        column.name
        for column in dataset.schema
        if not column.numeric and column.left_out != EARLIER_RESULT
        if column.name not in replaced
    )
    keys_by_name = make_obs_keys(
        [*sheet, *(f"{n}_input" if n in sheet else n for n in names)], schema
    )
    obs_keys = list(keys_by_name.values())
    data_types = _unify_types([chunk for chunk in chunks if not chunk.start], names)
    is_sparse = builder.is_mostly_zero(chunks[0].read_matrix(variable_names))
    has_unique_index = inputs.is_split and inputs.parts[0].format == "h5ad"

    with open_file(path, "w") as file:
        builder.create_anndata(file, variables, obs_keys)
        codes = {}
        for key, cells in zip(obs_keys, sheet.values(), strict=False):
            categories = {
                cell: code for code, cell in enumerate(dict.fromkeys(filter(None, cells)))
            }
            builder.create_categorical(file, f"obs/{key}", list(categories))
            codes[key] = {
                s: categories.get(c, -1) for s, c in zip(inputs.samples, cells, strict=True)
            }
        with replace_results(file, schema):
            start = 0
            for chunk in chunks:
                sample, table = (
                    dataset.samples[chunk.sample],
                    chunk.read_table([index_name, *names]),
                )
                blocks = encode_results(schema, _read_results(chunk, schema))
                matrix = chunk.read_matrix(variable_names)
                blocks["X"] = sparse.csr_array(matrix) if is_sparse else matrix
                index = to_strings(table[0])
                if not has_unique_index:
                    index = pc.binary_join_element_wise(sample, index, "_")
                blocks |= builder.encode_column("obs/_index", index)
                for key, by_sample in codes.items():
                    blocks[f"obs/{key}/codes"] = np.full(chunk.n_rows, by_sample[sample], np.int32)
                for name, key in zip(names, obs_keys[len(sheet) :], strict=True):
                    blocks |= builder.encode_column(
                        f"obs/{key}", table[name].cast(data_types[name])
                    )
                builder.write_blocks(file, dataset.n_rows, builder.RowBlocks(start, blocks))
                start += chunk.n_rows


def _unify_types(chunks: Sequence[SampleChunk], names: Sequence[str]) -> dict[str, pa.DataType]:
    """Return each column's type: that of all samples that have the column, else string."""
    schemas = [chunk.read_table(names).schema for chunk in chunks]
    types = {name: {schema.field(name).type for schema in schemas} - {pa.null()} for name in names}
    return {name: types[name].pop() if len(types[name]) == 1 else pa.string() for name in names}


def _read_results(chunk: SampleChunk, schema: ResultSchema) -> dict[str, np.ndarray]:
    rows = slice(chunk.start, chunk.start + chunk.n_rows)
    with open_file(chunk.part.path) as file:
        positions = file["obsm"][dict(list_children(file["obsm"]))[MAP_KEY]][rows]
        results, keys = (
            dict(zip(schema.axes, positions.T, strict=True)),
            dict(list_children(file["obs"])),
        )
        for column in schema.columns[schema.n_dimensions :]:
            element = file["obs"][keys[get_obs_key(column.name)]]
            if column.is_categorical:
                results[column.name] = element["codes"][rows] + column.first_code
            else:
                results[column.name] = element[rows]
    return results
