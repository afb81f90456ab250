"""Loading rows and an atlas from what the user names: data, files, or a results directory."""

import copy
import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from somscape._base.errors import InputError
from somscape._compute.backend import check_device
from somscape._data.source import FilteredSource, Source
from somscape.estimators.atlas.estimator import Atlas
from somscape.estimators.atlas.parent import ParentFilter
from somscape.estimators.atlas.regions import NamedRegion, Region
from somscape.estimators.base import Data
from somscape.estimators.batch_design import BatchLabels, attach_batches, has_label_column
from somscape.explorer.dataset_cache import select_source_rows
from somscape.explorer.path_sandbox import ATLAS_SUFFIX, PathSandbox
from somscape.gating.gate_set import GateSet
from somscape.io.dataset import Dataset
from somscape.workflows.loading import load_atlas, load_dataset, load_summary, read_new_data
from somscape.workflows.output_directory import has_results, read_manifest
from somscape.workflows.sample_sheet import read_sample_sheet

type PathLike = str | os.PathLike[str]

logger = logging.getLogger("somscape")


@dataclass(frozen=True)
class SavedResults:
    """A results directory, with its atlas, sheet and suggested cluster names when it was opened."""

    directory: Path
    atlas: Atlas
    sheet: Mapping[str, list[str]]
    suggestions: list[str]

    @classmethod
    def from_directory(cls, directory: Path, atlas: Atlas) -> SavedResults:
        sheet = read_manifest(directory).sample_sheet
        return cls(directory, atlas, sheet, load_summary(directory).suggest_cluster_names())


@dataclass(frozen=True)
class LoadedData:
    """Rows, and the atlas to start from.

    Attributes
    ----------
    sheet : a label for each sample, by the name of a grouping.
    subset, subset_rows : for a sub-map, the view of its rows and their indices in `dataset`.
    """

    dataset: Dataset
    atlas: Atlas
    sheet: Mapping[str, list[str]] = field(default_factory=dict)
    results: SavedResults | None = None
    subset: FilteredSource | None = None
    subset_rows: np.ndarray | None = None
    subset_title: str = ""

    @property
    def source(self) -> Source:
        return self.subset or self.dataset

    @property
    def files(self) -> list[Path]:
        """Each sample's file; empty if any sample is in memory."""
        parts = self.dataset.parts
        return [] if any(p.format == "memory" for p in parts) else [p.path for p in parts]

    @property
    def title(self) -> str:
        files, samples = list(dict.fromkeys(self.files)), self.dataset.samples
        if self.subset_title:
            return self.subset_title
        if self.results is not None:
            return self.results.directory.name
        if not files:
            return ", ".join(samples[:3]) + ", …" * (len(samples) > 3)
        return files[0].name + f" and {len(files) - 1} more" * (len(files) > 1)

    @property
    def directories(self) -> list[Path]:
        """The data's directories; for data in memory, the working directory."""
        if self.results is not None:
            return [self.results.directory]
        return [path.parent for path in self.files] or [Path.cwd()]

    def to_dataset_rows(self, rows: np.ndarray) -> np.ndarray:
        """Map indices of rows in `source` to those in `dataset`."""
        return rows if self.subset_rows is None else self.subset_rows[rows]


def load_data(
    data: Data,
    atlas: Atlas | PathLike | None = None,
    samples: PathLike | None = None,
    device: str | None = None,
    read_options: Mapping[str, str] | None = None,
    batches: BatchLabels = None,
) -> LoadedData:
    """Open anything that `read` takes, or a results directory. `samples` is a sample sheet.

    Unless `atlas` is fitted, a new one is fitted with its parameters.
    """
    if device is not None:
        check_device(device)
    if isinstance(atlas, str | os.PathLike):
        atlas = load_atlas(Path(atlas))
    if not (atlas is None or isinstance(atlas, Atlas)):
        raise InputError(f"The explorer needs an Atlas; got a {type(atlas).__name__}.")
    if isinstance(data, list | tuple) and len(data) == 1 and isinstance(data[0], str | os.PathLike):
        data = data[0]

    if isinstance(data, str | os.PathLike) and has_results(Path(data)):
        if read_options:
            raise InputError(
                f"{data} is a results folder, which is read as it was mapped. --encoding and "
                "--sample-column are for data files."
            )
        directory = Path(data).resolve()
        saved_atlas, dataset = load_atlas(directory), load_dataset(directory)
        results = SavedResults.from_directory(directory, saved_atlas)
        loaded = LoadedData(dataset, saved_atlas, results.sheet, results)
    else:
        saved = {} if atlas is None or isinstance(data, Dataset) else atlas._get_read_options()
        dataset = read_new_data(data, saved, read_options or {})
        loaded = LoadedData(dataset, Atlas(), dataset.sample_sheet)
    if samples is not None:
        files = list(map(str, loaded.files)) or loaded.dataset.samples
        loaded = replace(
            loaded, sheet=read_sample_sheet(Path(samples), loaded.dataset.samples, files)
        )
    atlas = copy.copy(loaded.atlas if atlas is None else atlas)
    atlas.set_params(device=device or atlas.device)
    for note in loaded.dataset.notes:
        logger.info(note)
    if batches is not None:
        loaded = replace(
            loaded, dataset=attach_batches(loaded.dataset, batches, sheet=loaded.sheet)
        )
    if atlas.__sklearn_is_fitted__():
        loaded = _attach_saved_batches(loaded, atlas)
        atlas = atlas._bind_batches(loaded.dataset, None)[0]
    else:
        atlas = atlas.set_params(compute_labels=False).fit(loaded.dataset)
        for line in atlas.preprocessor_.describe():
            logger.info(line)
    return replace(loaded, atlas=atlas)


