"""Registering commands, and running them with validated arguments.

A command that fails leaves the session unchanged. A result's "notice" is shown to the user.
"""

from collections.abc import Callable
from typing import Annotated

from pydantic import ConfigDict, Field, validate_call

from somscape._base.errors import InputError
from somscape._base.validation import MAX_LANDMARKS
from somscape.explorer.session import Session
from somscape.explorer.settings import STRICT, Json

Index = Annotated[int, Field(ge=0, lt=2**31)]
Indices = Annotated[list[Index], Field(max_length=2 * MAX_LANDMARKS)]
Ids = Annotated[list[Index], Field(min_length=1, max_length=MAX_LANDMARKS)]
Count = Annotated[int, Field(ge=1, le=MAX_LANDMARKS)]
Name = Annotated[str, Field(max_length=200)]

type Command = Callable[..., Json | None]

_commands: dict[str, Command] = {}
_positional_commands: set[str] = set()


def command[Function: Command](function: Function) -> Function:
    config = STRICT | ConfigDict(arbitrary_types_allowed=True)
    _commands[function.__name__] = validate_call(config=config)(function)
    return function


def positional_command[Function: Command](function: Function) -> Function:
    """Register a command whose arguments are indices into lists of one state version."""
    _positional_commands.add(function.__name__)
    return command(function)


def run_command(
    session: Session, name: object, values: Json, version: object = None
) -> Json | None:
    """Run a command, unless the state `version` that it was made for is too old for it."""
    if not isinstance(name, str) or name not in _commands:
        raise InputError("Bad request: it must be a JSON object with a known type.")
    if isinstance(version, int):
        if version < session.workspace_version:
            return None
        if name in _positional_commands and version != session.version:
            return {"notice": "The list changed just before that click. Click again."}
    result = _commands[name](session, **values)
    session.workspace.update_clusters()
    return result
