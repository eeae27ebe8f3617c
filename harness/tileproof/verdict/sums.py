"""The sums and maxima of one chunk's errors.

They take two loops, since one would need more vector registers than AVX2 has. The first leaves each element's error
and size in the first two rows of `work`.
"""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from tileproof.compiling import jit, jit_sums
from tileproof.scalars.dtypes import BF16, FP16, FP32, FP64, Array
from tileproof.scalars.rounding import fp16_value

CODES = {FP16.numpy: 0, BF16.numpy: 1, FP32.numpy: 2, FP64.numpy: 3}
SUMS, MAXIMA = 7, 5
# Of a type: its epsilon, smallest normal and largest value. Then rtol and atol.
Numbers: TypeAlias = tuple[float, float, float, float, float]
# Squares of values between these neither overflow nor underflow in fp32.
_TINY, _HUGE = 1e-15, 1e15
# In fp32 an error and its room are both rounded, so they must differ by this much to be told apart.
_MARGIN = 2.0**-20
_FP32_DIGITS = -(2**29)


@jit
def in_fp32(
    actual: Array, expected: Array, code: int, rule: Numbers, work: Array, out: Array
) -> tuple[bool, bool, bool]:
    """Of the bytes of two chunks of one type, with no slack.

    Tells whether fp32 held the figures, whether each element is plainly within its room, and whether all signs agree.
    """
    if code == 0:
        same_signs = _fp16_norms(actual.view(np.uint16), expected.view(np.uint16), work, out)
    elif code == 1:
        same_signs = _bf16_norms(actual.view(np.uint16), expected.view(np.uint16), work, out)
    else:
        same_signs = _fp32_norms(actual.view(np.uint32), expected.view(np.uint32), work, out)
    _shares_without_slack(work, actual.size // (4 if code == 2 else 2), rule, 0.0, out)
    held = _held(out) and not 0 < rule[3] < _TINY and not 0 < rule[4] < _TINY
    return held, out[SUMS + 3] < 1 - _MARGIN, same_signs


@jit
def in_fp32_from_fp64(
    actual: Array, expected: Array, slack: Array, code: int, rule: Numbers, grace: float, work: Array, out: Array
) -> tuple[bool, bool, bool]:
    """As `in_fp32`, for an fp64 golden: the errors are taken in fp64, and then narrowed."""
    a, g = widened(actual, code, work[3, : slack.size]), work[4, : slack.size]
    within, underflows = _narrow(a, expected.view(np.float64), slack, work[0], g, work[2])
    same_signs = _norms_of_narrowed(a, g, work, out)
    _shares_in_fp32(work, slack.size, rule, grace, out)
    return _held(out) and not underflows and out[SUMS + 3] < _HUGE, within, same_signs


@jit
def in_fp64(work: Array, count: int, rule: Numbers, grace: float, out: Array) -> None:
    """The rows of `work` from the third on hold the slack, the actual values and the expected."""
    _fp64_norms(work[3, :count], work[4, :count], work, out)
    _shares_in_fp64(work, count, rule, grace, out)


@jit
def mark_plainly(work: Array, rule: Numbers, wrong: Array) -> tuple[bool, int, float]:
    """After `in_fp32`. Tells whether no element was too close to call, how many are wrong, and the worst's rank."""
    errors, sizes = work[0], work[1]
    smallest_normal, rtol, atol = np.float32(rule[1]), np.float32(rule[3]), np.float32(rule[4])
    count = maybe = most = np.int32(0)
    for i in range(wrong.size):
        error, size = errors[i], sizes[i]
        room = atol + rtol * size
        wrong[i] = is_wrong = error > room * np.float32(1 + _MARGIN)
        maybe = np.int32(maybe + ((error >= room * np.float32(1 - _MARGIN)) & (error > 0)))
        count = np.int32(count + is_wrong)
        bits = np.float32(size if size > smallest_normal else smallest_normal).view(np.int32)
        in_ulps = np.float32(error * np.int32(~bits & 0x7F800000).view(np.float32))
        most = max(most, in_ulps.view(np.int32) if is_wrong else np.int32(0))
    return count == maybe, int(count), float(np.int32(most).view(np.float32) / (2 * rule[0]) + (count > 0))


@jit
def widened(raw: Array, code: int, out: Array) -> Array:
    if code == 3:
        doubles = raw.view(np.float64)
        for i in range(out.size):
            out[i] = doubles[i]
    elif code == 2:
        words = raw.view(np.uint32)
        for i in range(out.size):
            out[i] = _value(words[i], 2)
    else:
        halves = raw.view(np.uint16)
        for i in range(out.size):
            out[i] = _value(halves[i], code)
    return out


@jit
def _value(bits: Any, code: int) -> np.float32:
    return fp16_value(bits) if code == 0 else np.uint32(np.uint32(bits) << 16 * (code == 1)).view(np.float32)


@jit
def _held(figures: Array) -> bool:
    norms_held = _TINY**2 < figures[5] < _HUGE**2 and _TINY**2 < figures[6] < _HUGE**2
    is_finite = figures[2] + figures[3] + figures[SUMS + 4] < math.inf
    return bool(norms_held and is_finite and not 0 < figures[SUMS] < _TINY)


@jit
def _narrow(
    actual: Array, expected: Array, slack: Array, errors: Array, values: Array, rooms: Array
) -> tuple[bool, bool]:
    """Tells whether each error is within its slack, and whether one is too small for fp32. Signs carry the answers."""
    beyond = small = 0
    for i in range(actual.size):
        g = np.float64(expected[i])
        error = abs(actual[i] - g)
        beyond |= int(np.float64(slack[i] - error).view(np.int64))
        small |= int(np.float64(error * error - _TINY**2 * error).view(np.int64))
        # Rounding might carry a value up to a power of two, and double its ULP.
        errors[i], values[i], rooms[i] = error, np.int64(g.view(np.int64) & _FP32_DIGITS).view(np.float64), slack[i]
    return beyond >= 0, small < 0


def _norms(name: str, real: Any, code: int = -1, has_errors: bool = False) -> Callable[..., bool]:
    """With a `code`, the loop reads bit patterns of that type."""
    zero, are_bits = real(0), code >= 0

    def norms(actual: Array, expected: Array, work: Array, out: Array) -> bool:
        errors, sizes = work[0], work[1]
        absolute = squared = product = actual_norm = expected_norm = zero
        signs = np.int32(0)
        for i in range(actual.size):
            a = _value(actual[i], code) if are_bits else actual[i]
            g = _value(expected[i], code) if are_bits else expected[i]
            if not has_errors:
                errors[i] = abs(a - g)
            error = errors[i]
            sizes[i] = abs(g)
            signs = np.int32(signs | np.float32(a).view(np.int32) ^ np.float32(g).view(np.int32))
            absolute += error
            squared += error * error
            product += a * g
            actual_norm += a * a
            expected_norm += g * g
        out[0], out[3], out[4], out[5], out[6] = absolute, squared, product, actual_norm, expected_norm
        return bool(signs >= 0)

    norms.__qualname__ = f"{name}_norms"  # numba names its cache files by it
    return jit_sums(norms)


_fp16_norms, _bf16_norms, _fp32_norms = (_norms(kind.name, np.float32, code) for kind, code in [*CODES.items()][:3])
_fp64_norms, _norms_of_narrowed = _norms("float64", np.float64), _norms("narrowed", np.float32, has_errors=True)


def _shares(real: Any, whole: Any, has_slack: bool = True) -> Callable[..., None]:
    zero, exponent_field = real(0), real(np.inf).view(whole)

    def shares(work: Array, count: int, rule: Numbers, grace: float, out: Array) -> None:
        """`grace` is the share of an ULP that the last rounding takes."""
        errors, sizes, slack = work[0], work[1], work[2]
        smallest_normal, largest, rtol, atol = real(rule[1]), real(rule[2]), real(rule[3]), real(rule[4])
        rounding = real(grace * rule[0])
        relative = ulps = zero
        # The maxima are taken over bit patterns, which order as non-negative floats do and vectorise better.
        most_absolute = most_relative = most_ulps = most_used = most_allowed = whole(0)
        for i in range(count):
            error, size = errors[i], sizes[i]
            room = allowed = atol + rtol * size
            size = size if size > smallest_normal else smallest_normal
            share, excess = error / size, error
            if has_slack:
                size = size if size < largest else largest
                last_rounding = rounding * whole(real(size).view(whole) & exponent_field).view(real)
                room += slack[i]
                excess, allowed = error - last_rounding, abs(room + last_rounding)
            # Flipping the exponent's bits gives 2 / its power of two, with no division.
            in_ulps = error * whole(~real(size).view(whole) & exponent_field).view(real)
            used = excess / room if excess > zero else zero
            relative += share
            ulps += in_ulps
            most_absolute = max(most_absolute, real(error).view(whole))
            most_relative = max(most_relative, real(share).view(whole))
            most_ulps = max(most_ulps, real(in_ulps).view(whole))
            most_used = max(most_used, real(used).view(whole))
            most_allowed = max(most_allowed, real(allowed).view(whole))
        out[1], out[2] = relative, ulps / (2 * rule[0])
        for at, most in enumerate((most_absolute, most_relative, most_ulps, most_used, most_allowed)):
            out[SUMS + at] = whole(most).view(real)
        out[SUMS + 2] /= 2 * rule[0]

    shares.__qualname__ = f"shares_{real.__name__}_{has_slack}"
    return jit_sums(shares)


_shares_in_fp32, _shares_in_fp64 = _shares(np.float32, np.int32), _shares(np.float64, np.int64)
_shares_without_slack = _shares(np.float32, np.int32, has_slack=False)
