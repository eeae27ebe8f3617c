"""Running a user's kernel over an operator's cases, from a test of their own."""

import inspect
import sys
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

from tileproof.backends.choose import backend_for, open_backend
from tileproof.errors import BadInput
from tileproof.process_state import usual_arithmetic
from tileproof.run.entries import Origin, entries_of
from tileproof.run.jobs import kernel_state, open_platform
from tileproof.run.known_failures import excused, read_known_failures
from tileproof.run.one_case import run_case
from tileproof.run.result import WENT_WRONG, Result, exit_code
from tileproof.run.runner import Runner
from tileproof.run.selection import select
from tileproof.run.settings import OPTIONS, Drawing, load_settings
from tileproof.run.targets import origins_of
from tileproof.scalars.dtypes import format_shape
from tileproof.spec.declared import python_function
from tileproof.spec.loading import with_kernel
from tileproof.spec.own_kernel import own_kernel
from tileproof.spec.spec import Spec

Ran: TypeAlias = tuple[str, list[Result]]
_FAILURES_SHOWN = 3
_OF_WHOLE_RUNS = {"shard", "resume", "last_failed", "baseline", "report", "kernel"}
_OF_WORKERS = {"timeout", "time_limit", "jobs"}


def assert_kernel(operator: str | Spec, kernel: Any, **options: Any) -> list[Result]:
    """Raises AssertionError unless a case passes and none goes wrong. `options` are those of `tileproof run`."""
    __tracebackhide__ = True
    for name in options.keys() - OPTIONS.keys():
        raise BadInput(f"there is no option {name!r}; give an attribute as attr={{{name!r}: ...}}")
    if isinstance(shape := options.get("shape"), tuple) and all(isinstance(size, int) for size in shape):
        options["shape"] = format_shape(shape)
    if isinstance(options.get("attr"), dict):
        options["attr"] = [f"{name}={value}" for name, value in options["attr"].items()]
    for name in options.keys() & _OF_WHOLE_RUNS:
        raise BadInput(f"assert_kernel records no run, so it does not take {name}")
    reference = kernel if isinstance(kernel, str) else _where_to_load(kernel)
    with usual_arithmetic() as theirs:  # A worker would not have those settings.
        is_isolated = reference and isinstance(operator, str) and not theirs
        ran = _run_isolated(str(operator), kernel, str(reference), options) if is_isolated else None
        backend, results = ran or _run_here(_spec(operator, kernel, theirs), options)
    if exit_code(results):
        raise AssertionError(f"on {backend}, {_account(results)}")
    return results


def _spec(operator: str | Spec, kernel: Any, state: dict[str, Any]) -> Spec:
    if isinstance(operator, str) and operator.isidentifier() and not Path(operator).exists():
        operator = origins_of(operator, Drawing(kernel="given"), load_settings({}).project_targets)[0].spec()
    spec = with_kernel(operator, kernel)
    assert spec.own_kernel
    return replace(spec, own_kernel=replace(spec.own_kernel, state=spec.own_kernel.state | state))


def _where_to_load(kernel: Any) -> str | None:
    """`FILE.py:NAME`, if a worker can find it there without running a script."""
    function = python_function(own_kernel(kernel).function)
    module = sys.modules.get(function.__module__) if inspect.isfunction(function) else None
    file = getattr(module, "__file__", None)
    if module is None or file is None or module.__name__ == "__main__" or not Path(file).is_file():
        return None
    return next((f"{file}:{name}" for name, value in vars(module).items() if value is kernel), None)


def _run_isolated(operator: str, kernel: Any, reference: str, options: dict[str, Any]) -> Ran | None:
    """None if a worker would get another kernel than the caller holds, as after a monkeypatch."""
    settings = load_settings({"jobs": 1, **options, "kernel": reference})
    with Runner(settings) as runner:
        if not isinstance(kernel, str) and runner.call("kernel_state", reference) != (
            kernel_state(kernel) or "unknown"
        ):
            return None
        entries = select([operator], settings.drawing, project=settings.project_targets)
        return runner.open(entries).backend, list(runner.run_all(entries))


def _run_here(spec: Spec, options: dict[str, Any]) -> Ran:
    for name in options.keys() & _OF_WORKERS:
        raise BadInput(f"{name} needs a worker, which can't load this kernel; name it as FILE.py:NAME")
    settings = load_settings(options)
    settings = replace(settings, backend=settings.backend or backend_for({spec.own_kernel}))
    backend, platform = open_backend(settings.backend, settings.device, settings.soc), open_platform(settings)
    entries = entries_of(Origin(spec.name, None, settings.drawing), spec).values()
    known = read_known_failures(settings.known_failures)
    return backend.name, [excused(run_case(entry, backend, settings), known, platform) for entry in entries]


def _account(results: Iterable[Result]) -> str:
    every = list(results)
    wrong = [result for result in every if result.status in WENT_WRONG]
    shown = [f"{r.status.upper()} {r.case_id}\n{r.detail}" for r in (wrong or every)[:_FAILURES_SHOWN]]
    head = "no case was conclusive" if any(result.status == "inconclusive" for result in every) else "no case ran"
    return "\n\n".join([f"{len(wrong)} of {len(every)} cases went wrong" if wrong else head, *shown])
