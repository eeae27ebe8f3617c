"""`tileproof golden`."""

import shutil
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from rich.filesize import decimal

from tileproof.errors import BadInput, describe_error
from tileproof.golden.store import Store
from tileproof.readers.entry import Entry
from tileproof.readers.locating import origins_in, origins_of, overridden
from tileproof.report.terminal import with_progress
from tileproof.result import printable
from tileproof.run.goldens import upkeep
from tileproof.run.goldens.pruning import kept_by_prune, orphans
from tileproof.run.jobs import with_entry
from tileproof.run.one_case import regen_command
from tileproof.run.runner import new_pool
from tileproof.run.selection import select
from tileproof.settings import Settings, load_settings


def regen(arguments: Namespace) -> int:
    settings = load_settings(vars(arguments))
    selected, failures = _selected(settings)
    store = Store(settings.golden)
    entries = upkeep.distinct(selected, store)
    with store.writing(_say_waiting):
        needed = [entry for entry in entries if arguments.force or not upkeep.is_usable(entry, store)]
        size, free = sum(map(upkeep.most_bytes, needed)), shutil.disk_usage(store.root).free
        current = f"{len(entries) - len(needed)} up to date"
        if needed:
            space = f"they need up to {decimal(size)} in {store.root}"
            print(f"{len(needed)} goldens to write, {current}; {space}", flush=True)
        if size > free:
            raise BadInput(f"{store.root} has only {decimal(free)} free, but the goldens need up to {decimal(size)}")
        sizes = [answer for _, answer in _in_workers(upkeep.write, needed, settings, failures)]
        for path in store.leftovers():
            path.unlink(missing_ok=True)
        upkeep.note_origins(selected, store)
    failed = f", {len(failures)} failed" if failures else ""
    print(f"{len(sizes)} written ({decimal(sum(sizes))}), {current}{failed}")
    return int(bool(failures))


def check(arguments: Namespace) -> int:
    settings = load_settings(vars(arguments))
    entries, failures = _selected(settings)
    entries = upkeep.distinct(entries, Store(settings.golden))
    answers = list(_in_workers(upkeep.check, entries, settings, failures))
    faults = sorted(((entry, fault) for entry, fault in answers if fault), key=lambda pair: pair[0].id)
    for entry, fault in faults:
        print(f"{entry.id}: {fault}")
    drifted = {entry.origin for entry, fault in faults if "drifted" in fault}
    for origin in dict.fromkeys(entry.origin for entry, _ in faults):
        print(f"fix with: {regen_command(origin, settings)}{' --force' if origin in drifted else ''}")
    print(f"{len(answers) - len(faults)} of {len(entries)} goldens are sound")
    return int(bool(faults or failures))


def prune(arguments: Namespace) -> int:
    settings = load_settings(vars(arguments))
    store, options = Store(settings.golden), kept_by_prune(settings.case_options)
    if not store.root.is_dir():
        raise BadInput(f"{store.root}: there is no golden store here")
    project, deleted = settings.project_targets, list(map(Path, arguments.deleted))
    targets = origins_in(arguments.targets, options, project) if arguments.targets else []
    in_use = [o for each in project if Path(each).exists() for o in origins_of(each, options)]
    with store.writing(_say_waiting):
        unused, missing = orphans(store, in_use, targets, deleted)
        files = [path for path in unused + store.leftovers() if path.exists()]
        size = sum(path.stat().st_size for path in files)
        for path in files:
            print(path)
            if not arguments.dry_run:
                path.unlink()
    print(f"{len(files)} files ({decimal(size)}) {'would be removed' if arguments.dry_run else 'removed'}")
    for source in sorted(missing):
        print(f"note: {source} is not here, so its goldens are kept; if you deleted it, name it with --deleted")
    return 0


def export(arguments: Namespace) -> int:
    settings = load_settings(vars(arguments))
    entries, failures = _selected(settings)
    for entry in entries:
        print(upkeep.export(entry, settings, arguments.out, arguments.format))
    return int(bool(failures))


def _selected(settings: Settings) -> tuple[list[Entry], list[Entry]]:
    """Returns the selected cases that can have a golden, and the table rows that have an error."""
    entries, failures = [], []
    if settings.case_options.random_count:
        print(f"note: the random cases are those of --random-seed {settings.case_options.random_seed}")
    notes: list[str] = []
    every = select(settings.targets, settings.case_options, settings.keyword, settings.project_targets, notes)
    for note in (*overridden(settings.targets, every), *notes):
        print(f"note: {note}")
    for entry in every:
        if why_not := entry.why_not_run(settings.max_elements):
            print(printable(f"{entry.id}: {why_not[0]}: {why_not[1]}"))
            if why_not[0] == "error":
                failures.append(entry)
        else:
            entries.append(entry)
    if not entries:
        raise BadInput("none of the selected cases has a golden")
    return entries, failures


def _in_workers(
    function: Callable[..., Any], entries: Sequence[Entry], settings: Settings, failures: list[Entry]
) -> Iterator[tuple[Entry, Any]]:
    """Yields each entry with `function(entry, settings)`. An entry that raises is printed and added to `failures`."""
    works = {at: partial(with_entry, function, entry.origin, entry.id, settings) for at, entry in enumerate(entries)}
    if not works:
        return
    with new_pool(settings.jobs, settings.timeout) as pool:
        for at, answer in with_progress(pool.map(works), len(entries), "goldens"):
            if isinstance(answer, Exception):
                print(f"{entries[at].id}: {describe_error(answer)}")
                failures.append(entries[at])
            else:
                yield entries[at], answer


def _say_waiting() -> None:
    print("waiting for another process that is writing to this store", flush=True)
