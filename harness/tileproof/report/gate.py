"""Finding the problems of earlier runs that still fail `--gate`, because no later run has cleared them."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from tileproof.errors import counted
from tileproof.report.changes import KINDS
from tileproof.report.history import DamagedRun, Stored, readable
from tileproof.report.summary import Summary, outcomes_in, summarise
from tileproof.report.unresolved import Ledger, is_a_repeat, width
from tileproof.result import UNDECIDED


def uncleared(root: Path, newest: Stored, runs: Sequence[Stored]) -> list[str]:
    """Returns one sentence for each problem of an earlier run that no later run has cleared."""
    passed_over = [each for each in runs if each.run.option("last_failed") or _is_merged(each, runs)]
    runs = [each for each in runs if each not in passed_over and each.run.id != newest.run.id]
    ledger, found = Ledger([*runs, newest], []), []
    for each in ledger.in_force()[1:]:
        later = ledger.later_than(each)
        if any(is_a_repeat(other, each) for other in later):
            continue
        if each.run.unfinished and width(each) > max(map(width, later)):
            found.append(f"Run {each.run.id} has more cases, but is unfinished; finish it, or run it again.")
        with suppress(DamagedRun):
            summary = summarise(each.run, each.table(), root)
            if cases := _regressions_left(summary, each, ledger):
                count = counted(len(cases), "regression")
                found.append(f"Run {each.run.id} had {count} that no later run has cleared, such as {min(cases)}.")
            if untried := _still_untried(summary, later):
                found.append(f"No case of {', '.join(untried)} was conclusive in run {each.run.id}, or has been since.")
    return found


def _is_merged(shard: Stored, runs: Sequence[Stored]) -> bool:
    """Returns whether the run is a shard that a later run has merged, judging by their counts of cases."""
    count, whole = shard.run.option("cases_in_all_shards"), (each.run for each in runs if not each.run.option("shard"))
    later = (run for run in whole if run.id[:15] >= shard.run.id[:15])  # An id starts with its date and time.
    return bool(shard.run.option("shard")) and any(run.option("cases_in_all_shards") == count for run in later)


def _regressions_left(summary: Summary, stored: Stored, ledger: Ledger) -> set[str]:
    cases = {change.case_id for kind, found in summary.changes.items() if KINDS[kind][1] == "bad" for change in found}
    keys = {key for key in ledger.statuses(stored) if key.case_id in cases}
    for later in ledger.later_than(stored) if cases else ():
        # A later run with as many cases reports its own regressions, so even a failure in it clears this one.
        is_as_wide = width(later) >= width(stored) and not later.run.unfinished
        for key, status in ledger.statuses(later).items():
            if key in keys and (status in ("passed", "xfailed") or (is_as_wide and status not in UNDECIDED)):
                cases.discard(key.case_id)
    return cases


def _still_untried(summary: Summary, later: Sequence[Stored]) -> list[str]:
    if not summary.unproven or summary.run.unfinished:
        return []
    tables = (table for _, table in readable(later, None, []))
    tried = {each.subject for table in tables for each in outcomes_in(table) if each.status not in UNDECIDED}
    return [name for name in summary.unproven if name not in tried]
