"""From the spread of a few trials to a limit that a right kernel stays within."""

import math
from typing import NamedTuple

import numpy as np

from tileproof.budget.base import flat
from tileproof.compiling import jit, jit_sums
from tileproof.scalars.dtypes import Array, Shape

FALSE_ALARM = 1e-6
# The chance is shared among the elements, the groups and the decisions of up to three outputs.
_SHARES = 10
_SHORTEST_ROW = 16


class Effort(NamedTuple):
    trials: int
    borrows: float  # How many times its own spread an element may take from its neighbours.


QUICK, THOROUGH = Effort(3, 30.0), Effort(32, 1.5)


def multiple(tests: int) -> float:
    """Returns how many estimated standard deviations none of so many normal errors exceeds, but for a false alarm.

    For Student's t with v degrees of freedom, P(|t| > k) is below (1 + k²/v)^(-v/2).
    """
    chance, freedom = FALSE_ALARM / _SHARES / max(tests, 1), THOROUGH.trials
    return math.sqrt(freedom * (chance ** (-2 / freedom) - 1))


def as_rows(shape: Shape) -> tuple[int, int]:
    """Returns a tensor's rows and columns. Short last axes are merged."""
    columns = 1
    for size in reversed(shape):
        if columns < _SHORTEST_ROW:
            columns *= size
    return math.prod(shape) // max(columns, 1), columns


def limit_of(variance: Array, values: Array, effort: Effort) -> Array:
    """Returns the error allowed for each of `values`, from the mean of its squared errors in the trials.

    Few trials may all be small by chance. So an element takes the variance of those that are as large as it is, next
    to their rows' errors, where that is greater.
    """
    out = np.empty(values.shape)
    if out.size:
        rows = as_rows(values.shape)
        arrays = flat(variance).reshape(rows), flat(values).reshape(rows)
        _fill_limits(*arrays, effort.borrows**2, multiple(values.size), out.reshape(rows))
    return out


@jit_sums
def _fill_limits(variance: Array, values: Array, most_borrowed: float, multiple: float, out: Array) -> None:
    rows, columns = variance.shape
    of_rows, totals, counts = np.zeros(rows), np.zeros(4096), np.zeros(4096)
    for row in range(rows):
        of_rows[row] = mean = variance[row].sum() / columns
        for i in range(columns if 0 < mean < np.inf else 0):
            at = _size_class(values[row, i], mean)
            totals[at] += variance[row, i] / mean
            counts[at] += variance[row, i] > 0
    shares = totals / np.maximum(counts, 1)
    for row in range(rows):
        mean = of_rows[row] if of_rows[row] < np.inf else 0.0
        for i in range(columns):
            own = variance[row, i]
            borrowed = min(mean * shares[_size_class(values[row, i], mean)], most_borrowed * own)
            out[row, i] = multiple * math.sqrt(max(own, borrowed))


@jit
def _size_class(value: float, variance: float) -> int:
    exponent, of_variance = (np.float64(value).view(np.int64) >> 52) & 0x7FF, np.float64(variance).view(np.int64) >> 53
    return int(exponent - of_variance + 1024) & 0xFFF


@jit
def fill_deviations(found: Array, expected: Array, deviations: Array, unstable: Array) -> None:
    """Marks as unstable each element where only one of the two is NaN or infinite."""
    for i in range(found.size):
        a, g = found[i], expected[i]
        is_finite = abs(a - g) < np.inf
        deviations[i] = a - g if is_finite else 0.0
        unstable[i] |= not (is_finite | (a == g) | ((a != a) & (g != g)))
