"""Input files: detecting changes, naming them in errors, and temporary copies."""

import errno
import os
import secrets
import tempfile
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path
from threading import Lock
from typing import TYPE_CHECKING
from urllib.parse import unquote

import numpy as np

from somscape._base.errors import InputError
from somscape._data.schema import Column, compute_chunk_offsets
from somscape._parallel.worker_cache import retained_copies

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True)
class InputFile:
    """A file as it was when it was opened."""

    path: Path
    size: int
    modified_ns: int

    @classmethod
    def from_path(cls, path: Path) -> InputFile:
        status = path.stat()
        return cls(path.absolute(), status.st_size, status.st_mtime_ns)

    @contextmanager
    def guard_read(self, *library_errors: type[Exception]) -> Iterator[None]:
        """Refuse a file that has changed, and turn read errors into `InputError`s that name it."""
        corruption_errors: tuple[type[Exception], ...] = (OSError, EOFError, *library_errors)
        try:
            if InputFile.from_path(self.path) != self:
                raise InputError("it changed after it was opened. Run again once it is complete.")
            yield
        except InputError as error:
            if str(error).startswith(str(self.path)):
                raise
            raise InputError(f"{self.path}: {error}") from None
        except UnicodeError as error:
            raise InputError(
                f"{self.path}: it cannot be decoded ({error}). Name its encoding with --encoding."
            ) from error
        except corruption_errors as error:
            if isinstance(error, OSError) and error.errno:
                raise InputError(f"{self.path}: cannot be read: {error}.") from error
            raise InputError(
                f"{self.path}: the file is corrupt, truncated or of another format: {error}"
            ) from error


@dataclass(frozen=True, kw_only=True)
class TableReader:
    """The base of every `SampleReader` for a file of tables."""

    file: InputFile
    format: str
    schema: tuple[Column, ...]
    n_rows: int
    label: str = ""
    notes: tuple[str, ...] = ()
    keywords: Mapping[str, str] = field(default_factory=dict)
    copy: TemporaryCopy | None = None

    @property
    def path(self) -> Path:
        return self.file.path

    def get_chunk_offsets(self) -> list[int]:
        return compute_chunk_offsets(self.n_rows, len(self.schema))

    def load_matrix(self, names: Sequence[str], n_jobs: int) -> np.ndarray | None:
        """Return all rows of `names`, if the format has a faster way than by chunk."""
        return None

    def get_row_labels(self) -> pd.Index | None:
        return None


def parse_partitions(path: Path) -> dict[str, str]:
    """Return the Hive partitions of a file: its innermost directories named KEY=VALUE."""
    names = list(takewhile(lambda name: "=" in name[1:], reversed(path.absolute().parent.parts)))
    pairs = [map(unquote, name.split("=", 1)) for name in reversed(names)]
    return {key: value.replace("__HIVE_DEFAULT_PARTITION__", "") for key, value in pairs}


class TemporaryCopy:
    """A copy of an input in a form that allows random access.

    Each process creates its own on first use, by `write(path)`, in the temporary directory. It is
    deleted when nothing refers to it.
    """

    def __init__(self, file: InputFile, write: Callable[[Path], None]) -> None:
        self._file, self._write, self._token = file, write, secrets.token_hex(8)
        self._state: _CopyState | None = None
        self._is_unpickled = False

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_state": None, "_is_unpickled": True}

    def get_path(self) -> Path:
        with _registry_lock:
            if self._state is None:
                self._state = _registry.setdefault(self._token, _CopyState())
                # On a worker, no reader outlives its task.
                if self._is_unpickled and self._state not in retained_copies:
                    retained_copies.append(self._state)
        with self._state.lock:
            if self._state.path is None:
                self._state.path = self._create_file()
        return self._state.path

    def _create_file(self) -> Path:
        handle, name = tempfile.mkstemp(prefix="somscape-")
        os.close(handle)
        path = Path(name)
        weakref.finalize(self._state, _remove_file, path, os.getpid())
        try:
            with self._file.guard_read(ValueError, KeyError):
                self._write(path)
        except InputError as error:
            if isinstance(error.__cause__, OSError) and error.__cause__.errno == errno.ENOSPC:
                raise InputError(
                    f"{self._file.path}: {path.parent} has no space for its temporary copy. Set "
                    "TMPDIR to a directory on a larger disk."
                ) from error
            raise
        return path


@dataclass(eq=False)
class _CopyState:
    lock: Lock = field(default_factory=Lock)
    path: Path | None = None


_registry: weakref.WeakValueDictionary[str, _CopyState] = weakref.WeakValueDictionary()
_registry_lock = Lock()


def _remove_file(path: Path, owner_pid: int) -> None:
    if os.getpid() == owner_pid:  # A forked child must not delete its parent's copies.
        with suppress(OSError):
            path.unlink()
