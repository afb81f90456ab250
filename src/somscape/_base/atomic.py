"""Writing a file so that it is either whole or untouched."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def write_atomically(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a temporary path beside `path`, which replaces it only if the block succeeds."""
    target = Path(path).resolve()
    temporary_path = target.with_name(f".{secrets.token_hex(6)}.partial{target.suffix}")
    try:
        yield temporary_path
        temporary_path.replace(target)
    except FileNotFoundError as error:
        if error.filename == str(temporary_path):
            error.filename = os.fspath(path)
        raise
    finally:
        temporary_path.unlink(missing_ok=True)
