"""The second look at failing elements: the budget's own, then whatever the user accepts."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from tileproof.budget.acceptance import Acceptance, flushed
from tileproof.budget.base import Problem, Suspects
from tileproof.golden.compute import Block, compute_golden, joined, problem_of
from tileproof.scalars.dtypes import FP64, Array
from tileproof.scalars.rounding import convert
from tileproof.spec.call import Call
from tileproof.verdict.measure import Rule, measure


@dataclass(frozen=True)
class Leniency:
    call: Call
    inputs: Sequence[Array]
    output: int
    accepted: Acceptance

    @cached_property
    def problem(self) -> Problem:
        return problem_of(self.call, self.call.arrays(self.inputs), self.output)

    def __call__(self, suspects: Suspects) -> tuple[Array, Array] | None:
        answer = self.call.spec.budget.second_look(self.problem, suspects)
        if not self.accepted:
            return answer
        if answer:
            suspects = replace(suspects, expected=answer[0], slack=answer[1])
        expected, slack = self.accepted.widen(self.call.spec.budget, self.problem, suspects)
        if "flush-subnormals" in self.accepted.switches and (other := self._golden_of_flushed_inputs):
            at = np.ravel_multi_index(suspects.index, self.call.outputs[self.output].shape) if suspects.index else [0]
            values = convert(other.values[at], FP64 if self.problem.output.is_float else self.problem.output)
            again = replace(
                suspects, expected=values, slack=np.fmax(slack, 0 if other.slack is None else other.slack[at])
            )
            kind = self.problem.output
            wrong = measure(convert(suspects.actual, kind), expected, slack, Rule(kind)).wrong
            if wrong is not None:
                widened = self.accepted.widen(self.call.spec.budget, self.problem, again)
                expected, slack = np.where(wrong, widened[0], expected), np.where(wrong, widened[1], slack)
        return expected, slack

    @cached_property
    def _golden_of_flushed_inputs(self) -> Block | None:
        inputs = [flushed(array) for array in self.inputs]
        if all(new is old for new, old in zip(inputs, self.inputs, strict=True)):
            return None
        return joined(compute_golden(self.call, inputs), self.call.outputs)[self.output]
