"""Fixed-point arithmetic, on Python integers and integer arrays alike."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from tileproof.errors import BadInput


def bit_mask(bits: Any) -> Any:
    """The lowest `bits` bits, set."""
    if isinstance(bits, int):
        return (1 << bits) - 1
    return np.where(bits < 64, np.uint64(1) << np.minimum(bits, 63).astype(np.uint64), np.uint64(0)) - np.uint64(1)


def count_leading_zeros(value: Any, bits: int = 32) -> Any:
    """Among the lowest `bits` bits of `value`."""
    if isinstance(value, int):
        return bits - (value & bit_mask(bits)).bit_length()
    low = np.asarray(value).astype(np.uint64) & np.uint64(bit_mask(bits))
    return sum((low >> np.uint64(shift) == 0).astype(np.int64) for shift in range(bits))


def carry_shift(value: Any, shift: Any, banker: bool = False) -> Any:
    """value / 2^shift, with ties upward, or to even with `banker`. A negative shift shifts left."""
    if isinstance(value, int) and isinstance(shift, int):
        return value << -shift if shift <= 0 else _rounded(value, shift, banker)
    value = np.asarray(value)
    if value.dtype.kind not in "iu" or np.asarray(shift).dtype.kind not in "iu":
        raise BadInput(f"carry_shift takes integers, not {value.dtype} and {np.asarray(shift).dtype}")
    # numpy shifts past the width to 0 or -1, as the mathematics has it, so any longer shift acts as this one.
    shift = np.clip(np.asarray(shift, np.int64), -65, 65)
    right, left = np.maximum(shift, 1).astype(value.dtype), np.maximum(-shift, 0).astype(value.dtype)
    return np.where(shift > 0, _rounded(value, right, banker), value << left)[()]


def _rounded(value: Any, shift: Any, banker: bool) -> Any:
    """Adds no half before shifting, which could overflow."""
    halves = value >> shift - 1
    floor, carry = halves >> 1, halves & 1
    if not banker:
        return floor + carry
    past_the_tie = halves << shift - 1 != value
    return floor + (carry & (floor | past_the_tie))


def mul_and_carry_shift(value: Any, mul: Any, shift: Any, banker: bool = False) -> Any:
    """Multiplies in 64 bits, shifts with rounding, and wraps to int32."""
    product = np.multiply(value, mul, dtype=np.int64)
    result = np.asarray(carry_shift(product, shift, banker)).astype(np.int32)
    return int(result) if all(isinstance(each, int) for each in (value, mul, shift)) else result[()]


def clamp_bits(value: Any, bits: int) -> Any:
    """Saturates to a signed width."""
    if bits < 1:
        raise BadInput(f"clamp_bits needs a width of at least 1, not {bits}")
    low, high = -(1 << bits - 1), (1 << bits - 1) - 1
    if isinstance(value, int):
        return min(max(value, low), high)
    own = np.iinfo(np.asarray(value).dtype)
    return np.clip(value, max(low, own.min), min(high, own.max))


@dataclass(frozen=True)
class FixedMul:
    """A real factor as mul / 2^shift."""

    mul: float
    shift: int

    @classmethod
    def of(cls, value: float, bits: int = 32, max_shift: int = 31, signed: bool = True) -> "FixedMul":
        if not math.isfinite(value) or (value < 0 and not signed):
            raise BadInput(f"{value} has no {'signed' if signed else 'unsigned'} fixed multiplier")
        shift = min(max_shift, bits - signed - math.frexp(value)[1])
        return cls(math.ldexp(value, shift), shift)

    @property
    def rounded_mul(self) -> int:
        return round(self.mul)
