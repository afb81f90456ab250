"""AnnData: its matrix as a source, and results under the keys that scverse tools use."""

import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeIs

import numpy as np

from somscape._base.errors import InputError
from somscape._base.validation import is_sparse
from somscape._data.adapters.memory import MemorySource, is_lazy, is_table, require_width
from somscape._data.column_roles import assign_roles
from somscape._data.columns import HEAD_ROWS, make_array_names, make_unique_names
from somscape._data.matrices import read_block_matrix
from somscape._data.results import AXES, RESULT_COLUMNS, is_result_name
from somscape._data.schema import EARLIER_RESULT, Column

if TYPE_CHECKING:
    import pandas as pd
    import pyarrow as pa
    from anndata import AnnData
    from narwhals.typing import IntoDataFrame

DEFAULT_KEY = "somscape"
INDEX_NAME = "obs_names"
#: The columns of var that may hold the markers and the channel names, in order of preference.
_MARKER_KEYS = ("marker", "pns", "$pns", "antigen", "desc")
_CHANNEL_KEYS = ("channel", "pnn", "$pnn")
_MAX_PANEL_COLUMNS = 512
_MIN_REDUCIBLE_COLUMNS = 2000


def is_anndata(data: object) -> TypeIs[AnnData]:
    anndata = sys.modules.get("anndata")
    return anndata is not None and isinstance(data, anndata.AnnData)


def get_obs_key(name: str, key: str = DEFAULT_KEY) -> str:
    """Return the key in obs of a result column."""
    return f"{key}_{name.replace('/', '_')}"


def is_result_key(obs_key: str, key: str = DEFAULT_KEY) -> bool:
    return obs_key.startswith(f"{key}_") and is_result_name(obs_key[len(key) + 1 :])


def select_matrix(
    layer: str | None,
    obsm: str | None,
    has_x: bool,
    layer_names: Collection[str],
    obsm_names: Collection[str],
) -> tuple[str, str]:
    """Return the requested matrix as ("", "X"), ("layers", NAME) or ("obsm", NAME)."""
    if layer is not None and obsm is not None:
        raise InputError("choose a layer or an obsm entry, not both.")
    for group, name, names in ("layers", layer, layer_names), ("obsm", obsm, obsm_names):
        if name is not None:
            if name not in names:
                raise InputError(f"{group} has no {name!r}; it has {sorted(names)}.")
            return group, name
    if has_x:
        return "", "X"
    if len(layer_names) == 1:
        return "layers", next(iter(layer_names))
    raise InputError(
        f"it has no X. Choose a layer from {sorted(layer_names)} or an obsm entry from "
        f"{sorted(obsm_names)}."
    )


def build_anndata_schema(
    location: tuple[str, str],
    n_columns: int,
    var_names: Sequence[str],
    var_columns: Mapping[str, Callable[[], Sequence[object]]],
    obs_names: Sequence[str],
    read_head: Callable[[], np.ndarray] | None,
) -> tuple[Column, ...]:
    """Describe the index, then the columns of the matrix, then those of obs.

    `read_head` returns the first rows of a dense matrix, and is None for a sparse one.
    """
    require_width(n_columns)
    group, matrix_name = location
    if group == "obsm":
        var_names, var_columns, read_head = make_array_names(n_columns, f"{matrix_name}_"), {}, None
    if len(var_names) != n_columns:
        raise InputError(f"{matrix_name} has {n_columns} columns, but var has {len(var_names)}.")
    names = make_unique_names([*var_names, INDEX_NAME, *obs_names])
    readers = {str(key).lower(): read_column for key, read_column in var_columns.items()}

    def read_labels(keys: Sequence[str]) -> dict[str, str]:
        values = next((readers[key]() for key in keys if key in readers), ())
        pairs = zip(names, values, strict=False)
        return {name: value for name, value in pairs if isinstance(value, str) and value.strip()}

    markers = read_labels(_MARKER_KEYS)
    variables = tuple(
        Column(name, markers.get(name), measurement_type="plain" if read_head else "embedding")
        for name in names[:n_columns]
    )
    if read_head and n_columns <= _MAX_PANEL_COLUMNS:
        head = read_block_matrix(read_head(), range(n_columns), None)
        variables = assign_roles(
            variables, head.T.__getitem__, channel_names=read_labels(_CHANNEL_KEYS)
        )
    index, *annotations = (
        Column(name, None, False, EARLIER_RESULT if is_result_key(name) else "annotation")
        for name in names[n_columns:]
    )
    return (index, *variables, *annotations)


def suggest_reduction(group: str, n_columns: int, obsm_names: Collection[str]) -> tuple[str, ...]:
    if group == "obsm" or n_columns < _MIN_REDUCIBLE_COLUMNS or "X_pca" not in obsm_names:
        return ()
    return (f"It has {n_columns:,} columns. To map its own PCA instead, pass --obsm X_pca.",)


