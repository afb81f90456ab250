"""Choosing, transforming and scaling columns."""

import copy
import os
from collections.abc import Mapping
from dataclasses import astuple, replace
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import TransformerMixin
from sklearn.utils import Tags

from somscape._base.errors import InputError
from somscape._base.serialization import State
from somscape._base.validation import (
    Seed,
    as_generator,
    as_matrix,
    check_choice,
    check_count,
    check_number,
    get_dense_rows,
)
from somscape._data.schema import Column
from somscape._parallel.executor import get_executor
from somscape._parallel.threads import run_chunks
from somscape.estimators.base import Data, Estimator, accepts_dask, limits_threads
from somscape.estimators.encoder_fitting import fit_encoder
from somscape.io.metadata_table import read_metadata_table
from somscape.preprocessing.column_transformer import ColumnTransformer
from somscape.preprocessing.description import describe_columns
from somscape.preprocessing.encoding import FeatureEncoder
from somscape.preprocessing.fitting import PreprocessorParams, fit_columns
from somscape.preprocessing.names import Selector, build_titles
from somscape.preprocessing.panel import PANEL_HEADERS, parse_panel
from somscape.preprocessing.pipeline import Pipeline
from somscape.preprocessing.selection import FittedColumns
from somscape.preprocessing.transforms import Transform, parse_transform

#: One value for all columns, or a mapping from selectors to values.
type PerColumn[Value] = Value | Mapping[Any, Value]

_SCALES = {"auto": None, "true": True, "robust": True, "false": False, "none": False}


