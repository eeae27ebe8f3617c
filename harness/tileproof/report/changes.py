"""What changed between a run and its baseline."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from tileproof.report.history import Stored
from tileproof.report.record import Run
from tileproof.result import FAILING, RANDOM, UNDECIDED

NEW_FAILURE, STOPPED, VANISHED, DRIFT, FLAKY = "new failure", "no longer run", "vanished", "drift", "flaky"
EXCUSED, FIXED, NOT_SELECTED, ADDED, STILL_FAILING = "now expected", "fixed", "not selected", "added", "still failing"
# In the order of their weight: each kind's heading, and how much it should worry.
KINDS = {
    NEW_FAILURE: ("new failures", "bad"),
    STOPPED: ("now unsupported, skipped or inconclusive", "bad"),
    VANISHED: ("vanished", "bad"),
    DRIFT: ("drifted: passing, with more error", "warn"),
    FLAKY: ("flaky", "warn"),
    EXCUSED: ("now expected to fail", "warn"),
    FIXED: ("fixed", "good"),
    STILL_FAILING: ("still failing", "warn"),
    NOT_SELECTED: ("only in the baseline, which selected other cases", "plain"),
    ADDED: ("added", "plain"),
}
_DRIFTING = {"budget_used": "budget used {:.1%} → {:.1%}", "mean_ulp_error": "mean error {:.3g} → {:.3g} ULP"}
# An error has drifted once it has grown by this factor, and by this much.
_DRIFT_FACTOR, _DRIFT_STEP = 1.25, 0.02
_FLAKY_RUNS = 10


@dataclass(frozen=True)
class Change:
    case_id: str
    note: str


def choose_baseline(run: Run, earlier: Sequence[Stored]) -> Stored | None:
    """The last that selected the same cases; else the last that was no shard, and no rerun of failures."""
    whole = [each for each in earlier if not (each.run.option("shard") or each.run.option("last_failed"))]
    alike = [] if run.option("last_failed") else [each for each in earlier if each.run.selects_as(run)]
    return next(reversed(alike or whole), None)


def find_changes(
    run: Run, table: pd.DataFrame, baseline: Stored | None, earlier: Sequence[Stored]
) -> dict[str, list[Change]]:
    """By kind, weightiest first. With no baseline, every failure is new."""
    columns = ["case_id", "status", "source", "seed", *_DRIFTING]
    before = (baseline.table(columns) if baseline else table.iloc[:0])[columns].set_index("case_id")
    now = table.set_index("case_id")
    was = before.reindex(now.index)
    is_wrong, was_wrong = now["status"].isin(FAILING), was["status"].isin(FAILING)
    passes, is_new = now["status"] == "passed", was["status"].isna()
    masks = {
        NEW_FAILURE: is_wrong & ~was_wrong,
        STOPPED: now["status"].isin(UNDECIDED) & ~is_new & ~was["status"].isin(UNDECIDED),
        EXCUSED: (now["status"] == "xfailed") & ~is_new & (was["status"] != "xfailed"),
        FIXED: passes & (was_wrong | (was["status"] == "xfailed")),
        STILL_FAILING: is_wrong & was_wrong,
        ADDED: is_new & ~is_wrong & (now["source"] != RANDOM) & bool(baseline),
    }
    found = {kind: _described(now[mask], was["status"][mask]) for kind, mask in masks.items() if mask.any()}
    if baseline and not run.unfinished:
        gone = before[(now.index.get_indexer(before.index) < 0) & (before["source"] != RANDOM)]
        kind = VANISHED if baseline.run.selects_as(run) else NOT_SELECTED
        found[kind] = [
            Change(name, f"was {status}")
            for name, status in zip(gone.index.tolist(), gone["status"].tolist(), strict=True)
        ]
    found[DRIFT] = _drifted(now, was, passes & (was["status"] == "passed") & (was["seed"] == now["seed"]))
    found[FLAKY] = _flaky(now["status"], earlier[1 - _FLAKY_RUNS :])
    return {kind: found[kind] for kind in KINDS if found.get(kind)}


def _described(rows: pd.DataFrame, statuses: "pd.Series[str]") -> list[Change]:
    columns = (rows.index.tolist(), statuses.tolist(), rows["status"].tolist(), rows["reason"].tolist())
    return [
        Change(name, f"{old} → " * (isinstance(old, str) and old != new) + new + f": {reason}" * bool(reason))
        for name, old, new, reason in zip(*columns, strict=True)
    ]


def _drifted(now: pd.DataFrame, was: pd.DataFrame, comparable: "pd.Series[bool]") -> list[Change]:
    """The greatest growth first."""
    found: dict[str, tuple[float, str]] = {}
    for metric, wording in _DRIFTING.items():
        old, new = was[metric].to_numpy(float), now[metric].to_numpy(float)
        for at in np.flatnonzero(comparable.to_numpy(bool) & (new > _DRIFT_FACTOR * old) & (new >= old + _DRIFT_STEP)):
            found.setdefault(
                now.index[int(at)], (new[at] / max(old[at], _DRIFT_STEP), wording.format(old[at], new[at]))
            )
    return [Change(name, note) for name, (_, note) in sorted(found.items(), key=lambda item: -item[1][0])]


def _flaky(statuses: "pd.Series[str]", recent: Sequence[Stored]) -> list[Change]:
    """Cases that went wrong, passed, and went wrong again. One that broke and was fixed is not flaky."""
    troubled = sum(any(each.summary["counts"].get(status) for status in FAILING) for each in recent)
    if len(recent) < 2 or troubled + statuses.isin(FAILING).any() < 2:
        return []
    past = [each.table(["case_id", "status"]).set_index("case_id")["status"].reindex(statuses.index) for each in recent]
    spells, failures, runs = (np.zeros(len(statuses), int) for _ in range(3))
    failing = np.zeros(len(statuses), bool)
    for column in (*past, statuses):
        wrong, passed = column.isin(FAILING).to_numpy(), column.isin(["passed"]).to_numpy()
        spells, failures, runs = spells + (wrong & ~failing), failures + wrong, runs + (wrong | passed)
        failing = wrong | (failing & ~passed)
    return [
        Change(statuses.index[int(at)], f"went wrong in {failures[at]} of its last {runs[at]} runs")
        for at in np.flatnonzero(spells > 1)
    ]
