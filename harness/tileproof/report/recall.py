"""`--resume` and `--last-failed`: taking up an earlier run with the options that it had."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import TYPE_CHECKING, Any

from tileproof.errors import BadInput
from tileproof.report.journal import JOURNAL, read_results
from tileproof.report.record import SELECTING, Run
from tileproof.run.result import WENT_WRONG, Platform, Result
from tileproof.run.settings import Settings, load_settings, recorded

if TYPE_CHECKING:
    from tileproof.report.history import Stored

# A result that was reached under one value of these can't stand for one under another.
_DECIDING = (*SELECTING, "seed", "random_seed", "backend", "soc", "standard", "also", "accept", "repeat", "frozen")
_RECENT_RUNS = 100


@dataclass(frozen=True)
class Recalled:
    """`resumed` is the run that goes on, with the results that are `done`. `only` limits the cases to run."""

    settings: Settings
    resumed: Run | None = None
    done: dict[str, Result] = field(default_factory=dict)
    only: list[str] | None = None

    def record(
        self, run_id: str, started: datetime, platform: Platform, planned: int, every: int, digest: str, **picking: Any
    ) -> Run:
        """That of a run which is to run `planned` of its shards' `every` cases. `picking` are pytest's own options."""
        if self.resumed is None:
            options = recorded(self.settings) | {name: value for name, value in picking.items() if value}
            options |= {"cases_in_all_shards": every} if self.settings.shard else {}
            return Run(run_id, started, platform, options, planned, digest, self.only)
        if digest != self.resumed.digest:
            raise BadInput(f"the run {self.resumed.id} can't be resumed: its cases or their files have changed")
        before = self.resumed.platform
        if (platform.backend, platform.soc, platform.versions) != (before.backend, before.soc, before.versions):
            raise BadInput(f"the run {self.resumed.id} can't be resumed: it had another back end or toolchain")
        return self.resumed


def recall(given: Mapping[str, Any], prefix: str = "") -> Recalled:
    """With nothing to resume, a run that names its targets starts afresh, so that one command serves for retries."""
    settings = load_settings(given, prefix)
    if not settings.resume and not settings.last_failed:
        return Recalled(settings)
    from tileproof.report.history import stored_runs

    runs = stored_runs(settings.report, _RECENT_RUNS, unreadable=[])
    asked = {name: value for name, value in given.items() if value not in (None, [], "")}
    options = recorded(settings) | {"pytest": given.get("pytest")}

    def newest(names: tuple[str, ...]) -> Stored | None:
        alike = (each for each in runs[::-1] if all(each.run.option(n) == options.get(n) for n in names if n in asked))
        return next(alike, None)

    def settings_of(run: Run) -> Settings:
        kept = {name: value for name, value in (run.options or {}).items() if name not in ("time_limit", "baseline")}
        return load_settings(kept | asked, prefix)

    if settings.resume:
        last = newest(_DECIDING)
        if last and last.run.unfinished and last.run.digest:
            done = {result.case_id: result for result in read_results(last.folder / JOURNAL)}
            return Recalled(settings_of(last.run), replace(last.run, unfinished=""), done, last.run.only)
        if not asked.keys() & {*_DECIDING}:
            raise BadInput(f"there is nothing to resume: the last run in {settings.report} is not an unfinished one")
        if not settings.last_failed:
            return Recalled(settings)
    last = newest(("targets", "backend")) or newest(("backend",))
    if last is None:
        raise BadInput(f"--{prefix}last-failed needs an earlier run, and {settings.report} has none")
    table = last.table(["case_id", "status"])
    failed = table["case_id"][table["status"].isin(WENT_WRONG)].tolist()
    if last.run.unfinished and not failed:
        raise BadInput(f"the run {last.run.id} is unfinished, and no case has gone wrong in it; use --{prefix}resume")
    return Recalled(settings_of(last.run), only=failed)
