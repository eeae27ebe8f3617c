"""Budgets written as a formula that carries each step's rounding error through to the result."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tileproof.budget.base import Budget, Problem, Revised, Suspects, with_last_roundings
from tileproof.budget.summation import SAFETY, moments, summation_error
from tileproof.scalars.dtypes import Array, DType, as_dtype
from tileproof.scalars.rounding import to_fp64


@dataclass(frozen=True)
class Rounding:
    """The first argument of a budget formula. `g` is the golden, and `u` is the compute type's unit roundoff."""

    g: Array
    compute: DType
    output: DType
    measured: bool

    @property
    def u(self) -> float:
        return self.compute.unit_roundoff

    def sum(self, terms: Array, axis: tuple[int, ...]) -> Array:
        """Returns the error allowed when `terms` are added along `axis` in any order. The axes are kept."""
        count = math.prod(terms.shape[at] for at in axis)
        total, squares = moments(terms, axis)
        spread = np.sqrt(squares) + np.abs(total) / 2
        error: Array = SAFETY * self.u * math.sqrt(count) * spread + count * self.compute.smallest_subnormal
        if self.measured and terms.size:
            rows = np.moveaxis(terms, axis, range(terms.ndim - len(axis), terms.ndim)).reshape(-1, count)
            error = np.fmax(error, SAFETY * summation_error(rows, self.compute).reshape(error.shape))
        return error

    def overflows(self, terms: Array, axis: tuple[int, ...]) -> Array:
        """Returns a mask of the sums along `axis` whose finite terms may overflow. The axes are kept."""
        return np.asarray(np.where(np.isfinite(terms), np.abs(terms), 0).sum(axis, keepdims=True) >= self.compute.max)


@dataclass(frozen=True)
class Bound:
    """An allowed error, with masks of the elements where an intermediate value may overflow in a right kernel.

    Where `overflows` is true, infinity and NaN are also accepted. Where `undefined` is true, any value is accepted.
    """

    error: Any
    overflows: Any = False
    undefined: Any = False


@dataclass(frozen=True)
class Propagated(Budget):
    """A budget that is computed by `formula(rounding, *operands, **attributes)`.

    The formula returns the allowed error, a Bound, or None for no error. Before an element fails, the formula runs
    again, and `rounding.sum` then measures the error by really adding the terms.
    """

    formula: Callable[..., Any]
    terms_of: Callable[..., int] | None = None

    def slack(self, problem: Problem, expected: Array) -> Array | None:
        bound = self._bound(problem, problem.operands, expected, measured=False)
        return None if bound is None else np.asarray(bound.error, np.float64)

    def second_look(self, problem: Problem, suspects: Suspects) -> Revised | None:
        if not problem.output.is_float:
            return None
        if "bound" not in problem.memo:
            operands = [x if x is None or not as_dtype(x.dtype).is_float else to_fp64(x) for x in problem.operands]
            problem.memo["bound"] = self._bound(problem, operands, problem.reference(*operands), measured=True)
        if problem.memo["bound"] is None:
            return None
        shape, g, a = suspects.output.shape, suspects.expected, suspects.actual
        parts = vars(problem.memo["bound"]).values()
        slack, overflows, undefined = (np.broadcast_to(part, shape)[suspects.index].reshape(-1) for part in parts)
        legal = (undefined | (overflows & ~np.isfinite(a) & (a != -g))) & ~np.isnan(g)
        return Revised(slack, legal)

    def second_look_cost(self, problem: Problem) -> int:
        if self.terms_of:
            return self.terms_of(*problem.operands, **problem.attributes)
        return math.prod(problem.operands[0].shape[axis] for axis in problem.attributes.get("axis", ()))

    def _bound(self, problem: Problem, operands: Any, expected: Array, measured: bool) -> Bound | None:
        if not problem.compute.is_float and not problem.output.is_float:
            return None
        compute = problem.compute.accumulator if problem.compute.is_float else problem.output.accumulator
        found = self.formula(Rounding(expected, compute, problem.output, measured), *operands, **problem.attributes)
        if found is None:
            return None
        bound = found if isinstance(found, Bound) else Bound(found)
        if not problem.output.is_float:
            return bound
        return replace(bound, error=with_last_roundings(problem, expected, bound.error, 2 * compute.smallest_subnormal))