class Preprocessor(TransformerMixin, Estimator[PreprocessorParams]):
    """Chooses, transforms and scales columns, by what their reader knows of them.

    An array is taken as it is. Infinite values pass through, and by default missing ones.

    Parameters
    ----------
    columns : name, pattern or position, or a list of them, optional
        The columns to use. A name is that of a channel or a marker, in any case; a pattern is a
        glob such as "CD*", or a regular expression after "re:". By default, the numeric columns
        that the reader does not exclude.
    exclude : the same, optional
        Columns to remove from that selection.
    transformation : str or dict, default "auto"
        "auto", "asinh", "logicle", "log" or "none", with or without parameters: "asinh(150)",
        "log(0.1)", "logicle(262144, 0.5, 4.5, 0)". Missing parameters are estimated. A dict maps
        names or patterns to those; later entries win, and other columns are "auto".
    scale : "auto", True or False, default "auto"
        Whether to standardise, robustly. "auto" does so for columns in plainly different units.
    cofactors : number or dict, optional
        The asinh cofactor of every column, or of those named.
    panel : path, DataFrame or dict of lists, optional
        `channel`, `marker` and `marker_class`, and optionally `transformation`. The
        columns of class "type" are used.
    weights : dict, optional
        Positive factors for the columns named, applied after scaling.
    center : bool, default True
        False keeps the origin, as the cosine metric needs; "auto" then scales nothing.
    missing : {"auto", "impute", "exclude"}, default "auto"
        Whether an atlas assigns a row by the columns that it has, if it has more than half of
        them. "auto" does so for tables, but not for cytometry. "impute" affects `transform` too.
    categorical : as `columns`, optional
        Columns whose categories become one-hot features. Each weighs as one numeric column.
    n_components : int, "auto" or None, default "auto"
        Reduces the numeric columns to that many principal components. With "auto", an atlas that
        fits this preprocessor takes 64 for over 2,048 columns, or over 1,024 sparse ones.
    random_state : int, Generator or None, default 0
        Decides the rows from which parameters are estimated.
    n_jobs : int, default -1

    Attributes
    ----------
    columns_ : tuple of str
        The numeric columns used, in order. `get_feature_names_out` names the output's.
    categorical_ : tuple of str
    left_out_ : dict
        Why each other column is not used.
    transforms_ : dict
        The `Transform` of every numeric column, used or not.
    titles_ : dict
        What to call each column in a table or figure.
    state_columns_ : tuple of str
        The panel's columns of class "state".
    schema_, notes_, n_features_in_, feature_names_in_
    """

    _allows_nan, _checks_finite = True, False
    _columns: FittedColumns

    def __init__(
        self,
        columns: Selector | None = None,
        exclude: Selector | None = None,
        transformation: PerColumn[str | float | Transform | None] = "auto",
        scale: str | bool = "auto",
        *,
        cofactors: PerColumn[float] | None = None,
        panel: object = None,
        weights: Mapping[Any, float] | None = None,
        center: bool = True,
        missing: str = "auto",
        categorical: Selector | None = None,
        n_components: int | str | None = "auto",
        random_state: Seed = 0,
        n_jobs: int = -1,
    ) -> None:
        self.columns = columns
        self.exclude = exclude
        self.transformation = transformation
        self.scale = scale
        self.cofactors = cofactors
        self.panel = panel
        self.weights = weights
        self.center = center
        self.missing = missing
        self.categorical = categorical
        self.n_components = n_components
        self.random_state = random_state
        self.n_jobs = n_jobs

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float32"]
        return tags

    def _parse_params(self) -> PreprocessorParams:
        if (scale := str(self.scale).lower()) not in _SCALES:
            raise InputError(f"scale must be 'auto', True or False; got {self.scale!r}.")
        transforms = [
            (name, parse_transform(v)) for name, v in _get_column_items(self.transformation)
        ]
        if self.cofactors is not None:
            transforms += [
                (name, Transform("asinh", (check_number(value, "A cofactor", 0, above=True),)))
                for name, value in _get_column_items(self.cofactors)
            ]
        panel = self.panel
        if isinstance(panel, str | os.PathLike):
            panel = read_metadata_table(panel, PANEL_HEADERS)
        weights = [
            (name, check_number(value, "A weight", 1e-6, 1e6))
            for name, value in _get_column_items(self.weights or {})
        ]
        n_components = self.n_components
        if isinstance(n_components, str):
            check_choice(n_components, "n_components, unless an integer or None,", ("auto",))
        elif n_components is not None:
            n_components = check_count(n_components, "n_components", 1, 1024)
        return PreprocessorParams(
            self.columns,
            self.exclude,
            None if panel is None else parse_panel(panel),
            transforms,
            _SCALES[scale],
            weights,
            bool(self.center),
            check_choice(self.missing, "missing", ("auto", "impute", "exclude")),
            self.categorical,
            n_components,
        )

    def fit(self, X: Data, y: object = None) -> Self:
        """Choose the columns and estimate their parameters, from an equal quota of each sample."""
        return self._fit(X, is_for_atlas=False)

    @limits_threads
    def _fit(self, X: Data, *, is_for_atlas: bool) -> Self:
        fitted, source = self._start_fit(X)
        params = fitted._params
        if params.n_components == "auto" and not is_for_atlas:
            params = params._replace(n_components=None)
        if not source.count_rows().any():
            raise InputError("The data has no rows.")
        rng, executor = as_generator(self.random_state), get_executor(source, self.n_jobs)
        fit = fit_columns(source, params, rng, executor)
        encoder = fit_encoder(source, fit, params, rng, executor)
        fitted._set_columns(replace(fit.columns, encoder=encoder), source.options)
        return self._set_fitted_state(fitted)

    def _set_columns(self, columns: FittedColumns, read_options: Mapping[str, Any]) -> None:
        self._columns, self._pipeline = columns, Pipeline(columns, dict(read_options))
        self.schema_, self.transforms_ = columns.schema, columns.transforms
        self.columns_, self.state_columns_ = columns.transformer.names, columns.state_columns
        self.categorical_ = tuple(column.name for column in columns.encoder.categorical)
        self.left_out_ = {
            c.name: c.left_out
            for c in columns.schema
            if c.left_out and c.name not in self.categorical_
        }
        self.titles_, self.conversion_ = build_titles(columns.schema), columns.transformer

    def _without_encoder(self, user: str) -> Self:
        """Return a copy for a detector, which needs the columns and their missing values."""
        if not self._columns.encoder.keeps_columns:
            raise InputError(
                f"{user} cannot use principal components or categorical columns. Fit without "
                "--categorical and with --components none, or with categorical=None and "
                "n_components=None in Python."
            )
        preprocessor = copy.copy(self)
        columns = replace(self._columns, encoder=FeatureEncoder())
        preprocessor._set_columns(columns, self._get_read_options())
        return preprocessor

    def _get_model_notes(self) -> tuple[str, ...]:
        return self._columns.notes

    @accepts_dask
    def transform(self, X: Data) -> np.ndarray:
        """Return the chosen columns, transformed and scaled, as a new float32 matrix.

        Named columns are matched by name. An array has the columns seen in `fit`, or `columns_`.
        """
        self._require_fitted()
        if not self._columns.encoder.keeps_columns or self._params.missing == "impute":
            source = self._open(X)
            no_rows = np.empty((0, len(self._columns.feature_names_out)), np.float32)
            blocks = [batch.values for batch in self._read_batches(source)]
            return source.restore_row_order(np.concatenate([no_rows, *blocks]))
        if self._takes_directly(X):
            return np.array(self._columns.convert_array(as_matrix(X)))
        source = self._open(X)
        (names, transformer), chunks = self._columns.bind(source), source.get_chunks()
        offsets = np.cumsum([0, *(chunk.n_rows for chunk in chunks)])
        output = np.empty((offsets[-1], len(names)), np.float32)

        def transform_chunk(index: int) -> None:  # In place, which saves a copy of every value.
            transformer(chunks[index].read_matrix(names), output[slice(*offsets[index:][:2])])

        run_chunks(transform_chunk, list(range(len(chunks))), self.n_jobs)
        return source.restore_row_order(output)

    def inverse_transform(self, X: ArrayLike) -> np.ndarray:
        """Return rows of the output, such as landmarks, as `columns_` in the input's units."""
        self._require_fitted()
        X = get_dense_rows(as_matrix(X))
        if X.shape[1] != (width := len(self._columns.feature_names_out)):
            raise InputError(f"X must have {width} columns; got {X.shape[1]}.")
        return self.conversion_.invert(self._columns.encoder.decode_numeric(X))

    def get_feature_names_out(self, input_features: ArrayLike | None = None) -> np.ndarray:
        self._require_fitted()
        if input_features is None:
            return np.array(self._columns.feature_names_out, dtype=object)
        names = np.asarray(input_features, dtype=object)
        if len(names) != self.n_features_in_:
            raise InputError(f"input_features should have length equal to {self.n_features_in_}.")
        indices = self._columns.column_indices
        used = (names if indices is None else names[indices]).tolist()
        return np.array(self._columns.encoder.get_feature_names(used), dtype=object)

    def _clone_with(
        self,
        *,
        columns: Selector | None = None,
        transformation: Mapping | None = None,
        weights: Mapping | None = None,
    ) -> Self:
        """Return an unfitted copy with other columns, or other settings for those named.

        The remaining transforms keep their fitted parameters.
        """
        self._require_fitted()
        if (columns or transformation or weights) and not self._columns.encoder.keeps_columns:
            raise InputError(
                "The columns of a map of principal components or categories cannot be changed "
                "here. Run map again with the columns and transforms that you want."
            )
        transforms = {name: value.to_string() for name, value in self.transforms_.items()}
        for request, value in (transformation or {}).items():
            transforms.update(
                dict.fromkeys(self._columns.find_names(request), parse_transform(value).to_string())
            )
        weights = {**(self._settings["weights"] or {}), **(weights or {})}
        settings: dict[str, Any] = {
            "transformation": transforms,
            "cofactors": None,
            "weights": weights,
        }
        if columns is not None:
            settings |= {"columns": columns, "exclude": None}
        return type(self)(**copy.deepcopy(self._settings | settings))

    def describe(self) -> list[str]:
        """Return a few lines that say what was chosen, and why."""
        self._require_fitted()
        return describe_columns(self._columns)

    def to_state(self) -> State:
        self._require_fitted()
        settings = self._save_settings()
        settings["panel"] = self._params.panel
        for name in ("transformation", "cofactors", "weights"):
            if isinstance(settings[name], Mapping):  # JSON would turn a position into a name.
                settings[name] = {
                    column: value
                    for key, value in settings[name].items()
                    for column in ([key] if isinstance(key, str) else self._columns.find_names(key))
                }
        return {
            "settings": _to_json(settings),
            "read_options": dict(self._pipeline.read_options),
            "named": self._columns.named,
            "schema": [astuple(column) for column in self.schema_],
            "transforms": [[name, value.to_string()] for name, value in self.transforms_.items()],
            "columns": self.columns_,
            "centres": self.conversion_.centres,
            "scales": self.conversion_.scales,
            "state_columns": self.state_columns_,
            "notes": self._columns.notes,
            "file_markers": list(self._columns.file_markers.items()),
            "encoder": self._columns.encoder.to_state(),
        }

    @classmethod
    def from_state(cls, state: State) -> Self:
        schema = tuple(Column(*fields) for fields in state["schema"])
        transforms = {name: parse_transform(value) for name, value in state["transforms"]}
        names = state["columns"]
        centers, scales = (np.asarray(state[key], np.float64) for key in ("centres", "scales"))
        if not (
            len(names) > 0
            and centers.shape == scales.shape == (len(names),)
            and np.isfinite([centers, scales]).all()
            and (scales > 0).all()
            and set(names) <= transforms.keys() <= {column.name for column in schema}
            and all(transform.is_complete for transform in transforms.values())
        ):
            raise InputError("the preprocessor is corrupt: its columns and parameters disagree.")
        transformer = ColumnTransformer(names, [transforms[n] for n in names], centers, scales)
        state_columns, notes = tuple(state["state_columns"]), tuple(state["notes"])
        # Version 1 has no file markers, so after a panel it accepts any.
        unchecked = [(column.name, None) for column in schema if state["settings"].get("panel")]
        file_markers = dict(state.get("file_markers", unchecked))
        encoder = state.get("encoder")
        columns = FittedColumns(
            schema,
            transforms,
            transformer,
            state_columns,
            notes,
            bool(state["named"]),
            file_markers,
            FeatureEncoder.from_state(encoder, len(names)) if encoder else FeatureEncoder(),
        )
        version1_settings = {"missing": "exclude", "n_components": None}
        preprocessor = cls._from_settings(version1_settings | state["settings"])
        preprocessor._set_columns(columns, state.get("read_options", {}))
        return preprocessor


def _get_column_items(setting: Any) -> list[tuple[Any, Any]]:
    """Return (columns, value) pairs, where None means all columns."""
    return list(setting.items()) if isinstance(setting, Mapping) else [(None, setting)]


def _to_json(setting: Any) -> object:
    """Return a setting in JSON-compatible types."""
    if isinstance(setting, Transform):
        return setting.to_string()
    if isinstance(setting, Mapping):
        return {str(key): _to_json(value) for key, value in setting.items()}
    return setting if setting is None or np.isscalar(setting) else list(map(_to_json, setting))
