"""Parsing XML, and the elements that FlowJo's files share with Gating-ML."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

import numpy as np

from somscape._base.errors import InputError
from somscape.preprocessing.transforms import Transform


def parse_xml(path: Path) -> Element:
    """Return the root, with no prefixes in names. A DTD is refused: only it declares entities."""
    builder, parser = TreeBuilder(), expat.ParserCreate()

    def start_element(tag: str, attributes: dict[str, str]) -> None:
        builder.start(
            tag.rpartition(":")[2], {k.rpartition(":")[2]: v for k, v in attributes.items()}
        )

    def refuse_doctype(*_: object) -> None:
        raise InputError("it has a DOCTYPE, which could declare entities or refer to other files.")

    parser.buffer_text = True
    parser.StartElementHandler, parser.CharacterDataHandler = start_element, builder.data
    parser.EndElementHandler = lambda tag: builder.end(tag.rpartition(":")[2])
    parser.StartDoctypeDeclHandler = refuse_doctype
    try:
        parser.Parse(path.read_bytes(), True)
    except InputError:
        raise
    except (expat.ExpatError, LookupError, ValueError) as error:
        raise InputError(f"it is not a FlowJo 10 workspace or Gating-ML 2 file: {error}.") from None
    return builder.close()


@contextmanager
def name_gate_in_errors(name: str) -> Iterator[None]:
    try:
        with np.errstate(all="ignore"):
            yield
    except (InputError, ArithmeticError, ValueError) as error:
        reason = error if isinstance(error, InputError) else f"a parameter is invalid ({error})."
        raise InputError(f"the gate {name!r} cannot be read: {reason}") from None


def get_child(element: Element, path: str) -> Element:
    if (child := element.find(path)) is None:
        raise InputError(f"<{element.tag}> has no <{path}>.")
    return child


def get_text(element: Element, attribute: str) -> str:
    if (text := element.get(attribute)) is None:
        raise InputError(f"<{element.tag}> has no attribute {attribute!r}.")
    return text


def get_number(element: Element, attribute: str = "value") -> float:
    if math.isnan(number := float(get_text(element, attribute))):
        raise InputError(f"the {attribute} of <{element.tag}> is NaN.")
    return number


def get_numbers(element: Element, path: str) -> tuple[float, ...]:
    return tuple(map(get_number, element.findall(path)))


def get_vertices(element: Element) -> np.ndarray:
    vertices = [get_numbers(vertex, "coordinate") for vertex in element.findall("vertex")]
    return np.array(vertices, np.float64).reshape(len(vertices), 2)


def get_bounds(
    element: Element, attributes: tuple[str, str] = ("min", "max")
) -> tuple[float | None, float | None]:
    low, high = (get_number(element, key) if key in element.attrib else None for key in attributes)
    return low, high


def is_true(text: str | None) -> bool:
    return text in ("true", "1")


def is_time(name: str) -> bool:
    return name.casefold() == "time"


def parse_logicle(element: Element) -> Transform:
    return Transform("logicle", tuple(get_number(element, key) for key in "TWMA"))


def parse_fasinh(element: Element) -> tuple[Transform, float, float]:
    """Return the transform, and its values at the two ends of the scale."""
    top, m, a = (get_number(element, key) for key in "TMA")
    m, a = m * math.log(10), a * math.log(10)
    return Transform("asinh", (top / math.sinh(m),)), -a, m
