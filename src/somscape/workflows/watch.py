"""The `watch` run: from the lines of a stream to events, with a state that survives a kill."""

import codecs
import hashlib
import logging
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from somscape._base.errors import InputError
from somscape._base.formatting import normalize_name
from somscape._base.serialization import State, read_archive, write_archive
from somscape.estimators.drift import DriftDetector
from somscape.estimators.loading import load
from somscape.estimators.novelty_scorer import NoveltyScorer
from somscape.estimators.preprocessor import Preprocessor
from somscape.io.dataset import read
from somscape.io.formats import SUFFIXES
from somscape.io.tail import Checkpoint, LineTailer
from somscape.workflows.stream_rows import JSON, RecordSchema, RowParser
from somscape.workflows.watcher import Event, Watcher, WatcherState

_SAVE_INTERVAL_SECONDS, _REPORT_INTERVAL_SECONDS = 1.0, 10.0
_MAX_QUANTIZED_REFERENCE_ROWS = 2**16

_log = logging.getLogger("somscape")


@dataclass(frozen=True)
class WatchOptions:
    """The options of `somscape watch`. `settings` are the parameters of a new `DriftDetector`."""

    time: str | None = None
    state: Path | None = None
    follow: bool = True
    rebaseline: int | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    report: Path | None = None
    all_novel: bool = False
    encoding: str | None = None


class _SavedRun(NamedTuple):
    detector: DriftDetector | None
    watcher_state: WatcherState
    checkpoint: Checkpoint
    schema: RecordSchema | None = None
    encoding: str | None = None


def _fit_reference(path: Path, options: WatchOptions) -> DriftDetector:
    reference = read(path, encoding=options.encoding)
    time_key = options.time and normalize_name(options.time)
    times = [
        i for i, column in enumerate(reference.schema) if normalize_name(column.name) == time_key
    ]
    preprocessor = Preprocessor(exclude=times or None, scale=True)
    detector = DriftDetector(**options.settings, preprocessor=preprocessor).fit(reference)
    for line in (*reference.notes, *detector.preprocessor_.describe()):
        _log.info("%s", line)
    return detector


def _open_model(
    path: Path, detector: DriftDetector | None, options: WatchOptions
) -> tuple[DriftDetector, NoveltyScorer | None, bool]:
    """Return the drift detector, the model's own scorer if it has one, and whether it is cosine."""
    if path.name.lower().endswith(tuple(SUFFIXES)):
        return detector or _fit_reference(path, options), None, False
    model = load(path)
    if isinstance(model, DriftDetector):
        if options.settings:
            raise InputError(f"{path} is calibrated; its window, run length and lags are fixed.")
        return detector or model, None, False

    from somscape.estimators.atlas.estimator import Atlas
    from somscape.estimators.novelty import NoveltyDetector

    if isinstance(model, Atlas):
        if model._pipeline.filters:
            raise InputError(
                f"{path} was fitted on filtered rows (--gate, --qc or --within), and watch cannot "
                "filter a stream. Use apply, or a model that was fitted on all rows."
            )
        if model.batches_:
            raise InputError(
                f"{path} was fitted on batch-corrected rows (--batch), and watch cannot correct a "
                "stream. Use apply, or a model that was fitted without --batch."
            )
        scorer = NoveltyScorer(model._state.index, model._state.calibration, model.landmark_counts_)
    elif isinstance(model, NoveltyDetector):
        scorer = model.scorer_
    else:
        raise InputError(
            f"{path} holds a {type(model).__name__}; watch takes an atlas or a detector."
        )
    if options.settings.get("lags"):
        raise InputError("--lags needs rows in order: pass a table of reference rows as the MODEL.")
    if detector is None:
        rng = np.random.default_rng(0)
        detector = DriftDetector(**options.settings)
        counts, unseen = np.rint(scorer.counts).astype(int), scorer.calibration.unseen_counts
        if unseen is not None and unseen.sum() >= max(detector.window, counts.sum() / 10):
            counts = unseen
        indices = rng.permutation(np.repeat(np.arange(len(counts)), counts))
        rows = scorer.index.landmarks[indices[:_MAX_QUANTIZED_REFERENCE_ROWS]]
        detector._fit_converted(rows.astype(np.float32), model.preprocessor_, rng)
    _log.info(
        "Drift alarms from this model assume rows in random order. For a time series, pass a table "
        "of reference rows as the MODEL."
    )
    return detector, scorer, model._pipeline.normalize


