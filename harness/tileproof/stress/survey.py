"""What one run of a reference shows: the sizes of its tensors, and the marks that it looks for among indices."""

from collections.abc import Hashable
from typing import Any

import numpy as np

from tileproof.errors import running_spec_code
from tileproof.golden.compute import task_of
from tileproof.spec.case import Case
from tileproof.trace.runs import Run
from tileproof.trace.steps import Role, Step

STEPS = "steps"


class Survey(Run):
    """A run of a small case's reference. A reference with a written budget may be untraceable, so it is not run.

    `costs` has the elements of the largest tensor at each place in the code, and under STEPS the number of steps.
    `marks` has, by input, a negative number that the reference tests it for, such as -1 or -100.
    """

    def __init__(self, case: Case) -> None:
        call = case.call
        self.costs: dict[Hashable, float] = {at: x.size for at, x in enumerate((*call.inputs, *call.outputs))}
        self.costs[STEPS] = 1
        self.marks: dict[int, int] = {}
        if call.spec.budget.is_traced:
            inputs = case.generate_inputs()
            self._indices = {
                at: np.unique(x) for at, x in enumerate(inputs) if x.dtype.kind == "i" and x.min(initial=0) >= 0
            }
            super().__init__(task_of(call, inputs).trace())
            with running_spec_code(f"{call.spec.name}'s reference"):
                self.results()

    def evaluate(self, step: Step) -> Any:
        result = super().evaluate(step)
        sizes = [getattr(each, "size", 0) for each in (result if isinstance(result, tuple | list) else [result])]
        self.costs[step.site] = max([self.costs.get(step.site, 1), *sizes])
        self.costs[STEPS] += 1
        if step.role is Role.COMPARISON and step.dtype is None and np.ndim(bound := step.operands[1]) == 0:
            mark = {("lt", 0): -1, ("ge", 0): -1, ("le", -1): -1, ("gt", -1): -1}.get((step.name, int(bound)))
            if mark := int(bound) if step.name in ("eq", "ne") and bound < 0 else mark:
                tested = np.unique(step.operands[0])
                self.marks |= {at: mark for at, values in self._indices.items() if np.array_equal(tested, values)}
        return result
