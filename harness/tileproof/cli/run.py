"""`tileproof run`."""

import sys
import time
from argparse import Namespace
from datetime import UTC, datetime

from tileproof.run.result import exit_code, new_run_id
from tileproof.run.runner import Runner
from tileproof.run.settings import load_settings


def run(arguments: Namespace) -> int:
    settings, started, start = load_settings(vars(arguments)), datetime.now(UTC), time.perf_counter()
    run_id = new_run_id()
    with Runner(settings, run_id) as runner:
        # These load while the first worker starts.
        from tileproof.report.table import Run, write_report
        from tileproof.report.terminal import print_summary, tally, with_progress
        from tileproof.run.selection import select

        entries = select(arguments.targets or settings.targets, settings.drawing, arguments.keyword)
        platform = runner.platform()
        settings.report.mkdir(parents=True, exist_ok=True)
        print(f"tileproof: {platform}; {len(entries)} case{'s' * (len(entries) != 1)}", flush=True)
        for remark in filter(None, (entry.remark for entry in entries)):
            print(f"note: {remark}", flush=True)
        arrived = {result.case_id: result for result in with_progress(runner.run_all(entries), len(entries), "cases")}
    results = [arrived[entry.id] for entry in entries]
    print_summary(results)
    folder = write_report(Run(run_id, platform, settings, started), results)
    print(f"\n{tally(results)} on {platform.backend} in {time.perf_counter() - start:.1f} s; report: {folder}")
    if exit_code(results) == 2:
        print("tileproof: no case ran", file=sys.stderr)
    return exit_code(results)
