"""Fixed-point arithmetic on Python integers and integer arrays."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from tileproof.errors import BadInput


def bit_mask(bits: Any) -> Any:
    """Returns an integer whose lowest `bits` bits are 1."""
    if isinstance(bits, int):
        return (1 << bits) - 1
    return np.where(bits < 64, np.uint64(1) << np.minimum(bits, 63).astype(np.uint64), np.uint64(0)) - np.uint64(1)


def count_leading_zeros(value: Any, bits: int = 32) -> Any:
    """Returns the number of leading zeros in the lowest `bits` bits of `value`."""
    if isinstance(value, int):
        return bits - (value & bit_mask(bits)).bit_length()
    low = np.asarray(value).astype(np.uint64) & np.uint64(bit_mask(bits))
    return sum((low >> np.uint64(shift) == 0).astype(np.int64) for shift in range(bits))


def carry_shift(value: Any, shift: Any, banker: bool = False) -> Any:
    """Returns value / 2^shift, rounded to nearest. Ties go up, or to even with `banker`. `shift` may be negative."""
    if isinstance(value, int) and isinstance(shift, int):
        return value << -shift if shift <= 0 else _rounded(value, shift, banker)
    value = np.asarray(value)
    if value.dtype.kind not in "iu" or np.asarray(shift).dtype.kind not in "iu":
        raise BadInput(f"carry_shift needs an integer value and shift, not {value.dtype} and {np.asarray(shift).dtype}")
    # A shift past the width gives 0 or -1 in numpy, so all longer shifts give the same result as 65.
    shift = np.clip(np.asarray(shift, np.int64), -65, 65)
    right, left = np.maximum(shift, 1).astype(value.dtype), np.maximum(-shift, 0).astype(value.dtype)
    return np.where(shift > 0, _rounded(value, right, banker), value << left)[()]


def _rounded(value: Any, shift: Any, banker: bool) -> Any:
    """Returns value / 2^shift, rounded to nearest. It does not add a half before the shift, which could overflow."""
    halves = value >> shift - 1
    floor, carry = halves >> 1, halves & 1
    if not banker:
        return floor + carry
    past_the_tie = halves << shift - 1 != value
    return floor + (carry & (floor | past_the_tie))


def mul_and_carry_shift(value: Any, mul: Any, shift: Any, banker: bool = False) -> Any:
    """Returns value * mul / 2^shift, rounded and wrapped to int32. The product is computed in 64 bits."""
    product = np.multiply(value, mul, dtype=np.int64)
    result = np.asarray(carry_shift(product, shift, banker)).astype(np.int32)
    return int(result) if all(isinstance(each, int) for each in (value, mul, shift)) else result[()]


def clamp_bits(value: Any, bits: int) -> Any:
    """Returns `value` clamped to the range of a signed integer of `bits` bits."""
    if bits < 1:
        raise BadInput(f"clamp_bits: bits is {bits}, but must be at least 1")
    low, high = -(1 << bits - 1), (1 << bits - 1) - 1
    if isinstance(value, int):
        return min(max(value, low), high)
    limits = np.iinfo(np.asarray(value).dtype)
    return np.clip(value, max(low, limits.min), min(high, limits.max))


@dataclass(frozen=True)
class FixedMul:
    """A real factor in fixed-point form: its value is mul / 2^shift."""

    mul: float
    shift: int

    @classmethod
    def of(cls, value: float, bits: int = 32, max_shift: int = 31, signed: bool = True) -> "FixedMul":
        if not math.isfinite(value) or (value < 0 and not signed):
            raise BadInput(f"FixedMul: value is {value}, but must be finite{'' if signed else ' and not negative'}")
        shift = min(max_shift, bits - signed - math.frexp(value)[1])
        return cls(math.ldexp(value, shift), shift)

    @property
    def rounded_mul(self) -> int:
        return round(self.mul)
