"""How each cluster of a weighted sample differs from its other rows."""

from collections.abc import Mapping, Sequence

import numpy as np

from somscape.estimators.atlas.description import CategoryContrast, ColumnContrast

_MAX_COLUMNS, _MAX_CATEGORIES = 4, 3
#: The fraction of pairs of a member and another row that a column must order alike (its AUC).
_MIN_AUC = 0.7
_MAX_RANKED_COLUMNS = 128  #: Of more, only those with a large difference in means are ranked.
_MIN_FRACTION_DIFFERENCE, _MIN_CATEGORY_ROWS, _MIN_Z_SCORE = 0.1, 5, 4.0


def contrast_columns(
    values: np.ndarray,
    titles: Sequence[str],
    clusters: np.ndarray,
    weights: np.ndarray,
    n_clusters: int,
) -> list[list[ColumnContrast]]:
    """Return the columns that best separate each cluster, by their AUC. Missing values are skipped.

    Requires: `weights` is equal within each cluster.
    """
    columns = _select_candidates(values, clusters)
    strengths = np.zeros((n_clusters, len(columns)))
    sorted_columns = []
    for index, column in enumerate(np.ascontiguousarray(values[:, columns].T)):
        finite = np.flatnonzero(np.isfinite(column))
        order = finite[np.argsort(column[finite])]
        sorted_columns.append((column[order].astype(np.float64), order))
        if len(order):
            auc = _compute_auc(column[order], clusters[order], weights[order], n_clusters)
            strengths[:, index] = np.maximum(auc, 1 - auc)
    contrasts: list[list[ColumnContrast]] = [[] for _ in range(n_clusters)]
    for cluster, row in enumerate(strengths.round(9)):  # Ties must not depend on rounding errors.
        for index in np.argsort(-row, kind="stable")[:_MAX_COLUMNS]:
            if row[index] >= _MIN_AUC:
                column, order = sorted_columns[index]
                is_member = clusters[order] == cluster
                groups = [(column[mask], weights[order[mask]]) for mask in (is_member, ~is_member)]
                value, other = (_compute_sorted_median(*group) for group in groups)
                if is_mean := value == other:
                    value, other = (float(np.average(x, weights=w)) for x, w in groups)
                title = titles[columns[index]]
                contrasts[cluster].append(ColumnContrast(title, value, other, is_mean))
    return contrasts


def _select_candidates(values: np.ndarray, clusters: np.ndarray) -> np.ndarray:
    if values.shape[1] <= _MAX_RANKED_COLUMNS:
        return np.arange(values.shape[1])
    values = np.nan_to_num(values, nan=0, posinf=0, neginf=0)
    means, deviations = values.mean(axis=0, dtype=float), values.std(axis=0, dtype=float)
    cluster_means = [values[clusters == c].mean(axis=0, dtype=float) for c in np.unique(clusters)]
    differences = np.abs(cluster_means - means) / np.where(deviations > 0, deviations, np.inf)
    return np.unique(np.argsort(-differences, kind="stable")[:, : 3 * _MAX_COLUMNS])


def _compute_auc(
    sorted_values: np.ndarray, clusters: np.ndarray, weights: np.ndarray, n_clusters: int
) -> np.ndarray:
    """Return the probability that a row of each cluster exceeds another row; a tie counts half."""
    tie_groups = np.r_[0, np.cumsum(sorted_values[1:] != sorted_values[:-1])]
    tie_weights = np.bincount(tie_groups, weights)
    midranks = (tie_weights.cumsum() - tie_weights / 2)[tie_groups]
    sizes = np.bincount(clusters, weights, n_clusters)
    wins = np.bincount(clusters, weights * midranks, n_clusters) - sizes**2 / 2
    pair_counts = sizes * (sizes.sum() - sizes)
    return np.divide(wins, pair_counts, out=np.full(n_clusters, 0.5), where=pair_counts > 0)


def _compute_sorted_median(values: np.ndarray, weights: np.ndarray) -> float:
    cumulative = weights.cumsum()
    indices = np.searchsorted(cumulative, cumulative[-1] * np.array([0.5 - 1e-9, 0.5 + 1e-9]))
    return float((values[indices] / 2).sum())


def contrast_categories(
    columns: Mapping[str, Sequence[str]], clusters: np.ndarray, weights: np.ndarray, n_clusters: int
) -> list[list[CategoryContrast]]:
    """Return the values that are significantly more frequent in each cluster than elsewhere."""
    contrasts: list[list[CategoryContrast]] = [[] for _ in range(n_clusters)]
    row_counts = np.bincount(clusters, minlength=n_clusters)[:, None]
    sizes = np.bincount(clusters, weights, n_clusters)[:, None]
    if np.count_nonzero(row_counts) < 2:
        return contrasts
    for name, cells in columns.items():
        codes_by_value = {value: code for code, value in enumerate(sorted(set(cells)))}
        values, codes = list(codes_by_value), np.array([codes_by_value[cell] for cell in cells])
        shape, indices = (n_clusters, len(values)), clusters * len(values) + codes
        counts = np.bincount(indices, minlength=n_clusters * len(values)).reshape(shape)
        fractions = counts / np.maximum(row_counts, 1)
        totals = np.bincount(codes, weights)
        others = np.maximum(totals - fractions * sizes, 0) / (sizes.sum() - sizes)
        pooled = counts.sum(axis=0) / len(cells)
        inverse_counts = 1 / np.maximum(row_counts, 1) + 1 / (len(cells) - row_counts)
        errors = np.sqrt(pooled * (1 - pooled) * inverse_counts)
        thresholds = np.maximum(_MIN_Z_SCORE * errors, _MIN_FRACTION_DIFFERENCE)
        is_enriched = (fractions - others >= thresholds) & (counts >= _MIN_CATEGORY_ROWS)
        for cluster, code in np.argwhere(is_enriched):
            fraction, other = float(fractions[cluster, code]), float(others[cluster, code])
            contrasts[cluster].append(
                CategoryContrast(name, values[code] or "(empty)", fraction, other)
            )
    return [
        sorted(items, key=lambda item: item.other_fraction - item.fraction)[:_MAX_CATEGORIES]
        for items in contrasts
    ]
