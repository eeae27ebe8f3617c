"""A worker's side of its connection.

On a card, several cases are in hand at once, each in a thread, so that inputs, goldens and verdicts are made while
a kernel runs. All launches take turns on the main thread, and the run is told whose turn it is.
"""

import faulthandler
import os
import signal
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any, NoReturn

from tileproof.errors import OutOfBounds, TileproofError, Unsupported
from tileproof.run import jobs
from tileproof.run.workers import describe_error


def serve(connection: Connection) -> NoReturn:
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)  # shows where a case hangs
    os.register_at_fork(after_in_child=connection.close)  # else a kernel's child would hide this process's death
    worker = _Serving(connection)
    threading.Thread(target=worker.receive, daemon=True).start()
    while True:
        worker.turns.get()()


class _Serving:
    def __init__(self, connection: Connection) -> None:
        self.connection, self.sending = connection, threading.Lock()
        self.turns: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self.spoilt_by: int | None = None

    def receive(self) -> None:
        while True:
            try:
                token, job, arguments, overlapped = self.connection.recv()
            except (EOFError, OSError):
                os._exit(0)
            if overlapped:
                sys.setswitchinterval(2e-4)  # else the card would wait for the other threads' turns
                work = partial(getattr(jobs, job), *arguments, in_turn=partial(self.in_turn, token))
                threading.Thread(target=self.answer, args=(token, work), daemon=True).start()
            else:
                self.turns.put(partial(self.answer, token, partial(getattr(jobs, job), *arguments)))

    def answer(self, token: int, work: Callable[[], Any]) -> None:
        try:
            answer = work()
        except (Exception, SystemExit) as error:
            ours = type(error).__module__ == TileproofError.__module__ or isinstance(error, OSError | MemoryError)
            answer = error if ours else TileproofError(describe_error(error))
        sys.stdout.flush()
        self.send("answer", token, answer)

    def send(self, *message: object) -> None:
        with self.sending:
            self.connection.send(message)

    def in_turn(self, token: int, launch: Callable[[], Any]) -> Any:
        outcome: Future[Any] = Future()

        def turn() -> None:
            if self.spoilt_by not in (None, token):
                return  # a card that has faulted would fail a right kernel; this case goes to the next worker
            self.send("launch", token, None)
            try:
                outcome.set_result(launch())
            except (Exception, SystemExit) as error:
                if not isinstance(error, Unsupported | OutOfBounds):
                    self.spoilt_by = token
                outcome.set_exception(error)
            self.send("launch", None, self.spoilt_by)

        self.turns.put(turn)
        return outcome.result()
