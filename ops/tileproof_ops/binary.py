"""Arithmetic, bitwise and logical operators on two operands, and comparisons."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

import tileproof as tp
from tileproof import tl
from tileproof_ops.shared import (
    BOUNDED,
    EVERY_TYPE,
    EXACT,
    LIMITS,
    MOVED,
    NEVER_WRAPS,
    ONLY_THE_SIGN,
    PICKS_THE_SCALAR,
    torch_cpu_fault,
    torch_function,
)


def _exact(name: str, body: Callable[..., Any], reference: Any, torch: Any, **fields: Any) -> tp.Spec:
    fields = {"dtypes": tp.NUMBERS, "budget": EXACT, "native": True, **fields}
    form = torch_function(torch) if isinstance(torch, str) else torch
    return tp.elementwise(name, body=lambda a, b: body(a, b), reference=reference, torch=form, **fields)


add = _exact("add", operator.add, np.add, "add")
sub = _exact("sub", operator.sub, np.subtract, "sub")
mul = _exact("mul", operator.mul, np.multiply, "mul")
minimum = _exact("min", tl.minimum, np.minimum, "minimum", equivalent_faults=PICKS_THE_SCALAR)
maximum = _exact("max", tl.maximum, np.maximum, "maximum", equivalent_faults=PICKS_THE_SCALAR)
copysign = _exact(
    "copysign", tl.copysign, np.copysign, "copysign", dtypes=tp.FLOATS, budget=MOVED, equivalent_faults=PICKS_THE_SCALAR
)
hypot = _exact(
    "hypot", tl.hypot, np.hypot, "hypot", dtypes=tp.FLOATS, budget=tp.budgets.Ulps(LIMITS["hypot"]), native=False
)
power = _exact(
    "pow",
    tl.pow,
    np.power,
    "pow",
    dtypes=tp.FLOATS,
    operands=[tp.Operand("a", scalar=True, domain=(-1, 4)), tp.Operand("b", scalar=True)],
    # As exp(b * log(a)), the errors of the logarithm and of the product are magnified by b * log(a).
    budget=tp.budgets.Elementary(
        LIMITS["pow"], lambda a, b: np.nan_to_num(6 * b * np.log(np.abs(a)), posinf=0, neginf=0), in_16_bits=4
    ),
    native=False,
)

# The budget is that of exp, plus one rounding of the difference.
exp_diff = _exact(
    "exp_diff",
    lambda a, b: tl.exp(a - b),
    lambda a, b: tp.exp(a - b),
    lambda a, b: (a.float() - b.float()).exp().to(a.dtype),
    dtypes=tp.FLOATS,
    budget=tp.budgets.Ulps(LIMITS["exp"], lambda a, b: 3 * np.clip(a - b, -200, 200)),
    native=False,
)


def _no_zero_divisor(a: tp.Array, b: tp.Array) -> None:
    if b.dtype.kind in "iu" and not b.all():
        raise tp.BadInput("b contains 0, but an integer divisor must not be 0")


def _dividing(name: str, body: Any, reference: Any, torch: Any, **fields: Any) -> tp.Spec:
    # The least integer divided by -1 overflows and crashes on x86, so neither 0 nor -1 is generated.
    divisor = tp.Operand(
        "b", scalar=True, tame=lambda b: b + 3 * ((b == 0) | (b == -1)).astype(b.dtype) if b.dtype.kind in "iu" else b
    )
    operands = [tp.Operand("a", scalar=True, domain=(-20, 20)), divisor]
    return _exact(name, body, reference, torch, operands=operands, validate=_no_zero_divisor, native=False, **fields)


def _signs_differ(remainder: tl.Tile, divisor: tl.Tile) -> tl.Tile:
    return (remainder != 0) & ((remainder < 0) ^ (divisor < 0))


def _ceil_div(a: tl.Tile, b: tl.Tile) -> tl.Tile:
    floor = a // b
    return floor + (floor * b != a).to(a.dtype)


def _div(a: tl.Tile, b: tl.Tile) -> tl.Tile:
    if a.dtype.is_float:
        return a / b
    floor = a // b
    return floor + ((floor < 0) & (floor * b != a)).to(a.dtype) if a.dtype.min else floor


def _floor_div(a: tl.Tile, b: tl.Tile) -> tl.Tile:
    """Returns a // b. Floats use fmod, because floor(a / b) is wrong where a / b rounds up to a whole number."""
    if not a.dtype.is_float:
        return a // b
    remainder = tl.fmod(a, b)
    whole = tl.round((a - remainder) / b) - _signs_differ(remainder, b).to(a.dtype)
    return tl.where(b == 0, a / b, whole)


