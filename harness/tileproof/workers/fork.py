"""The one way in which tileproof forks, and what it does with a child's output."""

import ctypes
import os
import signal
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import Pipe
from pathlib import Path
from typing import TypeVar

from tileproof.errors import TileproofError, describe_error

Answer = TypeVar("Answer")
_PR_SET_PDEATHSIG = 1


def fork(work: Callable[[], object]) -> int:
    """Returns the pid of a child that calls `work` and then exits. On Linux, the child dies with its parent."""
    flush_output()
    if pid := os.fork():
        return pid
    try:
        if sys.platform == "linux":
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        work()
        os._exit(0)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def in_a_fork(work: Callable[[], Answer]) -> Answer:
    """Returns what `work` returns in a child process, or raises what it raises there."""
    ours, theirs = Pipe(duplex=False)
    with ours, theirs:
        pid = fork(lambda: theirs.send(answer_or_error(work)))
        theirs.close()
        try:
            answer: Answer | BaseException = ours.recv()
        except EOFError:
            raise TileproofError(
                f"its process ended with status {os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])}"
            ) from None
        except BaseException:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
            raise
        os.waitpid(pid, 0)
    if isinstance(answer, BaseException):
        raise answer
    return answer


def answer_or_error(work: Callable[[], Answer]) -> Answer | BaseException:
    """Returns what `work` returns, or else its error in a form that can be sent to another process."""
    try:
        return work()
    except (Exception, SystemExit) as error:
        can_be_sent = type(error).__module__ == TileproofError.__module__ or isinstance(error, OSError | MemoryError)
        return error if can_be_sent else TileproofError(describe_error(error))
    finally:
        flush_output()


def flush_output() -> None:
    """Flushes Python's stdout and all of C's output streams."""
    with suppress(OSError, ValueError, AttributeError):  # The user's code may have closed or removed the stream.
        sys.stdout.flush()
    ctypes.CDLL(None).fflush(None)


def print_to(log: Path) -> None:
    """Redirects this process's stdout and stderr, including what C code prints, to the end of `log`."""
    with log.open("ab") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
