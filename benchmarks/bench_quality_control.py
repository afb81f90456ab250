"""Quality flags beside peacoqc-rs: time on a million events, and injected anomalies.

`python -m benchmarks.bench_quality_control` prints the accuracy tables. Anomalies are injected into
simulated events and, with SOMSCAPE_TEST_DATA, into real acquisitions that look steady.
"""

import logging
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

import somscape
from benchmarks.harness import THREADS, Result, get_data_directory, measure_interleaved
from somscape.io.fcs.writer import write_fcs

ANOMALIES = ("clog", "burst", "shift", "one-channel shift")
STEADY_FILES = (
    "qc/flowai_Bcells3.fcs",
    "exports/cytek_dxp10.fcs",
    "fcs/bd_facscalibur_gatingml_data1_fcs20.fcs",
    "fcs/bd_fortessa_fcs30.fcs",
    "fcs/miltenyi_macsquant_supplemental_text_fcs31.fcs",
    "fcs/cytek_xp5_24bit_fcs30.fcs",
)


def simulate_events(n_rows: int, n_markers: int = 6, seed: int = 0) -> pd.DataFrame:
    """Return a steady flow acquisition of 8 populations, with no doublet or margin event."""
    rng = np.random.default_rng(seed)
    levels = rng.choice([60, 1500, 12_000], (8, n_markers))[rng.integers(8, size=n_rows)]
    signals = levels * rng.lognormal(0, 0.4, levels.shape) + rng.normal(0, 40, levels.shape)
    heights = 50_000 * rng.lognormal(0, 0.2, n_rows)
    columns = {
        "Time": rng.exponential(0.05, n_rows).cumsum(),
        "FSC-A": heights * rng.normal(1.2, 0.04, n_rows),
        "FSC-H": heights,
        "SSC-A": 20_000 * rng.lognormal(0, 0.4, n_rows),
    }
    markers = {f"FL{j + 1}-A": signals[:, j] for j in range(n_markers)}
    return pd.DataFrame(columns | markers, dtype=np.float32)


def inject_anomaly(
    events: pd.DataFrame, kind: str, fraction: float, rng: np.random.Generator
) -> tuple[pd.DataFrame, np.ndarray]:
    """Return a copy with an anomaly in consecutive rows, and the mask of those rows.

    A clog has a fifth of the rate and half of the signals, a burst 3 times the rate, a shift 1.5
    times every signal, and a one-channel shift 3 times the first fluorescence.
    """
    count = int(fraction * len(events))
    start = rng.integers(len(events) - count)
    mask = (np.arange(len(events)) >= start) & (np.arange(len(events)) < start + count)
    events, signals = events.astype(np.float64), events.columns.drop("Time")
    intervals = np.diff(events["Time"], prepend=0)
    intervals[mask] *= {"clog": 5, "burst": 1 / 3}.get(kind, 1)
    events["Time"] = intervals.cumsum()
    names = get_fluorescence(events)[:1] if kind == "one-channel shift" else signals
    events.loc[mask, names] *= {"clog": 0.5, "burst": 1, "shift": 1.5}.get(kind, 3)
    return events.astype(np.float32), mask


def get_fluorescence(events: pd.DataFrame) -> list[str]:
    return [name for name in events if not name.startswith(("Time", "FSC", "SSC"))]


def write_events(path: Path, events: pd.DataFrame) -> Path:
    write_fcs(path, events.to_numpy(), list(events), keywords={"$TIMESTEP": "0.01"})
    return path


def load_events(path: Path) -> pd.DataFrame:
    dataset = somscape.read(path, compensation=False)
    names = [c.name for c in dataset.schema if c.left_out in (None, "scatter", "time")]
    return pd.DataFrame(dataset.to_numpy(names), columns=names).rename(columns={"TIME": "Time"})


def run_peacoqc(events: pd.DataFrame) -> np.ndarray:
    """Return its time anomalies, with default settings on scatter and asinh of fluorescence."""
    import peacoqc
    import polars

    names, markers = list(events.columns.drop("Time")), get_fluorescence(events)
    events = events.assign(**{name: np.arcsinh(events[name] / 150) for name in markers})
    ranges = {name: (float(events[name].min()), float(events[name].max())) for name in events}
    return ~np.array(peacoqc.run_qc(polars.from_pandas(events), names, ranges).good_cells)


def run() -> Iterator[Result]:
    import peacoqc
    import polars

    events, _ = inject_anomaly(simulate_events(10**6, 11), "clog", 0.05, np.random.default_rng(0))
    names, ranges = list(events.columns[1:]), dict.fromkeys(events, (0.0, 262_143.0))
    frame = polars.from_pandas(events).with_columns((polars.col("^FL.*$") / 150).arcsinh())
    with tempfile.TemporaryDirectory() as directory:
        path = write_events(Path(directory, "events.fcs"), events)
        seconds, peer_seconds = measure_interleaved(
            lambda: somscape.check_quality(path, n_jobs=THREADS),
            lambda: peacoqc.run_qc(frame, names, ranges),
            repeats=3,
        )
    note = "ours reads the file and gives every flag; the peer only time anomalies, from memory"
    yield Result("`check_quality`, 1M x 15", seconds, "peacoqc-rs", peer_seconds, 2, note)


def print_accuracy() -> None:
    directory, rng = get_data_directory(), np.random.default_rng(1)
    sets = [("simulated", simulate_events(n, 12, n)) for n in (20_000, 50_000, 200_000)]
    sets += [("real", load_events(directory / name)) for name in STEADY_FILES if directory]
    methods = {
        "somscape": lambda events: somscape.check_quality(events)["time_anomaly"].to_numpy(),
        "peacoqc-rs": run_peacoqc,
    }
    scores = defaultdict(list)
    for origin, clean in sets:
        for kind in ANOMALIES:
            for fraction in 0.02, 0.05, 0.2:
                events, mask = inject_anomaly(clean, kind, fraction, rng)
                for method, flag_rows in methods.items():
                    flags = flag_rows(events)
                    scores[origin, kind, method].append((flags[mask].mean(), flags[~mask].mean()))
    for key, pairs in scores.items():
        print(*key, *(f"{mean:.2%}" for mean in np.mean(pairs, axis=0)), sep=" | ")
    for path in sorted(directory.glob("qc/*.fcs")) if directory else ():
        ours = somscape.check_quality(path)["time_anomaly"].to_numpy()
        theirs = run_peacoqc(load_events(path))
        print(path.name, *(f"{f.mean():.1%}" for f in (ours, theirs, ours & theirs)), sep=" | ")


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    print_accuracy()
