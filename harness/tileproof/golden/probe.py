"""Checking that a stored golden is still current by value, since a reference may read a file or other state.

A golden's probe is a small case with the same types, attributes and kinds of data. Its values are stored too, and the
reference must still give them.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress

import numpy as np
from pydantic import BaseModel

from tileproof.errors import BadInput
from tileproof.golden.compute import Block, compute_golden, joined
from tileproof.scalars.dtypes import FP64, Array, DType, bits_of
from tileproof.scalars.rounding import convert, to_fp64
from tileproof.spec.case import Case, make_case
from tileproof.spec.resizing import reshaped

SMALL_CASE = 1 << 14  # A case with no larger tensor is its own probe.
_LARGEST_PROBE = 1 << 18
# Rows stay longer than the blocks and groups that references work in.
_ROW_LENGTH, _SIDE_OF_A_SQUARE, _OTHER_SIZES = 272, 72, 4
# Maths libraries differ in the last bits of fp64 and in summation order, by far less than any budget.
_LAST_BITS = 8 * FP64.epsilon
_SHARE_OF_BUDGET = 2.0**-10


class Probe(BaseModel):
    """A description of the small case that is recomputed to check that a stored golden is still current.

    It is the golden's case resized to `shapes`, or the spec's sample named `sample`, or, with neither, the case itself.
    """

    shapes: list[tuple[int, ...]] | None = None
    sample: str | None = None

    def of(self, case: Case) -> Case:
        if self.sample is None:
            return case if self.shapes is None else reshaped(case, self.shapes)
        for each in _samples(case):
            if each.description == self.sample:
                return each
        raise BadInput(f"{case.call.spec.name} no longer has the sample {self.sample}, which checks this golden")


def choose_probe(case: Case) -> Probe:
    """Returns a small case with which to check this case's golden: itself, a smaller copy, or a sample of its spec."""
    if case.largest_tensor <= SMALL_CASE:
        return Probe()
    shapes = [tensor.shape for tensor in case.call.inputs]
    row = next((shape[-1] for shape in shapes if shape), 0)
    length = _ROW_LENGTH if all(shape.count(row) < 2 for shape in shapes) else _SIDE_OF_A_SQUARE
    wanted = {size: min(size, length if size == row else _OTHER_SIZES) for shape in shapes for size in shape}
    smallest = _resized(case, wanted) or case
    if smallest is case:
        taken: dict[int, int] = {}
        for old, new in wanted.items():
            if new < old and (smaller := _resized(case, taken | {old: new})):
                taken[old], smallest = new, smaller
    if smallest.largest_tensor > _LARGEST_PROBE:
        for each in _samples(case):
            if 0 < each.largest_tensor <= SMALL_CASE:
                return Probe(sample=each.description)
    return Probe() if smallest is case else Probe(shapes=[tensor.shape for tensor in smallest.call.inputs])


def count_changed(case: Case, inputs: Sequence[Array], stored: Sequence[Block]) -> int:
    """Returns how many of the stored expected values differ from what the reference gives now."""
    outputs = case.call.outputs
    now = joined(compute_golden(case.call, inputs, budgeted=False), outputs)
    triples = zip(stored, now, outputs, strict=True)
    return sum(int(np.count_nonzero(changed(old, new.values, output.dtype))) for old, new, output in triples)


def changed(stored: Block, unrounded: Array, dtype: DType) -> Array:
    """Returns a mask of the stored values that differ from `unrounded` by more than rounding differences of hosts."""
    if stored.values.size != unrounded.size:
        return np.ones(stored.values.size, bool)
    with np.errstate(all="ignore"):
        value, exact = to_fp64(stored.values), to_fp64(unrounded)
        differs = bits_of(stored.values) != bits_of(convert(unrounded, FP64 if _is_unrounded(stored, dtype) else dtype))
        # Integers and fp64 get their whole budget, since it covers only ties and last-bit differences.
        share = _SHARE_OF_BUDGET if dtype.is_float and dtype is not FP64 else 1
        room = _LAST_BITS * np.abs(exact) if dtype.is_float else 0
        if stored.slack is not None:
            differs &= ~(np.abs(value - exact) <= room + share * stored.slack)
        elif dtype.is_float:
            low, high = (to_fp64(convert(end, dtype)) for end in (exact - room, exact + room))
            differs &= ~((low <= value) & (value <= high))
        differs &= ~(np.isnan(value) & np.isnan(exact))
    return np.asarray(differs if stored.unproven is None else differs & ~stored.unproven)


def _is_unrounded(block: Block, dtype: DType) -> bool:
    return dtype.is_float and block.values.dtype == np.float64


def _resized(case: Case, sizes: Mapping[int, int]) -> Case | None:
    """Returns the case with its dimensions mapped through `sizes`, or None if it can't run at the new sizes."""
    with suppress(Exception):
        smaller = reshaped(case, [tuple(sizes.get(size, size) for size in x.shape) for x in case.call.inputs])
        inputs = smaller.generate_inputs()
        smaller.call.validate(inputs)
        list(compute_golden(smaller.call, inputs, budgeted=False))
        return smaller
    return None


def _samples(case: Case) -> list[Case]:
    spec, dtype, found = case.call.spec, case.call.dtype, []
    for each in spec.samples(dtype):
        with suppress(BadInput):  # A table's row may give the spec other types than its samples have.
            found.append(make_case(spec, dtype, each))
    return found
