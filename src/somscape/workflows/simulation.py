"""A small simulated mass cytometry study, as raw files in two batches, for `somscape demo`."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from somscape.io.fcs.writer import write_fcs
from somscape.io.metadata_table import write_metadata_table

_TYPE_MARKERS = {
    "CD3": "Er170Di",
    "CD4": "Nd145Di",
    "CD8": "Nd146Di",
    "CD45RA": "Nd143Di",
    "CD25": "Tm169Di",
    "CD19": "Nd142Di",
    "CD27": "Er167Di",
    "CD56": "Yb176Di",
    "CD16": "Nd148Di",
    "CD14": "Gd160Di",
    "HLA-DR": "Yb174Di",
    "CD123": "Eu151Di",
}
_STATE_MARKERS = {"pS6": "Yb172Di", "pSTAT5": "Nd150Di", "Ki-67": "Dy162Di"}
_MARKERS = _TYPE_MARKERS | _STATE_MARKERS
_DNA_CHANNELS = {"Ir191Di": "DNA1", "Ir193Di": "DNA2"}
#: The metals of calibration beads. The first also stains CD123, so beads resemble dendritic cells.
_BEAD_CHANNELS = ("Eu151Di", "Ce140Di", "Eu153Di", "Ho165Di", "Lu175Di")
_CHANNELS = (*_MARKERS.values(), *_DNA_CHANNELS, *_BEAD_CHANNELS[1:])
_N_DONORS, _N_CELLS = 8, 6000
_BEAD_FRACTION, _FUSED_FRACTION = 0.02, 0.01
#: The factors by which the second batch's staining differs from the first's.
_BATCH_GAINS = {"CD3": 0.35, "CD4": 2.2, "CD45RA": 0.4, "CD19": 2.5, "CD14": 0.45, "HLA-DR": 2.0}
_CLOGGED_FILE, _CLOGGED_EVENTS = "donor3_control.fcs", slice(2400, 3000)


class _CellType(NamedTuple):
    fraction: float
    levels: dict[str, float]  #: As asinh(x/5); the markers not named are negative.
    stimulated_levels: dict[str, float] = {}  # noqa: RUF012
    stimulated_factor: float = 1.0  #: As a multiple of `fraction`.


_CELL_TYPES = {
    "naive CD4 T": _CellType(0.21, {"CD3": 4.2, "CD4": 3.9, "CD45RA": 3.6, "CD27": 3.2}),
    "memory CD4 T": _CellType(0.17, {"CD3": 4.0, "CD4": 4.0, "CD27": 2.6, "CD25": 0.9}),
    "regulatory T": _CellType(
        0.025, {"CD3": 3.8, "CD4": 3.6, "CD27": 3.1, "CD25": 3.7}, {"pSTAT5": 2.4}
    ),
    "naive CD8 T": _CellType(0.12, {"CD3": 4.1, "CD8": 4.5, "CD45RA": 3.9, "CD27": 3.3}),
    "memory CD8 T": _CellType(0.09, {"CD3": 3.9, "CD8": 4.2, "CD45RA": 0.8, "CD27": 1.2}),
    "naive B": _CellType(0.075, {"CD19": 3.9, "HLA-DR": 4.2, "CD45RA": 4.1}, {"pS6": 3.6}),
    "memory B": _CellType(
        0.035, {"CD19": 4.1, "HLA-DR": 3.9, "CD45RA": 3.7, "CD27": 3.3}, {"pS6": 3.2}
    ),
    "NK": _CellType(0.1, {"CD56": 3.4, "CD16": 4.0, "CD45RA": 3.8, "CD8": 0.9}),
    "classical monocytes": _CellType(
        0.145, {"CD14": 4.2, "HLA-DR": 3.5, "CD4": 1.5, "CD123": 0.9}, stimulated_factor=0.5
    ),
    "CD16 monocytes": _CellType(0.028, {"CD14": 1.6, "CD16": 3.9, "HLA-DR": 3.9, "CD4": 1.3}),
    "plasmacytoid DC": _CellType(0.002, {"CD123": 4.8, "HLA-DR": 3.8, "CD45RA": 3.6, "CD4": 2.6}),
}


#: "/" separates a population from its parent.
MARKER_TABLE = {
    "T/naive CD4": "CD3+ CD4+ CD8- CD45RA+ CD25-",
    "T/memory CD4": "CD3+ CD4+ CD8- CD45RA- CD25-",
    "T/regulatory": "CD3+ CD4+ CD8- CD25+",
    "T/CD8": "CD3+ CD4- CD8+",
    "B": "CD3- CD19+ HLA-DR+",
    "NK": "CD3- CD56+ CD16+ HLA-DR-",
    "classical monocytes": "CD3- CD14+ CD16- HLA-DR+",
    "CD16 monocytes": "CD3- CD56- CD16+ HLA-DR+",
    "plasmacytoid DC": "CD3- CD19- CD14- CD123+ HLA-DR+",
}


def write_study(directory: Path, seed: int = 0) -> list[Path]:
    """Write the sample sheet, panel, marker table and raw FCS files, and return the latter."""
    rng = np.random.default_rng(seed)
    sheet: dict[str, list[str]] = {"file": [], "condition": [], "donor": [], "batch": []}
    for number in range(1, _N_DONORS + 1):
        donor_factors = rng.lognormal(0, 0.2, len(_CELL_TYPES))
        staining = rng.normal(1, 0.025, len(_MARKERS))
        batch, gains = ("day1", {}) if number <= _N_DONORS // 2 else ("day2", _BATCH_GAINS)
        for condition in ("control", "stimulated"):
            name = f"donor{number}_{condition}.fcs"
            levels = _draw_cells(rng, donor_factors, staining, stimulated=condition == "stimulated")
            counts = 5 * np.sinh(levels) * [gains.get(marker, 1) for marker in _MARKERS]
            write_fcs(
                directory / name,
                _acquire_events(rng, counts, has_clog=name == _CLOGGED_FILE),
                ["Time", "Event_length", *_CHANNELS],
                ["", "", *_MARKERS, *_DNA_CHANNELS.values(), *[""] * len(_BEAD_CHANNELS[1:])],
                {"$CYT": "Simulated CyTOF", "$COM": "Simulated by somscape demo; not real cells."},
            )
            cells = name, condition, f"donor{number}", batch
            for column, cell in zip(sheet.values(), cells, strict=True):
                column.append(cell)
    write_metadata_table(directory / "samples.csv", sheet)
    classes = ["type" if marker in _TYPE_MARKERS else "state" for marker in _MARKERS]
    panel = {"channel": list(_MARKERS.values()), "marker": list(_MARKERS), "marker_class": classes}
    write_metadata_table(directory / "panel.csv", panel)
    markers = {"population": list(MARKER_TABLE), "markers": list(MARKER_TABLE.values())}
    write_metadata_table(directory / "markers.csv", markers)
    return [directory / name for name in sheet["file"]]


def _acquire_events(rng: np.random.Generator, counts: np.ndarray, *, has_clog: bool) -> np.ndarray:
    """Return the time, the event length and `_CHANNELS`, with beads and fused events."""
    event_count = len(counts)
    dna = rng.lognormal(np.log(400), 0.15, (event_count, 1)) * [1, 1.7]
    values = np.c_[counts, dna, rng.exponential(0.3, (event_count, len(_BEAD_CHANNELS) - 1))]
    lengths, intervals = rng.normal(24, 3, event_count), rng.exponential(3, event_count)
    draws = rng.random(event_count)
    fused, beads = np.flatnonzero(draws > 1 - _FUSED_FRACTION), draws < _BEAD_FRACTION
    values[fused] += values[fused - 1]
    lengths[fused] += lengths[fused - 1] + 10
    bead_levels = np.where(np.isin(_CHANNELS, _BEAD_CHANNELS), 1500, 0.5)
    values[beads] = bead_levels * rng.lognormal(0, 0.15, values[beads].shape)
    if has_clog:
        intervals[_CLOGGED_EVENTS] *= 8
        values[_CLOGGED_EVENTS] *= 0.3
    return np.c_[intervals.cumsum(), lengths.round(), values]


def _draw_cells(
    rng: np.random.Generator, donor_factors: np.ndarray, staining: np.ndarray, *, stimulated: bool
) -> np.ndarray:
    fractions, centers = donor_factors * rng.lognormal(0, 0.05, len(donor_factors)), []
    for i, cell_type in enumerate(_CELL_TYPES.values()):
        fractions[i] *= cell_type.fraction * (cell_type.stimulated_factor if stimulated else 1)
        levels = dict.fromkeys(_STATE_MARKERS, 0.7) | cell_type.levels
        levels |= cell_type.stimulated_levels if stimulated else {}
        centers.append([levels.get(marker, 0.15) for marker in _MARKERS])
    types = rng.choice(
        len(fractions), int(_N_CELLS * rng.uniform(0.8, 1.2)), p=fractions / fractions.sum()
    )
    cells = (np.array(centers) * staining)[types]
    size = rng.normal(1, 0.07, (len(cells), 1))  # A larger cell has more of every marker.
    return np.abs(cells * size + rng.normal(0, 0.25 + 0.06 * cells))
