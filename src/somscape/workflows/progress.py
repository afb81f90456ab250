"""The stages of a run: the progress of each, and its duration."""

import time
from collections.abc import Callable

#: Receives a stage's title, the rows done, and the total row count if the stage has one.
type ProgressCallback = Callable[[str, int, int | None], None]

_TITLES = {
    "start": "Loading",
    "open": "Opening files",
    "fit": "Fitting the atlas",
    "rows": "Placing and writing rows",
    "summaries": "Finding medians and distances",
    "tables": "Writing tables",
    "quality": "Checking quality",
    "tests": "Testing groups",
    "map": "Drawing the map",
    "report": "Writing the report",
}


class ProgressTracker:
    """Times consecutive stages, and reports their progress."""

    def __init__(self, callback: ProgressCallback | None = None) -> None:
        self._callback = callback
        self._start_times: list[tuple[str, float]] = []

    def begin(self, stage: str, total: int | None = None) -> None:
        self._start_times.append((stage, time.perf_counter()))
        self._title, self._done, self._total = _TITLES[stage], 0, total
        self.advance(0)

    def advance(self, row_count: int) -> None:
        self._done += row_count
        if self._callback:
            self._callback(self._title, self._done, self._total)

    def get_durations(self) -> dict[str, float]:
        """Return the seconds of each stage so far."""
        end_times = [*(start for _, start in self._start_times[1:]), time.perf_counter()]
        pairs = zip(self._start_times, end_times, strict=True)
        return {stage: round(end - start, 3) for (stage, start), end in pairs}
