"""The names of a table's columns."""

from collections.abc import Iterable

#: The number of leading rows from which the types and roles of a table's columns are inferred.
HEAD_ROWS = 4096


def make_array_names(column_count: int, prefix: str = "x") -> list[str]:
    """Name the columns of a matrix as scikit-learn does."""
    return [f"{prefix}{index}" for index in range(column_count)]


def make_unique_names(names: Iterable[object]) -> list[str]:
    """Return `names` stripped of whitespace; blank and duplicate ones are named as in pandas."""
    result = [str(name).strip() or f"Unnamed: {index}" for index, name in enumerate(names)]
    used = set(result)
    if len(used) == len(result):
        return result
    duplicate_counts: dict[str, int] = {}
    for index, name in enumerate(result):
        if name not in duplicate_counts:
            duplicate_counts[name] = 0
            continue
        while result[index] in used:
            duplicate_counts[name] += 1
            result[index] = f"{name}.{duplicate_counts[name]}"
        used.add(result[index])
    return result
