"""`assert_kernel`, which runs a user's kernel on an operator's cases from inside the user's test."""

import inspect
import shutil
import sys
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from tileproof.api.plain_references import name_of
from tileproof.api.saved_suite import NotSaveable, save_suite
from tileproof.errors import BadInput
from tileproof.golden.fingerprint import fingerprint
from tileproof.implementations.declared import python_function
from tileproof.process_state import usual_arithmetic
from tileproof.readers.entry import Origin
from tileproof.readers.locating import origins_of
from tileproof.readers.reading import entries_of
from tileproof.readers.specs import dtypes_of
from tileproof.report.recall import Recalled
from tileproof.result import FAILING, Result, new_run_id, tally
from tileproof.run.runner import InThisProcess
from tileproof.scalars.dtypes import format_shape
from tileproof.session import Session
from tileproof.settings import OPTIONS, CaseOptions, load_settings
from tileproof.spec import named_sizes
from tileproof.spec.loading import load_kernel, with_kernel
from tileproof.spec.spec import Spec
from tileproof.spec.user_kernel import UserKernel, user_kernel

_FAILURES_SHOWN = 3
_OF_WHOLE_RUNS = {"shard", "resume", "last_failed", "baseline", "report", "kernel"}
_OF_WORKERS = {"timeout", "time_limit", "jobs"}
_OF_INPUTS = ("inputs", "sizes", "fixed")
# It is hidden, so that neither pytest nor a folder target collects the spec files in it.
_SAVED_SUITES = ".assert_kernel"


def assert_kernel(operator: str | Spec | Callable[..., Any], kernel: Any, **options: Any) -> list[Result]:
    """Runs the kernel on the operator's cases, and returns the results. `options` are those of `tileproof run`.

    The operator is a name, a spec, or a torch reference with `inputs=`. Raises AssertionError if a case fails, or if
    none passes.
    """
    __tracebackhide__ = True
    described = {name: options.pop(name) for name in _OF_INPUTS if name in options}
    if callable(operator) != ("inputs" in described) or (described and not callable(operator)):
        raise BadInput(
            "give either a reference function with `inputs=`, or an operator without inputs, sizes and fixed"
        )
    # These are the arguments that a worker must import.
    functions = {"kernel": kernel, "backward_kernel": options.pop("backward_kernel", None)}
    if callable(options.get("backward")):
        functions["backward_kernel"] = options["backward"]
    options = _as_options(options | ({"backward": True} if functions["backward_kernel"] else {}))
    if callable(operator):
        described |= {
            "name": name_of(operator),
            "dtypes": [each.name for each in dtypes_of(load_settings(options).case_options)],
        }
        functions |= {
            "reference": operator,
            "inputs": described.pop("inputs") if callable(described["inputs"]) else None,
        }
    functions = {name: each for name, each in functions.items() if each is not None}
    with usual_arithmetic() as arithmetic, ExitStack() as stack:
        # A worker would lack the caller's settings of arithmetic.
        session = (
            None
            if arithmetic or isinstance(operator, Spec)
            else _in_workers(stack, operator, functions, described, options)
        )
        if session is None:
            if name := min(options.keys() & _OF_WORKERS, default=None):
                raise BadInput(f"{name} needs a worker, which can't load this kernel; name it as FILE.py:NAME")
            spec, session = (
                _spec(operator, functions, described, arithmetic),
                Session(Recalled(load_settings(options)), None),
            )
            session.runner = InThisProcess(session.settings)
            session.select(list(entries_of(Origin(spec.name, None, session.settings.case_options, spec)).values()))
        if callable(operator):
            print(*(f"tileproof: {note}".replace("; ", "\n  ") for note in session.notes), sep="\n")
        backend, results = session.open().platform.backend, list(session.run_all())
        report = f"\n\nreport: {session.finish()[1]}" if session.run_id and session.exit_code else ""
    if session.exit_code:
        raise AssertionError(f"on {backend}, {_account(session.in_order())}{report}")
    if callable(operator):
        print(f"tileproof: {tally(Counter(result.status for result in results))} on {backend}")
    return results


