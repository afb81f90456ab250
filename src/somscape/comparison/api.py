"""`somscape.compare`: which samples and groups differ, in which clusters and in which columns."""

from __future__ import annotations

import copy
import logging
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from somscape._base.errors import InputError
from somscape._base.validation import Seed
from somscape._compute.backend import check_device
from somscape.comparison.design import Design, DesignVariables
from somscape.comparison.effects import TestName, check_test_name
from somscape.comparison.populations import Denominator
from somscape.comparison.result import Comparison, Selection
from somscape.comparison.sheet import get_sheet_variable, require_declared_subjects
from somscape.comparison.variables import SampleValues, Variable
from somscape.io.dataset import Dataset, read

if TYPE_CHECKING:
    import pandas as pd

    from somscape.estimators.atlas.estimator import Atlas
    from somscape.plotting.figure import SceneFigure


class ComparisonResult(Comparison):
    """The result of `compare`: a `Comparison` that can be plotted."""

    def plot(
        self, kind: str = "all", a: Selection | None = None, b: Selection | None = None
    ) -> SceneFigure:
        """Return a Matplotlib figure.

        Parameters
        ----------
        kind : "all", "distances", "samples", "witness" or "effects"
            The heat map, the samples in 2-D, where on the map they differ, or the top effects.
            The other kinds of `somscape.plot` are also accepted.
        a, b : optional
            What the witness compares; by default the reference and the group farthest from it.
        """
        from somscape.comparison.figures import draw_comparison_chart
        from somscape.plotting.export import SCREEN_DPI
        from somscape.plotting.figure import SceneFigure

        return SceneFigure.from_scene(draw_comparison_chart(self, kind, a, b).compose(), SCREEN_DPI)


