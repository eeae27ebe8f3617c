"""Budgets written as a formula: each step's rounding, carried through to the result."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tileproof.budget.base import Budget, Problem, Suspects, narrow_output_ulp
from tileproof.budget.summation import SAFETY, summation_error
from tileproof.scalars.dtypes import Array, DType, dtype
from tileproof.scalars.rounding import to_fp64


@dataclass(frozen=True)
class Rounding:
    """What a formula knows of the arithmetic. `g` is the golden, and `u` the compute type's unit roundoff."""

    g: Array
    compute: DType
    output: DType
    measured: bool

    @property
    def u(self) -> float:
        return self.compute.unit_roundoff

    def sum(self, terms: Array, axis: tuple[int, ...]) -> Array:
        """The error of adding `terms` in any order, with the axes kept; infinite where that may overflow."""
        count, sizes = math.prod(terms.shape[at] for at in axis), np.abs(terms).sum(axis, keepdims=True)
        spread = np.sqrt(np.square(terms).sum(axis, keepdims=True)) + np.abs(terms.sum(axis, keepdims=True)) / 2
        error = SAFETY * self.u * math.sqrt(count) * spread + count * self.compute.smallest_subnormal
        if self.measured and terms.size:
            rows = np.moveaxis(terms, axis, range(terms.ndim - len(axis), terms.ndim)).reshape(-1, count)
            error = np.fmax(error, SAFETY * summation_error(rows, self.compute).reshape(error.shape))
        return self.unless_overflow(error, sizes)

    def unless_overflow(self, error: Any, size: Array) -> Array:
        """`error`, or infinity where an intermediate value of this size overflows."""
        return np.where(size >= self.compute.max, np.inf, error)


@dataclass(frozen=True)
class Propagated(Budget):
    """`formula(rounding, *operands, **attributes)` gives the error, or None where the result is exact.

    An infinite error means that a right kernel may overflow on the way, and then any result is accepted but
    for a number in place of NaN. On a second look, the errors of sums are measured on their own terms.
    """

    formula: Callable[..., Any]
    terms_of: Callable[..., int] | None = None

    def slack(self, problem: Problem, expected: Array) -> Array | None:
        return self._slack(problem, problem.operands, expected, measured=False)

    def second_look(self, problem: Problem, suspects: Suspects) -> tuple[Array, Array] | None:
        if "slack" not in problem.memo:
            operands = [x if x is None or not dtype(x.dtype).is_float else to_fp64(x) for x in problem.operands]
            expected = problem.reference(*operands)
            slack = self._slack(problem, operands, expected, measured=True)
            problem.memo["slack"] = None if slack is None else np.broadcast_to(slack, expected.shape)
        if problem.memo["slack"] is None or not problem.output.is_float:
            return None
        slack = problem.memo["slack"][suspects.index].reshape(-1)
        unbounded = np.isinf(slack) & ~np.isnan(suspects.expected)
        return np.where(unbounded, suspects.actual, suspects.expected), np.where(unbounded, 0, slack)

    def second_look_cost(self, problem: Problem) -> int:
        if self.terms_of:
            return self.terms_of(*problem.operands, **problem.attributes)
        return math.prod(problem.operands[0].shape[axis] for axis in problem.attributes.get("axis", ()))

    def _slack(self, problem: Problem, operands: Any, expected: Array, measured: bool) -> Array | None:
        if not problem.compute.is_float and not problem.output.is_float:
            return None
        compute = problem.compute if problem.compute.is_float else problem.output.accumulator
        error = self.formula(Rounding(expected, compute, problem.output, measured), *operands, **problem.attributes)
        if error is None or not problem.output.is_float:
            return None if error is None else np.asarray(error, np.float64)
        return np.asarray(error + narrow_output_ulp(problem, expected) + 2 * compute.smallest_subnormal)