def _attach_saved_batches(loaded: LoadedData, atlas: Atlas) -> LoadedData:
    """Label the rows by the columns that the correction of `atlas`, if any, was fitted with."""
    dataset, sheet = loaded.dataset, loaded.sheet
    if dataset.batches or (correction := atlas._correction) is None:
        return loaded
    batches, controls, groups = (
        request if request and has_label_column(dataset, request.partition("=")[0], sheet) else None
        for request in correction.requests
    )
    if batches is None:
        raise InputError(
            "The atlas corrects batch effects, so it needs the batch of each row. Explore the "
            "results of `somscape apply`, or give --samples with the batch column. In Python, pass "
            "batches=."
        )
    return replace(loaded, dataset=attach_batches(dataset, batches, controls, groups, sheet))


def load_selected_files(
    names: Sequence[str], sandbox: PathSandbox, current: LoadedData, atlas: Atlas | None
) -> LoadedData:
    """Open the files that a client selected: data, an atlas for the current data, or both."""
    paths = [sandbox.require_existing(name) for name in names]
    if not paths or not all(path.is_file() for path in paths):
        raise InputError("Choose one or more files.")
    atlas_paths = [path for path in paths if path.suffix.lower() == ATLAS_SUFFIX]
    files = [path for path in paths if path not in atlas_paths]
    if len(atlas_paths) + (atlas is not None) > 1:
        raise InputError("Choose one atlas, or keep the current map.")
    if atlas_paths:
        atlas = load_atlas(atlas_paths[0])
        if files and isinstance(matrix_path := atlas._get_read_options().get("compensation"), str):
            sandbox.require_existing(matrix_path)
    if files:
        return load_data(files, atlas, device=current.atlas.device)
    assert atlas is not None
    dataset = _attach_saved_batches(current, atlas).dataset
    loaded = load_data(dataset, atlas, device=current.atlas.device)
    return replace(loaded, sheet=current.sheet, results=current.results)


def load_subset(
    parent: LoadedData, atlas: Atlas, mask: np.ndarray, title: str, region: Region | None
) -> LoadedData:
    """Fit a child of `atlas` to the rows of `parent.source` in `mask`, which `region` selects."""
    dataset, rows = parent.dataset, parent.to_dataset_rows(np.flatnonzero(mask))
    if len(rows) < 2:
        raise InputError(f"A map needs at least 2 rows; {len(rows)} on the map are selected.")
    dataset_mask = np.zeros(dataset.n_rows, bool)
    dataset_mask[rows] = True
    subset = select_source_rows(dataset, dataset_mask)
    # The rows have passed the filters. A parent step of every cluster passes on the correction.
    child = atlas._create_child(range(atlas.n_clusters_), compute_labels=False)
    *filters, parent_step = child._filters
    child = child._with_filters(parent_step).with_gates(atlas.gates_ or GateSet()).fit(subset)
    if region is not None and np.array_equal(region.map.index.landmarks, atlas.landmarks_):
        regions = (NamedRegion(title, region),)
        state = replace(atlas._state, names={}, classifier=None, regions=regions)
        filters.append(ParentFilter.from_query(atlas.preprocessor_, atlas._pipeline, state, title))
    child = child._with_filters(*filters)
    return LoadedData(dataset, child, parent.sheet, None, subset, rows, title)
