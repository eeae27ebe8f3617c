"""Worker processes, so that a crash or a hang costs one case.

This module imports nothing heavy: a worker's thread counts must be set before numpy loads.
"""

import importlib
import multiprocessing
import os
import signal
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from contextlib import AbstractContextManager
from queue import LifoQueue
from typing import Any, TypeVar

from pebble import ProcessExpired, ProcessPool

from tileproof.errors import TileproofError, first_line

Job = TypeVar("Job")
Answer = TypeVar("Answer")
_MOST_DEFAULT_JOBS = 8


def core_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def default_jobs() -> int:
    return min(core_count(), _MOST_DEFAULT_JOBS)


class Worker:
    """One process, started at first use. It runs the functions of `tileproof.run.jobs`, by name."""

    def __init__(self, scratch: str, threads: int) -> None:
        self._arguments = (scratch, threads)
        self._pool: ProcessPool | None = None
        self._closed = False
        self._latest: Future[Any] | None = None
        self.prepared: Future[Any] | None = None

    def submit(self, function: str, *arguments: object, timeout: float | None = None) -> Future[Any]:
        if self._closed:
            raise RuntimeError("the worker is closed")
        if self._pool is None:
            # Spawned, since a process that has started an NPU or torch's threads can't be forked.
            context: Any = multiprocessing.get_context("spawn")
            self._pool = ProcessPool(1, initializer=_start, initargs=list(self._arguments), context=context)
        self._latest = self._pool.schedule(_call, [function, *arguments], timeout=timeout)
        return self._latest

    def retire(self) -> None:
        """Ends the process. The next job gets a new one."""
        pool, self._pool, self.prepared = self._pool, None, None
        if pool is not None:
            pool.stop()  # type: ignore[no-untyped-call]
            pool.join()
        if self._latest is not None:
            self._latest.cancel()  # a stopped pool leaves whoever waits for its job waiting

    def close(self) -> None:
        self._closed = True
        self.retire()


class Workers(AbstractContextManager["Workers"]):
    def __init__(self, count: int) -> None:
        # A worker that is killed can't tidy up, so its temporary files lie in a folder that we remove.
        self._scratch = tempfile.TemporaryDirectory(prefix="tileproof-", ignore_cleanup_errors=True)
        self.all = [Worker(self._scratch.name, max(core_count() // count, 1)) for _ in range(count)]

    def map(self, function: Callable[[Worker, Job], Answer], jobs: Iterable[Job]) -> Iterator[Answer]:
        """Each answer as it arrives."""
        idle: LifoQueue[Worker] = LifoQueue()
        for worker in reversed(self.all):
            idle.put(worker)

        def with_a_worker(job: Job) -> Answer:
            worker = idle.get()
            try:
                return function(worker, job)
            finally:
                idle.put(worker)

        threads = ThreadPoolExecutor(len(self.all))
        try:
            for future in as_completed([threads.submit(with_a_worker, job) for job in jobs]):
                yield future.result()
        finally:
            threads.shutdown(wait=False, cancel_futures=True)

    def __exit__(self, *_: object) -> None:
        with ThreadPoolExecutor(len(self.all)) as threads:
            list(threads.map(Worker.close, self.all))
        self._scratch.cleanup()


def describe_death(exit_code: int) -> str:
    return f"was killed by {signal.Signals(-exit_code).name}" if exit_code < 0 else f"exited with code {exit_code}"


def describe_error(error: BaseException) -> str:
    if isinstance(error, ProcessExpired):
        return f"its process {describe_death(error.exitcode)}"
    return str(error) if isinstance(error, TileproofError | OSError) and str(error) else first_line(error)


def _start(scratch: str, threads: int) -> None:
    tempfile.tempdir = scratch
    os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"
    for name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"):
        os.environ.setdefault(name, str(threads))
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _call(function: str, *arguments: object) -> Any:
    return getattr(importlib.import_module("tileproof.run.jobs"), function)(*arguments)
