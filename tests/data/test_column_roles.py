import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import somscape
from somscape._data.channels import Channel
from somscape._data.column_roles import describe_channels
from tests.io.fcs.builders import simulate_fluorescence

N = 400
RNG = np.random.default_rng(0)
MEASUREMENTS = pd.DataFrame(RNG.normal(20, 3, (N, 4)), columns=list("abcd"))
DETECTORS = ["FL1-A", "FL2-A", "FL3-A", "FL4-A"]
RAW = simulate_fluorescence(N, 4)


def describe(names, values=None, limit=0, **options):
    """Each of `names` is "channel", "channel=marker" or "channel=marker=type"."""
    fields = [(*name.split("="), "", "") for name in names]
    channels = tuple(Channel(f[0], f[1] or None, type=f[2]) for f in fields)
    values = simulate_fluorescence(99, len(names)) if values is None else values
    return describe_channels(channels, values, [limit] * len(names), **options)


def get_fitted(schema):
    return [column.name for column in schema if not column.left_out]


def get_types(schema):
    return [column.measurement_type for column in schema]


def read_schema(**columns):
    return somscape.read(MEASUREMENTS.assign(**columns)).schema


@pytest.mark.parametrize(
    "name",
    [
        *("Time", "TLSW", "HDR-CE", "Event Count", "Cell_length", "Pulse Width", "FL1-W"),
        *("FSC-Width", "FS INT LIN", "SS02-A", "Violet SSC-A", "SSC-B-H", "BSC-A", "405SSC LogH"),
        *("FL9-A=Side Scatter", "tSNE_1", "UMAP 2", "FlowSOM_cluster", "SampleID", "Event #"),
        *("remove_from_all", "AF Index", "AF2-A", "Fluidic_Outlier", "Rphenograph_cor_1", "X"),
        *("Eccentricity (CD3 PE)", "Max Intensity (DAPI)", "Saturated", "FITC-T", "FITC Width"),
        *("Start_push", "a==Index", "b==Forward_Scatter"),
    ],
)
def test_channels_without_a_marker_signal_are_excluded(name):
    assert get_fitted(describe([name, "FITC-A"])) == ["FITC-A"]


def test_markers_with_similar_names_are_fitted():
    names = ["SSEA4", "Timer Blue-A", "FSP1", "Clusterin", "HLA-A", "Vimentin", "B220", "AF647-A"]
    names += ["Leaf.Width", "Leaf.Length", "CD45R", "CD45RA", "CD8", "CD8A", "ID2", "HLA class"]
    assert get_fitted(describe(names)) == names


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["FL1-H", "FL1-A", "FL2-H"], ["FL1-A", "FL2-H"]),
        (["FL1-H=CD3", "FL1-A"], ["FL1-H"]),
        (["FL1 INT LIN", "FL1 INT LOG", "FL1 PEAK LOG"], ["FL1 INT LOG"]),
        (["PE LogH", "PE LinA", "PE LogA"], ["PE LogA"]),
        (["PE-A", "FJComp-PE-A", "PE-Cy7-A"], ["FJComp-PE-A", "PE-Cy7-A"]),
        (["L3 450-50", "L3 450-50W", "L3 450-50A"], ["L3 450-50"]),
        (["FSC-A", "FSC-W", "SSC-A", "Time"], ["FSC-A", "SSC-A"]),
        (["a==Raw_Fluorescence", "b==Unmixed_Fluorescence"], ["b"]),
        (
            [*(f"UV{j}-A" for j in range(1, 21)), "PE-A", "APC-A", "BV421-A"],
            ["PE-A", "APC-A", "BV421-A"],
        ),
    ],
)
def test_one_channel_is_fitted_for_each_dye(names, expected):
    assert get_fitted(describe(names)) == expected


def test_mass_channels_are_selected_by_label_and_never_by_mass():
    used = ["Pd102Di=102Pd_CD45", "Ir191Di=Ki67", "Nd144Di=DNAM-1", "Er168Di=B220", "CD3(In115)Dd"]
    others = ["Pd104Di=104Pd_BC2", "Ir193Di=193Ir_DNA2", "Pt195Di=195Pt_Cisplatin", "Residual"]
    others += ["Y89Di", "Ba138Di=138Ba", "BCKG190Di=190BCKG", "Ce140Di=140Ce_EQ4_beads"]
    others += ["107Ag(Ag107Di)"]

    assert get_fitted(describe(used + others)) == [name.split("=")[0] for name in used]
    assert get_fitted(describe(["Y89Di", "Nd142Di=142Nd", "Ir191Di=DNA1"])) == ["Y89Di", "Nd142Di"]


