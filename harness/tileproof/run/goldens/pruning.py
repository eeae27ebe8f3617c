"""Finding unused goldens. A golden is unused if each source that it records is present, and no longer has its case."""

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
    """Returns the JSON that a golden stores about a spec, table or model that uses it."""
    return replace(origin, options=_lasting(origin.options)).to_json(root)


def kept_by_prune(options: CaseOptions) -> CaseOptions:
    """Returns the options with the suite raised to at least `full`, so that pruning keeps that suite's goldens."""
    return replace(options, suite="full") if options.suite == "smoke" else options


def orphans(
    store: Store, in_use: Sequence[Origin], targets: Sequence[Origin], deleted: Sequence[Path]
) -> tuple[list[Path], set[str]]:
    """Returns the files of unused goldens, and the names of missing sources whose goldens are kept to be safe.

    The goldens of `in_use` are always kept. `deleted` are source files that the user has removed for good. If `deleted`
    or `targets` are given, only their goldens are considered.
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
            if broken := next((entry for entry in entries if entry.status == "error"), None):
                raise BadInput(f"{broken.reason}; fix that row first, since its golden would count as unused")
            wanted |= {store.manifest_path(entry.case) for entry in entries if entry.case}
    files, missing = [], set()
    for path, provenance in provenances.items():
        if provenance is None:
            files += [] if sources else [path]
        elif path not in wanted:
            absent = {part for origin in claims[path] if (part := lacks(origin))}
            if not sources or sources & {*map(_source, claims[path]), *(Path(part).resolve() for part in absent)}:
                missing |= (kept_for := {part for part in absent if Path(part).resolve() not in gone})
                files += [] if kept_for else [path, provenance.data_path(path)]
    return files, missing


def _source(origin: Origin) -> object:
    return origin.operator or (origin.file and origin.file.resolve())


def _recorded(record: dict[str, Any], store: Store) -> Origin:
    origin = Origin.from_json(record, store.root)
    return replace(origin, options=_lasting(origin.options))


def _lasting(options: CaseOptions) -> CaseOptions:
    """Returns the options for at least the full suite and with no random cases, which serve only one run."""
    return replace(kept_by_prune(options), cases=0, random_seed=None)


def _absent_part(origin: Origin) -> str | None:
    """Returns the origin's file or operator that is missing on this host, or None if nothing is missing."""
    if origin.file is None and origin.operator not in catalogue():
        return origin.operator
    files = (origin.file, kernel_file(origin.options.kernel), kernel_file(origin.options.backward_kernel))
    return next((str(file) for file in files if file and not file.is_file()), None)
