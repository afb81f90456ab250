"""Objects that outlive one task on a Dask worker, but not the run."""

from collections import deque

#: The temporary copies of the inputs that were used last, which the next tasks may need.
retained_copies: deque[object] = deque(maxlen=4)


def clear_worker_cache() -> None:
    retained_copies.clear()
