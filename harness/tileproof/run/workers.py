"""Worker processes, so that a crash or a hang costs one case."""

import itertools
import os
import signal
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import AbstractContextManager, suppress
from multiprocessing.connection import Connection
from queue import LifoQueue
from typing import Any, TypeVar

from tileproof.errors import TileproofError, first_line
from tileproof.parallel import core_count
from tileproof.run.forker import Forker

Job = TypeVar("Job")
Answer = TypeVar("Answer")
_MOST_DEFAULT_JOBS = 8
_LOG_BYTES, _LOG_LINES = 6000, 30
_LONGEST_WAIT = 2**21  # seconds; poll counts milliseconds in 32 bits
_numbers = itertools.count()


def default_jobs() -> int:
    return min(core_count(), _MOST_DEFAULT_JOBS)


class Lost(TileproofError):
    """A worker died or hung, and has been ended."""

    def __init__(self, status: str, reason: str, log: str = "", killed: bool = False) -> None:
        super().__init__(reason)
        self.status, self.log, self.killed = status, log, killed


class Worker:
    """One process, started at first use. It runs the functions of `tileproof.run.jobs`, by name."""

    def __init__(self, forker: Forker) -> None:
        self._forker, self._pid = forker, 0
        self._connection: Connection | None = None
        self.log_file = forker.scratch / f"worker{next(_numbers)}.log"

    @property
    def started(self) -> bool:
        return self._connection is not None

    def send(self, token: int, job: str, *arguments: object, overlapped: bool = False) -> None:
        if self._connection is None:
            self._pid, self._connection = self._forker.fork()
        with suppress(OSError):  # `receive` will find it dead
            self._connection.send((token, job, arguments, overlapped))

    def receive(self, timeout: float | None) -> tuple[str, Any, Any]:
        assert self._connection is not None
        try:
            if self._connection.poll(timeout and min(timeout, _LONGEST_WAIT)):
                return tuple(self._connection.recv())
        except (EOFError, OSError):
            code = self.retire()
            how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with code {code}"
            killed = code == -signal.SIGKILL
            reason = f"its process {how}" + ", most likely for lack of memory" * killed
            raise Lost("crashed", reason, self.log(), killed) from None
        os.kill(self._pid, signal.SIGUSR1)
        time.sleep(0.05)  # for it to write its stack to the log
        self.retire()
        raise Lost("timeout", f"no result in {timeout:g} s (--timeout)", self.log())

    def call(self, job: str, *arguments: object, timeout: float | None = None) -> Any:
        self.send(0, job, *arguments)
        answer = self.receive(timeout)[2]
        if isinstance(answer, BaseException):
            raise answer
        return answer

    def log(self) -> str:
        """The end of what it has printed since `clear_log`."""
        with suppress(FileNotFoundError), self.log_file.open("rb") as file:
            file.seek(max(file.seek(0, os.SEEK_END) - _LOG_BYTES, 0))
            lines = file.read().decode(errors="replace").splitlines()
            return "\n".join(_without_our_frames(lines)[-_LOG_LINES:]).strip()
        return ""

    def clear_log(self) -> None:
        with suppress(FileNotFoundError):
            if self.log_file.stat().st_size:
                os.truncate(self.log_file, 0)

    def retire(self) -> int:
        """Ends the process, and returns its exit code. The next job gets a new one."""
        connection, self._connection = self._connection, None
        if connection is None:
            return 0
        with connection:
            return self._forker.end(self._pid)


def _without_our_frames(lines: list[str]) -> list[str]:
    """A dump of every thread's stack is mostly the harness, which would push the kernel's own output out."""
    ours = (
        f"{os.sep}tileproof{os.sep}run{os.sep}",
        "threading.py",
        f"multiprocessing{os.sep}",
        "concurrent",
        "<string>",
    )
    kept = [
        line
        for line in lines
        if line.strip()
        and not line.startswith("Extension modules:")
        and not (line.startswith('  File "') and any(part in line for part in ours))
    ]
    following = [*kept[1:], ""]
    return [a for a, b in zip(kept, following, strict=False) if not a.startswith("Thread 0x") or b.startswith("  File")]


class Workers(AbstractContextManager["Workers"]):
    """For jobs that open no device."""

    def __init__(self, count: int) -> None:
        self._forker, self._count = Forker(max(core_count() // count, 1)), count

    def map(self, function: Callable[[Worker, Job], Answer], jobs: Iterable[Job]) -> Iterator[Answer]:
        """Each answer as it arrives."""
        idle: LifoQueue[Worker] = LifoQueue()
        for _ in range(self._count):
            idle.put(Worker(self._forker))

        def with_a_worker(job: Job) -> Answer:
            worker = idle.get()
            try:
                return function(worker, job)
            finally:
                idle.put(worker)

        threads = ThreadPoolExecutor(self._count)
        try:
            for future in as_completed([threads.submit(with_a_worker, job) for job in jobs]):
                yield future.result()
        finally:
            threads.shutdown(wait=False, cancel_futures=True)

    def __exit__(self, *_: object) -> None:
        self._forker.close()


def describe_error(error: BaseException) -> str:
    return str(error) if isinstance(error, TileproofError | OSError) and str(error) else first_line(error)
