"""What a worker process does. A case travels as its origin and id, since a spec's functions can't be sent."""

import os
import platform
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cache, lru_cache
from importlib import metadata
from pathlib import Path
from typing import Any

from tileproof.backends.choose import devices_for, open_backend
from tileproof.run.entries import Entry, Origin, entries_of
from tileproof.run.loaded_files import LoadedFiles
from tileproof.run.one_case import at_once, criteria_of, run_case
from tileproof.run.result import LastResult, Platform, Result
from tileproof.run.settings import Settings
from tileproof.run.shrinking import Smaller
from tileproof.scalars.dtypes import FP32
from tileproof.scalars.stream import Stream
from tileproof.spec.case import make_case
from tileproof.spec.declared import python_function
from tileproof.spec.loading import catalogue, load_kernel
from tileproof.spec.neighbours import use_folder
from tileproof.spec.own_kernel import own_kernel
from tileproof.verdict.measure import Rule, measure
from tileproof.verdict.verdict import OUR_STANDARD

_PACKAGES = ("tileproof", "numpy", "torch", "torch-npu", "pypto")
_loading = threading.Lock()
_loaded_files = cache(LoadedFiles)


def warm_up() -> None:
    """What every worker would otherwise do for itself. It starts no thread and no device."""
    with suppress(Exception):  # the run's own process reports a broken catalogue
        catalogue()
    sample = Stream("warm").uniform(0, 1, 1, FP32)
    measure(sample, sample, None, Rule(FP32))


def devices(settings: Settings) -> list[str | None]:
    return devices_for(settings.backend, settings.device)


def open_platform(settings: Settings, log: Path | None = None, generates: bool = False) -> Platform:
    """From then on, all that the process prints goes to `log`."""
    backend = open_backend(settings.backend, settings.device, settings.soc)
    if generates:
        backend.load_compiler()
    criteria = criteria_of(settings)
    lowered = [f"; decided by {criteria.standard}"] * (criteria.standard != OUR_STANDARD)
    lowered += [f"; accepting {accepted}" for accepted in criteria.accept]
    if log:
        sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
        with log.open("ab") as file:
            os.dup2(file.fileno(), 1)
            os.dup2(file.fileno(), 2)
    versions = _versions() | backend.versions()
    return Platform(backend.name, backend.device, backend.soc.name, backend.description, versions, "".join(lowered))


@cache
def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package.replace("-", "_")] = metadata.version(package)
    return versions


def run(
    origin: Origin,
    case_id: str,
    settings: Settings,
    smaller: Smaller | None,
    dump: Path | None,
    in_turn: Callable[[Callable[[], Any]], Any] = at_once,
) -> Result | LastResult:
    backend = open_backend(settings.backend, settings.device, settings.soc)
    backend.take_thread()
    with _loading:
        watcher = _loaded_files(settings.golden)
        entry = _entry(origin, case_id)
    if smaller and entry.case:
        case = smaller.of(entry.case)
        entry = replace(entry, id=case.id, case=case)
    result = run_case(entry, backend, settings, dump, in_turn)
    with _loading:
        result = replace(result, files=watcher.new(result.kernel and (result.kernel, result.dtype)))
    return LastResult(result) if backend.needs_renewal else result


def _entry(origin: Origin, case_id: str) -> Entry:
    entry = entries_of(origin)[case_id]
    _use_folders(origin.file if origin.operator else None, origin.drawing.kernel)
    return entry


@lru_cache(1)
def _use_folders(file: Path | None, kernel: str | None) -> None:
    """A kernel or a reference may import its neighbours as it runs. This does nothing while the files are the same."""
    kernel_file = (kernel or "").rpartition(":")[0]
    for path in filter(None, [file, Path(kernel_file) if kernel_file.endswith(".py") else None]):
        use_folder(path.resolve().parent)


def kernel_state(kernel: Any) -> str | None:
    """A digest of a user's kernel and all that it refers to, if one can be taken."""
    from tileproof.golden.fingerprint import fingerprint

    with suppress(Exception):
        own = load_kernel(kernel) if isinstance(kernel, str) else own_kernel(kernel)
        return fingerprint(python_function(own.function))
    return None


def write_bug_report(origin: Origin, case_id: str, settings: Settings, smaller: Smaller, failure: str) -> str:
    from tileproof.run.bug_report import bug_report

    case = smaller.of(entries_of(origin)[case_id].its_case)
    backend = open_backend(settings.backend, settings.device, settings.soc)
    return bug_report(case, backend, failure, open_platform(settings).versions)


def mutate(origin: Origin, case_ids: list[str], settings: Settings) -> list[Any]:
    from tileproof.run.mutation import campaign, reference_faults

    suite = [entries_of(origin)[case_id].its_case for case_id in case_ids]
    call = suite[0].call
    if call.spec.own_kernel or not call.spec.kernel:
        return reference_faults.mutate_reference(suite, criteria_of(settings))
    every_case = (make_case(call.spec, call.dtype, each) for each in call.spec.samples(call.dtype))
    return campaign.mutate(suite, every_case, open_backend("sim", None, settings.soc).soc, criteria_of(settings))


def write_golden(origin: Origin, case_id: str, settings: Settings) -> int:
    from tileproof.run import goldens

    return goldens.write(_entry(origin, case_id), settings)


def check_golden(origin: Origin, case_id: str, settings: Settings) -> str | None:
    from tileproof.run import goldens

    return goldens.check(_entry(origin, case_id), settings)
