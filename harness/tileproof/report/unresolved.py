"""The failures of earlier runs that no later run has cleared, for `--last-failed` and `--gate`."""

import json
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from tileproof.report.history import Stored, readable
from tileproof.result import FAILING, UNDECIDED

# When a nightly report is made, that night's run is younger than this, and the previous night's run is older.
FRESH_HOURS = 20


class Key(NamedTuple):
    """The identity of a case across runs. A later result replaces an earlier one only if their keys are equal."""

    case_id: str
    where: tuple[str, str, str]
    seed: int
    source: tuple[str | None, str | None]


class Ledger:
    """The case statuses of several runs, which are given oldest first. Each run is read once, when it is needed."""

    def __init__(self, runs: Sequence[Stored], unreadable: list[str]) -> None:
        self.runs, self._unreadable = runs, unreadable
        self._statuses: dict[str, dict[Key, str]] = {}

    def in_force(self) -> list[Stored]:
        """Returns the runs whose failures still count, newest first.

        A run counts if it started within FRESH_HOURS of the newest. It also counts if it shares a case with the newest,
        and has more cases than every later run.
        """
        newest, found, widest = self.runs[-1], [], -1
        for each in reversed(self.runs):
            is_recent = each.run.hours_old - newest.run.hours_old < FRESH_HOURS
            if is_recent or (width(each) > widest and self._ids(each) & self._ids(newest)):
                found.append(each)
            widest = max(widest, width(each) if not each.run.unfinished else 0)
        return found

    def statuses(self, stored: Stored) -> dict[Key, str]:
        if stored.run.id not in self._statuses:
            where, seed = stored.run.where, stored.run.option("seed", 0)
            self._statuses[stored.run.id] = {
                Key(case_id, where, seed, _source(recipe)): status
                for _, table in readable([stored], ["case_id", "recipe", "status"], self._unreadable)
                for case_id, recipe, status in table[["case_id", "recipe", "status"]].to_numpy().tolist()
            }
        return self._statuses[stored.run.id]

    def later_than(self, stored: Stored) -> Sequence[Stored]:
        return self.runs[self.runs.index(stored) + 1 :]

    def failures(self, stored: Stored) -> set[Key]:
        """Returns the run's failures that no later run has cleared.

        A failure is cleared if its case has since passed, xfailed, been unsupported, or left the same selection.
        """
        if not stored.run.unfinished and not any(stored.summary["counts"].get(status) for status in FAILING):
            return set()
        found = {key for key, status in self.statuses(stored).items() if status in FAILING}
        for later in self.later_than(stored):
            if found and (statuses := self.statuses(later)):
                found = {key for key in found if statuses.get(key) not in ("passed", "xfailed", "unsupported")}
                if is_a_repeat(later, stored) and later.run.option("random_seed") == stored.run.option("random_seed"):
                    ids = self._ids(later)
                    found = {key for key in found if key.case_id in ids}
        return found

    def _ids(self, stored: Stored) -> set[str]:
        return {key.case_id for key in self.statuses(stored)}


def width(stored: Stored) -> int:
    """Returns how many of the run's cases passed or failed. For an unfinished run, it returns how many were planned."""
    if stored.run.unfinished:
        return stored.run.planned
    return sum(count for status, count in stored.summary["counts"].items() if status not in UNDECIDED)


def is_a_repeat(later: Stored, earlier: Stored) -> bool:
    """Returns whether `later` is a finished run with the same selection, platform and seed as `earlier`."""
    a, b = later.run, earlier.run
    is_alike = a.selects_as(b) and (a.where, a.option("seed")) == (b.where, b.option("seed"))
    return is_alike and not a.unfinished and not a.option("last_failed")


@cache
def _source(recipe: str) -> tuple[str | None, str | None]:
    """Returns the case's source file and its --kernel option. An id holds only their names, which may clash."""
    origin = json.loads(recipe)["origin"] if recipe else {"file": None, "drawing": {}}
    return origin["file"], origin["drawing"].get("kernel")
