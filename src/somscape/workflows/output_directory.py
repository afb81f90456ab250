"""The results directory, which changes atomically."""

import errno
import json
import shutil
import signal
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from somscape._base.errors import InputError
from somscape.workflows.manifest import MANIFEST_NAME, RunManifest, compute_checksum, is_output_name

_WORK_DIRECTORY = ".somscape-partial"
_DISK_FULL_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def has_results(directory: Path) -> bool:
    """Tell whether `directory` holds results, after restoring those that a killed run had moved."""
    if (directory / _WORK_DIRECTORY / "old").is_dir():
        with open_staging(directory):
            pass
    return (directory / MANIFEST_NAME).is_file()


def read_manifest(directory: Path) -> RunManifest:
    if not has_results(directory):
        raise InputError(
            f"{directory} is not a results folder: it has no {MANIFEST_NAME}. Give the folder that "
            "`somscape map -o` or `somscape apply -o` wrote."
        )
    manifest = RunManifest.read(directory / MANIFEST_NAME)
    if manifest.command == "qc":
        raise InputError(f"{directory} holds only quality flags. Run `somscape map` for an atlas.")
    return manifest


class Staging:
    """New results, collected in a hidden directory until `publish` moves them into place.

    Attributes
    ----------
    previous : the manifest of the results that the directory holds now, if any.
    temporary_directory : for working files, on the same file system.
    """

    def __init__(self, directory: Path, inputs: Iterable[Path]) -> None:
        self.directory = directory
        self._new, self._old, self.temporary_directory = (
            directory / _WORK_DIRECTORY / name for name in ("new", "old", "scratch")
        )
        self._journal = self.temporary_directory / "arriving"
        self._names: list[str] = []
        self._input_ids = {_get_file_id(path) for path in inputs if path.exists()}
        if self._old.exists():  # A run was killed while it published.
            self._roll_back()
        for subdirectory in (self._new, self.temporary_directory):
            shutil.rmtree(subdirectory, ignore_errors=True)
            subdirectory.mkdir()
        manifest_path = directory / MANIFEST_NAME
        self.previous = RunManifest.read(manifest_path) if manifest_path.exists() else None
        self._previous_names = set(self.previous.outputs if self.previous else ())
        for name, checksum in self.previous.editable_outputs.items() if self.previous else ():
            path = directory / name
            if path.is_file() and (
                _get_file_id(path) in self._input_ids or compute_checksum(path) != checksum
            ):
                self._previous_names.discard(name)

    def find_available_name(self, name: str) -> str:
        """Return `name`, or "stem_2.suffix" and so on if it belongs to a file of the user's."""
        path, number = Path(name), 1
        while (self.directory / name).exists() and name not in self._previous_names:
            number += 1
            name = f"{path.stem}_{number}{path.suffix}"
        return name

    def check_targets(self, names: Iterable[str]) -> None:
        """Refuse now what `publish` could only write by destroying an input or a user's file."""
        for name in [*sorted(self._previous_names), *names]:
            target = self.directory / name
            if target.exists() and _get_file_id(target) in self._input_ids:
                raise InputError(
                    f"{target} is an input, and the results would replace it. Use a copy of it, "
                    "or another folder for the results."
                )
            if target.is_dir() or (target.exists() and name not in self._previous_names):
                raise InputError(
                    f"{target} is not a result of an earlier run, and the results would replace "
                    "it. Move it, or choose another folder with -o."
                )
            if target.parent.exists() and not target.parent.is_dir():
                raise InputError(f"{target.parent} is a file. Move it, or choose another folder.")

    def add_output(self, name: str) -> Path:
        """Register the result `name`, and return the path at which to write it."""
        if name not in self._names:
            self._names.append(name)
        path = self._new / name
        path.parent.mkdir(exist_ok=True)
        return path

    def publish(self, manifest: RunManifest, retained: Iterable[str] = ()) -> None:
        """Write run.json, and replace the previous results, except `retained`, with the new."""
        self.check_targets(self._names)
        retained = set(retained) - {*self._names, MANIFEST_NAME}
        manifest_path = self.add_output(MANIFEST_NAME)
        manifest.outputs = sorted({*self._names, *retained})
        manifest.write(manifest_path)
        # run.json is removed first and added last, so it never describes a mixture of two runs.
        removed = [MANIFEST_NAME, *sorted(self._previous_names - retained - {MANIFEST_NAME})]
        with _defer_signals():
            self._old.mkdir()
            try:
                for name in removed:
                    if (self.directory / name).exists():
                        _move_file(self.directory / name, self._old / name)
                self._journal.write_text(json.dumps(self._names), encoding="utf-8")
                for name in self._names:
                    _move_file(self._new / name, self.directory / name)
            except OSError:
                self._roll_back()
                raise
            self._old.rename(self.temporary_directory / "replaced")

    def _roll_back(self) -> None:
        with suppress(FileNotFoundError, ValueError):
            added = json.loads(self._journal.read_text(encoding="utf-8"))
            for name in filter(is_output_name, added):
                if not (self._new / name).exists():
                    _move_file(self.directory / name, self._new / name)
            self._journal.unlink()
        for path in [path for path in self._old.rglob("*") if not path.is_dir()]:
            _move_file(path, self.directory / path.relative_to(self._old))
        shutil.rmtree(self._old)


@contextmanager
def open_staging(directory: Path, inputs: Iterable[Path] = ()) -> Iterator[Staging]:
    """Lock `directory` and collect new results. Unless they are published, it stays unchanged."""
    if directory.exists() and not directory.is_dir():
        raise InputError(f"{directory} is a file, but results go into a folder. Choose another.")
    directory, is_new = directory.resolve(), not directory.exists()
    work_directory = directory / _WORK_DIRECTORY
    work_directory.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(work_directory / "lock").acquire(blocking=False)
    except Timeout as error:
        raise InputError(f"Another somscape run is writing to {directory}. Wait for it.") from error
    try:
        with lock:
            try:
                yield Staging(directory, inputs)
            except OSError as error:
                if error.errno in _DISK_FULL_ERRORS and not error.filename:
                    error.filename = str(directory)  # A failed write names no file.
                raise
            finally:
                if not (work_directory / "old").exists():  # Else it holds results to restore.
                    with _defer_signals():
                        shutil.rmtree(work_directory, ignore_errors=True)
    finally:
        for path in (work_directory, directory) if is_new else (work_directory,):
            with suppress(OSError):
                path.rmdir()


def _get_file_id(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_dev, status.st_ino


def _move_file(source: Path, target: Path) -> None:
    target.parent.mkdir(exist_ok=True)
    source.replace(target)


@contextmanager
def _defer_signals() -> Iterator[None]:
    """Defer SIGINT and SIGTERM until the block ends."""
    if threading.current_thread() is not threading.main_thread():
        yield  # Only the main thread is ever interrupted.
        return
    received: list[int] = []
    handlers = {
        number: signal.signal(number, lambda number, _: received.append(number))
        for number in (signal.SIGINT, signal.SIGTERM)
    }
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        if received:
            signal.raise_signal(received[0])
