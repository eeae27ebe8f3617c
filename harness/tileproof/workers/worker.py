"""The pool's side of one worker process."""

import itertools
import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from tileproof.errors import TileproofError
from tileproof.workers.forker import Forker
from tileproof.workers.serving import Message

_LONGEST_WAIT = 2**21  # In seconds. `poll` counts milliseconds in 32 bits.
_numbers = itertools.count()


class Lost(TileproofError):
    """A worker died or hung, and has been ended. `status` is `crashed` or `timeout`."""

    def __init__(self, status: str, reason: str, out_of_memory: bool = False) -> None:
        super().__init__(reason)
        self.status, self.out_of_memory = status, out_of_memory


class Worker:
    """A handle to one worker process, which starts at its first use. It runs pickled functions with no arguments."""

    def __init__(self, forker: Forker) -> None:
        self._forker, self._pid = forker, 0
        self._connection: Connection | None = None
        self.log = forker.scratch / f"worker{next(_numbers)}.log"

    @property
    def started(self) -> bool:
        return self._connection is not None

    def send(self, token: int, work: Callable[[], Any], overlaps: bool = False) -> None:
        if self._connection is None:
            self._pid, self._connection = self._forker.fork()
        with suppress(OSError):  # `receive` will find that it is dead.
            self._connection.send((token, work, overlaps))

    def receive(self, timeout: float | None) -> Message:
        assert self._connection is not None
        try:
            if self._connection.poll(timeout and min(timeout, _LONGEST_WAIT)):
                return Message(*self._connection.recv())
        except (EOFError, OSError):
            if (code := self.retire()) == -signal.SIGKILL:
                raise Lost(
                    "crashed", "its process was killed by SIGKILL, most likely for lack of memory", True
                ) from None
            how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with code {code}"
            raise Lost("crashed", f"its process {how}") from None
        os.kill(self._pid, signal.SIGUSR1)
        time.sleep(0.05)  # It writes its stack to the log.
        self.retire()
        raise Lost("timeout", f"no result in {timeout:g} s (--timeout)")

    def call(self, work: Callable[[], Any], timeout: float | None = None) -> Any:
        self.send(0, work)
        if isinstance(answer := self.receive(timeout).answer, BaseException):
            raise answer
        return answer

    def retire(self) -> int:
        """Ends the process, and returns its exit code. The next task gets a new process."""
        connection, self._connection = self._connection, None
        if connection is None:
            return 0
        with connection:
            return self._forker.end(self._pid)
