"""Optional dependencies."""

from importlib.util import find_spec

from somscape._base.errors import InputError


def require_extra(extra: str, module: str, purpose: str) -> None:
    if find_spec(module) is None:
        raise InputError(f'To use {purpose}, install the extra: pip install "somscape[{extra}]".')
