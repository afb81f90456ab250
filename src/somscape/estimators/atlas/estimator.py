"""The atlas: a map, clusters and a novelty score from one set of landmarks."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from operator import attrgetter
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import ClusterMixin, TransformerMixin
from sklearn.utils import Tags

from somscape._base.errors import InputError
from somscape._base.serialization import State
from somscape._base.validation import Seed, as_generator, check_choice, check_count
from somscape._compute.backend import check_device
from somscape._data.adapters.memory import is_lazy
from somscape._data.batch import EXCLUSION_REASONS
from somscape._data.results import AXES, ResultSchema
from somscape.estimators.atlas.editing import edit_state
from somscape.estimators.atlas.fitting import (
    AtlasParams,
    check_auto_count,
    fit_atlas_state,
)
from somscape.estimators.atlas.parent import ParentFilter, PopulationQuery
from somscape.estimators.atlas.references import (
    add_references,
    check_reference_count,
    choose_reference_count,
)
from somscape.estimators.atlas.regions import has_references
from somscape.estimators.atlas.state import AtlasState
from somscape.estimators.atlas.stream import AtlasStream
from somscape.estimators.base import Data, accepts_dask, limits_threads, require_rows
from somscape.estimators.batch_design import BatchLabels
from somscape.estimators.corrected import CorrectedEstimator
from somscape.estimators.preprocessor import Preprocessor
from somscape.landmarks.layout import LAYOUTS
from somscape.preprocessing.pipeline import RowFilter, Step

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

    from somscape.estimators.atlas.labeling import Labels
    from somscape.estimators.atlas.marker_table import MarkerInput
    from somscape.gating.gate_set import GateSet


def _expose(path: str) -> Any:
    """Return a read-only attribute for a part of the fitted state."""
    return property(attrgetter(f"_state.{path}"))


class Atlas(ClusterMixin, TransformerMixin, CorrectedEstimator[AtlasParams]):
    """Maps and clusters rows, and scores their novelty, through landmarks.

    Data are an array, a sparse matrix, a DataFrame, an AnnData, paths, or the result of
    `somscape.read`. An array must be finite. A table's row is assigned by the columns that it has;
    with an infinite value, or half of its values missing, it gets cluster -1 and NaN for the rest.

    Ensures: the same seed gives the same model for any `n_jobs`, and a row's results depend on
    that row and the model alone.

    Parameters
    ----------
    n_landmarks : int or "auto", default "auto"
        "auto" takes up to 1,024, by the number of rows. There are never more than distinct rows.
    n_clusters : int or "auto", default "auto"
    method : {"kmeans", "som"}, default "kmeans"
        How the landmarks are learned.
    layout : {"auto", "tsne", "graph", "grid"}, default "auto"
        "auto" is "tsne" for k-means and "grid" for a SOM.
    n_components : {1, 2, 3}, default 2
        The dimensions of the map.
    metric : {"euclidean", "cosine"}, default "euclidean"
    preprocessor : "auto", None or Preprocessor, default "auto"
        None neither transforms nor scales. A fitted preprocessor is used as it is.
    compute_labels : bool, default True
        Whether `fit` goes on to find `labels_`, which takes a pass over all rows.
    n_references : int, "auto" or "all", default "auto"
        How many rows refine the map by t-SNE; the model retains them. "auto" is up to 32,768 with
        the "tsne" layout, else 0. With 0, rows are projected by the landmarks alone.
    random_state : int, Generator or None, default 0
    n_jobs : int, default -1
    device : {"cpu", "cuda"}, default "cpu"

    Attributes
    ----------
    landmarks_ : ndarray of shape (n_landmarks, n_features), in preprocessed units
    positions_ : ndarray of shape (n_landmarks, n_components)
    landmark_clusters_ : ndarray of shape (n_landmarks,)
    landmark_counts_ : ndarray of shape (n_landmarks,), rows of the sample that was fitted
    n_clusters_, n_references_ : int
    cluster_names_ : tuple of str, one for each cluster, empty where `label` gave none
    populations_ : tuple of str, the distinct names
    has_separated_clusters_ : bool, whether the density dips significantly between any clusters
    batches_ : tuple of str, the batches that have a correction
    labels_ : ndarray of shape (n_rows,), the clusters of the rows passed to `fit`
    preprocessor_ : Preprocessor
    gates_ : GateSet or None, from `with_gates`
    notes_ : tuple of str, what the readers skipped, and what could not be done as requested
    n_features_in_, feature_names_in_
    """

    landmarks_ = _expose("index.landmarks")
    positions_ = _expose("positions")
    landmark_clusters_ = _expose("clusters")
    landmark_counts_ = _expose("dendrogram.counts")
    has_separated_clusters_ = _expose("dendrogram.has_separated_clusters")
    cluster_names_ = _expose("cluster_names")
    populations_ = _expose("populations")
    layout_ = _expose("layout")

    labels_: np.ndarray
    _archive_name = "Atlas"
    _transforms_skewed_columns = _encodes_features = True
    _cached_state: AtlasState | None  # None from `partial_fit` until a result is requested.
    _stream: AtlasStream | None

    def __init__(
        self,
        n_landmarks: int | str = "auto",
        n_clusters: int | str = "auto",
        method: str = "kmeans",
        layout: str = "auto",
        n_components: int = 2,
        metric: str = "euclidean",
        preprocessor: Preprocessor | str | None = "auto",
        compute_labels: bool = True,
        *,
        n_references: int | str = "auto",
        random_state: Seed = 0,
        n_jobs: int = -1,
        device: str = "cpu",
    ) -> None:
        self.n_landmarks = n_landmarks
        self.n_clusters = n_clusters
        self.method = method
        self.layout = layout
        self.n_components = n_components
        self.metric = metric
        self.preprocessor = preprocessor
        self.compute_labels = compute_labels
        self.n_references = n_references
        self.random_state = random_state
        self.n_jobs = n_jobs
        self.device = device

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float32"]
        return tags

    def _parse_params(self) -> AtlasParams:
        method = check_choice(self.method, "method", ("kmeans", "som"))
        layout = check_choice(self.layout, "layout", ("auto", *LAYOUTS))
        return AtlasParams(
            check_auto_count(self.n_landmarks, "n_landmarks"),
            check_auto_count(self.n_clusters, "n_clusters"),
            method,
            {"kmeans": "tsne", "som": "grid"}[method] if layout == "auto" else layout,
            check_count(self.n_components, "n_components", 1, 3),
            check_choice(self.metric, "metric", ("euclidean", "cosine")),
            check_reference_count(self.n_references),
            check_device(self.device),
            self.n_jobs,
        )

    @property
    def _state(self) -> AtlasState:
        """The fitted state, on the current `device`."""
        self._require_fitted()
        if (self._params.device, self._params.n_jobs) != (self.device, self.n_jobs):
            device = check_device(self.device)
            self._params = replace(self._params, device=device, n_jobs=self.n_jobs)
        if self._cached_state is None:
            self._cached_state = self._build_stream_state()
        if self._cached_state.index.device != self.device:
            self._cached_state = self._cached_state.with_device(self.device)
        return self._cached_state

    @limits_threads
    def _build_stream_state(self) -> AtlasState:
        assert self._stream is not None
        return self._stream.build_state(self._params)

    def _set_state(self, state: AtlasState | None, stream: AtlasStream | None = None) -> Self:
        self._cached_state, self._stream = state, stream
        self.__dict__.pop("labels_", None)
        return self

    def _with_state(
        self, state: AtlasState, preprocessor: Preprocessor | None = None, **params: Any
    ) -> Self:
        """Return a copy with another state, and the `preprocessor` and `params` that made it."""
        atlas = copy.copy(self).set_params(**params)
        atlas._params, atlas._settings = replace(self._params, **params), self._settings | params
        if preprocessor is not None:
            if self.batches_ and preprocessor._columns is not self._pipeline.columns:
                raise InputError(
                    "The batch correction holds only for the columns, transforms and weights that "
                    "it was fitted with. To change them, run map --batch again."
                )
            atlas.preprocessor_ = preprocessor
            atlas._pipeline = replace(self._pipeline, columns=preprocessor._columns)
        return atlas._set_state(state)

    @property
    def _result_schema(self) -> ResultSchema:
        schema = ResultSchema(
            n_clusters=self.n_clusters_,
            n_dimensions=self.positions_.shape[1],
            map_range=self._state.map_range,
            populations=self.populations_,
            exclusion_reasons=EXCLUSION_REASONS if self._pipeline.filters else (),
            optional_columns=("confidence",) if self._state.classifier else (),
            features=self.preprocessor_.columns_,
        )
        has_missing_values = self._pipeline.columns.encoder.has_missing_values
        return schema.with_column("n_missing") if has_missing_values else schema

    @property
    def n_clusters_(self) -> int:
        return len(self.cluster_names_)

    @property
    def n_references_(self) -> int:
        references = self._state.references
        return 0 if references is None else len(references.table)

    def _get_model_notes(self) -> tuple[str, ...]:
        counts = [
            ("n_landmarks", self._params.n_landmarks, len(self.landmarks_), "distinct rows"),
            ("n_clusters", self._params.n_clusters, self.n_clusters_, "landmarks"),
        ]
        notes = super()._get_model_notes() + self._state.calibration.notes
        if self.n_clusters_ > 1 and not self.has_separated_clusters_:
            notes += (
                f"No separated groups were found: the {self.n_clusters_} clusters have no "
                "significant dip in density between them, and may only partition one continuum.",
            )
        return notes + tuple(
            f"{name}={requested} is more than the {limit} allow; made {actual}."
            for name, requested, actual, limit in counts
            if isinstance(requested, int) and actual < requested
        )

    @limits_threads
    def fit(
        self,
        X: Data,
        y: object = None,
        *,
        batches: BatchLabels = None,
        controls: BatchLabels = None,
        groups: BatchLabels = None,
    ) -> Self:
        """Learn the atlas from a sample of `X`, with an equal quota for each file.

        With `batches`, their effects are corrected first; see `BatchCorrector.fit`.
        """
        atlas, source = self._start_fit(X)
        source = self._attach_batches(source, batches, controls, groups)
        rng = as_generator(self.random_state)
        atlas._fit_pipeline(source, rng)
        atlas._fit_correction(source, rng)
        n_rows, n_columns = (
            int(source.count_rows().sum()),
            len(atlas.preprocessor_._columns.feature_names_out),
        )
        count = choose_reference_count(atlas._params, n_rows, n_columns)
        sample_size = atlas._params.choose_sample_size(n_rows, n_columns)
        rows = atlas._sample_rows(source, sample_size, rng)
        state = fit_atlas_state(rows, atlas._params, rng)
        if count > sample_size:
            rows = atlas._sample_rows(source, count, rng)
        atlas._set_state(add_references(state, rows, count, n_rows, self.n_jobs))._log_model_notes()
        if self.compute_labels and not is_lazy(X):
            atlas.labels_ = atlas.predict(source)
        return self._set_fitted_state(atlas)

    @limits_threads
    def partial_fit(self, X: Data, y: object = None, *, batches: BatchLabels = None) -> Self:
        """Learn from more rows, once each and in order, continuing from `fit` if that came first.

        The layout, dendrogram and threshold follow the landmarks when a result is next requested,
        so cluster numbers may change; names stay with their rows. The first batch decides the
        preprocessing. Beyond that, how rows are split into batches changes nothing.
        """
        check_device(self.device)
        if self.__sklearn_is_fitted__():
            atlas, source = (
                self,
                self._open_for_learning(self._label_rows(X, batches), ordered=True),
            )
        elif batches is not None:
            raise InputError("partial_fit learns no batch correction: call fit with batches first.")
        else:
            atlas, source = self._start_fit(X, ordered=True)
            atlas._fit_pipeline(source, as_generator(self.random_state), is_first_batch=True)
            atlas._set_state(None)
        if (stream := atlas._stream) is None:
            seed = int(as_generator(atlas._settings["random_state"]).integers(2**63))
            n_columns = len(atlas.preprocessor_._columns.feature_names_out)
            stream = AtlasStream.start(atlas._params, atlas._cached_state, n_columns, seed)
        for batch in atlas._read_batches(source):
            if len(rows := batch.select_included()):
                stream.update(rows)
                atlas._set_state(None, stream)  # At once, so that an interrupt leaves it valid.
        if atlas is self:
            return self
        require_rows(stream.n_rows)
        return self._set_fitted_state(atlas)

    def fit_within(
        self, X: Data, population: PopulationQuery, *, batches: BatchLabels = None, **params: Any
    ) -> Self:
        """Return a new atlas of the rows of `X` that this one assigns to `population`.

        The child inherits the preprocessing, row filters and corrections. It also holds this
        atlas's landmarks and names, so it gives other rows cluster -1, in new data too.

        Parameters
        ----------
        population : a name or a cluster's number, or a list of them. "T" includes "T/CD4".
        **params : as in the constructor. The others are inherited, except that `n_landmarks` and
            `n_clusters` are "auto".
        """
        parent, X = self._bind_batches(X, batches)
        return parent._create_child(population, **params).fit(X if is_lazy(X) else self._open(X))

    def _create_child(self, population: PopulationQuery, **params: Any) -> Self:
        """Return the unfitted atlas of `fit_within`."""
        state, pipeline = self._state, self._pipeline
        child = type(self)(**self._settings).set_params(n_jobs=self.n_jobs, device=self.device)
        defaults = {"n_landmarks": "auto", "n_clusters": "auto", "preprocessor": self.preprocessor_}
        step = ParentFilter.from_query(self.preprocessor_, pipeline, state, population)
        child._filters, child._gates = (*pipeline.filters, step), self._gates
        return child.set_params(**defaults | params)

    def fit_predict(self, X: Data, y: object = None, **fit_params: BatchLabels) -> np.ndarray:
        """Fit, and return each row's cluster."""
        self.fit(X, **fit_params)
        if "labels_" in self.__dict__:
            return self.labels_
        return self.predict(X, batches=fit_params.get("batches"))

    def fit_transform(self, X: Data, y: object = None, **fit_params: BatchLabels) -> np.ndarray:
        """Fit, and return each row's position."""
        return self.fit(X, **fit_params).transform(X, batches=fit_params.get("batches"))

    @accepts_dask
    def transform(self, X: Data, *, batches: BatchLabels = None) -> np.ndarray:
        """Return each row's position on the map, as float32 of shape (n_rows, n_components)."""
        atlas, X = self._bind_batches(X, batches)
        return atlas._map_rows(X, self._state.project_rows)["positions"]

    @accepts_dask
    def predict(self, X: Data, *, batches: BatchLabels = None) -> np.ndarray:
        """Return each row's cluster. Clusters are numbered from 0, largest first."""
        atlas, X = self._bind_batches(X, batches)
        return atlas._map_rows(X, self._state.assign_rows)["cluster"]

    @accepts_dask
    def novelty(self, X: Data, *, batches: BatchLabels = None) -> np.ndarray:
        """Return each row's novelty: 1% of rows like those that were fitted exceed 1."""
        atlas, X = self._bind_batches(X, batches)
        return atlas._map_rows(X, self._state.assign_rows)["novelty"]

    @accepts_dask
    def annotate(self, X: Data, *, batches: BatchLabels = None) -> "pd.DataFrame":
        """Return all results in one pass, as a pandas DataFrame with the row labels of `X`.

        Its columns are `map_x`, `map_y`, `landmark`, `cluster` and `novelty`; `population` once
        there are names; `confidence` if those were fitted; `n_missing` if values are imputed here
        or were in `fit`; and first `sample`, if `X` has several.
        """
        import pandas as pd

        atlas, X = self._bind_batches(X, batches)
        compute, schema = self._state.compute_results, self._result_schema
        if self._takes_directly(X) and self._pipeline.columns.encoder.donors is None:
            return pd.DataFrame(schema.to_pandas(self._map_rows(X, compute)), copy=False)
        source = self._open(X)
        results = atlas._map_rows(source, compute)
        if "n_missing" in results and results["n_missing"].any():
            schema = schema.with_column("n_missing")
        columns = schema.to_pandas(results)
        if len(source.samples) > 1:
            codes = np.arange(len(source.samples), dtype=np.int32).repeat(source.count_rows())
            codes = source.restore_row_order(codes)
            columns = {"sample": pd.Categorical.from_codes(codes, list(source.samples))} | columns
        return pd.DataFrame(columns, source.get_row_labels(), copy=False)

    @limits_threads
    def describe_clusters(
        self, X: Data, *, text: str | None = None, batches: BatchLabels = None
    ) -> "pd.DataFrame":
        """Return a row for each cluster that says what it is in `X`.

        `size`, `share` and `outlier_rows` are exact. `distinctive_columns`, `enriched_categories`
        and `typical_rows` come from a bounded sample. Rows are indices into `X`, as for `iloc`.
        With `text`, a column's name, there are `keywords`, `typical_texts` and `outlier_texts`.
        """
        from somscape.estimators.atlas.describer import describe_source

        atlas, X = self._bind_batches(X, batches)
        state, source = self._state, self._open(X)
        reader = atlas._pipeline.bind(source)
        return describe_source(state, self.preprocessor_, reader, source, text, self.n_jobs)

    def get_feature_names_out(self, input_features: object = None) -> np.ndarray:
        return np.array(AXES[: self.positions_.shape[1]], dtype=object)

    def plot(
        self,
        X: Data = None,
        *,
        color: str | ArrayLike = "cluster",
        title: str = "",
        batches: BatchLabels = None,
    ) -> "Figure":
        """Return a Matplotlib figure of up to a million rows of `X`, or else of the landmarks.

        `color` is "cluster", "population", "novelty", "sample", the name of any column of `X`
        (numbers, dates, text or categories), or one value for each row.
        """
        from somscape.estimators.atlas.plot import plot_landmarks, plot_rows

        if X is None:
            return plot_landmarks(self._state, color, title)
        atlas, X = self._bind_batches(X, batches)
        reader = atlas._pipeline.bind(source := self._open(X))
        return plot_rows(self._state, self.preprocessor_, reader, source, color, title, self.n_jobs)

    def recut(self, n_clusters: int | str) -> Self:
        """Return an atlas with the same map and another number of clusters.

        A new cluster keeps a name only if all of it had that name.
        """
        n_clusters = check_auto_count(n_clusters, "n_clusters")
        atlas = self._with_state(self._state.recut(n_clusters), n_clusters=n_clusters)
        atlas._log_model_notes()
        return atlas

    def with_quality_control(self) -> Self:
        """Return a copy that excludes the rows that `check_quality` flags, in `fit` and after."""
        from somscape.preprocessing.quality_control import QualityFilter

        others = [step for step in self._filters if not isinstance(step, QualityFilter)]
        return self._with_filters(QualityFilter(), *others)

    def _with_filters(self, *filters: Step[RowFilter]) -> Self:
        atlas = copy.copy(self)
        atlas._filters = filters
        if self.__sklearn_is_fitted__():
            atlas._pipeline = replace(self._pipeline, filters=filters)
            atlas.__dict__.pop("labels_", None)
        return atlas

    def with_gates(self, gates: "GateSet", gate: str | None = None) -> Self:
        """Return an atlas that saves `gates`, and excludes the rows outside the one named `gate`.

        Call it before `fit` to learn from that gate alone. Without `gate`, the same rows are
        excluded as before.
        """
        from somscape.gating.gate_set import GateFilter

        atlas = copy.copy(self)
        atlas._gates = gates if gates.paths else None
        if gate is not None:
            others = [step for step in self._filters if not isinstance(step, GateFilter)]
            return atlas._with_filters(*others, GateFilter.from_request(gates, gate))
        return atlas

    @property
    def gates_(self) -> GateSet | None:
        self._require_fitted()
        return self._gates

    def drop_references(self) -> Self:
        """Return an atlas that has no references, and projects rows by its landmarks alone.

        Its map has the same layout with less detail. Clusters and novelty are unchanged.
        """
        if has_references(self._state.regions):
            raise InputError(
                "This atlas has populations that were drawn on its map, and they need its "
                "references. Fit with n_references=0 before drawing them."
            )
        return self._with_state(replace(self._state, references=None), n_references=0)

    def label(self, names: Mapping[int, str | None]) -> Self:
        """Return an atlas whose clusters have those names; None removes a name.

        Clusters keep their numbers. Those that share a name make up one population.
        """
        return self._with_names(self._state.with_names(names))

    @limits_threads
    def fit_labels(self, X: Data, labels: "Labels", *, batches: BatchLabels = None) -> Self:
        """Return an atlas that names each row as the labeled rows of `X` are named.

        `labels` is a column's name, one label for each row, or the result of `read_gates`. A row
        is unlabeled if its label is missing, empty or -1. All earlier names are replaced.
        """
        from somscape.estimators.atlas.labeling import fit_to_labels

        atlas, X = self._bind_batches(X, batches)
        source, rng = self._open(X), as_generator(self._settings["random_state"])
        reader = atlas._pipeline.bind(source)
        classifier = fit_to_labels(source, reader, labels, rng, self.n_jobs)
        return self._with_names(self._state.with_classifier(classifier))

    @limits_threads
    def fit_marker_table(
        self, X: Data, table: "MarkerInput", *, batches: BatchLabels = None
    ) -> Self:
        """Return an atlas that names each row by a table of markers, with thresholds from `X`.

        `table` is a path, a DataFrame or a dict. For each population it has +1, -1 or an empty
        cell by marker, or a list such as "CD19-,CD4+". All earlier names are replaced.
        """
        from somscape.estimators.atlas.labeling import MARKER_SAMPLE_ROWS, fit_to_markers
        from somscape.estimators.atlas.marker_table import parse_marker_table

        state, rng = self._state, as_generator(self._settings["random_state"])
        parsed = parse_marker_table(table, self.preprocessor_)
        atlas, X = self._bind_batches(X, batches)
        rows = atlas._sample_rows(self._open(X), MARKER_SAMPLE_ROWS, rng)
        classifier = fit_to_markers(rows, state.index, parsed, rng)
        return self._with_names(state.with_classifier(classifier))

    def _with_names(self, state: AtlasState) -> Self:
        """Return a copy with a `state` that differs only in its names."""
        atlas = self._with_state(state)
        if "labels_" in self.__dict__:
            atlas.labels_ = self.labels_
        return atlas

    def edited(
        self,
        rows: np.ndarray,
        *,
        landmarks: ArrayLike | None = None,
        positions: ArrayLike | None = None,
        populations: Sequence[str | None] | None = None,
        layout: str | None = None,
        n_clusters: int | str | None = None,
        preprocessor: Preprocessor | None = None,
        **projection: Any,
    ) -> Self:
        """Return an atlas with some parts replaced.

        Parameters
        ----------
        rows : preprocessed rows, by which new landmarks are clustered and calibrated.
        landmarks, positions : new landmarks without positions get a new layout.
        populations : a name or None for each landmark. Each name becomes one cluster.
        layout, n_clusters : as in the constructor.
        preprocessor : the fitted one that made `rows` and `landmarks`.
        **projection : `n_neighbors`, `boost` and `adjust`, as for `project`. They apply to a map
            by landmarks alone, so changing them, or the layout, drops the references.
        """
        state = self._state
        changes: dict[str, Any] = {}
        if layout is not None:
            changes["layout"] = check_choice(layout, "layout", LAYOUTS)
        if n_clusters is not None:
            changes["n_clusters"] = check_auto_count(n_clusters, "n_clusters")
            state = state.recut(changes["n_clusters"])
        settings = state.projection._replace(
            **{k: v for k, v in projection.items() if v is not None}
        )
        params = replace(self._params, **changes)
        state = edit_state(state, rows, params, landmarks, positions, settings)
        if landmarks is not None:
            changes["n_landmarks"] = len(state.clusters)
        if populations is not None:
            state = state.with_populations(populations)
        return self._with_state(state, preprocessor, **changes)

    def to_state(self) -> State:
        return super().to_state() | {
            "chart": self._state.to_state(),
            "stream": self._stream and self._stream.to_state(),
        }

    @classmethod
    def from_state(cls, state: State) -> Self:
        state = state | {"settings": {"n_references": 0} | state["settings"]}  # As in version 1.
        atlas, atlas_state = super().from_state(state), AtlasState.from_state(state["chart"])
        n_columns = len(atlas.preprocessor_._columns.feature_names_out)
        if atlas_state.index.landmarks.shape[1] != n_columns:
            raise InputError("it is corrupt: its landmarks and its columns disagree.")
        stream = state["stream"] and AtlasStream.from_state(state["stream"], n_columns)
        return atlas._set_state(atlas_state, stream)
