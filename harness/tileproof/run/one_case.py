"""The one function that takes a case to its result."""

import inspect
import json
import re
import textwrap
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from tileproof.backends.base import Backend, Kernel, Launch, differing, launch
from tileproof.errors import BadInput, GoldenError, TileproofError, Unsupported, first_line
from tileproof.golden.compute import Block, compute_golden, rounded
from tileproof.kernel.program import Program
from tileproof.run.entries import Entry, Origin
from tileproof.run.known_failures import as_expected
from tileproof.run.result import WENT_WRONG, Result
from tileproof.run.settings import Settings, command_line
from tileproof.scalars.dtypes import Array
from tileproof.spec.case import Case
from tileproof.spec.declared import python_function
from tileproof.verdict.verdict import Criteria, Verdict, judge_launch

# How torch says it, on the CPU and on a device.
_OUT_OF_MEMORY = re.compile("can't allocate memory|(NPU|CUDA) out of memory")


def at_once(launch: Callable[[], Any]) -> Any:
    return launch()


def run_case(
    entry: Entry,
    backend: Backend,
    settings: Settings,
    dump: Path | None = None,
    in_turn: Callable[[Callable[[], Any]], Any] = at_once,
) -> Result:
    """All that uses the device goes through `in_turn`. Running out of memory is left to the caller."""
    if settled := entry.without_running(settings):
        return settled
    assert entry.case is not None
    start = time.perf_counter()
    may_be_expected = True
    try:
        result = _run(entry, entry.case, backend, settings, dump, in_turn)
    except Unsupported as error:
        place = f"{entry.source}: " * bool(entry.source and entry.origin.operator is None)
        result, may_be_expected = entry.result("unsupported", f"{place}{error}"), False
    except (Exception, SystemExit) as error:
        if isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(str(error)):
            raise MemoryError(str(error).partition("\n")[0]) from None
        # BadInput is a mistake in the spec or the case, and no outside cause excuses that.
        may_be_expected = not isinstance(error, BadInput)
        result = entry.result("error", str(error))
        if not isinstance(error, TileproofError):
            result = replace(result, reason=first_line(error), detail=traceback.format_exc())
    if may_be_expected and (found := entry.case.expected_failure(backend.name, backend.device)):
        result = as_expected(result, found[0].reason, sure=found[1])
    if result.status in WENT_WRONG:
        evidence = json.loads(result.evidence or "{}") | {"source": _source(entry.case, backend)}
        result = replace(result, evidence=json.dumps(evidence))
    return replace(result, seconds=time.perf_counter() - start)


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
    may_change_inputs: bool = True,
) -> Verdict:
    """Launches the kernel `repeat` times, and once more after a failure, to see whether it varies."""
    call, first = case.call, launch(kernel, inputs, may_change_inputs)
    if first.changed_inputs:
        inputs = case.draw_inputs()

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
    entry: Entry,
    case: Case,
    backend: Backend,
    settings: Settings,
    dump: Path | None,
    in_turn: Callable[[Callable[[], Any]], Any],
) -> Result:
    if entry.check:
        entry.check()
    call, prepared = case.call, backend.prepare(case.call, case.tiling)
    inputs = case.draw_inputs()
    call.validate(inputs)
    try:
        stored = _stored_golden(entry, case, inputs, settings)
    except GoldenError as error:
        return replace(entry.result("error", str(error)), golden="unusable")

    def kernel(arrays: Sequence[Array], poison: int) -> list[Array]:
        return call.only_valid(call.arrays(inputs), in_turn(partial(prepared, arrays, poison)))

    program = partial(backend.program, call, case.tiling)
    criteria = replace(criteria_of(settings), wants_picture=True, soc=backend.soc)
    verdict = judge_kernel(
        case, kernel, inputs, stored, criteria, program, settings.repeat, dump, backend.may_change_inputs
    )
    timing = {}
    if settings.measure and verdict.passed:
        timing = in_turn(partial(backend.measure, call, case.tiling, prepared, inputs))
    return replace(
        entry.result(verdict.status, verdict.diagnosis),
        metrics=verdict.metrics | timing,
        golden="stored" if stored else "computed",
        cause=", ".join(verdict.causes),
        accepted=verdict.accepted,
        standards=verdict.standards,
        evidence=json.dumps(verdict.picture) if verdict.picture else "",
    )


def _source(case: Case, backend: Backend) -> str:
    """The user's kernel, the spec's torch form, or the PyPTO source of the tile program."""
    spec = case.call.spec
    with suppress(TileproofError, OSError, TypeError):
        if spec.own_kernel or backend.name == "torch":
            function: Any = python_function(spec.own_kernel.function) if spec.own_kernel else spec.torch
            return textwrap.dedent(inspect.getsource(function))
        from tileproof.backends.pypto.source import generate

        return generate(case.call, backend.soc, case.tiling).source
    return ""


def _stored_golden(entry: Entry, case: Case, inputs: Sequence[Array], settings: Settings) -> list[Block] | None:
    if not settings.frozen and not (settings.golden / case.call.spec.name).is_dir():
        return None
    from tileproof.golden.store import Store, Unusable  # pydantic is slow to load, so only where there are goldens

    try:
        return Store(settings.golden).load(case, inputs)
    except Unusable as error:
        if settings.frozen:
            raise GoldenError(f"{error}; mend it with: {regen_command(entry.origin, settings)}") from None
        return None
