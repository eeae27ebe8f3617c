"""`--resume` and `--last-failed`, which continue from an earlier run with the options that it had."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from tileproof.errors import BadInput
from tileproof.files import checksum_of
from tileproof.report.journal import JOURNAL, read_results
from tileproof.report.record import SELECTING, Run
from tileproof.result import Result
from tileproof.settings import Settings, load_settings, recorded

if TYPE_CHECKING:
    from tileproof.report.history import Stored

# These options affect results, so a run is resumed only with the same values of them.
_DECIDING = (*SELECTING, "seed", "random_seed", "backend", "soc", "standard", "also", "accept", "repeat", "frozen")
RECENT_RUNS = 100


@dataclass(frozen=True)
class Recalled:
    """The settings of a run, and what it takes over from an earlier run.

    `resumed` is the run to continue, and `done` has its results so far. `only` lists the ids to run again.
    `other_failures` is a message about earlier failures that this run leaves out, because they need other options.
    """

    settings: Settings
    resumed: Run | None = None
    done: dict[str, Result] = field(default_factory=dict)
    only: list[str] | None = None
    other_failures: str = ""
    notes: Sequence[str] = ()

    def to_json(self) -> dict[str, Any]:
        """Returns the JSON that is sent to a pytest-xdist worker, whose host may not have the report folder."""
        return {
            "options": recorded(self.settings),
            "resumed": self.resumed and self.resumed.to_json(),
            "only": self.only,
            "done": [vars(result) for result in self.done.values()],
        }

    @classmethod
    def from_json(cls, sent: Mapping[str, Any]) -> Recalled:
        done = {result["case_id"]: Result(**result) for result in sent["done"]}
        resumed = sent["resumed"] and Run.from_json(sent["resumed"])
        return cls(load_settings(sent["options"]), resumed, done, sent["only"])


def recall(given: Mapping[str, Any], prefix: str = "") -> Recalled:
    """Returns the settings for `given`, with what --resume or --last-failed takes over from an earlier run.

    If there is nothing to resume, a command that selects cases starts a new run, so CI can retry the same command.
    """
    settings = load_settings(given, prefix)
    if not settings.resume and not settings.last_failed:
        return Recalled(settings)
    from tileproof.report.history import stored_runs

    notes: list[str] = []
    runs = stored_runs(settings.report, RECENT_RUNS, notes)
    asked = {name: value for name, value in given.items() if value not in (None, [], "")}
    options = recorded(settings) | {"pytest": given.get("pytest")}

    def alike(names: tuple[str, ...]) -> list[Stored]:
        return [each for each in runs if all(each.run.option(n) == options.get(n) for n in names if n in asked)]

    def settings_of(run: Run) -> Settings:
        kept = {name: value for name, value in (run.options or {}).items() if name not in ("time_limit", "baseline")}
        return load_settings(kept | asked, prefix)

    if settings.resume:
        last = next(reversed(alike(_DECIDING)), None)
        if last and last.run.unfinished and last.run.digest:
            done = _still_valid(last.run, read_results(last.folder / JOURNAL, notes))
            return Recalled(settings_of(last.run), replace(last.run, unfinished=""), done, last.run.only, notes=notes)
        if not asked.keys() & {*_DECIDING}:
            raise BadInput(f"there is nothing to resume: {settings.report} has no last run that was cut short")
        if not settings.last_failed:
            return Recalled(settings)
    candidates = alike(("targets", "backend")) or alike(("backend",))
    if not candidates:
        raise BadInput(f"--{prefix}last-failed needs an earlier run, and {settings.report} has none")
    chosen, failed, others = _failures(runs, candidates, notes)
    if chosen.run.unfinished and not failed:
        raise BadInput(f"the run {chosen.run.id} is unfinished, and no case has failed in it; use --{prefix}resume")
    left = f"{others} failures of runs with other options remain; once these pass, --{prefix}last-failed runs them"
    return Recalled(settings_of(chosen.run), only=failed, other_failures=left if others else "", notes=notes)


def _failures(runs: Sequence[Stored], candidates: Sequence[Stored], notes: list[str]) -> tuple[Stored, list[str], int]:
    """Returns the run whose failures are to run next, their ids, and the count of failures only in other runs."""
    from tileproof.report.unresolved import Ledger

    ledger = Ledger(runs, notes)
    failures = [(each, ledger.failures(each)) for each in Ledger(candidates, []).in_force()]
    chosen, keys = next((pair for pair in failures if not any(pair[1] < more for _, more in failures)), failures[0])
    others = {key for _, more in failures for key in more} - keys
    return chosen, sorted({key.case_id for key in keys}), len(others)


def _still_valid(run: Run, results: Sequence[Result]) -> dict[str, Result]:
    """Returns the results that a resumed run keeps. Raises BadInput if a file that they depend on has changed.

    It keeps none if they record no files, because it can't tell which code gave them.
    """
    files = {pair for result in results for pair in result.files.items()}
    for file, checksum in sorted(files):
        if checksum_of(file) != checksum:
            raise BadInput(f"the run {run.id} can't be resumed: its files have changed, among them {file}")
    return {result.case_id: result for result in results} if files else {}
