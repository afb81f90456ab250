import json
import queue
import signal
import subprocess
import sys
import threading
import tracemalloc
from contextlib import contextmanager

import numpy as np
import pandas as pd
import pytest

from somscape import Atlas, DriftDetector, KernelCentroid, NoveltyDetector, load
from somscape.cli.app import main
from somscape.workflows.watch import WatchOptions, watch_stream

NAMES = ["flow", "heat", "load"]


def make_table(n_rows, seed):
    values = np.random.default_rng(seed).normal(50, 2, (n_rows, 3)).round(2)
    return pd.DataFrame(values, columns=NAMES)


STREAM = make_table(1500, 1)
STREAM.loc[600:999, "heat"] += 8
STREAM.loc[100, "load"] = 500
STREAM = STREAM.round(2)
STREAM.insert(0, "at", [f"t{row}" for row in STREAM.index])
CSV = STREAM.to_csv(index=False, lineterminator="\n")
LINES = CSV.splitlines(keepends=True)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("watch") / "drift.somscape"
    DriftDetector(50, 100_000).fit(make_table(3000, 0)).save(path)
    return path


@pytest.fixture
def watch(model, tmp_path, capsys):
    def run(text, *options, model=model, status=0, encoding="utf-8"):
        (tmp_path / "stream").write_bytes(text.encode(encoding))
        with pytest.raises(SystemExit) as stop:
            main(["watch", str(model), str(tmp_path / "stream"), "--no-follow", *map(str, options)])
        out, run.notes = capsys.readouterr()
        assert stop.value.code == status, run.notes
        return [json.loads(line) for line in out.splitlines()]

    return run


def filter_events(events, event_type):
    return [event for event in events if event["event"] == event_type]


def drop_line_numbers(events):
    return [{key: value for key, value in event.items() if key != "line"} for event in events]


def test_events_agree_with_the_detector(watch, model):
    events, detector = watch(CSV, "--time", "at", "--all-novel"), load(model)
    novel = np.flatnonzero(detector.novelty(STREAM) > 1)
    detector.update(STREAM)
    ((start, end, _, _),) = detector.episodes_

    assert [event["row"] for event in filter_events(events, "novel")] == list(novel)
    assert next(event for event in events if event["row"] == 100)["columns"] == ["load"]
    location = {"row": start, "line": start + 2, "time": f"t{start}"}
    assert filter_events(events, "drift_start") == [
        {"event": "drift_start", **location, "columns": ["heat"]}
    ]
    assert [(event["start"], event["row"]) for event in filter_events(events, "drift_end")] == [
        (start, end)
    ]
    assert watch.notes == ""


@pytest.mark.parametrize(
    "text",
    [
        STREAM.to_json(orient="records", lines=True),
        STREAM.iloc[:, ::-1].to_csv(sep="\t"),
        STREAM.to_csv(sep=";", decimal=",", index=False, lineterminator="\r\n"),
        STREAM.to_csv(index=False, quoting=1, lineterminator="\r"),
        "\ufeffPlant 4, east wing\n\n" + CSV.replace("heat", " HEAT ").replace("t9,", "\n,,,\nt9,"),
        CSV.replace(",", "  ").rstrip(),
        "".join(LINES[:700]) + STREAM.iloc[699:, ::-1].to_csv(index=False),
    ],
    ids=["json", "reordered", "european", "quoted", "untidy", "spaces", "joined"],
)
def test_other_dialects_give_the_same_events(watch, text):
    assert drop_line_numbers(watch(text, "--time", "at")) == drop_line_numbers(
        watch(CSV, "--time", "at")
    )


@pytest.mark.parametrize(
    ("text", "malformed", "reason"),
    [
        (CSV, "t,1,2", "3 values, not 4"),
        (CSV, "x" * 300_000, "longer than"),
        (STREAM.to_json(orient="records", lines=True), '{"flow": 1, "he', "JSON"),
    ],
    ids=range(3),
)
def test_malformed_line_is_logged_and_skipped(watch, monkeypatch, text, malformed, reason):
    monkeypatch.setattr("somscape.io.tail.MAX_LINE_BYTES", 1000)
    monkeypatch.setattr("somscape.workflows.stream_rows.MAX_LINE_BYTES", 1000)
    lines = text.splitlines(keepends=True)
    expected = [event["line"] + (event["line"] > 10) for event in watch(text, "--all-novel")]
    assert [
        event["line"]
        for event in watch("".join([*lines[:10], malformed, "\n", *lines[10:]]), "--all-novel")
    ] == expected
    assert watch.notes.count("Skipped") == 1
    assert "line 11." in watch.notes
    assert reason in watch.notes


