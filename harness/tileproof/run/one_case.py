"""The one function that takes a case to its result."""

import time
import traceback
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from tileproof.backends.base import Backend, Kernel, Launch, differing, launch
from tileproof.errors import BadInput, GoldenError, TileproofError, Unsupported, first_line
from tileproof.golden.compute import Block, compute_golden, rounded
from tileproof.golden.export import export_case
from tileproof.golden.store import Store, Unusable
from tileproof.kernel.program import Program
from tileproof.run.result import WENT_WRONG, Result
from tileproof.run.selection import Entry, Origin
from tileproof.run.settings import Settings, command_line
from tileproof.scalars.dtypes import Array
from tileproof.spec.case import Case
from tileproof.verdict.verdict import Criteria, Verdict, judge_launch


def run_case(entry: Entry, backend: Backend, settings: Settings, dump: Path | None = None) -> Result:
    if settled := without_running(entry, settings):
        return settled
    assert entry.case is not None
    start = time.perf_counter()
    may_be_expected = True
    try:
        result = _run(entry, entry.case, backend, settings, dump)
    except Unsupported as error:
        result, may_be_expected = result_of(entry, "unsupported", str(error)), False
    except TileproofError as error:
        # BadInput is a mistake in the spec or the case, and no outside cause excuses that.
        result, may_be_expected = result_of(entry, "error", str(error)), not isinstance(error, BadInput)
    except Exception as error:
        result = replace(result_of(entry, "error", first_line(error)), detail=traceback.format_exc())
    if may_be_expected and (found := entry.case.expected_failure(backend.name, backend.device)):
        known, sure = found
        if result.status == "passed" and sure:
            reason = f"it passes now, so remove its expected failure: {known.reason}"
            result = replace(result, status="failed", reason=reason, detail=reason)
        elif result.status in WENT_WRONG and result.golden != "unusable":
            result = replace(result, status="xfailed", reason=known.reason)
    return replace(result, seconds=time.perf_counter() - start)


def without_running(entry: Entry, settings: Settings) -> Result | None:
    """The result of an entry that is no case, or whose case is too large."""
    if entry.case is None:
        return result_of(entry, entry.status, entry.reason)
    if entry.case.largest_tensor > settings.max_elements:
        size = f"its largest tensor has {entry.case.largest_tensor:,} elements"
        return result_of(entry, "skipped", f"over --max-elements ({settings.max_elements:,}): {size}")
    return None


def result_of(entry: Entry, status: str, detail: str = "") -> Result:
    kind = entry.case.call.dtype.name if entry.case else ""
    return Result(entry.id, entry.operator, kind, status, detail.partition("\n")[0], detail, entry.source)


def regen_command(origin: Origin, settings: Settings) -> str:
    return " ".join(["tileproof golden regen", origin.arguments, *command_line(settings, ("golden", "max_elements"))])


def criteria_of(settings: Settings) -> Criteria:
    return Criteria.of(settings.standard, settings.also, settings.accept, settings.frozen)


def judge_kernel(
    case: Case,
    kernel: Kernel,
    inputs: Sequence[Array],
    stored: Sequence[Block] | None,
    criteria: Criteria,
    program: Callable[[], Program | None],
    repeat: int = 1,
    dump: Path | None = None,
) -> Verdict:
    """Launches the kernel `repeat` times, and once more after a failure, to see whether it varies."""
    call, first = case.call, launch(kernel, inputs)
    if first.changed_inputs:
        inputs = case.draw_inputs()

    def judged(launched: Launch) -> Verdict:
        return judge_launch(call, inputs, launched, stored or compute_golden(call, inputs), criteria, program)

    verdict, shown = judged(first), first
    for _ in range(max(repeat - 1, not verdict.passed)):
        again = launch(kernel, [array.copy() for array in inputs])
        if varied := differing(first, again):
            # A kernel may vary where any of several results is right, and then each launch must be right.
            shown = first if not verdict.passed else again
            verdict = judged(replace(shown, varied=0 if call.spec.budget.may_vary and verdict.passed else varied))
            if not verdict.passed:
                break
    if dump:
        expected = rounded(stored or compute_golden(call, inputs), call.outputs)
        export_case(dump, case, inputs, {"expected": expected, "actual": shown.outputs}, "npy")
    return verdict


def _run(entry: Entry, case: Case, backend: Backend, settings: Settings, dump: Path | None) -> Result:
    if entry.check:
        entry.check()
    kernel = backend.prepare(case.call, case.tiling)
    inputs = case.draw_inputs()
    case.call.validate(inputs)
    try:
        stored = _stored_golden(entry, case, inputs, settings)
    except GoldenError as error:
        return replace(result_of(entry, "error", str(error)), golden="unusable")
    program = partial(backend.program, case.call, case.tiling)
    verdict = judge_kernel(case, kernel, inputs, stored, criteria_of(settings), program, settings.repeat, dump)
    return replace(
        result_of(entry, "passed" if verdict.passed else "failed", verdict.diagnosis),
        metrics=verdict.metrics,
        golden="stored" if stored else "computed",
        cause=", ".join(verdict.causes),
        accepted=verdict.accepted,
        standards=verdict.standards,
    )


def _stored_golden(entry: Entry, case: Case, inputs: Sequence[Array], settings: Settings) -> list[Block] | None:
    try:
        return Store(settings.golden).load(case, inputs)
    except Unusable as error:
        if settings.frozen:
            raise GoldenError(f"{error}; mend it with: {regen_command(entry.origin, settings)}") from None
        return None
