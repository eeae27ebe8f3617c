"""The fused loops that compare floats: their errors, and which lie outside their interval.

They work on chunks that stay in the first cache. Tensors arrive as bytes, so that numba compiles them only once.
"""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from tileproof.jit import jit, jit_sums
from tileproof.scalars.dtypes import BF16, FP16, FP32, FP64, Array
from tileproof.scalars.rounding import _decode_fp16, scalar_round, scalar_ulp

CHUNK = 4096
CODES = {FP16.numpy: 0, BF16.numpy: 1, FP32.numpy: 2, FP64.numpy: 3}
SUMS, MAXIMA, WORST_KEPT = 7, 5, 5
# Of a type: its epsilon, smallest normal and largest value. Then rtol and atol.
Numbers: TypeAlias = tuple[float, float, float, float, float]
# Squares of values between these neither overflow nor underflow in fp32.
_TINY, _HUGE = 1e-15, 1e15


@jit
def measure_floats(
    actual: Array,
    expected: Array,
    slack: Array,
    codes: tuple[int, int],
    rule: Numbers,
    switches: tuple[bool, bool],
    figures: Array,
    wrong: Array,
    worst: Array,
) -> tuple[int, int, bool]:
    """Returns how many pairs are finite, how many are wrong, and whether a wrong one is not finite.

    An element's room is its `slack`, if any, plus atol + rtol * |expected|. `figures` gets the sums and the
    maxima, `wrong` a mark for each wrong element, and `worst` one more than the ULP that the worst in each chunk
    is off; or 0 where the chunk has none of the worst few.
    """
    rounded, signed_zero = switches
    rounds = rounded and codes[0] < 3
    grace = 0.5 if rounds and codes[1] == 3 else 0.0
    narrow, wide, part = np.empty((2, CHUNK), np.float32), np.zeros((4, CHUNK)), np.empty(SUMS + MAXIMA)
    marks, leaders = np.empty(CHUNK, np.bool_), np.zeros(WORST_KEPT)
    may_be_narrow = max(codes) < 3 and not slack.size and not 0 < rule[3] < _TINY and not 0 < rule[4] < _TINY
    finite_count = wrong_count = unbounded = 0
    for start in range(0, wrong.size, CHUNK):
        size = min(CHUNK, wrong.size - start)
        room = slack[start : start + size] if slack.size else wide[3, :size]
        a32 = _in_fp32(actual, codes[0], start, narrow[0, :size])
        g32 = _in_fp32(expected, codes[1], start, narrow[1, :size])
        finite, count, most = size, 0, 0.0
        plain = may_be_narrow and _sum_in_fp32(a32, g32, room, rule, 0.0, part)
        if may_be_narrow and _fp32_held(part) and (plain or not rounds):
            count = 0 if plain else _mark_outside(a32, g32, room, rule, marks)
            if signed_zero:
                count = _mark_other_zeros(a32, g32, room, count, marks)
            if count and part[SUMS + 2] + 1 > leaders.min():
                most = _most_ulps(a32, g32, rule, marks)
        else:
            a = _in_fp64(actual, codes[0], start, a32, wide[0, :size])
            g = _in_fp64(expected, codes[1], start, g32, wide[1, :size])
            plain = _sum_in_fp64(a, g, room, rule, grace, part)
            all_finite = part[0] + part[SUMS + 4] < math.inf
            if not (plain and all_finite):
                count = (
                    _mark_outside_rounded(a, g, room, rule, marks) if rounds else _mark_outside(a, g, room, rule, marks)
                )
            if signed_zero:
                count = _mark_other_zeros(a, g, room, count, marks)
            if count:
                most = _most_ulps(a, g, rule, marks)
            if not all_finite:
                finite, wrong_and_not_finite = _keep_finite(a, g, room, marks, wide)
                unbounded += wrong_and_not_finite
                _sum_in_fp64(wide[0, :size], wide[1, :size], wide[2, :size], rule, grace, part)
        if count:
            into = wrong[start : start + size]
            for i in range(size):
                into[i] = marks[i]
            worst[start // CHUNK], last = most, leaders.argmin()
            leaders[last] = max(leaders[last], most)
        finite_count, wrong_count = finite_count + finite, wrong_count + count
        for at in range(SUMS + MAXIMA):
            figures[at] = figures[at] + part[at] if at < SUMS else max(figures[at], part[at])
    return finite_count, wrong_count, unbounded > 0


@jit
def _in_fp32(raw: Array, code: int, start: int, out: Array) -> Array:
    """An fp64 tensor is left to `_in_fp64`."""
    if code == 2:
        return raw[4 * start : 4 * (start + out.size)].view(np.float32)
    halves = raw[2 * start : 2 * (start + out.size)].view(np.uint16)
    if code == 0:
        _decode_fp16(halves, out)
    elif code == 1:
        for i in range(out.size):
            out[i] = np.uint32(np.uint32(halves[i]) << 16).view(np.float32)
    return out


@jit
def _in_fp64(raw: Array, code: int, start: int, narrow: Array, out: Array) -> Array:
    if code == 3:
        return raw[8 * start : 8 * (start + out.size)].view(np.float64)
    for i in range(out.size):
        out[i] = narrow[i]
    return out


def _marking(rounds: bool) -> Callable[..., int]:
    def mark(actual: Array, expected: Array, slack: Array, rule: Numbers, wrong: Array) -> int:
        """Accepts g - e <= a <= g + e, in fp64. NaN must meet NaN, and an infinity the same infinity."""
        epsilon, smallest_normal, largest, rtol, atol = rule
        for i in range(actual.size):
            a, g = np.float64(actual[i]), np.float64(expected[i])
            e = slack[i] + (atol + rtol * abs(g))
            e = e if e < math.inf else 0.0
            low, high = g - e, g + e
            if rounds:
                low = scalar_round(low, epsilon, smallest_normal, largest)
                high = scalar_round(high, epsilon, smallest_normal, largest)
            wrong[i] = not ((low <= a) & (a <= high)) | ((a != a) & (g != g))
        return _marked(wrong[: actual.size])

    mark.__qualname__ = f"mark_{rounds}"  # numba names its cache files by it
    return jit(mark)


_mark_outside, _mark_outside_rounded = _marking(False), _marking(True)


@jit
def _mark_other_zeros(actual: Array, expected: Array, slack: Array, marked: int, wrong: Array) -> int:
    """`wrong` holds old marks unless some are `marked`."""
    for i in range(actual.size):
        a, g = np.float64(actual[i]), np.float64(expected[i])
        no_room = (slack[i] == 0) | (not slack[i] < math.inf)
        other_zero = (a == 0) & no_room & (a.view(np.int64) ^ g.view(np.int64) < 0)
        wrong[i] = other_zero | (wrong[i] & (marked > 0))
    return _marked(wrong[: actual.size])


@jit
def _marked(wrong: Array) -> int:
    count, marks = np.uint16(0), wrong.view(np.uint8)
    for i in range(marks.size):
        count = np.uint16(count + marks[i])
    return int(count)


@jit
def _most_ulps(actual: Array, expected: Array, rule: Numbers, wrong: Array) -> float:
    """One more than the ULP that the worst wrong element is off."""
    most = 0.0
    for i in range(actual.size):
        if wrong[i]:
            g = np.float64(expected[i])
            off = abs(actual[i] - g) / scalar_ulp(g, rule[0], rule[1], rule[2])
            most = max(most, off + 1 if off < math.inf else math.inf)
    return most


@jit
def _keep_finite(actual: Array, expected: Array, slack: Array, wrong: Array, out: Array) -> tuple[int, int]:
    """Copies them to the rows of `out`, with zeros for the rest. Counts the finite pairs, and the wrong others."""
    finite_count = unbounded = 0
    for i in range(actual.size):
        a, g, finite = actual[i], expected[i], abs(actual[i] - expected[i]) < math.inf
        out[0, i], out[1, i] = (a, g) if finite else (0.0, 0.0)
        out[2, i] = slack[i] if finite and slack[i] < math.inf else 0.0
        finite_count += finite
        unbounded += wrong[i] & (not finite)
    return finite_count, unbounded


@jit
def _fp32_held(part: Array) -> bool:
    norms_held = _TINY**2 < part[5] < _HUGE**2 and _TINY**2 < part[6] < _HUGE**2
    return bool(norms_held and part[2] + part[3] + part[SUMS + 4] < math.inf and not 0 < part[SUMS] < _TINY)


def _summing_in(real: Any, whole: Any) -> Callable[..., bool]:
    """The loop for one working type. fp32 is twice as fast, and serves where there is no slack."""
    zero, is_fp32, exponent_field = real(0), real is np.float32, real(np.inf).view(whole)

    def sum_errors(actual: Array, expected: Array, slack: Array, rule: Numbers, grace: float, out: Array) -> bool:
        """Tells whether, if all are finite, each is plainly within its room.

        `grace` is the share of an ULP that the last rounding takes.
        """
        smallest_normal, largest, rtol, atol = real(rule[1]), real(rule[2]), real(rule[3]), real(rule[4])
        absolute = relative = ulps = squared = product = actual_norm = expected_norm = zero
        # The maxima are taken over bit patterns, which order as non-negative floats do and vectorise better.
        most_absolute = most_relative = most_ulps = most_used = most_allowed = beyond = whole(0)
        for i in range(actual.size):
            a, g = actual[i], expected[i]
            error, room = abs(a - g), atol + rtol * abs(g)
            size = abs(g) if abs(g) > smallest_normal else smallest_normal
            power = whole(real(size if size < largest else largest).view(whole) & exponent_field)
            # Subtracting the exponent from all ones gives 2 / power, with no division.
            share, in_ulps = error / size, error * whole(exponent_field - power).view(real)
            room += zero if is_fp32 else real(slack[i])
            last_rounding = zero if is_fp32 else real(grace * rule[0]) * power.view(real)
            used = (error - last_rounding) / room if error > last_rounding else zero
            if not is_fp32:
                beyond |= whole(-(error > room))
            absolute += error
            relative += share
            ulps += in_ulps
            squared += error * error
            product += a * g
            actual_norm += a * a
            expected_norm += g * g
            most_absolute = max(most_absolute, real(error).view(whole))
            most_relative = max(most_relative, real(share).view(whole))
            most_ulps = max(most_ulps, real(in_ulps).view(whole))
            most_used = max(most_used, real(used).view(whole))
            most_allowed = max(most_allowed, real(abs(room + last_rounding)).view(whole))
        for at, total in enumerate((absolute, relative, ulps, squared, product, actual_norm, expected_norm)):
            out[at] = total
        for at, most in enumerate((most_absolute, most_relative, most_ulps, most_used, most_allowed)):
            out[SUMS + at] = whole(most).view(real)
        out[2] /= 2 * rule[0]
        out[SUMS + 2] /= 2 * rule[0]
        # In fp32 the room is itself rounded, so an error must keep a margin from it.
        return bool(out[SUMS + 3] < 1 - 2.0**-20 if is_fp32 else beyond == 0)

    sum_errors.__qualname__ = f"sum_in_{real.__name__}"
    return jit_sums(sum_errors)


_sum_in_fp32, _sum_in_fp64 = _summing_in(np.float32, np.int32), _summing_in(np.float64, np.int64)
