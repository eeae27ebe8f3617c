"""A run's results as they arrive: a line of JSON for the run, and then one for each case.

A folder has its journal until the run finishes, and `results.parquet` from then on.
"""

import fcntl
import json
from collections.abc import Iterable
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path

from tileproof.errors import BadInput
from tileproof.files import replacing
from tileproof.report.record import Run
from tileproof.result import Result

JOURNAL = "unfinished.jsonl"
_PLACEHOLDER = """<!doctype html><meta charset="utf-8"><title>UNFINISHED run</title><h1>This run has not finished</h1>
<p>It is still going, or was killed. <code>tileproof report</code> shows what it has so far, and
<code>tileproof run --resume</code> finishes it."""


class Journal(AbstractContextManager["Journal"]):
    """The file to which a run appends its results. It is locked, so that two processes never work on one run."""

    def __init__(self, root: Path, run: Run) -> None:
        self.folder = root / run.id
        self.path = self.folder / JOURNAL
        if not self.path.exists():
            try:
                self.folder.mkdir(parents=True, exist_ok=True)
            except OSError as error:
                raise OSError(f"{self.folder} can't be made: {error.strerror}") from None
            with replacing(self.path) as file:
                file.write(_line(run.to_json()))
        self._file = self.path.open("r+b", buffering=0)
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise BadInput(f"the run {run.id} is still going in another process") from None
        self._file.seek(self._file.truncate(self._file.readall().rfind(b"\n") + 1))  # A kill may leave half a line.
        with replacing(self.folder / "report.html") as file:
            file.write(_PLACEHOLDER.encode())

    def add(self, results: Iterable[Result]) -> None:
        text = b"".join(_line(vars(result)) for result in results)
        try:
            while text:
                text = text[self._file.write(text) :]
        except OSError as error:
            raise OSError(
                f"{self.path} can't be written: {error.strerror}; the results so far are kept, for --resume"
            ) from None

    def __exit__(self, *_: object) -> None:
        self._file.close()


def read_header(path: Path) -> Run:
    with path.open("rb") as file:
        return replace(Run.from_json(json.loads(file.readline())), unfinished="it was cut short, or is still going")


def read_results(path: Path, unreadable: list[str]) -> list[Result]:
    """Returns the results in a journal. A damaged line is left out, and noted in `unreadable`."""
    results = {}
    for number, line in enumerate(path.read_bytes().split(b"\n")[1:-1], 2):
        try:
            result = Result(**json.loads(line))
            results[result.case_id] = result
        except (ValueError, TypeError, AttributeError):
            unreadable.append(f"{path}, line {number} is damaged, so its case has no result")
    return list(results.values())


def _line(record: object) -> bytes:
    return json.dumps(record).encode() + b"\n"
