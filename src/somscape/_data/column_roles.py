"""Which columns are measurements: one table of rules for FCS files, tables and AnnData."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from somscape._data import evidence
from somscape._data.channels import (
    Channel,
    find_transformed_channels,
    parse_mass,
    select_flow_channels,
    select_mass_channels,
    split_detector,
    strip_isotope,
)
from somscape._data.results import find_earlier_results
from somscape._data.schema import EARLIER_RESULT, Column, MeasurementType

SEVERAL_EMBEDDINGS = "one of several embeddings"
_RESULT, _SHAPE, _READING = "result of an analysis", "shape feature", "instrument reading"
_WIDTH, _COPY, _COUNTER = "pulse width", "copy of another column", "counter"

type Evidence = Callable[[np.ndarray], bool]


class Rule(NamedTuple):
    """Excludes a column whose name matches `pattern`, if its values also give the evidence.

    A name is matched as lowercase words and numbers: "cell x position" for "CellX_Position".
    The evidence differs between a general table and cytometry data; True requires none.
    """

    reason: str
    pattern: str
    in_table: Evidence | bool
    in_cytometry: Evidence | bool = True


_ENTITY = (
    "(customer|user|cell|sample|patient|subject|donor|order|invoice|account|product|item|row|event"
    "|record|object|image|file|well|plate|original|serial|phone|ticket|case|roi)"
)
_AXIS = r"\b[xyz]\b"
RULES = (
    Rule("time", r"time(?!r)|^t[lm]sw$", False),
    Rule("time", r"\b(timestamp|time stamp|datetime|unixtime)\b", True),
    Rule("time", r"\b(time|t|elapsed|seconds|epoch|frame|step)\b", evidence.is_clock, False),
    Rule("date", r"^date\b|\bdate$", evidence.is_integer, evidence.is_integer),
    Rule("position", rf"centroid|^bbox\b|bounding box|\b(cent(er|re)|cell) {_AXIS}", True),
    Rule(
        _READING,
        r"^hdr\b|event ?(count|length|info|width)|cell ?length|doublet|bead ?dist|\bpush(es)?\b"
        r"|^(ratio|center|offset|residual|amplitude|sort(ed)?|saturated|(tray|index) ?[xy])$"
        r"|^(plate location|drop|waveform|spectral)\b|\bflags$",
        False,
    ),
    Rule(
        _SHAPE,
        r"^(size|area|perimeter|eccentricity|solidity|extent|diffusivity|circularity|correlation"
        r"|aspect ratio|gradient rms|delta co ?m|center of mass|radial moment"
        r"|(long|short|major|minor) axis|(max|total) intensity)\b",
        False,
    ),
    Rule("scatter", r"^v?[fs]sc|\b[fsb]sc\b|^[fs]s\b|scatter|^light ?loss", False),
    Rule(_WIDTH, r"^(pulse |trigger (pulse )?)?(width|tof)$", False),
    Rule("QC flag", r"^remove from|outlier|\bqc\b|good (cells|vs bad)|^flow (ai|cut)\b", False),
    Rule("QC flag", r"outlier|\bqc\b", evidence.has_few_codes),
    Rule("autofluorescence", r"^af( \d)?( [ah]| index)?$|^autofluor", False),
    Rule(
        _RESULT,
        r"^(x )?((bh|fit?|opt|vi|t) ?sne|(dens|u|tri|pa ?c) ?map|phate|embed ?som)( ?[xyz])?\b"
        r"|flow ?som|pheno ?graph",
        True,
    ),
    Rule(_RESULT, r"^(meta ?)?cluster(s|id)?\b|^(pca?|dc|som) \d+$", False),
    Rule(
        "identifier",
        rf"^{_ENTITY} ?(#|id|no|nr|num|number|index|idx)?$|^index$",
        evidence.is_integer,
    ),
    Rule(
        "identifier",
        r"(^| )(#|ids?|uid|identifier|idx|barcode|code|ean|isbn|key|sku|ssn|plz|postcode|zip"
        r"|zipcode|(tele)?phone|serial)$|^(id|zip) [a-z]|^(unnamed|index level)\b"
        rf"|{_ENTITY} (no|nr|number|index)$",
        evidence.is_integer,
        evidence.is_integer,
    ),
    Rule("identifier", r"\b(no|nr|number|index)$", evidence.has_keys, evidence.has_keys),
    Rule(
        "label",
        r"^(batch|class|cluster|group|labels?|target)( input)?$",
        evidence.is_integer,
        evidence.is_integer,
    ),
    Rule(
        "label",
        r"\b(batch|class|(meta)?clusters?|group|labels?|target|cell ?type|population|phenotype)"
        r"( [\d ]+)?$|\b(leiden|louvain|k ?means|h?dbscan|snn res)\b",
        evidence.has_few_codes,
        evidence.has_few_codes,
    ),
)
#: These names are positions in cytometry data, and in a table whose rows cover an image.
_COORDINATE = re.compile(
    rf"^[xyz]( ?(min|max|um|µm|μm|m|px|pixels?))?$|^orientation$"
    rf"|(?=.*{_AXIS}).*\b(pos|position|loc|location|coord|coordinate|global|local|spatial)\b"
)
_QUANTITY = re.compile(r"price|amount|income|revenue|salary|cost|value|count|total|sales|volume")
_TRANSFORM_WORD = re.compile(r"\b(a(rc)?sinh|logicle|biexp|log( \d+| 1 p)?|scaled|transformed)\b")
_DIGIT = re.compile(r"\d")
_WORD = re.compile(r"IDs|[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+|#|[^\W\d_]+")

#: The values of $PnTYPE, from FCS 3.2, of channels that measure no marker.
_TYPE_REASONS = {
    "forward scatter": "scatter",
    "side scatter": "scatter",
    "time": "time",
    "index": "identifier",
    "classification": _RESULT,
}
#: If fewer columns would remain, evidence from values alone does not exclude a float column.
_MIN_REMAINING = 3
_MAX_COMPARED_COLUMNS = 256


@lru_cache(2**16)
def _split_words(name: str) -> str:
    return " ".join(_WORD.findall(name)).lower()


@lru_cache(2**16)
def _match_rules(name: str) -> list[Rule]:
    return _match_words(_DIGIT.sub("0", _split_words(name)))


@lru_cache(4096)  # The names of a wide table often differ only in digits.
def _match_words(words: str) -> list[Rule]:
    return [rule for rule in RULES if re.search(rule.pattern, words)]


@lru_cache(2**16)
def _is_coordinate(name: str) -> bool:
    return bool(_COORDINATE.match(_split_words(name)))


def _apply_rules(name: str, values: np.ndarray, is_cytometry: bool) -> str | None:
    """Return why a column is no measurement, from its name and `values`, or its values alone."""
    for rule in _match_rules(name):
        test = rule.in_cytometry if is_cytometry else rule.in_table
        if test is True or (test and test(values)):
            return rule.reason
    if evidence.is_typical_measurement(values):
        return None
    if evidence.is_date(values):
        return "date"
    if evidence.is_epoch_time(values) and not _QUANTITY.search(_split_words(name)):
        return "time"
    if evidence.is_serial(values) and not _QUANTITY.search(_split_words(name)):
        return "identifier"
    return _COUNTER if evidence.is_counter(values) else None


def assign_roles(
    columns: Sequence[Column],
    head: Callable[[int], np.ndarray],
    flags: Collection[str] = (),
    channel_names: Mapping[str, str] | None = None,
) -> tuple[Column, ...]:
    """Return the schema of a table, with `left_out` set for the columns that are no measurements.

    Parameters
    ----------
    head : returns the first `HEAD_ROWS` values of the numeric column at an index.
    flags : the boolean columns.
    channel_names : the $PnN of the columns that are named otherwise.
    """
    earlier = find_earlier_results([column.name for column in columns])
    reasons = {j: EARLIER_RESULT for j, column in enumerate(columns) if column.name in earlier}
    indices = [
        j for j, c in enumerate(columns) if c.numeric and not c.left_out and j not in reasons
    ]
    schema = list(columns)
    channels = []
    for column in (columns[j] for j in indices if columns[j].measurement_type != "embedding"):
        name, _, marker = (channel_names or {}).get(column.name, column.name).partition(" :: ")
        if not marker and parse_mass(name):  # As in "CD4(Nd145)Dd" and "145Nd_CD4".
            marker = strip_isotope(name, name).partition("(")[0].strip("_ ")
        channels.append(Channel(name, column.marker or marker or None))
    if len(channels) < len(indices):
        is_ambiguous = len(find_embeddings(columns)) > 1
        for j in indices:
            if columns[j].measurement_type != "embedding":
                reasons[j] = "not part of the embedding"
            elif is_ambiguous:
                reasons[j] = SEVERAL_EMBEDDINGS
    elif _is_cytometry([channel.name for channel in channels]):
        values = np.column_stack([head(j) for j in indices])
        described = describe_channels(tuple(channels), values, [2**18] * len(indices))
        # FlowJo exports "channel values" as integer positions on its transformed axes.
        on_axes = ((values >= 0) & (values <= 4096) & (values == np.rint(values))).all()
        for j, column in zip(indices, described, strict=True):
            if on_axes and column.measurement_type == "linear":
                column = replace(column, measurement_type="transformed")
            schema[j] = replace(column, name=columns[j].name)
    else:
        guesses = _guess_table_roles({columns[j].name: head(j) for j in indices}, flags)
        reasons |= {j: guesses[columns[j].name] for j in indices if columns[j].name in guesses}
    return tuple(
        replace(c, left_out=reasons[j]) if j in reasons else c for j, c in enumerate(schema)
    )


def find_embeddings(schema: Sequence[Column]) -> dict[str, list[Column]]:
    """Group the columns of each embedding under the prefix that `make_array_names` gave them."""
    embeddings: dict[str, list[Column]] = {}
    prefix = None
    for column in schema:
        if column.measurement_type != "embedding":
            continue
        if prefix is not None and column.name.startswith(f"{prefix}{len(embeddings[prefix])}"):
            embeddings[prefix].append(column)
        elif column.name.endswith("0"):
            embeddings[prefix := column.name[:-1]] = [column]
        else:  # Named columns in one unit, such as genes.
            return {}
    return embeddings


def _is_cytometry(names: Sequence[str]) -> bool:
    sides = {name[:3] for name in names if re.match(r"[FS]SC[-_. ]?([AH]|Area|Height)$", name)}
    return (
        len(sides) == 2
        or sum(bool(parse_mass(n) or n.startswith(("Comp-", "FJComp-"))) for n in names) >= 3
    )


def _guess_table_roles(values: Mapping[str, np.ndarray], flags: Collection[str]) -> dict[str, str]:
    one_hot = evidence.find_one_hot_columns(values)
    has_few_flags = 2 * len(flags) < len(values)
    reasons = {}
    for name, column in values.items():
        if name in flags and has_few_flags and name not in one_hot:
            reasons[name] = "flag"
        elif name not in one_hot and (reason := _apply_rules(name, column, False)):
            reasons[name] = reason
    coordinates = [name for name in values if _is_coordinate(name)]
    is_image = sum(evidence.covers_axis(values[name]) for name in coordinates) > 1
    weak_reasons = {name: reason for name, reason in reasons.items() if reason == _COUNTER}
    if is_image or "position" in reasons.values():
        weak_reasons |= dict.fromkeys(coordinates, "position")
    reasons = {name: reason for name, reason in reasons.items() if reason != _COUNTER}
    excluded = reasons.keys() | weak_reasons.keys()
    weak_reasons |= _find_copies({n: v for n, v in values.items() if n not in excluded})
    if len(values) - len(weak_reasons | reasons) >= _MIN_REMAINING:
        reasons = weak_reasons | reasons
    if len(reasons) < len(values):
        return reasons
    # A table with nothing else to fit holds measurements, whatever they look like.
    reasons = {name: r for name, r in reasons.items() if r not in (_RESULT, "position")}
    return reasons if len(reasons) < len(values) else {}


def _find_copies(values: Mapping[str, np.ndarray]) -> dict[str, str]:
    """Of columns that are monotonic functions of each other, keep the untransformed or first."""
    if len(values) > _MAX_COMPARED_COLUMNS:
        return {}
    names = sorted(values, key=lambda name: bool(_TRANSFORM_WORD.search(_split_words(name))))
    return {names[j]: _COPY for j in evidence.find_monotonic_copies([values[n] for n in names])}


def describe_channels(
    channels: tuple[Channel, ...],
    values: np.ndarray,
    ranges: Sequence[float],
    cytometer: str = "",
    transformed_indices: Collection[int] = (),
) -> tuple[Column, ...]:
    """Return the schema of cytometry data.

    Parameters
    ----------
    values : the scaled values of consecutive events.
    ranges : each channel's $PnR.
    transformed_indices : the channels whose keywords prove that they are transformed.
    """
    is_cytof = "cytof" in cytometer.lower()
    columns, indices = _describe_by_name(channels, is_cytof)
    if indices.unknown:
        fitted = {channels[j].name: values[:, j] for j in indices.signal if not columns[j].left_out}
        guesses = _guess_channel_roles([channels[j].name for j in indices.unknown], fitted)
        if guesses and len(guesses) < len(fitted):
            columns, indices = _describe_by_name(channels, is_cytof, tuple(guesses.items()))

    signal, transformed = indices.signal, set(transformed_indices)
    if signal and not all(columns[j].measurement_type == "log" for j in signal):
        judged = [j for j in signal if not columns[j].left_out] or signal
        is_mass = columns[signal[0]].measurement_type == "mass"
        mask = find_transformed_channels(
            values[:, judged], [ranges[j] for j in judged], is_mass, values[:, indices.scatter]
        )
        transformed.update(judged[j] for j in np.flatnonzero(mask))
        if transformed:  # The other channels follow, if their values allow it.
            others = [j for j in signal if j not in judged]
            transformed.update(j for j in others if not (np.abs(values[:, j]) > 20).any())
    # Some instruments store logarithms as floats, beside the linear values.
    if indices.log_named and not (np.abs(values[:, indices.log_named]) > 8).any():
        transformed.update(indices.log_named)
    if not transformed:
        return columns
    schema = list(columns)
    is_majority = 2 * len(transformed.intersection(signal)) > len(signal)
    for j, column in enumerate(columns):
        if column.measurement_type not in ("mass", "linear"):
            continue
        if j in transformed:
            schema[j] = replace(column, measurement_type="transformed")
        elif is_majority and not column.left_out and j not in indices.labeled:
            schema[j] = replace(column, left_out="no label, and not transformed like the others")
    return tuple(schema)


def _guess_channel_roles(names: Sequence[str], fitted: Mapping[str, np.ndarray]) -> dict[str, str]:
    """Apply the rules that need values to `names`, the `fitted` channels not named as detectors."""
    # Among floats, a channel of integer codes is an annotation.
    has_floats = 2 * sum(not evidence.is_integer(v) for v in fitted.values()) > len(fitted)
    reasons = {}
    for name in names if len(fitted) > _MIN_REMAINING else filter(_match_rules, names):
        if reason := _apply_rules(name, fitted[name], True):
            reasons[name] = reason
        elif has_floats and evidence.has_few_codes(fitted[name]) and fitted[name].any():
            reasons[name] = "label"
    copies = _find_copies({name: v for name, v in fitted.items() if name not in reasons})
    return reasons | {name: reason for name, reason in copies.items() if name in names}


class _ChannelIndices(NamedTuple):
    signal: list[int]
    scatter: list[int]
    log_named: list[int]
    labeled: list[int]  #: With a marker, or named after one.
    unknown: list[int]  #: Fitted, but not named as a detector or an isotope.


@lru_cache(64)  # The files of a study share their channels.
def _describe_by_name(
    channels: tuple[Channel, ...], is_cytof: bool, guesses: tuple[tuple[str, str], ...] = ()
) -> tuple[tuple[Column, ...], _ChannelIndices]:
    names = [channel.name for channel in channels]
    known = dict(guesses) | dict.fromkeys(find_earlier_results(names), EARLIER_RESULT)
    detector_counts = Counter(split_detector(name)[0] for name in names)
    reasons = [known.get(c.name) or _get_name_reason(c, detector_counts) for c in channels]
    signal = [j for j, reason in enumerate(reasons) if reason in (None, "autofluorescence")]
    scatter = [j for j, reason in enumerate(reasons) if reason == "scatter"]
    # CATALYST writes a CyTOF's $CYT for fluorescence too.
    is_mass = (is_cytof and not scatter) or any(map(parse_mass, names))
    select = select_mass_channels if is_mass else select_flow_channels
    for j, reason in zip(signal, select([channels[j] for j in signal]), strict=True):
        reasons[j] = reasons[j] or channels[j].left_out or reason
    for fallback in "scatter", _SHAPE, _RESULT, "position":
        if all(reasons):
            is_width = [bool(re.search(r"(w|width)$", name, re.IGNORECASE)) for name in names]
            reasons = [
                None if r == fallback and not w else r
                for r, w in zip(reasons, is_width, strict=True)
            ]

    columns = []
    for j, (channel, reason) in enumerate(zip(channels, reasons, strict=True)):
        measurement_type: MeasurementType = "mass" if is_mass else "linear"
        if channel.is_log_amplified and (j in signal or j in scatter):
            measurement_type = "log"
        elif j not in signal:
            measurement_type = "plain"
        columns.append(Column(channel.name, channel.marker, True, reason, measurement_type))
    is_detector = [parse_mass(n) or split_detector(n)[1] or re.match(r"FL\d", n) for n in names]
    log_named = [j for j, name in enumerate(names) if "log" in split_detector(name)[1]]
    unknown = [
        j
        for j in signal
        if not reasons[j] and (not is_detector[j] or names[j].lower().endswith("_log"))
    ]
    labeled = [
        j for j in signal if channels[j].marker not in (None, names[j]) or not is_detector[j]
    ]
    return tuple(columns), _ChannelIndices(signal, scatter, log_named, labeled, unknown)


def _get_name_reason(channel: Channel, detector_counts: Mapping[str, int]) -> str | None:
    """Return why a channel measures no marker, where its name or type suffices as evidence."""
    for rule in _match_rules(channel.name):
        if rule.in_cytometry is True and not parse_mass(channel.name):
            return rule.reason
    if _is_coordinate(channel.name):
        return "position"
    detector, feature = split_detector(channel.name)
    if (
        detector_counts[detector] > 1
        or channel.name.endswith("-W")
        or re.match(r"fl ?\d", detector)
    ):
        if re.search(r"\b((lin|log)?w|width|tof)\b", feature):
            return _WIDTH
        if feature == "t":
            return "time"
    for rule in _match_rules(channel.marker or ""):
        if rule.reason in ("scatter", "autofluorescence"):
            return rule.reason
    return _TYPE_REASONS.get(_split_words(channel.type))
