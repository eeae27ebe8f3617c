"""Comparing one whole output with its golden, block by block."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np

from tileproof.budget.base import Suspects
from tileproof.golden.compute import BLOCK_ELEMENTS
from tileproof.scalars.dtypes import FP64, Array, DType
from tileproof.scalars.rounding import convert, ulp, widen
from tileproof.verdict.measure import Rule, Totals, measure

SecondLook: TypeAlias = Callable[[Suspects], tuple[Array, Array] | None]

_SECOND_LOOK_VALUES = 1 << 22
_WORST_KEPT = 5
_SAMPLE_SIZE = 2048
_TRUNCATION_WITNESSES = 24
_TRUNCATION_EVERY = 4  # blocks


@dataclass(frozen=True)
class Miss:
    """One element that is not accepted."""

    position: int
    expected: np.generic
    slack: float
    ulps: float


@dataclass
class Comparison:
    actual: Array
    rule: Rule
    second_look: SecondLook | None = None
    second_look_cost: int = 1
    watch_truncation: bool = False
    totals: Totals = field(default_factory=Totals)
    wrong: Array | None = None  # a flat mask
    worst: list[Miss] = field(default_factory=list)
    _looked_at: int = 0
    _sampled: list[tuple[Array, Array, Array]] = field(default_factory=list)

    def sample(self, most: int = _SAMPLE_SIZE) -> Suspects:
        """Some of the wrong elements, spread over all of them."""
        columns = [np.concatenate(column) for column in zip(*self._sampled, strict=True)]
        positions, expected, slack = (column[_spread(len(column), most)] for column in columns)
        return self._suspects(positions, expected, slack)

    def _suspects(self, positions: Array, expected: Array, slack: Array) -> Suspects:
        index = np.unravel_index(positions, self.actual.shape) if self.actual.ndim else ()
        return Suspects(index, expected, slack, self._widened(self.actual.reshape(-1)[positions]), self.actual)

    def _widened(self, values: Array) -> Array:
        return convert(values, FP64) if self.rule.dtype.is_float else widen(values)

    def add(self, start: int, expected: Array, slack: Array | None) -> None:
        with np.errstate(all="ignore"):
            for at in range(0, expected.size, BLOCK_ELEMENTS):
                cut = slice(at, at + BLOCK_ELEMENTS)
                self._add_block(start + at, expected[cut], None if slack is None else slack[cut])

    def _add_block(self, start: int, expected: Array, slack: Array | None) -> None:
        actual = self.actual.reshape(-1)[start : start + expected.size]
        totals, wrong = measure(actual, expected, slack, self.rule)
        if wrong is not None and (revised := self._look_again(start, expected, slack, wrong)):
            expected, slack = revised
            totals, wrong = measure(actual, expected, slack, self.rule)
        if (
            self.watch_truncation
            and start // BLOCK_ELEMENTS % _TRUNCATION_EVERY == 0
            and wrong is None
            and slack is not None
        ):
            wrong = _truncated(actual, expected, self.rule.dtype)
            slack = slack if wrong is None else None
        self.totals.add(totals)
        if wrong is None:
            return
        if self.wrong is None:
            self.wrong = np.zeros(self.actual.size, bool)
        self.wrong[start : start + wrong.size] = wrong
        places = np.flatnonzero(wrong)
        some = places[_spread(places.size, max(_SAMPLE_SIZE * wrong.size // self.actual.size, 8))]
        self._sampled.append(
            (start + some, self._widened(expected[some]), np.zeros(some.size) if slack is None else slack[some])
        )
        if len(self.worst) < _WORST_KEPT or totals.unbounded or totals.maxima[2] > self.worst[-1].ulps:
            self._keep_worst(start, actual, expected, slack, places)

    def _look_again(self, start: int, expected: Array, slack: Array | None, wrong: Array) -> tuple[Array, Array] | None:
        """Once an element has failed for good and enough work is spent, the rest keep their first budget."""
        if self.second_look is None:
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
            failed = failed or measure(actual, values[some], slacks[some], self.rule)[1] is not None
        return revised

    def _keep_worst(self, start: int, actual: Array, expected: Array, slack: Array | None, places: Array) -> None:
        a, g = widen(actual[places]), widen(expected[places])
        if self.rule.dtype.is_float:
            ulps = np.nan_to_num(
                np.abs(convert(a, FP64) - convert(g, FP64)) / ulp(g, self.rule.dtype), nan=np.inf, posinf=np.inf
            )
        else:
            unsigned = f"u{a.itemsize}"
            ulps = (np.maximum(a, g).view(unsigned) - np.minimum(a, g).view(unsigned)).astype(np.float64)
        self.worst += [
            Miss(start + int(places[at]), g[at], 0.0 if slack is None else float(slack[places[at]]), float(ulps[at]))
            for at in np.argsort(-ulps, kind="stable")[:_WORST_KEPT]
        ]
        self.worst = sorted(self.worst, key=lambda miss: -miss.ulps)[:_WORST_KEPT]


def _spread(count: int, most: int) -> slice:
    return slice(None, None, max(-(-count // most), 1))


def _truncated(actual: Array, expected: Array, kind: DType) -> Array | None:
    """Truncating to 16 bits errs by less than the ULP that one element is allowed, so it shows only as a habit.

    Returns the elements that show it, if nearly all that plainly round away from zero went towards it.
    """
    some = slice(None, None, actual.size // 4096 | 1)
    gap = ulp(expected[some], kind)
    steps = np.abs(expected[some]) / gap
    past = steps - np.floor(steps)
    witnesses = (past > 0.6) & (past < 0.95)
    cut = np.abs(convert(actual[some], FP64)) == np.floor(steps) * gap
    if np.count_nonzero(cut & witnesses) < max(0.97 * np.count_nonzero(witnesses), _TRUNCATION_WITNESSES):
        return None
    # A result that is merely biased would also fall a step short of those that round towards zero.
    if len(np.unique(steps[witnesses])) < _TRUNCATION_WITNESSES or np.mean(cut[past > 0.05]) < 0.97:
        return None
    mask = np.zeros(actual.size, bool)
    mask[some] = cut & witnesses
    return mask
