"""The on-disk cache of compiled kernels."""

import contextlib
import functools
import hashlib
import os
import pickle
import re
import sys
from collections.abc import Callable
from pathlib import Path

import llvmlite
import numba
import platformdirs
from numba.core import caching
from numba.core.registry import cpu_target

_IMPORT = re.compile(rb"^from somscape\._compute\.([\w.]+) import", re.MULTILINE)


def get_cache_directory() -> Path:
    """Return the user's cache directory, which is writable even if the installation is not."""
    return Path(os.environ.get("SOMSCAPE_CACHE_DIR") or platformdirs.user_cache_dir("somscape"))


@functools.cache
def compute_fingerprint(source: Path) -> str:
    """Hash what determines a module's machine code: its source, its imports and the compiler."""
    digest = hashlib.sha256()
    target = cpu_target.target_context.codegen().magic_tuple()
    digest.update(repr((sys.version, numba.__version__, llvmlite.__version__, target)).encode())
    digest.update(repr([getattr(numba.config, name) for name in ("OPT", "BOUNDSCHECK")]).encode())
    files = [source]
    for file in files:  # The list grows as imports are found.
        text = file.read_bytes()
        digest.update(text)
        for module in _IMPORT.findall(text):
            imported = Path(__file__).parent / f"{module.decode().replace('.', '/')}.py"
            if imported not in files:
                files.append(imported)
    return digest.hexdigest()[:20]


class _Locator(caching._CacheLocator):
    def __init__(self, function: Callable[..., object], source: str) -> None:
        self._function, self._source = function, Path(source)

    @classmethod
    def from_function(cls, py_func: Callable[..., object], py_file: str) -> _Locator:
        return cls(py_func, py_file)

    def get_cache_path(self) -> str:
        return str(
            get_cache_directory() / f"{self._source.stem}-{compute_fingerprint(self._source)}"
        )

    def get_source_stamp(self) -> str:
        return compute_fingerprint(self._source)

    def get_disambiguator(self) -> str:
        return str(self._function.__code__.co_firstlineno)


class _Storage(caching.CompileResultCacheImpl):
    _locator_classes = [_Locator]  # noqa: RUF012


class KernelCache(caching.FunctionCache):
    """Numba's cache, keyed on `compute_fingerprint`. An unusable cache causes a compilation."""

    _impl_class = _Storage

    def __init__(self, function: Callable[..., object], on_miss: Callable[[], None]) -> None:
        super().__init__(function)
        self._on_miss = on_miss

    def load_overload(self, sig: object, target_context: object) -> object:
        try:
            # The public method also refreshes Numba's registries, which takes 0.25 s and which
            # only a compilation needs.
            compiled = self._load_overload(sig, target_context)
        except OSError, EOFError, pickle.UnpicklingError:
            compiled = None
            with contextlib.suppress(OSError):
                self.flush()
        if compiled is None:
            self._on_miss()
        return compiled

    def save_overload(self, sig: object, data: object) -> None:
        with contextlib.suppress(OSError):
            super().save_overload(sig, data)
