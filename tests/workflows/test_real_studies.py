import numpy as np
import pandas as pd
from scipy.stats import spearmanr

import somscape


def sheet_of(directory):
    sheet = pd.read_csv(directory / "samples.csv")
    return sheet, [directory / name for name in sheet.file]


def nearest(distances):
    return (distances + np.diag(np.full(len(distances), np.inf))).argmin(axis=1)


def test_stimulated_blood_differs_from_its_reference(data_dir):
    directory = data_dir / "study/bodenmiller_bcrxl"
    sheet, files = sheet_of(directory)
    result = somscape.compare(files, groups=sheet.condition, pairs=sheet.patient)
    assert set(result.atlas.preprocessor_.columns_) == set(
        pd.read_csv(directory / "panel.csv").channel
    )
    assert result.abundance.to_numpy().sum() == 172_791
    assert list(sheet.condition[nearest(result.distances)]) == list(sheet.condition)
    assert result.p_value == 2 / 256


def test_stimulation_raises_ps6_in_b_cells_and_lowers_monocytes(data_dir, run, tmp_path):
    directory, out = data_dir / "study/bodenmiller_bcrxl", tmp_path / "out"
    sheets = "--panel", directory / "panel.csv", "--samples", directory / "samples.csv"
    run("map", *sheet_of(directory)[1], *sheets, "-o", out)
    run("compare", out, "--group", "condition", "--pair", "patient")

    clusters = pd.read_csv(out / "clusters.csv", index_col="cluster")
    effects = pd.read_csv(out / "differential.csv")
    top = effects[effects.measure != "abundance"].iloc[0]
    assert top.measure == "pS6"
    assert clusters.CD20[top.cluster] > 2.5
    assert top.mean_Reference < 1.5 < 3.3 < top["mean_BCR-XL"]

    fractions = effects[effects.measure == "abundance"].set_index("cluster")
    # CD33 is too noisy to select by: it exceeds 1 in a tenth of the T cells.
    is_myeloid = (clusters["HLA-DR"] > 1.2) & (clusters.CD7 < 1) & (clusters.CD20 < 2)
    monocytes = fractions.loc[clusters.index[is_myeloid]]
    before, after = monocytes.mean_Reference.sum(), monocytes["mean_BCR-XL"].sum()
    # Monocytes have no sharp border in these markers, so their share varies with the seed.
    assert 0.08 < before < 0.22
    assert before > 1.25 * after > 0.04


def test_distance_rises_with_the_dose(data_dir):
    sheet, files = sheet_of(data_dir / "study/ecoli_dapg")
    assert spearmanr(somscape.compare(files).distances[0], sheet.dapg_uM).statistic > 0.975


def test_batches_are_pointed_out(data_dir, run, tmp_path, record):
    directory = data_dir / "study/cytonorm_batches"
    sheet, files = sheet_of(directory)
    run("map", *files, "--samples", directory / "samples.csv", "-o", tmp_path)
    stderr = run("compare", tmp_path, "--group", "volunteer", "--batch", "batch").err

    assert len(record(tmp_path)["columns"]) == 37
    distances = pd.read_csv(tmp_path / "distances.csv", index_col=0).to_numpy()
    assert list(sheet.batch[nearest(distances)]) == list(sheet.batch)
    assert "The batch explains more than the group" in stderr
    assert "For 6 of 6 samples" in stderr
