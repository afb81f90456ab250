"""The viewer's static files, which the server and the widget both send unchanged."""

import functools
from importlib.resources import files


@functools.cache
def load_static_files() -> dict[str, str]:
    """Return the text of each file, by name."""
    entries = (files("somscape.explorer") / "static").iterdir()
    return {
        entry.name: entry.read_text(encoding="utf-8")
        for entry in entries
        if entry.name.endswith((".html", ".js", ".css", ".svg"))
    }
