"""The verdict on a kernel's outputs."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from tileproof.backends.base import Launch
from tileproof.budget.base import Problem
from tileproof.golden.compute import BLOCK_ELEMENTS, Block
from tileproof.kernel.tracing import TensorType
from tileproof.scalars.dtypes import Array, dtype
from tileproof.scalars.rounding import to_fp64
from tileproof.spec.call import Call
from tileproof.verdict.comparison import Comparison
from tileproof.verdict.diagnosis import describe_misses, describe_unwritten
from tileproof.verdict.measure import Rule, Totals


@dataclass(frozen=True, repr=False)
class Verdict:
    """True where it passed. `diagnosis` is then empty; else its first line sums the failure up."""

    passed: bool
    metrics: dict[str, float]
    diagnosis: str = ""

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        m = self.metrics
        figures = m and (
            f"max error {m['max_abs_error']:.3g} ({m['max_ulp_error']:.3g} ULP), RMS {m['rms_error']:.3g}, "
            f"cosine {m['cosine']:.7g}, {100 * m['budget_used']:.3g}% of the budget used"
        )
        return f"passed: {figures}" if self.passed else f"failed: {self.diagnosis}\n{figures or ''}".rstrip()


def judge_launch(call: Call, inputs: Sequence[Array], launch: Launch, golden: Iterable[Block]) -> Verdict:
    """`inputs` are those from before the launch."""
    if mismatch := _type_mismatch(launch.outputs, call.outputs):
        return Verdict(False, {}, mismatch)
    budget, operands, comparisons = call.spec.budget, call.arrays(inputs), []
    for actual, output in zip(launch.outputs, call.outputs, strict=True):
        problem = Problem(operands, call.attributes, call.compute, output.dtype)
        rule, second_look = Rule(output.dtype, budget.signed_zero), partial(budget.second_look, problem)
        comparisons.append(Comparison(actual, rule, second_look, budget.second_look_cost(problem)))
    for block in golden:
        comparisons[block.output].add(block.start, block.values, block.slack)
    faults = [f"the kernel changed its input {call.input_names[at]}" for at in launch.changed_inputs]
    for at, (comparison, unwritten) in enumerate(zip(comparisons, launch.unwritten, strict=True)):
        which = f"output {at}: " * (len(comparisons) > 1)
        faults += [which + describe_unwritten(unwritten)] if unwritten is not None else []
        faults += [which + describe_misses(comparison)] if comparison.wrong is not None else []
    return _verdict(comparisons, faults)


def judge_plainly(actual: Array, expected: Array, rtol: float, atol: float) -> Verdict:
    """Accepts |actual - expected| <= atol + rtol * |expected|."""
    kind = dtype(expected.dtype)
    if mismatch := _type_mismatch([actual], [TensorType(expected.shape, kind)]):
        return Verdict(False, {}, mismatch)
    comparison = Comparison(actual, Rule(kind, rounded=False))
    for start in range(0, expected.size, BLOCK_ELEMENTS):
        values = expected.reshape(-1)[start : start + BLOCK_ELEMENTS]
        with np.errstate(all="ignore"):
            comparison.add(start, values, atol + rtol * np.abs(to_fp64(values)))
    return _verdict([comparison], [describe_misses(comparison)] if comparison.wrong is not None else [])


def _type_mismatch(outputs: Sequence[Array], wanted: Sequence[TensorType]) -> str | None:
    if len(outputs) != len(wanted):
        return f"there are {len(outputs)} outputs where {len(wanted)} are expected"
    for output, expected in zip(outputs, wanted, strict=True):
        found = TensorType(output.shape, dtype(output.dtype))
        if found != expected:
            what = "shape" if found.dtype is expected.dtype else "type"
            return f"wrong {what}: the output is {found} where {expected} is expected"
    return None


def _verdict(comparisons: Sequence[Comparison], faults: Sequence[str]) -> Verdict:
    totals = Totals()
    for comparison in comparisons:
        totals.add(comparison.totals)
    wrong = sum(int(np.count_nonzero(each.wrong)) for each in comparisons if each.wrong is not None)
    counts = {"elements": sum(each.actual.size for each in comparisons), "wrong_elements": wrong}
    return Verdict(not faults, counts | totals.metrics(), "\n".join(faults))
