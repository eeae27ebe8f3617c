"""Writing, checking and exporting stored goldens. Nothing here opens a device."""

import re
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np

from tileproof.errors import BadInput
from tileproof.golden.compute import Block, compute_golden, joined, rounded
from tileproof.golden.export import Format, export_case
from tileproof.golden.probe import SMALL_CASE, changed
from tileproof.golden.store import Store, Unusable
from tileproof.readers.entry import Entry
from tileproof.run.goldens.pruning import claim_of
from tileproof.scalars.dtypes import Array, DType
from tileproof.scalars.element import Element
from tileproof.settings import Settings

_SHARE_OF_ESTIMATES = 0.1


def distinct(entries: Iterable[Entry], store: Store) -> list[Entry]:
    """Returns one entry for each golden, since several entries may share one."""
    return list({store.manifest_path(entry.case): entry for entry in entries if entry.case}.values())


def is_usable(entry: Entry, store: Store) -> bool:
    try:
        store.load(entry.valid_case)
    except Unusable:
        return False
    return True


def note_origins(entries: Iterable[Entry], store: Store) -> None:
    """Records in each stored golden every spec, table or model that uses it."""
    claims = cache(lambda origin: claim_of(origin, store.root))
    for entry in entries:
        with suppress(FileNotFoundError, BadInput):  # Writing it has failed, and has been reported.
            store.add_origin(entry.valid_case, claims(entry.origin))


def most_bytes(entry: Entry) -> int:
    call = entry.valid_case.call
    exact = call.spec.budget.exact and not any(isinstance(operand, Element) for operand in call.operands)
    size = sum(out.size * (out.dtype.size if exact or not out.dtype.is_float else 16) for out in call.outputs)
    return size + (min(size, 16 * SMALL_CASE) if entry.valid_case.largest_tensor > SMALL_CASE else 0) + 2048


def write(entry: Entry, settings: Settings) -> int:
    return Store(settings.golden).save(entry.valid_case, claim_of(entry.origin, settings.golden))


def check(entry: Entry, settings: Settings) -> str | None:
    """Returns a message if the stored golden is unusable or differs from a newly computed one, and else None."""
    case = entry.valid_case
    inputs = case.generate_inputs()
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


def _drifted(old: Block, new: Block, unrounded: Array, dtype: DType) -> Array:
    if (old.slack is None) != (new.slack is None):
        return np.ones(old.values.size, bool)
    moved = changed(old, unrounded, dtype)
    if old.slack is not None and new.slack is not None:
        # A change in a golden's last bit can move it across a power of two, which doubles its ULP.
        widened = (old.slack > 2.01 * new.slack) | (new.slack > 2.01 * old.slack)
        # Such a change may also alter a traced budget's random trials, and so its estimate for a few elements.
        moved |= widened & (new.groups is None or widened.mean() > _SHARE_OF_ESTIMATES)
    return moved


def export(entry: Entry, settings: Settings, into: Path, form: Format) -> Path:
    case = entry.valid_case
    call, inputs = case.call, case.generate_inputs()
    try:
        golden: Iterable[Block] = Store(settings.golden).load(case, inputs)
    except Unusable as error:
        if settings.frozen:
            raise BadInput(f"{entry.id}: {error}") from None
        golden = compute_golden(call, inputs)
    folder = into / re.sub(r"[^\w=,.+-]", "_", entry.id)[:200]
    export_case(folder, case, inputs, {"expected": rounded(golden, call.outputs)}, form)
    return folder
