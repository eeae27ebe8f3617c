"""Poison: bit patterns that fill memory before a launch, to show where the kernel wrote nothing."""

from functools import cache

import numpy as np

from tileproof.parallel import LONG_RUN, in_parallel
from tileproof.scalars.dtypes import Array, DType, Shape, bits_of

FIRST_POISON, SECOND_POISON, PAD_POISON = range(3)

_PAYLOADS = (0x5A5A5A5A5A5A5A5A, 0xA5A5A5A5A5A5A5A5, 0x6D6D6D6D6D6D6D6D)


@cache
def poison_bits(dtype: DType, which: int) -> int:
    """Returns the bits that mark unwritten memory: a NaN that no arithmetic produces, or an unlikely integer."""
    if dtype.kind == "bool":
        return which % 2
    payload = _PAYLOADS[which] >> 64 - dtype.bits
    return payload | int(bits_of(np.array(np.nan, dtype.numpy))) if dtype.is_float else payload


def poisoned(shape: Shape, dtype: DType, which: int) -> Array:
    out, bits = np.empty(shape, f"u{dtype.size}"), poison_bits(dtype, which)
    in_parallel(lambda run: run.fill(bits), long_runs(out))
    return out.view(dtype.numpy)


def long_runs(array: Array) -> list[Array]:
    flat = array.reshape(-1)
    return [flat[at : at + LONG_RUN] for at in range(0, flat.size, LONG_RUN)]
