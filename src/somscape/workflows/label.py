"""The workflow of `label`: naming the clusters or the rows of a results directory."""

import re
from collections.abc import Collection
from pathlib import Path

import numpy as np

from somscape._base.errors import InputError
from somscape._base.formatting import format_list
from somscape.comparison.summary import StudySummary
from somscape.estimators.atlas.estimator import Atlas
from somscape.io.dataset import Dataset
from somscape.io.metadata_table import read_metadata_table
from somscape.workflows.loading import load_atlas, load_dataset, load_summary
from somscape.workflows.output_directory import read_manifest
from somscape.workflows.progress import ProgressTracker
from somscape.workflows.study import rewrite_results


def label_results(
    directory: Path,
    names_path: Path | None = None,
    *,
    markers: Path | None = None,
    from_column: str | None = None,
    gates: Path | None = None,
    overwrite: bool = False,
    n_jobs: int = -1,
    device: str = "cpu",
    progress: ProgressTracker | None = None,
) -> StudySummary:
    """Name clusters by the table `names_path`, or rows in one of the other three ways."""
    if sum(value is not None for value in (names_path, markers, from_column, gates)) != 1:
        raise InputError("Give exactly one of NAMES, --markers, --from-column and --gates.")
    read_manifest(directory)
    atlas = load_atlas(directory).set_params(n_jobs=n_jobs, device=device)
    if names_path is not None:
        summary = load_summary(directory)
        sizes = zip(summary.populations.keys, summary.counts.sum(axis=0).tolist(), strict=True)
        row_sizes = set(sizes) if summary.row_populations else set()
        names = read_cluster_names(names_path, summary.cluster_counts.sum(axis=0), row_sizes)
        atlas = atlas.label(names)
    else:
        if not overwrite:
            _refuse_to_erase_manual_names(directory, atlas)
        if progress:
            progress.begin("fit")
        atlas = _fit_classifier(atlas, load_dataset(directory), markers, from_column, gates)
    inputs = list(filter(None, [names_path, markers, gates]))
    return rewrite_results(directory, atlas, other_inputs=inputs, progress=progress)


def _refuse_to_erase_manual_names(directory: Path, atlas: Atlas) -> None:
    names = [*filter(None, atlas.cluster_names_), *(name for name, _ in atlas._state.regions)]
    if names:
        raise InputError(
            f"The results in {directory} have named clusters or selections, which this run would "
            f"erase: {format_list(list(dict.fromkeys(names)), 5)}. Add --overwrite to replace them."
        )


def _fit_classifier(
    atlas: Atlas, dataset: Dataset, markers: Path | None, column: str | None, gates: Path | None
) -> Atlas:
    if markers is not None:
        return atlas.fit_marker_table(dataset, markers)
    if gates is not None:
        from somscape.gating.reader import read_gates

        return atlas.fit_labels(dataset, read_gates(gates))
    assert column is not None
    return atlas.fit_labels(dataset, column)


def read_cluster_names(
    path: Path, cluster_sizes: np.ndarray, population_sizes: Collection[tuple[str, int]] = ()
) -> dict[int, str]:
    """Return the name of each listed cluster; an empty one removes a cluster's name.

    `population_sizes` has the (cluster, size) cells of populations.csv, if rows have own names.
    """
    table = read_metadata_table(path, ("cluster", "population"))
    if not {"cluster", "population"} <= table.keys():
        raise InputError(
            f"{path} needs the columns cluster and population; it has "
            f"{format_list(list(table.headers.values()), 8)}."
        )
    names: dict[int, str] = {}
    sizes = table.get("size") or [""] * len(table["cluster"])
    for cell, name, size in zip(table["cluster"], table["population"], sizes, strict=True):
        is_population = size.isdecimal() and (cell, int(size)) in population_sizes
        if is_population and not cell:
            continue
        clusters = _parse_clusters(path, cell, len(cluster_sizes))
        if not is_population:
            _check_size(path, cell, size, int(cluster_sizes[clusters].sum()))
        for cluster in clusters:
            if names.setdefault(cluster, name) != name:
                raise InputError(
                    f"{path} names cluster {cluster} twice: {names[cluster]!r} and {name!r}."
                )
    if not names:
        raise InputError(f"{path} names no cluster.")
    return names


def _parse_clusters(path: Path, cell: str, n_clusters: int) -> list[int]:
    """Parse a cluster's number, or several as populations.csv writes them: 3+7."""
    matches = [re.fullmatch(r"\s*([0-9]{1,9})(?:[.,]0*)?\s*", part) for part in cell.split("+")]
    clusters = [int(match[1]) if match else n_clusters for match in matches]
    if max(clusters) >= n_clusters:
        raise InputError(
            f"{path}: {cell!r} is not a cluster. They are numbered 0 to {n_clusters - 1}."
        )
    return clusters


def _check_size(path: Path, cell: str, size: str, actual_size: int) -> None:
    """Refuse a copy of another run's clusters.csv, whose numbers mean other clusters."""
    digits = re.sub(r"[.,]0{1,2}$|[\s.,'’]", "", size)  # A spreadsheet may have formatted it.
    if digits.isdecimal() and int(digits) != actual_size:
        raise InputError(
            f"{path} gives cluster {cell} a size of {int(digits):,}, but it has {actual_size:,} "
            "rows in these results, so the table comes from another run. Start from this run's "
            "clusters.csv or, if both runs use the same atlas, delete the column `size`."
        )
