"""The one function that takes a case to its result."""

import json
import re
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from tileproof.backends.base import Kernel
from tileproof.errors import BadInput, GoldenError, TileproofError, Unsupported, first_line
from tileproof.golden.compute import Block, compute_golden, rounded
from tileproof.implementations.base import Implementation
from tileproof.implementations.registry import implementation_of
from tileproof.kernel.program import Program
from tileproof.readers.entry import Entry, Origin
from tileproof.result import FAILING, Result
from tileproof.run.context import Context
from tileproof.run.launching import differing, launch
from tileproof.scalars.dtypes import Array
from tileproof.settings import Settings, command_line
from tileproof.spec.case import Case
from tileproof.verdict.launch import Launch
from tileproof.verdict.verdict import Criteria, Verdict, judge_launch
from tileproof.workers.fork import flush_output
from tileproof.workers.serving import in_turn

# torch reports a lack of memory with these words, on the CPU and on a device.
_OUT_OF_MEMORY = re.compile("can't allocate memory|(NPU|CUDA) out of memory")


def run_case(entry: Entry, context: Context, dump: Path | None = None) -> Result:
    """Runs one case and returns its result. MemoryError is raised, since another case may have used the memory."""
    if why_not := entry.why_not_run(context.settings.max_elements):
        return context.result(entry, *why_not)
    case, backend, start = entry.valid_case, context.backend, time.perf_counter()
    implementation = implementation_of(case.call.spec, backend.name)
    measured: dict[str, Any] = {}
    reason, evidence, may_be_expected = "", {}, True
    try:
        verdict, measured = _run(entry, implementation, context, dump)
        status, detail, evidence = verdict.status, verdict.diagnosis, verdict.picture
    except Unsupported as error:
        status, detail, may_be_expected = "unsupported", str(error), False
        detail = f"{entry.source}: {detail}" if entry.source and entry.origin.operator is None else detail
    except GoldenError as error:
        status, detail, measured = "error", str(error), {"golden": "unusable"}
    except (Exception, SystemExit) as error:
        if isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(str(error)):
            raise MemoryError(str(error).partition("\n")[0]) from None
        # BadInput is a mistake in the spec or the case, so it can't be an expected failure.
        status, detail, may_be_expected = "error", str(error), not isinstance(error, BadInput)
        if not isinstance(error, TileproofError):
            reason, detail = first_line(error), traceback.format_exc()
    if status in FAILING:
        flush_output()
        with suppress(TileproofError):
            evidence = evidence | {"source": implementation.source(case.call, case.tiling, backend)}
    expected = case.expected_failure(backend.name, backend.device) if may_be_expected else None
    measured |= {"evidence": json.dumps(evidence) if evidence else "", "seconds": time.perf_counter() - start}
    return context.result(entry, status, detail, reason, expected, **measured)


def regen_command(origin: Origin, settings: Settings) -> str:
    return " ".join(["tileproof golden regen", origin.arguments, *command_line(settings, ("golden", "max_elements"))])


def judge_kernel(
    case: Case,
    kernel: Kernel,
    inputs: Sequence[Array],
    stored: Sequence[Block] | None,
    criteria: Criteria,
    program: Callable[[], Program | None],
    repeat: int = 1,
    dump: Path | None = None,
    may_change_inputs: bool = True,
) -> Verdict:
    """Returns the verdict on `repeat` launches of the kernel. A failure gets a second launch, to see if it varies."""
    call, first = case.call, launch(kernel, inputs, may_change_inputs)
    if first.changed_inputs:
        inputs = case.generate_inputs()

    def judged(launched: Launch) -> Verdict:
        return judge_launch(call, inputs, launched, stored, criteria, program)

    verdict, shown = judged(first), first
    for _ in range(max(repeat - 1, verdict.status == "failed")):
        again = launch(kernel, [array.copy() for array in inputs] if may_change_inputs else inputs, may_change_inputs)
        if verdict.passed and (again.out_of_bounds or again.changed_inputs):
            verdict, shown = judged(again), again
            break
        if varied := differing(first, again):
            # A kernel may vary where any of several results is right, and then each launch must be right.
            shown = first if not verdict.passed else again
            verdict = judged(replace(shown, varied=0 if call.spec.budget.may_vary and verdict.passed else varied))
            if not verdict.passed:
                break
    if dump:
        from tileproof.golden.export import export_case

        expected = rounded(stored or compute_golden(call, inputs, budgeted=False), call.outputs)
        export_case(dump, case, inputs, {"expected": expected, "actual": shown.outputs}, "npy")
    return verdict


def _run(
    entry: Entry, implementation: Implementation, context: Context, dump: Path | None
) -> tuple[Verdict, dict[str, Any]]:
    """Runs the case. Returns the verdict, and the keyword arguments for its Result."""
    case, backend, settings = entry.valid_case, context.backend, context.settings
    if entry.check:
        entry.check()
    call, prepared = case.call, implementation.prepare(case.call, case.tiling, backend)
    inputs = case.generate_inputs()
    call.validate(inputs)
    stored = _stored_golden(entry, inputs, settings)

    def kernel(arrays: Sequence[Array], poison: int) -> list[Array]:
        return call.only_valid(call.arrays(inputs), in_turn(partial(prepared, arrays, poison)))

    program = partial(implementation.program, call, case.tiling, backend)
    verdict = judge_kernel(
        case, kernel, inputs, stored, context.criteria, program, settings.repeat, dump, backend.may_change_inputs
    )
    is_timed = settings.measure and verdict.passed
    return verdict, {
        "metrics": verdict.metrics
        | (in_turn(partial(implementation.measure, case, backend, prepared, inputs)) if is_timed else {}),
        "golden": "stored" if stored else "computed",
        "cause": ", ".join(verdict.causes),
        "accepted": verdict.accepted,
        "standards": verdict.standards,
    }


def _stored_golden(entry: Entry, inputs: Sequence[Array], settings: Settings) -> list[Block] | None:
    case = entry.valid_case
    if not settings.frozen and not (settings.golden / case.call.spec.name).is_dir():
        return None
    from tileproof.golden.store import Store, Unusable  # It is imported late, since pydantic loads slowly.

    try:
        return Store(settings.golden).load(case, inputs)
    except Unusable as error:
        if settings.frozen:
            raise GoldenError(f"{error}; fix it with: {regen_command(entry.origin, settings)}") from None
        return None
