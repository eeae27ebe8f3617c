"""The one session behind the command line, pytest and `assert_kernel`: from a selection of cases to a report.

It imports the heavy libraries late, so that the workers load theirs at the same time.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import replace
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tileproof.errors import BadInput
from tileproof.report.journal import Journal
from tileproof.report.recall import Recalled
from tileproof.report.record import Run
from tileproof.result import Result, exit_code
from tileproof.run.runner import Runner
from tileproof.settings import recorded

if TYPE_CHECKING:
    from tileproof.readers.entry import Entry
    from tileproof.report.summary import Summary

_CASES_AHEAD = 64  # This many are queued for each worker, so that the others stay busy during one long case.


class Session(ExitStack):
    """One test run: it selects cases, runs them, records their results and writes the report.

    Under pytest-xdist, the workers' sessions run the cases, and the controller's session records the results. Without a
    `run_id`, nothing is recorded. `place` is this session's index among those on the host, and their count.
    """

    def __init__(self, recalled: Recalled, run_id: str | None, place: tuple[int, int] = (0, 1)) -> None:
        super().__init__()
        self.recalled, self.settings, self._place = recalled, recalled.settings, place
        self.run_id, self._started = recalled.resumed.id if recalled.resumed else run_id, datetime.now(UTC)
        self.notes = list(recalled.notes)
        self.selected: Sequence[Entry] = ()  # The entries of all shards.
        self.entries: Sequence[Entry] = ()  # The entries that this session is to run.
        self.run: Run | None = None
        self.results = dict(recalled.done)
        self._ahead: dict[str, Future[Result]] = {}

    @cached_property
    def runner(self) -> Runner:
        return self.enter_context(Runner(self.settings, self.run_id, self._place))

    def select(self, entries: Sequence[Entry] | None = None) -> None:
        """Sets the cases to run, from `entries` or else from the targets. It applies --shard and --last-failed."""
        from tileproof.run.selection import check_distinct, narrowed, select

        s = self.settings
        self.selected = (
            select(s.targets, s.case_options, s.keyword, s.project_targets, self.notes)
            if entries is None
            else check_distinct(entries)
        )
        self.entries = narrowed(self.selected, s.shard, self.recalled.only)
        if self.recalled.resumed:
            self.notes.append(f"resuming run {self.run_id}, which has {len(self.results)} results")
        if s.case_options.random_count:
            self.notes.append(f"the random cases are those of --random-seed {s.case_options.random_seed}")
        self.notes = list(dict.fromkeys([*self.notes, *(entry.remark for entry in self.selected if entry.remark)]))

    def open(self, **more_options: Any) -> Run:
        """Starts the workers, and returns the record of the run. Raises BadInput if a run can't be resumed."""
        from tileproof.run.selection import digest

        platform, resumed = self.runner.open(self.selected).platform, self.recalled.resumed
        options = recorded(self.settings) | {name: value for name, value in more_options.items() if value}
        options |= {"cases_in_all_shards": len(self.selected)} if self.settings.shard else {}
        cases = digest(self.selected)
        if resumed:
            if cases != resumed.digest:
                raise BadInput(f"the run {resumed.id} can't be resumed: its cases or their files have changed")
            before = resumed.platform
            if replace(platform, device=before.device, description=before.description) != before:
                raise BadInput(f"the run {resumed.id} can't be resumed: it had another back end, toolchain or criteria")
        planned, only = len(self.entries), self.recalled.only
        self.run = resumed or Run(self.run_id or "", self._started, platform, options, planned, cases, only)
        return self.run

    def run_all(self) -> Iterator[Result]:
        """Runs the entries that have no result yet, and yields each result once it is recorded."""
        for result in self.runner.run_all(entry for entry in self.entries if entry.id not in self.results):
            self.add(result)
            yield result

    def run_first(self, upcoming: Iterator[Entry]) -> Result:
        """Returns the result of the first entry. It also starts the next ones, so that no worker waits for pytest."""
        entry, done, most = next(upcoming), self.recalled.done, _CASES_AHEAD * self.runner.pool.lanes
        for each in (entry, *itertools.islice(upcoming, 2 * most if len(self._ahead) <= most else 0)):
            if each.id not in self._ahead and each.id not in done:
                self._ahead[each.id] = self.runner.submit(each)
        return done.get(entry.id) or self._ahead.pop(entry.id).result()

    @cached_property
    def journal(self) -> Journal:
        assert self.run is not None
        return self.enter_context(Journal(self.settings.report, self.run))

    def add(self, result: Result) -> None:
        if self.run_id and result.case_id not in self.recalled.done:
            self.journal.add([result])
        self.results[result.case_id] = result

    def stop(self) -> list[str]:
        """Tells the workers to end, and returns the notes on any card that was dropped."""
        if "runner" not in vars(self):
            return []
        self.runner.pool.stop()
        return self.runner.pool.notes

    def finish(self, unfinished: str = "", notes: Sequence[str] = ()) -> tuple[Summary, Path]:
        """Writes the report, and returns its summary and HTML file. `unfinished` is why some cases have no result."""
        from tileproof.report.publish import PAGE, conclude

        assert self.run is not None
        run = replace(self.run, notes=tuple(dict.fromkeys([*self.stop(), *notes])), unfinished=unfinished)
        page = self.journal.folder / PAGE
        return conclude(run, self.in_order(), self.settings.report, self.settings.baseline), page

    def in_order(self) -> list[Result]:
        """Returns the results in the order in which their cases were selected. Any other results come last."""
        ids = dict.fromkeys([*(entry.id for entry in self.entries), *self.results])
        return [self.results[each] for each in ids if each in self.results]

    @property
    def exit_code(self) -> int:
        if self.settings.shard and self.run and not self.run.planned:
            return 0
        return exit_code(self.results.values(), bool(self.settings.shard)) or int(bool(self.recalled.other_failures))
