"""Mutants of an operator that has no tile program: its reference, with one change each."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tileproof.golden.compute import Block, compute_golden, joined, rounded
from tileproof.run.mutation.campaign import Mutant
from tileproof.scalars.dtypes import Array, as_dtype
from tileproof.scalars.rounding import convert, to_fp64
from tileproof.spec.case import Case
from tileproof.trace.changes.precision import CAUSE as LOWER_PRECISION
from tileproof.verdict.hypotheses import Hypothesis, hypotheses
from tileproof.verdict.launch import Launch
from tileproof.verdict.verdict import OUR_STANDARD, Criteria, judge_launch, under_standards

_SAME_VALUES = "it changes no result in any of the cases"
_MAY_ROUND = "it rounds to 16 bits within what the reference allows"


def mutate_reference(suite: Sequence[Case], criteria: Criteria) -> list[Mutant]:
    """Returns the mutants made by changing one step of the reference, each with whether the `suite` detects it."""
    mutants: dict[object, Mutant] = {}
    ours = replace(criteria, also=(), tests_causes=False)
    for case in sorted(suite, key=lambda each: -each.largest_tensor):
        call, inputs = case.call, case.generate_inputs()
        golden = joined(compute_golden(call, inputs), call.outputs)
        right = rounded(golden, call.outputs)
        baseline = under_standards(criteria.also, call, inputs, right, golden, ours)
        for each in (each for each in hypotheses(call, inputs)[0] if each.amounts):
            change = each.describe(each.amounts[0]).partition(": ")[0]  # This leaves out the source line.
            name = f"{each.cause}: {change}"
            mutant = mutants.setdefault(each.key, Mutant(call.spec.name, call.dtype.name, name, _SAME_VALUES))
            if mutant.killer and all(mutant.killed.values()):
                continue
            with np.errstate(all="ignore"):
                results = each.results(each.amounts[0])
            if results is None or all(map(_is_the_same, results, golden)):
                continue
            wrong = [convert(x, output.dtype) for x, output in zip(results, call.outputs, strict=True)]
            names = [name for name, passes in baseline.items() if passes and not mutant.killed.get(name)]
            answers = under_standards(names, call, inputs, wrong, golden, ours)
            mutant.killed |= {name: answer is False for name, answer in answers.items()}
            if not mutant.killer:
                verdict = judge_launch(call, inputs, Launch(wrong, [None] * len(wrong)), golden, ours)
                mutant.equivalent = _MAY_ROUND if verdict.status != "failed" and _may_be_right(each, case) else None
                if verdict.status == "failed":
                    mutant.killed[OUR_STANDARD], mutant.killer = True, case.id
    return list(mutants.values())


def _is_the_same(result: Array, golden: Block) -> bool:
    """Returns whether a mutant's result equals the golden. It compares before rounding, which could hide a fault."""
    found = result if golden.slack is not None else convert(result, as_dtype(golden.values.dtype))
    return bool(np.allclose(to_fp64(found).reshape(-1), to_fp64(golden.values), 1e-12, 0, equal_nan=True))


def _may_be_right(hypothesis: Hypothesis, case: Case) -> bool:
    """Returns whether the change is one extra rounding in a case of 16 bits or fewer, which a right kernel may do."""
    if hypothesis.cause != LOWER_PRECISION or case.call.dtype.bits > 16:
        return False
    return "accumulates" not in hypothesis.describe(hypothesis.amounts[0])