def _read_state(path: Path | None, origin: State) -> _SavedRun:
    if path is None or not path.exists() or not path.stat().st_size:
        return _SavedRun(None, WatcherState(), Checkpoint())
    archive_name, state = read_archive(path)
    if archive_name != "Watch":
        raise InputError(
            f"{path} is a saved {archive_name}, not the state of a watch. Name another file."
        )
    try:
        if state["origin"] != origin:
            raise InputError(
                "it comes from a watch with another model or other settings. Repeat that command, "
                "or name a new state file."
            )
        detector = DriftDetector.from_state(state["detector"])
        n_bytes, n_lines, prefix, partial_line = state["position"]
        checkpoint = Checkpoint(
            int(n_bytes), int(n_lines), prefix.tobytes(), partial_line.tobytes()
        )
        schema = state["layout"] and RecordSchema(*state["layout"])
        if "watcher" in state:
            watcher_state = WatcherState(**state["watcher"])
            return _SavedRun(detector, watcher_state, checkpoint, schema, state["encoding"])
        # Format version 1 indexes JSON by key, and lists unused columns of an unnamed model.
        selected = detector.preprocessor_._columns.column_indices
        if schema and schema.delimiter == JSON:
            schema = None
        elif schema and selected is not None and not detector.preprocessor_._columns.named:
            schema = schema._replace(indices=[schema.indices[index] for index in selected])
        return _SavedRun(detector, WatcherState(reports_all_novel=True), checkpoint, schema)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise InputError(f"{path} is corrupt ({error!r}).") from error


def _check_options(model: Path, file: Path | None, options: WatchOptions) -> None:
    if file is not None:
        file.stat()
    paths = [path.resolve() for path in (model, file, options.state, options.report) if path]
    for option, path in (("--state", options.state), ("--report", options.report)):
        if path and paths.count(path.resolve()) > 1:
            raise InputError(f"{option} must name a file of its own, not the model or the input.")
    if options.report and options.report.suffix.lower() not in (".html", ".png", ".pdf", ".svg"):
        raise InputError(f"--report must end in .html, .png, .pdf or .svg; got {options.report}.")
    try:
        codecs.lookup(options.encoding or "utf_8")
    except LookupError as error:
        raise InputError(f"--encoding: {error}.") from error


def watch_stream(
    model: Path, file: Path | None, options: WatchOptions, emit: Callable[[list[Event]], object]
) -> None:
    """Emit events as their lines arrive, until the input ends or the run is interrupted.

    The state is saved after events are emitted, so a kill can repeat some but loses none.
    """
    if model.is_dir():
        from somscape.workflows.loading import find_model_path

        model = find_model_path(model)
    _check_options(model, file, options)
    with model.open("rb") as model_file:
        digest = hashlib.file_digest(model_file, "sha256").hexdigest()
    origin = {"model": digest, "time": options.time, **options.settings}
    saved = _read_state(options.state, origin)
    detector, scorer, normalize = _open_model(model, saved.detector, options)
    watcher = Watcher(
        detector._stream,
        saved.watcher_state,
        scorer,
        normalize,
        options.rebaseline,
        options.all_novel,
    )
    columns = detector.preprocessor_._columns
    if options.time and normalize_name(options.time) in map(normalize_name, watcher.stream.names):
        _log.warning("The model was fitted on the --time column, so later rows will look novel.")
    parser = RowParser(columns, options.time, saved.schema, options.encoding or saved.encoding)
    tailer = LineTailer(file, options.follow, saved.checkpoint)

    def save_state() -> None:
        if options.state is not None:
            checkpoint = tailer.checkpoint
            texts = [
                np.frombuffer(text, np.uint8)
                for text in (checkpoint.prefix, checkpoint.partial_line)
            ]
            state = {
                "origin": origin,
                "detector": detector.to_state(),
                "watcher": asdict(watcher.state),
                "layout": parser.schema,
                "encoding": parser.encoding,
                "position": [checkpoint.n_bytes, checkpoint.n_lines, *texts],
            }
            write_archive(options.state, "Watch", state)

    def write_report() -> None:
        if options.report is not None:
            from somscape.workflows.watch_report import write_watch_report

            write_watch_report(options.report, watcher, file.name if file else "standard input")

    def process_lines(lines: list[bytes], first_number: int) -> bool:
        if events := list(watcher.find_events(parser.parse(lines, first_number))):
            emit(events)
        return bool(events)

    save_state()  # An unwritable file is an error now, not after the first alarm.
    write_report()
    save_time = report_time = time.monotonic()
    is_unsaved, processed = False, (tailer.checkpoint, tailer.checkpoint.n_lines)
    reported_rows = watcher.stream.row_count
    try:
        for lines in tailer:
            has_events = process_lines(lines, tailer.checkpoint.n_lines - len(lines) + 1)
            is_unsaved |= bool(lines) and parser.schema is not None
            processed, now = (tailer.checkpoint, tailer.checkpoint.n_lines), time.monotonic()
            if is_unsaved and (has_events or now > save_time + _SAVE_INTERVAL_SECONDS):
                save_state()
                save_time, is_unsaved = time.monotonic(), False
            if (
                now > report_time + _REPORT_INTERVAL_SECONDS
                and watcher.stream.row_count > reported_rows
            ):
                write_report()
                report_time, reported_rows = time.monotonic(), watcher.stream.row_count
        is_unsaved = parser.schema is not None
    except KeyboardInterrupt:
        write_report()
        raise
    finally:
        # If lines were read but not processed, the previous state remains valid.
        if is_unsaved and processed == (tailer.checkpoint, tailer.checkpoint.n_lines):
            save_state()
    # This line may be incomplete, so it is not in the state, and the next run reads it again.
    process_lines([tailer.checkpoint.partial_line], tailer.checkpoint.n_lines + 1)
    parser.require_header()
    if options.state is None and (events := watcher.flush_summary()):
        emit(events)
    write_report()
