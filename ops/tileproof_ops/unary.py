"""Functions of one operand."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

import tileproof as tp
from tileproof import tl
from tileproof_ops.shared import BOUNDED, EVERY_TYPE, EXACT, MOVED, RAGGED, TILED, torch_function

Ulps = tp.budgets.Ulps


def _unary(name: str, body: Callable[[tl.Tile], tl.Tile], reference: Any, budget: Any, **fields: Any) -> tp.Spec:
    fields = {"torch": torch_function(name)} | fields
    return tp.elementwise(name, body=lambda x: body(x), reference=reference, budget=budget, **fields)


def _abs(x: tl.Tile) -> tl.Tile:
    return tl.abs(x) if x.dtype.is_float else tl.maximum(x, -x) if x.dtype.min else x


def _sign(x: tl.Tile) -> tl.Tile:
    if not x.dtype.is_float:
        return tl.maximum(tl.minimum(x, 1), max(x.dtype.min, -1))
    return tl.where(x > 0, 1, tl.where(x < 0, -1, x))


def _torch_sign(x: Any) -> Any:
    """torch's own gives 0 for NaN."""
    return x.sign().where(x == x, x)


absolute = _unary("abs", _abs, np.abs, EXACT, dtypes=tp.NUMBERS, native=True)
neg = _unary("neg", lambda x: -x, np.negative, MOVED, dtypes=tp.NUMBERS, native=True)
square = _unary("square", lambda x: x * x, np.square, EXACT, dtypes=tp.NUMBERS, native=True)
sign = _unary(
    "sign", _sign, np.sign, EXACT, dtypes=tp.NUMBERS, native=True, torch=_torch_sign, equivalent_faults=BOUNDED
)
bitwise_not = _unary("bitwise_not", lambda x: ~x, np.invert, EXACT, dtypes=(*tp.INTEGERS, tp.BOOL))


def _with_ties(kind: tp.DType) -> Iterator[tp.Sample]:
    def draw(request: tp.data.Request) -> tp.Array:
        halves = request.stream.integers(-40, 40, request.tensor.size) / 2
        return np.asarray(halves + request.stream.integers(-1, 1, halves.size) * tp.ulp(halves, kind))

    yield from tp.suites.unary(kind)
    yield tp.sample(RAGGED, data=tp.data.Data("ties", draw), smoke=True, **TILED)


def _whole(name: str, body: Any, reference: Any) -> tp.Spec:
    return _unary(name, body, reference, EXACT, domain=(-50, 50), native=True, samples=_with_ties)


ceil, floor = _whole("ceil", tl.ceil, np.ceil), _whole("floor", tl.floor, np.floor)
trunc, rounded = _whole("trunc", tl.trunc, np.trunc), _whole("round", tl.round, np.rint)


def _test(name: str, body: Any, reference: Any, dtypes: Sequence[tp.DType] = tp.FLOATS) -> tp.Spec:
    operands = [tp.Operand("x", data=tp.data.Data("", tp.data.SPECIAL.draw))]
    return _unary(name, body, reference, EXACT, dtypes=dtypes, operands=operands, result=tp.BOOL, native=True)


def _signbit(x: tl.Tile) -> tl.Tile:
    return (tl.copysign(1, x) if x.dtype.is_float else x) < 0


logical_not = _test("logical_not", lambda x: ~x.to(tp.BOOL), np.logical_not, EVERY_TYPE)
signbit = _test("signbit", _signbit, lambda x: np.signbit(x) if x.dtype.kind == "f" else x < 0, tp.NUMBERS)
isfinite = _test("isfinite", lambda x: tl.abs(x) <= x.dtype.max, np.isfinite)
isnan = _test("isnan", lambda x: x != x, np.isnan)

_POSITIVE = (0, 100)
sqrt = _unary("sqrt", tl.sqrt, np.sqrt, Ulps(2), domain=_POSITIVE)
rsqrt = _unary("rsqrt", tl.rsqrt, lambda x: 1 / np.sqrt(x), Ulps(4), domain=_POSITIVE)
reciprocal = _unary("reciprocal", tl.reciprocal, np.reciprocal, Ulps(2))
# As exp(log|x| / 3), the logarithm's error is magnified.
cbrt = _unary(
    "cbrt",
    tl.cbrt,
    np.cbrt,
    Ulps(4, lambda x: 2 * np.log(np.abs(x) + (x == 0))),
    torch=lambda x: x.float().abs().pow(1 / 3).copysign(x).to(x.dtype),
)
# Through exp2, both log2(e) and x * log2(e) are rounded, and exp magnifies each error by |x|.
exp = _unary("exp", tl.exp, np.exp, Ulps(3, lambda x: 2 * x), domain=(-10, 10))
exp2 = _unary("exp2", lambda x: tl.pow(2, x), np.exp2, Ulps(3, lambda x: 2 * x), domain=(-10, 10))
expm1 = _unary("expm1", tl.expm1, np.expm1, Ulps(4, lambda x: 2 * np.maximum(x, 0)))
log = _unary("log", tl.log, np.log, Ulps(4), domain=_POSITIVE)
log2 = _unary("log2", tl.log2, np.log2, Ulps(4), domain=_POSITIVE)
log10 = _unary("log10", tl.log10, np.log10, Ulps(4), domain=_POSITIVE)
log1p = _unary("log1p", tl.log1p, np.log1p, Ulps(4), domain=(-1, 10))


def _periodic(name: str, body: Any, reference: Any) -> tp.Spec:
    """Subtracting a multiple of pi in working precision leaves an error of u * |x|."""
    return _unary(
        name,
        body,
        reference,
        Ulps(4, cancels=lambda x: np.minimum(np.abs(x), 2.0**25)),
        domain=(-10, 10),
        equivalent_faults=BOUNDED,
    )


sin, cos = _periodic("sin", tl.sin, np.sin), _periodic("cos", tl.cos, np.cos)


def _tanh(x: tl.Tile) -> tl.Tile:
    """2 * sigmoid(2x) - 1 would cancel near zero."""
    less_one = tl.expm1(tl.abs(x) * -2)
    return tl.copysign(less_one / (less_one + 2), x)


def _polynomial(x: tl.Tile, coefficients: Sequence[float]) -> tl.Tile:
    total = x * coefficients[0] + coefficients[1]
    for coefficient in coefficients[2:]:
        total = total * x + coefficient
    return total


# Fits of erf(x) / x in x² up to 1, and of log(1 - erf(x)) in x - 1 from 1 to 4; both err by less than an ULP.
_ERF_NEAR = (7.875875e-05, -0.00080168643, 0.0051890872, -0.026854211, 0.11283594, -0.37612626, 1.1283791)
_ERF_FAR = (-2.0953608e-05, 0.00028560142, -0.0020040232, 0.010038789, -0.04155982, -0.8431079, -2.6389675, -1.8496056)


def erf_of(x: tl.Tile) -> tl.Tile:
    size = tl.minimum(tl.abs(x), 4)
    near = _polynomial(size * size, _ERF_NEAR) * size
    return tl.copysign(tl.where(size < 1, near, 1 - tl.exp(_polynomial(size - 1, _ERF_FAR))), x)


def exact_erf(x: tp.Array, function: str = "erf") -> Any:
    import torch

    return getattr(torch.special, function)(torch.from_numpy(np.asarray(x))).numpy()


tanh = _unary("tanh", _tanh, np.tanh, Ulps(6), equivalent_faults=BOUNDED)
erf = _unary("erf", erf_of, exact_erf, Ulps(4), equivalent_faults=BOUNDED)
