"""Running a user's kernel over an operator's cases, from a test of their own."""

import inspect
import sys
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from tileproof.backends.choose import backend_for, open_backend
from tileproof.errors import BadInput
from tileproof.run.entries import Entry, Origin
from tileproof.run.one_case import run_case
from tileproof.run.result import WENT_WRONG, Result, exit_code
from tileproof.run.runner import Runner
from tileproof.run.selection import select
from tileproof.run.settings import OPTIONS, Settings, load_settings
from tileproof.run.suites import draw_suite
from tileproof.scalars.dtypes import dtype, format_shape
from tileproof.spec.declared import python_function
from tileproof.spec.loading import with_kernel
from tileproof.spec.own_kernel import own_kernel
from tileproof.spec.spec import Spec

_FAILURES_SHOWN = 3


def assert_kernel(operator: str | Spec, kernel: Any, **options: Any) -> list[Result]:
    """Raises AssertionError unless a case passes and none goes wrong. `options` are those of `tileproof run`."""
    __tracebackhide__ = True
    for name in options.keys() - OPTIONS.keys():
        raise BadInput(f"there is no option {name!r}; give an attribute as attr={{{name!r}: ...}}")
    if isinstance(shape := options.get("shape"), tuple) and all(isinstance(size, int) for size in shape):
        options["shape"] = format_shape(shape)
    if isinstance(options.get("attr"), dict):
        options["attr"] = [f"{name}={value}" for name, value in options["attr"].items()]
    reference = kernel if isinstance(kernel, str) else _where_to_load(kernel)
    if reference and isinstance(operator, str):
        settings = load_settings({"jobs": 1, **options, "kernel": reference})
        with Runner(settings) as runner:
            entries = select([operator], settings.drawing)
            backend = runner.open(entries).backend
            results = list(runner.run_all(entries))
    else:
        backend, results = _run_here(with_kernel(operator, kernel), load_settings(options))
    if exit_code(results):
        raise AssertionError(f"on {backend}, {_account(results)}")
    return results


def _where_to_load(kernel: Any) -> str | None:
    """`FILE.py:NAME`, if a worker can find it there without running a script."""
    function = python_function(own_kernel(kernel).function)
    module = sys.modules.get(function.__module__) if inspect.isfunction(function) else None
    file = getattr(module, "__file__", None)
    if module is None or file is None or module.__name__ == "__main__" or not Path(file).is_file():
        return None
    return next((f"{file}:{name}" for name, value in vars(module).items() if value is kernel), None)


def _run_here(spec: Spec, settings: Settings) -> tuple[str, list[Result]]:
    settings = replace(settings, backend=settings.backend or backend_for({spec.own_kernel}))
    backend, origin = (
        open_backend(settings.backend, settings.device, settings.soc),
        Origin(spec.name, None, settings.drawing),
    )
    kinds = [dtype(name) for names in settings.drawing.dtype for name in names.split(",")]
    cases = {drawn.case.id: drawn.case for drawn in draw_suite(spec, kinds, settings.drawing)[0]}
    return backend.name, [
        run_case(Entry(name, spec.name, origin, case), backend, settings) for name, case in cases.items()
    ]


def _account(results: Iterable[Result]) -> str:
    every = list(results)
    wrong = [result for result in every if result.status in WENT_WRONG]
    shown = [f"{r.status.upper()} {r.case_id}\n{r.detail}" for r in (wrong or every)[:_FAILURES_SHOWN]]
    return "\n\n".join([f"{len(wrong)} of {len(every)} cases went wrong" if wrong else "no case ran", *shown])
