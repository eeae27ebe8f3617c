"""Conversions that round exactly once.

torch and ml_dtypes take fp64 to 16 bits through fp32, which rounds twice, and numpy's fp16 casts are slow.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import Literal, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from tileproof.compiling import jit
from tileproof.errors import BadInput
from tileproof.scalars.dtypes import BF16, E2M1, E8M0, FP16, FP32, FP64, INT8, Array, DType, as_dtype, bits_of

Mode: TypeAlias = Literal["rint", "round", "floor", "ceil", "trunc", "odd"]
# Each of PyPTO's rounding modes has a function that rounds to a whole number.
ROUNDINGS: dict[Mode, Callable[[Array], Array]] = {
    "rint": np.rint,
    "round": lambda x: np.trunc(x) + np.copysign(np.abs(x - np.trunc(x)) >= 0.5, x),
    "floor": np.floor,
    "ceil": np.ceil,
    "trunc": np.trunc,
    "odd": lambda x: np.trunc(x) + np.copysign((x != np.trunc(x)) & (np.trunc(x) % 2 == 0), x),
}
HIGH_WORD_DIGITS = 20
_EXPONENT_FIELD = 0x7FF << 52
# A HiFloat8 code is a sign, a prefix, an exponent and a fraction. The prefix tells how many bits the exponent has.
_HIFLOAT8_PREFIXES = {"0001": 0, "001": 1, "01": 2, "10": 3, "11": 4}
_HIFLOAT8_INFINITY, _HIFLOAT8_NAN = 0x6F, 0x80


def widen(values: Array) -> Array:
    """Returns floats narrower than fp32 as fp32, and 4-bit integers as int8, for speed. Other dtypes are unchanged."""
    dtype = as_dtype(values.dtype)
    if dtype.is_integer and dtype.bits < 8:
        return values.astype(np.int8)
    if values.dtype == np.float16:
        return _from_fp16(values, np.float32)
    return values.astype(dtype.accumulator.numpy, copy=False)


def to_fp64(values: Array) -> Array:
    if values.dtype == np.float16:
        return _from_fp16(values, np.float64)
    with np.errstate(invalid="ignore"):
        return widen(values).astype(np.float64, copy=False)


def convert(values: ArrayLike, to: DType, mode: Mode | None = None) -> Array:
    """Returns `values` converted to the dtype `to`.

    A float result is rounded once, to nearest even. An integer wraps to a narrower one. A float becomes an integer by
    truncation, saturating at the limits, with NaN as 0. `mode` chooses another way to round.

    e2m1 has no infinity or NaN, so it saturates, with NaN as 0. e8m0 holds only powers of two: a tie goes up, a tiny
    positive value gives the least of them, and zero, a negative value or an overflow gives NaN.
    """
    array = np.asarray(values)
    if array.dtype == to.numpy:
        return array
    array = widen(array)
    if to.is_integer and to.bits < 8:
        whole = convert(array, INT8, mode)
        return (whole.clip(to.min, to.max) if array.dtype.kind == "f" else whole).astype(to.numpy)
    with np.errstate(over="ignore", invalid="ignore"):
        if to is E2M1:
            array = np.where(np.isnan(array), 0, to_fp64(array).clip(to.min, to.max))
        if to is E8M0:
            exact = array if array.dtype.kind == "f" else _to_fp64_rounding_to_odd(array)
            array = np.where(exact > 0, np.maximum(exact, to.min), np.nan)
        if mode and to.is_float and to is not FP64:
            return _round_by_mode(array, to, mode)
        if mode and array.dtype.kind == "f" and to.is_integer:
            array = ROUNDINGS[mode](array)
        if to.is_float and to.bits < 32:
            return _round_to_narrow_float(array, to)
        if to.is_integer and array.dtype.kind == "f":
            return _truncate(array, to)
        return array.astype(to.numpy, copy=False)


def ulp(values: Array, of: DType) -> Array:
    """Returns, in fp64, the ULP of each value: the gap between neighbouring values of the dtype `of` at that size."""
    values = to_fp64(values)
    out = np.empty(values.shape)
    _fill_ulps(values.ravel(), *of.spacing, out.reshape(-1))
    return out


def decode_hifloat8(codes: ArrayLike) -> Array:
    """Returns, in fp32, the values of HiFloat8 codes, which must be uint8.

    Huawei's 8-bit float has more fraction bits near 1 than far from it. numpy has no such dtype, so arrays hold codes.
    """
    array = np.asarray(codes)
    if array.dtype != np.uint8:
        raise BadInput(f"HiFloat8 codes must be uint8, not {array.dtype}")
    sizes = np.where(np.arange(128) == _HIFLOAT8_INFINITY, np.inf, _hifloat8_sizes())
    values = np.concatenate([sizes, -sizes], dtype=np.float32)
    values[_HIFLOAT8_NAN] = np.nan
    return np.asarray(values[array])


def encode_hifloat8(values: ArrayLike, saturate: bool = False) -> Array:
    """Returns the uint8 codes of the nearest HiFloat8 values. A tie goes away from zero, as the format defines.

    With `saturate`, an overflow or an infinity gives ±32,768, and NaN gives 0.
    """
    exact, sizes = to_fp64(np.asarray(values)), _hifloat8_sizes()
    in_order = np.argsort(sizes)[: -1 if saturate else None]
    ties = (sizes[in_order[:-1]] + sizes[in_order[1:]]) / 2
    codes = in_order[np.searchsorted(ties, np.abs(exact), side="right")]
    # There is one zero, since NaN has the code that -0 would have.
    signed = np.where((exact < 0) & (codes != 0), codes | 0x80, codes)
    return np.where(np.isnan(exact), 0 if saturate else _HIFLOAT8_NAN, signed).astype(np.uint8)


@cache
def _hifloat8_sizes() -> Array:
    """Returns the values of the codes 0 to 127. Infinity's code has its finite reading, which places the last tie."""
    sizes = [0.0, *(2.0**exponent for exponent in range(-22, -15))]  # The prefix 0000 marks these subnormals.
    for prefix, width in _HIFLOAT8_PREFIXES.items():
        # An exponent is a sign and a magnitude, whose leading 1 is not stored.
        exponents = [sign * size for sign in (1, -1) for size in range(2 ** (width - 1), 2**width)] if width else [0]
        fractions = 2 ** (7 - len(prefix) - width)
        sizes += [math.ldexp(1 + at / fractions, exponent) for exponent in exponents for at in range(fractions)]
    return np.array(sizes)


