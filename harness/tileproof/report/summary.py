"""The comparison of a run with earlier runs, which every format of the report shows."""

import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from tileproof.report.changes import (
    ADDED,
    KINDS,
    NEW_FAILURE,
    NOT_SELECTED,
    STILL_FAILING,
    Change,
    choose_baseline,
    find_changes,
)
from tileproof.report.history import DamagedRun, Stored, find_run, stored_runs
from tileproof.report.record import Run
from tileproof.result import UNDECIDED, Outcome, printable, tally, unproven_operators

_MOST_RUNS = 500


@dataclass(frozen=True)
class Summary:
    """A run's results and their changes from the baseline. `earlier` has the older runs to show in trends."""

    run: Run
    table: pd.DataFrame
    baseline: Run | None
    changes: dict[str, list[Change]]
    earlier: list[Stored]
    notes: list[str]

    @property
    def tally(self) -> str:
        return tally(Counter(self.table["status"].tolist()))

    @property
    def regressions(self) -> int:
        return sum(len(found) for kind, found in self.changes.items() if KINDS[kind][1] == "bad")

    @property
    def unproven(self) -> list[str]:
        return [] if self.run.option("shard") else unproven_operators(outcomes_in(self.table))

    @property
    def is_whole(self) -> bool:
        return not self.run.unfinished and not self.unproven and not self.table["status"].isin(UNDECIDED).all()

    @property
    def mood(self) -> str:
        moods = {KINDS[kind][1] for kind in self.changes}
        return "bad" if "bad" in moods or not self.is_whole else "warn" if "warn" in moods or self.notes else "good"

    def heading(self, kind: str) -> str:
        count, words = len(self.changes[kind]), KINDS[kind][0]
        words = "failures" if kind == NEW_FAILURE and not self.baseline else words
        return f"{count:,} {words.removesuffix('s') if count == 1 and kind == NEW_FAILURE else words}"

    @property
    def headline(self) -> str:
        notable = [kind for kind in self.changes if kind not in (STILL_FAILING, NOT_SELECTED, ADDED)]
        parts = [self.heading(kind).partition(":")[0] for kind in notable]
        if not parts and self.is_whole:
            changed = ADDED in self.changes or NOT_SELECTED in self.changes
            parts = ["No regression" if changed else "No change" if self.baseline else "Nothing failed"]
        parts += [self.heading(STILL_FAILING)] if STILL_FAILING in self.changes else []
        if self.run.unfinished:
            parts.insert(0, f"UNFINISHED: {len(self.table):,} of {self.run.planned:,} cases have a result")
        elif self.unproven and not self.table["status"].isin(["unsupported", "skipped"]).all():
            parts.insert(0, f"No case of {', '.join(self.unproven)} was conclusive")
        elif not self.is_whole:
            parts.insert(0, "No case ran")
        return ", ".join(parts)

    @property
    def toolchain_changes(self) -> list[str]:
        return version_changes(self.baseline, self.run) if self.baseline else []

    @property
    def against(self) -> str:
        return f"against run {self.baseline.id}" if self.baseline else "with no earlier run to compare"


def summarise(run: Run, table: pd.DataFrame, root: Path, baseline: str | None = None) -> Summary:
    notes = [f"Unfinished: {run.unfinished}.", *run.notes] if run.unfinished else list(run.notes)
    earlier = [
        each
        for each in stored_runs(root, _MOST_RUNS, notes)
        if not each.run.unfinished and each.run.where == run.where and each.run.started < run.started
    ]
    while True:
        try:
            return _compared(run, table, find_run(root, baseline) if baseline else None, earlier, notes)
        except DamagedRun as damage:
            if not any(each.folder == damage.folder for each in earlier):
                raise
            earlier = [each for each in earlier if each.folder != damage.folder]
            notes.append(damage.note)


def _compared(
    run: Run, table: pd.DataFrame, baseline: Stored | None, earlier: list[Stored], notes: list[str]
) -> Summary:
    chosen = baseline or choose_baseline(run, earlier)
    if chosen and not baseline and not chosen.run.selects_as(run):
        shares_a_case = set(table["case_id"].tolist()).intersection(chosen.table(["case_id"])["case_id"].tolist())
        chosen = chosen if shares_a_case else None
    changes = find_changes(run, table, chosen, earlier)
    if chosen and chosen.run.where != run.where:
        notes.append(f"The baseline ran on another platform: {chosen.run.platform}.")
    if chosen and chosen.run.unfinished:
        notes.append("The baseline is UNFINISHED.")
    alike = [each for each in earlier if each.run.selects_as(run) or each.run.options is None]
    return Summary(run, table, chosen.run if chosen else None, changes, alike, list(map(printable, notes)))


def outcomes_in(table: pd.DataFrame) -> Iterator[Outcome]:
    columns = [table[name] for name in ("op", "kernel", "status", "required")] + [table["elements"].fillna(1) == 0]
    return itertools.starmap(Outcome, dict.fromkeys(zip(*(column.tolist() for column in columns), strict=True)))


def version_changes(before: Run, after: Run) -> list[str]:
    old, new = before.platform.versions, after.platform.versions
    changed = [name for name in old | new if old.get(name) != new.get(name)]
    return [f"{name} {old.get(name, 'none')} → {new.get(name, 'none')}" for name in changed]