def test_appended_codes_counters_and_copies_are_found_by_their_values():
    appended = [RNG.integers(1, 9, N), np.cumsum(RNG.exponential(1, N)), np.arcsinh(RAW[:, 1] / 5)]
    schema = describe([*DETECTORS, "p", "q", "r"], np.column_stack([RAW, *appended]))

    assert [c.left_out for c in schema[4:]] == ["label", "counter", "copy of another column"]
    assert get_types(schema[:4]) == ["linear"] * 4


@pytest.mark.parametrize(
    ("values", "limit", "expected"),
    [
        (np.arcsinh(RAW / 150), 262144, "transformed"),
        (np.arcsinh(RAW / 150), 1024, "transformed"),
        (RNG.normal(3.5, 0.3, (N, 4)), 1024, "transformed"),
        (1000 + 400 * np.arcsinh(RAW / 150), 262144, "transformed"),
        (RNG.normal(0.1, 0.5, (N, 4)), 1000, "linear"),
        (RNG.lognormal(0, 0.5, (N, 4)), 10_000, "linear"),
        (RNG.normal(100, 80, (N, 4)), 262144, "linear"),
    ],
)
def test_transformed_values_are_told_from_unstained_cells(values, limit, expected):
    schema = describe([*DETECTORS, "FSC-A"], np.c_[values, RNG.uniform(1e4, 2e5, N)], limit)
    assert get_types(schema[:4]) == [expected] * 4


def test_each_channel_is_judged_to_be_transformed_or_not():
    values = np.c_[np.arcsinh(RAW / 150), simulate_fluorescence(N, 2, seed=1)]
    schema = describe([*DETECTORS, "FL5-A=CD8", "FL6-A"], values, 262144)

    assert get_types(schema) == ["transformed"] * 4 + ["linear"] * 2
    assert get_fitted(schema) == [*DETECTORS, "FL5-A"]


def test_dim_isotopes_are_not_taken_as_transformed():
    counts = RNG.poisson([0.3, 1, 2, 50], (N, 4)) - RNG.random((N, 4))
    names = [f"Nd14{j}Di=CD{j}" for j in range(2, 6)]

    assert get_types(describe(names, counts)) == ["mass"] * 4
    assert get_types(describe(names, np.arcsinh(counts / 5))) == ["transformed"] * 4


@pytest.mark.parametrize(("maximum", "expected"), [(4, "transformed"), (900, "linear")])
def test_channels_named_log_hold_logarithms_only_if_all_of_them_do(maximum, expected):
    values = np.array([[500, 0.5, 0.5, 900], [700, 3.5, maximum, 2]])
    schema = describe(["FSC-HLin", "YEL-HLog", "RED-HLog", "RED-HLin"], values, 10_000)
    assert get_types(schema) == ["plain", expected, expected, "linear"]


