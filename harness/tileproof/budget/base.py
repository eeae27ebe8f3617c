"""The interface of a budget, and the budgets of elementwise operators. docs/accuracy.md derives them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import numpy as np

from tileproof.compiling import jit
from tileproof.errors import BadInput
from tileproof.scalars.dtypes import Array, DType, Shape, as_dtype
from tileproof.scalars.rounding import convert, scalar_ulp, to_fp64
from tileproof.trace.runs import Trace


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

    def overflowed(self, up: Array, down: Array) -> Array:
        """Those that hold what an overflow gives, where one may go `up` or `down`, unless the golden rules that out."""
        a = self.actual
        reached = np.where(np.isnan(a), up & down, np.isinf(a) & np.where(a > 0, up, down))
        return np.asarray(reached & (a != -self.expected) & ~np.isnan(self.expected))


class Revised(NamedTuple):
    """The answer of a second look: each suspect's slack, and the mask of those that are right whatever their error."""

    slack: Array
    accepted: Any = False


@dataclass(frozen=True)
class Look:
    """How closely a budget is worked out. A quick look may be too strict, so an output that it refuses gets another.

    `accepted` holds the names of what the user accepts. `actual` is the kernel's outputs, which a budget may read
    only to learn which of several right choices the kernel made.
    """

    quick: bool = False
    accepted: frozenset[str] = frozenset()
    actual: Sequence[Array] | None = None


@dataclass(frozen=True)
class Task:
    """A reference and its operands, for a budget to make a golden of."""

    outputs: Sequence[DType]
    look: Look
    plainly: Callable[[], list[tuple[Array, Problem]]]  # Runs the reference once, and returns each output.
    trace: Callable[[], Trace]
    checked: Callable[[Sequence[Any]], list[Array]]  # Takes the results of a run of the trace to the outputs.


@dataclass(frozen=True)
class Expected:
    """One output's golden, and what a right kernel may make of it."""

    values: Array
    slack: Array | None  # The error allowed in each element before the last rounding, if any is.
    groups: Array | None = None  # The limits of the tests on groups.
    unproven: Array | None = None  # The elements at which a miss proves nothing.
    provisional: bool = False  # A closer look may accept what this refuses.


@dataclass(frozen=True, kw_only=True)
class Budget:
    """No error at all: the result is the golden, rounded once. `signed_zero` tells -0 from +0."""

    signed_zero: bool = False
    # A golden is stale once this differs. Raise it in a budget with any change to what that budget gives.
    version = 1
    on_the_cube: ClassVar[bool] = False  # HF32 can apply
    may_vary: ClassVar[bool] = False  # a right kernel's bits may differ between launches
    is_traced: ClassVar[bool] = False
    in_blocks: ClassVar[bool] = True  # it may be worked out for each block of an output apart

    @property
    def exact(self) -> bool:
        """Whether tensor operands give no slack, so that a stored golden is just its rounded values."""
        return type(self).slack in (Budget.slack, Exact.slack)

    def of_output(self, at: int) -> "Budget":
        """Returns the budget that judges this output."""
        return self

    def expect(self, task: Task) -> list[Expected]:
        """Returns what is expected of each output."""
        return [Expected(values, self.slack(problem, values)) for values, problem in task.plainly()]

    def slack(self, problem: Problem, expected: Array) -> Array | None:
        """The error allowed before the last rounding, for each element; None where there is none."""
        return None

    def second_look(self, problem: Problem, suspects: Suspects) -> Revised | None:
        """Returns what a costlier analysis allows for the suspects, or None if this budget has no such analysis."""
        return None

    def terms(self, problem: Problem, index: tuple[Array, ...]) -> Array | None:
        """For a sum, one row of fp64 terms for each of the output's elements at `index`."""
        return None

    def second_look_cost(self, problem: Problem) -> int:
        """About how many values `second_look` reads for each suspect."""
        return 1


