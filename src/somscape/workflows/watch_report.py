"""The report of `watch`: the drift level over time, and a table of the episodes."""

from html import escape
from pathlib import Path

from somscape._base.atomic import write_atomically
from somscape._base.formatting import format_count
from somscape.plotting.export import render_svg, save_scene
from somscape.plotting.streams import draw_drift
from somscape.workflows.watcher import Watcher

_PAGE = """<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<title>{title}</title>
<style>
body {{ font: 15px/1.5 system-ui, sans-serif; color: #1f2933; max-width: 60em; margin: auto;
  padding: 1em; overflow-wrap: anywhere }}
svg {{ width: 100%; height: auto }}
table {{ border-collapse: collapse; width: 100% }}
th, td {{ text-align: left; vertical-align: top; padding: .3em .6em; border-top: 1px solid #ddd }}
th {{ white-space: nowrap }}
</style>
<h1>{title}</h1><p>{summary}</p>{figure}{table}</html>
"""
_TABLE_HEAD = "<table><tr><th>Start<th>End<th>Rows<th>Peak<th>Change at the peak"


def write_watch_report(path: Path, watcher: Watcher, source_name: str) -> None:
    """Write an HTML page, or only its figure if `path` has the suffix of an image."""
    stream, times = watcher.stream, watcher.state.episode_times
    scene = draw_drift(*stream.history.get_levels(stream.row_count), stream.episodes)

    def format_row(row: int | None) -> str:
        return "ongoing" if row is None else escape(str(times.get(str(row), f"row {row:,}")))

    table_rows = []
    for episode in reversed(stream.episodes):
        changes = [
            f"<b>{escape(name)}</b>: mean from {change['reference']:.5g} to "
            f"{change['observed']:.5g} ({change['shift']:+.1f} SD), spread ×{change['spread']:.1f}"
            for name, change in watcher.describe_changes(episode).items()
        ]
        table_rows.append(
            f"<tr><td>{format_row(episode.start)}<td>{format_row(episode.end)}"
            f"<td>{(episode.end or stream.row_count) - episode.start:,}<td>{episode.peak:.1f}"
            f"<td>{'<br>'.join(changes) or escape(', '.join(episode.columns))}"
        )
    summary = (
        f"{format_count(stream.row_count, 'row')}, {format_count(len(table_rows), 'episode')}."
    )
    if missing := stream.get_names(stream.is_missing):
        summary += f" Currently without values: {', '.join(missing)}."
    with write_atomically(path) as temporary_path:
        if path.suffix.lower() != ".html":
            save_scene(scene, temporary_path)
            return
        page = _PAGE.format(
            title=escape(f"Drift in {source_name}"),
            summary=escape(" ".join([summary, *stream.notes])),
            figure=render_svg(scene, "The drift level by row"),
            table=f"{_TABLE_HEAD}{''.join(table_rows)}</table>" if table_rows else "",
        )
        temporary_path.write_text(page, "utf-8")