def compare(
    samples: object,
    atlas: Atlas | None = None,
    *,
    groups: SampleValues | str | None = None,
    pairs: SampleValues | str | None = None,
    reference: object = None,
    batches: SampleValues | str | None = None,
    subjects: SampleValues | str | None = None,
    covariates: Mapping[str, SampleValues] | pd.DataFrame | SampleValues | str | None = None,
    trend: SampleValues | str | None = None,
    parent: Selection = (),
    ignore: Selection = (),
    test: TestName = "model",
    random_state: Seed = 0,
    n_jobs: int = -1,
    device: str | None = None,
) -> ComparisonResult:
    """Measure how far apart samples are, and test whether groups of them differ.

    Samples are the replicates, not rows. Each variable of the design is a mapping by sample name,
    a sequence in the samples' order or, after `read(..., sample_column=)`, a column's name. A
    sample with a missing value is not tested.

    Parameters
    ----------
    samples : mapping, paths or the result of `somscape.read`
        A mapping gives each sample's name and its array, DataFrame or path.
    atlas : Atlas, optional
        A fitted atlas, which reads files as it read its own. By default one is fitted on an equal
        quota of each sample.
    groups : optional
        Each group is tested against the reference. Two samples without groups are compared with
        each other.
    pairs, batches : optional
        Samples are compared only within a pair, and within a batch.
    reference : optional
        The group that effects are measured from. By default it is one with a name such as
        "control", else the first.
    subjects : optional
        Repeated samples of a subject count as one.
    covariates : DataFrame, mapping from names to variables, or column names, optional
        Numeric or categorical variables to adjust for.
    trend : optional
        A number, such as a dose or a time, whose slope is tested in place of groups.
    parent, ignore : population or list of populations, optional
        Abundances are relative to the rows of `parent`, or all rows, without those of `ignore`.
    test : "model" or "permutation", default "model"
        How single measures are tested: by moderated linear models, or by permuting samples.
    random_state : int or Generator, default 0
    n_jobs : int, default -1
    device : "cpu" or "cuda", optional
        By default that of `atlas`, else the CPU.
    """
    from somscape.comparison.aggregation import SummaryAggregator, build_populations
    from somscape.estimators.atlas.estimator import Atlas
    from somscape.estimators.atlas.parent import get_parent_names

    if not (atlas is None or isinstance(atlas, Atlas)):
        raise InputError(f"atlas must be a fitted somscape.Atlas; got a {type(atlas).__name__}.")
    check_test_name(test)
    if device is not None:
        check_device(device)
    options = {} if atlas is None or isinstance(samples, Dataset) else atlas._get_read_options()
    source = read(samples, **options)
    names, sheet = source.samples, source.sample_sheet
    if len(names) < 2:
        raise InputError("compare needs two samples or more, as in {'before': X, 'after': Y}.")
    if atlas is not None and atlas.batches_:
        atlas, source = atlas._bind_batches(source, batches)
        batches = _get_adjusted_batches(source) if groups is not None or trend is not None else None
    if groups is None and trend is None and len(names) == 2:
        groups = names

    def parse_variable(values: SampleValues | str, name: str) -> Variable:
        if isinstance(values, str) and sheet:
            return get_sheet_variable(sheet, names, values, name)
        return Variable.from_values(values, names, name)

    def parse_optional(values: SampleValues | str | None, name: str) -> Variable | None:
        return None if values is None else parse_variable(values, name)

    variables = DesignVariables(
        parse_optional(groups, "group"),
        parse_optional(trend, "trend"),
        parse_optional(pairs, "pair"),
        parse_optional(subjects, "subject"),
        parse_optional(batches, "batch"),
        [parse_variable(v, k) for k, v in _name_covariates(covariates, names, list(sheet)).items()],
    )
    has_design = any(variables) or reference is not None
    if has_design:  # An error in the design is reported before any row is read.
        if groups is None and trend is None:
            raise InputError(
                "pairs, batches, subjects, covariates and reference describe a design: pass groups "
                "as well, or a trend."
            )
        design = Design(names, np.ones(len(names), bool), variables, reference)
        require_declared_subjects(sheet, variables, design)
    if atlas is None:
        atlas = Atlas(compute_labels=False, random_state=random_state, n_jobs=n_jobs)
        atlas.set_params(device=device or "cpu").fit(source)
    elif device is not None:
        atlas = copy.copy(atlas).set_params(device=device)
    denominator = Denominator.from_names(
        build_populations(atlas),
        list(map(str, np.ravel(parent))),
        list(map(str, np.ravel(ignore))),
        get_parent_names(atlas._pipeline.filters),
    )
    with tempfile.TemporaryDirectory(prefix="somscape-") as directory:
        aggregator = SummaryAggregator(atlas, source, Path(directory), n_jobs, project_all=False)
        study = aggregator.summarize(source)
    result = ComparisonResult(
        study,
        Design(names, study.n_assigned > 1, variables, reference) if has_design else None,
        random_state,
        atlas,
        test=test,
        denominator=denominator,
    )
    for note in result.notes:
        logging.getLogger("somscape").warning(note)
    return result


def _get_adjusted_batches(source: Dataset) -> list[str] | str | None:
    """Return the corrected batches that samples share, along with their correction's error."""
    if source.batches is None or (labels := source.batches.labels).offsets is not None:
        return None
    if not 1 < len(labels.names) < len(labels.codes):
        return None
    return labels.request or [labels.names[code] for code in labels.codes]


def _name_covariates(
    covariates: Mapping[str, SampleValues] | pd.DataFrame | SampleValues | str | None,
    samples: Sequence[str],
    sheet_columns: Sequence[str],
) -> dict[str, SampleValues | str]:
    """Tell a collection of covariates from the values of a single one."""
    if covariates is None:
        return {}
    if isinstance(covariates, str):
        return {covariates: covariates}
    if isinstance(covariates, Mapping):
        is_collection = not set(map(str, covariates)) >= set(samples)
    else:
        is_collection = np.asarray(covariates).ndim == 2
    if is_collection and hasattr(covariates, "items"):
        return {str(name): values for name, values in covariates.items()}
    if is_collection:
        return {f"covariate {j}": column for j, column in enumerate(np.asarray(covariates).T)}
    is_sequence = np.asarray(covariates).ndim == 1
    if is_sequence and (not len(covariates) or (sheet_columns and len(covariates) != len(samples))):
        return {str(name): str(name) for name in covariates}
    return {"covariate": covariates}
