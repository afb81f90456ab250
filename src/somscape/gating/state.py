"""Gate trees as JSON values. Samples share most axes and gates, so each is saved once."""

from collections.abc import Sequence
from dataclasses import fields
from typing import Any

from somscape._base.serialization import State
from somscape.gating.shapes import (
    Axis,
    Boolean,
    Compensation,
    Ellipsoid,
    Polygon,
    Ratio,
    Rectangle,
)
from somscape.gating.tree import Gate, GateTree
from somscape.preprocessing.transforms import Transform

#: The names of these classes and of their fields are keys in model files.
_CLASSES = {
    cls.__name__: cls
    for cls in (
        *(Transform, Compensation, Ratio, Axis),
        *(Rectangle, Polygon, Ellipsoid, Boolean, Gate, GateTree),
    )
}


def encode_trees(trees: Sequence[GateTree]) -> State:
    """Return a list of objects, which refer to earlier ones by index, and each tree's index."""
    indices: dict[object, int] = {}
    objects: list[State] = []

    def encode_value(value: Any) -> Any:
        if type(value).__name__ not in _CLASSES:
            return list(map(encode_value, value)) if isinstance(value, tuple) else value
        if value not in indices:
            state = {f.name: encode_value(vars(value)[f.name]) for f in fields(value)}
            indices[value] = len(objects)
            objects.append({"type": type(value).__name__, "fields": state})
        return {"index": indices[value]}

    return {"trees": encode_value(tuple(trees)), "objects": objects}


def decode_trees(state: State) -> tuple[GateTree, ...]:
    objects: list[object] = []

    def decode_value(value: Any) -> Any:
        if isinstance(value, dict):
            return objects[value["index"]]
        return tuple(map(decode_value, value)) if isinstance(value, list) else value

    for entry in state["objects"]:
        arguments = {name: decode_value(value) for name, value in entry["fields"].items()}
        objects.append(_CLASSES[entry["type"]](**arguments))
    return decode_value(state["trees"])
