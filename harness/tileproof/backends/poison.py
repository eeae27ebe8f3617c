"""Bit patterns that show where nothing was written."""

import numpy as np

from tileproof.scalars.dtypes import Array, DType, Shape, bits_of

FIRST_POISON, SECOND_POISON, PAD_POISON = range(3)

_PAYLOADS = (0x5A5A5A5A5A5A5A5A, 0xA5A5A5A5A5A5A5A5, 0x6D6D6D6D6D6D6D6D)


def poison_bits(dtype: DType, which: int) -> int:
    """For a float, a quiet NaN whose payload and sign no arithmetic makes; else an unlikely integer."""
    if dtype.kind == "bool":
        return which % 2
    payload = _PAYLOADS[which] >> 64 - dtype.bits
    return payload | int(bits_of(np.array(np.nan, dtype.numpy))) if dtype.is_float else payload


def poisoned(shape: Shape, dtype: DType, which: int) -> Array:
    return np.full(shape, poison_bits(dtype, which), f"u{dtype.size}").view(dtype.numpy)
