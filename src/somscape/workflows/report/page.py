"""Assembling the report from its sections."""

import base64
import io
import re
from collections.abc import Mapping, Sequence

import jinja2
from markupsafe import Markup

from somscape._base.formatting import format_count
from somscape.comparison.effect_plots import ComparisonPlots
from somscape.comparison.plots import StudyPlots
from somscape.comparison.result import Comparison
from somscape.plotting.export import render_svg
from somscape.plotting.names import format_number, format_percent
from somscape.plotting.scene import Scene, Text
from somscape.plotting.text import CJK_FONT
from somscape.workflows.manifest import RunManifest
from somscape.workflows.report import (
    abundance,
    batches,
    clusters,
    columns,
    descriptions,
    differences,
    distances,
    embedding,
    method,
    populations,
    quality,
    samples,
)
from somscape.workflows.report.context import ReportContext, Section

#: In the order of the page.
_SECTION_MODULES = (
    populations,
    embedding,
    differences,
    descriptions,
    clusters,
    abundance,
    columns,
    batches,
    samples,
    distances,
    quality,
    method,
)
_CJK_CHARACTER = re.compile(r"[\u1100-\u11ff\u2e80-\ud7af\uf900-\ufaff\uff00-\uffef]")


def render_report(
    manifest: RunManifest,
    plots: StudyPlots,
    comparisons: Mapping[str, Comparison],
) -> str:
    """Return the page. It names samples, but no directory, and quotes only named columns."""
    study, tested = (
        plots.study,
        {
            name: ComparisonPlots(comparison, n_jobs=plots.n_jobs)
            for name, comparison in comparisons.items()
        },
    )
    plots.columns = [j for j in plots.columns if not study.is_dimension[study.plot_columns[j]]]
    report = ReportContext(manifest, plots, tested)
    sections = [section for module in _SECTION_MODULES for section in module.build_sections(report)]
    counts = {
        "row": int((study.n_assigned + study.n_missing).sum()),  # Those that pass the filters.
        "sample": len(study.samples),
        plots.noun: study.columns.n_used,
        "population" if any(study.populations.names) else "cluster": len(study.populations),
    }
    return render_page(manifest.title, counts, manifest.warnings, sections, report)


def render_page(
    title: str,
    counts: Mapping[str, int],
    warnings: Sequence[str],
    sections: Sequence[Section],
    report: ReportContext | None = None,
) -> str:
    """Return a page in the report's style. `counts` is keyed by a noun in the singular."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, ""),
        autoescape=True,
        trim_blocks=True,
        undefined=jinja2.StrictUndefined,
        optimized=False,
    )
    environment.filters |= {
        "svg": _render_panel,
        "number": format_number,
        "percent": format_percent,
    }
    bodies = [
        environment.get_template(section.template).render(section.values, report=report)
        for section in sections
    ]
    return environment.get_template("page.html").render(
        title=title,
        warnings=warnings,
        counts=[format_count(count, noun).split(" ", 1) for noun, count in counts.items()],
        sections=list(zip(sections, bodies, strict=True)),
        font=_encode_font_subset(set(_CJK_CHARACTER.findall("".join([title, *warnings, *bodies])))),
    )


def _render_panel(scene: Scene, label: str = "") -> Markup:
    title = next((shape.text for shape in scene.shapes if isinstance(shape, Text)), "")
    return Markup(render_svg(scene, label or title))


def _encode_font_subset(characters: set[str]) -> str:
    """Return a base64 font with `characters`, since the reader may have no East Asian font."""
    if not characters:
        return ""
    from fontTools import subset

    options = subset.Options(layout_features=[], hinting=False)
    options.drop_tables += ["GSUB", "GPOS", "BASE", "VORG", "vhea", "vmtx"]
    subsetter, buffer = subset.Subsetter(options), io.BytesIO()
    subsetter.populate(text="".join(characters))
    with subset.load_font(CJK_FONT, options, dontLoadGlyphNames=True) as font:
        subsetter.subset(font)
        font.save(buffer)
    return base64.b64encode(buffer.getvalue()).decode()