def _from_fp16(values: Array, dtype: type) -> Array:
    if not values.ndim:
        return values.astype(dtype)
    out: Array = np.empty(values.shape, dtype)
    _decode_fp16(bits_of(values).ravel(), out.reshape(-1))
    return out


def _round_by_mode(array: Array, to: DType, mode: Mode) -> Array:
    exact = to_fp64(array) if array.dtype.kind == "f" else _to_fp64_rounding_to_odd(array)
    gap = ulp(exact, to)
    rounded = ROUNDINGS[mode](exact / gap) * gap
    # Only a mode that may round away from zero takes a finite value to infinity.
    lowest = -np.inf if mode in ("rint", "round", "floor") else to.min
    highest = np.inf if mode in ("rint", "round", "ceil") else to.max
    return convert(np.where(np.isfinite(exact), np.clip(rounded, lowest, highest), exact), to)


def _round_to_narrow_float(array: Array, to: DType) -> Array:
    if array.dtype.kind != "f":
        array = _to_fp64_rounding_to_odd(array)
    if to in (FP16, BF16) and array.ndim:  # A scalar avoids numba, which takes half a second to load.
        out, flat = np.empty(array.shape, to.numpy), array.ravel()
        if array.dtype == np.float32:
            words, digits = bits_of(flat), FP32.mantissa_bits
        else:
            words, digits = np.empty(flat.size, np.uint32), HIGH_WORD_DIGITS
            _fill_high_words(flat, words)
        encode_16_bits(words, digits, to.mantissa_bits, to.min_exponent, bits_of(out).reshape(-1))
        return out
    last_place = np.maximum(np.frexp(array)[1] - 1, to.min_exponent) - to.mantissa_bits
    return np.asarray(np.ldexp(np.rint(np.ldexp(array, -last_place)), last_place)).astype(FP32.numpy).astype(to.numpy)


def _to_fp64_rounding_to_odd(integers: Array) -> Array:
    """Returns the integers as fp64, rounded to odd, so that a later rounding to a narrower float is still correct."""
    if integers.itemsize == 8:
        dtype = integers.dtype.type
        low = integers & dtype(0x7FF)
        sticky = (integers - low) | np.where(low != 0, dtype(0x800), dtype(0))
        integers = np.where(np.abs(integers.astype(np.float64)) >= 2.0**53, sticky, integers)
    return integers.astype(FP64.numpy)


