"""The pool of workers behind every command."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, InvalidStateError, as_completed
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any, TypeVar

from tileproof.errors import BackendUnavailable, TileproofError
from tileproof.parallel import core_count
from tileproof.workers.forker import Forker
from tileproof.workers.lane import Backlog, Lane, Task
from tileproof.workers.worker import Worker

Key = TypeVar("Key")
_MOST_DEFAULT_JOBS = 8


class Pool(AbstractContextManager["Pool"]):
    """A pool of worker processes, whose libraries load in the background. `pools` pools share this host's cores."""

    def __init__(self, jobs: int | None, warm_up: str, timeout: float | None = None, pools: int = 1) -> None:
        self.jobs = jobs or (min(core_count(), _MOST_DEFAULT_JOBS) if pools == 1 else 1)
        self.forker = Forker(max(core_count() // (self.jobs * pools), 1), warm_up)
        self.first_worker = Worker(self.forker)  # It can be called until `start`, and then joins the pool.
        self.lanes, self.notes = 0, list[str]()
        self._timeout, self._backlog, self._lock, self._stopped = timeout, Backlog(), threading.Lock(), False

    def start(self, starts: Sequence[tuple[Callable[[Path], Any] | None, str | None]]) -> Any:
        """Starts a worker for each pair of a set-up function and a card. Returns the earliest set-up's result."""
        first: Future[Any] = Future()
        self.lanes = len(starts)
        for at, (start, card) in enumerate(starts):
            lane = Lane(Worker(self.forker) if at else self.first_worker, self._backlog, start, card, self._timeout)
            threading.Thread(target=self._work, args=(lane, first), daemon=True).start()
        return first.result()

    def submit(self, task: Task) -> Future[Any]:
        self._backlog.add(task)
        return task.answer

    def map(self, works: Mapping[Key, Callable[[], Any]]) -> Iterator[tuple[Key, Any]]:
        """Runs the functions in workers. Yields each key with its function's result or exception, as they arrive."""
        self.start([(None, None)] * max(min(self.jobs, len(works)), 1))
        keys = {self.submit(Task(work)): key for key, work in works.items()}
        return ((keys[answer], answer.result()) for answer in as_completed(keys))

    def stop(self) -> None:
        """Tells every worker to end, and does not wait for them."""
        self._stopped = True
        self._backlog.abandon(BackendUnavailable("the run is over"))
        self.forker.stop()

    def __exit__(self, *_: object) -> None:
        self.stop()
        self.forker.close()

    def _work(self, lane: Lane, first: Future[Any]) -> None:
        try:
            lane.open()
            with suppress(InvalidStateError):
                first.set_result(lane.started)
            lane.work()
        except Exception as error:
            with self._lock:
                self.lanes -= 1
                is_last = not self.lanes or not isinstance(error, TileproofError)
            if lane.card and not self._stopped:
                self.notes.append(f"{lane.card} was dropped, since it kept failing to start: {error}")
            if is_last:
                self._backlog.abandon(error)
                with suppress(InvalidStateError):
                    first.set_exception(error)
