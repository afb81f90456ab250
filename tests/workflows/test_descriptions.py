import numpy as np
import pandas as pd
import pytest

import somscape

QUICK = ("--landmarks", 40, "--clusters", 3)
TOPICS = np.array(["=SUM(refund) invoice", "<script>parcel</script> delivery", "password login"])


@pytest.fixture(scope="module")
def tickets(tmp_path_factory):
    rng = np.random.default_rng(0)
    topic = rng.choice(3, 400, p=[0.5, 0.3, 0.2])
    vectors = 4 * np.eye(3, 8)[topic] + rng.normal(0, 0.3, (400, 8))
    table = pd.DataFrame(
        {
            "embedding": list(vectors),
            "body": [f"{text} {index}" for index, text in enumerate(TOPICS[topic])],
            "team": np.array(["Secret A", "Secret B", "Secret C"])[topic],
            "stars": 1 + 2 * topic,
        }
    )
    table.at[7, "embedding"], table.at[7, "body"] = -np.ones(8), "A poem about the moon"
    table.to_parquet(path := tmp_path_factory.mktemp("tickets") / "tickets.parquet")
    return path


def test_text_names_clusters_and_is_kept_by_label(run, tickets, tmp_path):
    run("map", tickets, "--metric", "cosine", "--text", "body", "-o", tmp_path / "out", *QUICK)
    (tmp_path / "names.csv").write_text("cluster,population\n2,accounts\n")
    run("label", tmp_path / "out", tmp_path / "names.csv")
    clusters = pd.read_csv(tmp_path / "out/clusters.csv")
    assert clusters.suggested_name[[0, 2]].tolist() == ["invoice, refund, sum", "login, password"]
    assert clusters.typical_text[0].startswith("'=SUM(refund)")
    expected = somscape.load(tmp_path / "out/atlas.somscape").describe_clusters(tickets)
    assert clusters.enriched_categories.tolist() == expected.enriched_categories.tolist()
    assert clusters.distinctive_columns[0] == "stars 1 (others 3)"
    assert clusters.typical_rows[1] == "; ".join(f"row {i + 1}" for i in expected.typical_rows[1])

    page = (tmp_path / "out/report.html").read_text(encoding="utf-8")
    assert "&lt;script&gt;parcel" in page
    assert "<script" not in page
    assert "A poem about the moon" in page.partition('id="outliers"')[2]
    assert "Secret" not in page
    assert "enriched values of team" in page
    assert "embedding4" not in page.partition('id="method"')[0]
    assert ">stars<" in page.partition('id="columns"')[2]


def test_embedding_without_text_has_no_names_from_dimensions(run, tickets, tmp_path):
    pd.read_parquet(tickets).drop(columns="stars").to_parquet(path := tmp_path / "bare.parquet")
    run("map", path, "-o", tmp_path / "out", *QUICK)
    assert pd.read_csv(tmp_path / "out/clusters.csv").suggested_name.isna().all()
    page = (tmp_path / "out/report.html").read_text(encoding="utf-8")
    assert not any(text in page for text in ("parcel", "poem", "Secret", 'id="columns"'))

    error = run("apply", tmp_path / "out", path, "--text", "bod", "-o", tmp_path / "new", status=2)
    assert "nearest: body" in error.err
    run("apply", tmp_path / "out", path, "--text", "body", "-o", tmp_path / "new")
    assert "login, password" in (tmp_path / "new/report.html").read_text(encoding="utf-8")


def test_report_quotes_a_categorical_column(run, tickets, tmp_path):
    run("map", tickets, "--categorical", "team", "-o", tmp_path, *QUICK)
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "team = Secret A: 100% (others 0%)" in page
    assert "parcel" not in page


def test_within_inherits_the_text_column(run, tickets, tmp_path):
    run("map", tickets, "--text", "body", "-o", tmp_path / "parent", *QUICK)
    run("map", tmp_path / "parent", "--within", 2, "-o", tmp_path / "child", "--clusters", 1)
    assert "password login" in pd.read_csv(tmp_path / "child/clusters.csv").typical_text[0]
