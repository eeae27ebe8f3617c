"""What a worker process does. A case travels as its origin and id, since a spec's functions can't be sent."""

import platform
from contextlib import suppress
from importlib import metadata

from tileproof.backends.choose import open_backend
from tileproof.run import goldens
from tileproof.run.one_case import run_case
from tileproof.run.result import Platform, Result
from tileproof.run.selection import Origin, entries_of
from tileproof.run.settings import Settings

_PACKAGES = ("tileproof", "numpy", "torch", "torch-npu", "pypto")


def open_platform(settings: Settings) -> Platform:
    backend = open_backend(settings.backend, settings.device, settings.soc)
    versions = {"python": platform.python_version()}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package.replace("-", "_")] = metadata.version(package)
    return Platform(backend.name, backend.device, backend.soc.name, backend.description, versions | backend.versions())


def run(origin: Origin, case_id: str, settings: Settings) -> Result:
    backend = open_backend(settings.backend, settings.device, settings.soc)
    return run_case(entries_of(origin)[case_id], backend, settings)


def write_golden(origin: Origin, case_id: str, settings: Settings) -> int:
    return goldens.write(entries_of(origin)[case_id], settings)


def check_golden(origin: Origin, case_id: str, settings: Settings) -> str | None:
    return goldens.check(entries_of(origin)[case_id], settings)
