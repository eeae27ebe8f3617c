"""Keeping one worker busy, and deciding which task is to blame when that worker is lost."""

import fcntl
import itertools
import os
import tempfile
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from tileproof.errors import BadInput, TileproofError
from tileproof.workers.worker import Lost, Worker

TASKS_AT_ONCE = 4  # A worker on a card has this many tasks. Any other worker has one.
_ATTEMPTS_TO_START = 3
_SECONDS_TO_START = 900  # Opening a back end may build or load for minutes.


@dataclass(eq=False)
class Task:
    """A function to run in a worker, and the future for its answer.

    If `work` raises or its worker dies, `recover(error, lane.started)` gives the answer instead.
    """

    work: Callable[[], Any]
    recover: Callable[[BaseException, Any], Any] = lambda error, started: error
    large: bool = False  # It waits until no other large task runs on this host.
    alone: bool = False  # It shares its worker with no other task.
    answer: Future[Any] = field(default_factory=Future)


class Backlog:
    """The queue of tasks that wait for a worker. All lanes share it."""

    def __init__(self) -> None:
        self._tasks: deque[Task] = deque()
        self._changed = threading.Condition()
        self._failure: BaseException | None = None

    def add(self, task: Task, first: bool = False) -> None:
        with self._changed:
            if self._failure:
                task.answer.set_exception(self._failure)
            else:
                self._tasks.insert(0 if first else len(self._tasks), task)
                self._changed.notify()

    def take(self, idle: bool) -> Task | None:
        """Returns the next task, or None. If `idle`, it waits for one, and returns None only when the run is over.

        If not `idle`, it does not wait, and does not take a task that must run alone.
        """
        with self._changed:
            self._changed.wait_for(lambda: self._tasks or self._failure or not idle)
            return self._tasks.popleft() if self._tasks and (idle or not self._tasks[0].alone) else None

    def abandon(self, failure: BaseException) -> None:
        with self._changed:
            self._failure = self._failure or failure
            while self._tasks:
                self._tasks.pop().answer.set_exception(self._failure)
            self._changed.notify_all()


@dataclass
class Lane:
    """The loop that feeds tasks to one worker, and replaces the worker's process when it dies.

    `start(log)` runs in each new process before any task, and `started` is what it returned.
    """

    worker: Worker
    backlog: Backlog
    start: Callable[[Path], Any] | None
    card: str | None
    timeout: float | None
    started: Any = None
    _running: dict[int, Task] = field(default_factory=dict)
    _launching: int | None = None
    _tokens: Iterator[int] = field(default_factory=itertools.count)

    def open(self) -> None:
        """Runs `start` in the worker. On a card, it tries several times before it raises."""
        for attempt in range(1, _ATTEMPTS_TO_START + 1):
            try:
                self.started = self.start and self.worker.call(partial(self.start, self.worker.log), _SECONDS_TO_START)
                return
            except TileproofError as error:
                self.worker.retire()
                if attempt == _ATTEMPTS_TO_START or not self.card or isinstance(error, BadInput):
                    raise

    def work(self) -> None:
        """Runs tasks until the pool stops. If it raises, it first returns its unfinished tasks to the backlog."""
        try:
            while task := self.backlog.take(idle=True):
                self._running[token := next(self._tokens)] = task
                with _large_task_lock() if task.large else nullcontext():
                    if not self.worker.started:
                        self.open()
                    with suppress(FileNotFoundError):
                        if self.worker.log.stat().st_size:
                            os.truncate(self.worker.log, 0)
                    self.worker.send(token, task.work, bool(self.card))
                    while self._running:
                        while self._has_room() and (task := self.backlog.take(idle=False)):
                            self._running[token := next(self._tokens)] = task
                            self.worker.send(token, task.work, overlaps=True)
                        self._hear()
        finally:
            self._hand_back()

    def _has_room(self) -> bool:
        tasks = self._running.values()
        return bool(self.card) and len(tasks) < TASKS_AT_ONCE and not any(task.alone for task in tasks)

    def _hear(self) -> None:
        try:
            message = self.worker.receive(self.timeout)
            if isinstance(message.answer, MemoryError):
                self.worker.retire()
                raise Lost("crashed", f"out of memory ({message.answer})".removesuffix(" ()"), out_of_memory=True)
        except Lost as loss:
            self._blame(loss)
            return
        if message.is_turn:
            self._launching = message.token
        elif message.token is not None:
            self._settle(message.token, message.answer)
        if message.is_last:
            self.worker.retire()
            self._hand_back()

    def _blame(self, loss: Lost) -> None:
        """Fails the task that caused the worker's loss. If that task is not known, each one runs again alone."""
        launching = None if loss.out_of_memory else self._launching
        if (token := next(iter(self._running)) if len(self._running) == 1 else launching) is not None:
            self._settle(token, loss)
        else:
            for task in self._running.values():
                task.alone = True
        self._hand_back()

    def _settle(self, token: int, answer: Any) -> None:
        task = self._running[token]
        task.answer.set_result(task.recover(answer, self.started) if isinstance(answer, BaseException) else answer)
        del self._running[token]

    def _hand_back(self) -> None:
        self._launching = None
        while self._running:
            self.backlog.add(self._running.popitem()[1], first=True)


@contextmanager
def _large_task_lock() -> Iterator[None]:
    """Holds the lock that lets one large task run at a time. It is a file, so it also holds across processes."""
    with Path(tempfile.gettempdir(), f"tileproof-large-case-{os.getuid()}.lock").open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield
