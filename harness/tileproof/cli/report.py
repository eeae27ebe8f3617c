"""`tileproof report`."""

from argparse import Namespace
from pathlib import Path

from tileproof.errors import BadInput
from tileproof.report.gate import uncleared
from tileproof.report.history import Stored, find_run, is_run, open_run, stored_runs
from tileproof.report.journal import Journal
from tileproof.report.merge import merged
from tileproof.report.publish import PAGE, conclude, publish
from tileproof.report.recall import RECENT_RUNS
from tileproof.report.summary import summarise
from tileproof.report.terminal import print_changes
from tileproof.report.unresolved import FRESH_HOURS
from tileproof.settings import load_settings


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
    gates_last = arguments.gate and not named
    earlier = uncleared(settings.report, stored, stored_runs(settings.report, RECENT_RUNS, [])) if gates_last else []
    summary.notes.extend(earlier)
    publish(summary, folder, arguments.xlsx)
    print(f"run {run.id}, started {run.started:%Y-%m-%d %H:%M} UTC, {run.hours_old:.0f} hours ago; {run.platform}")
    print(summary.tally)
    print_changes(summary, shown=10)
    print(f"\nreport: {folder / PAGE}")
    limit = arguments.max_age or (FRESH_HOURS if gates_last else None)
    if limit and run.hours_old > limit:
        print(f"the run is STALE: it started over {limit:g} hours ago (--max-age)")
        return 1
    if arguments.gate and (summary.regressions or earlier):
        return 1
    return 1 if (arguments.gate or shards) and not summary.is_whole else 0


def _newest(root: Path, whole: bool) -> Stored:
    """Returns the newest run. If `whole`, it skips --last-failed runs, and raises BadInput for a lone shard.

    A damaged newest run is an error, so that an older run is never mistaken for it.
    """
    runs = [each for each in stored_runs(root, RECENT_RUNS, []) if not (whole and each.run.option("last_failed"))]
    if folders := list(filter(is_run, root.glob("*"))):
        open_run(max(folders))
    if not runs:
        raise BadInput(f"there is no run in {root}")
    # A merged run has the start time of its first shard, so runs are ordered by the time in their ids.
    newest = max(runs, key=lambda each: (each.run.id[:15], not each.run.option("shard"), each.run.started))
    if whole and (shard := newest.run.option("shard")):
        raise BadInput(f"the last run, {newest.run.id}, is only shard {shard}; merge the shards first, or name the run")
    return newest
