"""The requests that a client may make of a session."""

from somscape.explorer.commands import editing, files, gating, naming, viewing
from somscape.explorer.commands.registry import run_command

__all__ = ["editing", "files", "gating", "naming", "run_command", "viewing"]
