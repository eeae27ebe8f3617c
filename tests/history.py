"""Made-up runs, for tests and benchmarks of the report."""

from datetime import UTC, datetime, timedelta

from tileproof.report.publish import conclude
from tileproof.report.record import Run
from tileproof.result import Platform, Result


def result(case_id, status="passed", used=0.1, **fields):
    metrics = {"budget_used": used, "mean_ulp_error": used, "max_ulp_error": 4 * used}
    reason = "" if status == "passed" else f"{case_id} is {status}"
    return Result(case_id, **{"op": "exp", "dtype": "fp32", "reason": reason} | fields, status=status, metrics=metrics)


def made_up_run(days_ago, count, backend="sim", torch="2.13.0", **options):
    started = datetime.now(UTC) - timedelta(days=days_ago)
    platform = Platform(backend, "cpu", "910B", "made up", {"torch": torch})
    return Run(f"{started:%Y%m%d-%H%M%S}-000000", started, platform, options, count)


def add_run(root, days_ago, results, **options):
    return conclude(made_up_run(days_ago, len(results), **options), results, root)
