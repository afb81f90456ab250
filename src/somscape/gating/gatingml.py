"""Reading Gating-ML 2.0."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple
from xml.etree.ElementTree import Element

import numpy as np

from somscape._base.errors import InputError
from somscape.gating import elements
from somscape.gating.elements import get_child, get_number, get_numbers, get_text
from somscape.gating.shapes import (
    Axis,
    Boolean,
    Compensation,
    Ellipsoid,
    Polygon,
    Ratio,
    Rectangle,
    Shape,
    to_matrix,
)
from somscape.gating.tree import Gate, GateTree
from somscape.preprocessing.transforms import MIN_PARAMETER, NONE, Transform


class _Dimension(NamedTuple):
    """An axis, on whose transformed scale the file's coordinate y is `offset + factor * y`."""

    axis: Axis
    offset: float = 0.0
    factor: float = 1.0

    def to_input(self, coordinate: float | None) -> float | None:
        if coordinate is None:
            return None
        return float(
            self.axis.transform.inverse(np.array([self.offset + self.factor * coordinate]))[0]
        )


def parse_gating_ml(root: Element) -> GateTree:
    """Return the gates, which are named by their `custom_info`, or else by their identifiers."""
    parser = _Parser(root)
    gates: dict[str, Gate] = {}  # By identifier; parents and operands are identifiers too.
    for element in root:
        if "Gate" in element.tag:
            with elements.name_gate_in_errors(_get_name(element)):
                for identifier, gate in parser.parse_gates(element):
                    if gates.setdefault(identifier, gate) is not gate:
                        raise InputError(f"the identifier {identifier!r} is used twice.")
    name_counts = Counter((gate.parent, gate.name) for gate in gates.values())
    for identifier, gate in gates.items():
        if missing := [other for other in gate.dependencies if other not in gates]:
            raise InputError(f"the gate {gate.name!r} needs {missing[0]!r}, which is absent.")
        if name_counts[gate.parent, gate.name] > 1:
            gates[identifier] = replace(gate, name=f"{gate.name} ({identifier})")

    def build_path(identifier: str) -> str:
        names: list[str] = []
        while identifier:
            if len(names) > len(gates):
                raise InputError(f"the gate {gates[identifier].name!r} is its own ancestor.")
            names.append(gates[identifier].name)
            identifier = gates[identifier].parent
        return "/".join(reversed(names))

    def link_gate(gate: Gate) -> Gate:
        shape = gate.shape
        if isinstance(shape, Boolean):
            shape = replace(shape, operands=tuple((build_path(i), c) for i, c in shape.operands))
        return Gate(gate.name, shape, build_path(gate.parent))

    return GateTree(tuple(map(link_gate, gates.values())))


def _get_name(element: Element) -> str:
    return (element.findtext("custom_info/*/name") or "").strip() or get_text(element, "id")


