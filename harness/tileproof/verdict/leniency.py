"""The second look at failing elements, which applies the budget's precise rule, the SoC's and the user's."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from tileproof.budget.acceptance import Acceptance, flushed
from tileproof.budget.base import Budget, Problem, Revised, Suspects
from tileproof.errors import running_spec_code
from tileproof.golden.compute import Block, compute_golden, joined, problem_of, task_of
from tileproof.scalars.dtypes import FP64, Array
from tileproof.scalars.rounding import convert, to_fp64
from tileproof.spec.call import Call
from tileproof.trace.flushing import Flushing
from tileproof.trace.runs import Run
from tileproof.verdict.measure import Rule, measure
from tileproof.verdict.proof import LARGEST_ORDINARY


@dataclass
class Leniency:
    """A second check of failing elements. Calling it returns their revised expected values and allowed errors.

    `flushes` means that the SoC's maths functions treat subnormals as zero.
    """

    call: Call
    inputs: Sequence[Array]
    output: int
    accepted: Acceptance
    flushes: bool = False
    unproven: Array | None = None
    overflowed: int = 0  # This counts the elements that were accepted as overflows though their golden is not huge.
    missed_unproven: int = 0
    looked_at: list[Array] = field(default_factory=list)

    @property
    def budget(self) -> Budget:
        return self.call.spec.budget.of_output(self.output)

    @cached_property
    def problem(self) -> Problem:
        return problem_of(self.call, self.call.arrays(self.inputs), self.output)

    def __call__(self, suspects: Suspects) -> tuple[Array, Array] | None:
        budget, dtype = self.budget, self.problem.output
        answer = budget.second_look(self.problem, suspects)
        if not (answer or self.accepted or self.flushes or self.unproven is not None):
            return None
        shape, golden = self.call.outputs[self.output].shape, suspects.expected
        places = np.ravel_multi_index(suspects.index, shape) if suspects.index else np.zeros(1, int)
        self.looked_at.append(places)
        slack, is_right = answer or Revised(suspects.slack)
        expected = np.where(is_right, suspects.actual, golden)  # An accepted value counts as having no error.
        # Unless several results are right, a value that a budget accepts outright is an overflow.
        is_excused = (expected != golden) & dtype.is_float & ~(budget.may_vary & np.isfinite(to_fp64(expected)))
        if self.accepted:
            expected, slack = self._accepting(replace(suspects, expected=expected, slack=slack), places)
        for other in self._flushed_results if self.flushes and dtype.is_float else ():
            # A kernel with another formula flushes only some of the values, and lies between the two.
            between = np.clip(suspects.actual, np.minimum(golden, other[places]), np.maximum(golden, other[places]))
            nearest = np.where(np.isnan(other[places]) & np.isnan(suspects.actual), np.nan, np.nan_to_num(between))
            nearest = np.where(other[places] == suspects.actual, suspects.actual, nearest)
            is_usable = np.isfinite(other[places] - golden) | np.isnan(nearest) | (nearest == other[places])
            expected = np.where(self._misses(suspects, expected, slack) & is_usable, nearest, expected)
        self.overflowed += int(
            np.count_nonzero(is_excused & (np.abs(to_fp64(golden)) < min(dtype.max, LARGEST_ORDINARY)))
        )
        if self.unproven is not None:
            is_unproven = self.unproven[places] & self._misses(suspects, expected, slack)
            expected = np.where(is_unproven, suspects.actual, expected)
            # Where the golden is NaN or infinite too, either will do.
            is_finite = np.isfinite(to_fp64(convert(golden, dtype))) | np.isfinite(suspects.actual)
            self.missed_unproven += int(np.count_nonzero(is_unproven & is_finite))
        return expected, slack

    def _misses(self, suspects: Suspects, expected: Array, slack: Array) -> Array:
        dtype = self.problem.output
        wrong = measure(convert(suspects.actual, dtype), expected, slack, Rule(dtype)).wrong
        return np.zeros(expected.size, bool) if wrong is None else wrong

    def _accepting(self, suspects: Suspects, places: Array) -> tuple[Array, Array]:
        budget, dtype = self.budget, self.problem.output
        expected, slack = self.accepted.widen(budget, self.problem, suspects)
        if "flush-subnormals" in self.accepted.switches and (other := self._golden_of_flushed_inputs):
            values = convert(other.values[places], FP64 if dtype.is_float else dtype)
            room = np.fmax(slack, 0 if other.slack is None else other.slack[places])
            widened = self.accepted.widen(budget, self.problem, replace(suspects, expected=values, slack=room))
            wrong = self._misses(suspects, expected, slack)
            expected, slack = np.where(wrong, widened[0], expected), np.where(wrong, widened[1], slack)
        return expected, slack

    @cached_property
    def _golden_of_flushed_inputs(self) -> Block | None:
        inputs = [flushed(array) for array in self.inputs]
        if all(new is old for new, old in zip(inputs, self.inputs, strict=True)):
            return None
        return joined(compute_golden(self.call, inputs), self.call.outputs)[self.output]

    @cached_property
    def _flushed_results(self) -> list[Array]:
        """Returns each different output that the reference gives if its functions flush subnormals, as on the 950."""
        task = task_of(self.call, self.inputs)
        trace = task.trace()
        with running_spec_code(f"{self.call.spec.name}'s reference"):
            runs = [Run(trace), *(Flushing(trace, dtype) for dtype in {trace.work, trace.narrow or trace.work})]
            plain, *found = (task.checked(run.results())[self.output].reshape(-1) for run in runs)
        return [each for each in found if not np.array_equal(each, plain, equal_nan=True)]
