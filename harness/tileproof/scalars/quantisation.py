"""Ranges, paddings and quantisation parameters, with the same behaviour as nncase's."""

import math
from dataclasses import dataclass

from tileproof.errors import BadInput
from tileproof.scalars.dtypes import FP32, as_dtype


@dataclass(frozen=True)
class ValueRange:
    min: float
    max: float

    @property
    def length(self) -> float:
        return self.max - self.min

    @classmethod
    def full(cls, dtype: object) -> "ValueRange":
        dtype = as_dtype(dtype)
        return cls(-math.inf, math.inf) if dtype.is_float else cls(dtype.min, dtype.max)

    @classmethod
    def nonnegative(cls, dtype: object) -> "ValueRange":
        return cls(0, as_dtype(dtype).max)


@dataclass(frozen=True)
class Padding:
    before: int = 0
    after: int = 0

    @property
    def sum(self) -> int:
        return self.before + self.after

    def __add__(self, other: "Padding") -> "Padding":
        return Padding(self.before + other.before, self.after + other.after)


@dataclass(frozen=True)
class QuantParam:
    """The parameters of a quantisation: the integer q stands for the real value (q - zero_point) * scale."""

    zero_point: int
    scale: float

    @classmethod
    def from_range(cls, values: ValueRange, dtype: object) -> "QuantParam":
        """Returns the parameters that map `values`, widened to include 0, onto `dtype`. For 0 to 0, the scale is 1."""
        dtype, low, high = as_dtype(dtype), min(values.min, 0), max(values.max, 0)
        if not dtype.is_integer or not math.isfinite(high - low) or not values.min <= values.max:
            raise BadInput(f"quantising needs a finite, ordered range and an integer dtype, not {values} and {dtype}")
        scale = (high - low) / (dtype.max - dtype.min) or 1.0
        return cls(round(-low / scale) + int(dtype.min), scale)

    def range(self, dtype: object) -> ValueRange:
        dtype = as_dtype(dtype)
        return ValueRange((dtype.min - self.zero_point) * self.scale, (dtype.max - self.zero_point) * self.scale)

    def almost_equal(self, other: "QuantParam") -> bool:
        return self.zero_point == other.zero_point and abs(self.scale - other.scale) <= FP32.epsilon
