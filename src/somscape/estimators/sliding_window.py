"""The latest rows of a stream, in constant memory."""

import numpy as np


class SlidingWindow:
    """Stores the last `capacity` rows contiguously, in order."""

    def __init__(self, capacity: int, n_columns: int) -> None:
        self.capacity = capacity
        self._buffer, self._stop = np.empty((0, n_columns), np.float32), 0

    def extend(self, rows: np.ndarray) -> None:
        if self._stop + len(rows) > len(self._buffer):
            rows = rows[-self.capacity :]
            retained = self.get_last(self.capacity - len(rows))
            buffer = np.empty((2 * (len(retained) + len(rows)), rows.shape[1]), np.float32)
            buffer[: len(retained)] = retained
            self._buffer, self._stop = buffer, len(retained)
        self._buffer[self._stop : self._stop + len(rows)] = rows
        self._stop += len(rows)

    def get_last(self, count: int | None = None) -> np.ndarray:
        """Return the last `count` rows, or all stored rows up to the capacity."""
        count = self.capacity if count is None else min(count, self.capacity)
        return self._buffer[max(self._stop - count, 0) : self._stop]

    def __getstate__(self) -> dict[str, object]:
        rows = self.get_last()
        return {"capacity": self.capacity, "_buffer": rows, "_stop": len(rows)}
