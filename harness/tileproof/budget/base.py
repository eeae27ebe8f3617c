"""The interface of a budget, and the budgets of elementwise operators. docs/accuracy.md derives them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

from tileproof.scalars.dtypes import Array, DType, dtype
from tileproof.scalars.rounding import convert, to_fp64, ulp


@dataclass(frozen=True)
class Problem:
    """What a budget may depend on. The kernel under test is not among it."""

    operands: Sequence[Any]  # arrays, and None for an optional one that is left out
    attributes: Mapping[str, Any]
    compute: DType
    output: DType
    reference: Callable[..., Array]  # this output, from other operands
    is_last_output: bool = True
    memo: dict[str, Any] = field(default_factory=dict)  # for work that several second looks share


@dataclass(frozen=True)
class Suspects:
    """Elements that lie outside their first budget. `expected`, `slack` and `actual` are flat."""

    index: tuple[Array, ...]
    expected: Array
    slack: Array
    actual: Array
    output: Array  # all of it


@dataclass(frozen=True, kw_only=True)
class Budget:
    """No error at all: the result is the golden, rounded once. `signed_zero` tells -0 from +0."""

    signed_zero: bool = False
    on_the_cube: ClassVar[bool] = False  # HF32 can apply
    may_vary: ClassVar[bool] = False  # a right kernel's bits may differ between launches

    @property
    def exact(self) -> bool:
        """Whether tensor operands give no slack, so that a stored golden is just its rounded values."""
        return type(self).slack in (Budget.slack, Exact.slack)

    def slack(self, problem: Problem, expected: Array) -> Array | None:
        """The error allowed before the last rounding, for each element; None where there is none."""
        return None

    def second_look(self, problem: Problem, suspects: Suspects) -> tuple[Array, Array] | None:
        """Another expected value and slack for each suspect, where a costlier analysis allows one."""
        return None

    def terms(self, problem: Problem, index: tuple[Array, ...]) -> Array | None:
        """For a sum, one row of fp64 terms for each of the output's elements at `index`."""
        return None

    def second_look_cost(self, problem: Problem) -> int:
        """About how many values `second_look` reads for each suspect."""
        return 1


@dataclass(frozen=True)
class Exact(Budget):
    """For integers, moves, casts, and arithmetic that IEEE 754 rounds correctly."""

    def slack(self, problem: Problem, expected: Array) -> Array | None:
        # A finer scalar makes the rounding in the compute type visible, and a kernel may round once or twice.
        if not problem.output.is_float or not _has_a_finer_scalar(problem):
            return None
        return np.asarray(np.abs(to_fp64(convert(expected, problem.compute)) - expected))


@dataclass(frozen=True)
class Ulps(Budget):
    """`count` units in the output's last place.

    `condition(*operands)` is how much the function magnifies the rounding of an intermediate value, and
    `cancels(*operands)` the size of terms that the usual formula subtracts.
    """

    count: float
    condition: Callable[..., Any] | None = None
    cancels: Callable[..., Any] | None = None

    def slack(self, problem: Problem, expected: Array) -> Array | None:
        if not problem.output.is_float:
            return None
        slack: Array = self.count * ulp(expected, problem.compute if _has_a_finer_scalar(problem) else problem.output)
        if self.condition:
            magnified = np.abs(self.condition(*problem.operands, **problem.attributes) * expected)
            slack += problem.compute.unit_roundoff * magnified
        if self.cancels:
            slack += problem.compute.unit_roundoff * np.abs(self.cancels(*problem.operands, **problem.attributes))
        return slack


def narrow_output_ulp(problem: Problem, expected: Array) -> Array | float:
    """A kernel that accumulates in fp32 may round to a 16-bit output more than once."""
    return (
        0.0 if problem.output.holds(problem.compute) or _has_a_finer_scalar(problem) else ulp(expected, problem.output)
    )


def _has_a_finer_scalar(problem: Problem) -> bool:
    """Then no 16-bit instruction can do the work, since the scalar must not be narrowed."""
    if len(problem.operands) < 2 or not problem.compute.is_float or problem.output.holds(problem.compute):
        return False
    scalars = [x for x in problem.operands if x is not None and x.ndim == 0 and dtype(x.dtype).is_float]
    return not all(_holds(problem.output, scalar) for scalar in scalars)


def _holds(kind: DType, value: Array) -> bool:
    return bool(np.array_equal(to_fp64(convert(value, kind)), to_fp64(value), equal_nan=True))
