"""The errors that users meet. Each message is complete, so none needs a traceback."""

import sysconfig
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_NOT_A_SPEC = (f"{Path(__file__).parent}/", sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"), "<")


class TileproofError(Exception):
    """The base of every error that tileproof raises on purpose."""


class BadInput(TileproofError, ValueError):
    """A call, option or file that can't be used as given."""


class TilingError(BadInput):
    """A tiling that is malformed, or that does not fit the chip."""


class BackendUnavailable(TileproofError):
    """A back end that was asked for can't run on this host."""


class Unsupported(TileproofError):
    """The back end's documented types, shapes or values exclude this case."""


class KernelError(TileproofError):
    """The kernel did not compile, or did not run to its end."""


class OutOfBounds(KernelError):
    """The kernel read or wrote past the end of a tensor."""


class GoldenError(TileproofError):
    """A stored golden is missing, stale or damaged."""


def counted(count: int, noun: str) -> str:
    """Returns "1 case" or "2 cases"."""
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def first_line(error: BaseException) -> str:
    """A foreign exception as one line, for a message of our own."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0]}" if lines else type(error).__name__


def describe_error(error: BaseException) -> str:
    """Returns the whole message of an error of ours or of the system, and one line of any other."""
    return str(error) if isinstance(error, TileproofError | OSError) and str(error) else first_line(error)


@contextmanager
def running_spec_code(what: str) -> Iterator[None]:
    """Turns a mistake in a spec's own function into a message that gives its file and line."""
    try:
        yield
    except (TileproofError, MemoryError):
        raise
    except Exception as error:
        wants_torch = "numpy.ndarray" in str(error)
        hint = "; a spec's reference gets numpy arrays, unless it is wrapped in tp.on_torch" * wants_torch
        raise BadInput(f"{what} raised {first_line(error)}{place_in_user_code(error)}{hint}") from error


def place_in_user_code(error: BaseException) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    theirs = [frame for frame in frames if not frame.filename.startswith(_NOT_A_SPEC)]
    return f" at {theirs[-1].filename}, line {theirs[-1].lineno}" if theirs else ""
