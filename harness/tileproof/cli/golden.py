"""`tileproof golden`."""

import shutil
from argparse import Namespace
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from rich.filesize import decimal

from tileproof.errors import BadInput, TileproofError
from tileproof.golden.store import Store
from tileproof.report.terminal import with_progress
from tileproof.run import goldens
from tileproof.run.entries import Entry
from tileproof.run.one_case import regen_command
from tileproof.run.pruning import kept_by_prune, orphans
from tileproof.run.selection import select
from tileproof.run.settings import Settings, load_settings
from tileproof.run.targets import origins_in, origins_of, overridden
from tileproof.run.workers import Worker, Workers, default_jobs, describe_error


def regen(arguments: Namespace) -> int:
    settings = load_settings(vars(arguments))
    selected, failures = _selected(settings)
    store = Store(settings.golden)
    entries = goldens.distinct(selected, store)
    with store.writing(_say_waiting):
        needed = [entry for entry in entries if arguments.force or not goldens.is_usable(entry, store)]
        size, free = sum(map(goldens.most_bytes, needed)), shutil.disk_usage(store.root).free
        current = f"{len(entries) - len(needed)} up to date"
        if needed:
            print(
                f"{len(needed)} goldens to write, {current}; they need up to {decimal(size)} in {store.root}",
                flush=True,
            )
        if size > free:
            raise BadInput(f"{store.root} has only {decimal(free)} free")
        sizes = [answer for _, answer in _in_workers("write_golden", needed, settings, failures)]
        for path in store.leftovers():
            path.unlink(missing_ok=True)
        goldens.note_origins(selected, store)
    print(f"{len(sizes)} written ({decimal(sum(sizes))}), {current}" + f", {len(failures)} failed" * bool(failures))
    return int(bool(failures))


def check(arguments: Namespace) -> int:
    settings = load_settings(vars(arguments))
    entries, failures = _selected(settings)
    entries = goldens.distinct(entries, Store(settings.golden))
    answers = list(_in_workers("check_golden", entries, settings, failures))
    faults = sorted(((entry, fault) for entry, fault in answers if fault), key=lambda pair: pair[0].id)
    for entry, fault in faults:
        print(f"{entry.id}: {fault}")
    drifted = {entry.origin for entry, fault in faults if "drifted" in fault}
    for origin in dict.fromkeys(entry.origin for entry, _ in faults):
        print(f"mend with: {regen_command(origin, settings)}{' --force' * (origin in drifted)}")
    print(f"{len(answers) - len(faults)} of {len(entries)} goldens are sound")
    return int(bool(faults or failures))


def prune(arguments: Namespace) -> int:
    settings = load_settings(vars(arguments))
    store, drawing = Store(settings.golden), kept_by_prune(settings.drawing)
    if not store.root.is_dir():
        raise BadInput(f"{store.root}: there is no golden store here")
    project, deleted = settings.project_targets, list(map(Path, arguments.deleted))
    targets = origins_in(arguments.targets, drawing, project) if arguments.targets else []
    in_use = [o for each in project if Path(each).exists() for o in origins_of(each, drawing)]
    with store.writing(_say_waiting):
        unused, awaited = orphans(store, in_use, targets, deleted)
        files = [path for path in unused + store.leftovers() if path.exists()]
        size = sum(path.stat().st_size for path in files)
        for path in files:
            print(path)
            if not arguments.dry_run:
                path.unlink()
    print(f"{len(files)} files ({decimal(size)}) {'would be ' * arguments.dry_run}removed")
    for source in sorted(awaited):
        print(f"note: {source} is not here, so its goldens are kept; if it is gone for good, name it with --deleted")
    return 0


def export(arguments: Namespace) -> int:
    settings = load_settings(vars(arguments))
    entries, failures = _selected(settings)
    for entry in entries:
        print(goldens.export(entry, settings, arguments.out, arguments.format))
    return int(bool(failures))


def _selected(settings: Settings) -> tuple[list[Entry], list[Entry]]:
    """Returns the entries that have a golden, and the rows that are in error."""
    entries, failures = [], []
    if settings.drawing.random_count:
        print(f"note: the random cases are those of --random-seed {settings.drawing.random_seed}")
    notes: list[str] = []
    every = select(settings.targets, settings.drawing, settings.keyword, settings.project_targets, notes)
    for note in (*overridden(settings.targets, every), *notes):
        print(f"note: {note}")
    for entry in every:
        if settled := entry.without_running(settings):
            print(f"{entry.id}: {settled.status}: {settled.reason}")
            failures += [entry] * (settled.status == "error")
        else:
            entries.append(entry)
    if not entries:
        raise BadInput("none of the selected cases has a golden")
    return entries, failures


def _in_workers(
    job: str, entries: Sequence[Entry], settings: Settings, failures: list[Entry]
) -> Iterator[tuple[Entry, Any]]:
    """Each entry with its answer. One that raises is reported, and added to `failures`."""

    def ask(worker: Worker, entry: Entry) -> tuple[Entry, Any]:
        try:
            return entry, worker.call(job, entry.origin, entry.id, settings, timeout=settings.timeout)
        except (TileproofError, OSError, MemoryError) as error:
            return entry, error

    if not entries:
        return
    with Workers(settings.jobs or default_jobs()) as workers:
        for entry, answer in with_progress(workers.map(ask, entries), len(entries), "goldens"):
            if isinstance(answer, Exception):
                print(f"{entry.id}: {describe_error(answer)}")
                failures.append(entry)
            else:
                yield entry, answer


def _say_waiting() -> None:
    print("waiting for another process that is writing to this store", flush=True)
