"""`assert_kernel`, which runs a user's kernel on an operator's cases from inside the user's test."""

import inspect
import sys
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from tileproof.errors import BadInput
from tileproof.golden.fingerprint import fingerprint
from tileproof.implementations.declared import python_function
from tileproof.process_state import usual_arithmetic
from tileproof.readers.entry import Origin
from tileproof.readers.locating import origins_of
from tileproof.readers.reading import entries_of
from tileproof.report.recall import Recalled
from tileproof.result import FAILING, Result
from tileproof.run.runner import InThisProcess
from tileproof.scalars.dtypes import format_shape
from tileproof.session import Session
from tileproof.settings import OPTIONS, CaseOptions, load_settings
from tileproof.spec.loading import load_kernel, with_kernel
from tileproof.spec.spec import Spec
from tileproof.spec.user_kernel import user_kernel

_FAILURES_SHOWN = 3
_OF_WHOLE_RUNS = {"shard", "resume", "last_failed", "baseline", "report", "kernel"}
_OF_WORKERS = {"timeout", "time_limit", "jobs"}


def assert_kernel(operator: str | Spec, kernel: Any, **options: Any) -> list[Result]:
    """Runs the kernel on the operator's cases, and returns the results. `options` are those of `tileproof run`.

    Raises AssertionError if a case fails, or if none passes.
    """
    __tracebackhide__ = True
    if name := min(options.keys() - OPTIONS.keys(), default=None):
        raise BadInput(f"there is no option {name!r}; give an attribute as attr={{{name!r}: ...}}")
    if isinstance(shape := options.get("shape"), tuple) and all(isinstance(size, int) for size in shape):
        options["shape"] = format_shape(shape)
    if isinstance(options.get("attr"), dict):
        options["attr"] = [f"{name}={value}" for name, value in options["attr"].items()]
    if name := min(options.keys() & _OF_WHOLE_RUNS, default=None):
        raise BadInput(f"assert_kernel records no run, so it does not take {name}")
    place = kernel if isinstance(kernel, str) else _where_to_load(kernel)
    with usual_arithmetic() as arithmetic, ExitStack() as sessions:
        # A worker would lack the caller's settings of arithmetic, and any patch to the kernel's module.
        is_isolated = bool(place and isinstance(operator, str) and not arithmetic)
        if is_isolated:
            settings = load_settings({"jobs": 1, **options, "kernel": place, "targets": [operator]})
            session = sessions.enter_context(Session(Recalled(settings), None))
            worker = session.runner.pool.first_worker
            if place is not kernel:
                is_isolated = worker.call(partial(_digest_of, place)) == (_digest_of(kernel) or "unknown")
            worker.retire()  # A worker must open its device before it loads a kernel.
        if is_isolated:
            session.select()
        else:
            if name := min(options.keys() & _OF_WORKERS, default=None):
                raise BadInput(f"{name} needs a worker, which can't load this kernel; name it as FILE.py:NAME")
            spec, session = _spec(operator, kernel, arithmetic), Session(Recalled(load_settings(options)), None)
            session.runner = InThisProcess(session.settings)
            session.select(list(entries_of(Origin(spec.name, None, session.settings.case_options, spec)).values()))
        backend, results = session.open().platform.backend, list(session.run_all())
    if session.exit_code:
        raise AssertionError(f"on {backend}, {_account(results)}")
    return results


def _spec(operator: str | Spec, kernel: Any, state: dict[str, Any]) -> Spec:
    if isinstance(operator, str) and operator.isidentifier() and not Path(operator).exists():
        operator = origins_of(operator, CaseOptions(kernel="given"), load_settings({}).project_targets)[0].spec()
    spec = with_kernel(operator, kernel)
    assert spec.user_kernel
    return replace(spec, user_kernel=replace(spec.user_kernel, state=spec.user_kernel.state | state))


def _where_to_load(kernel: Any) -> str | None:
    """Returns the `FILE.py:NAME` from which a worker can import the kernel, or None if there is no such place."""
    function = python_function(user_kernel(kernel).function)
    module = sys.modules.get(function.__module__) if inspect.isfunction(function) else None
    file = getattr(module, "__file__", None)
    if module is None or file is None or module.__name__ == "__main__" or not Path(file).is_file():
        return None
    return next((f"{file}:{name}" for name, value in vars(module).items() if value is kernel), None)


def _digest_of(kernel: Any) -> str | None:
    """Returns a hash of the kernel's code and of all that it refers to, or None if it can't be hashed."""
    with suppress(Exception):
        found = load_kernel(kernel) if isinstance(kernel, str) else user_kernel(kernel)
        return fingerprint(python_function(found.function))
    return None


def _account(results: list[Result]) -> str:
    failed = [result for result in results if result.status in FAILING]
    shown = [f"{r.status.upper()} {r.case_id}\n{r.detail}" for r in (failed or results)[:_FAILURES_SHOWN]]
    head = "no case was conclusive" if any(result.status == "inconclusive" for result in results) else "no case ran"
    return "\n\n".join([f"{len(failed)} of {len(results)} cases failed" if failed else head, *shown])
