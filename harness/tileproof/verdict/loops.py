"""The fused loops that compare floats: their errors, and which lie outside their interval.

They work on chunks that stay in the first cache. Tensors arrive as bytes, so that numba compiles them only once.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tileproof.jit import jit, jit_sums
from tileproof.scalars.dtypes import BF16, FP16, FP32, FP64, Array
from tileproof.scalars.rounding import _decode_fp16, scalar_round, scalar_ulp

CHUNK = 1024
CODES = {FP16.numpy: 0, BF16.numpy: 1, FP32.numpy: 2, FP64.numpy: 3}
SUMS, MAXIMA = 7, 5
# Squares of values between these neither overflow nor underflow in fp32.
_TINY, _HUGE = 1e-15, 1e15


@jit
def measure_floats(
    actual: Array,
    expected: Array,
    slack: Array,
    codes: tuple[int, int],
    rule: tuple[float, float, float, float, float],
    switches: tuple[bool, bool],
    figures: Array,
    wrong: Array,
    worst: Array,
) -> tuple[int, int, bool]:
    """Returns how many pairs are finite, how many are wrong, and whether a wrong one is not finite.

    An element's room is its `slack`, or if there is none, atol + rtol * |expected|. `figures` gets the sums and the
    maxima, `wrong` a mark for each wrong element, and `worst` one more than the ULP that the worst in each chunk
    is off, so that 0 means none.
    """
    (epsilon, smallest_normal, largest, rtol, atol), (rounded, signed_zero) = rule, switches
    form, grace = (epsilon, smallest_normal, largest), 0.5 if rounded and codes[1] == 3 and codes[0] < 3 else 0.0
    rounds = rounded and codes[0] < 3 and (slack.size > 0 or codes[0] != codes[1] or epsilon > 2.0**-7)
    narrow, wide, part = np.empty((3, CHUNK), np.float32), np.empty((3, CHUNK)), np.empty(SUMS + MAXIMA)
    fp32_may_do = max(codes) < 3 and not slack.size and not 0 < rtol < _TINY and not 0 < atol < _TINY
    finite_count = wrong_count = unbounded = 0
    for start in range(0, wrong.size, CHUNK):
        size = min(CHUNK, wrong.size - start)
        finite = within = 0
        a32 = _in_fp32(actual, codes[0], start, narrow[0, :size])
        g32 = _in_fp32(expected, codes[1], start, narrow[1, :size])
        if fp32_may_do:
            _fill_room(g32, np.float32(rtol), np.float32(atol), narrow[2])
            finite, within = _sum_in_fp32(a32, g32, narrow[2], form, 0.0, part)
        summed = finite == size and _fp32_held(part)
        if not summed or within < size or signed_zero:
            a = _in_fp64(actual, codes[0], start, a32, wide[0, :size])
            g = _in_fp64(expected, codes[1], start, g32, wide[1, :size])
            room = slack[start : start + size] if slack.size else _fill_room(g, rtol, atol, wide[2])
            if not summed:
                finite, within = _sum_in_fp64(a, g, room, form, grace, part)
            if within < size or signed_zero:
                marks = wrong[start : start + size]
                count, not_finite, worst[start // CHUNK] = _mark_wrong(a, g, room, form, rounds, signed_zero, marks)
                wrong_count, unbounded = wrong_count + count, unbounded + not_finite
        finite_count += finite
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


@jit
def _fill_room(expected: Array, rtol: Any, atol: Any, out: Array) -> Array:
    for i in range(expected.size):
        out[i] = atol + rtol * abs(expected[i])
    return out


@jit
def _fp32_held(part: Array) -> bool:
    norms_held = _TINY**2 < part[5] < _HUGE**2 and _TINY**2 < part[6] < _HUGE**2
    return bool(norms_held and part[2] < math.inf and not 0 < part[SUMS] < _TINY)


def _summing_in(real: Any, whole: Any) -> Callable[..., tuple[int, int]]:
    """The loop for one working type. fp32 is twice as fast, but it rounds the room, so it keeps a margin."""
    zero, one, infinity, is_fp32 = real(0), real(1), real(np.inf), real is np.float32
    margin, least = real(1 - 2.0**-20 * is_fp32), real(_TINY**2 * is_fp32)
    exponent_field = infinity.view(whole)

    def sum_errors(
        actual: Array, expected: Array, room: Array, form: tuple[float, float, float], grace: float, out: Array
    ) -> tuple[int, int]:
        """Returns how many pairs are finite, and how many are plainly within their room."""
        smallest_normal, largest, forgiven = real(form[1]), real(form[2]), real(grace * form[0])
        absolute = relative = ulps = squared = product = actual_norm = expected_norm = finite_count = within = zero
        # The maxima are taken over bit patterns, which order as non-negative floats do and vectorise better.
        most_absolute = most_relative = most_ulps = most_used = most_allowed = whole(0)
        for i in range(actual.size):
            a, g, slack = actual[i], expected[i], room[i]
            error = abs(a - g)
            finite = error < infinity
            bounded = finite & (slack < infinity)
            finite_count += one if finite else zero
            within += one if bounded & (error <= slack * margin) & ((error >= least) | (error == zero)) else zero
            a, g, error = (a, g, error) if finite else (zero, zero, zero)
            size = abs(g) if abs(g) > smallest_normal else smallest_normal
            power = whole(real(size if size < largest else largest).view(whole) & exponent_field)
            # Subtracting the exponent from all ones gives 2 / power, with no division.
            share, in_ulps = error / size, error * whole(exponent_field - power).view(real)
            last_rounding = zero if is_fp32 else forgiven * power.view(real)
            used = (error - last_rounding) / slack if error > last_rounding else zero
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
            most_allowed = max(most_allowed, real(slack + last_rounding if bounded else zero).view(whole))
        for at, total in enumerate((absolute, relative, ulps, squared, product, actual_norm, expected_norm)):
            out[at] = total
        for at, most in enumerate((most_absolute, most_relative, most_ulps, most_used, most_allowed)):
            out[SUMS + at] = whole(most).view(real)
        out[2] /= 2 * form[0]
        out[SUMS + 2] /= 2 * form[0]
        return int(finite_count), int(within)

    sum_errors.__qualname__ = f"sum_in_{real.__name__}"  # numba names its cache files by it
    return jit_sums(sum_errors)


_sum_in_fp32, _sum_in_fp64 = _summing_in(np.float32, np.int32), _summing_in(np.float64, np.int64)


@jit
def _mark_wrong(
    actual: Array,
    expected: Array,
    slack: Array,
    form: tuple[float, float, float],
    rounds: bool,
    signed_zero: bool,
    wrong: Array,
) -> tuple[int, int, float]:
    """Accepts round(g - e) <= a <= round(g + e). NaN must meet NaN, and an infinity the same infinity."""
    count = unbounded = 0
    worst = np.int64(0)
    for i in range(actual.size):
        a, g = np.float64(actual[i]), np.float64(expected[i])
        e = slack[i] if abs(g) < math.inf and slack[i] < math.inf else 0.0
        low, high = g - e, g + e
        if rounds:
            low, high = scalar_round(low, form[0], form[1], form[2]), scalar_round(high, form[0], form[1], form[2])
        accepted = ((low <= a) & (a <= high)) | ((a != a) & (g != g))
        other_zero = signed_zero & (a == 0) & (e == 0) & (a.view(np.int64) ^ g.view(np.int64) < 0)
        is_wrong = other_zero | (not accepted)
        off = abs(a - g) / scalar_ulp(g, form[0], form[1], form[2])
        wrong[i] = is_wrong
        count += is_wrong
        unbounded += is_wrong & (not abs(a - g) < math.inf)
        worst = max(worst, np.float64((off + 1 if off < math.inf else math.inf) if is_wrong else 0.0).view(np.int64))
    return count, unbounded, np.int64(worst).view(np.float64)