@dataclass(frozen=True)
class EachOutput(Budget):
    """One budget for each output. A spec makes this from a list of budgets."""

    budgets: tuple[Budget, ...]

    def __post_init__(self) -> None:
        object.__setattr__(self, "version", sum(each.version for each in self.budgets))
        object.__setattr__(self, "in_blocks", all(each.in_blocks for each in self.budgets))
        for name in ("is_traced", "may_vary", "on_the_cube"):
            object.__setattr__(self, name, any(getattr(each, name) for each in self.budgets))

    @property
    def exact(self) -> bool:
        return all(each.exact for each in self.budgets)

    def of_output(self, at: int) -> Budget:
        return self.budgets[at]

    def expect(self, task: Task) -> list[Expected]:
        if len(self.budgets) != len(task.outputs):
            raise BadInput(f"`budget` lists {len(self.budgets)} budgets, but there are {len(task.outputs)} outputs")
        return [each.expect(task)[at] for at, each in enumerate(self.budgets)]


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
        dtype, slack = problem.compute if _has_a_finer_scalar(problem) else problem.output, np.empty(expected.shape)

        def values_of(formula: Callable[..., Any]) -> Array:
            found = formula(*problem.operands, **problem.attributes)
            return flat(np.abs(found) if np.iscomplexobj(found) else found, expected.shape)

        condition, cancels = (values_of(each) if each else _NONE for each in (self.condition, self.cancels))
        u = problem.compute.unit_roundoff if self.condition or self.cancels else 0.0
        _fill_ulps(flat(expected), float(self.count), dtype.spacing, u, condition, cancels, slack.reshape(-1))
        return slack


def last_ulps(problem: Problem) -> float:
    """A kernel that accumulates in fp32 may round to a 16-bit output more than once."""
    return 0.0 if problem.output.holds(problem.compute) or _has_a_finer_scalar(problem) else 1.0


def with_last_roundings(problem: Problem, expected: Array, error: Any, underflow: float = 0.0) -> Array:
    total, ulps = np.empty(expected.shape), last_ulps(problem)
    _add_ulps(flat(error, expected.shape), flat(expected), ulps, problem.output.spacing, underflow, total.reshape(-1))
    return total


def flat(values: Any, shape: Shape | None = None) -> Array:
    """As the fused loops take it: fp64, contiguous and read-only, so that numba compiles each only once."""
    given = np.asarray(values)
    array = to_fp64(given) if given.dtype == np.float16 else given.astype(np.float64, copy=False)
    view = (array if shape in (None, array.shape) else np.broadcast_to(array, shape or ())).ravel()
    view.setflags(write=False)
    return view


_NONE = flat(())


@jit
def _fill_ulps(
    expected: Array, count: float, of_type: tuple[float, ...], u: float, condition: Array, cancels: Array, out: Array
) -> None:
    for i in range(out.size):
        slack = count * scalar_ulp(expected[i], *of_type)
        if condition.size:
            slack += u * abs(condition[i] * expected[i])
        if cancels.size:
            slack += u * abs(cancels[i])
        out[i] = slack


@jit
def _add_ulps(
    error: Array, expected: Array, count: float, of_type: tuple[float, ...], floor: float, out: Array
) -> None:
    for i in range(out.size):
        out[i] = error[i] + count * scalar_ulp(expected[i], *of_type) + floor


def _has_a_finer_scalar(problem: Problem) -> bool:
    """Then no 16-bit instruction can do the work, since the scalar must not be narrowed."""
    if len(problem.operands) < 2 or not problem.compute.is_float or problem.output.holds(problem.compute):
        return False
    scalars = [x for x in problem.operands if x is not None and x.ndim == 0 and as_dtype(x.dtype).is_float]
    return not all(_holds(problem.output, scalar) for scalar in scalars)


def _holds(dtype: DType, value: Array) -> bool:
    return bool(np.array_equal(to_fp64(convert(value, dtype)), to_fp64(value), equal_nan=True))
