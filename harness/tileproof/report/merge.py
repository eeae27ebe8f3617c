"""Joining the shards of one run."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from tileproof.errors import BadInput
from tileproof.report.history import Stored, is_run, open_run
from tileproof.report.record import Run
from tileproof.report.table import results_of
from tileproof.result import Result, new_run_id
from tileproof.settings import shard_of

_SHARED = ("seed", "standard", "accept", "max_elements")
# The shards of one run start within this time. An older shard is left over from another run.
_MOST_HOURS_APART = 12


def merged(folders: Sequence[Path]) -> tuple[Run, list[Result]]:
    """Returns one run and its results, joined from the shards in or under `folders`.

    If a shard ran more than once, its newest run is used. If cases are missing, the joined run is unfinished.
    """
    found = sorted((each for folder in folders for each in _shards_in(folder)), key=lambda each: each.run.started)
    newest = found[-1].run
    count = shard_of(newest.option("shard"))[1]
    recent = [each for each in found if each.run.hours_old - newest.hours_old < _MOST_HOURS_APART]
    shards = {shard_of(each.run.option("shard")): each for each in recent}
    for shard in shards.values():
        for other in shards.values():
            _check_alike(shard, other)
    faults = [f"shard {n}/{count} is missing" for n in range(1, count + 1) if (n, count) not in shards]
    faults += [f"shard {each.run.option('shard')} is unfinished" for each in shards.values() if each.run.unfinished]
    results = [result for _, each in sorted(shards.items()) for result in results_of(each.table())]
    planned = newest.option("cases_in_all_shards")
    run = replace(
        newest,
        id=new_run_id(),
        started=min(each.run.started for each in shards.values()),
        options={name: value for name, value in (newest.options or {}).items() if name != "shard"},
        planned=planned,
        digest="",  # A run with no digest can't be resumed.
        notes=tuple(dict.fromkeys(note for each in shards.values() for note in each.run.notes)),
        # A shard that has no case may leave no run.
        unfinished="" if len(results) == planned else "; ".join(faults) or "cases are missing",
    )
    return run, results


def _shards_in(folder: Path) -> list[Stored]:
    runs = [open_run(each) for each in (folder, *sorted(folder.rglob("*/"))) if is_run(each.absolute())]
    shards = [each for each in runs if each.run.option("shard") and not each.run.option("last_failed")]
    if not shards:
        raise BadInput(f"{folder}: holds no run that was made with --shard")
    return shards


def _check_alike(one: Stored, other: Stored) -> None:
    a, b = one.run, other.run
    facts = {
        "cases or their files": (a.digest, b.digest),
        "numbers of shards": tuple(shard_of(run.option("shard"))[1] for run in (a, b)),
        "back ends or SoCs": (a.where, b.where),
        "toolchains": (a.platform.versions, b.platform.versions),
        **{f"versions of {file}": (a.files[file], b.files[file]) for file in a.files.keys() & b.files.keys()},
        **{f"--{name.replace('_', '-')}": (a.option(name), b.option(name)) for name in _SHARED},
    }
    for what, (mine, theirs) in facts.items():
        if mine != theirs:
            raise BadInput(f"{one.folder} and {other.folder} are not shards of one run: they have different {what}")
