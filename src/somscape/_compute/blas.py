"""Limiting BLAS to one thread, so that its rounding does not depend on the number of cores."""

import functools
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from threadpoolctl import ThreadpoolController


class _BlasLimit:
    """A reference-counted thread limit that concurrent callers share."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.lock = threading.Lock()
        self.reference_count = 0
        self.restore = lambda: None


_limit = _BlasLimit()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_limit.reset)


@functools.cache
def _find_blas_libraries() -> ThreadpoolController:
    import scipy.linalg  # noqa: F401  SciPy bundles its own BLAS, which must be loaded first.

    return ThreadpoolController().select(user_api="blas")


@contextmanager
def single_threaded_blas() -> Iterator[None]:
    """Run BLAS on one thread within the block."""
    with _limit.lock:
        if not _limit.reference_count:
            _limit.restore = _find_blas_libraries().limit(limits=1).restore_original_limits
        _limit.reference_count += 1
    try:
        yield
    finally:
        with _limit.lock:
            _limit.reference_count = max(_limit.reference_count - 1, 0)
            if not _limit.reference_count:
                _limit.restore()
