"""`tileproof report`."""

from argparse import Namespace
from pathlib import Path

from tileproof.errors import BadInput
from tileproof.report.changes import KINDS
from tileproof.report.history import DamagedRun, Stored, find_run, is_run, open_run, stored_runs
from tileproof.report.journal import Journal
from tileproof.report.merge import merged
from tileproof.report.publish import PAGE, conclude, publish
from tileproof.report.summary import summarise
from tileproof.report.terminal import print_changes
from tileproof.report.unresolved import FRESH_HOURS, Ledger, is_a_repeat, width
from tileproof.run.result import UNDECIDED
from tileproof.run.settings import load_settings

_RECENT_RUNS = 100


def report(arguments: Namespace) -> int:
    settings = load_settings(vars(arguments))
    named, *shards = arguments.run or [None]
    if (named == "merge") != bool(shards):
        raise BadInput("report takes one run, or `merge` and the folders of the shards")
    if shards:
        run, results = merged(list(map(Path, shards)))
        with Journal(settings.report, run) as journal:
            journal.add(results if run.unfinished else [])
            summary, folder = conclude(run, results, settings.report, settings.baseline), journal.folder
    else:
        stored = find_run(settings.report, named) if named else _newest(settings.report, arguments.gate)
        summary, folder = summarise(stored.run, stored.table(), settings.report, settings.baseline), stored.folder
    folder, run = arguments.out or folder, summary.run
    earlier = _uncleared(settings.report, stored) if arguments.gate and not named else []
    summary.notes.extend(earlier)
    publish(summary, folder, arguments.xlsx)
    print(f"run {run.id}, started {run.started:%Y-%m-%d %H:%M} UTC, {run.hours_old:.0f} hours ago; {run.platform}")
    print(summary.tally)
    print_changes(summary, shown=10)
    print(f"\nreport: {folder / PAGE}")
    limit = arguments.max_age or (FRESH_HOURS if arguments.gate and not named else None)
    if limit and run.hours_old > limit:
        print(f"the run is STALE: it started over {limit:g} hours ago (--max-age)")
        return 1
    return int(
        bool(arguments.gate and (summary.regressions or earlier))
        or (not summary.is_whole and bool(arguments.gate or shards))
    )


def _uncleared(root: Path, newest: Stored) -> list[str]:
    """Returns a sentence for each earlier run that fails the gate, and whose cases no later run has settled."""
    runs = [each for each in stored_runs(root, _RECENT_RUNS, []) if not each.run.option("last_failed")]
    runs = [each for each in runs if not each.run.option("shard") and each.run.id != newest.run.id]
    ledger, found = Ledger([*runs, newest], []), []
    for each in ledger.in_force()[1:]:
        later = ledger.later_than(each)
        if any(is_a_repeat(other, each) for other in later):
            continue
        if each.run.unfinished and width(each) > max(map(width, later)):
            found.append(f"The wider run {each.run.id} is unfinished; finish it, or run it again.")
        elif cases := _regressions_left(root, each, ledger):
            found.append(f"{len(cases)} regressions of run {each.run.id} have not passed since, such as {min(cases)}.")
    return found


def _regressions_left(root: Path, stored: Stored, ledger: Ledger) -> set[str]:
    try:
        changes = summarise(stored.run, stored.table(), root).changes
    except DamagedRun:
        return set()
    cases = {change.case_id for kind, found in changes.items() if KINDS[kind][1] == "bad" for change in found}
    keys = {key for key in ledger.statuses(stored) if key.case_id in cases}
    for later in ledger.later_than(stored) if cases else ():
        # A run that is as wide has been compared with its own baseline, so it speaks for a failure too.
        is_as_wide = width(later) >= width(stored) and not later.run.unfinished
        for key, status in ledger.statuses(later).items():
            if key in keys and (status in ("passed", "xfailed") or (is_as_wide and status not in UNDECIDED)):
                cases.discard(key.case_id)
    return cases


def _newest(root: Path, whole: bool) -> Stored:
    """A damaged newest run is an error, since the one before it would pass for it."""
    runs = [each for each in stored_runs(root, _RECENT_RUNS, []) if not (whole and each.run.option("last_failed"))]
    for folder in sorted(filter(is_run, root.glob("*")))[-1:]:
        open_run(folder)
    if not runs:
        raise BadInput(f"there is no run in {root}")
    # A merged run is dated by its first shard, and stands for them all.
    newest = max(runs, key=lambda each: (each.run.id[:15], not each.run.option("shard"), each.run.started))
    if whole and (shard := newest.run.option("shard")):
        raise BadInput(f"the last run, {newest.run.id}, is only shard {shard}; merge the shards first, or name the run")
    return newest
