"""Casts between data types."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

import tileproof as tp
from tileproof import tl
from tileproof_ops.shared import EVERY_TYPE, MOVED, NO_INFINITY, NO_NAN, NO_SUBNORMALS, RAGGED, TILED, torch_cpu_fault

_TYPES = (*EVERY_TYPE, tp.dtype("e4m3"), tp.dtype("e5m2"))
_MODES = ("rint", "round", "floor", "ceil", "trunc", "odd")


def _in_range(request: tp.data.Request) -> tp.Array:
    """Returns random input for a cast. For float to integer, every value is within the integer dtype's range."""
    source, to = request.tensor.dtype, request.attributes["to"]
    if not (source.is_float and to.is_integer):
        return request.ordinary()
    high = min(to.max - 1, source.max) * (1 - 2 * source.epsilon)
    large = request.uniform(-high if to.min else 0, high)
    if not large.size:
        return large
    quarters = request.stream.integers(-16 if to.min else 0, 16, 64) / 4
    return tp.data.planted(request, tp.convert(quarters, source), 2, large)


def _ties(request: tp.data.Request) -> tp.Array:
    """Returns random values halfway between two values of the target dtype, or one source step away from that."""
    source, to, count = request.tensor.dtype, request.attributes["to"], request.tensor.size
    half_steps = 2 * request.stream.integers(1 << to.mantissa_bits, (2 << to.mantissa_bits) - 1, count) + 1
    nudge = request.stream.integers(-1, 1, count)
    sign = 1 - 2 * request.stream.integers(0, int(source.min < 0), count)
    if source.is_float:
        halfway = np.ldexp(half_steps.astype(float), request.stream.integers(-12, 2, count) - to.mantissa_bits)
        return np.asarray(sign * (halfway + nudge * tp.ulp(halfway, source)))
    spare = max(min(source.bits - 1, int(to.max).bit_length()) - to.mantissa_bits - 2, 0)
    return np.asarray(sign * ((half_steps << request.stream.integers(0, spare, count)) + nudge))


def _defined(x: tp.Array, to: tp.DType, mode: str, saturate: bool) -> None:
    """Raises BadInput if a float is out of the integer dtype's range without `saturate`. C leaves that undefined."""
    if tp.dtype(x.dtype).is_float and to.is_integer and not saturate:
        whole = _to_whole(tp.convert(x, tp.FP64), mode)
        outside = whole[~((whole >= to.min) & (whole < float(to.max + 1)))]
        if outside.size:
            raise tp.BadInput(f"x contains {outside[0]}, which does not fit {to}; pass saturate=True to clamp it")


def _pick(x: Any, below: Any, above: Any, below_is_odd: Any, mode: str) -> Any:
    """Returns `below` or `above` for each element of `x`, whichever the rounding `mode` chooses."""
    tie, nearer = x - below == above - x, x - below > above - x
    up = {"floor": False, "ceil": True, "trunc": x < 0, "odd": ~below_is_odd}
    up |= {"rint": nearer | (tie & below_is_odd), "round": nearer | (tie & (x > 0))}
    return np.where(up[mode], above, below)


def _to_whole(x: tp.Array, mode: str) -> Any:
    with np.errstate(invalid="ignore"):
        return _pick(x, np.floor(x), np.ceil(x), np.floor(x) % 2 == 1, "trunc" if mode == "default" else mode)


def _cast(x: tp.Array, to: tp.DType, mode: str, saturate: bool) -> Any:
    """Returns the cast's result before the final conversion to `to`, which rounds to nearest even or wraps."""
    if to is tp.BOOL:
        return x != 0
    if to.is_integer:
        if x.dtype.kind == "f":
            return _to_whole(x, mode)
        own = tp.dtype(x.dtype)
        return x.clip(max(to.min, own.min), min(to.max, own.max)) if saturate and own.is_integer else x
    if mode in ("default", "rint") and not saturate:
        return x
    exact = x.astype(np.longdouble)  # It represents every 64-bit integer.
    exact = exact.clip(to.min, to.max) if saturate else exact
    step = np.ldexp(np.longdouble(1), np.maximum(np.frexp(exact)[1] - 1, to.min_exponent) - to.mantissa_bits)
    below, above = np.floor(exact / step), np.ceil(exact / step)
    result = np.copysign(
        _pick(exact / step, below, above, below % 2 == 1, mode.replace("default", "rint")) * step, exact
    )
    stays_finite: Any = {"floor": exact > 0, "ceil": exact < 0, "trunc": True, "odd": True}.get(mode, False)
    result = np.where(stays_finite, result.clip(to.min, to.max), result)
    return np.where(np.isfinite(exact), result, exact).astype(np.float64)


def _cast_body(x: tl.Tile, to: tp.DType, mode: Any, saturate: bool) -> tl.Tile:
    source, mode = x.dtype, None if mode == "default" else mode
    if not saturate or tp.BOOL in (source, to):
        return x.to(to, mode)
    if source.is_integer:
        low, high = (int(bound) for bound in (max(to.min, source.min), min(to.max, source.max)))
        return tl.minimum(tl.maximum(x, low), high).to(to, mode)
    wide = x.to(tp.FP32)
    if to.is_float:
        return tl.minimum(tl.maximum(wide, to.min), to.max).to(to, mode)
    # fp32 can't represent the greatest 32- or 64-bit integer, so that value is put in afterwards.
    highest = float(np.nextafter(np.float32(to.max + 1), np.float32(0))) if to.bits > 16 else to.max
    whole = tl.where(wide != wide, 0, tl.minimum(tl.maximum(wide, to.min), highest)).to(to, mode)
    return tl.where(wide > highest, int(to.max), whole) if to.bits > 16 else whole


