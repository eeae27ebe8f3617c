"""`tileproof run`."""

import signal
import sys
import time
from argparse import Namespace
from dataclasses import replace
from datetime import UTC, datetime

from tileproof.errors import TileproofError
from tileproof.report.journal import Journal
from tileproof.report.recall import recall
from tileproof.run.result import exit_code, new_run_id
from tileproof.run.runner import Runner


def run(arguments: Namespace) -> int:
    started, start, recalled = datetime.now(UTC), time.perf_counter(), recall(vars(arguments))
    settings, arrived = recalled.settings, dict(recalled.done)
    if recalled.only == []:
        print(*(f"note: {note}\n" for note in recalled.notes), "tileproof: no failure is left to run again", sep="")
        return 0
    run_id = recalled.resumed.id if recalled.resumed else new_run_id()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # which is how CI cancels a job
    with Runner(settings, run_id) as runner:
        # These load while the first worker starts.
        from tileproof.report.history import find_run
        from tileproof.report.publish import PAGE, conclude
        from tileproof.report.terminal import print_changes, print_summary, with_progress
        from tileproof.run.selection import digest, narrowed, select
        from tileproof.run.targets import overridden

        if settings.baseline:
            find_run(settings.report, settings.baseline).table()
        notes = list(recalled.notes)
        every = select(settings.targets, settings.drawing, settings.keyword, settings.project_targets, notes)
        entries = narrowed(every, settings.shard, recalled.only)
        platform = runner.open(every)
        record = recalled.record(run_id, started, platform, len(entries), len(every), digest(every))
        count = f"{len(entries)} case{'s' * (len(entries) != 1)}"
        print("; ".join([f"tileproof: {platform}", count, *overridden(settings.targets, every)]), flush=True)
        remarks = [f"resuming run {run_id}, which has {len(arrived)} results"] * bool(recalled.resumed)
        remarks += [f"the random cases are those of --random-seed {settings.drawing.random_seed}"] * bool(
            settings.drawing.random_count
        )
        for remark in dict.fromkeys(filter(None, [*remarks, *notes, *(entry.remark for entry in every)])):
            print(f"note: {remark}", flush=True)
        pending = [entry for entry in entries if entry.id not in arrived]
        stopped: BaseException | None = None
        with Journal(settings.report, record) as journal:
            try:
                for result in with_progress(runner.run_all(pending), len(pending), "cases"):
                    journal.add([result])
                    arrived[result.case_id] = result
            except (KeyboardInterrupt, TileproofError) as error:
                stopped = error
            runner.stop()
            results = [arrived[entry.id] for entry in entries if entry.id in arrived]
            unfinished = "" if stopped is None else str(stopped) or "it was interrupted"
            record = replace(record, notes=tuple(runner.notes), unfinished=unfinished)
            print_summary(results)
            summary = conclude(record, results, settings.report, settings.baseline)
    if summary.baseline or summary.notes or summary.unproven:
        print_changes(summary, shown=0)
    seconds = time.perf_counter() - start
    print(f"\n{summary.tally} on {platform.backend} in {seconds:.1f} s; report: {journal.folder / PAGE}")
    if stopped:
        print("tileproof: finish it with: tileproof run --resume", file=sys.stderr)
        raise stopped
    if settings.shard and not entries:
        return 0
    code = exit_code(results, bool(settings.shard))
    if code == 2 or recalled.other_failures:
        print(f"tileproof: {recalled.other_failures or 'no case ran'}", file=sys.stderr)
    return code or int(bool(recalled.other_failures))
