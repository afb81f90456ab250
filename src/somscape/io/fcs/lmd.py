"""Beckman Coulter's .lmd files, which store the same events twice.

The first copy is FCS 2.0: the protocol's channels at 10 bits, compensated, with their markers.
The second is FCS 3.0: every detector at full resolution, uncompensated and without markers.
"""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from somscape._data.channels import split_detector
from somscape.io.fcs.segments import DataSet
from somscape.io.fcs.spillover import SPILLOVER_KEYS, Spillover
from somscape.io.fcs.text import Keywords, parse_number

#: Our keyword for a detector that was recorded although the protocol does not use it.
UNUSED_KEY = "P{}UNUSED"
_COPY_SPECIFIC_KEY = re.compile(r"[$@]P\d|\$DFC|\$PKN?\d|@Acquisition Protocol", re.IGNORECASE)


def are_copies(first: DataSet, second: DataSet) -> bool:
    return first.version == "2.0" < second.version and first.event_count == second.event_count


def merge_copies(first: DataSet, second: DataSet) -> DataSet:
    """Return the second copy with the markers, compensation and description of the first."""
    markers: dict[str, str] = {}
    for name, marker in zip(*map(first.get_channel_values, ("$P{}N", "$P{}S")), strict=True):
        detector = split_detector(name)[0]
        markers[detector] = markers.get(detector) or ("" if marker == name else marker)

    added = {k: value for k, value in first.keywords.items() if not _COPY_SPECIFIC_KEY.match(k)}
    names = second.get_channel_values("$P{}N")
    detectors = [split_detector(name)[0] for name in names]
    has_common_detector = any(d in markers and d.startswith("fl") for d in detectors)
    for number, detector in enumerate(detectors, 1):
        if markers.get(detector):
            added[f"$P{number}S"] = markers[detector]
        elif has_common_detector and detector not in markers:
            added[UNUSED_KEY.format(number)] = "not in the protocol"
    if not any(key in second.keywords for key in SPILLOVER_KEYS):
        added |= _convert_compensation(first.keywords, names, detectors)
    return replace(second, keywords=Keywords() | added | second.keywords)


def _convert_compensation(
    keywords: Keywords, names: Sequence[str], detectors: Sequence[str]
) -> dict[str, str]:
    """Convert $DFCiTOj, the percentage of FLi that spills into FLj, to $SPILLOVER."""
    by_number: dict[str, str] = {}
    for name, detector in zip(names, detectors, strict=True):
        if match := re.fullmatch(r"fl(\d\d?)", detector):
            by_number.setdefault(match[1], name)
    if not by_number:
        return {}
    texts = [[keywords.get_text(f"$DFC{i}TO{j}") for j in by_number] for i in by_number]
    matrix = np.array([[parse_number(text) or 0 for text in row] for row in texts]) / 100
    np.fill_diagonal(matrix, 1)
    return {"$SPILLOVER": Spillover(tuple(by_number.values()), matrix).format_keyword()}
