"""Removing the exact copies of rows that a join or a repeated export leaves in a table."""

import numpy as np

_SCREENING_ROWS = 2**14
#: A row is a discrete value if independent columns would produce this many copies of it.
_MIN_EXPECTED_COPIES = 0.1
#: A row with this many times the median multiplicity is a mode of the data, such as all zeros.
_MODE_RATIO = 10


def drop_repeated_rows(rows: np.ndarray) -> np.ndarray:
    """Return finite `rows` in order, without the copies that chance does not explain.

    Copies make a held-out row equal to a training row, and every row a dense cluster. In discrete
    data they are part of the distribution, and are retained.
    """
    head = _hash_rows(rows[:_SCREENING_ROWS])
    if len(np.unique(head)) == len(head):
        return rows
    _, first, inverse, counts = np.unique(_hash_rows(rows), True, True, True)
    is_artifact = (counts > 1) & (counts <= _MODE_RATIO * np.median(counts))
    is_artifact &= ~_is_discrete(rows[first])
    is_retained = ~is_artifact[inverse]
    is_retained[first] = True
    return rows[is_retained]


def _hash_rows(rows: np.ndarray) -> np.ndarray:
    words = np.ascontiguousarray(rows).view(np.uint32)
    multipliers = np.random.default_rng(0).integers(2**64, size=words.shape[1], dtype=np.uint64)
    return np.einsum("ij,j->i", words, multipliers | 1)


def _is_discrete(distinct_rows: np.ndarray) -> np.ndarray:
    """Tell for each row whether the frequencies of its columns' values explain copies of it."""
    row_count, column_count = distinct_rows.shape
    if column_count == 1 and row_count > 100:  # One column is discrete if it is on a lattice.
        gaps = np.diff(np.sort(distinct_rows[:, 0]))
        return np.full(row_count, np.median(gaps) < 10 * gaps.min())
    expected_copies = np.full(row_count, float(row_count))
    for column in distinct_rows.T:
        _, inverse, counts = np.unique(column, return_inverse=True, return_counts=True)
        expected_copies *= counts[inverse] / row_count
        if expected_copies.max() < _MIN_EXPECTED_COPIES:
            break
    return expected_copies >= _MIN_EXPECTED_COPIES
