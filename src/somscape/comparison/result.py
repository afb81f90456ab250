"""The result of a comparison: distances between samples, the overall test and the effects."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from somscape._base.errors import InputError
from somscape._base.formatting import format_count, format_list
from somscape._base.validation import Seed, as_generator
from somscape._compute.blas import single_threaded_blas
from somscape._compute.linalg import compute_squared_distances
from somscape.centroid.features import LandmarkFeatures
from somscape.comparison.design import Design, sum_by_code
from somscape.comparison.effects import Effects, TestName, collect_values, estimate_effects
from somscape.comparison.permutation import (
    Permutations,
    compute_explained_fraction,
    compute_gram_matrix,
)
from somscape.comparison.populations import Denominator
from somscape.comparison.summary import StudySummary

if TYPE_CHECKING:
    import pandas as pd

    from somscape.estimators.atlas.estimator import Atlas

ABUNDANCE = "abundance"
#: A group, a sample or a list of samples.
type Selection = str | int | Sequence[str]


class Comparison:
    """Distances between samples and, given a design, the tests.

    Attributes
    ----------
    names : tuple of str
        The samples, in the order of every array here.
    distances, noise : ndarray of shape (n_samples, n_samples)
        The maximum mean discrepancy without its bias, and how much of it sampling alone gives.
    p_value : float or None
        For any difference between the groups, or any trend; None without either.
    abundance : DataFrame
        Rows by sample and cluster, or by population where the atlas names them.
    differential : DataFrame or None
        `cluster`, `measure`, each group's mean, `effect`, `p`, `q`, `ci_low`, `ci_high` and
        `n_samples`; the largest effect first. `effects` has the same as arrays.
    summary, notes : list of str
        The finding in words, and what limits it.
    method : str
        The design and the tests, for a methods section.
    atlas : Atlas
    """

    def __init__(
        self,
        study: StudySummary,
        design: Design | None = None,
        random_state: Seed = 0,
        atlas: Atlas | None = None,
        *,
        test: TestName = "model",
        denominator: Denominator | None = None,
    ) -> None:
        self.study, self.design, self.atlas, self.test = study, design, atlas, test
        self.names, self.distances, self.noise = tuple(study.samples), study.distances, study.noise
        self._denominator = denominator or Denominator.from_names(
            study.populations, ancestors=study.parents
        )
        self.denominator = self._denominator.description
        self.measure_names = [ABUNDANCE, *(study.columns.titles[j] for j in study.columns.tested)]
        self.p_value: float | None = None
        self.effects: Effects | None = None
        self.summary: list[str] = []
        self.notes: list[str] = []
        self.method = ""
        if design is not None:
            with single_threaded_blas():
                self._run_tests(design, as_generator(random_state))

    def __repr__(self) -> str:
        return " ".join([f"<Comparison of {len(self.names)} samples.", *self.summary]) + ">"

    @cached_property
    def values(self) -> np.ndarray:
        """Sample x population x measure, with the measures of `measure_names`; NaN if unused."""
        return collect_values(self.study, self._denominator)

    @property
    def abundance(self) -> pd.DataFrame:
        import pandas as pd

        populations = self.study.populations
        columns = populations.labels if any(populations.names) else range(len(populations))
        samples = pd.Index(self.names, name="sample")
        return pd.DataFrame(self.study.counts, samples, pd.Index(columns, name="cluster"))

    @cached_property
    def differential(self) -> pd.DataFrame | None:
        import pandas as pd

        return None if self.design is None else pd.DataFrame(self.make_differential_columns())

    def make_differential_columns(self) -> dict[str, np.ndarray]:
        effects, design, populations = self.effects, self.design, self.study.populations
        if effects is None or design is None:
            raise InputError("There are no effects without groups or a trend: pass one to compare.")
        columns = {"cluster": effects.population}
        if any(populations.names):
            columns["cluster"] = np.array(populations.keys)[effects.population]
            columns["population"] = np.array(populations.names)[effects.population]
        columns["measure"] = np.array(self.measure_names)[effects.measure]
        for level, means in zip(design.groups.levels, effects.means.T, strict=True):
            columns[f"mean_{level}"] = means
        if len(design.contrasts) > 1:
            columns["group"] = np.array(design.contrasts)[effects.contrast]
        names = "effect", "p", "q", "ci_low", "ci_high", "n_samples"
        return columns | {name: effects._asdict()[name] for name in names}

    def witness(self, a: Selection, b: Selection) -> np.ndarray:
        """Return, at each landmark of the atlas, how much denser `a` is than `b`.

        Each is a group, a sample or a list of samples; samples count alike whatever their size.
        With a trend, "high" and "low" are the samples above its mean and the others.
        """
        first, second = (self.study.densities[self._select_samples(side)] for side in (a, b))
        return first.mean(axis=0) - second.mean(axis=0)

    def get_witness_sides(self) -> tuple[str, str]:
        """Return the group that is farthest from the reference, and the reference."""
        if self.design is None:
            raise InputError("The witness needs groups: pass them to compare, or give a and b.")
        reference, *others = self._get_group_members()
        distances = [np.abs(self.witness(other, reference)).max() for other in others]
        return others[int(np.argmax(distances))], reference

    def _get_group_members(self) -> dict[str, np.ndarray]:
        if (design := self.design) is None:
            return {}
        if design.trend is not None:
            is_high = design.trend[design.members] > design.trend[design.members].mean()
            return {"low": design.members[~is_high], "high": design.members[is_high]}
        codes, levels = design.groups
        return {level: np.flatnonzero(codes == code) for code, level in enumerate(levels)}

    def _select_samples(self, selection: Selection) -> np.ndarray:
        groups = self._get_group_members()
        if np.ndim(selection) == 0 and str(selection) in groups:
            return groups[str(selection)]
        names = [str(name) for name in np.ravel(selection)]
        if not names or not set(names) <= set(self.names):
            known = format_list(list(dict.fromkeys([*groups, *self.names])), 12)
            raise InputError(f"{selection!r} is neither a group nor a sample. There are: {known}.")
        return np.array([self.names.index(name) for name in names])

    def _run_tests(self, design: Design, rng: np.random.Generator) -> None:
        self.notes += design.notes
        permutations = Permutations(design.model, rng)
        by_permutation = self.test == "permutation" and design.has_replicates
        if by_permutation:
            self._check_exchangeable(design)
        effects = self.effects = estimate_effects(
            self.study,
            self.values,
            design,
            self._denominator,
            permutations if by_permutation else None,
        )
        if not design.has_replicates:
            self._test_rows(design)
            return
        self.p_value = permutations.test_gram_matrix(*compute_unit_geometry(self.study, design))
        count = len(permutations.labels)
        scheme = f"all {count:,}" if permutations.is_exact else f"{count:,} random"
        scheme += f" permutations of {design.describe_units()}"
        scheme += f" within each {design.blocking}" if design.blocking else ""
        self.summary += [
            f"{design.describe_contrasts()}: {format_p_value(self.p_value)}, from {scheme}.",
            f"{(effects.q <= 0.05).sum():,} of {np.isfinite(effects.p).sum():,} measures "
            f"{'differ' if design.trend is None else 'change'} at a false-discovery rate of 5%.",
        ]
        if design.covariate_names:
            self.summary.append(f"Adjusted for {format_list(design.covariate_names)}.")
        if self.denominator != "all rows":
            self.summary.append(f"Abundances are relative to {self.denominator}.")
        if (minimum := permutations.compute_min_p_value()) > 0.05:
            limited = "no p-value" if by_permutation else "the overall p-value"
            self.notes.append(
                f"With so few samples {limited} can{'' if by_permutation else 'not'} be below "
                f"{minimum:.2g}, whatever the data."
                + ("" if by_permutation else " The tests of single measures have no such limit.")
            )
        if design.batches.levels:
            self._describe_batches(design)
        self.method = self._describe_method(design, scheme)

    def _check_exchangeable(self, design: Design) -> None:
        tested = design.model.tested
        if design.trend is not None or design.has_covariates or (tested != tested.round()).any():
            raise InputError(
                "The permutation test of single measures needs exchangeable samples: no trend, no "
                "covariate, and subjects that are all in one group each or are paired. Use the "
                'default test, "model".'
            )
        sizes = [np.median(self.study.n_assigned[i]) for i in self._get_group_members().values()]
        if max(sizes) > 2 * min(sizes):
            self.notes.append(
                f"The groups' samples differ in size ({min(sizes):,.0f} to {max(sizes):,.0f} "
                "rows), so they are not exchangeable and permutations give too many discoveries. "
                'The default test, "model", allows for that.'
            )

    def _test_rows(self, design: Design) -> None:
        """Test each sample's rows against the reference's, with Bonferroni's correction."""
        features = LandmarkFeatures(self.study.dictionary, self.study.gamma)
        samples = np.concatenate(list(self._get_group_members().values()))
        reference, *others = (self.study.centroids[i] for i in samples)
        smallest = min(features.rows_p_value(reference, other) for other in others)
        self.p_value = min(smallest * len(others), 1.0)
        self.summary.append(
            f"{design.describe_contrasts()}: {format_p_value(self.p_value)}, taking rows as "
            "independent."
        )
        self.notes.append(
            "With one sample in each group, only the rows can be tested. A small p-value says "
            "that these samples differ, as almost any two do, and not that their groups do. "
            "The effects come without p-values: those need several samples in a group."
        )
        self.method = (
            f"With one sample for each {design.title}, the samples' maximum mean discrepancy was "
            "tested with rows taken as independent, and effects are descriptive."
        )

    def _describe_batches(self, design: Design) -> None:
        members = design.members
        distances, batches = self.distances[np.ix_(members, members)], design.batches.codes[members]
        groups = np.zeros(len(self.names), int)
        for code, indices in enumerate(self._get_group_members().values()):
            groups[indices] = code
        (by_group, group_null), (by_batch, batch_null) = (
            compute_explained_fraction(distances, labels) for labels in (groups[members], batches)
        )
        fractions = f"{by_batch:z.0%} of the variation between samples, against {by_group:z.0%}"
        # More levels explain more by chance alone, so each fraction is taken beyond its null.
        if (1 - by_batch) * (1 - group_null) >= (1 - by_group) * (1 - batch_null):
            self.summary.append(
                f"The batch explains {fractions} for the group; chance alone would give "
                f"{batch_null:.0%} and {group_null:.0%}."
            )
        else:
            nearest = (distances + np.diag(np.full(len(members), np.inf))).argmin(axis=1)
            self.notes.append(
                f"The batch explains more than the group: {fractions}. For "
                f"{(batches[nearest] == batches).sum()} of {len(members)} samples, the nearest "
                "sample is in the same batch. The tests adjust for it. If it is biological, as a "
                "treatment is, give it as --covariate; if technical, it may have shaped the "
                "clusters too, unless map --batch corrected it."
            )

    def _describe_method(self, design: Design, scheme: str) -> str:
        contrasts = design.describe_contrasts() if design.trend is None else "a linear trend"
        sentences = [
            f"The effect of {design.title} was tested in {design.describe_samples()}: {contrasts}.",
            "The overall test was a PERMANOVA of the maximum mean discrepancies between samples, "
            f"weighted by inverse variance, with {scheme}.",
            f"In each population, the log2 abundance relative to {self.denominator} and the "
            f"medians of {format_count(len(self.measure_names) - 1, 'column')}",
        ]
        if self.test == "permutation":
            sentences.append(
                "were tested by the same permutations, which also gave the false-discovery rates,"
            )
        else:
            terms = [design.title, *filter(None, [design.blocking]), *design.covariate_names]
            sentences.append(
                f"were fitted by linear models with terms for {format_list(terms)}. Observations "
                "were weighted by the inverse of their sampling variance plus a between-sample "
                "variance, moderated across measures by empirical Bayes (Smyth 2004). Two-sided "
                "p-values from t statistics were adjusted by the Benjamini-Hochberg method,"
            )
        return " ".join([*sentences, "separately for abundances and medians."])


