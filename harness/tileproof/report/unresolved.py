"""The failures of earlier runs that no later run has cleared, for `--last-failed` and `--gate`."""

import json
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from tileproof.report.history import Stored, readable
from tileproof.result import FAILING, UNDECIDED

# A night's run is younger than this when its report is made, and the night before's is older.
FRESH_HOURS = 20


class Key(NamedTuple):
    """What must be the same for one result to speak for another."""

    case_id: str
    where: tuple[str, str, str]
    seed: int
    source: tuple[str | None, str | None]


class Ledger:
    """The statuses in these runs, which come oldest first. Each is read once, and only if it is needed."""

    def __init__(self, runs: Sequence[Stored], unreadable: list[str]) -> None:
        self.runs, self._unreadable = runs, unreadable
        self._statuses: dict[str, dict[Key, str]] = {}

    def in_force(self) -> list[Stored]:
        """Returns, newest first, the runs of the last day of work, and those that are wider than every later one."""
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
        """Returns its failures, less those that have since passed, been declined, or left the same selection."""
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
    """Returns how many cases it decided, or if it is unfinished, was to run."""
    if stored.run.unfinished:
        return stored.run.planned
    return sum(count for status, count in stored.summary["counts"].items() if status not in UNDECIDED)


def is_a_repeat(later: Stored, earlier: Stored) -> bool:
    a, b = later.run, earlier.run
    is_alike = a.selects_as(b) and (a.where, a.option("seed")) == (b.where, b.option("seed"))
    return is_alike and not a.unfinished and not a.option("last_failed")


@cache
def _source(recipe: str) -> tuple[str | None, str | None]:
    """Returns the files of the case and of its kernel, since an id holds only their names."""
    origin = json.loads(recipe)["origin"] if recipe else {"file": None, "drawing": {}}
    return origin["file"], origin["drawing"].get("kernel")
