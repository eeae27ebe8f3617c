"""A budget measured from the reference alone. docs/accuracy.md gives the method."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from tileproof.budget.base import Budget, Problem, Suspects, narrow_output_ulp
from tileproof.scalars.dtypes import FP64, Array, dtype
from tileproof.scalars.rounding import convert, to_fp64
from tileproof.scalars.stream import Stream

_TRIALS = 16
_SAFETY = 4
# A right kernel's functions may err by 3 ULP where numpy's err by 0.3 on average, and an average of trials is noisy.
_WORKING_SAFETY = 24
# Far enough to change how every intermediate value rounds, and near enough to stay in the same regime.
_NEARBY = 2.0**-8


@dataclass(frozen=True)
class Automatic(Budget):
    def slack(self, problem: Problem, expected: Array) -> Array | None:
        if not problem.output.is_float:
            return None
        compute = problem.compute if problem.compute.is_float else problem.output.accumulator
        u, stream, terms = compute.unit_roundoff, Stream("automatic budget"), _fan_in(problem)
        # The spread is measured without NaN and infinity, so that it tells the size of the other terms.
        tame = _each_float(problem.operands, lambda x: np.where(np.isfinite(x), x, 0))
        centre = problem.reference(*tame)

        def moved(operands: Sequence[Array], by: float) -> list[Array]:
            return _each_float(operands, lambda x: x * (1 + stream.uniform(-by, by, x.size).reshape(x.shape)))

        def working_error() -> Array:
            working = _each_float(moved(problem.operands, _NEARBY), lambda x: convert(x, compute))
            return np.asarray(problem.reference(*working) - problem.reference(*_each_float(working, to_fp64)))

        sensitivity = _rms(lambda: problem.reference(*moved(tame, 2 * u)) - centre)
        size = np.nan_to_num(np.abs(expected), posinf=0)
        # The reference adds pairwise, and a right kernel may add its terms one by one.
        ordering = u * size * (1 + terms / 8) + sensitivity * (math.sqrt(terms) + (terms - 1) / 4)
        underflow = terms * compute.smallest_subnormal
        return np.asarray(
            _SAFETY * (ordering + underflow)
            + _WORKING_SAFETY * _rms(working_error)
            + narrow_output_ulp(problem, expected)
        )

    def second_look(self, problem: Problem, suspects: Suspects) -> tuple[Array, Array] | None:
        if not problem.output.is_float or not problem.compute.is_float:
            return None
        huge_terms = suspects.slack >= problem.compute.max * problem.compute.unit_roundoff
        overflowed = huge_terms & ~np.isfinite(suspects.actual) & ~np.isnan(suspects.expected)
        if overflowed.any() and _fan_in(problem) > 1:
            return np.where(overflowed, suspects.actual, suspects.expected), suspects.slack
        return suspects.expected, suspects.slack


def _each_float(operands: Sequence[Array], change: Callable[[Array], Array]) -> list[Array]:
    return [np.asarray(change(x)) if x is not None and dtype(x.dtype).is_float else x for x in operands]


def _rms(trial: Callable[[], Array]) -> Array:
    total = np.zeros(())
    for _ in range(_TRIALS):
        total = np.hypot(total, np.nan_to_num(convert(trial(), FP64), posinf=0, neginf=0))
    return total / math.sqrt(_TRIALS)


def _fan_in(problem: Problem) -> float:
    """About how many elements of one operand reach each output, found by seeing how far one NaN spreads."""
    ones, most = _each_float(problem.operands, lambda x: np.ones(x.shape)), 1.0
    already = np.isnan(problem.reference(*ones))
    for x in (x for x in ones if x is not None):
        for position in {0, x.size // 2, x.size - 1} if x.dtype.kind == "f" and x.size and already.size else ():
            x.flat[position] = np.nan
            reached = np.count_nonzero(np.isnan(problem.reference(*ones)) | already)
            most = max(most, reached * x.size / already.size)
            x.flat[position] = 1
    return most
