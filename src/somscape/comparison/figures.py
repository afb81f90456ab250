"""Choosing a figure by its name, for `Comparison.plot` and `somscape.plot`."""

from collections.abc import Sequence

from somscape._base.errors import InputError
from somscape.comparison.effect_plots import ComparisonPlots, draw_witness
from somscape.comparison.plots import StudyPlots, make_samples
from somscape.comparison.result import Comparison, Selection
from somscape.plotting.scene import Chart

STUDY_KINDS = "map", "markers", "heatmap", "densities", "abundance", "differential", "samples"
_COMPARISON_KINDS = "all", "distances", "witness", "effects", *STUDY_KINDS


def check_kind(kind: str, kinds: Sequence[str] = STUDY_KINDS) -> None:
    if kind not in kinds:
        raise InputError(f"kind must be one of {', '.join(kinds)}; got {kind!r}.")


def draw_study_chart(plots: StudyPlots, kind: str) -> Chart:
    """Draw one of `STUDY_KINDS`."""
    if isinstance(plots, ComparisonPlots) and kind in ("abundance", "differential"):
        return plots.draw_tested_abundance() if kind == "abundance" else plots.draw_differential()
    return {
        "map": plots.draw_map,
        "markers": plots.draw_markers,
        "heatmap": plots.draw_heatmap,
        "densities": plots.draw_densities,
        "abundance": plots.draw_abundance,
        "samples": plots.draw_samples,
    }[kind]()  # type: ignore[operator]


def draw_comparison_chart(
    comparison: Comparison,
    kind: str = "all",
    a: Selection | None = None,
    b: Selection | None = None,
) -> Chart:
    """See `Comparison.plot`."""
    check_kind(kind, _COMPARISON_KINDS)
    if (a is None) != (b is None):
        raise InputError("The witness compares two groups or samples: give both a and b.")
    sides = None if a is None or b is None else (a, b)
    if comparison.design is None and kind not in ("effects", "differential"):
        plots = StudyPlots(comparison.study, make_samples(comparison.study))
    else:
        plots = ComparisonPlots(comparison)
        if kind in ("all", "effects"):
            return plots.draw_overview(sides) if kind == "all" else plots.draw_effects()
    if kind == "witness":
        return Chart([draw_witness(plots, comparison, sides)])
    if kind in ("all", "distances", "samples"):
        chart = plots.draw_samples()
        return chart if kind == "all" else chart._replace(panels=[chart.panels[kind == "samples"]])
    return draw_study_chart(plots, kind)