class AnnDataSource(MemorySource):
    """One matrix of an AnnData, in memory or backed, with the columns of obs."""

    def __init__(self, adata: AnnData, layer: str | None = None, obsm: str | None = None) -> None:
        try:
            layers = [name for name in adata.layers if name is not None]  # None stands for X.
            group, name = select_matrix(layer, obsm, adata.X is not None, layers, adata.obsm)
            matrix: Any = (
                adata.obsm[name] if group == "obsm" else adata.layers[name] if group else adata.X
            )
            if is_table(matrix):
                matrix = matrix.to_numpy()
            if is_lazy(matrix) or len(matrix.shape) != 2 or matrix.dtype.kind not in "biuf":
                raise InputError(f"{name} must be a matrix of numbers, in memory or in a file.")
            var: pd.DataFrame = adata.var
            is_dense = not hasattr(matrix, "format")  # Backed sparse matrices are not SciPy's.
            self.schema = build_anndata_schema(
                (group, name),
                matrix.shape[1],
                adata.var_names.tolist(),
                {str(key): var[key].tolist for key in var},
                adata.obs.columns.tolist(),
                (lambda: matrix[:HEAD_ROWS]) if is_dense else None,
            )
        except InputError as error:
            raise InputError(f"The AnnData: {error}") from None
        self._matrix = matrix.tocsr() if is_sparse(matrix) else matrix
        self._obs, self.n_rows = adata.obs, adata.n_obs
        self.notes = suggest_reduction(group, matrix.shape[1], adata.obsm)

    def read_matrix(
        self, start: int, stop: int, names: Sequence[str], rows: np.ndarray | None = None
    ) -> np.ndarray:
        indices = [index - 1 for index in self.get_numeric_indices(names)]
        return read_block_matrix(self._matrix[start:stop], indices, rows)

    def read_arrays(self, start: int, stop: int, indices: Sequence[int]) -> list[pa.Array]:
        from somscape._data.arrow import from_pandas, matrix_to_arrays

        obs, n_columns = self._obs.iloc[start:stop], self._matrix.shape[1]
        arrays = {0: from_pandas(obs.index)} if 0 in indices else {}
        if variables := [index for index in indices if 0 < index <= n_columns]:
            block = self._matrix[start:stop][:, np.array(variables) - 1]
            arrays.update(zip(variables, matrix_to_arrays(block), strict=True))
        return [
            arrays[index] if index <= n_columns else from_pandas(obs.iloc[:, index - n_columns - 1])
            for index in indices
        ]

    def get_row_labels(self) -> pd.Index:
        return self._obs.index


def with_results(
    adata: "AnnData", results: "IntoDataFrame", *, key_added: str = DEFAULT_KEY
) -> "AnnData":
    """Return an AnnData with the table from `Atlas.annotate` where scverse tools look for it.

    The map goes into `obsm["X_somscape"]`, for `scanpy.pl.embedding(..., basis="somscape")`, and
    the rest into obs as `somscape_cluster` (a categorical), `somscape_novelty` and so on.
    `key_added` replaces "somscape" in those keys. Rows are matched by `obs_names`, in any order,
    and a cell that `results` lacks gets missing values.

    Ensures: `adata` does not change. The new object shares its matrices instead of copying them.
    """
    import anndata
    import narwhals
    import pandas as pd

    if not is_anndata(adata):
        raise InputError(f"adata must be an AnnData; got a {type(adata).__name__}.")
    if not isinstance(key_added, str) or not key_added or "/" in key_added:
        raise InputError(f"key_added must be a name without a slash; got {key_added!r}.")
    table = narwhals.from_native(results, eager_only=True).to_pandas()
    if not {AXES[0], "cluster"}.issubset(table.columns):
        raise InputError(
            f"results must come from Atlas.annotate; got the columns {list(table.columns)[:10]}."
        )
    rows = _align_rows(table.index, adata.obs_names)

    obs: pd.DataFrame = adata.obs
    obs = obs.drop(columns=[key for key in obs if is_result_key(str(key), key_added)])
    arrays = {}
    for name in filter(is_result_name, map(str, table.columns)):
        column = RESULT_COLUMNS.get(name)
        if column and column.role == "category":
            values = pd.Categorical(table[name]).take(rows, allow_fill=True)
        else:
            missing = np.array([column.missing if column else np.nan], table[name].to_numpy().dtype)
            values = np.append(table[name].to_numpy(), missing)[rows]
        if name == "cluster":
            values = pd.Categorical.from_codes(values, list(map(str, range(table[name].max() + 1))))
        arrays[name] = values
    positions = np.column_stack([arrays.pop(axis) for axis in AXES if axis in arrays])
    return anndata.AnnData(
        obs=obs.assign(**{get_obs_key(name, key_added): values for name, values in arrays.items()}),
        var=adata.var.copy(),
        uns={k: v for k, v in adata.uns.items() if not is_color_key(k, key_added)},
        obsm={**adata.obsm, f"X_{key_added}": positions},
        varm=dict(adata.varm),
        layers=dict(adata.layers),  # X is the layer None.
        obsp=dict(adata.obsp),
        varp=dict(adata.varp),
        raw=adata.raw,
    )


def is_color_key(uns_key: str, key: str = DEFAULT_KEY) -> bool:
    """Return whether scanpy stored a palette for an earlier result under `uns_key`."""
    return uns_key.endswith("_colors") and is_result_key(uns_key.removesuffix("_colors"), key)


def _align_rows(labels: pd.Index, obs_names: pd.Index) -> np.ndarray:
    """Return the position in `labels` of each cell, or -1."""
    positions = np.arange(len(obs_names))
    if labels.equals(obs_names):
        return positions
    if labels.dtype.kind in "iu":  # Row numbers identify cells only if all of them are there.
        if np.array_equal(np.sort(labels), positions):
            return np.argsort(labels.to_numpy())
    elif labels.is_unique and obs_names.is_unique:
        rows = labels.get_indexer(obs_names)
        if np.count_nonzero(rows >= 0) == min(len(labels), len(obs_names)) > 0:
            return rows
    is_unrelated = labels.dtype.kind not in "iu" and not labels.isin(obs_names).any()
    if is_unrelated and len(labels) == len(obs_names):
        return positions
    raise InputError(
        f"results must be indexed by distinct obs_names, or be numbered for all {len(obs_names):,} "
        f"rows; got {len(labels):,} rows, indexed by {labels[:3].tolist()} and so on."
    )
