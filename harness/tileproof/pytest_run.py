"""The run behind a pytest session. Under pytest-xdist its workers run the cases, and its controller records them."""

from __future__ import annotations

import atexit
import gc
import importlib
import itertools
import json
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from tileproof.errors import TileproofError
from tileproof.run.result import Platform, Result, exit_code, new_run_id, printable
from tileproof.run.settings import OPTIONS, Settings, load_settings, recorded

if TYPE_CHECKING:
    from concurrent.futures import Future

    from tileproof.report.journal import Journal
    from tileproof.report.recall import Recalled
    from tileproof.report.record import Run
    from tileproof.run.entries import Entry
    from tileproof.run.runner import Runner

_CASES_AHEAD = 64  # for each worker: enough to keep the others busy during one long case


class CaseRun:
    def __init__(self, config: pytest.Config) -> None:
        self.config, self.started = config, datetime.now(UTC)
        self.worker: dict[str, Any] = getattr(config, "workerinput", {})
        self.shared: dict[str, Any] = self.worker.get("tileproof") or {"run_id": new_run_id(), "seed": os.urandom(4)}
        self.given = {name: getattr(config.option, f"tp_{name}") for name in OPTIONS}
        self.cleanup = ExitStack()
        config.add_cleanup(self.cleanup.close)
        # Of the process that runs cases:
        self.entries: Sequence[Entry] = ()
        self.planned, self.marks = 0, set[str]()
        self.left_out: list[str] = []
        self.not_collected: set[Path] = set()
        self.ahead: dict[str, Future[Result]] = {}
        # Of the process that records them:
        self.run: Run | None = None
        self.journal: Journal | None = None
        self.results: dict[str, Result] = {}
        self.others_ran, self.last_words = False, list[str]()

    @cached_property
    def selection(self) -> dict[str, Any]:
        option = self.config.option
        picking = " ".join(filter(None, [option.keyword, option.markexpr, *(option.deselect or ())]))
        return {"targets": [os.path.relpath(each) for each in self.config.args], "pytest": picking or None}

    @cached_property
    def recalled(self) -> Recalled:
        from tileproof.report.recall import Recalled, recall
        from tileproof.report.record import Run

        try:
            if sent := self.shared.get("recalled"):
                settings = load_settings(sent["options"], "tp-")
                done = {result["case_id"]: Result(**result) for result in sent["done"]}
                return Recalled(settings, sent["resumed"] and Run.from_json(sent["resumed"]), done, sent["only"])
            return recall(self.given | self.selection | {"fresh_seed": self.shared["seed"]}, "tp-")
        except TileproofError as error:
            raise pytest.UsageError(f"tileproof: {error}") from None

    @cached_property
    def run_id(self) -> str:
        return self.recalled.resumed.id if self.recalled.resumed else str(self.shared["run_id"])

    @cached_property
    def settings(self) -> Settings:
        settings = self.recalled.settings
        # Other tests may change the working folder.
        return replace(settings, golden=settings.golden.absolute(), report=settings.report.absolute())

    @cached_property
    def runner(self) -> Runner:
        from tileproof.run.runner import Runner

        place = (
            (int(self.worker["workerid"].removeprefix("gw") or 0), self.worker["workercount"])
            if self.worker
            else (0, 1)
        )
        with _ending_the_session():
            return self.cleanup.enter_context(Runner(self.settings, self.run_id, place))

    def start_loading(self) -> None:
        if not self.config.option.collectonly:
            _ = self.runner  # making it starts the forker

    def mark(self, name: str) -> pytest.MarkDecorator:
        if name not in self.marks:
            self.marks.add(name)
            self.config.addinivalue_line("markers", f"{name}: tileproof's cases of {name}")
        return getattr(pytest.mark, name)  # type: ignore[no-any-return]

    def choose(self, entries: Sequence[Entry]) -> set[str]:
        """The ids of this shard, or of the last run's failures."""
        from tileproof.run.selection import check_distinct, narrowed

        try:
            self.entries = check_distinct(entries)
            chosen = {entry.id for entry in narrowed(self.entries, self.settings.shard, self.recalled.only)}
        except TileproofError as error:
            raise pytest.UsageError(f"tileproof: {error}") from None
        self.planned = len(chosen)
        return chosen

    def open_backend(self) -> Platform:
        with _ending_the_session():
            return self.runner.open(self.entries)

    @cached_property
    def header(self) -> dict[str, Any]:
        from tileproof.run.selection import digest

        header = {
            "platform": asdict(self.open_backend()),
            "facts": (self.planned, len(self.entries), digest(self.entries)),
        }
        self._record(header)  # a run that can't be resumed must not start
        return header

    def _record(self, header: dict[str, Any]) -> Run:
        with _ending_the_session():
            platform = Platform(**header["platform"])
            return self.recalled.record(self.run_id, self.started, platform, *header["facts"], **self.selection)

    def result(self, upcoming: Iterator[Entry]) -> Result:
        """That of the first entry. The others are started too, so that no worker waits for pytest."""
        entry, done = next(upcoming), self.recalled.done
        if self.header and entry.id in done:
            return done[entry.id]
        most = _CASES_AHEAD * self.runner.lanes
        for each in (entry, *itertools.islice(upcoming, 2 * most if len(self.ahead) <= most else 0)):
            if each.id not in self.ahead and each.id not in done:
                self.ahead[each.id] = self.runner.submit(each)
        with _ending_the_session():
            return self.ahead.pop(entry.id).result()

    def to_carry(self, result: Result) -> str:
        """Plain data on a test's report travels from pytest-xdist's workers too, and one string travels fastest."""
        return json.dumps({"result": vars(result), "notes": self.runner.notes, **self.header})

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        node.workerinput["tileproof"] = self.shared
        if self.given["resume"] or self.given["last_failed"]:  # a worker's host may not have the report folder
            settings, resumed, done, only, *_ = vars(self.recalled).values()
            sent = {"options": recorded(settings), "resumed": resumed and resumed.to_json(), "only": only}
            self.shared["recalled"] = sent | {"done": [vars(result) for result in done.values()]}

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        reason = getattr(node, "workeroutput", {}).get("tileproof")
        if reason and reason not in self.last_words:
            self.last_words.append(reason)

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        """pytest-xdist drops the reason for which a worker ends the session."""
        if self.worker and str(excinfo.value).startswith("tileproof: "):
            self.config.workeroutput["tileproof"] = str(excinfo.value).removeprefix("tileproof: ")  # type: ignore[attr-defined]

    def pytest_report_collectionfinish(self) -> str | None:
        if self.config.option.collectonly or not self.planned:
            return None
        if not self.worker:
            _load_the_report_writers()
        from tileproof.run.targets import left_out_note

        platform = self.open_backend()
        notes = [*self.recalled.notes, *(entry.remark for entry in self.entries if entry.remark)]
        folders = {entry.origin.file.parent for entry in self.entries if entry.origin.file}
        if beside := [Path(os.path.relpath(path)) for path in self.not_collected if folders.intersection(path.parents)]:
            notes.append(left_out_note(sorted(beside), "pytest runs a table or a model only if it is named"))
        return printable("\nnote: ".join([f"tileproof: {platform}", *dict.fromkeys(notes)]))

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        is_a_case = hasattr(report, "tileproof")
        self.others_ran |= report.when == "call" and not is_a_case
        if self.worker or not is_a_case:
            return
        carried = json.loads(report.tileproof)
        result = Result(**carried["result"])
        with _ending_the_session():
            run, journal = self._recording(carried)
            if result.case_id not in self.recalled.done:
                journal.add([result])
        self.results[result.case_id] = result
        notes = carried["notes"] + [
            f"some cases ran on {Platform(**carried['platform'])}, with {carried['platform']['versions']}"
        ] * ((carried["platform"]["soc"], carried["platform"]["versions"]) != (run.platform.soc, run.platform.versions))
        if not set(notes) <= set(run.notes):
            self.run = replace(run, notes=tuple(dict.fromkeys([*run.notes, *notes])))

    def _recording(self, carried: dict[str, Any]) -> tuple[Run, Journal]:
        if self.run is None or self.journal is None:
            from tileproof.report.journal import Journal

            _load_the_report_writers()
            self.run = self._record(carried)
            self.journal = self.cleanup.enter_context(Journal(self.settings.report, self.run))
        return self.run, self.journal

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if "runner" in vars(self):
            self.runner.stop()  # its workers end while the report is written
        if self.run is None or self.journal is None:
            is_narrowed = self.given["shard"] or self.given["last_failed"]
            if is_narrowed and session.exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED:
                session.exitstatus = pytest.ExitCode.OK
            return
        from tileproof.report.publish import PAGE, conclude

        results = list((self.recalled.done | self.results).values())
        run = replace(self.run, unfinished="pytest stopped early" * (len(results) < self.run.planned))
        try:
            summary = conclude(run, results, self.settings.report, self.settings.baseline)
        except (TileproofError, OSError) as error:
            self.last_words, session.exitstatus = [str(error)], pytest.ExitCode.INTERRUPTED
            return
        where = os.path.relpath(self.journal.folder / PAGE)
        self.last_words = [
            *summary.notes,
            *[f"{summary.headline}, {summary.against}"] * bool(summary.baseline or run.unfinished or summary.unproven),
        ]
        self.last_words.append(f"{summary.tally} on {run.platform.backend}; report: {where}")
        self.last_words += filter(None, [self.recalled.other_failures])
        if session.exitstatus == pytest.ExitCode.OK and exit_code(results) == 2 and not self.others_ran:
            session.exitstatus = pytest.ExitCode.NO_TESTS_COLLECTED
        if session.exitstatus == pytest.ExitCode.OK and (summary.unproven or self.recalled.other_failures):
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_unconfigure(self) -> None:
        if (self.planned or self.results) and not self.others_ran:
            atexit.register(gc.freeze)  # else Python takes half a second to free what only described the cases

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self.given["kernel"] and not self.results and not self.config.option.collectonly:
            self.left_out.append("--tp-kernel was given, and no case ran on it")
        for note in dict.fromkeys(self.left_out):
            terminalreporter.write_line(printable(f"tileproof: note: {note}"))
        for line in self.last_words:
            terminalreporter.write_line(printable(f"tileproof: {line}"))


def _load_the_report_writers() -> None:
    """While the workers start or run, since at the end every core would wait for pandas."""
    importlib.import_module("tileproof.report.publish")


@contextmanager
def _ending_the_session() -> Iterator[None]:
    try:
        yield
    except (TileproofError, OSError) as error:
        pytest.exit(f"tileproof: {error}", returncode=2)
