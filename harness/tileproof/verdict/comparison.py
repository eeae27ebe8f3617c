"""Comparing one whole output with its golden, block by block."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

import numpy as np

from tileproof.budget.base import Suspects, flat
from tileproof.compiling import jit
from tileproof.golden.compute import BLOCK_ELEMENTS
from tileproof.scalars.dtypes import FP64, Array, DType
from tileproof.scalars.rounding import convert, scalar_ulp, to_fp64, ulp, widen
from tileproof.verdict.measure import Measured, Rule, Totals, measure
from tileproof.verdict.rule import CHUNK

SecondLook: TypeAlias = Callable[[Suspects], tuple[Array, Array] | None]

WORST_KEPT = 5
_SECOND_LOOK_VALUES = 1 << 22
_SAMPLE_SIZE = 2048
_TRUNCATION_WITNESSES = 24
_NOTHING = Totals()


class Miss(NamedTuple):
    """A wrong element: its flat position, its expected value, the error that was allowed, and its error in ULP."""

    position: int
    expected: np.generic
    slack: float
    ulps: float


@dataclass
class Comparison:
    """The comparison of one output with its expected values, built up block by block."""

    actual: Array
    rule: Rule
    second_look: SecondLook | None = None
    second_look_cost: int = 1
    watch_truncation: bool = False
    totals: Totals = _NOTHING
    wrong: Array | None = None  # This is a flat mask of the wrong elements, if there are any.
    worst: list[Miss] = field(default_factory=list)
    _looked_at: int = 0
    _sampled: list[tuple[Array, Array, Array]] = field(default_factory=list)

    def sample(self, most: int = _SAMPLE_SIZE) -> Suspects:
        """Returns at most `most` of the wrong elements, spread evenly over all of them."""
        columns = [np.concatenate(column) for column in zip(*self._sampled, strict=True)]
        positions, expected, slack = (column[_spread(len(column), most)] for column in columns)
        return self._suspects(positions, expected, slack)

    def _suspects(self, positions: Array, expected: Array, slack: Array) -> Suspects:
        index = np.unravel_index(positions, self.actual.shape) if self.actual.ndim else ()
        return Suspects(index, expected, slack, self._widened(self.actual.reshape(-1)[positions]), self.actual)

    def _widened(self, values: Array) -> Array:
        return convert(values, FP64) if self.rule.dtype.is_float else widen(values)

    def first_look(self, start: int, expected: Array, slack: Array | None) -> Measured:
        """Returns the errors of the block at `start`. It changes no state, so threads may call it in parallel."""
        actual = self.actual.reshape(-1)[start : start + expected.size]
        measured = measure(actual, expected, slack, self.rule)
        watched = self.watch_truncation and slack is not None and -start % BLOCK_ELEMENTS < expected.size
        if watched and measured.wrong is None and (cut := _truncated(actual, expected, self.rule.dtype)) is not None:
            return Measured(measured.totals._replace(wrong=int(cut.sum())), cut, truncated=True)
        return measured

    def add(self, start: int, expected: Array, slack: Array | None, measured: Measured) -> None:
        """Records a block's result from `first_look`. Its wrong elements are first checked again more precisely."""
        actual = self.actual.reshape(-1)[start : start + expected.size]
        if not measured.truncated and (revised := self._look_again(start, expected, slack, measured.wrong)):
            expected, slack = revised
            measured = self.first_look(start, expected, slack)
        slack = None if measured.truncated else slack
        totals, wrong, worst, _ = measured
        self.totals = self.totals.plus(totals)
        if wrong is None:
            return
        if self.wrong is None:
            is_part_of_one = isinstance(wrong.base, np.ndarray) and wrong.base.size == self.actual.size
            self.wrong = wrong.base if is_part_of_one else np.zeros(self.actual.size, bool)
        if self.wrong is not None and wrong.base is not self.wrong:
            self.wrong[start : start + wrong.size] = wrong
        some = _some_of(wrong, totals.wrong, max(_SAMPLE_SIZE * wrong.size // self.actual.size, 8))
        self._sampled.append((start + some, self._widened(expected[some]), self._room(expected, slack, some)))
        floor = self.worst[-1].ulps if len(self.worst) == WORST_KEPT else -1
        if worst is None:
            if totals.unbounded or totals.errors.max_ulps > floor:
                self._keep_worst(start, actual, expected, slack, np.flatnonzero(wrong))
        elif worst.max() > floor + 1:
            chunks = sorted(at for at in (-worst).argsort(kind="stable")[:WORST_KEPT].tolist() if worst[at] > floor + 1)
            places = [at * CHUNK + wrong[at * CHUNK : (at + 1) * CHUNK].nonzero()[0] for at in chunks]
            self._keep_worst(start, actual, expected, slack, np.concatenate(places))

    def _room(self, expected: Array, slack: Array | None, places: Array) -> Array:
        if slack is not None:
            return np.asarray(slack[places])
        return self.rule.atol + (
            self.rule.rtol * np.abs(to_fp64(expected[places])) if self.rule.rtol else np.zeros(places.size)
        )

    def _look_again(
        self, start: int, expected: Array, slack: Array | None, wrong: Array | None
    ) -> tuple[Array, Array] | None:
        """Returns revised expected values and allowed errors for a block with wrong elements, or None.

        To bound the work, it stops revising once an element is certainly wrong and many values have been checked.
        """
        if self.second_look is None or wrong is None:
            return None
        failed, revised = self.wrong is not None, None
        places = np.flatnonzero(wrong)
        step = max(_SECOND_LOOK_VALUES // max(self.second_look_cost, 1) // 4, 1)
        for at in range(0, places.size, step):
            if failed and self._looked_at > _SECOND_LOOK_VALUES:
                break
            values, slacks = revised or (
                self._widened(expected).copy(),
                np.zeros(wrong.size) + (0 if slack is None else slack),
            )
            some = places[at : at + step]
            actual = self.actual.reshape(-1)[start + some]
            answer = self.second_look(self._suspects(start + some, values[some], slacks[some]))
            if answer is None:
                self.second_look = None
                break
            values[some], slacks[some] = answer
            revised = values, slacks
            self._looked_at += some.size * self.second_look_cost
            failed = failed or measure(actual, values[some], slacks[some], self.rule).wrong is not None
        return revised

    def _keep_worst(self, start: int, actual: Array, expected: Array, slack: Array | None, places: Array) -> None:
        a, g = widen(actual[places]), widen(expected[places])
        if self.rule.dtype.is_float:
            ulps = np.fmin(np.abs(np.subtract(a, g, dtype=np.float64)) / ulp(g, self.rule.dtype), np.inf)
        else:
            unsigned = f"u{a.itemsize}"
            ulps = (np.maximum(a, g).view(unsigned) - np.minimum(a, g).view(unsigned)).astype(np.float64)
        order = (
            (ulps >= np.partition(ulps, -WORST_KEPT)[-WORST_KEPT]).nonzero()[0]
            if ulps.size > 64
            else np.arange(ulps.size)
        )
        order = order[(-ulps[order]).argsort(kind="stable")[:WORST_KEPT]]
        kept = places[order]
        self.worst += map(
            Miss, (start + kept).tolist(), g[order], self._room(expected, slack, kept).tolist(), ulps[order].tolist()
        )
        self.worst = sorted(self.worst, key=lambda miss: -miss.ulps)[:WORST_KEPT]


def _some_of(mask: Array, count: int, most: int) -> Array:
    """Returns at most `most` positions, spread evenly, at which `mask` is true. `count` is how many are true."""
    step = count // most // 2 | 1 if count > 32 * most else 1
    places = mask[::step].nonzero()[0] * step
    if places.size < min(count, most):  # The step skipped most of a periodic pattern.
        places = mask.nonzero()[0]
    return places[_spread(places.size, most)]


def _spread(count: int, most: int) -> slice:
    return slice(None, None, max(-(-count // most), 1))


def _truncated(actual: Array, expected: Array, dtype: DType) -> Array | None:
    """Returns a mask of elements that show that the kernel truncates when it should round, or None if it does not.

    Truncation stays within the one ULP that each element is allowed. It shows only when nearly all values that should
    clearly round away from zero (the witnesses) went towards zero.
    """
    some = slice(None, None, actual.size // 4096 | 1)
    values = flat(expected[some])
    steps, (witnesses, cut) = np.empty(values.size), np.empty((2, values.size), bool)
    found, gone = _find_cuts(flat(actual[some]), values, dtype.spacing, steps, witnesses, cut)
    if gone < max(0.97 * found, _TRUNCATION_WITNESSES):
        return None
    # A bias is not truncation. It would also lower the values that should round towards zero. And if the witnesses
    # all have about the same fraction of an ULP, a small bias moves them all.
    with np.errstate(invalid="ignore"):
        past = steps % 1
    too_alike = len(np.unique(steps[witnesses])) < _TRUNCATION_WITNESSES or np.ptp(past[witnesses]) < 0.25
    if too_alike or np.mean(cut[past > 0.05]) < 0.97:
        return None
    mask = np.zeros(actual.size, bool)
    mask[some] = cut & witnesses
    return mask


@jit
def _find_cuts(
    actual: Array, expected: Array, of_type: tuple[float, ...], steps: Array, witnesses: Array, cut: Array
) -> tuple[int, int]:
    """Returns how many values should clearly round away from zero, and how many of those were truncated.

    It marks the former in `witnesses` and all truncated values in `cut`, and writes |expected| in ULP to `steps`.
    """
    found = gone = 0
    for i in range(actual.size):
        gap = scalar_ulp(expected[i], *of_type)
        steps[i] = size = abs(expected[i]) / gap
        whole = np.floor(size)
        witnesses[i] = is_witness = (size - whole > 0.6) & (size - whole < 0.95)
        cut[i] = is_cut = abs(actual[i]) == whole * gap
        found, gone = found + is_witness, gone + (is_witness & is_cut)
    return found, gone