class _Parser:
    def __init__(self, root: Element) -> None:
        self._transforms = {e.get("id"): e for e in root.iterfind("transformation")}
        self._matrices = {e.get("id"): e for e in root.iterfind("spectrumMatrix")}
        self._is_cytobank = root.find(".//custom_info/cytobank") is not None

    def parse_gates(self, gate: Element) -> Iterator[tuple[str, Gate]]:
        parent = gate.get("parent_id", "")
        if (gate.findtext("custom_info/cytobank/fcs_file_filename") or "").strip():
            raise InputError("gates that Cytobank tailors to one file are not supported.")
        if gate.tag != "QuadrantGate":
            yield get_text(gate, "id"), Gate(_get_name(gate), self._parse_shape(gate), parent)
            return
        dividers = {get_text(divider, "id"): divider for divider in gate.iterfind("divider")}
        for quadrant in gate.iterfind("Quadrant"):
            axes, bounds = [], []
            for position in quadrant.iterfind("position"):
                if (divider := dividers.get(get_text(position, "divider_ref"))) is None:
                    raise InputError(f"it has no divider {position.get('divider_ref')!r}.")
                dimension = self._parse_dimension(divider, gate)
                values = sorted(float(value.text or "") for value in divider.iterfind("value"))
                index = np.searchsorted(values, get_number(position, "location"), side="right")
                low, high = list(pairwise([None, *values, None]))[index]
                axes.append(dimension.axis)
                bounds.append((dimension.to_input(low), dimension.to_input(high)))
            shape = Rectangle(tuple(axes), tuple(bounds))
            yield get_text(quadrant, "id"), Gate(_get_name(quadrant), shape, parent)

    def _parse_shape(self, gate: Element) -> Shape:
        if gate.tag == "BooleanGate":
            return _parse_boolean(gate)
        if gate.tag not in ("RectangleGate", "PolygonGate", "EllipsoidGate"):
            raise InputError(f"<{gate.tag}> is not supported.")
        dimensions = [
            self._parse_dimension(element, gate) for element in gate.iterfind("dimension")
        ]
        axes = tuple(dimension.axis for dimension in dimensions)
        if gate.tag == "RectangleGate":
            pairs = zip(
                dimensions, map(elements.get_bounds, gate.iterfind("dimension")), strict=True
            )
            return Rectangle(axes, tuple((d.to_input(a), d.to_input(b)) for d, (a, b) in pairs))
        offsets, factors = np.array([dimension[1:] for dimension in dimensions]).T
        if gate.tag == "PolygonGate":
            return Polygon(axes, to_matrix(offsets + factors * elements.get_vertices(gate)))
        center = offsets + factors * get_numbers(gate, "mean/coordinate")
        covariance = [get_numbers(row, "entry") for row in gate.iterfind("covarianceMatrix/row")]
        scale = get_number(get_child(gate, "distanceSquare")) * np.outer(factors, factors)
        return Ellipsoid(axes, tuple(center.tolist()), to_matrix(scale * covariance))

    def _parse_dimension(self, element: Element, gate: Element) -> _Dimension:
        ratio = None
        if (derived := element.find("new-dimension")) is None:
            name = get_text(get_child(element, "fcs-dimension"), "name")
        else:
            definition = self._get_transformation(get_text(derived, "transformation-ref"))
            if elements.get_bounds(definition, ("boundMin", "boundMax")) != (None, None):
                raise InputError("a ratio with bounds is not supported.")
            function = get_child(definition, "fratio")
            name, denominator = (get_text(e, "name") for e in function.iterfind("fcs-dimension"))
            ratio = Ratio(denominator, *(get_number(function, key) for key in "ABC"))
        reference = element.get("compensation-ref", "uncompensated")
        compensation: Any = {"uncompensated": "none", "FCS": "file"}.get(reference)
        if compensation is None:
            compensation, columns = self._parse_matrix(reference)
            if ratio:
                ratio = replace(
                    ratio, denominator=columns.get(ratio.denominator, ratio.denominator)
                )
            compensation, name = (
                (compensation, columns[name]) if name in columns else ("none", name)
            )
        # FlowKit and FlowJo give times in seconds, and Cytobank as they are stored.
        is_stored = any(e.text == name for e in gate.iterfind("custom_info/somscape/source"))
        in_seconds = elements.is_time(name) and not (is_stored or self._is_cytobank)
        compensation = "source" if is_stored else compensation
        axis = Axis(name, NONE, None, compensation, None if in_seconds else 1.0, None, ratio)
        if (reference := element.get("transformation-ref", "")) == "":
            return _Dimension(axis)
        return _apply_transformation(axis, self._get_transformation(reference))

    def _get_transformation(self, identifier: str) -> Element:
        if identifier not in self._transforms:
            raise InputError(f"the file has no transformation {identifier!r}.")
        return self._transforms[identifier]

    def _parse_matrix(self, identifier: str) -> tuple[Compensation, dict[str, str]]:
        """Return the matrix, and its dye for each name by which a dimension may refer to one."""
        if (matrix := self._matrices.get(identifier)) is None:
            raise InputError(f"the file has no spectrumMatrix {identifier!r}.")
        dyes, detectors = (
            tuple(get_text(e, "name") for e in matrix.iterfind(f"{tag}/fcs-dimension"))
            for tag in ("fluorochromes", "detectors")
        )
        values = np.array([get_numbers(row, "coefficient") for row in matrix.iterfind("spectrum")])
        if elements.is_true(matrix.get("matrix-inverted-already")):
            values = np.linalg.inv(values)
        # Tables and exported files name a compensated column after its detector.
        names = detectors if len(dyes) == len(detectors) else dyes
        columns = {name: name for name in names} | dict(zip(dyes, names, strict=True))
        return Compensation(names, detectors, to_matrix(values)), columns


def _apply_transformation(axis: Axis, definition: Element) -> _Dimension:
    function = next((e for e in definition if e.tag != "custom_info"), definition)
    match function.tag:
        case "flin":
            transform, low, high = NONE, -get_number(function, "A"), get_number(function, "T")
        case "flog":
            transform, high = (
                Transform("log", (MIN_PARAMETER,)),
                math.log10(get_number(function, "T")),
            )
            low = high - get_number(function, "M")
        case "fasinh":
            transform, low, high = elements.parse_fasinh(function)
        case "logicle":
            transform, low, high = elements.parse_logicle(function), 0.0, 1.0
        case tag:
            raise InputError(f"the transform <{tag}> is not supported.")
    if not high > low:
        raise InputError(f"the transformation {definition.get('id')!r} has an empty range.")
    dimension = _Dimension(replace(axis, transform=transform), low, high - low)
    lower, upper = map(
        dimension.to_input, elements.get_bounds(definition, ("boundMin", "boundMax"))
    )
    if lower is None and upper is None:
        return dimension
    limits = (-math.inf if lower is None else lower, math.inf if upper is None else upper)
    return dimension._replace(axis=replace(dimension.axis, limits=limits))


def _parse_boolean(gate: Element) -> Boolean:
    operation = next((e for e in gate if e.tag in ("and", "or", "not")), None)
    if operation is None:
        raise InputError("it has none of <and>, <or> and <not>.")
    operands = tuple(
        (
            get_text(e, "ref"),
            elements.is_true(e.get("use-as-complement")) != (operation.tag == "not"),
        )
        for e in operation.iterfind("gateReference")
    )
    return Boolean("or" if operation.tag == "or" else "and", operands)
