"""Printing scores as Markdown."""

from collections.abc import Iterable, Sequence

import numpy as np


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print(f"\n| {' | '.join(headers)} |\n{'|---' * len(headers)}|")
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)


def format_scores(scores: Iterable[float], digits: int = 2) -> str:
    return " / ".join(f"{score:.{digits}f}".replace("0.", ".") for score in scores)


def print_scores(scores: dict[str, dict[str, np.ndarray]], digits: int = 2) -> None:
    """Print scores by set and method, and each method's mean."""
    if not scores:
        return
    methods = list(next(iter(scores.values())))
    rows = [[name, *(format_scores(s, digits) for s in by.values())] for name, by in scores.items()]
    means = (np.mean([by[method] for by in scores.values()], axis=0) for method in methods)
    print_table(
        ["Set", *methods], [*rows, ["**Mean**", *(f"**{format_scores(m, 3)}**" for m in means)]]
    )
