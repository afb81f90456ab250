"""The transforms of one column, and their string syntax."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real

import numpy as np

from somscape._base.errors import InputError

_PARAMETERS = {
    "auto": (),
    "none": (),
    "asinh": ("cofactor",),
    "log": ("floor",),
    "logicle": ("T", "W", "M", "A"),
}
_ALIASES = {"arcsinh": "asinh", "log10": "log", "linear": "none"}
_SYNTAX = re.compile(r"\s*(\w+)\s*(?:[:(]([^()]*)\)?)?\s*")
#: Cofactors and floors are stored as float32, and so are their reciprocals.
MIN_PARAMETER, MAX_PARAMETER = 1e-30, 1e30


@dataclass(frozen=True)
class Transform:
    """A monotonic function. One without its parameters is a request to estimate them.

    Attributes
    ----------
    kind : "none"; "asinh", asinh(x / cofactor); "log", log10(max(x, floor)); "logicle", as in
        Gating-ML 2.0, which maps T to 1; or "auto", which the measurement type resolves.
    parameters : (cofactor,), (floor,) or (T, W, M, A).
    """

    kind: str
    parameters: tuple[float, ...] = ()

    def __post_init__(self) -> None:
        if not self.parameters:
            return
        names = _PARAMETERS[self.kind]
        if len(self.parameters) != len(names):
            expected = ", ".join(names) or "no parameters"
            raise InputError(f"The transform {self.kind!r} takes {expected}; got {self}.")
        if not MIN_PARAMETER <= self.parameters[0] <= MAX_PARAMETER:
            raise InputError(
                f"The {names[0]} of {self.kind} must be a positive number, from "
                f"{MIN_PARAMETER:g} to {MAX_PARAMETER:g}; got {self.parameters[0]:g}."
            )
        if self.kind == "logicle":
            _, w, m, a = self.parameters
            if not (0 < m <= 12 and 0 <= w <= m / 2 and -w <= a <= m - 2 * w):
                raise InputError(
                    f"logicle needs 0 < M <= 12, 0 <= W <= M/2 and -W <= A <= M - 2W; got {self}."
                )

    @property
    def is_complete(self) -> bool:
        return self.kind == "none" or bool(self.parameters)

    @property
    def decade_width(self) -> float:
        """The distance between the transforms of a large value and of ten times that value."""
        if self.kind == "logicle":
            return 1 / (self.parameters[2] + self.parameters[3])
        return math.log(10) if self.kind == "asinh" else 1.0

    def __call__(self, values: np.ndarray) -> np.ndarray:
        """Transform any shape in float64. For whole tables, `ColumnTransformer` is faster."""
        x = np.asarray(values, np.float64)
        if self.kind == "asinh":
            return np.arcsinh(x / self.parameters[0])
        if self.kind == "log":
            return np.where(np.isfinite(x), np.log10(np.maximum(x, self.parameters[0])), x)
        return self._apply_logicle(x, inverse=False) if self.kind == "logicle" else x

    def inverse(self, values: np.ndarray) -> np.ndarray:
        y = np.asarray(values, np.float64)
        if self.kind == "asinh":
            return np.sinh(y) * self.parameters[0]
        if self.kind == "log":
            return 10**y
        return self._apply_logicle(y, inverse=True) if self.kind == "logicle" else y

    def _apply_logicle(self, values: np.ndarray, inverse: bool) -> np.ndarray:
        from flowutils.transforms import logicle, logicle_inverse

        t, w, m, a = self.parameters
        result, finite = values.copy(), np.isfinite(values)  # FlowUtils would turn NaN into -1.
        if finite.any():
            function = logicle_inverse if inverse else logicle
            result[finite] = function(values[finite], None, t=t, m=m, w=w, a=a)
        return result

    def __str__(self) -> str:
        return self.to_string("{:.6g}".format)

    def to_string(self, format_number: Callable[[float], str] = repr) -> str:
        """Return the text that `parse_transform` reads, by default with every digit."""
        numbers = ", ".join(format_number(float(p)).removesuffix(".0") for p in self.parameters)
        return f"{self.kind}({numbers})" if numbers else self.kind


NONE, AUTO = Transform("none"), Transform("auto")


def parse_transform(request: object) -> Transform:
    """Parse "asinh", "asinh(150)", "asinh:150", "logicle(262144, 0.5, 4.5, 0)", or a cofactor."""
    if isinstance(request, Transform):
        return request
    if request is None:
        return NONE
    if isinstance(request, Real) and not isinstance(request, bool):
        return Transform("asinh", (float(request),))
    match = _SYNTAX.fullmatch(request.lower()) if isinstance(request, str) else None
    kind = _ALIASES.get(match[1], match[1]) if match else ""
    if not match or kind not in _PARAMETERS:
        raise InputError(
            f"A transform must be one of {', '.join(_PARAMETERS)}, with any parameters in "
            f"brackets, as in asinh(150); got {request!r}."
        )
    try:
        parameters = tuple(map(float, match[2].split(","))) if (match[2] or "").strip() else ()
    except ValueError as error:
        raise InputError(f"The parameters of a transform are numbers; got {request!r}.") from error
    return Transform(kind, parameters)
