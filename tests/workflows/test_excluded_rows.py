"""Rows that a filter excludes, in every result."""

import json
from dataclasses import dataclass

import anndata
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import somscape
from somscape._data.batch import Exclusion
from somscape.preprocessing import pipeline
from somscape.workflows.study import OutputOptions, map_files


@dataclass
class ThresholdFilter:
    threshold: float

    def bind(self, source):
        code = np.int8(Exclusion.DOUBLET)
        return lambda chunk: code * (chunk.read_matrix(["a"])[:, 0] > self.threshold)

    def to_state(self):
        return vars(self)

    @classmethod
    def from_state(cls, state):
        return cls(**state)


def read_reasons(path):
    if path.suffix == ".fcs":
        codes = somscape.read(path).get_chunks()[0].read_matrix(["excluded"])[:, 0]
        return [Exclusion(int(code)).name.lower() for code in codes]
    readers = {".csv": pd.read_csv, ".parquet": pd.read_parquet}
    table = readers.get(path.suffix, lambda path: anndata.read_h5ad(path).obs)(path)
    column = table.filter(regex="excluded$").squeeze()
    return column.astype(object).fillna("included").tolist()


@pytest.mark.parametrize("row_format", ["csv", "parquet", "fcs", "h5ad"])
def test_filtered_rows_are_counted_apart_from_missing_values(tmp_path, monkeypatch, row_format):
    monkeypatch.setitem(pipeline._STEP_MODULES, "ThresholdFilter", __name__)
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(300, 3)), columns=list("abc"))
    table.loc[:39, "a"] += 100
    table.loc[39:41, "b"] = np.inf
    table.to_csv(tmp_path / "mixed.csv", index=False)
    table[:20].to_csv(tmp_path / "outside.csv", index=False)
    atlas = somscape.Atlas(10, 2, n_references=0)._add_filter(ThresholdFilter(50))
    dataset, output = somscape.read(sorted(tmp_path.glob("*.csv"))), tmp_path / "out"

    summary = map_files(atlas, dataset, OutputOptions(output, row_format), fit=True)

    manifest = json.loads((output / "run.json").read_text())
    assert manifest["inputs"][0]["excluded"] == {"missing_value": 2, "doublet": 40}
    assert manifest["warnings"][0].startswith("2 of 320 rows have a missing")
    assert manifest["warnings"][1] == "No row passes the row filters in outside."
    assert "(2 with a missing value, 60 doublets)" in (output / "report.html").read_text()
    assert_array_equal(summary.counts.sum(axis=1), [258, 0])
    assert summary.fractions[0].sum() == pytest.approx(1)
    expected = ["doublet"] * 40 + ["missing_value"] * 2 + ["included"] * 258
    assert read_reasons(output / "rows" / f"mixed.{row_format}") == expected
    assert (somscape.load(output / "atlas.somscape").predict(table[:40]) == -1).all()


def test_a_filter_that_excludes_every_row_is_an_error():
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(100, 2)), columns=list("ab"))
    with pytest.raises(somscape.InputError, match="filters exclude every row"):
        somscape.Atlas(10)._add_filter(ThresholdFilter(-50)).fit(table)