def test_a_model_of_an_array_takes_columns_by_position(watch, tmp_path):
    DriftDetector(50).fit(make_table(1000, 0).to_numpy()).save(path := tmp_path / "array.somscape")
    values = STREAM[NAMES]
    texts = [
        values.to_csv(index=False),
        values.to_csv(index=False, header=False),
        "".join(f"{row}\n" for row in values.to_numpy().tolist()),
    ]
    first, *others = (drop_line_numbers(watch(text, model=path)) for text in texts)
    assert others == [first, first]
    assert ["x1"] in [event["columns"] for event in filter_events(first, "drift_start")]
    watch(CSV, model=path, status=2)
    assert "--time" in watch.notes


@pytest.mark.parametrize("model_type", [Atlas, NoveltyDetector, "table"])
def test_other_models(watch, tmp_path, model_type):
    reference, path = (
        make_table(3000, 0),
        tmp_path / ("reference.csv" if model_type == "table" else "model"),
    )
    reference.to_csv(path, index=False) if model_type == "table" else model_type().fit(
        reference
    ).save(path)
    events = watch(CSV, "--window", 50, "--run-length", 100_000, "--all-novel", model=path)
    (start,) = filter_events(events, "drift_start")
    assert 600 < start["row"] < 630
    assert start["columns"] == ["heat"]
    novel = [event["row"] for event in filter_events(events, "novel")]
    if model_type != "table":
        assert novel == list(np.flatnonzero(load(path).novelty(STREAM) > 1))
    assert 100 in novel


def test_a_lasting_drift_becomes_the_new_normal(watch):
    events = watch(CSV, "--rebaseline", 200)
    starts, ends = filter_events(events, "drift_start"), filter_events(events, "drift_end")
    assert [end["row"] - end["start"] for end in ends] == [199, 199]
    assert all(end["rebaselined"] for end in ends)
    assert 1000 <= starts[1]["row"] < 1030


@pytest.mark.parametrize("replayed", [True, False])
@pytest.mark.parametrize("options", [(), ("--rebaseline", 200)])
def test_resuming_gives_the_same_events(watch, tmp_path, replayed, options):
    actual, consumed = [], 0
    for stop in (1, 30, 700, 700, len(LINES)):
        text = "".join(LINES[0 if replayed else consumed : stop])
        actual += watch(text, "--state", tmp_path / "state", *options)
        consumed = stop
    assert drop_line_numbers(actual) == drop_line_numbers(watch(CSV, *options))


@pytest.mark.parametrize("is_truncated", [False, True])
def test_a_last_line_without_an_end_is_read_again(watch, tmp_path, is_truncated):
    expected, state = drop_line_numbers(watch(CSV)), ("--state", tmp_path / "state")
    first = "".join(LINES[:301]).rstrip()
    early = watch(first[:-4] if is_truncated else first, *state)
    later = watch(CSV if is_truncated else LINES[0] + "".join(LINES[301:]), *state)
    assert drop_line_numbers([event for event in early if event["row"] < 299] + later) == expected
    assert "Skipped" not in watch.notes
    assert watch("".join(LINES[:102]).rstrip())[-1]["row"] == 100


def test_an_input_with_other_columns_is_refused_by_its_header(watch):
    watch("Readings of the night shift\n" + CSV.replace("heat", "x"), status=2)
    assert "see line 2: " in watch.notes.splitlines()[-1]
    assert watch.notes.count("Skipped") == 3