def _floor_mod(a: tl.Tile, b: tl.Tile) -> tl.Tile:
    if not a.dtype.is_float:
        return a - a // b * b
    remainder = tl.fmod(a, b)
    return tl.where(_signs_differ(remainder, b), remainder + b, remainder)


def _torch_ceil_div(a: Any, b: Any) -> Any:
    return a // b + (a % b != 0).to(a.dtype)


div = _dividing(
    "div",
    _div,
    lambda a, b: a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b,
    lambda a, b: a.div(b, rounding_mode=None if a.is_floating_point() else "trunc"),
    budget=tp.budgets.Elementary(LIMITS["div"], in_16_bits=2),
    equivalent_faults=NEVER_WRAPS,
)


def _quotients(a: tp.Array, b: tp.Array) -> Any:
    return np.abs(tp.convert(a, tp.FP64) / tp.convert(b, tp.FP64))


def _quotient_overflows(a: tp.Array, b: tp.Array) -> Any:
    size, by = (np.abs(tp.convert(x, tp.FP32)) for x in (a, b))
    return (size > by * np.float32(tp.FP32.max / 4)) & (size < np.inf) & (by > 0)


_QUOTIENT_OVERFLOWS = torch_cpu_fault(
    "*-[bf][fp][13][26]-*",
    "torch's vector fmod gives NaN where a / b overflows fp32: fmod(1, 2^-149) should be 0",
    _quotient_overflows,
)
_STEPS_IN_16_BITS = torch_cpu_fault(
    "floor_div-??16-*",
    "torch rounds each step of a 16-bit floor_divide: -10.359375 // -0.00539016724 gives 1920 in fp16, not 1921",
    lambda a, b: (
        (a.dtype == b.dtype) & np.isfinite(_quotients(a, b)) & (_quotients(a, b) > 0.125 / tp.dtype(a.dtype).epsilon)
    ),
    surely=500,
)
# It is exact while fp32 can represent the quotient. Past that, the subtraction and the division each round.
floor_div = _dividing(
    "floor_div",
    _floor_div,
    np.floor_divide,
    "floor_divide",
    budget=tp.budgets.Ulps(0, lambda a, b: 4),
    expected_failures=[_STEPS_IN_16_BITS],
)
floor_mod = _dividing(
    "floor_mod",
    _floor_mod,
    np.remainder,
    "remainder",
    equivalent_faults=NEVER_WRAPS,
    expected_failures=[_QUOTIENT_OVERFLOWS],
)


def _fmod(a: tp.Array, b: tp.Array) -> Any:
    """Returns np.fmod(a, b), but faster: for 24-bit operands, a - trunc(a / b) * b is exact while |a / b| < 2^26."""
    if a.dtype != np.float64:
        return np.fmod(a, b)
    whole = np.trunc(a / b)
    rest = np.asarray(np.copysign(a - whole * b, a))
    return np.fmod(a, b, out=rest, where=(np.abs(whole) >= 2**26) | np.isnan(rest))


