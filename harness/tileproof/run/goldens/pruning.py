"""Finding the goldens that are proved unused: every source that asked for one is here, and no longer gives its case."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from tileproof.errors import BadInput
from tileproof.golden.store import Store
from tileproof.readers.entry import Origin
from tileproof.readers.locating import origins_in_file
from tileproof.readers.reading import entries_or_none
from tileproof.settings import CaseOptions, kernel_file
from tileproof.spec.loading import catalogue


def claim_of(origin: Origin, root: Path) -> dict[str, Any]:
    """Returns what a golden records of a source that uses it."""
    return replace(origin, options=_lasting(origin.options)).to_json(root)


def kept_by_prune(options: CaseOptions) -> CaseOptions:
    """At least the full suite."""
    return options if options.suite == "nightly" else replace(options, suite="full")


def orphans(
    store: Store, in_use: Sequence[Origin], targets: Sequence[Origin], deleted: Sequence[Path]
) -> tuple[list[Path], set[str]]:
    """Returns the files of unused goldens, and the absent sources for whose sake others are kept.

    The cases of `in_use` stay. `deleted` are files that the user says are gone for good. With those or with
    `targets`, only their goldens are considered.
    """
    gone = {path.resolve() for path in deleted}
    sources = {_source(origin) for origin in targets} | gone
    provenances = store.provenances()
    claims = {path: [_recorded(each, store) for each in p.origins] for path, p in provenances.items() if p}
    lacks = cache(_absent_part)
    wanted: set[Path] = set()
    for origin in {*in_use, *targets, *(origin for origins in claims.values() for origin in origins)}:
        if not lacks(origin) and (origin.file is None or origin in origins_in_file(origin.file, origin.options)):
            entries = entries_or_none(origin).values()
            for broken in (entry for entry in entries if entry.status == "error"):
                raise BadInput(f"{broken.reason}; fix that row first, since its golden would count as unused")
            wanted |= {store.manifest_path(entry.case) for entry in entries if entry.case}
    files, awaited = [], set()
    for path, provenance in provenances.items():
        if provenance is None:
            files += [] if sources else [path]
        elif path not in wanted:
            absent = {part for origin in claims[path] if (part := lacks(origin))}
            if not sources or sources & {*map(_source, claims[path]), *(Path(part).resolve() for part in absent)}:
                awaited |= (kept_for := {part for part in absent if Path(part).resolve() not in gone})
                files += [] if kept_for else [path, provenance.data_path(path)]
    return files, awaited


def _source(origin: Origin) -> object:
    return origin.operator or (origin.file and origin.file.resolve())


def _recorded(record: dict[str, Any], store: Store) -> Origin:
    origin = Origin.from_json(record, store.root)
    return replace(origin, options=_lasting(origin.options))


def _lasting(options: CaseOptions) -> CaseOptions:
    """Random cases are drawn for one night, so their goldens are kept only while their seed is named."""
    return replace(kept_by_prune(options), cases=0, random_seed=None)


def _absent_part(origin: Origin) -> str | None:
    """Returns the file or operator that this host lacks. It may have been renamed, or lie on another host."""
    if origin.file is None and origin.operator not in catalogue():
        return origin.operator
    return next(
        (str(file) for file in (origin.file, kernel_file(origin.options.kernel)) if file and not file.is_file()), None
    )