def compute_unit_geometry(study: StudySummary, design: Design) -> tuple[np.ndarray, np.ndarray]:
    """Return the Gram matrix of the units' kernel centroids, and their sampling variances."""
    members = design.members
    distances, noise = (m[np.ix_(members, members)] for m in (study.distances, study.noise))
    # Removing the bias truncates distances at 0, which affects small samples most, so restore it.
    gram_distances = np.hypot(distances, noise)
    if np.count_nonzero(distances == 0) > len(members):
        whitening = LandmarkFeatures(study.dictionary, study.gamma).whitening
        means = np.array([study.centroids[i].kernel_means for i in members]) @ whitening
        raw = np.sqrt(compute_squared_distances(means, means))
        gram_distances = np.where(distances == 0, raw, gram_distances)
    inverse_sizes = 1 / study.n_assigned[members]
    row_variance = np.sum(noise**2) / (2 * (len(members) - 1) * inverse_sizes.sum())
    units, unit_sizes = design.units, np.bincount(design.units)
    sums = sum_by_code(sum_by_code(compute_gram_matrix(gram_distances), units).T, units)
    variances = row_variance * np.bincount(units, inverse_sizes) / unit_sizes**2
    return sums / np.outer(unit_sizes, unit_sizes), variances


def format_p_value(p: float, letter: str = "p") -> str:
    return f"{letter} < 1e-16" if p < 1e-16 else f"{letter} = {p:.2g}"