def test_invalid_options_are_rejected(watch, model, tmp_path):
    KernelCentroid().save(tmp_path / "centroid")
    watch(CSV, "--state", tmp_path / "state")
    original = model.read_bytes()
    for text, options, message in [
        (CSV.replace("heat", "warmth"), (), "heat"),
        (CSV, ("--time", "when"), "'when'"),
        (CSV, ("--window", 9), "fixed"),
        (CSV, ("--rebaseline", 9), "at least 50"),
        (CSV, ("--report", tmp_path / "report.doc"), ".html"),
        (CSV, ("--encoding", "latin-99"), "latin-99"),
        (CSV, ("--state", model), "of its own"),
        (CSV, ("--state", tmp_path / "centroid"), "not the state of a watch"),
        (CSV, ("--state", tmp_path / "state", "--time", "at"), "other settings"),
        (CSV, ("--state", tmp_path / "absent" / "state"), "No such file"),
    ]:
        assert watch(text, *options, status=2) == []
        assert message in watch.notes.splitlines()[-1]
    watch(CSV, model=tmp_path / "centroid", status=2)
    assert model.read_bytes() == original


@contextmanager
def start_watch(*arguments):
    """Start a watch, and give the process and a function that waits for an event."""
    command = [sys.executable, "-m", "somscape", "watch", *map(str, arguments)]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    lines = queue.Queue()
    reader = threading.Thread(target=lambda: list(map(lines.put, process.stdout)))
    reader.start()

    def wait_for_event(last):
        events = []
        while last not in events:
            events.append(json.loads(lines.get(timeout=120)))
        return events

    with process:
        try:
            yield process, wait_for_event
        finally:
            process.kill()
            reader.join()


def test_events_appear_as_rows_arrive_and_a_kill_loses_none(watch, model, tmp_path):
    expected = watch(CSV)
    early = [event for event in expected if event["line"] <= 700]
    with start_watch(model, "--state", tmp_path / "state") as (process, wait_for_event):
        process.stdin.write("".join(LINES[:700]) + LINES[700][:5])
        process.stdin.flush()
        assert wait_for_event(early[-1]) == early

    with start_watch(model, "--state", tmp_path / "state") as (process, wait_for_event):
        process.stdin.write(CSV)
        process.stdin.close()
        resumed = wait_for_event(expected[-1])
        assert process.wait() == 0
    assert resumed == expected[-len(resumed) :]
    assert len(early) + len(resumed) >= len(expected)


def test_a_growing_file_is_followed_through_its_rotation(watch, model, tmp_path):
    expected, log = watch(CSV), tmp_path / "log.csv"
    log.write_text("".join(LINES[:400]) + LINES[400][:7])
    with start_watch(model, log, "--state", tmp_path / "state") as (process, wait_for_event):
        actual = wait_for_event([event for event in expected if event["line"] <= 400][-1])
        with log.open("a") as file:
            file.write(LINES[400][7:] + "".join(LINES[401:]))
        log.rename(tmp_path / "log.1")
        log.write_text(LINES[0] + "t,900,50,50\n")
        actual += wait_for_event(expected[-1])
        assert actual == expected
        detector = load(model)
        level = float(f"{detector.novelty({'flow': 900, 'heat': 50, 'load': 50})[0]:.5g}")
        wait_for_event(
            {"event": "novel", "row": 1500, "line": 2, "novelty": level, "columns": ["flow"]}
        )
        process.send_signal(signal.SIGINT)
        assert process.wait() == 130


def test_memory_does_not_grow_with_the_stream(model, tmp_path):
    peaks, body = [], make_table(10_000, 2).to_csv(index=False, header=False)
    for n_copies in (4, 16):
        (tmp_path / "long.csv").write_text("flow,heat,load\n" + body * n_copies)
        tracemalloc.start()
        watch_stream(model, tmp_path / "long.csv", WatchOptions(follow=False), len)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.2 * peaks[0]


@pytest.mark.parametrize("cell", ["warm", "", "1e300", "[2]"])
def test_invalid_cell_is_logged_once_and_counts_as_missing(watch, cell):
    stream = STREAM.astype(object)
    stream.loc[[9, 100], "flow"] = cell
    events = watch(stream.to_csv(index=False))
    assert watch.notes.count("\n") == 1
    assert f"Line 11: column 'flow' has {cell!r}" in watch.notes
    assert next(event for event in events if event["row"] == 100)["columns"] == ["load"]


