"""Keeping one worker busy, and deciding which case is to blame when it is lost."""

from __future__ import annotations

import fcntl
import itertools
import os
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from tileproof.errors import BadInput, TileproofError
from tileproof.run.result import WENT_WRONG, LastResult, Platform, Result
from tileproof.run.settings import Settings
from tileproof.run.workers import Lost, Worker, describe_error

if TYPE_CHECKING:
    from tileproof.run.entries import Entry
    from tileproof.run.shrinking import Smaller

CASES_IN_HAND = 4  # on a card
_ATTEMPTS_TO_START = 3
_SECONDS_TO_START = 900  # opening a back end may build or load for minutes


@dataclass(eq=False)
class Job:
    """A `large` one waits until no other large one runs on this host. One that is `alone` shares no worker."""

    entry: Entry
    smaller: Smaller | None = None
    dump: Path | None = None
    large: bool = False
    alone: bool = False
    outcome: Future[Result] = field(default_factory=Future)


class Backlog:
    def __init__(self) -> None:
        self._jobs: deque[Job] = deque()
        self._changed = threading.Condition()
        self._failure: BaseException | None = None

    def add(self, job: Job, first: bool = False) -> None:
        with self._changed:
            if self._failure:
                job.outcome.set_exception(self._failure)
            else:
                self._jobs.insert(0 if first else len(self._jobs), job)
                self._changed.notify()

    def take(self, idle: bool) -> Job | None:
        """A lane that is idle waits, and gets None only when the run is over."""
        with self._changed:
            self._changed.wait_for(lambda: self._jobs or self._failure or not idle)
            return self._jobs.popleft() if self._jobs and (idle or not self._jobs[0].alone) else None

    def abandon(self, failure: BaseException) -> None:
        with self._changed:
            self._failure = self._failure or failure
            while self._jobs:
                self._jobs.pop().outcome.set_exception(self._failure)
            self._changed.notify_all()


@dataclass
class Lane:
    """`settings` name its device. `finish` completes each result; `opened` hears of each start."""

    worker: Worker
    settings: Settings
    backlog: Backlog
    deadline: float | None
    logged: bool
    generates: bool  # some of the run's kernels are generated ones
    opened: Callable[[Platform], None]
    finish: Callable[[Entry, Result], Result]
    _platform: Platform | None = None
    _running: dict[int, Job] = field(default_factory=dict)
    _launching: int | None = None

    def work(self) -> None:
        """Until the run is over. If it raises, its cases are back in the backlog."""
        tokens = itertools.count()
        try:
            self._start()
            while job := self.backlog.take(idle=True):
                self._running[token := next(tokens)] = job
                with _large_case_lock() if job.large else nullcontext():
                    if not self.worker.started:
                        self._start()
                    self.worker.clear_log()
                    self._send(token)
                    while self._running:
                        while self._has_room() and (job := self.backlog.take(idle=False)):
                            self._running[token := next(tokens)] = job
                            self._send(token)
                        if self._running:
                            self._hear()
        finally:
            self._hand_back()

    @property
    def _on_a_card(self) -> bool:
        return self._platform is not None and self._platform.device != "cpu"

    def _has_room(self) -> bool:
        in_hand = self._running.values()
        return self._on_a_card and 0 < len(in_hand) < CASES_IN_HAND and not any(job.alone for job in in_hand)

    def _start(self) -> None:
        attempts = _ATTEMPTS_TO_START if self.settings.device not in (None, "cpu") else 1
        log = self.worker.log_file if self.logged else None
        for attempt in range(1, attempts + 1):
            try:
                self._platform = self.worker.call(
                    "open_platform", self.settings, log, self.generates, timeout=_SECONDS_TO_START
                )
                return self.opened(self._platform)
            except TileproofError as error:
                self.worker.retire()
                if attempt == attempts or isinstance(error, BadInput):
                    raise
        return None

    def _send(self, token: int) -> None:
        job = self._running[token]
        if self.deadline is not None and time.monotonic() > self.deadline:
            self._settle(token, job.entry.result("skipped", "not started within --time-limit"))
        else:
            arguments = (job.entry.origin, job.entry.id, self.settings, job.smaller, job.dump)
            self.worker.send(token, "run", *arguments, overlapped=self._on_a_card)

    def _hear(self) -> None:
        try:
            kind, token, answer = self.worker.receive(self.settings.timeout)
        except Lost as loss:
            return self._blame(loss)
        if kind == "launch":
            self._launching = answer if token is None else token
            return None
        entry = self._running[token].entry
        if isinstance(answer, MemoryError):
            self.worker.retire()
            return self._blame(
                Lost("crashed", f"out of memory ({answer})".removesuffix(" ()"), self.worker.log(), True)
            )
        if is_last := isinstance(answer, LastResult):
            answer = answer.result
        result = answer if isinstance(answer, Result) else entry.result("error", describe_error(answer))
        spoilt = self._on_a_card and self._launching == token
        self._settle(token, result, self.worker.log() if result.status in WENT_WRONG else "")
        if spoilt or is_last:  # after a core fault or time-out, a process can't use its card again
            self.worker.retire()
            self._hand_back()
        return None

    def _blame(self, loss: Lost) -> None:
        """The case whose kernel was running, unless memory ran out. Where that is unclear, each runs again alone."""
        token = next(iter(self._running)) if len(self._running) == 1 else None if loss.killed else self._launching
        if token is None:
            for job in self._running.values():
                job.alone = True
        else:
            self._settle(token, self._running[token].entry.result(loss.status, str(loss)), loss.log)
        self._hand_back()

    def _settle(self, token: int, result: Result, log: str = "") -> None:
        assert self._platform is not None
        job = self._running[token]
        detail = f"{result.detail.rstrip()}\nthe end of its log:\n{log}" if log else result.detail
        job.outcome.set_result(self.finish(job.entry, replace(result, detail=detail, device=self._platform.device)))
        del self._running[token]

    def _hand_back(self) -> None:
        self._launching = None
        while self._running:
            self.backlog.add(self._running.popitem()[1], first=True)


@contextmanager
def _large_case_lock() -> Iterator[None]:
    """It is a file, so that it holds across pytest-xdist's workers and other runs too."""
    with Path(tempfile.gettempdir(), f"tileproof-large-case-{os.getuid()}.lock").open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield
