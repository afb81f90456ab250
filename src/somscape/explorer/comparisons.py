"""The effects that `somscape compare` found, for coloring the rows of each tested population."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from somscape._base.errors import InputError
from somscape.estimators.atlas.estimator import Atlas
from somscape.explorer.groups import Groups
from somscape.workflows.compare import load_comparisons
from somscape.workflows.loading import load_atlas


class Measure(NamedTuple):
    """One measure under one contrast. `effect` and `q` are by population, and NaN if untested."""

    unit: str
    effect: np.ndarray
    q: np.ndarray


class ComparisonResults:
    """A results directory's comparisons.

    Attributes
    ----------
    measures : by a label that names the measure and the contrast.
    codes : each row's population in the directory's atlas, which may differ from the edited one.
    """

    def __init__(
        self, directory: Path, assign_groups: Callable[[Atlas], tuple[Groups, np.ndarray]]
    ) -> None:
        self.measures: dict[str, Measure] = {}
        for name, comparison in load_comparisons(directory).items():
            effects, design = comparison.effects, comparison.design
            if effects is None or design is None:
                continue
            populations = comparison.study.populations
            for contrast, measure in sorted(
                set(zip(effects.contrast, effects.measure, strict=True))
            ):
                unit = "Difference of medians" if measure else "log2 ratio of abundances"
                label = f"{comparison.measure_names[measure]}: {design.contrasts[contrast]}"
                if design.trend is None:
                    label += f" vs {design.groups.levels[0]}"
                else:
                    unit += f", per unit of {design.title}"
                is_selected = (effects.contrast == contrast) & (effects.measure == measure)
                values = np.full((2, len(populations)), np.nan)
                values[:, effects.population[is_selected]] = (
                    effects.effect[is_selected],
                    effects.q[is_selected],
                )
                self.measures[label + f" ({name})" * bool(name)] = Measure(unit, *values)
        if not self.measures:
            raise InputError(
                f"There is no comparison yet. Run: somscape compare {directory} --group COLUMN"
            )
        groups, codes = assign_groups(load_atlas(directory))
        keys = [
            name or clusters[0]
            for name, clusters in zip(populations.names, populations.clusters, strict=True)
        ]
        indices = {key: index for index, key in enumerate(keys)}
        lookup = [
            indices.get(name or c[0], -1)
            for name, c in zip(groups.names, groups.clusters, strict=True)
        ]
        self.codes = np.array([*lookup, -1], np.int32)[codes]
