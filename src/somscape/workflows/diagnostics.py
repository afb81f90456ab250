"""The warnings of a run, computed from its summary of all rows."""

import re
import shlex
from collections.abc import Iterable, Mapping

import numpy as np

from somscape._base.formatting import format_list, normalize_name
from somscape.comparison.summary import StudySummary
from somscape.estimators.novelty_scorer import select_leading_columns

_EXPECTED_NOVEL_FRACTION = 0.01
_MAX_NOVEL_FRACTION = 0.05
_MAX_LISTED_SAMPLES = 8
_BATCH_NAME = re.compile(
    r"(acquisition|staining|barcode|seq|sequencing)?(batch|day|plate|run)(id|no|nr|number|date)?"
)
_PERMUTATION_COUNT, _MIN_EXPLAINED_FRACTION = 200, 0.1


def collect_warnings(study: StudySummary) -> list[str]:
    return [
        *_describe_missing_rows(study),
        *_describe_empty_samples(study),
        *_describe_novel_samples(study),
        *_detect_sample_confounding(study),
    ]


def _describe_missing_rows(study: StudySummary) -> list[str]:
    missing_counts = study.n_missing
    if not missing_counts.any():
        return []
    entries = [
        f"{study.samples[i]} ({missing_counts[i]:,})" for i in np.flatnonzero(missing_counts)
    ]
    limit = ", and imputation needs over half of a row's values and no infinite one"
    suffix = "" if study.imputed_counts is None else limit
    return [
        f"{missing_counts.sum():,} of {study.n_rows.sum():,} rows have a missing or infinite value "
        f"in a chosen column{suffix}. They stay in the output with cluster -1: "
        f"{format_list(entries, _MAX_LISTED_SAMPLES)}."
    ]


def _describe_empty_samples(study: StudySummary) -> list[str]:
    indices = np.flatnonzero((study.n_rows > study.n_missing) & (study.n_assigned == 0))
    names = format_list([study.samples[i] for i in indices], _MAX_LISTED_SAMPLES)
    return [f"No row passes the row filters in {names}."] if len(indices) else []


def _describe_novel_samples(study: StudySummary) -> list[str]:
    expected = _EXPECTED_NOVEL_FRACTION * study.n_assigned
    fractions = study.n_novel / np.maximum(study.n_assigned, 1)
    is_significant = study.n_novel > expected + 5 * np.sqrt(expected) + 2
    flagged = np.flatnonzero((fractions > _MAX_NOVEL_FRACTION) & is_significant)
    flagged = flagged[np.argsort(-fractions[flagged], kind="stable")]
    lines = [
        f"{study.samples[i]} has many novel rows: {fractions[i]:.1%}, where 1% is usual. "
        f"They depart from the atlas most in {_format_leading_columns(study, i)}."
        for i in flagged[:_MAX_LISTED_SAMPLES]
    ]
    if remaining := [study.samples[i] for i in flagged[_MAX_LISTED_SAMPLES:]]:
        lines.append(
            f"These have many novel rows too: {format_list(remaining, _MAX_LISTED_SAMPLES)}."
        )
    return lines


def _format_leading_columns(study: StudySummary, sample: int) -> str:
    attributions = study.novelty_attributions[sample]
    titles = study.columns.feature_titles or study.columns.titles  # The fitted ones come first.
    labels = [f"{title} ({value:.0%})" for title, value in zip(titles, attributions, strict=False)]
    return ", ".join(select_leading_columns(attributions, labels))


def _detect_sample_confounding(study: StudySummary) -> list[str]:
    """Warn if the mutual information of cluster and sample exceeds half of its upper bound."""
    from scipy.special import entr

    fractions = study.fractions[study.n_assigned >= 10 * len(study.populations)]
    if len(fractions) < 2:
        return []
    entropy = entr(fractions.mean(axis=0)).sum()
    mutual_information = entropy - entr(fractions).sum(axis=1).mean()
    if mutual_information <= 0.5 * min(entropy, np.log(len(fractions))) + 1e-9:
        return []
    medians = study.medians[:, :, : study.columns.n_fitted]
    centers = np.einsum("sp,spc->sc", study.fractions, np.nan_to_num(medians))[study.n_assigned > 0]
    spreads = centers.std(axis=0) / study.columns.scales[: study.columns.n_fitted]
    leading = [study.columns.titles[j] for j in np.argsort(-spreads, kind="stable")[:3]]
    return [
        "The clusters largely follow the samples, which differ most in "
        f"{', '.join(leading)}. If that is technical, leave barcodes out with --exclude, "
        "and correct batches with map --batch COLUMN."
    ]


def detect_batch_effects(study: StudySummary, sheet: Mapping[str, list[str]]) -> list[str]:
    """Warn of each column that is named like a batch and explains the clusters' abundances."""
    warnings = []
    for header in [header for header in sheet if _BATCH_NAME.fullmatch(normalize_name(header))]:
        is_usable = (study.n_assigned > 1) & (np.array(sheet[header]) != "")
        factors = {
            name: np.unique(np.array(cells)[is_usable], return_inverse=True)[1]
            for name, cells in sheet.items()
        }
        if not 1 < len(set(codes := factors[header])) < len(codes):
            continue
        observed, null = _permute_batches(
            np.sqrt(study.fractions[is_usable]), codes, factors.values()
        )
        is_large = observed - null.mean() > _MIN_EXPLAINED_FRACTION
        if is_large and (null > observed + 1e-9).mean() <= 0.05:
            warnings.append(
                f"The sample sheet's column {header} explains {observed:.0%} of how the clusters "
                f"of similar samples differ, where chance gives {null.mean():.0%}. If that is "
                f"technical, run map again with --batch {shlex.quote(header)}."
            )
    return warnings


def _permute_batches(
    values: np.ndarray, batches: np.ndarray, factors: Iterable[np.ndarray]
) -> tuple[float, np.ndarray]:
    """Return the fraction of variance that `batches` explains, and its values under permutation.

    Both are within the levels of the factor that explains most, among those that cross the batches.
    """

    def subtract_means(X: np.ndarray, codes: np.ndarray) -> np.ndarray:
        members = np.eye(codes.max() + 1)[codes]
        return X - (members.T @ X / np.bincount(codes)[:, None])[codes]

    def sum_residuals(X: np.ndarray, codes: np.ndarray) -> float:
        return float((subtract_means(X, codes) ** 2).sum())

    crossing = [f for f in factors if len(set(zip(f, batches, strict=True))) >= 2 * len(set(f))]
    strata = min([np.zeros_like(batches), *crossing], key=lambda f: sum_residuals(values, f))
    values, rng = subtract_means(values, strata), np.random.default_rng(0)
    permutations = np.tile(batches, (_PERMUTATION_COUNT + 1, 1))
    for members in map(np.flatnonzero, np.unique(strata)[:, None] == strata):
        permutations[1:, members] = rng.permuted(permutations[1:, members], axis=1)
    residuals = np.array([sum_residuals(values, codes) for codes in permutations])
    fractions = 1 - residuals / ((values**2).sum() or 1)
    return fractions[0], fractions[1:]
