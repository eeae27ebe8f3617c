"""Comparing a run of elements: their errors, and which are not accepted."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from tileproof.scalars.dtypes import Array, DType
from tileproof.scalars.rounding import widen
from tileproof.verdict.loops import CHUNK, measure_floats
from tileproof.verdict.sums import CODES, MAXIMA, SUMS, Numbers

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
    """How elements of one type are accepted. `rounded` rounds the interval's ends to that type.

    `rtol` and `atol` are for comparisons that have no slack.
    """

    dtype: DType
    signed_zero: bool = False
    rounded: bool = True
    rtol: float = 0.0
    atol: float = 0.0

    @cached_property
    def numbers(self) -> Numbers:
        return *self.dtype.spacing, self.rtol, self.atol


class Totals(NamedTuple):
    """Of the `finite` pairs: sums of abs, rel, ULP and squared error and of a·g, a² and g²; then five maxima."""

    figures: list[float] = [0.0] * (SUMS + MAXIMA)
    finite: int = 0
    wrong: int = 0
    unbounded: bool = False  # a wrong element is NaN or infinite, or should be

    def plus(self, other: "Totals") -> "Totals":
        if not (self.finite or self.wrong):
            return other
        figures = [
            *map(float.__add__, self.figures[:SUMS], other.figures),
            *map(max, self.figures[SUMS:], other.figures[SUMS:]),
        ]
        return Totals(figures, self.finite + other.finite, self.wrong + other.wrong, self.unbounded or other.unbounded)

    def metrics(self) -> dict[str, float]:
        absolute, relative, ulps, squared, product, actual_norm, expected_norm, *most = self.figures
        if self.unbounded:
            return dict.fromkeys(METRICS, math.inf) | {"cosine": math.nan, "max_allowed_error": most[4]}
        a, g, count = math.sqrt(actual_norm), math.sqrt(expected_norm), self.finite or 1
        if not a * g:
            cosine = float(a == g)
        elif squared < expected_norm / 100:  # near 1, the error gives more of its digits than the product does
            cosine = 1 - max(squared - (a - g) * (a - g), 0) / (2 * a * g)
        else:
            cosine = min(product / (a * g), 1.0)
        values = (most[0], absolute / count, most[1], relative / count, most[2], ulps / count)
        return dict(zip(METRICS, (*values, math.sqrt(squared / count), cosine, *most[3:]), strict=True))


class Measured(NamedTuple):
    """`wrong` is a mask, if any element is. `worst` ranks the chunks, as `measure_floats` says."""

    totals: Totals
    wrong: Array | None
    worst: Array | None = None
    truncated: bool = False  # each element is within its budget, and those in `wrong` show a habit of truncating


def measure(actual: Array, expected: Array, slack: Array | None, rule: Rule, marks: Array | None = None) -> Measured:
    """Of flat arrays. `marks` is memory for the mask, where the caller has some."""
    if not rule.dtype.is_float:
        return _measure_integers(widen(actual), widen(expected), slack, rule)
    actual, expected = (x if x.dtype in CODES else widen(x) for x in (actual, expected))
    wrong = np.empty(actual.size, bool) if marks is None else marks
    figures, worst = np.zeros(SUMS + MAXIMA), np.zeros(-(-actual.size // CHUNK))
    finite, count, unbounded = measure_floats(
        _plain(actual, np.uint8),
        _plain(expected, np.uint8),
        _NO_SLACK if slack is None else _plain(slack, np.float64),
        (CODES[actual.dtype], CODES[expected.dtype]),
        rule.numbers,
        (rule.rounded, rule.signed_zero),
        figures,
        wrong,
        worst,
    )
    return Measured(Totals(figures.tolist(), finite, count, unbounded), wrong if count else None, worst)


def _plain(array: Array, kind: type) -> Array:
    """One flavour of array, read-only, so that numba compiles its loops once."""
    view: Array = np.ascontiguousarray(array).view(kind)
    view.setflags(write=False)
    return view


_NO_SLACK = _plain(np.zeros(0), np.float64)


def _measure_integers(actual: Array, expected: Array, slack: Array | None, rule: Rule) -> Measured:
    """The difference is taken in integers, since fp64 can't tell 2^53 from 2^53 + 1."""
    g = expected.astype(np.float64)
    room = slack if slack is not None else rule.atol + rule.rtol * np.abs(g) if rule.rtol else np.array(rule.atol)
    norm, widest = float(np.einsum("i,i", g, g)), float(room.max(initial=0))
    if np.array_equal(actual, expected):
        return Measured(Totals([0.0] * 4 + [norm] * 3 + [0.0] * 4 + [widest], g.size), None)
    unsigned = f"u{actual.itemsize}"
    gap = np.maximum(actual, expected).view(unsigned) - np.minimum(actual, expected).view(unsigned)
    wrong = gap > room
    error, a = gap.astype(np.float64), actual.astype(np.float64)
    relative = error / np.maximum(np.abs(g), 1)
    with np.errstate(divide="ignore"):
        used = np.divide(error, room, where=gap > 0, out=np.zeros(gap.size))
    sums = [
        error.sum(),
        relative.sum(),
        error.sum(),
        *(np.einsum("i,i", *pair) for pair in ((error, error), (a, g), (a, a))),
    ]
    figures = [*sums, norm, *(values.max() for values in (error, relative, error, used)), widest]
    count = int(np.count_nonzero(wrong))
    return Measured(Totals(list(map(float, figures)), gap.size, count), wrong if count else None)
