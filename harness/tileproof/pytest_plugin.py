"""The pytest plugin. Each case of a spec file, or of a case table or model on the command line, is one test.

Every pytest run loads this module, so it imports the rest of tileproof only when it meets such a file.
"""

from __future__ import annotations

from collections.abc import Generator, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from tileproof.errors import TileproofError
from tileproof.pytest_run import CaseRun, as_usage_error, ending_pytest
from tileproof.readers.registry import is_data_file
from tileproof.result import FAILING, UNDECIDED, Result
from tileproof.settings import OPTIONS, add_options

if TYPE_CHECKING:
    from tileproof.readers.entry import Entry

_RUN = pytest.StashKey[CaseRun]()


def pytest_addoption(parser: pytest.Parser) -> None:
    add_options(parser.getgroup("tileproof").addoption, tuple(OPTIONS), "tp-")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "tileproof: a case of an operator spec, a case table or a model")
    config.addinivalue_line("markers", "smoke: a tileproof case that is in the smoke suite")
    config.stash[_RUN] = CaseRun(config)
    config.pluginmanager.register(config.stash[_RUN], "tileproof-cases")


def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> CaseFile | None:
    run = parent.config.stash[_RUN]
    if is_data_file(file_path):
        if wanted := parent.session.isinitpath(file_path):
            # The workers load while pytest is still listing folders. Collecting the file reports any error.
            with suppress(pytest.UsageError, pytest.exit.Exception):
                run.start_loading()
        elif any(parent.session.isinitpath(folder) for folder in file_path.parents):
            run.not_collected.add(file_path)
    elif file_path.suffix == ".py" and b"tileproof" in file_path.read_bytes():
        from tileproof.spec.discovery import has_unused_spec, is_spec_file

        if has_unused_spec(file_path):
            run.left_out.append(f"the spec in {file_path.name} does not run, since that is a test file")
        wanted = is_spec_file(file_path, named=parent.session.isinitpath(file_path))
    else:
        wanted = False
    return CaseFile.from_parent(parent, path=file_path) if wanted else None


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    cases = sorted((item for item in items if isinstance(item, CaseItem)), key=lambda item: item.entry.round)
    if not cases:
        return
    with as_usage_error():
        config.stash[_RUN].session.select([item.entry for item in cases])
    chosen = {entry.id for entry in config.stash[_RUN].session.entries}
    config.hook.pytest_deselected(items=[item for item in cases if item.entry.id not in chosen])
    in_order = iter(cases)
    items[:] = [next(in_order) if isinstance(item, CaseItem) else item for item in items]
    items[:] = [item for item in items if not isinstance(item, CaseItem) or item.entry.id in chosen]


def pytest_collection_finish(session: pytest.Session) -> None:
    for item, following in zip(session.items, session.items[1:], strict=False):
        if isinstance(item, CaseItem):
            item.following = following


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item: pytest.Item, nextitem: pytest.Item | None) -> Generator[None, Any, Any]:
    if isinstance(item, CaseItem) and hasattr(item.config, "workerinput"):
        # Under pytest-xdist, only the next test is known to be this process's.
        item.following = nextitem
        if isinstance(nextitem, CaseItem):
            nextitem.following = None
    return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, Any, Any]:
    report = yield
    if isinstance(item, CaseItem) and (report.when == "call" or (report.when == "setup" and not report.passed)):
        # A mark or a fixture may have kept the case from running.
        run, status = item.config.stash[_RUN], "skipped" if report.skipped else "error"
        _ = run.run
        context = replace(run.session.runner.open(), known_failures=())  # Those don't excuse a case that never ran.
        report.tileproof = run.to_carry(item.result or context.result(item.entry, status, "pytest did not run it"))
        if report.skipped and isinstance(report.longrepr, tuple):
            report.longrepr = (str(item.path), 1, report.longrepr[2])
    return report


class CaseFile(pytest.File):
    def collect(self) -> Iterator[CaseItem]:
        run = self.config.stash[_RUN]
        run.start_loading()
        from tileproof.readers.locating import origins_in_file
        from tileproof.readers.reading import entries_or_none
        from tileproof.spec.discovery import is_spec_file

        try:
            origins = origins_in_file(self.path, run.session.settings.case_options)
            entries = [entry for origin in origins for entry in entries_or_none(origin, run.left_out).values()]
            if not origins and is_spec_file(self.path):
                run.left_out.append(f"{self.nodeid} holds no spec at its top level")
        except TileproofError as error:
            raise self.CollectError(f"tileproof: {error}") from None
        for entry in entries:
            item = CaseItem.from_parent(self, name=entry.id, entry=entry)
            item.add_marker("tileproof")
            if entry.smoke:
                item.add_marker("smoke")
            if entry.case:
                item.add_marker(run.mark(entry.case.call.dtype.name))
            yield item


class CaseItem(pytest.Item):
    def __init__(self, *, entry: Entry, **options: Any) -> None:
        super().__init__(**options)
        self.entry = entry
        self.result: Result | None = None
        self.following: pytest.Item | None = None

    def runtest(self) -> None:
        run = self.config.stash[_RUN]
        backend = run.run.platform.backend
        with ending_pytest():
            result = self.result = run.session.run_first(self._and_the_next_cases())
        if result.status in FAILING:
            pytest.fail(f"{result.status} on {backend}: {result.account}", pytrace=False)
        if result.status in UNDECIDED:
            pytest.skip(f"{result.status} on {backend}: {result.reason}")
        if result.status == "xfailed":
            pytest.xfail(result.reason)

    def _and_the_next_cases(self) -> Iterator[Entry]:
        """Yields this case and the next ones, up to a skip mark or another kind of test, which may need the card."""
        item: pytest.Item | None = self
        while isinstance(item, CaseItem):
            if item is not self and any(mark.name in ("skip", "skipif") for mark in item.iter_markers()):
                break
            yield item.entry
            item = item.following

    def repr_failure(self, excinfo: pytest.ExceptionInfo[BaseException], style: Any = None) -> Any:
        is_a_verdict = excinfo.errisinstance(pytest.fail.Exception)
        return str(excinfo.value) if is_a_verdict else super().repr_failure(excinfo, style)

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, self.name
