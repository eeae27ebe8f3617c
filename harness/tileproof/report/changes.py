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
# Each kind of change has a heading and a severity. The most serious come first.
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
    """Returns the last earlier run with the same selection, or else the last without --shard or --last-failed."""
    whole = [each for each in earlier if not (each.run.option("shard") or each.run.option("last_failed"))]
    alike = [] if run.option("last_failed") else [each for each in earlier if each.run.selects_as(run)]
    return next(reversed(alike or whole), None)


def find_changes(
    run: Run, table: pd.DataFrame, baseline: Stored | None, earlier: Sequence[Stored]
) -> dict[str, list[Change]]:
    """Returns the changed cases by kind of change, most serious first. With no baseline, every failure is new."""
    columns = ["case_id", "status", "source", "seed", *_DRIFTING]
    before = (baseline.table(columns) if baseline else table.iloc[:0])[columns].set_index("case_id")
    now = table.set_index("case_id")
    was = before.reindex(now.index)
    fails, failed = now["status"].isin(FAILING), was["status"].isin(FAILING)
    passes, is_new = now["status"] == "passed", was["status"].isna()
    masks = {
        NEW_FAILURE: fails & ~failed,
        STOPPED: now["status"].isin(UNDECIDED) & ~is_new & ~was["status"].isin(UNDECIDED),
        EXCUSED: (now["status"] == "xfailed") & ~is_new & (was["status"] != "xfailed"),
        FIXED: passes & (failed | (was["status"] == "xfailed")),
        STILL_FAILING: fails & failed,
        ADDED: is_new & ~fails & (now["source"] != RANDOM) & bool(baseline),
    }
    found = {kind: _described(now[mask], was["status"][mask]) for kind, mask in masks.items() if mask.any()}
    if baseline and not run.unfinished:
        gone = before[(now.index.get_indexer(before.index) < 0) & (before["source"] != RANDOM)]
        kind = VANISHED if baseline.run.selects_as(run) else NOT_SELECTED
        pairs = zip(gone.index.tolist(), gone["status"].tolist(), strict=True)
        found[kind] = [Change(name, f"was {status}") for name, status in pairs]
    found[DRIFT] = _drifted(now, was, passes & (was["status"] == "passed") & (was["seed"] == now["seed"]))
    found[FLAKY] = _flaky(now["status"], earlier[1 - _FLAKY_RUNS :])
    return {kind: found[kind] for kind in KINDS if found.get(kind)}


def _described(rows: pd.DataFrame, statuses: "pd.Series[str]") -> list[Change]:
    columns = (rows.index.tolist(), statuses.tolist(), rows["status"].tolist(), rows["reason"].tolist())
    found = []
    for name, old, new, reason in zip(*columns, strict=True):
        status = f"{old} → {new}" if isinstance(old, str) and old != new else new
        found.append(Change(name, f"{status}: {reason}" if reason else status))
    return found


def _drifted(now: pd.DataFrame, was: pd.DataFrame, comparable: "pd.Series[bool]") -> list[Change]:
    """Returns the cases whose error has grown clearly since the baseline, with the greatest growth first."""
    found: dict[str, tuple[float, str]] = {}
    for metric, wording in _DRIFTING.items():
        old, new = was[metric].to_numpy(float), now[metric].to_numpy(float)
        for at in np.flatnonzero(comparable.to_numpy(bool) & (new > _DRIFT_FACTOR * old) & (new >= old + _DRIFT_STEP)):
            growth = new[at] / max(old[at], _DRIFT_STEP)
            found.setdefault(now.index[int(at)], (growth, wording.format(old[at], new[at])))
    return [Change(name, note) for name, (_, note) in sorted(found.items(), key=lambda item: -item[1][0])]


def _flaky(statuses: "pd.Series[str]", recent: Sequence[Stored]) -> list[Change]:
    """Returns the cases that failed, passed, and then failed again, over the recent runs and this one."""
    failing_runs = sum(any(each.summary["counts"].get(status) for status in FAILING) for each in recent)
    if len(recent) < 2 or failing_runs + statuses.isin(FAILING).any() < 2:
        return []
    past = [each.table(["case_id", "status"]).set_index("case_id")["status"].reindex(statuses.index) for each in recent]
    streaks, failures, runs = (np.zeros(len(statuses), int) for _ in range(3))
    failing = np.zeros(len(statuses), bool)
    for column in (*past, statuses):
        wrong, passed = column.isin(FAILING).to_numpy(), column.isin(["passed"]).to_numpy()
        streaks, failures, runs = streaks + (wrong & ~failing), failures + wrong, runs + (wrong | passed)
        failing = wrong | (failing & ~passed)
    return [
        Change(statuses.index[int(at)], f"failed in {failures[at]} of its last {runs[at]} runs")
        for at in np.flatnonzero(streaks > 1)
    ]
