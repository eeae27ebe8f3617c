"""The fused loop that compares floats, in chunks that stay in the cache.

Errors are summed in fp32 wherever that holds them, which is twice as fast. Only an element that is plainly right or
plainly wrong is settled there. Tensors arrive as bytes, so that numba compiles the loop only once.
"""

import math
from collections.abc import Callable

import numpy as np

from tileproof.compiling import jit
from tileproof.scalars.dtypes import Array
from tileproof.scalars.rounding import scalar_round, scalar_ulp
from tileproof.verdict.sums import MAXIMA, SUMS, Numbers, in_fp32, in_fp32_from_fp64, in_fp64, mark_plainly, widened

CHUNK = 4096
_STAGGER = 80  # rows that lie a multiple of 4 KB apart stall each other's loads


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
    maxima, and `worst` one more than the ULP that each chunk's worst is off. `wrong` is filled only if some are.
    """
    rounded, signed_zero = switches
    rounds = rounded and codes[0] < 3
    grace = 0.5 if rounds and codes[1] == 3 else 0.0
    narrow, wide = np.empty((5, CHUNK + _STAGGER), np.float32), np.empty((5, CHUNK + _STAGGER))
    no_slack, part = np.zeros(min(CHUNK, wrong.size)), np.empty(SUMS + MAXIMA)
    a_size, g_size = max(1 << codes[0], 2), max(1 << codes[1], 2)
    finite_count = wrong_count = unbounded = 0
    for start in range(0, wrong.size, CHUNK):
        stop = min(start + CHUNK, wrong.size)
        size, marks = stop - start, wrong[start:stop]
        a_bytes, g_bytes = actual[a_size * start : a_size * stop], expected[g_size * start : g_size * stop]
        room = slack[start:stop] if slack.size else no_slack[:size]
        held, settled, same_signs, finite, count, most = False, False, False, size, 0, 0.0
        if codes[0] < codes[1] == 3:
            held, settled, same_signs = in_fp32_from_fp64(a_bytes, g_bytes, room, codes[0], rule, grace, narrow, part)
        elif codes[0] == codes[1] < 3 and not slack.size:
            held, settled, same_signs = in_fp32(a_bytes, g_bytes, codes[0], rule, narrow, part)
            if held and not (settled or rounds):
                settled, count, most = mark_plainly(narrow, rule, marks)
        if not (held and settled and (same_signs or not signed_zero)):
            a, g = widened(a_bytes, codes[0], wide[3, :size]), widened(g_bytes, codes[1], wide[4, :size])
            count = _mark_outside(a, g, room, rule, marks)
            if count and rounds:  # rounding the ends only lets more in
                count = _mark_outside_rounded(a, g, room, rule, marks)
            if signed_zero:
                count = _mark_other_zeros(a, g, room, marks)
            most = _most_ulps(a, g, rule, marks) if count else 0.0
            if not held:
                finite, wrong_and_not_finite = _keep_finite(a, g, room, marks, wide[2])
                unbounded += wrong_and_not_finite
                in_fp64(wide, size, rule, grace, part)
        worst[start // CHUNK] = most
        finite_count, wrong_count = finite_count + finite, wrong_count + count
        for at in range(SUMS + MAXIMA):
            figures[at] = figures[at] + part[at] if at < SUMS else max(figures[at], part[at])
    for at in range(worst.size if wrong_count else 0):
        if not worst[at]:
            wrong[at * CHUNK : (at + 1) * CHUNK] = False
    return finite_count, wrong_count, unbounded > 0


def _marking(rounds: bool) -> Callable[..., int]:
    def mark(actual: Array, expected: Array, slack: Array, rule: Numbers, wrong: Array) -> int:
        """Accepts g - e <= a <= g + e, in fp64. NaN must meet NaN, and an infinity the same infinity."""
        epsilon, smallest_normal, largest, rtol, atol = rule
        for i in range(actual.size):
            a, g = actual[i], expected[i]
            e = slack[i] + (atol + rtol * abs(g))
            e = e if e < math.inf else 0.0
            low, high = g - e, g + e
            if rounds:
                low = scalar_round(low, epsilon, smallest_normal, largest)
                high = scalar_round(high, epsilon, smallest_normal, largest)
            wrong[i] = not ((low <= a) & (a <= high)) | ((a != a) & (g != g))
        return _marked(wrong)

    mark.__qualname__ = f"mark_{rounds}"  # numba names its cache files by it
    return jit(mark)


_mark_outside, _mark_outside_rounded = _marking(False), _marking(True)


@jit
def _mark_other_zeros(actual: Array, expected: Array, slack: Array, wrong: Array) -> int:
    for i in range(actual.size):
        a, g = np.float64(actual[i]), np.float64(expected[i])
        no_room = (slack[i] == 0) | (not slack[i] < math.inf)
        wrong[i] |= (a == 0) & no_room & (a.view(np.int64) ^ g.view(np.int64) < 0)
    return _marked(wrong)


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
            g = expected[i]
            off = abs(actual[i] - g) / scalar_ulp(g, rule[0], rule[1], rule[2])
            most = max(most, off + 1 if off < math.inf else math.inf)
    return most


@jit
def _keep_finite(actual: Array, expected: Array, slack: Array, wrong: Array, kept_slack: Array) -> tuple[int, int]:
    """Puts zeros for the pairs that are not finite. Counts the finite pairs, and the wrong others."""
    finite_count = unbounded = 0
    for i in range(actual.size):
        a, g, room = actual[i], expected[i], slack[i]
        finite = abs(a - g) < math.inf
        actual[i], expected[i] = a if finite else 0.0, g if finite else 0.0
        kept_slack[i] = room if finite & (room < math.inf) else 0.0
        finite_count += finite
        unbounded += wrong[i] & (not finite)
    return finite_count, unbounded
