"""Exponentials and logarithms of SIMD vectors. The exponentials propagate NaN."""

import math

import numpy as np

from somscape._compute.jit import inline
from somscape._compute.simd.operations import Lanes, convert, fma, maximum, minimum, reinterpret

LN2, LOG2E = math.log(2), 1 / math.log(2)
_TAYLOR = tuple(1 / math.factorial(n) for n in range(12, -1, -1))
# Chebyshev interpolation is close to the minimax polynomial of the same degree.
_EXP2 = tuple(
    np.polynomial.Chebyshev.interpolate(lambda r: (2**r - 1) / r, 5, (-0.5, 0.5))
    .convert(kind=np.polynomial.Polynomial)
    .coef.tolist()
)


@inline
def exp2(x: Lanes) -> Lanes:
    """Return 2**x for float32, within 3e-7, with x clamped to [-126, 127]."""
    x = minimum(127, maximum(-126, x))
    # Adding 1.5 * 2**23 rounds to an integer, and leaves that in the low mantissa bits.
    shifted = x + (12582912.0 + 127)
    r = x - (shifted - (12582912.0 + 127))
    series = fma(fma(fma(r, _EXP2[5], _EXP2[4]), r, _EXP2[3]), r, _EXP2[2])
    series = fma(fma(fma(series, r, _EXP2[1]), r, _EXP2[0]), r, 1)
    return series * reinterpret(reinterpret(shifted, np.int32) << 23, np.float32)


@inline
def exp(x: Lanes) -> Lanes:
    """Return e**x for float32, with x clamped to [-87, 88]."""
    return exp2(x * LOG2E)


@inline
def log2(x: Lanes) -> Lanes:
    """Return the binary logarithm of positive, finite, normal float32 values, within 3e-7."""
    bits = reinterpret(x, np.int32)
    exponent = (bits - 0x3F3504F3) >> 23  # So the mantissa lies between 1/√2 and √2.
    mantissa = reinterpret(bits - (exponent << 23), np.float32)
    s = (mantissa - 1) / (mantissa + 1)
    z = s * s
    series = fma(fma(fma(z, 2 * LOG2E / 7, 2 * LOG2E / 5), z, 2 * LOG2E / 3), z, 2 * LOG2E)
    return fma(series, s, convert(exponent, np.float32))


@inline
def exp_double(x: Lanes) -> Lanes:
    """Return e**x for float64, within 1e-15, with x clamped to [-708, 709]."""
    x = minimum(709, maximum(-708, x))
    shifted = fma(x, LOG2E, 6755399441055744.0 + 1023)
    n = shifted - (6755399441055744.0 + 1023)
    # ln 2 in two parts, the first of which multiplies n without rounding.
    r = fma(n, -1.90821492927058770002e-10, fma(n, -6.93147180369123816490e-01, x))
    series = fma(r, _TAYLOR[0], _TAYLOR[1])
    for i in range(2, 13):
        series = fma(series, r, _TAYLOR[i])
    return series * reinterpret(reinterpret(shifted, np.int64) << 52, np.float64)
