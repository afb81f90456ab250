"""The workflow of `somscape demo`."""

import filecmp
import shutil
import tempfile
from pathlib import Path

from somscape._base.atomic import write_atomically
from somscape._base.errors import InputError
from somscape.comparison.result import Comparison
from somscape.estimators.atlas.estimator import Atlas
from somscape.estimators.preprocessor import Preprocessor
from somscape.io.dataset import read
from somscape.workflows.compare import ComparisonSpec, compare_groups
from somscape.workflows.progress import ProgressTracker
from somscape.workflows.simulation import MARKER_TABLE, write_study
from somscape.workflows.study import OutputOptions, map_files


def run_demo(
    directory: Path, n_jobs: int, progress: ProgressTracker, overwrite: bool
) -> Comparison:
    """Write the simulated study to `directory`/study, and its results to `directory`."""
    progress.begin("open")
    study = directory / "study"
    dataset = read(_install_study(study))
    preprocessor = Preprocessor(panel=study / "panel.csv")
    atlas = Atlas(preprocessor=preprocessor, compute_labels=False, n_jobs=n_jobs)
    output = OutputOptions(
        directory,
        title="A simulated study",
        sheet=study / "samples.csv",
        settings={"qc": True, "batch": "batch"},
        overwrite=overwrite,
    )
    atlas = atlas.with_quality_control()
    map_files(atlas, dataset, output, fit=True, markers=MARKER_TABLE, progress=progress)
    return compare_groups(
        directory, ComparisonSpec("condition", pair="donor"), n_jobs=n_jobs, progress=progress
    )


def _install_study(study: Path) -> list[Path]:
    """Write the files, unless that would replace one that differs, and return the FCS files."""
    with tempfile.TemporaryDirectory(prefix="somscape-") as temporary_directory:
        samples = write_study(Path(temporary_directory))
        targets = {path: study / path.name for path in sorted(Path(temporary_directory).iterdir())}
        for path, target in targets.items():
            if target.exists() and not filecmp.cmp(path, target, shallow=False):
                raise InputError(f"The demo would replace {target}. Choose another folder with -o.")
        study.mkdir(parents=True, exist_ok=True)
        for path, target in targets.items():
            if not target.exists():
                with write_atomically(target) as temporary_path:
                    shutil.copyfile(path, temporary_path)
    return [targets[path] for path in samples]