def _truncate(floats: Array, to: DType) -> Array:
    limit = float(to.max + 1)
    inside = np.asarray(np.clip(floats, np.float64(to.min), np.nextafter(limit, 0), dtype=np.float64))
    inside[np.isnan(floats)] = 0
    whole = inside.astype(to.numpy)
    if to.bits == 64:  # fp64 can't represent the greatest 64-bit integer.
        whole[floats >= limit] = to.max
    return whole


@jit
def power_of_two_below(magnitude: float) -> float:
    return np.int64(np.float64(magnitude).view(np.int64) & _EXPONENT_FIELD).view(np.float64)


@jit
def scalar_ulp(value: float, epsilon: float, smallest_normal: float, largest: float) -> float:
    magnitude = abs(value)
    magnitude = magnitude if magnitude < largest else largest
    return power_of_two_below(magnitude if magnitude > smallest_normal else smallest_normal) * epsilon


@jit
def scalar_round(value: float, epsilon: float, smallest_normal: float, largest: float) -> float:
    """Returns `value` rounded to the float type that the other three arguments describe. The result is an fp64."""
    gap = scalar_ulp(value, epsilon, smallest_normal, largest)
    rounded: float = np.rint(value / gap) * gap
    return rounded * math.inf if abs(rounded) > largest else rounded


@jit
def _fill_ulps(values: Array, epsilon: float, smallest_normal: float, largest: float, out: Array) -> None:
    for i in range(values.size):
        out[i] = scalar_ulp(values[i], epsilon, smallest_normal, largest)


@jit
def high_word(value: float) -> np.uint32:
    """Returns the top 32 bits of an fp64. The last is set if any dropped bit is, so later rounding stays correct."""
    bits = np.float64(value).view(np.uint64)
    return np.uint32((bits | (bits & np.uint64(0xFFFFFFFF)) + np.uint64(0xFFFFFFFF)) >> np.uint64(32))


@jit
def _fill_high_words(values: Array, out: Array) -> None:
    for i in range(values.size):
        out[i] = high_word(values[i])


@jit
def encode_16_bits(words: Array, digits: int, mantissa_bits: int, min_exponent: int, out: Array) -> None:
    """Rounds 32-bit floats to a 16-bit format, and writes their bits to `out`.

    `words` holds the bits of the floats, which have `digits` fraction bits. The loop calls ufuncs because numba's
    operators widen each step to 64 bits, which halves the speed.
    """
    u32, one, bias = np.uint32, np.uint32(1 << digits), (1 << 30 - digits) - 1
    infinity, lowest = u32(0x7FFF >> mantissa_bits << mantissa_bits), u32(min_exponent + bias << digits)
    nan, field, dropped = u32(infinity | 1 << mantissa_bits - 1), u32(2**31 - one), u32(digits - mantissa_bits)
    for i in range(words.size):
        size = u32(words[i] & 0x7FFFFFFF)
        exponent = min(max(u32(size & field), one), lowest)
        # A subnormal result drops more bits; a normal one keeps its exponent above them.
        shift = min(np.add(np.right_shift(np.subtract(lowest, exponent), u32(digits & 31)), dropped), u32(31))
        scaled = np.add(np.subtract(size, exponent), one)
        short_of_half = np.right_shift(u32(0x3FFFFFFF), np.subtract(u32(31), shift))
        odd = np.bitwise_and(np.right_shift(scaled, shift), u32(1))
        code = np.right_shift(np.add(np.add(scaled, short_of_half), odd), shift)
        out[i] = (nan if size > field else min(code, infinity)) | words[i] >> 16 & 0x8000


@jit
def fp16_value(code: int) -> np.float32:
    """Returns the fp16 with the bits `code` as an fp32. It is correct even if the CPU flushes subnormals to zero."""
    bits = np.int32(np.int32(np.int16(code)) << 13)
    # Infinity and NaN get the all-ones exponent, so the scaling leaves them unchanged.
    normal = np.int32(bits & 0x0FFFE000 | 0x70000000).view(np.float32) * np.float32(2.0**-112)
    subnormal = normal + normal - np.float32(2.0**-14)
    size = np.float32(subnormal if subnormal < normal else normal)
    return np.int32(size.view(np.int32) | bits & -0x80000000).view(np.float32)


@jit
def _decode_fp16(codes: Array, out: Array) -> None:
    for i in range(codes.size):
        out[i] = fp16_value(codes[i])
