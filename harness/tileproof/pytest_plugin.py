"""pytest's view of tileproof: each case of a spec file, or of a case table that is named, is one test.

Every pytest run loads this module, so it imports the rest only when it meets a spec or a table.
"""

from __future__ import annotations

import os
from collections.abc import Generator, Iterator
from dataclasses import asdict, replace
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from tileproof.errors import TileproofError
from tileproof.importers.targets import is_imported
from tileproof.run.result import DID_NOT_RUN, WENT_WRONG, Platform, Result, exit_code, new_run_id
from tileproof.run.settings import OPTIONS, Settings, add_options, load_settings

if TYPE_CHECKING:
    from tileproof.run.runner import Runner
    from tileproof.run.selection import Entry


def pytest_addoption(parser: pytest.Parser) -> None:
    # pytest runs one test at a time; pytest-xdist's -n is its --jobs.
    add_options(parser.getgroup("tileproof").addoption, tuple(name for name in OPTIONS if name != "jobs"), "tp-")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "tileproof: a case of an operator spec or a case table")
    config.addinivalue_line("markers", "smoke: a tileproof case that is in the smoke suite")
    config.pluginmanager.register(CaseRun(config), "tileproof-cases")


class CaseRun:
    """Collects the cases, runs them in a worker, and writes their report."""

    def __init__(self, config: pytest.Config) -> None:
        self.config = config
        self.started = datetime.now(UTC)
        self.run_id = getattr(config, "workerinput", {}).get("tileproof_run_id") or new_run_id()
        self.results: list[Result] = []
        self.platform: Platform | None = None
        self.others_ran = False
        self.report_folder: Path | None = None
        self.marks: set[str] = set()

    @cached_property
    def settings(self) -> Settings:
        try:
            settings = load_settings(vars(self.config.option), "tp-")
        except TileproofError as error:
            raise pytest.UsageError(f"tileproof: {error}") from None
        # Other tests may change the working folder.
        return replace(settings, jobs=1, golden=settings.golden.absolute(), report=settings.report.absolute())

    @cached_property
    def runner(self) -> Runner:
        from tileproof.run.runner import Runner

        runner = Runner(self.settings, self.run_id)
        self.config.add_cleanup(runner.__exit__)
        return runner

    def open_backend(self) -> Platform:
        try:
            return self.runner.platform()
        except TileproofError as error:
            pytest.exit(f"tileproof: {error}", returncode=2)

    def mark(self, name: str) -> pytest.MarkDecorator:
        if name not in self.marks:
            self.marks.add(name)
            self.config.addinivalue_line("markers", f"{name}: tileproof's cases of {name}")
        return getattr(pytest.mark, name)  # type: ignore[no-any-return]

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        node.workerinput["tileproof_run_id"] = self.run_id

    def pytest_collect_file(self, file_path: Path, parent: pytest.Collector) -> CaseFile | None:
        named = parent.session.isinitpath(file_path)
        if is_imported(file_path):
            wanted = named
        elif file_path.suffix == ".py" and b"tileproof" in file_path.read_bytes():
            from tileproof.spec.discovery import is_spec_file

            wanted = is_spec_file(file_path, named)
        else:
            wanted = False
        return CaseFile.from_parent(parent, path=file_path) if wanted else None

    def pytest_report_collectionfinish(self, items: list[pytest.Item]) -> str | None:
        if self.config.option.collectonly or not any(isinstance(item, CaseItem) for item in items):
            return None
        return f"tileproof: {self.open_backend()}"

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, Any, Any]:
        report = yield
        if isinstance(item, CaseItem) and item.result and report.when == "call":
            # Plain data on the report travels from pytest-xdist's workers too.
            report.tileproof = {"result": asdict(item.result), "platform": asdict(self.open_backend())}
            if report.skipped and isinstance(report.longrepr, tuple):
                report.longrepr = (str(item.path), 1, report.longrepr[2])
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if carried := getattr(report, "tileproof", None):
            self.results.append(Result(**carried["result"]))
            self.platform = Platform(**carried["platform"])
        elif report.when == "call":
            self.others_ran = True

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self.platform is None or hasattr(self.config, "workerinput"):
            return
        from tileproof.report.table import Run, write_report

        self.report_folder = write_report(Run(self.run_id, self.platform, self.settings, self.started), self.results)
        if session.exitstatus == pytest.ExitCode.OK and exit_code(self.results) == 2 and not self.others_ran:
            session.exitstatus = pytest.ExitCode.NO_TESTS_COLLECTED

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self.platform and self.report_folder:
            from tileproof.report.terminal import tally

            where = os.path.relpath(self.report_folder)
            terminalreporter.write_line(f"tileproof: {tally(self.results)} on {self.platform.backend}; report: {where}")


def _case_run(config: pytest.Config) -> CaseRun:
    run = config.pluginmanager.get_plugin("tileproof-cases")
    assert isinstance(run, CaseRun)
    return run


class CaseFile(pytest.File):
    def collect(self) -> Iterator[CaseItem]:
        from tileproof.run.selection import entries_or_none, origins_in_file

        run = _case_run(self.config)
        try:
            origins = origins_in_file(self.path, run.settings.drawing)
            entries = [entry for origin in origins for entry in entries_or_none(origin).values()]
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

    def runtest(self) -> None:
        run = _case_run(self.config)
        backend = run.open_backend().backend
        result = self.result = run.runner.run(self.entry)
        if result.status in WENT_WRONG:
            pytest.fail(f"{result.status} on {backend}: {result.detail}", pytrace=False)
        if result.status in DID_NOT_RUN:
            pytest.skip(f"{result.status} on {backend}: {result.reason}")
        if result.status == "xfailed":
            pytest.xfail(result.reason)

    def repr_failure(self, excinfo: pytest.ExceptionInfo[BaseException], style: Any = None) -> Any:
        return (
            str(excinfo.value) if excinfo.errisinstance(pytest.fail.Exception) else super().repr_failure(excinfo, style)
        )

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, self.name
