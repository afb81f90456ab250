"""What each cluster is: its distinctive columns, categories, keywords, and example rows."""

from collections.abc import Iterator
from typing import NamedTuple

from somscape.comparison.plots import MAX_POPULATIONS, describe_limit
from somscape.estimators.atlas.description import ClusterDescription
from somscape.plotting.palettes import format_hex_color, get_category_colors
from somscape.workflows.report.context import ReportContext, Section

_MAX_OUTLIERS = 12


class _Card(NamedTuple):
    number: int
    name: str
    color: str
    size: int
    description: ClusterDescription
    categories: list[str]
    unquoted_columns: list[str]  #: Those with an enriched value that the page may not show.


def build_sections(report: ReportContext) -> Iterator[Section]:
    study = report.study
    if (descriptions := study.descriptions) is None:
        return
    sizes, suggestions = study.cluster_counts.sum(axis=0), study.suggest_cluster_names()
    colors, named = get_category_colors(len(sizes)), descriptions.named_columns
    cards = [
        _Card(
            number,
            study.cluster_names[number] or suggestions[number],
            format_hex_color(colors[number]),
            int(sizes[number]),
            cluster,
            [str(category) for category in cluster.categories if category.column in named],
            list(dict.fromkeys(c.column for c in cluster.categories if c.column not in named)),
        )
        for number, cluster in enumerate(descriptions.clusters)
        if sizes[number]
    ]
    values = {
        "cards": cards[:MAX_POPULATIONS],
        "note": describe_limit(len(cards), MAX_POPULATIONS, "clusters"),
        "total": int(sizes.sum()),
        "text_column": descriptions.text_column,
    }
    yield Section("descriptions", "Clusters", "descriptions.html", values)
    outliers = [(card, row) for card in cards for row in card.description.outlier_rows]
    if descriptions.text_column and outliers:
        outliers = sorted(outliers, key=lambda pair: -pair[1].novelty)[:_MAX_OUTLIERS]
        yield Section("outliers", "Outliers", "outliers.html", values | {"outliers": outliers})