def _torch_cast(x: Any, to: tp.DType, mode: str, saturate: bool) -> Any:
    usual = "rint" if to.is_float else "trunc"
    if saturate or mode not in ("default", usual):
        raise tp.Unsupported(f"torch can cast to {to} only with the rounding mode {usual}, and without saturation")
    return x.to(tp.torch_dtype(to), copy=True)


def _samples(dtype: tp.DType) -> Iterator[tp.Sample]:
    usual, ties = tp.FP16 if dtype is tp.FP32 else tp.FP32, tp.data.Data("ties", _ties)
    for shape, options in tp.suites.shapes():
        yield tp.sample(shape, to=usual, **options)
    for to in _TYPES:
        yield tp.sample(RAGGED, to=to, smoke=to in (tp.BF16, tp.INT16), **TILED)
        yield tp.sample(RAGGED, to=to, data=tp.data.SPECIAL, saturate=True, **TILED)
        if not (dtype.is_float and to.is_integer):
            yield tp.sample(RAGGED, to=to, data=tp.data.SPECIAL, smoke=to is usual, **TILED)
            yield tp.sample(RAGGED, to=to, data=tp.data.WIDE, **TILED)
        if to.is_float and not to.holds(dtype):
            yield tp.sample(RAGGED, to=to, data=ties, smoke=dtype is tp.FP32, **TILED)
            for mode, values in itertools.product(_MODES[1:], (ties, tp.data.SPECIAL)):
                yield tp.sample(RAGGED, to=to, mode=mode, data=values, **TILED)
        elif dtype.is_float and to in (tp.INT8, tp.INT32):
            yield from (tp.sample(RAGGED, to=to, mode=mode, **TILED) for mode in _MODES)


def _interpreter_misrounds(x: tp.Array, to: tp.DType, mode: str, saturate: bool) -> bool:
    """Returns whether PyPTO's interpreter, which gets some rounding modes wrong, fails this cast."""
    if not tp.dtype(x.dtype).is_float or to.holds(tp.dtype(x.dtype)) or mode == "default" or to is tp.BOOL:
        return False
    wide = tp.convert(x, tp.FP64)
    # It treats `round` and `odd` as `rint`. For floor, ceil and trunc, it rounds to a whole number first.
    whole = {"round": np.rint, "floor": np.floor, "ceil": np.ceil, "trunc": np.trunc}
    theirs = whole.get(mode, np.asarray if to.is_float else np.rint)(wide)
    with np.errstate(all="ignore"):
        right = _cast(wide, to, mode, saturate)
    return not tp.compare(tp.convert(theirs, to), tp.convert(right, to), rtol=0)


cast = tp.Spec(
    name="cast",
    operands=[tp.Operand("x", data=tp.data.Data("", _in_range))],
    dtypes=_TYPES,
    attributes={
        "to": tp.attributes.data_type(*_TYPES),
        "mode": tp.attributes.choice("default", *_MODES),
        "saturate": tp.attributes.flag(),
    },
    output=lambda x, to, **_: tp.TensorType(x.shape, to),
    validate=_defined,
    reference=_cast,
    budget=MOVED,
    kernel=lambda x, **how: tl.map(lambda tile: _cast_body(tile, **how), x),
    torch=_torch_cast,
    batch_axes=lambda x, **_: x.ndim,
    samples=_samples,
    any_data=False,
    equivalent_faults={
        NO_INFINITY: lambda dtype: "no value of this dtype becomes infinite in a cast" if dtype.max <= 2**15 else None,
        **dict.fromkeys(
            (NO_NAN, NO_SUBNORMALS, "sign of zero lost"),
            lambda dtype: None if dtype.is_float else "no integer becomes NaN, a subnormal or -0",
        ),
    },
    expected_failures=[
        torch_cpu_fault(
            "cast-*-to=fp8e4m3*",
            "torch always saturates a cast to fp8e4m3: 500 gives 448, not NaN",
            lambda x, to, **_: (np.abs(tp.convert(x, tp.FP64)) > 464) & (x.dtype != to.numpy),
            surely=1,
        ),
        tp.ExpectedFailure(
            "cast-*int*-to=bf16*",
            "torch",
            "torch takes an integer to bf16 through fp32, which rounds twice: 2^24 + 2^16 + 1 gives 2^24",
            device="cpu",
            when=lambda x, to, **_: (tp.convert(tp.convert(x, tp.FP32), to) != tp.convert(x, to)).any(),
        ),
        tp.ExpectedFailure(
            "cast-*-mode=*",
            "pypto-cpu",
            "PyPTO 0.2.0's interpreter (Cast in calc_torch.cpp) rounds 2.5 to 2 with CAST_ROUND, ignores CAST_ODD, "
            "and gives 1 for 1.5 in a CAST_FLOOR from fp32 to fp16",
            when=_interpreter_misrounds,
        ),
    ],
)
