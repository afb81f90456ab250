"""An immutable hierarchy of gates."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from difflib import get_close_matches
from functools import cached_property
from graphlib import CycleError, TopologicalSorter
from typing import NamedTuple

from somscape._base.errors import InputError
from somscape._base.formatting import format_list
from somscape.gating.shapes import Boolean, Shape


@dataclass(frozen=True)
class Gate:
    """The rows of the gate `parent` that are inside `shape`, or outside it if `inverted`.

    `parent` is a path, and empty for a gate on all rows.
    """

    name: str
    shape: Shape
    parent: str = ""
    inverted: bool = False

    @property
    def path(self) -> str:
        return f"{self.parent}/{self.name}" if self.parent else self.name

    @property
    def dependencies(self) -> list[str]:
        operands = self.shape.operands if isinstance(self.shape, Boolean) else ()
        return [path for path in (self.parent, *(path for path, _ in operands)) if path]


@dataclass(frozen=True)
class GateTree:
    """The gates of one sample, in the order in which they are listed. Edits return a new tree."""

    gates: tuple[Gate, ...] = ()

    def __post_init__(self) -> None:
        for gate in self.gates:
            if not gate.name or self._by_path[gate.path] is not gate:
                raise InputError(f"Each gate needs a name of its own; got {gate.path!r}.")
            if missing := [path for path in gate.dependencies if path not in self._by_path]:
                raise InputError(f"The gate {gate.path!r} needs {missing[0]!r}, which is absent.")
        try:
            self.sort_dependencies(self._by_path)
        except CycleError as error:
            raise InputError(f"The gate {error.args[1][0]!r} depends on itself.") from None

    @cached_property
    def _by_path(self) -> dict[str, Gate]:
        return {gate.path: gate for gate in self.gates}

    def __iter__(self) -> Iterator[Gate]:
        return iter(self.gates)

    def __len__(self) -> int:
        return len(self.gates)

    def __contains__(self, path: object) -> bool:
        return path in self._by_path

    def __getitem__(self, path: str) -> Gate:
        return self._by_path[path]

    def sort_dependencies(self, paths: Iterable[str]) -> list[Gate]:
        """Return the gates `paths` and all that they need, each after its dependencies."""
        graph: dict[str, list[str]] = {}
        pending = list(paths)
        while pending:
            if (path := pending.pop()) not in graph:
                graph[path] = self[path].dependencies
                pending += graph[path]
        return [self[path] for path in TopologicalSorter(graph).static_order()]

    def with_gate(self, gate: Gate) -> GateTree:
        """Add `gate`, or replace the one with its path."""
        return GateTree(tuple((self._by_path | {gate.path: gate}).values()))

    def without(self, path: str) -> GateTree:
        """Remove a gate, and every gate that depends on it."""
        removed = {path}
        for gate in self.sort_dependencies(self._by_path):
            if not removed.isdisjoint(gate.dependencies):
                removed.add(gate.path)
        return GateTree(tuple(gate for gate in self if gate.path not in removed))

    def rename(self, path: str, name: str) -> GateTree:
        """Rename a gate, which changes the paths of its descendants too."""
        renamed: dict[str, Gate] = {}
        for gate in self.sort_dependencies(self._by_path):
            shape = gate.shape
            if isinstance(shape, Boolean):
                operands = tuple((renamed[p].path, complement) for p, complement in shape.operands)
                shape = replace(shape, operands=operands)
            parent = gate.parent and renamed[gate.parent].path
            new_name = name if gate.path == path else gate.name
            renamed[gate.path] = Gate(new_name, shape, parent, gate.inverted)
        return GateTree(tuple(renamed[gate.path] for gate in self))


class SampleGates(NamedTuple):
    """The gates of one file, which has that name or the `format_acquisition` of its keywords."""

    file_name: str
    acquisition: str
    tree: GateTree


def format_acquisition(keywords: Mapping[str, str]) -> str:
    """Return what identifies a recording even if its file is renamed; empty without $BTIM."""
    date, time, name = (keywords.get(key, "").strip() for key in ("$DATE", "$BTIM", "$FIL"))
    return time and f"{date} {time} {name}"


def resolve_path(request: str, gates: Mapping[str, Gate]) -> str:
    """Return the key of `gates` that is `request`, or the only one that ends with it."""
    if request in gates:
        return request
    for fold in (str, str.casefold):
        suffix = "/" + fold(request.strip().strip("/"))
        matches = [path for path in gates if f"/{fold(path)}".endswith(suffix)]
        matches = [path for path in matches if f"/{fold(path)}" == suffix] or matches
        if len(matches) == 1:
            return matches[0]
        if matches:
            raise InputError(
                f"{len(matches)} gates are named {request!r}. Pass one of: {format_list(matches)}."
            )
    names = get_close_matches(request, [*gates, *(gate.name for gate in gates.values())])
    similar = [path for path, gate in gates.items() if path in names or gate.name in names]
    raise InputError(
        f"No gate is named {request!r}. The {'nearest' if similar else 'gates'} are: "
        f"{format_list(similar or list(gates), 12)}."
    )
