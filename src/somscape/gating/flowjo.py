"""The gates of a FlowJo 10 workspace."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from urllib.parse import unquote
from xml.etree.ElementTree import Element

import numpy as np

from somscape._base.errors import InputError
from somscape.gating import elements
from somscape.gating.elements import get_child, get_number, get_text
from somscape.gating.shapes import (
    Axis,
    Boolean,
    Compensation,
    Ellipsoid,
    Polygon,
    Rectangle,
    Shape,
    to_matrix,
)
from somscape.gating.tree import Gate, GateTree, SampleGates, format_acquisition
from somscape.io.fcs.text import parse_number
from somscape.preprocessing.transforms import MIN_PARAMETER, NONE, Transform

_NODE_TAGS = {"Population", "AndNode", "OrNode", "NotNode"}
#: An ellipse's coordinates are on a display of this many bins.
_DISPLAY_BINS = 256
_BIEX_CHANNELS = 4096
#: Limits are this fraction inside the display, so that a gate that ends on its edge covers them.
_EDGE_MARGIN = 1e-6


def parse_workspace(root: Element) -> tuple[GateTree, tuple[SampleGates, ...]]:
    """Return the most common gates, for files that are not listed, and those of each sample."""
    parsers = [_SampleParser(sample) for sample in root.iterfind("SampleList/Sample")]
    samples = {p: SampleGates(p.file_name, p.acquisition, p.parse_tree()) for p in parsers}
    samples = {parser: entry for parser, entry in samples.items() if entry.tree}
    if not samples:
        return GateTree(), ()
    paths = {parser: frozenset(g.path for g in entry.tree) for parser, entry in samples.items()}
    geometries = {parser: _get_geometry(parser.sample) for parser in samples}
    path_counts, geometry_counts = Counter(paths.values()), Counter(geometries.values())
    geometry_counts.update(map(_get_geometry, root.iterfind("Groups/GroupNode")))
    # Weighting by the gate count keeps compensation controls, which have few, from winning.
    common = max(
        samples,
        key=lambda p: (path_counts[paths[p]] * len(paths[p]), geometry_counts[geometries[p]]),
    )
    return _SampleParser(common.sample, is_template=True).parse_tree(), tuple(samples.values())


class _SampleParser:
    """If `is_template`, the gates are for other files, with their own clock and matrix."""

    def __init__(self, sample: Element, *, is_template: bool = False) -> None:
        self.sample, self._is_template = sample, is_template
        self._node = get_child(sample, "SampleNode")
        self._keywords = {
            keyword.get("name", "").upper(): keyword.get("value", "")
            for keyword in sample.iterfind("Keywords/Keyword")
        }
        uri = next((unquote(e.get("uri", "")) for e in sample.iterfind("DataSet")), "")
        self.file_name = uri.replace("\\", "/").rpartition("/")[2] or self._node.get("name", "")
        self.acquisition = format_acquisition(self._keywords)
        self._transforms = {
            parameter.get("name"): transform
            for transform in sample.iterfind("Transformations/*")
            for parameter in transform
        }
        self._matrix = sample.find("spilloverMatrix")
        self._compensation: Compensation | None = None
        self._axes: dict[tuple[str, bool], tuple[Axis, tuple[float, float] | None]] = {}

    def parse_tree(self) -> GateTree:
        nodes = list(self._iterate_nodes(self._node, ""))
        paths, gates = {path for path, _, _ in nodes}, []
        for path, parent, node in nodes:
            with elements.name_gate_in_errors(path):
                gates.append(self._parse_gate(node, parent, paths))
        return GateTree(tuple(gates))

    def _iterate_nodes(self, node: Element, parent: str) -> Iterator[tuple[str, str, Element]]:
        for child in node.iterfind("Subpopulations/*"):
            if child.tag in _NODE_TAGS or child.find("Subpopulations/Population") is not None:
                path = f"{parent}/" * bool(parent) + get_text(child, "name")
                yield path, parent, child
                yield from self._iterate_nodes(child, path)

    def _parse_gate(self, node: Element, parent: str, paths: set[str]) -> Gate:
        name, is_negated = get_text(node, "name"), node.tag == "NotNode"
        if node.tag not in _NODE_TAGS:
            raise InputError(f"<{node.tag}> is not supported.")
        operands = [get_text(e, "name") for e in node.iterfind("Dependents/Dependent")]
        # A NotNode has a copy of its operand's gate, which outlives the operand.
        if node.tag != "Population" and not (is_negated and paths.isdisjoint(operands)):
            pairs = tuple((path, is_negated) for path in operands)
            return Gate(name, Boolean("or" if node.tag == "OrNode" else "and", pairs), parent)
        gate = get_child(node, "Gate/*")
        is_inverted = (gate.get("eventsInside") == "0") != is_negated
        return Gate(name, self._parse_shape(gate), parent, is_inverted)

    def _parse_shape(self, gate: Element) -> Shape:
        if gate.tag not in ("RectangleGate", "PolygonGate", "EllipsoidGate"):
            raise InputError(f"<{gate.tag}> is not supported. Redraw it as a polygon.")
        dimensions, is_rectangle = gate.findall("dimension"), gate.tag == "RectangleGate"
        if not is_rectangle and len(dimensions) != 2:
            raise InputError(f"it needs 2 dimensions; got {len(dimensions)}.")
        names = [get_text(get_child(d, "fcs-dimension"), "name") for d in dimensions]
        parsed = [self._get_axis(name, needs_scale=not is_rectangle) for name in names]
        axes, ranges = tuple(axis for axis, _ in parsed), [ends for _, ends in parsed]
        if is_rectangle:
            bounds = map(_parse_bounds, dimensions, axes, strict=True)
            return Rectangle(tuple(replace(axis, limits=None) for axis in axes), tuple(bounds))
        if gate.tag == "PolygonGate":
            columns = zip(axes, elements.get_vertices(gate).T, strict=True)
            return Polygon(axes, to_matrix(np.array([axis.transform(x) for axis, x in columns]).T))
        if None in ranges:
            raise InputError("the workspace does not give the range of its axes.")
        return _parse_ellipse(gate, axes, np.array(ranges))

    def _get_axis(self, name: str, needs_scale: bool) -> tuple[Axis, tuple[float, float] | None]:
        if (name, needs_scale) not in self._axes:
            self._axes[name, needs_scale] = self._parse_axis(name, needs_scale)
        return self._axes[name, needs_scale]

    def _parse_axis(self, name: str, needs_scale: bool) -> tuple[Axis, tuple[float, float] | None]:
        """Return the axis, and the transformed values at the ends of its display."""
        transform, ends, limits, gain = NONE, None, None, 1.0
        if (element := self._transforms.get(name)) is not None:
            if elements.is_time(name) and "gain" in element.attrib:
                gain = get_number(element, "gain")
            try:
                transform, ends = _parse_transform(element)
                margin = _EDGE_MARGIN * (ends[1] - ends[0])
                low, high = transform.inverse(np.add(ends, [margin, -margin])).tolist()
                limits = None if elements.is_time(name) else (low, high)
            except InputError:
                if needs_scale:
                    raise
        channel, compensation = name, None
        if (matrix := self._matrix) is not None:
            prefix, suffix = matrix.get("prefix", "Comp-"), matrix.get("suffix", "")
            dyes = [get_text(row, "parameter") for row in matrix.iterfind("spillover")]
            if dye := next((dye for dye in dyes if prefix + dye + suffix == name), None):
                self._compensation = self._compensation or _parse_matrix(matrix)
                channel, compensation = dye, self._compensation
        if not self._is_template:
            return Axis(channel, transform, None, compensation or "none", gain, limits), ends
        is_own = compensation and matrix is not None and matrix.get("name") == "Acquisition-defined"
        marker = self._get_marker(channel)
        return Axis(
            channel,
            transform,
            marker,
            "file" if is_own else compensation or "none",
            1.0 if gain == 1 else None,
            limits,
        ), ends

    def _get_marker(self, channel: str) -> str | None:
        for key, value in self._keywords.items():
            if key.startswith("$P") and key.endswith("N") and value.replace("/", "_") == channel:
                return self._keywords.get(f"{key[:-1]}S", "").strip() or None
        return None


def _parse_bounds(dimension: Element, axis: Axis) -> tuple[float | None, float | None]:
    """Open each bound that crosses the edge of the display, on which off-scale events lie."""
    low, high = elements.get_bounds(dimension)
    if axis.limits is None:
        return low, high
    start, stop = -math.inf if low is None else low, math.inf if high is None else high
    covers_low, covers_high = (start <= limit < stop for limit in axis.limits)
    return None if covers_low else low, None if covers_high else high


def _get_geometry(node: Element) -> tuple[float, ...]:
    """Return the coordinates of the gates below `node`."""
    tags, keys = ("coordinate", "dimension"), ("value", "min", "max")
    texts = (e.get(key, "") for e in node.iter() if e.tag in tags for key in keys)
    return tuple(filter(None, map(parse_number, texts)))


def _parse_matrix(matrix: Element) -> Compensation:
    if elements.is_true(matrix.get("spectral")):
        raise InputError("FlowJo's spectral unmixing is not supported. Export unmixed files.")
    rows = {
        get_text(row, "parameter"): {get_text(e, "parameter"): get_number(e) for e in row}
        for row in matrix.iterfind("spillover")
    }
    values = [[row.get(detector, 0.0) for detector in rows] for row in rows.values()]
    return Compensation(tuple(rows), tuple(rows), to_matrix(values))


def _parse_transform(element: Element) -> tuple[Transform, tuple[float, float]]:
    """Return the transform, and its values at the two ends of the display."""
    match element.tag:
        case "linear":
            return NONE, (get_number(element, "minRange"), get_number(element, "maxRange"))
        case "log":
            low = math.log10(get_number(element, "offset"))
            return Transform("log", (MIN_PARAMETER,)), (low, low + get_number(element, "decades"))
        case "fasinh":
            transform, low, high = elements.parse_fasinh(element)
            return transform, (low, high)
        case "logicle":
            return elements.parse_logicle(element), (0, 1)
        case "biex":
            parameters = (get_number(element, key) for key in ("maxRange", "width", "pos", "neg"))
            return convert_biex(*parameters), (0, 1)
    raise InputError(f"the transform <{element.tag}> is not supported.")


def convert_biex(top: float, width_basis: float, decades: float, negative: float) -> Transform:
    """Return the logicle scale that FlowJo's biexponential table samples.

    FlowJo moves zero to a whole channel, at most halfway up the axis, by changing the decades.
    """
    width, negative = math.log10(-width_basis) / 2, max(negative, 0)
    total = decades + negative
    if zero := min(int((width + negative) / total * _BIEX_CHANNELS), _BIEX_CHANNELS // 2):
        total = (width + negative) * _BIEX_CHANNELS / zero
    m = max(total - negative, 2 * width + negative)
    # `top` is where the positive exponential alone would end, which a large value shows.
    unit = Transform("logicle", (1.0, width, m, negative))
    scale = 10 ** (2 * total) / float(unit.inverse(np.array([3.0]))[0])
    return Transform("logicle", (top * scale, width, m, negative))


def _parse_ellipse(gate: Element, axes: tuple[Axis, ...], ranges: np.ndarray) -> Ellipsoid:
    foci = elements.get_vertices(get_child(gate, "foci"))
    edge = elements.get_vertices(get_child(gate, "edge"))
    if len(foci) != 2 or not len(edge):
        raise InputError("an ellipse needs two foci and points on its edge.")
    center, offset = foci.mean(axis=0), (foci[1] - foci[0]) / 2
    major_squared = ((edge - center) ** 2).sum(axis=1).max()
    covariance = (major_squared - offset @ offset) * np.eye(2) + np.outer(offset, offset)
    bin_widths = (ranges[:, 1] - ranges[:, 0]) / _DISPLAY_BINS
    center = ranges[:, 0] + center * bin_widths
    covariance *= np.outer(bin_widths, bin_widths)
    return Ellipsoid(axes, tuple(center.tolist()), to_matrix(covariance))
