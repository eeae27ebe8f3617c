"""Comparing one whole output with its golden, block by block."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np

from tileproof.budget.base import Suspects
from tileproof.golden.compute import BLOCK_ELEMENTS
from tileproof.scalars.dtypes import FP64, Array
from tileproof.scalars.rounding import convert, ulp
from tileproof.verdict.measure import Rule, Totals, measure

SecondLook: TypeAlias = Callable[[Suspects], tuple[Array, Array] | None]

_SECOND_LOOK_VALUES = 1 << 22
_WORST_KEPT = 5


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
    totals: Totals = field(default_factory=Totals)
    wrong: Array | None = None  # a flat mask
    worst: list[Miss] = field(default_factory=list)
    _looked_at: int = 0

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
        self.totals.add(totals)
        if wrong is None:
            return
        if self.wrong is None:
            self.wrong = np.zeros(self.actual.size, bool)
        self.wrong[start : start + wrong.size] = wrong
        if len(self.worst) < _WORST_KEPT or totals.unbounded or totals.maxima[2] > self.worst[-1].ulps:
            self._keep_worst(start, actual, expected, slack, np.flatnonzero(wrong))

    def _look_again(self, start: int, expected: Array, slack: Array | None, wrong: Array) -> tuple[Array, Array] | None:
        """Once an element has failed for good and enough work is spent, the rest keep their first budget."""
        if self.second_look is None:
            return None
        kind = FP64 if self.rule.dtype.is_float else self.rule.dtype
        failed, revised = self.wrong is not None, None
        places = np.flatnonzero(wrong)
        step = max(_SECOND_LOOK_VALUES // max(self.second_look_cost, 1) // 4, 1)
        for at in range(0, places.size, step):
            if failed and self._looked_at > _SECOND_LOOK_VALUES:
                break
            values, slacks = revised or (
                convert(expected, kind).copy(),
                np.zeros(wrong.size) + (0 if slack is None else slack),
            )
            some = places[at : at + step]
            actual = self.actual.reshape(-1)[start + some]
            index = np.unravel_index(start + some, self.actual.shape) if self.actual.ndim else ()
            answer = self.second_look(Suspects(index, values[some], slacks[some], convert(actual, kind)))
            if answer is None:
                self.second_look = None
                break
            values[some], slacks[some] = answer
            revised = values, slacks
            self._looked_at += some.size * self.second_look_cost
            failed = failed or measure(actual, values[some], slacks[some], self.rule)[1] is not None
        return revised

    def _keep_worst(self, start: int, actual: Array, expected: Array, slack: Array | None, places: Array) -> None:
        a, g = actual[places], expected[places]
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
