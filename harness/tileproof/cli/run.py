"""`tileproof run`."""

import importlib
import signal
import sys
import time
from argparse import Namespace

from tileproof.errors import TileproofError, counted
from tileproof.report.recall import recall
from tileproof.result import new_run_id
from tileproof.session import Session


def run(arguments: Namespace) -> int:
    start, recalled = time.perf_counter(), recall(vars(arguments))
    settings = recalled.settings
    if recalled.only == []:
        print(*(f"note: {note}\n" for note in recalled.notes), "tileproof: no failure is left to run again", sep="")
        return 0
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # CI cancels a job with this signal.
    with Session(recalled, new_run_id()) as session:
        _ = session.runner  # The modules below load while the first worker starts.
        importlib.import_module("tileproof.report.publish")
        from tileproof.readers.locating import overridden
        from tileproof.report.history import find_run
        from tileproof.report.terminal import print_changes, print_summary, with_progress

        if settings.baseline:
            find_run(settings.report, settings.baseline).table()
        session.select()
        record = session.open()
        heading = [f"tileproof: {record.platform}", counted(len(session.entries), "case")]
        print("; ".join([*heading, *overridden(settings.targets, session.selected)]), flush=True)
        print(*(f"note: {note}\n" for note in session.notes), sep="", end="", flush=True)
        _, stopped = session.journal, None
        try:
            list(with_progress(session.run_all(), len(session.entries) - len(session.results), "cases"))
        except (KeyboardInterrupt, TileproofError) as error:
            stopped = error
        session.stop()
        print_summary(session.in_order())
        summary, page = session.finish("" if stopped is None else str(stopped) or "it was interrupted")
    if summary.baseline or summary.notes or summary.unproven:
        print_changes(summary, shown=0)
    print(f"\n{summary.tally} on {record.platform.backend} in {time.perf_counter() - start:.1f} s; report: {page}")
    if stopped:
        print("tileproof: finish it with: tileproof run --resume", file=sys.stderr)
        raise stopped
    if session.exit_code == 2 or recalled.other_failures:
        print(f"tileproof: {recalled.other_failures or 'no case ran'}", file=sys.stderr)
    return session.exit_code
