"""What a worker process does. A case travels as its origin and id, since a spec's functions can't be sent."""

import platform
from contextlib import suppress
from dataclasses import replace
from importlib import metadata
from pathlib import Path

from tileproof.backends.choose import open_backend
from tileproof.run import goldens
from tileproof.run.bug_report import bug_report
from tileproof.run.mutation import campaign
from tileproof.run.one_case import criteria_of, run_case
from tileproof.run.result import Platform, Result
from tileproof.run.selection import Origin, entries_of
from tileproof.run.settings import Settings
from tileproof.run.shrinking import Smaller
from tileproof.spec.case import make_case
from tileproof.verdict.verdict import OUR_STANDARD

_PACKAGES = ("tileproof", "numpy", "torch", "torch-npu", "pypto")


def open_platform(settings: Settings) -> Platform:
    backend = open_backend(settings.backend, settings.device, settings.soc)
    versions = {"python": platform.python_version()}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package.replace("-", "_")] = metadata.version(package)
    criteria = criteria_of(settings)
    lowered = [f"; decided by {criteria.standard}"] * (criteria.standard != OUR_STANDARD)
    lowered += [f"; accepting {accepted}" for accepted in criteria.accept]
    versions |= backend.versions()
    return Platform(backend.name, backend.device, backend.soc.name, backend.description, versions, "".join(lowered))


def run(origin: Origin, case_id: str, settings: Settings, smaller: Smaller | None, dump: Path | None) -> Result:
    entry = entries_of(origin)[case_id]
    if smaller and entry.case:
        case = smaller.of(entry.case)
        entry = replace(entry, id=case.id, case=case)
    return run_case(entry, open_backend(settings.backend, settings.device, settings.soc), settings, dump)


def write_bug_report(origin: Origin, case_id: str, settings: Settings, smaller: Smaller, failure: str) -> str:
    case = smaller.of(goldens.case_of(entries_of(origin)[case_id]))
    backend = open_backend(settings.backend, settings.device, settings.soc)
    return bug_report(case, backend, failure, open_platform(settings).versions)


def mutate(origin: Origin, case_ids: list[str], settings: Settings) -> list[campaign.Mutant]:
    suite = [goldens.case_of(entries_of(origin)[case_id]) for case_id in case_ids]
    call = suite[0].call
    every_case = (make_case(call.spec, call.dtype, each) for each in call.spec.samples(call.dtype))
    return campaign.mutate(suite, every_case, open_backend("sim", None, settings.soc).soc, criteria_of(settings))


def write_golden(origin: Origin, case_id: str, settings: Settings) -> int:
    return goldens.write(entries_of(origin)[case_id], settings)


def check_golden(origin: Origin, case_id: str, settings: Settings) -> str | None:
    return goldens.check(entries_of(origin)[case_id], settings)
