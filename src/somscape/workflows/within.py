"""The workflow of `map --within`: a new atlas for some populations of a results directory."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from somscape._base.errors import InputError
from somscape.comparison.summary import StudySummary
from somscape.estimators.atlas.parent import get_parent_names
from somscape.estimators.preprocessor import Preprocessor
from somscape.preprocessing.panel import parse_panel
from somscape.workflows.loading import load_atlas, load_dataset
from somscape.workflows.output_directory import read_manifest
from somscape.workflows.progress import ProgressTracker
from somscape.workflows.sample_sheet import refresh_sample_sheet
from somscape.workflows.study import OutputOptions, map_files


def map_within(
    directory: Path,
    populations: Sequence[str],
    output: OutputOptions,
    atlas_params: Mapping[str, Any],
    preprocessor_params: Mapping[str, Any],
    *,
    scheduler: str | None = None,
    progress: ProgressTracker | None = None,
) -> StudySummary:
    """Map the rows of `populations` again. The parameters override those of the parent."""
    manifest = read_manifest(directory)
    if output.directory.exists() and output.directory.samefile(directory):
        raise InputError(f"-o must differ from {directory}, which holds the parent's results.")
    parent = load_atlas(directory)
    if preprocessor_params:
        preprocessor = _derive_preprocessor(parent.preprocessor_, preprocessor_params)
        atlas_params = {**atlas_params, "preprocessor": preprocessor}
    atlas = parent._create_child(populations, compute_labels=False, **atlas_params)
    dataset = load_dataset(directory)
    dataset.sample_sheet = manifest.input_sheet
    if output.sheet is None:
        refresh_sample_sheet(manifest, directory)
        sheet = Path(manifest.sample_sheet_path or "")
        # The sheet names the inputs, so it may not match their copies in rows/.
        has_inputs = [str(p.path) for p in dataset.parts] == [r.path for r in manifest.inputs]
        output = replace(
            output,
            sheet=sheet if sheet.is_file() and has_inputs else None,
            sheet_columns=manifest.sample_sheet,
        )
    title = output.title or f"{manifest.title}: {get_parent_names(atlas._filters)[-1]}"
    settings = {**output.settings, "text": output.settings.get("text") or manifest.text_column}
    row_format = output.format or manifest.row_format
    output = replace(output, title=title, format=row_format, settings=settings)
    return map_files(atlas, dataset, output, fit=True, scheduler=scheduler, progress=progress)


def _derive_preprocessor(parent: Preprocessor, params: Mapping[str, Any]) -> Preprocessor:
    """Return an unfitted preprocessor with `params`, and otherwise the parent's choices."""
    params, inherited = dict(params), parent._clone_with()
    if "panel" in params or "columns" in params:
        params = {"columns": None, "exclude": None} | params
    else:
        params["columns"] = list(parent.columns_)
    if "panel" in params and "transformation" in parse_panel(params["panel"]):
        params.setdefault("transformation", "auto")  # Inherited ones would override the panel's.
    elif "transformation" in params:
        fitted = inherited.get_params()["transformation"]
        params["transformation"] = fitted | params["transformation"]
    return inherited.set_params(**params)
