"""Running cases in workers, for the command line and pytest alike."""

from __future__ import annotations

import json
import os
import shlex
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pebble import ProcessExpired

from tileproof.errors import BackendUnavailable
from tileproof.run.result import WENT_WRONG, Platform, Result
from tileproof.run.settings import REPLAYED_OPTIONS, Settings, command_line
from tileproof.run.workers import Worker, Workers, default_jobs, describe_death, describe_error

if TYPE_CHECKING:
    from tileproof.run.selection import Entry
    from tileproof.run.shrinking import Smaller


class Runner(AbstractContextManager["Runner"]):
    """Its first worker starts at once, while the caller is still loading specs."""

    def __init__(self, settings: Settings, run_id: str | None = None) -> None:
        """With `run_id`, each failure ends with the command that replays it."""
        self.settings, self._run_id = settings, run_id
        self._workers = Workers(settings.jobs or default_jobs())
        self._first = self._prepare(self._workers.all[0])

    def platform(self) -> Platform:
        """Raises BackendUnavailable or BadInput if the back end can't run."""
        return self._opened(self._first)

    def run(self, entry: Entry, smaller: Smaller | None = None, dump: Path | None = None) -> Result:
        return self._run_on(self._workers.all[0], entry, smaller, dump)

    def call(self, job: str, *arguments: object) -> Any:
        return self._workers.all[0].submit(job, *arguments).result()

    def run_all(self, entries: Iterable[Entry]) -> Iterator[Result]:
        """Each result as it arrives."""
        if self.platform().device != "cpu" and not self.settings.jobs:
            return map(self.run, entries)
        return self._workers.map(self._run_on, entries)

    def __exit__(self, *_: object) -> None:
        self._workers.__exit__()

    def _prepare(self, worker: Worker) -> Future[Any]:
        """Opening a back end may build or load for minutes, which no case's time limit should count."""
        worker.prepared = worker.prepared or worker.submit("open_platform", self.settings)
        return worker.prepared

    @staticmethod
    def _opened(future: Future[Platform]) -> Platform:
        try:
            return future.result()
        except ProcessExpired as death:
            raise BackendUnavailable(f"the process that opened the back end {describe_death(death.exitcode)}") from None

    def _run_on(self, worker: Worker, entry: Entry, smaller: Smaller | None = None, dump: Path | None = None) -> Result:
        result, platform, settings = self._isolated(worker, entry, smaller, dump), self.platform(), self.settings
        if self._run_id is None or entry.case is None:
            return result
        options = {name: getattr(settings, name) for name in REPLAYED_OPTIONS}
        options |= {"backend": platform.backend, "device": platform.device}
        recipe = json.dumps({"origin": entry.origin.to_json(settings.report), "settings": options})
        detail = result.detail
        if result.status in WENT_WRONG and result.golden != "unusable":
            report = command_line(replace(settings, report=Path(os.path.relpath(settings.report))), ("report",))
            detail = " ".join(
                [f"{detail.rstrip()}\nreplay: tileproof replay {shlex.quote(entry.id)} --run {self._run_id}", *report]
            )
        return replace(result, recipe=recipe, detail=detail)

    def _isolated(self, worker: Worker, entry: Entry, smaller: Smaller | None, dump: Path | None) -> Result:
        from tileproof.run.one_case import result_of, without_running

        if settled := without_running(entry, self.settings):
            return settled
        try:
            on_a_device = self._opened(self._prepare(worker)).device != "cpu"
            job = worker.submit(
                "run", entry.origin, entry.id, self.settings, smaller, dump, timeout=self.settings.timeout
            )
            result: Result = job.result()
            # After a core fault or time-out, a process can't use its card again.
            if result.status != "error" or not on_a_device or result.golden == "unusable":
                return result
        except BackendUnavailable as error:
            result = result_of(entry, "error", str(error))
        except TimeoutError:
            result = result_of(entry, "timeout", f"no result in {self.settings.timeout:g} s (--timeout)")
        except ProcessExpired as death:
            result = result_of(entry, "crashed", describe_error(death))
        worker.retire()
        return result