@pytest.mark.parametrize("file_format", ["csv", "json"])
def test_empty_column_gives_one_event_and_the_others_are_monitored(watch, file_format):
    stream = STREAM.copy()
    stream.loc[200:1199, "flow"] = np.nan
    text = stream.to_json(orient="records", lines=True).replace('"flow":null,', "")
    events = watch(stream.to_csv(index=False) if file_format == "csv" else text)
    events = [event for event in events if event["event"].startswith(("column", "drift_start"))]
    assert [(event["event"], event["row"] // 100, event["columns"]) for event in events] == [
        ("column_missing", 2, ["flow"]),
        ("drift_start", 6, ["heat"]),
        ("column_restored", 12, ["flow"]),
    ]


def test_novel_rows_are_summarized_during_an_episode(watch):
    text = "".join(LINES[:1000])
    events, individual = watch(text), filter_events(watch(text, "--all-novel"), "novel")
    (start,), summaries = (
        filter_events(events, "drift_start"),
        filter_events(events, "novel_summary"),
    )
    summarized = [event for event in individual if event["row"] >= start["row"]]
    assert filter_events(events, "novel") + summarized == individual
    assert [(event["count"], event["columns"][0]) for event in summaries] == [
        (len(summarized), "heat")
    ]
    assert summaries[0]["novelty"] == max(event["novelty"] for event in summarized)


def test_episode_is_explained_at_its_end_and_in_the_report(watch, tmp_path):
    text = CSV.replace("\nt6", "\n<i>6")
    events = watch(text, "--time", "at", "--report", tmp_path / "report.html")
    change = filter_events(events, "drift_end")[0]["changes"]["heat"]
    assert change == pytest.approx({"shift": 4, "spread": 1, "reference": 50, "observed": 58}, 0.25)
    page = (tmp_path / "report.html").read_text()
    assert "<svg" in page
    assert "<td>&lt;i&gt;6" in page
    assert f"to {change['observed']:.5g}" in page


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_encoding_is_detected_as_in_the_reference(watch, tmp_path, encoding):
    names, path = {"heat": "Température °C"}, tmp_path / "reference.csv"
    make_table(1000, 0).rename(columns=names).to_csv(path, index=False, encoding=encoding)
    text = STREAM.rename(columns=names).to_csv(index=False, lineterminator="\r\n")
    events = watch(text, "--window", 50, model=path, encoding=encoding)
    assert events == watch(text, "--window", 50, model=path)
    assert [names["heat"]] in [event["columns"] for event in filter_events(events, "drift_start")]


def test_time_column_is_not_fitted(watch, tmp_path):
    table = make_table(3000, 0)
    table["phase"] = np.arange(3000) / 10 + np.random.default_rng(0).normal(0, 5, 3000)
    table[:2000].to_csv(path := tmp_path / "reference.csv", index=False)
    text = table[2000:].to_json(orient="records", lines=True)
    events = watch(text, "--time", "Phase", "--all-novel", model=path)
    assert 0 < len(events) < 30
    assert events[0]["time"] == pytest.approx(table["phase"][2000 + events[0]["row"]])


@pytest.mark.parametrize("model_type", ["table", "array"])
def test_embeddings_are_read_from_lists(watch, tmp_path, model_type):
    vectors = (np.random.default_rng(0).normal(size=(900, 24)) + 3).round(3)
    vectors[800:, :12] *= -1
    table = pd.DataFrame({"text": "a, b", "embedding": vectors.tolist()})
    if model_type == "table":
        table[:700].to_parquet(path := tmp_path / "reference.parquet")
    else:
        NoveltyDetector(metric="cosine").fit(vectors[:700]).save(path := tmp_path / "model")
    texts = table[700:].to_json(orient="records", lines=True), table[700:].to_csv(index=False)
    events, csv_events = (watch(text, "--window", 50, model=path) for text in texts)
    assert drop_line_numbers(events) == drop_line_numbers(csv_events)
    assert 100 <= filter_events(events, "drift_start")[-1]["row"] < 115


def test_a_results_directory_serves_as_its_model(watch, tmp_path):
    Atlas(16, n_references=0).fit(make_table(600, 0)).save(path := tmp_path / "atlas.somscape")
    events = watch(CSV, model=tmp_path)
    assert events
    assert events == watch(CSV, model=path)


def test_a_batch_corrected_atlas_is_refused(watch, tmp_path):
    atlas = Atlas(16, n_references=0).fit(make_table(600, 0), batches=np.arange(600) % 2)
    atlas.save(path := tmp_path / "atlas.somscape")
    assert watch(CSV, model=path, status=2) == []
    assert "watch cannot correct a stream" in watch.notes
