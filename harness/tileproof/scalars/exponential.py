"""A fast e^x for references. Without AVX-512, numpy's fp64 exp is not vectorised and takes most of the time."""

import math

import numpy as np

from tileproof.compiling import jit_products
from tileproof.scalars.dtypes import Array

_TAYLOR = tuple(1 / math.factorial(n) for n in range(2, 14))
# ln 2 in two parts. The first ends in zeros, so that its product with any exponent is exact.
_LN2_HIGH, _LN2_LOW = float.fromhex("0x1.62e42feep-1"), float.fromhex("0x1.a39ef35793c76p-33")
# Adding this to a number leaves the nearest integer in the low bits of the sum.
_SHIFTER = 1.5 * 2.0**52


def exp(x: Array) -> Array:
    """Returns e^x for each element, with an error of at most one fp64 ULP."""
    # An array that is being traced must record the operation, so it goes through numpy.
    if isinstance(x, np.ndarray) and type(x).__array_ufunc__ is not np.ndarray.__array_ufunc__:
        return np.asanyarray(np.exp(x))
    x = np.asarray(x)
    out = np.empty(x.shape, x.dtype)
    _fill_exp(x.ravel(), out.reshape(-1))
    return out


@jit_products
def _fill_exp(values: Array, out: Array) -> None:
    c = _TAYLOR
    for i in range(values.size):
        x = float(np.float64(values[i]))
        x = -746.0 if x < -746.0 else 710.0 if x > 710.0 else x
        shifted = np.float64(x * (1 / _LN2_HIGH) + _SHIFTER)
        whole = shifted - _SHIFTER
        r = (x - whole * _LN2_HIGH) - whole * _LN2_LOW
        r2 = r * r
        low = (c[0] + c[1] * r) + r2 * (c[2] + c[3] * r)
        middle = (c[4] + c[5] * r) + r2 * (c[6] + c[7] * r)
        high = (c[8] + c[9] * r) + r2 * (c[10] + c[11] * r)
        near_one = 1 + (r + r2 * (low + r2 * r2 * (middle + r2 * r2 * high)))
        # 2^whole is applied as two factors, since it may overflow or be subnormal by itself.
        biased = np.uint64(shifted.view(np.int64) + 2046 & 0xFFF)
        half = biased >> np.uint64(1)
        first, second = np.uint64(half << np.uint64(52)), np.uint64(biased - half << np.uint64(52))
        out[i] = near_one * first.view(np.float64) * second.view(np.float64)
