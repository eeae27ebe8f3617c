"""The verdict on a kernel's outputs."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import numpy as np

from tileproof.backends.base import Launch
from tileproof.backends.choose import open_backend
from tileproof.backends.poison import FIRST_POISON
from tileproof.budget.acceptance import Acceptance
from tileproof.errors import BadInput, Unsupported
from tileproof.golden.compute import BLOCK_ELEMENTS, Block, joined, problem_of
from tileproof.kernel.grid import grid_of
from tileproof.kernel.program import Program
from tileproof.kernel.tiling import Tiling
from tileproof.kernel.tracing import TensorType
from tileproof.scalars.dtypes import Array, dtype
from tileproof.scalars.rounding import to_fp64
from tileproof.spec.call import Call
from tileproof.verdict.causes import Evidence, what_cause, where_cause
from tileproof.verdict.comparison import Comparison
from tileproof.verdict.diagnosis import describe_causes, describe_misses, describe_unwritten
from tileproof.verdict.leniency import Leniency
from tileproof.verdict.measure import Rule, Totals
from tileproof.verdict.picture import picture
from tileproof.verdict.standards import Outputs, apply_standard, standard_names

OUR_STANDARD = "tileproof"


@dataclass(frozen=True)
class Criteria:
    """`standard` decides, and those in `also` are only reported."""

    standard: str = OUR_STANDARD
    also: tuple[str, ...] = ()
    accept: tuple[str, ...] = ()
    may_compute: bool = True
    wants_picture: bool = False

    @classmethod
    def of(
        cls, standard: str | None, also: str | Sequence[str], accept: str | Sequence[str], frozen: bool = False
    ) -> "Criteria":
        deciding = () if standard in (None, OUR_STANDARD) else standard_names(standard or "")
        if len(deciding) > 1:
            raise BadInput("one standard decides; report the others with --also")
        accepted = str(Acceptance.parse(accept))
        return cls((*deciding, OUR_STANDARD)[0], standard_names(also), (accepted,) * bool(accepted), not frozen)


@dataclass(frozen=True, repr=False)
class Verdict:
    """True where it passed. `diagnosis` is then empty; else its first line sums the failure up."""

    passed: bool
    metrics: dict[str, float]
    diagnosis: str = ""
    causes: tuple[str, ...] = ()
    standards: dict[str, bool | None] = field(default_factory=dict)
    accepted: str = ""
    picture: dict[str, Any] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        m = self.metrics
        figures = m and (
            f"max error {m['max_abs_error']:.3g} ({m['max_ulp_error']:.3g} ULP), RMS {m['rms_error']:.3g}, "
            f"cosine {m['cosine']:.7g}, {100 * m['budget_used']:.3g}% of the budget used; "
            f"the budget allows at most {m['max_allowed_error']:.2g}"
        )
        answers = {True: "passes", False: "fails", None: "has no rule"}
        notes = [f"accepting {self.accepted}"] * bool(self.accepted)
        notes += [f"{name} {answers[answer]}" for name, answer in self.standards.items()]
        head = "passed: " if self.passed else f"failed: {self.diagnosis}\n"
        return f"{head}{figures or ''}\n{'; '.join(notes)}".rstrip()


def judge_launch(
    call: Call,
    inputs: Sequence[Array],
    launch: Launch,
    golden: Iterable[Block],
    criteria: Criteria | None = None,
    program: Callable[[], Program | None] = lambda: None,
) -> Verdict:
    """`inputs` are those from before the launch. `program` gives the tiles, and is called only on a failure."""
    criteria = criteria or Criteria()
    if launch.out_of_bounds:
        return Verdict(False, {}, f"{launch.out_of_bounds}\n{describe_causes(['out of bounds'])}", ("out of bounds",))
    if mismatch := _type_mismatch(launch.outputs, call.outputs):
        return Verdict(False, {}, mismatch)
    accepted = Acceptance.parse([*call.spec.accept, *criteria.accept])
    names = [name for name in (criteria.standard, *criteria.also) if name != OUR_STANDARD]
    golden = joined(golden, call.outputs) if names else golden
    lenient = [Leniency(call, inputs, at, accepted) for at in range(len(call.outputs))]
    comparisons = [_comparison(actual, each) for actual, each in zip(launch.outputs, lenient, strict=True)]
    for block in golden:
        comparisons[block.output].add(block.start, block.values, block.slack)

    standards = under_standards(names, call, inputs, launch.outputs, golden, criteria) if names else {}
    values_pass = all(each.wrong is None for each in comparisons)
    faults: list[str] = []
    drawn: dict[str, Any] = {}
    if criteria.standard != OUR_STANDARD:
        standards[OUR_STANDARD] = values_pass
        if standards[criteria.standard] is None:
            raise Unsupported(f"the standard {criteria.standard} has no rule for {call.spec.name} in {call.dtype}")
        values_pass = bool(standards[criteria.standard])
        faults += [f"it does not meet the standard {criteria.standard}"] * (not values_pass)

    causes = ["input overwritten"] * bool(launch.changed_inputs) + ["varies"] * bool(launch.varied)
    faults += [f"the kernel changed its input {call.input_names[at]}" for at in launch.changed_inputs]
    faults += [f"{launch.varied:,} elements differ between launches"] * bool(launch.varied)
    for at, (comparison, unwritten) in enumerate(zip(comparisons, launch.unwritten, strict=True)):
        if unwritten is not None or (comparison.wrong is not None and not values_pass):
            tiled = program()
            evidence = Evidence(comparison, grid_of(tiled, at) if tiled else None, lenient[at], criteria.may_compute)
            text, found = _diagnose(evidence, unwritten)
            faults.append(f"output {at}: " * (len(comparisons) > 1) + text)
            causes += found
            if criteria.wants_picture and not drawn:
                drawn = picture(evidence, unwritten)
    return replace(_verdict(comparisons, faults, causes, standards, str(accepted)), picture=drawn)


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
    text, causes = ("", []) if comparison.wrong is None else _diagnose(Evidence(comparison), None)
    return _verdict([comparison], [text] * bool(text), causes, {}, "")


def _comparison(actual: Array, leniency: Leniency) -> Comparison:
    budget, problem = leniency.call.spec.budget, leniency.problem
    rule = Rule(problem.output, budget.signed_zero)
    narrows = problem.output.is_float and not problem.output.holds(problem.compute) and not leniency.accepted
    return Comparison(actual, rule, leniency, budget.second_look_cost(problem), watch_truncation=narrows)


def _diagnose(evidence: Evidence, unwritten: Array | None) -> tuple[str, list[str]]:
    actual, wrong = evidence.comparison.actual, evidence.comparison.wrong
    lines = [describe_unwritten(unwritten)] if unwritten is not None else []
    lines += [describe_misses(evidence)] if wrong is not None else []
    mask = wrong if unwritten is None else unwritten
    assert mask is not None
    what = ["never written"] if unwritten is not None else what_cause(evidence)
    return "\n".join(lines), [*what, *where_cause(mask.reshape(actual.shape), actual.itemsize, evidence.grid)]


def under_standards(
    names: Sequence[str],
    call: Call,
    inputs: Sequence[Array],
    actual: Sequence[Array],
    golden: Iterable[Block],
    criteria: Criteria,
) -> dict[str, bool | None]:
    """Each standard's answer on the values alone. `golden` has one block for each output."""
    hf32 = "hf32" in Acceptance.parse([*call.spec.accept, *criteria.accept]).switches

    @cache
    def benchmark() -> list[Array] | None:
        try:
            return open_backend("torch", "cpu").prepare(call, Tiling())([x.copy() for x in inputs], FIRST_POISON)
        except Unsupported:
            return None

    def outputs(block: Block) -> Outputs:
        def other() -> Array | None:
            made = benchmark()
            return None if made is None else made[block.output].reshape(-1)

        terms = call.spec.budget.second_look_cost(problem_of(call, call.arrays(inputs), block.output))
        return Outputs(actual[block.output].reshape(-1), block.values, other, call.spec.name, terms, hf32)

    each_output = list(map(outputs, golden))
    answers = {name: [apply_standard(name, each) for each in each_output] for name in names}
    return {name: False if False in own else None if None in own else True for name, own in answers.items()}


def _type_mismatch(outputs: Sequence[Array], wanted: Sequence[TensorType]) -> str | None:
    if len(outputs) != len(wanted):
        return f"there are {len(outputs)} outputs where {len(wanted)} are expected"
    for output, expected in zip(outputs, wanted, strict=True):
        found = TensorType(output.shape, dtype(output.dtype))
        if found != expected:
            what = "shape" if found.dtype is expected.dtype else "type"
            return f"wrong {what}: the output is {found} where {expected} is expected"
    return None


def _verdict(
    comparisons: Sequence[Comparison],
    faults: Sequence[str],
    causes: Sequence[str],
    standards: dict[str, bool | None],
    accepted: str,
) -> Verdict:
    totals = Totals()
    for comparison in comparisons:
        totals.add(comparison.totals)
    wrong = sum(int(np.count_nonzero(each.wrong)) for each in comparisons if each.wrong is not None)
    metrics = {"elements": sum(each.actual.size for each in comparisons), "wrong_elements": wrong} | totals.metrics()
    causes = tuple(dict.fromkeys(causes))
    diagnosis = "\n".join([*faults, describe_causes(causes)]) if faults else ""
    return Verdict(not faults, metrics, diagnosis, causes, standards, accepted)