def _as_options(options: dict[str, Any]) -> dict[str, Any]:
    """Returns the keyword arguments as the command line would give them."""
    if name := min(options.keys() - OPTIONS.keys(), default=None):
        advice = f"give an attribute as attr={{{name!r}: ...}}"
        if name in ("rtol", "atol"):
            advice = f"the budget comes from the reference; to allow more, pass accept='{name}={options[name]}'"
        raise BadInput(f"there is no option {name!r}; {advice}")
    if name := min(options.keys() & _OF_WHOLE_RUNS, default=None):
        raise BadInput(f"assert_kernel records no run, so it does not take {name}")
    if isinstance(shape := options.get("shape"), tuple) and all(isinstance(size, int) for size in shape):
        options["shape"] = format_shape(shape)
    if isinstance(options.get("attr"), dict):
        options["attr"] = [f"{name}={value}" for name, value in options["attr"].items()]
    return options


def _in_workers(
    stack: ExitStack, operator: Any, functions: dict[str, Any], described: dict[str, Any], options: dict[str, Any]
) -> Session | None:
    """Returns a session whose workers load the functions, or None if a fresh import would not give the same ones."""
    places = {name: each if isinstance(each, str) else _where_to_load(each) for name, each in functions.items()}
    if not all(places.values()):
        return None
    options, run_id = {"jobs": 1, **options}, new_run_id() if callable(operator) else None
    if run_id:
        folder = load_settings(options).report / _SAVED_SUITES / run_id
        try:
            file = save_suite(folder, places, described)
        except (NotSaveable, OSError):
            return None
        stack.callback(_remove_unless_reported, folder)
        options |= {"targets": [str(file)], "report": folder}
    else:
        options |= {"targets": [operator], **places}
    session = stack.enter_context(Session(Recalled(load_settings(options)), run_id))
    worker = session.runner.pool.first_worker
    given = (name for name in functions if places[name] is not functions[name])
    if not all(
        worker.call(partial(_digest_of, places[name])) == (_digest_of(functions[name]) or "unknown") for name in given
    ):
        return None
    worker.retire()  # A worker must open its device before it loads a kernel.
    session.select()
    return session


def _remove_unless_reported(folder: Path) -> None:
    if not any(folder.glob("*/results.parquet")):
        shutil.rmtree(folder)
        for parent in folder.parents[:2]:
            with suppress(OSError):  # It may hold other runs.
                parent.rmdir()


def _spec(operator: Any, functions: dict[str, Any], described: dict[str, Any], state: dict[str, Any]) -> Spec:
    if callable(operator):
        operator = named_sizes.operator(
            reference=operator, **described | {name: each for name, each in functions.items() if name == "inputs"}
        )
    elif isinstance(operator, str) and operator.isidentifier() and not Path(operator).exists():
        operator = origins_of(operator, CaseOptions(kernel="given"), load_settings({}).project_targets)[0].spec()
    spec, backward = with_kernel(operator, functions["kernel"]), functions.get("backward_kernel")
    assert spec.user_kernel
    backward = load_kernel(backward) if isinstance(backward, str) else backward or spec.backward_kernel
    return replace(
        spec, user_kernel=replace(spec.user_kernel, state=spec.user_kernel.state | state), backward_kernel=backward
    )


def _where_to_load(kernel: Any) -> str:
    """Returns the `FILE.py:NAME` from which a worker can import the function, or "" if there is no such place."""
    function = _code_of(user_kernel(kernel))
    module = sys.modules.get(function.__module__) if inspect.isfunction(function) or inspect.isclass(function) else None
    file = getattr(module, "__file__", None)
    if module is None or file is None or module.__name__ == "__main__" or not Path(file).is_file():
        return ""
    return next((f"{file}:{name}" for name, value in vars(module).items() if value is kernel), "")


def _digest_of(kernel: Any) -> str | None:
    """Returns a hash of the kernel's code and of all that it refers to, or None if it can't be hashed."""
    with suppress(Exception):
        found = load_kernel(kernel) if isinstance(kernel, str) else user_kernel(kernel)
        return fingerprint(_code_of(found))
    return None


def _code_of(kernel: UserKernel) -> Any:
    """Returns the Python function behind a kernel, or the class of an autograd.Function."""
    owner = getattr(kernel.function, "__self__", None)
    return owner if inspect.isclass(owner) else python_function(kernel.function)


def _account(results: list[Result]) -> str:
    failed = [result for result in results if result.status in FAILING]
    shown = [f"{r.status.upper()} {r.case_id}\n{r.account}" for r in (failed or results)[:_FAILURES_SHOWN]]
    head = "no case was conclusive" if any(result.status == "inconclusive" for result in results) else "no case ran"
    return "\n\n".join([f"{len(failed)} of {len(results)} cases failed" if failed else head, *shown])
