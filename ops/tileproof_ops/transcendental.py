"""The tangent, the inverse trigonometric and the hyperbolic functions, and erfc."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

import tileproof as tp
from tileproof import tl
from tileproof_ops.shared import (
    BOUNDED,
    LIMITS,
    NO_INFINITY,
    NO_SUBNORMALS,
    RAGGED,
    TILED,
    torch_cpu_fault,
    torch_function,
)
from tileproof_ops.unary import PI_PARTS, SINE, polynomial

# These fit (atan(t) / t - 1) / t² in t² up to 1, and the same of asin up to 1/4.
# fmt: off
_ATAN = (
    -0.0023869972, 0.013507771, -0.03587154, 0.06250169, -0.0865688, 0.110337645, -0.14278568, 0.1999974, -0.3333333,
)
_ASIN = (0.033690847, 0.017149238, 0.031100662, 0.044599403, 0.07500094, 0.16666666)
# This fits erfc(x) · exp(x²) · (1 + 2x) in (x - 2) / (x + 2), for x from 0 to 11.
_ERFC = (
    3.2929787e-05, -0.00035006198, -0.0012490767, 0.0012626634, 0.008631818, -0.008042482, -0.05420321, 0.1640531,
    -0.16603152, -0.0927639, 1.2769784,
)
# fmt: on
_COSINE = [(-1) ** n / math.factorial(2 * n) for n in range(5, -1, -1)]
# Past these, fp32 loses the 1 in x² ± 1, and the exp(-x) in exp(x) ± exp(-x).
_LARGE_SQUARE, _LARGE_EXPONENT = 2**13, 10


def _function(
    name: str,
    body: Callable[..., tl.Tile],
    reference: Callable[..., Any],
    edges: Sequence[tuple[float, float]] = (),
    condition: Callable[..., Any] | None = None,
    cancels: Callable[..., Any] | None = None,
    **fields: Any,
) -> tp.Spec:
    """Returns the spec of an elementary function. `edges` are the ranges in which its usual formulas go wrong."""

    def samples(dtype: tp.DType) -> Iterator[tp.Sample]:
        for each in tp.suites.binary(dtype) if name == "atan2" else tp.suites.unary(dtype):
            yield replace(each, smoke=each.smoke and all(operand == RAGGED for operand in each.operands))
        yield from (tp.sample(RAGGED, data=tp.data.between(*edge), **TILED) for edge in edges)

    budget = tp.budgets.Elementary(LIMITS[name], condition, cancels, in_16_bits=2)
    return tp.elementwise(
        name, body=body, reference=reference, torch=torch_function(name), budget=budget, samples=samples, **fields
    )


def _odd_series(t: tl.Tile, square: tl.Tile, coefficients: Sequence[float]) -> tl.Tile:
    return t + polynomial(square, coefficients) * square * t


def _atan(x: tl.Tile) -> tl.Tile:
    size = tl.abs(x)
    t = tl.minimum(size, tl.reciprocal(size))
    angle = _odd_series(t, t * t, _ATAN)
    return tl.copysign(tl.where(size > 1, math.pi / 2 - angle, angle), x)


def _atan2(y: tl.Tile, x: tl.Tile) -> tl.Tile:
    rise, run = tl.abs(y), tl.abs(x)
    lesser, greater = tl.minimum(rise, run), tl.maximum(rise, run)
    # Two zeros or two infinities have no quotient.
    t = tl.where(lesser == greater, (greater > 0).to(x.dtype), lesser / greater)
    angle = _odd_series(t, t * t, _ATAN)
    angle = tl.where(rise > run, math.pi / 2 - angle, angle)
    return tl.copysign(tl.where(tl.copysign(1, x) < 0, math.pi - angle, angle), y)


def _small_asin(size: tl.Tile) -> tl.Tile:
    """Returns asin(size) up to 1/2, and past that acos(size) / 2, which is asin(sqrt((1 - size) / 2))."""
    square = tl.where(size > 0.5, (1 - size) * 0.5, size * size)
    return _odd_series(tl.where(size > 0.5, tl.sqrt(square), size), square, _ASIN)


def _asin(x: tl.Tile) -> tl.Tile:
    size = tl.abs(x)
    angle = _small_asin(size)
    return tl.copysign(tl.where(size > 0.5, angle * -2 + math.pi / 2, angle), x)


def _acos(x: tl.Tile) -> tl.Tile:
    size = tl.abs(x)
    angle = tl.copysign(_small_asin(size), x)
    return tl.where(size > 0.5, tl.where(x < 0, angle * 2 + math.pi, angle * 2), math.pi / 2 - angle)


atan = _function("atan", _atan, np.arctan, equivalent_faults=BOUNDED)
atan2 = _function("atan2", _atan2, np.arctan2, equivalent_faults=BOUNDED)
asin = _function("asin", _asin, np.arcsin, [(0.99, 1)], domain=(-1, 1), equivalent_faults=BOUNDED)
acos = _function(
    "acos",
    _acos,
    np.arccos,
    [(0.99, 1)],
    domain=(-1, 1),
    equivalent_faults={**BOUNDED, NO_SUBNORMALS: "no result is subnormal, and a subnormal input gives what 0 gives"},
)


def _tan(x: tl.Tile) -> tl.Tile:
    quarters, rest = tl.round(x * (2 / math.pi)), x
    for part in PI_PARTS:
        rest = rest - quarters * (part / 2)
    rest = tl.maximum(tl.minimum(rest, 1), -1)
    square = rest * rest
    sine, cosine = _odd_series(rest, square, SINE[:-1]), polynomial(square, _COSINE)
    is_odd = quarters != tl.floor(quarters * 0.5) * 2
    return tl.where(is_odd, -cosine, sine) / tl.where(is_odd, sine, cosine)


def _shift_of_tan(x: tp.Array) -> Any:
    """Returns, in units of fp32's roundoff, how far tan(x) moves when a multiple of pi is subtracted with an error.

    As for sin, that error is up to two roundings of x. Where it reaches a pole, the result may be any number.
    """
    u, size = tp.FP32.unit_roundoff, np.abs(np.tan(x))
    error = np.where(np.abs(x) > math.pi / 4, 2 * u * np.abs(x), 0)
    slope = np.tan(np.minimum(error, math.pi / 2))
    return np.where(size * slope < 1, slope * (1 + size * size) / (1 - size * slope), 2 * tp.FP32.max) / u


tan = _function(
    "tan",
    _tan,
    np.tan,
    [(1.56, 1.58), (-1000, 1000)],
    cancels=_shift_of_tan,
    domain=(-10, 10),
    equivalent_faults={
        NO_INFINITY: "only fp16's tan(177.5) overflows, so near a pole that any number is in its budget"
    },
)


def _asinh(x: tl.Tile) -> tl.Tile:
    size = tl.abs(x)
    square = size * size
    small = tl.log1p(size + square / (tl.sqrt(square + 1) + 1))
    return tl.copysign(tl.where(size < _LARGE_SQUARE, small, tl.log(size) + math.log(2)), x)


def _acosh(x: tl.Tile) -> tl.Tile:
    past_one = tl.maximum(x, 0) - 1
    small = tl.log1p(past_one + tl.sqrt(past_one * past_one + past_one * 2))
    return tl.where(x < _LARGE_SQUARE, small, tl.log(x) + math.log(2))


def _atanh(x: tl.Tile) -> tl.Tile:
    size = tl.minimum(tl.abs(x), 2)
    ratio = size * 2 / (1 - size)
    return tl.copysign(tl.log1p(ratio) * 0.5, x)


asinh = _function("asinh", _asinh, np.arcsinh, [(-1e-3, 1e-3)])
acosh = _function(
    "acosh",
    _acosh,
    np.arccosh,
    [(1, 1.01)],
    domain=(1, 10),
    equivalent_faults={NO_SUBNORMALS: "no result is subnormal, and a subnormal input gives NaN, as 0 does"},
)
atanh = _function("atanh", _atanh, np.arctanh, [(0.99, 1), (-1e-3, 1e-3)], domain=(-1, 1))


def _half_exp(size: tl.Tile) -> tl.Tile:
    """Returns exp(size) / 2, which is still finite a little past where exp(size) overflows."""
    root = tl.exp(size * 0.5)
    return root * 0.5 * root


def _sinh(x: tl.Tile) -> tl.Tile:
    size = tl.abs(x)
    growth = tl.expm1(tl.minimum(size, _LARGE_EXPONENT))
    return tl.copysign(tl.where(size < _LARGE_EXPONENT, (growth + growth / (growth + 1)) * 0.5, _half_exp(size)), x)


def _cosh(x: tl.Tile) -> tl.Tile:
    size = tl.abs(x)
    power = tl.exp(tl.minimum(size, _LARGE_EXPONENT))
    return tl.where(size < _LARGE_EXPONENT, (power + tl.reciprocal(power)) * 0.5, _half_exp(size))


def _erfc(x: tl.Tile) -> tl.Tile:
    size = tl.minimum(tl.abs(x), 11)
    tail = polynomial((size - 2) / (size + 2), _ERFC) / (size * 2 + 1) * tl.exp(-(size * size))
    return tl.where(x < 0, 2 - tail, tail)


_OVERFLOWS_EARLY = torch_cpu_fault(
    "*",
    "torch's vector sinh and cosh overflow where exp does: cosh(89) gives infinity, not 2.24e38",
    lambda x: (tp.dtype(x.dtype) is not tp.FP16) & (np.abs(np.abs(tp.convert(x, tp.FP32)) - 89.07) < 0.35),
    surely=16,
)
# These have exp's allowance for rounding its argument, which is x for the first two, and x² for erfc.
sinh = _function(
    "sinh",
    _sinh,
    np.sinh,
    [(-1e-3, 1e-3), (-90, 90)],
    lambda x: 2 * x,
    domain=(-12, 12),
    expected_failures=[_OVERFLOWS_EARLY],
)
cosh = _function(
    "cosh",
    _cosh,
    np.cosh,
    [(-90, 90)],
    lambda x: 2 * x,
    domain=(-12, 12),
    expected_failures=[_OVERFLOWS_EARLY],
    equivalent_faults={NO_SUBNORMALS: "no result is subnormal, and a subnormal input gives what 0 gives"},
)
erfc = _function(
    "erfc",
    _erfc,
    tp.on_torch(torch_function("erfc")),
    [(3, 11)],
    lambda x: 3 * np.square(np.clip(x, 0, 11)),
    equivalent_faults=BOUNDED,
)
