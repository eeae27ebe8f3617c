"""The fused loops that compare a run of elements: their errors, and which lie outside their interval."""

import math
from dataclasses import dataclass, field

import numpy as np

from tileproof.jit import jit, jit_sums
from tileproof.scalars.dtypes import FP64, Array, DType
from tileproof.scalars.rounding import scalar_round, scalar_ulp, widen

METRICS = (
    "max_abs_error",
    "mean_abs_error",
    "max_rel_error",
    "mean_rel_error",
    "max_ulp_error",
    "mean_ulp_error",
    "rms_error",
    "cosine",
    "budget_used",
    "max_allowed_error",
)


@dataclass(frozen=True)
class Rule:
    """How elements of one type are accepted. `rounded` rounds the interval's ends to that type."""

    dtype: DType
    signed_zero: bool = False
    rounded: bool = True


@dataclass
class Totals:
    """Of the finite pairs: sums of abs, rel, ULP and squared error and of a·g, a² and g²; and five maxima."""

    sums: Array = field(default_factory=lambda: np.zeros(7))
    maxima: Array = field(default_factory=lambda: np.zeros(5))
    count: int = 0
    unbounded: bool = False  # a wrong element is NaN or infinite, or should be

    def add(self, other: "Totals") -> None:
        self.sums += other.sums
        self.maxima = np.maximum(self.maxima, other.maxima)
        self.count += other.count
        self.unbounded |= other.unbounded

    def metrics(self) -> dict[str, float]:
        if self.unbounded:
            return dict.fromkeys(METRICS, math.inf) | {"cosine": math.nan, "max_allowed_error": float(self.maxima[4])}
        absolute, relative, ulps, squared = (float(total) / max(self.count, 1) for total in self.sums[:4])
        product, actual_norm, expected_norm = map(float, self.sums[4:])
        norms = math.sqrt(actual_norm) * math.sqrt(expected_norm)
        cosine = min(product / norms, 1.0) if norms else float(actual_norm == expected_norm)
        most = [float(value) for value in self.maxima]
        values = (most[0], absolute, most[1], relative, most[2], ulps, math.sqrt(squared), cosine, *most[3:])
        return dict(zip(METRICS, values, strict=True))


def measure(actual: Array, expected: Array, slack: Array | None, rule: Rule) -> tuple[Totals, Array | None]:
    """The errors of flat arrays, and a mask of the elements that are not accepted, if there are any."""
    if not rule.dtype.is_float:
        return _measure_integers(widen(actual), widen(expected), slack)
    kind, totals = rule.dtype, Totals()
    actual, expected = _plain(widen(actual)), _plain(widen(expected))
    slack = _plain(np.zeros(actual.size) if slack is None else slack)
    form = (kind.epsilon, kind.smallest_normal, kind.max)
    grace = 0.5 if rule.rounded and expected.dtype != actual.dtype else 0.0
    totals.count, within = _sum_errors(actual, expected, slack, form, grace, totals.sums, totals.maxima)
    if within == actual.size and not rule.signed_zero:
        return totals, None
    ends = kind if rule.rounded else FP64
    wrong = np.empty(actual.size, bool)
    form = (ends.epsilon, ends.smallest_normal, ends.max)
    count, totals.unbounded = _mark_wrong(actual, expected, slack, form, rule.signed_zero, wrong)
    return totals, wrong if count else None


def _plain(array: Array) -> Array:
    """One flavour of array, read-only, so that numba compiles each loop once for each pair of types."""
    view = np.ascontiguousarray(array).view()
    view.flags.writeable = False
    return view


