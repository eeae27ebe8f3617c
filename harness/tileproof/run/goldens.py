"""Looking after the store: writing, checking, pruning and exporting goldens. None of it opens a device."""

import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from tileproof.errors import BadInput
from tileproof.golden.compute import Block, compute_golden, joined, rounded
from tileproof.golden.export import Format, export_case
from tileproof.golden.store import Store, Unusable
from tileproof.run.entries import Entry, Origin, entries_or_none
from tileproof.run.selection import origins_in_file
from tileproof.run.settings import Drawing, Settings
from tileproof.scalars.dtypes import FP64, Array, DType, bits_of
from tileproof.scalars.element import Element
from tileproof.scalars.rounding import convert, to_fp64
from tileproof.spec.loading import catalogue

# Maths libraries differ in the last bits of fp64, and their sums in order; that is far below any budget.
_LAST_BITS = 8 * FP64.epsilon
_SHARE_OF_BUDGET = 2.0**-10
_SHARE_OF_ESTIMATES = 0.1


def distinct(entries: Iterable[Entry], store: Store) -> list[Entry]:
    """One entry for each golden."""
    return list({store.manifest_path(entry.case): entry for entry in entries if entry.case}.values())


def is_usable(entry: Entry, store: Store) -> bool:
    try:
        store.load(entry.its_case)
    except Unusable:
        return False
    return True


def most_bytes(entry: Entry) -> int:
    call = entry.its_case.call
    exact = call.spec.budget.exact and not any(isinstance(operand, Element) for operand in call.operands)
    return sum(out.size * (out.dtype.size if exact or not out.dtype.is_float else 16) for out in call.outputs) + 2048


def write(entry: Entry, settings: Settings) -> int:
    return Store(settings.golden).save(entry.its_case, entry.origin.to_json(settings.golden))


def check(entry: Entry, settings: Settings) -> str | None:
    """What is wrong with the golden, if anything is."""
    case = entry.its_case
    inputs = case.draw_inputs()
    try:
        stored = Store(settings.golden).load(case, inputs)
    except Unusable as error:
        return str(error)
    fresh = joined(compute_golden(case.call, inputs), case.call.outputs)
    unrounded = joined(compute_golden(case.call, inputs, budgeted=False), case.call.outputs)
    for old, new, exact, output in zip(stored, fresh, unrounded, case.call.outputs, strict=True):
        if count := np.count_nonzero(_drifted(old, new, exact.values, output.dtype)):
            return f"the golden has drifted ({count:,} of {old.values.size:,} values differ from today's reference)"
    return None


def _drifted(old: Block, new: Block, unrounded: Array, kind: DType) -> Array:
    if (old.slack is None) != (new.slack is None):
        return np.ones(old.values.size, bool)
    moved = np.asarray(bits_of(old.values) != bits_of(new.values))
    with np.errstate(all="ignore"):
        if kind.is_float and unrounded.dtype == np.float64:
            room = _LAST_BITS * np.abs(unrounded) + _SHARE_OF_BUDGET * (0 if new.slack is None else new.slack)
            ends = [unrounded - room, unrounded + room]
            low, high = ends if new.slack is not None else (to_fp64(convert(end, kind)) for end in ends)
            value = to_fp64(old.values)
            moved &= ~(((low <= value) & (value <= high)) | (np.isnan(value) & np.isnan(unrounded)))
        if old.slack is not None and new.slack is not None:
            # A last bit of the golden can move it across a power of two, which doubles its ULP.
            widened = (old.slack > 2.01 * new.slack) | (new.slack > 2.01 * old.slack)
            # A last bit may also give a trace other trials, and so another estimate for a few elements.
            moved |= widened & (new.groups is None or widened.mean() > _SHARE_OF_ESTIMATES)
    return moved


def orphans(store: Store, targets: list[Origin]) -> list[Path]:
    """The files of goldens that their own source no longer gives; with `targets`, only of those sources."""
    sources = {_source(origin) for origin in targets}
    provenances = store.provenances()
    origins = {path: _recorded(p.origin, store) for path, p in provenances.items() if p}
    wanted: set[Path] = set()
    judged = {
        origin for origin in origins.values() if (not targets or _source(origin) in sources) and _in_reach(origin)
    }
    for origin in {*origins.values(), *targets}:
        if _in_reach(origin) and _still_defined(origin):
            entries = entries_or_none(origin).values()
            for broken in (entry for entry in entries if entry.status == "error"):
                raise BadInput(f"{broken.reason}; mend that row first, since its golden would count as an orphan")
            wanted |= {store.manifest_path(entry.case) for entry in entries if entry.case}
    files = []
    for path, provenance in provenances.items():
        if provenance is None and not targets:
            files.append(path)
        elif provenance and origins[path] in judged and path not in wanted:
            files += [path, provenance.data_path(path)]
    return files


def _source(origin: Origin) -> object:
    return origin.operator or (origin.file and origin.file.resolve())


def _recorded(record: dict[str, Any], store: Store) -> Origin:
    origin = Origin.from_json(record, store.root)
    # Random cases are drawn for one night, so their goldens are kept only while their seed is named.
    return replace(origin, drawing=replace(kept_by_prune(origin.drawing), cases=0, random_seed=None))


def kept_by_prune(drawing: Drawing) -> Drawing:
    """At least the full suite."""
    return drawing if drawing.suite == "nightly" else replace(drawing, suite="full")


def _in_reach(origin: Origin) -> bool:
    """A store that was copied away from its tables and specs must not lose their goldens."""
    return origin.file is None or origin.file.parent.is_dir()


def _still_defined(origin: Origin) -> bool:
    kernel_file = (origin.drawing.kernel or "").rpartition(":")[0]
    if kernel_file.endswith(".py") and not Path(kernel_file).is_file():
        return False
    if origin.file is None:
        return origin.operator in catalogue()
    return origin.file.is_file() and origin in origins_in_file(origin.file, origin.drawing)


def export(entry: Entry, settings: Settings, into: Path, form: Format) -> Path:
    case = entry.its_case
    call, inputs = case.call, case.draw_inputs()
    try:
        golden: Iterable[Block] = Store(settings.golden).load(case, inputs)
    except Unusable as error:
        if settings.frozen:
            raise BadInput(f"{entry.id}: {error}") from None
        golden = compute_golden(call, inputs)
    folder = into / re.sub(r"[^\w=,.+-]", "_", entry.id)[:200]
    export_case(folder, case, inputs, {"expected": rounded(golden, call.outputs)}, form)
    return folder
