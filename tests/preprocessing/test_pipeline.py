from dataclasses import dataclass, replace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import somscape
from somscape._data.batch import Exclusion
from somscape._data.source import FilteredSource
from somscape._parallel.executor import ThreadExecutor


@dataclass
class ThresholdFilter:
    threshold: float
    reason: Exclusion

    def bind(self, source):
        return lambda chunk: np.int8(self.reason) * (self.read(chunk) > self.threshold)

    def read(self, chunk):
        return chunk.read_matrix(["x0"])[:, 0]


class SampleOffset:
    def bind(self, source):
        return lambda batch: batch.values - np.float32(np.reshape(batch.sample, (-1, 1)))


@pytest.fixture(scope="module")
def samples():
    rng = np.random.default_rng(0)
    sizes = {"a": 70_000, "b": 0, "c": 500}
    return {name: rng.normal(size=(size, 2)).astype(np.float32) for name, size in sizes.items()}


def test_a_filtered_source_holds_the_selected_rows(samples):
    dataset = somscape.read(samples)
    view = FilteredSource(dataset, lambda c: c.read_matrix(["x0"])[:, 0] > 1, ThreadExecutor())
    expected = [rows[rows[:, 0] > 1] for rows in samples.values()]

    assert_array_equal(view.count_rows(), list(map(len, expected)))
    blocks = [chunk.read_matrix(["x0", "x1"]) for chunk in view.get_chunks()]
    assert_array_equal(np.concatenate(blocks), np.concatenate(expected))
    assert_array_equal(view.get_chunks()[-1].read_table(["x1"])["x1"], expected[-1][:, 1])


def test_sampled_rows_pass_the_filters_and_know_their_origin(samples):
    dataset = somscape.read(samples)
    pipeline = replace(
        somscape.Preprocessor().fit(dataset)._pipeline,
        filters=(ThresholdFilter(0, Exclusion.MARGIN),),
        corrections=(SampleOffset(),),
    )

    batch = pipeline.bind(dataset).sample(dataset, 1000, np.random.default_rng(0), ThreadExecutor())

    arrays = list(samples.values())
    origins = zip(batch.sample, batch.rows, strict=True)
    original = np.array([arrays[sample][row] for sample, row in origins])
    assert len(original) == 1000
    assert (original[:, 0] <= 0).all()
    assert_array_equal(batch.values, original - np.float32(batch.sample[:, None]))


def test_excluded_rows_get_the_first_reason_and_no_result(samples):
    rows = samples["c"].copy()
    atlas = somscape.Atlas(10).fit(rows)
    expected = atlas.annotate(rows)
    filters = ThresholdFilter(1, Exclusion.MARGIN), ThresholdFilter(0, Exclusion.DOUBLET)
    atlas._pipeline = replace(atlas._pipeline, filters=filters)

    actual = atlas.annotate(rows)

    is_included = rows[:, 0] <= 0
    assert_array_equal(actual["cluster"], np.where(is_included, expected["cluster"], -1))
    assert_array_equal(actual["map_x"], np.where(is_included, expected["map_x"], np.nan))
    assert_array_equal(actual["excluded"].isna(), is_included)
    assert_array_equal(actual["excluded"] == "margin", rows[:, 0] > 1)