def _measure_integers(actual: Array, expected: Array, slack: Array | None) -> tuple[Totals, Array | None]:
    """The difference is taken in integers, since fp64 can't tell 2^53 from 2^53 + 1."""
    unsigned = f"u{actual.itemsize}"
    gap = np.maximum(actual, expected).view(unsigned) - np.minimum(actual, expected).view(unsigned)
    wrong = gap > (0 if slack is None else slack)
    error, a, g = gap.astype(np.float64), actual.astype(np.float64), expected.astype(np.float64)
    relative = error / np.maximum(np.abs(g), 1)
    used = np.divide(error, 0.0 if slack is None else slack, where=gap > 0, out=np.zeros(gap.size))
    sums = [
        error.sum(),
        relative.sum(),
        error.sum(),
        *(np.einsum("i,i", *pair) for pair in ((error, error), (a, g), (a, a), (g, g))),
    ]
    maxima = [
        values.max(initial=0) for values in (error, relative, error, used, np.zeros(0) if slack is None else slack)
    ]
    return Totals(np.array(sums), np.array(maxima), gap.size), wrong if wrong.any() else None


@jit_sums
def _sum_errors(
    actual: Array,
    expected: Array,
    slack: Array,
    form: tuple[float, float, float],
    grace: float,
    sums: Array,
    maxima: Array,
) -> tuple[int, int]:
    """Returns how many pairs are finite, and how many are plainly within their slack."""
    absolute = relative = ulps = squared = product = actual_norm = expected_norm = 0.0
    # The maxima are taken over bit patterns, which order as non-negative floats do and vectorise better.
    most_absolute = most_relative = most_ulps = most_used = most_allowed = np.int64(0)
    finite_count = within = 0
    for i in range(actual.size):
        a, g = float(np.float64(actual[i])), float(np.float64(expected[i]))
        error = abs(a - g)
        finite = error < math.inf
        finite_count += finite
        within += finite & (error <= slack[i]) & (slack[i] < math.inf)
        a, g, error = (a, g, error) if finite else (0.0, 0.0, 0.0)
        gap = scalar_ulp(g, form[0], form[1], form[2])
        share, in_ulps = error / max(abs(g), form[1]), error / gap
        excess = error - grace * gap
        used = excess / slack[i] if excess > 0 else 0.0
        absolute += error
        relative += share
        ulps += in_ulps
        squared += error * error
        product += a * g
        actual_norm += a * a
        expected_norm += g * g
        most_absolute = max(most_absolute, np.float64(error).view(np.int64))
        most_relative = max(most_relative, np.float64(share).view(np.int64))
        most_ulps = max(most_ulps, np.float64(in_ulps).view(np.int64))
        most_used = max(most_used, np.float64(used).view(np.int64))
        allowed = slack[i] + grace * gap if finite & (slack[i] < math.inf) else 0.0
        most_allowed = max(most_allowed, np.float64(allowed).view(np.int64))
    for at, total in enumerate((absolute, relative, ulps, squared, product, actual_norm, expected_norm)):
        sums[at] = total
    for at, most in enumerate((most_absolute, most_relative, most_ulps, most_used, most_allowed)):
        maxima[at] = np.int64(most).view(np.float64)
    return finite_count, within


@jit
def _mark_wrong(
    actual: Array, expected: Array, slack: Array, form: tuple[float, float, float], signed_zero: bool, wrong: Array
) -> tuple[int, bool]:
    """Accepts round(g - e) <= a <= round(g + e). NaN must meet NaN, and an infinity the same infinity."""
    count = unbounded = 0
    for i in range(actual.size):
        a, g = np.float64(actual[i]), np.float64(expected[i])
        e = slack[i] if abs(g) < math.inf and slack[i] < math.inf else 0.0
        low, high = (scalar_round(g - e, form[0], form[1], form[2]), scalar_round(g + e, form[0], form[1], form[2]))
        accepted = ((low <= a) & (a <= high)) | ((a != a) & (g != g))
        other_zero = signed_zero & (a == 0) & (e == 0) & (a.view(np.int64) ^ g.view(np.int64) < 0)
        wrong[i] = other_zero | (not accepted)
        count += wrong[i]
        unbounded += (not accepted) & (not abs(a - g) < math.inf)
    return count, unbounded > 0
