"""The pytest hooks that drive a session, and that carry its results from pytest-xdist's workers to the controller."""

from __future__ import annotations

import atexit
import gc
import importlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from tileproof.errors import TileproofError
from tileproof.result import Platform, Result, new_run_id, printable
from tileproof.settings import OPTIONS

if TYPE_CHECKING:
    from tileproof.report.record import Run
    from tileproof.session import Session


class CaseRun:
    """The pytest plugin object that holds tileproof's state for one pytest process."""

    def __init__(self, config: pytest.Config) -> None:
        self.config = config
        self.worker: dict[str, Any] = getattr(config, "workerinput", {})
        self.shared: dict[str, Any] = self.worker.get("tileproof") or {"run_id": new_run_id(), "seed": os.urandom(4)}
        self.given = {name: getattr(config.option, f"tp_{name}") for name in OPTIONS}
        self.marks: set[str] = set()
        self.not_collected: set[Path] = set()
        self.left_out, self.run_notes, self.closing_lines = list[str](), list[str](), list[str]()
        self.has_sent_its_run = self.cases_ran = self.others_ran = False

    @cached_property
    def selection(self) -> dict[str, Any]:
        option = self.config.option
        picking = " ".join(filter(None, [option.keyword, option.markexpr, *(option.deselect or ())]))
        return {"targets": [os.path.relpath(each) for each in self.config.args], "pytest": picking or None}

    @cached_property
    def session(self) -> Session:
        from tileproof.report.recall import Recalled, recall
        from tileproof.session import Session

        with as_usage_error():
            sent, given = self.shared.get("recalled"), self.given | self.selection | {"fresh_seed": self.shared["seed"]}
            recalled = Recalled.from_json(sent) if sent else recall(given, "tp-")
        settings = recalled.settings  # Other tests may change the working folder, so its paths become absolute.
        settings = replace(settings, golden=settings.golden.absolute(), report=settings.report.absolute())
        place = int(self.worker.get("workerid", "").removeprefix("gw") or 0), self.worker.get("workercount", 1)
        session = Session(replace(recalled, settings=settings), self.shared["run_id"], place)
        self.config.add_cleanup(session.close)
        return session

    @cached_property
    def run(self) -> Run:
        """Returns the record of the run. The first use starts the workers."""
        with ending_pytest():
            return self.session.open(**self.selection)

    def start_loading(self) -> None:
        if not self.config.option.collectonly:
            with ending_pytest():
                _ = self.session.runner

    def mark(self, name: str) -> pytest.MarkDecorator:
        if name not in self.marks:
            self.marks.add(name)
            self.config.addinivalue_line("markers", f"{name}: tileproof's cases of {name}")
        return getattr(pytest.mark, name)  # type: ignore[no-any-return]

    def to_carry(self, result: Result) -> str:
        """Returns the result as JSON for pytest-xdist's controller. The first call adds the record of the run."""
        run, self.has_sent_its_run = None if self.has_sent_its_run else self.run.to_json(), True
        return json.dumps({"result": vars(result), "notes": self.session.runner.pool.notes, "run": run})

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        node.workerinput["tileproof"] = self.shared
        if self.given["resume"] or self.given["last_failed"]:
            self.shared["recalled"] = self.session.recalled.to_json()

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        reason = getattr(node, "workeroutput", {}).get("tileproof")
        if reason and reason not in self.closing_lines:
            self.closing_lines.append(reason)

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        """Saves the reason why this worker ended the session, because pytest-xdist would drop it."""
        if self.worker and str(excinfo.value).startswith("tileproof: "):
            self.config.workeroutput["tileproof"] = str(excinfo.value).removeprefix("tileproof: ")  # type: ignore[attr-defined]

    def pytest_report_collectionfinish(self) -> str | None:
        if self.config.option.collectonly or "session" not in vars(self) or not self.session.entries:
            return None
        if not self.worker:
            _load_the_report_writers()
        from tileproof.readers.locating import left_out_note

        notes = self.session.notes
        folders = {entry.origin.file.parent for entry in self.session.selected if entry.origin.file}
        if beside := [Path(os.path.relpath(path)) for path in self.not_collected if folders.intersection(path.parents)]:
            notes.append(left_out_note(sorted(beside), "pytest runs a table or a model only if it is named"))
        return printable("\nnote: ".join([f"tileproof: {self.run.platform}", *notes]))

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        is_a_case = hasattr(report, "tileproof")
        self.cases_ran |= is_a_case
        self.others_ran |= report.when == "call" and not is_a_case
        if self.worker or not is_a_case:
            return
        carried, session = json.loads(report.tileproof), self.session
        if carried["run"]:
            from tileproof.report.record import Run

            _load_the_report_writers()
            session.run = session.run or Run.from_json(carried["run"])
            ours, theirs = session.run.platform, Platform(**carried["run"]["platform"])
            if (ours.soc, ours.versions) != (theirs.soc, theirs.versions):
                self.run_notes.append(f"some cases ran on {theirs}, with {theirs.versions}")
        self.run_notes += [note for note in carried["notes"] if note not in self.run_notes]
        with ending_pytest():
            session.add(Result(**carried["result"]))

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self.worker or not self.cases_ran:
            is_narrowed = self.given["shard"] or self.given["last_failed"]
            if is_narrowed and session.exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED:
                session.exitstatus = pytest.ExitCode.OK
            return
        ours, remaining = self.session, self.session.recalled.other_failures
        is_whole = ours.run and len(ours.results) >= ours.run.planned
        try:
            summary, page = ours.finish("" if is_whole else "pytest stopped early", self.run_notes)
        except (TileproofError, OSError) as error:
            self.closing_lines, session.exitstatus = [str(error)], pytest.ExitCode.INTERRUPTED
            return
        self.closing_lines = list(summary.notes)
        if summary.baseline or not is_whole or summary.unproven:
            self.closing_lines.append(f"{summary.headline}, {summary.against}")
        tally = f"{summary.tally} on {summary.run.platform.backend}; report: {os.path.relpath(page)}"
        self.closing_lines += [tally, remaining]
        if session.exitstatus == pytest.ExitCode.OK and ours.exit_code == 2 and not self.others_ran:
            session.exitstatus = pytest.ExitCode.NO_TESTS_COLLECTED
        if session.exitstatus == pytest.ExitCode.OK and (summary.unproven or remaining):
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_unconfigure(self) -> None:
        if "session" in vars(self) and not self.others_ran:
            atexit.register(gc.freeze)  # Otherwise Python takes half a second at exit to free the cases.

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self.given["kernel"] and not self.cases_ran and not self.config.option.collectonly:
            self.left_out.append("--tp-kernel was given, and no case ran on it")
        for note in dict.fromkeys(self.left_out):
            terminalreporter.write_line(printable(f"tileproof: note: {note}"))
        for line in filter(None, self.closing_lines):
            terminalreporter.write_line(printable(f"tileproof: {line}"))


def _load_the_report_writers() -> None:
    """Imports the report's modules while the workers are busy, so that the end of the run does not wait for pandas."""
    importlib.import_module("tileproof.report.publish")


@contextmanager
def ending_pytest() -> Iterator[None]:
    """Ends the pytest session with exit code 2 if the block raises TileproofError or OSError."""
    try:
        yield
    except (TileproofError, OSError) as error:
        pytest.exit(f"tileproof: {error}", returncode=2)


@contextmanager
def as_usage_error() -> Iterator[None]:
    try:
        yield
    except TileproofError as error:
        raise pytest.UsageError(f"tileproof: {error}") from None
