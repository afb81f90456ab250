from itertools import combinations, pairwise

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import somscape
from benchmarks.bench_quality_control import (
    ANOMALIES,
    inject_anomaly,
    simulate_events,
    write_events,
)
from somscape._compute.cpu.quality import find_segments, scan_blocks
from somscape._parallel.executor import ThreadExecutor
from somscape.io.fcs.writer import write_fcs
from somscape.preprocessing.quality_control import assess_samples


@pytest.fixture
def events():
    return simulate_events(10_000)


@pytest.mark.parametrize("n_columns", [1, 8, 19])
def test_scan_blocks_matches_numpy(n_columns):
    rng = np.random.default_rng(0)
    values = rng.integers(-9, 10, (100, n_columns)).astype(np.float32)
    values[rng.random(values.shape) < 0.05] = np.nan
    thresholds, offsets = rng.integers(-9, 10, (4, n_columns)), np.array([0, 1, 1, 40, 100])
    limits = np.where(np.arange(n_columns) % 9, np.nan, [[-9], [8]])

    counts, is_outside = scan_blocks(values, thresholds, limits, offsets)

    is_above = values[:, None] > thresholds
    assert_array_equal(counts, [is_above[a:b].sum(axis=0) for a, b in pairwise(offsets)])
    assert_array_equal(is_outside, ((values <= limits[0]) | (values >= limits[1])).any(axis=1))


@pytest.mark.parametrize("seed", range(3))
def test_find_segments_matches_an_exhaustive_search(seed):
    series = np.random.default_rng(seed).normal(size=(8, 2))

    def compute_cost(offsets):
        return sum(series[a:b].var(axis=0).sum() * (b - a) + 2 for a, b in pairwise(offsets))

    candidates = [(0, *cuts, 8) for n in range(8) for cuts in combinations(range(1, 8), n)]
    assert_array_equal(find_segments(series, 2), min(candidates, key=compute_cost))


@pytest.mark.parametrize("n_rows", [600, 5000, 70_000])
def test_a_steady_acquisition_has_no_time_anomaly(n_rows):
    for seed in range(3):
        flags = somscape.check_quality(simulate_events(n_rows, seed=seed))
        assert not flags["time_anomaly"].any()
        assert flags.any(axis=1).mean() < 0.005


@pytest.mark.parametrize("kind", ANOMALIES)
@pytest.mark.parametrize(("n_rows", "fraction"), [(10_000, 0.05), (10_000, 0.3), (70_000, 0.01)])
def test_injected_anomalies_are_flagged(kind, n_rows, fraction):
    events, mask = inject_anomaly(simulate_events(n_rows), kind, fraction, np.random.default_rng(1))
    flags = somscape.check_quality(events)["time_anomaly"]
    assert flags[mask].mean() >= 0.95
    assert flags[~mask].mean() < 0.01


def test_a_coarse_clock_gives_no_false_anomaly(events):
    events["Time"] //= 8
    assert not somscape.check_quality(events)["time_anomaly"].any()