@pytest.mark.parametrize(("values", "expected"), [(RAW, "linear"), (abs(RAW) // 32, "transformed")])
def test_a_table_exported_from_a_cytometer_has_its_rules(values, expected):
    table = pd.DataFrame(values, columns=["FSC-A", "SSC-A", "Comp-PE-A :: CD4", "Time"])
    schema = somscape.read(table).schema

    assert (schema[2].marker, schema[2].measurement_type) == ("CD4", expected)
    assert [column.left_out for column in schema] == ["scatter", "scatter", None, "time"]


@pytest.mark.parametrize(
    ("name", "values", "reason"),
    [
        *((name, RNG.poisson(20, N), None) for name in ("copy_number", "uv_index", "NO", "size")),
        *((name, RNG.lognormal(0, 1, N), None) for name in ("time", "width", "offset", "x")),
        ("price", RNG.integers(150_000, 900_000, N), None),
        ("revenue", RNG.integers(1.2e9, 1.3e9, N), None),
        ("population", RNG.integers(1000, 10**6, N), None),
        ("rating", RNG.integers(1, 6, N), None),
        ("score", np.sort(RNG.normal(size=N)), None),
        ("order_no", RNG.integers(50, size=N), "identifier"),
        ("No", np.arange(N), "identifier"),
        *((name, RNG.integers(9, size=N), "label") for name in ("true_label", "leiden_0.5")),
        ("X_umap_1", RNG.normal(size=N), "result of an analysis"),
        ("created", 1.7e9 + RNG.uniform(0, 3e7, N), "time"),
        ("created", 1.7e12 + RNG.uniform(0, 3e10, N), "time"),
        ("elapsed", np.cumsum(RNG.lognormal(0, 2, N)), "time"),
        ("clock", np.cumsum(RNG.exponential(1, N)), "counter"),
        ("visit", 20240100 + RNG.integers(1, 29, N), "date"),
        ("Centroid X µm", RNG.normal(500, 9, N), "position"),
        ("e", np.log(MEASUREMENTS["b"]).round(3), "copy of another column"),
    ],
)
def test_names_and_values_decide_the_role_of_a_tables_column(name, values, reason):
    assert [c.left_out for c in read_schema(**{name: values})] == [None] * 4 + [reason]


def test_a_tables_mass_channels_have_the_marker_in_their_name():
    names = ["CD3(110:114)Dd", "CD4(Nd145)Dd", "141Pr_CD7", "Ki67((35))Eu153(Eu153Di)"]
    assert somscape.read(pd.DataFrame(RAW, columns=names)).markers == ["CD3", "CD4", "CD7", "Ki67"]


def test_x_and_y_are_positions_only_if_they_cover_an_image():
    x, y = RNG.uniform(0, 2000, (2, N))

    assert get_fitted(read_schema(x=x, y=y)) == list("abcd")
    assert get_fitted(read_schema(x=x - 1000, y=y - 1000)) == list("abcdxy")
    assert get_fitted(somscape.read(pd.DataFrame({"x": x, "y": y, "v": x * y})).schema) == list(
        "xyv"
    )


def test_an_earlier_map_is_fitted_if_there_is_nothing_else():
    table = pd.DataFrame({"id": range(N), "UMAP1": MEASUREMENTS["a"], "UMAP2": MEASUREMENTS["b"]})
    assert get_fitted(somscape.read(table).schema) == ["UMAP1", "UMAP2"]


@pytest.mark.parametrize("drop_first", [False, True])
def test_one_hot_columns_are_fitted_and_other_flags_are_not(drop_first):
    colors = pd.get_dummies(
        RNG.choice(["red", "dark_red", "id"], N), "color", drop_first=drop_first
    )
    schema = read_schema(e=RNG.random(N), f=RNG.random(N), paid=RNG.random(N) < 0.5, **colors)
    assert get_fitted(schema) == [*"abcdef", *colors]


def test_two_embeddings_are_not_joined():
    table = pa.table({name: RNG.random((9, 12)).tolist() for name in ("text1", "image")})
    assert get_fitted(somscape.read(table).schema) == []


@pytest.mark.parametrize(
    ("name", "fitted_count", "measurement_type"),
    [
        ("exports/aurora_flowai.fcs", 29, "transformed"),
        ("exports/aurora_unmixed_ctrl.fcs", 32, "linear"),
        ("exports/csv_to_fcs_sample.fcs", 4, "transformed"),
        ("exports/cycombine_test.fcs", 37, "transformed"),
        ("exports/cytek_dxp10.fcs", 10, "linear"),
        ("exports/hyperion_roi.txt", 4, "mass"),
        ("exports/mcmicro_cells.csv", 18, "plain"),
        ("exports/peacoqc_111_comp_trans.fcs", 13, "transformed"),
        ("labelled/flowsom_spleen.parquet", 11, "transformed"),
        ("qc/flowcut_gvhd_s*.fcs", 4, "transformed"),
    ],
)
def test_real_exports(data_dir, name, fitted_count, measurement_type):
    schema = somscape.read(sorted(data_dir.glob(name))).schema
    assert get_types(c for c in schema if not c.left_out) == [measurement_type] * fitted_count


def test_a_time_column_that_restarts_is_excluded():
    times = np.sort(np.random.default_rng(1).uniform(0, 60, (4, N // 4))).ravel()
    assert read_schema(Time=times)[-1].left_out == "time"
    assert read_schema(Time=np.random.default_rng(2).permutation(times))[-1].left_out is None


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("low", [-1, 0])
def test_values_near_the_float_limit_do_not_overflow(low):
    values = np.random.default_rng(1).uniform(low, 1, N) * 1.7e308
    assert read_schema(x=values)[-1].left_out is None
    assert read_schema(x=np.sort(values))[-1].left_out == "counter"