fmod = _dividing(
    "fmod",
    lambda a, b: tl.fmod(a, b) if a.dtype.is_float else a - _div(a, b) * b,
    _fmod,
    "fmod",
    equivalent_faults=NEVER_WRAPS | BOUNDED,
    expected_failures=[_QUOTIENT_OVERFLOWS],
)
ceil_div = _dividing(
    "ceil_div",
    _ceil_div,
    lambda a, b: a // b + (a % b != 0),
    _torch_ceil_div,
    dtypes=tp.INTEGERS,
    equivalent_faults=NEVER_WRAPS,
)

# The absolute value of the least integer overflows, so that integer is not generated.
_HAS_MAGNITUDE = [
    tp.Operand(name, scalar=True, tame=lambda x: np.maximum(x, np.iinfo(x.dtype).min + (x.dtype.kind == "i")))
    for name in "ab"
]
gcd = _exact("gcd", tl.gcd, np.gcd, "gcd", dtypes=tp.INTEGERS, operands=_HAS_MAGNITUDE)

_BITS = (*tp.INTEGERS, tp.BOOL)
bitwise_and = _exact("bitwise_and", operator.and_, np.bitwise_and, "bitwise_and", dtypes=_BITS)
bitwise_or = _exact("bitwise_or", operator.or_, np.bitwise_or, "bitwise_or", dtypes=_BITS)
bitwise_xor = _exact("bitwise_xor", operator.xor, np.bitwise_xor, "bitwise_xor", dtypes=_BITS)


def _within_the_width(a: tp.Array, b: tp.Array) -> None:
    if ((b < 0) | (b >= 8 * a.itemsize)).any():
        raise tp.BadInput(f"b ranges from {b.min()} to {b.max()}, but a shift must be from 0 to {8 * a.itemsize - 1}")


def _shift(name: str, body: Any, reference: Any, torch: str) -> tp.Spec:
    operands = [tp.Operand("a", scalar=True), tp.Operand("b", scalar=True, tame=lambda b: b % min(8 * b.itemsize, 64))]
    return _exact(name, body, reference, torch, dtypes=tp.INTEGERS, operands=operands, validate=_within_the_width)


shift_left = _shift("shift_left", operator.lshift, np.left_shift, "bitwise_left_shift")
shift_right = _shift("shift_right", operator.rshift, np.right_shift, "bitwise_right_shift")


def _often_equal(request: tp.data.Request) -> tp.Array:
    """Returns random data with many 0s, 1s and copies of any scalar operand, so that operands are often equal."""
    dtype, values = request.tensor.dtype, [0, 1]
    for scalar in (each for each in request.operands if isinstance(each, tp.Element)):
        values += [scalar.value, *(scalar.cast(narrow).item() for narrow in tp.FLOATS if dtype.is_float)]
    return tp.data.planted(request, np.array([tp.convert(value, dtype) for value in values]), 2)


TESTED = [tp.Operand(name, scalar=True, data=tp.data.Data("", _often_equal)) for name in "ab"]


def _test(name: str, body: Any, reference: Any, **fields: Any) -> tp.Spec:
    return _exact(name, body, reference, name, dtypes=EVERY_TYPE, operands=TESTED, result=tp.BOOL, **fields)


def _comparison(name: str, reference: Any) -> tp.Spec:
    def body(a: tl.Tile, b: tl.Tile) -> Any:
        return getattr(operator, name)(*(x.to(tp.FP16) if x.dtype is tp.BOOL else x for x in (a, b)))

    return _test(name, body, reference)


eq, ne = _comparison("eq", np.equal), _comparison("ne", np.not_equal)
lt, le = _comparison("lt", np.less), _comparison("le", np.less_equal)
gt, ge = _comparison("gt", np.greater), _comparison("ge", np.greater_equal)


def _logical(name: str, combine: Any) -> tp.Spec:
    def body(a: tl.Tile, b: tl.Tile) -> Any:
        return combine(a.to(tp.BOOL), b.to(tp.BOOL))

    return _test(name, body, getattr(np, name), equivalent_faults=ONLY_THE_SIGN)


logical_and = _logical("logical_and", operator.and_)
logical_or = _logical("logical_or", operator.or_)
logical_xor = _logical("logical_xor", operator.xor)
