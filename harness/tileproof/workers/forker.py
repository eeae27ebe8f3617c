"""A process that loads the libraries once, and forks each worker from itself.

A process that has started a card or torch's threads can't be forked, so the run's own process never is. The forker
also outlives a killed run just long enough to end every worker.
"""

import gc
import importlib
import os
import pkgutil
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
from contextlib import suppress
from functools import partial
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle, send_handle
from pathlib import Path
from typing import Any, NoReturn

from tileproof.errors import BackendUnavailable
from tileproof.workers import serving
from tileproof.workers.fork import fork

_BOOT = "import sys; sys.path[:] = sys.argv[4:]; from tileproof.workers.forker import serve; serve(*sys.argv[1:4])"
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
_HUGE_PAGES = {"THP_MEM_ALLOC_ENABLE": "1"}  # torch then uses huge pages for large tensors, as numpy does.


class Forker:
    """A handle to the process that forks workers. It first calls `warm_up`, a `module:name`, to load libraries."""

    def __init__(self, threads: int, warm_up: str) -> None:
        # A worker that is killed can't tidy up, so its temporary files lie in a folder that is removed for it.
        self.scratch = Path(tempfile.mkdtemp(prefix="tileproof-"))
        self._connection, theirs = Pipe()
        self._lock = threading.Lock()
        self._loading = True
        self._process = subprocess.Popen(
            [sys.executable, "-c", _BOOT, str(theirs.fileno()), self.scratch, warm_up, *sys.path],
            env={
                **dict.fromkeys(_THREAD_VARIABLES, str(threads)),
                **_HUGE_PAGES,
                **os.environ,
                "TORCH_DEVICE_BACKEND_AUTOLOAD": "0",
            },
            stdin=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
            start_new_session=True,  # Ctrl-C, or a kill of the run's process group, must not reach it.
        )
        theirs.close()

    def preload(self, module: str) -> None:
        with self._lock, suppress(OSError):
            self._connection.send(("import", module))

    def fork(self) -> tuple[int, Connection]:
        ours, theirs = Pipe()
        with theirs:
            return self._ask("fork", sys.path, theirs), ours

    def end(self, pid: int) -> int:
        """Kills the worker and its children, and returns its exit code. A dead worker keeps its original code."""
        return int(self._ask("end", pid))

    def stop(self) -> None:
        if self._loading:  # It is still loading, so it has no workers.
            self._process.kill()
        with self._lock:
            self._connection.close()

    def close(self) -> None:
        self.stop()
        self._process.wait()
        shutil.rmtree(self.scratch, ignore_errors=True)

    def _ask(self, request: str, argument: object, handle: Connection | None = None) -> Any:
        try:
            with self._lock:
                self._connection.send((request, argument))
                if handle:
                    send_handle(self._connection, handle.fileno(), self._process.pid)
                answer, self._loading = self._connection.recv(), False
                return answer
        except (EOFError, OSError):
            raise BackendUnavailable("the process that starts the workers has died") from None


def serve(descriptor: str, scratch: str, warm_up: str) -> NoReturn:
    connection, tempfile.tempdir, sys.argv = Connection(int(descriptor)), scratch, ["tileproof"]
    workers: set[int] = set()
    try:
        gc.disable()
        pkgutil.resolve_name(warm_up)()
        while True:
            request, argument = connection.recv()
            if request == "import":
                with suppress(Exception):  # The worker that needs the module will report the error.
                    importlib.import_module(argument)
            elif request == "end":
                workers.discard(argument)
                connection.send(_end(argument))
            else:
                sys.path[:], handle = argument, recv_handle(connection)
                gc.freeze()
                pid = fork(partial(_become_a_worker, connection, handle))
                with suppress(OSError):
                    os.setpgid(pid, pid)
                os.close(handle)
                workers.add(pid)
                connection.send(pid)
    except (EOFError, ConnectionError):
        pass
    except BaseException:
        traceback.print_exc()
    for pid in workers:
        _end(pid)
    shutil.rmtree(scratch, ignore_errors=True)
    os._exit(0)


def _become_a_worker(forkers: Connection, handle: int) -> None:
    forkers.close()
    os.setpgid(0, 0)
    gc.enable()
    with suppress(OSError):  # When memory runs out, the system is to kill a worker, and not the run.
        Path("/proc/self/oom_score_adj").write_text("1000")
    serving.serve(Connection(handle))


def _end(pid: int) -> int:
    with suppress(OSError):
        os.killpg(pid, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
