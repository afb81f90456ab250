"""`read_gates`."""

import os
from pathlib import Path

from somscape._base.errors import InputError
from somscape.gating.elements import parse_xml
from somscape.gating.flowjo import parse_workspace
from somscape.gating.gate_set import GateSet
from somscape.gating.gatingml import parse_gating_ml


def read_gates(path: str | os.PathLike[str]) -> GateSet:
    """Read the gates of a FlowJo 10 workspace or a Gating-ML 2 file.

    A gate that cannot be evaluated raises an `InputError` that names it.
    """
    try:
        root = parse_xml(Path(path))
        if root.tag == "Workspace":
            gates = GateSet(*parse_workspace(root))
        elif root.tag == "Gating-ML":
            gates = GateSet(parse_gating_ml(root))
        else:
            raise InputError(f"its root is <{root.tag}>, not <Workspace> or <Gating-ML>.")
        if not gates.paths:
            raise InputError("it has no gates, or none that belong to a sample.")
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.") from error
    except RecursionError:
        raise InputError(f"{path}: its elements are nested too deeply.") from None
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    return gates
