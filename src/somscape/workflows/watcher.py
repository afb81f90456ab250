"""Turning the preprocessed rows of a stream into novelty, drift and missing-column events."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from somscape._base.errors import InputError
from somscape._compute.cpu.mixing import normalize_rows
from somscape.estimators.drift_stream import (
    MAX_EXPLAINED_EPISODES,
    DriftStream,
    Episode,
)
from somscape.estimators.novelty_scorer import NoveltyScorer, select_leading_columns
from somscape.preprocessing.imputation import impute_rows
from somscape.workflows.stream_rows import StreamRows

type Event = dict[str, Any]
#: A row index, the event's type and its other fields.
type _RawEvent = tuple[int, str, Event]

_BLOCK_VALUES = 2**20
_WINDOWS_PER_SUMMARY = 10

_log = logging.getLogger("somscape")


@dataclass
class WatcherState:
    """What a `Watcher` saves, besides its detector."""

    summary: Event = field(default_factory=dict)  #: Of the novel rows that are not yet reported.
    episode_times: dict[str, Any] = field(default_factory=dict)  #: By start or end row, as text.
    #: Set in a state of format version 1, whose run reported every novel row.
    reports_all_novel: bool = False


@dataclass
class Watcher:
    """Finds events, which do not depend on how the rows are batched.

    An atlas or a novelty detector has a `model_scorer` but no reference rows. Each streamed
    row is then replaced by its landmark, and drift is a change in the landmarks' frequencies.
    """

    stream: DriftStream
    state: WatcherState
    model_scorer: NoveltyScorer | None = None
    normalize: bool = False
    rebaseline: int | None = None
    reports_all_novel: bool = False
    _last_location: Event = field(default_factory=dict)

    def __post_init__(self) -> None:
        minimum = self.stream.params.min_reference_rows
        if self.rebaseline is not None and self.rebaseline < minimum:
            raise InputError(f"--rebaseline takes at least {minimum} rows.")

    def find_events(self, rows: StreamRows) -> Iterator[Event]:
        stream, first_row = self.stream, self.stream.row_count
        matrix = normalize_rows(rows.matrix) if self.normalize else rows.matrix

        def locate_row(row: int) -> Event:
            time = rows.get_time(row - first_row)
            location = {"row": row, "line": rows.line_numbers[row - first_row]}
            return location if time is None else location | {"time": time}

        while (start := stream.row_count - first_row) < len(matrix):
            events = self._process_block(matrix[start : start + self._get_block_size()])
            for row, event_type, fields in sorted(events, key=lambda event: event[0]):
                event = {"event": event_type} | locate_row(row) | fields
                if "time" in event and event_type.startswith("drift"):
                    self.state.episode_times[str(row + ("rebaselined" in event))] = event["time"]
                yield event
            self._last_location = locate_row(stream.row_count - 1)
        del stream.episodes[:-MAX_EXPLAINED_EPISODES]  # Memory stays constant.
        for key in list(self.state.episode_times)[: -2 * MAX_EXPLAINED_EPISODES]:
            del self.state.episode_times[key]

    def flush_summary(self) -> list[Event]:
        """Return the summary of the unreported novel rows, at the end of the input."""
        summary, self.state.summary = self.state.summary, {}
        return [{"event": "novel_summary"} | self._last_location | summary] if summary else []

    def _get_block_size(self) -> int:
        """End a block at the row where a new baseline is due."""
        stream = self.stream
        size = max(_BLOCK_VALUES // (len(stream.names) * (stream.params.lags + 1)), 1)
        if self.rebaseline is None:
            return size
        duration = stream.row_count - stream.episodes[-1].start if stream.is_drifting else 0
        return min(size, self.rebaseline - duration % self.rebaseline)

    def _process_block(self, block: np.ndarray) -> list[_RawEvent]:
        stream, first_row = self.stream, self.stream.row_count
        first_episode, scorer = len(stream.episodes) - stream.is_drifting, self.model_scorer
        events: list[_RawEvent] = [
            (row, event_type, {"columns": names})
            for row, *changes in stream.track_missing(block)
            for event_type, names in zip(
                ("column_missing", "column_restored"), changes, strict=True
            )
            if names
        ]
        if scorer is None:
            scorer, scored = stream.scorer, stream.build_lagged_rows(block, stream.recent)
            flags = stream.update(scored, block, -1)
        else:
            scored = impute_rows(block, scorer.index.landmarks)
            quantized = scorer.index.landmarks[scorer.index.find_nearest(scored)[0][:, 0]]
            block = np.where(np.isfinite(block), quantized, np.nan).astype(np.float32)
            flags = stream.update(stream.build_lagged_rows(block, stream.recent), block, -1)
        is_rebaselined = self._rebaseline_if_due()

        episode_events: list[_RawEvent] = []
        for episode in stream.episodes[first_episode:]:
            if episode.start >= first_row:
                episode_events.append((episode.start, "drift_start", {"columns": episode.columns}))
            if episode.end is not None:
                fields: Event = {"start": episode.start, "peak": _round_level(episode.peak)}
                if changes := self.describe_changes(episode):
                    fields["changes"] = changes
                if is_rebaselined and episode.end == stream.row_count:
                    fields["rebaselined"] = True
                episode_events.append((min(episode.end, stream.row_count - 1), "drift_end", fields))
        end_rows = [row for row, event_type, _ in episode_events if event_type == "drift_end"]
        if self.reports_all_novel or self.state.reports_all_novel:
            flags[:] = False
        return [*events, *self._find_novel_rows(scorer, scored, flags, end_rows), *episode_events]

    def _rebaseline_if_due(self) -> bool:
        stream = self.stream
        if not (self.rebaseline and stream.is_drifting):
            return False
        if (stream.row_count - stream.episodes[-1].start) % self.rebaseline:
            return False
        try:
            stream.refit_recent(-1)
        except InputError as error:  # Too many rows were skipped; it is due again later.
            _log.warning("No new baseline yet. %s", error)
            return False
        for note in stream.notes:
            _log.warning(note)
        return True

    def _find_novel_rows(
        self,
        scorer: NoveltyScorer,
        rows: np.ndarray,
        is_summarized: np.ndarray,
        end_rows: list[int],
    ) -> Iterator[_RawEvent]:
        """Yield each novel row, or else summaries at `end_rows` and at fixed intervals."""
        names, stop = self.stream.names, self.stream.row_count
        first_row, novelty = stop - len(rows), scorer.compute_novelty(rows)

        def describe_rows(indices: np.ndarray) -> Iterator[Event]:
            attributions = scorer.compute_attributions(rows[indices])
            by_column = attributions.reshape(len(indices), -1, len(names)).sum(axis=1)
            for score, fractions in zip(novelty[indices], by_column, strict=True):
                columns = select_leading_columns(fractions, names)
                yield {"novelty": _round_level(score), "columns": columns}

        if len(indices := np.flatnonzero((novelty > 1) & ~is_summarized)):
            for index, fields in zip(indices.tolist(), describe_rows(indices), strict=True):
                yield first_row + index, "novel", fields

        interval = _WINDOWS_PER_SUMMARY * self.stream.params.window
        due_rows = sorted(
            {*end_rows, *range(first_row + (-first_row - 1) % interval, stop, interval)}
        )
        indices = np.flatnonzero((novelty > 1) & is_summarized)
        groups = np.split(indices, np.searchsorted(first_row + indices, due_rows, "right"))
        for group, due_row in zip(groups, [*due_rows, None], strict=True):
            summary = self.state.summary
            if len(group):
                summary.setdefault("start", first_row + int(group[0]))
                summary["count"] = summary.get("count", 0) + len(group)
                # Compared after rounding, so that a tie does not depend on batch boundaries.
                highest = group[[np.argmax(list(map(_round_level, novelty[group].tolist())))]]
                if _round_level(novelty[highest[0]]) > summary.get("novelty", 0):
                    summary |= next(describe_rows(highest))
            if summary and due_row is not None:
                self.state.summary = {}
                yield due_row, "novel_summary", summary

    def describe_changes(self, episode: Episode) -> dict[str, dict[str, float]]:
        """Return the leading rows of `DriftDetector.explain`, if the rows were not quantized."""
        if self.model_scorer or not (changes := self.stream.find_changes(episode)):
            return {}
        table = changes._asdict()
        return {
            name: {
                key: float(f"{np.nan_to_num(table[key][changes.names.index(name)]):.{digits}g}")
                for key, digits in (("shift", 3), ("spread", 3), ("reference", 6), ("observed", 6))
            }
            for name in select_leading_columns(changes.share, changes.names)
        }


def _round_level(level: float) -> float:
    """Round to 5 significant digits, but never down to 1."""
    return max(float(f"{level:.5g}"), 1.0001)
