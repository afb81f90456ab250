"""The directories that an explorer was started on, outside which it reads and writes nothing."""

import itertools
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from somscape._base.atomic import write_atomically
from somscape._base.errors import InputError
from somscape.explorer.settings import Json
from somscape.io.formats import SUFFIXES
from somscape.workflows.output_directory import has_results, read_manifest

ATLAS_SUFFIX = ".somscape"


class PathSandbox:
    """Validates the paths that a client names.

    Attributes
    ----------
    output_directory : where new files go. By default it is a subdirectory of the first root, so
        that no later run on that root reads an exported table as a sample.
    """

    def __init__(self, roots: Iterable[Path], output: Path | None = None) -> None:
        roots = [*roots, output] if output else roots
        self.roots = list(dict.fromkeys(root.resolve() for root in roots))
        self.output_directory = output.resolve() if output else self.roots[0] / "somscape-exports"

    def _is_allowed(self, path: Path) -> bool:
        return any(Path(os.path.realpath(path)).is_relative_to(root) for root in self.roots)

    def require_existing(self, path: str) -> Path:
        """Return a path that exists, and is inside a root once symbolic links are resolved."""
        if "\0" in path or not self._is_allowed(self.roots[0] / path):
            raise InputError(f"{path} is outside the folders that the explorer was started on.")
        if not (self.roots[0] / path).exists():
            raise InputError(f"{path}: no such file or folder.")
        return self.roots[0] / path

    def list_directory(self, directory: str | None) -> Json:
        """Return the files in `directory` that can be opened, and the directories to go to."""
        current = self.require_existing(directory or "").resolve()
        paths = sorted(
            (path for path in current.iterdir() if path.name[0] != "." and self._is_allowed(path)),
            key=lambda path: path.name.casefold(),
        )
        if current in self.roots:
            directories = [(str(root), root) for root in self.roots if root != current]
        else:
            directories = [("..", current.parent)]
        directories += [(path.name, path) for path in paths if path.is_dir()]
        result_tables = _list_result_tables(current)
        return {
            "directory": str(current),
            "directories": [{"name": name, "path": str(path)} for name, path in directories],
            "files": [
                {"name": path.name, "path": str(path), "bytes": path.stat().st_size}
                for path in paths
                if path.name.lower().endswith((*SUFFIXES, ATLAS_SUFFIX))
                and path.is_file()
                and path.name not in result_tables
            ],
        }

    def find_free_name(self, stem: str, suffix: str = "") -> str:
        names = (f"{stem}-{n}{suffix}" if n > 1 else stem + suffix for n in itertools.count(1))
        return next(name for name in names if not os.path.lexists(self.output_directory / name))

    def require_new(self, name: str) -> Path:
        """Return the path for a new file or directory, refusing one that exists."""
        if not name.strip(". ") or not name.isprintable() or any(c in name for c in "/\\:"):
            raise InputError(f"{name!r} is not a plain file name. Leave out any folder.")
        if not self._is_allowed(self.output_directory):
            raise InputError(f"{self.output_directory} leads outside the explorer's folders.")
        self.output_directory.mkdir(exist_ok=True)
        if os.path.lexists(self.output_directory / name):
            raise InputError(f"{name} exists already. Choose another name.")
        return self.output_directory / name

    @contextmanager
    def create_file(self, name: str) -> Iterator[Path]:
        """Yield a temporary path, which becomes the new file `name` if the block succeeds."""
        with write_atomically(self.require_new(name)) as temporary_path:
            yield temporary_path
            self.require_new(name)  # Another process may have created it meanwhile.


def _list_result_tables(directory: Path) -> set[str]:
    """Return the names of a run's summary tables, which are not data."""
    if not has_results(directory):
        return set()
    return {name for name in read_manifest(directory).outputs if not name.endswith(ATLAS_SUFFIX)}