@pytest.mark.parametrize(
    ("modify", "message"),
    [
        (lambda e: e.drop(columns="Time"), "no time channel"),
        (lambda e: e.assign(Time=0.0), "increasing values"),
        (lambda e: e.assign(Time=e["Time"].where(e.index != 5)), "missing values"),
        (lambda e: e[:100], "fewer than 500 rows"),
        (lambda e: pd.concat([e, e[:900]]), "concatenated"),
        (lambda e: e.assign(SampleID=e.index // 4000), "grouped by SampleID"),
        (lambda e: e.sort_values("FL1-A"), "sorted or shuffled"),
        (lambda e: e.sort_values("FL1-A").assign(Time=e["Time"].array), "sorted by FL1-A"),
        (lambda e: e.assign(**{"FL2-A": e["FL2-A"] + 9e4 * (e.index // 3400)}), "kinetic run"),
    ],
)
def test_an_unusable_clock_is_reported_and_flags_nothing(events, caplog, modify, message):
    events, _ = inject_anomaly(events, "clog", 0.1, np.random.default_rng(0))
    assert not somscape.check_quality(modify(events))["time_anomaly"].any()
    assert message in caplog.text


def test_margins_and_doublets_are_flagged_before_compensation(events, tmp_path):
    events.loc[::50, "FL1-A"] = 262_143
    events.loc[1::100, "SSC-A"] = 0
    events.loc[2::25, "FSC-A"] *= 1.8
    events["FL3-A"] = events["FL3-A"].clip(lower=0)  # Negative cells, not a margin.
    spillover = {"$SPILLOVER": "2,FL1-A,FL2-A,1,0.1,0.2,1"}
    write_fcs(tmp_path / "a.fcs", events.to_numpy(), list(events), keywords=spillover)
    matrix = {"channels": ["FL1-A", "FL2-A"], "matrix": [[1, 0.1], [0.2, 1]]}
    dataset = somscape.read(tmp_path / "a.fcs", compensation=matrix)

    flags = somscape.check_quality(dataset)

    assert dataset.parts[0].spillover is not None
    assert_array_equal(flags["margin"], (events.index % 50 == 0) | (events.index % 100 == 1))
    assert flags["doublet"][2::25].all()
    assert flags["doublet"].sum() <= 403


def test_beads_and_event_lengths_are_flagged_in_mass_cytometry():
    rng, rows = np.random.default_rng(0), np.arange(4000)
    beads = ["Ce140Di", "Eu151Di", "Eu153Di", "Ho165Di", "Lu175Di"]
    events = pd.DataFrame(rng.poisson([0.2, 300, 300, 300, 300], (4000, 5)) * 1.0, columns=beads)
    events.loc[::40, beads] = 1500.0
    events["Event_length"] = np.where(rows % 100 == 1, 70, rng.integers(15, 25, 4000))
    flags = somscape.check_quality(events)
    assert_array_equal(flags["bead"], rows % 40 == 0)
    assert_array_equal(flags["event_length"], rows % 100 == 1)
    assert not flags[["margin", "doublet"]].any(axis=None)


def test_flags_depend_on_neither_format_nor_threads_nor_other_samples(tmp_path):
    events, _ = inject_anomaly(simulate_events(150_000), "clog", 0.1, np.random.default_rng(0))
    events.loc[::30, "FSC-A"] *= 2
    expected = somscape.check_quality(events, n_jobs=1)
    events.to_parquet(tmp_path / "a.parquet", row_group_size=33_333)
    path = write_events(tmp_path / "a.fcs", events)
    others = {"b": events[:0], "c": events[:1], "d": events[:900].drop(columns="FSC-H")}

    together = somscape.check_quality({"a": path, **others})

    assert_array_equal(together[together.pop("sample") == "a"], expected)
    assert_array_equal(somscape.check_quality(tmp_path / "a.parquet"), expected)
    acquisitions = somscape.read(path).get_acquisitions()
    [estimate] = assess_samples(acquisitions, ThreadExecutor(), estimate=True)
    assert estimate.count_rows() == pytest.approx(expected.any(axis=1).sum(), rel=0.05)


def test_columns_without_usable_values_are_tolerated(events):
    events = events.assign(**{"FL1-A": np.nan, "FL2-A": 0.0, "FL3-A": np.inf, "FSC-H": 0.0})
    assert not somscape.check_quality(events).any(axis=None)
    assert somscape.check_quality(np.zeros((3, 2))).shape == (3, 5)


def test_real_anomalies_are_found(data_dir):
    first = somscape.check_quality(data_dir / "qc/peacoqc_111_raw.fcs")["time_anomaly"]
    last = somscape.check_quality(data_dir / "qc/flowai_Bcells1.fcs")["time_anomaly"]
    assert first[:800].all()
    assert not first[1000:].any()
    assert last[-8000:].all()
    assert not last[:45_000].any()
