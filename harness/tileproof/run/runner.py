"""Running cases on a pool of workers."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, as_completed
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from tileproof.errors import describe_error
from tileproof.result import Result
from tileproof.run.known_failures import read_known_failures
from tileproof.settings import Settings
from tileproof.workers.lane import TASKS_AT_ONCE, Task
from tileproof.workers.memory import host_memory
from tileproof.workers.pool import Pool
from tileproof.workers.worker import Lost

if TYPE_CHECKING:
    from tileproof.readers.entry import Entry
    from tileproof.run.context import Context
    from tileproof.run.replay.shrinking import Smaller


def new_pool(jobs: int | None, timeout: float | None = None, pools: int = 1) -> Pool:
    return Pool(jobs, "tileproof.run.jobs:warm_up", timeout, pools)


class Runner(AbstractContextManager["Runner"]):
    """A pool of workers that runs cases. Their libraries start to load at once, while the caller selects cases.

    `place` is this runner's index among the runners on this host, and their count.
    """

    def __init__(self, settings: Settings, run_id: str | None = None, place: tuple[int, int] = (0, 1)) -> None:
        self.settings, self._run_id, self._place = settings, run_id, place
        self._known = read_known_failures(settings.known_failures)
        self._deadline = settings.time_limit and time.monotonic() + settings.time_limit
        self._context: Context | None = None
        self.pool = new_pool(settings.jobs, settings.timeout, place[1])
        self._preload()

    def open(self, entries: Sequence[Entry] = ()) -> Context:
        """Starts the workers if needed, and returns their context. Raises TileproofError if none can start."""
        if self._context is None:
            from tileproof.implementations.registry import backend_for
            from tileproof.run.jobs import open_worker

            specs = dict.fromkeys(entry.case.call.spec for entry in entries if entry.case)
            self.settings = replace(self.settings, backend=self.settings.backend or backend_for(specs))
            self._preload()
            generates = not specs or not all(spec.user_kernel for spec in specs)
            starts = []
            for device in self._devices(len(entries) or 1):
                settings = replace(self.settings, device=device)
                start = partial(open_worker, settings, self._known, self._run_id, generates)
                starts.append((start, None if device == "cpu" else device))
            self._context = replace(self.pool.start(starts), log=None)
        return self._context

    def submit(self, entry: Entry, smaller: Smaller | None = None, dump: Path | None = None) -> Future[Result]:
        from tileproof.run.jobs import run

        context = self.open()
        task = Task(partial(run, entry.origin, entry.id, self._deadline, smaller, dump), partial(_recover, entry))
        if why_not := entry.why_not_run(self.settings.max_elements):
            task.answer.set_result(context.result(entry, *why_not))
            return task.answer
        # The small cases together take at most half of the memory, and one large case runs beside them.
        at_once = max(self.pool.lanes, 1) * self._place[1] * (1 if context.platform.device == "cpu" else TASKS_AT_ONCE)
        task.large = task.alone = entry.working_bytes > host_memory() / 2 / at_once
        return self.pool.submit(task)

    def run(self, entry: Entry, smaller: Smaller | None = None, dump: Path | None = None) -> Result:
        return self.submit(entry, smaller, dump).result()

    def run_all(self, entries: Iterable[Entry]) -> Iterator[Result]:
        """Yields each result as it arrives."""
        return (answer.result() for answer in as_completed(list(map(self.submit, entries))))

    def __exit__(self, *_: object) -> None:
        self.pool.__exit__()

    def _preload(self) -> None:
        if self.settings.backend not in (None, "sim"):
            self.pool.forker.preload("torch")

    def _devices(self, cases: int) -> list[str | None]:
        """Returns the device of each worker. Every card gets one, since any of them may fail to start."""
        from tileproof.backends.choose import devices_for

        settings, (number, count) = self.settings, self._place
        devices = self.pool.first_worker.call(partial(devices_for, settings.backend, settings.device))
        if devices == [None]:
            return [settings.device] * min(self.pool.jobs, cases)
        devices = devices[number::count] or [devices[number % len(devices)]]
        return [devices[at % len(devices)] for at in range(settings.jobs or len(devices))]


class InThisProcess(Runner):
    """A runner that runs each case in the calling process, with no isolation, for a kernel that no worker can load."""

    def __init__(self, settings: Settings) -> None:
        self.settings, self._context = settings, None

    def open(self, entries: Sequence[Entry] = ()) -> Context:
        from tileproof.implementations.registry import backend_for
        from tileproof.run.context import open_context

        backend = self.settings.backend or backend_for([entries[0].valid_case.call.spec])
        known = read_known_failures(self.settings.known_failures)
        self._context = open_context(replace(self.settings, backend=backend), known)
        return self._context

    def run_all(self, entries: Iterable[Entry]) -> Iterator[Result]:
        from tileproof.run.one_case import run_case

        assert self._context is not None
        return map(partial(run_case, context=self._context), entries)


def _recover(entry: Entry, error: BaseException, context: Context) -> Result:
    return context.result(entry, error.status if isinstance(error, Lost) else "error", describe_error(error))
