"""Writing Gating-ML 2.0."""

import math
import re
from dataclasses import replace
from xml.etree.ElementTree import Element, SubElement, indent, tostring

import numpy as np

from somscape._base.errors import InputError
from somscape.gating.shapes import Axis, Boolean, Compensation, Polygon, Rectangle, Shape
from somscape.gating.tree import GateTree
from somscape.preprocessing.transforms import MIN_PARAMETER, NONE

_NAMESPACES = {"gating": "gating", "transforms": "transformations", "data-type": "datatypes"}
_NAMESPACE_URI = "http://www.isac-net.org/std/Gating-ML/v2.0/"
_INVALID_CHARACTER = re.compile("[\0-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def format_gating_ml(tree: GateTree) -> bytes:
    """Return the document. An inverted gate becomes the complement of one named "NAME (inside)"."""
    if not tree:
        raise InputError("There are no gates to save.")
    names = [f"g{i}_" + re.sub(r"(?a)[^\w.-]", "_", gate.name) for i, gate in enumerate(tree, 1)]
    writer = _Writer({gate.path: name for gate, name in zip(tree, names, strict=True)})
    for gate in tree:
        identifier, parent = writer.identifiers[gate.path], writer.identifiers.get(gate.parent)
        if gate.inverted:
            inside = f"inside_{identifier}"
            writer.add_shape(gate.shape, inside, f"{gate.name} (inside)", parent)
            element = writer.add_gate("BooleanGate", identifier, gate.name, parent)
            _add(_add(element, "gating:not"), "gating:gateReference", ref=inside)
        else:
            writer.add_shape(gate.shape, identifier, gate.name, parent)
    root = Element("gating:Gating-ML")
    root.attrib = {f"xmlns:{prefix}": _NAMESPACE_URI + name for prefix, name in _NAMESPACES.items()}
    root.extend([*writer.definitions, *writer.gates])
    indent(root)
    text = tostring(root, "unicode")
    if match := _INVALID_CHARACTER.search(text):
        raise InputError(
            f"XML cannot hold the character {match[0]!r} of a gate's or column's name."
        )
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{text}\n'.encode()


def _add(parent: Element, tag: str, prefix: str = "", **attributes: str | float | None) -> Element:
    """Append an element. Its attributes have `prefix`, by default its own; None omits one."""
    element = SubElement(parent, tag)
    for key, value in attributes.items():
        if value is not None:
            key = key if key == "parent_id" else key.replace("_", "-")
            text = value if isinstance(value, str) else repr(float(value)).replace("inf", "INF")
            element.set(f"{prefix or tag.partition(':')[0]}:{key}", text)
    return element


def _add_columns(parent: Element, *names: str) -> None:
    for name in names:
        _add(parent, "data-type:fcs-dimension", name=name)


def _add_values(parent: Element, tag: str, values: tuple[float, ...]) -> None:
    for value in values:
        _add(parent, tag, "data-type" if tag.startswith("gating") else "", value=value)


class _Writer:
    """Coordinates are written as they are, with transformations that equal the axes' own."""

    def __init__(self, identifiers: dict[str, str]) -> None:
        self.identifiers, self.definitions, self.gates = identifiers, Element(""), Element("")
        self._references: dict[object, str] = {}

    def add_gate(self, tag: str, identifier: str, name: str, parent: str | None) -> Element:
        element = _add(self.gates, f"gating:{tag}", id=identifier, parent_id=parent)
        info = SubElement(_add(element, "data-type:custom_info"), "somscape")
        SubElement(info, "name").text = name
        return element

    def add_shape(self, shape: Shape, identifier: str, name: str, parent: str | None) -> None:
        element = self.add_gate(f"{type(shape).__name__}Gate", identifier, name, parent)
        if isinstance(shape, Boolean):
            operation = _add(element, f"gating:{shape.operator}")
            for path, is_complement in shape.operands * (2 if len(shape.operands) == 1 else 1):
                flag, reference = "true" if is_complement else None, self.identifiers[path]
                _add(operation, "gating:gateReference", ref=reference, use_as_complement=flag)
        elif isinstance(shape, Rectangle):
            for axis, (low, high) in zip(shape.axes, shape.bounds, strict=True):
                low = -math.inf if low is None and high is None else low
                self._add_dimension(element, replace(axis, transform=NONE), min=low, max=high)
        else:
            for axis in shape.axes:
                self._add_dimension(element, axis)
            if isinstance(shape, Polygon):
                for vertex in shape.vertices:
                    _add_values(_add(element, "gating:vertex"), "gating:coordinate", vertex)
                return
            _add_values(_add(element, "gating:mean"), "gating:coordinate", shape.center)
            matrix = _add(element, "gating:covarianceMatrix")
            for row in shape.covariance:
                _add_values(_add(matrix, "gating:row"), "gating:entry", row)
            _add_values(element, "gating:distanceSquare", (1.0,))

    def _add_dimension(self, gate: Element, axis: Axis, **bounds: float | None) -> None:
        mode = axis.compensation
        if isinstance(mode, Compensation):
            compensation = self._add_matrix(mode)
        else:
            compensation = "uncompensated" if mode == "none" else "FCS"
        scale = self._add_transformation(axis)
        dimension = _add(gate, "gating:dimension", "", **bounds)
        dimension.set("gating:compensation-ref", compensation)
        if scale:
            dimension.set("gating:transformation-ref", scale)
        if mode == "source":
            SubElement(gate[0][0], "source").text = axis.name  # In the gate's custom_info.
        if (ratio := axis.ratio) is None:
            _add_columns(dimension, axis.name)
            return
        identifier = f"ratio_{len(self.definitions)}"
        definition = _add(self.definitions, "transforms:transformation", id=identifier)
        function = _add(definition, "transforms:fratio", A=ratio.a, B=ratio.b, C=ratio.c)
        _add_columns(function, axis.name, ratio.denominator)
        _add(dimension, "data-type:new-dimension", transformation_ref=identifier)

    def _add_transformation(self, axis: Axis) -> str | None:
        transform, limits = key = axis.transform, axis.limits
        if key == (NONE, None) or key in self._references:
            return self._references.get(key)
        identifier = self._references[key] = f"scale_{len(self.definitions)}"
        tag, parameters = "flin", {"T": 1.0, "A": 0.0}
        if transform.kind == "asinh":
            top = transform.parameters[0] * math.sinh(1)
            tag, parameters = "fasinh", {"T": top, "M": 1 / math.log(10), "A": 0.0}
        elif transform.kind == "logicle":
            tag, parameters = "logicle", dict(zip("TWMA", transform.parameters, strict=True))
        elif transform.kind == "log":
            tag, parameters = "flog", {"T": 10.0, "M": 1.0}
            if (floor := transform.parameters[0]) > MIN_PARAMETER:
                limits = limits or (floor, math.inf)
        ends = transform(np.array(limits or (math.nan, math.nan))).tolist()
        low, high = (end if math.isfinite(end) else None for end in ends)
        definition = _add(
            self.definitions,
            "transforms:transformation",
            id=identifier,
            boundMin=low,
            boundMax=high,
        )
        _add(definition, f"transforms:{tag}", "", **parameters)
        return identifier

    def _add_matrix(self, compensation: Compensation) -> str:
        if compensation not in self._references:
            identifier = self._references[compensation] = f"matrix_{len(self.definitions)}"
            element = _add(self.definitions, "transforms:spectrumMatrix", id=identifier)
            _add_columns(_add(element, "transforms:fluorochromes"), *compensation.dyes)
            _add_columns(_add(element, "transforms:detectors"), *compensation.detectors)
            for row in compensation.matrix:
                _add_values(_add(element, "transforms:spectrum"), "transforms:coefficient", row)
        return self._references[compensation]
