"""Ranges, paddings and quantisation parameters, as nncase has them."""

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
        kind = as_dtype(dtype)
        return cls(-math.inf, math.inf) if kind.is_float else cls(kind.min, kind.max)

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
    """A quantised q stands for (q - zero_point) * scale."""

    zero_point: int
    scale: float

    @classmethod
    def from_range(cls, values: ValueRange, dtype: object) -> "QuantParam":
        """The range is widened to hold 0. One that holds nothing else gets the scale 1."""
        kind, low, high = as_dtype(dtype), min(values.min, 0), max(values.max, 0)
        if not kind.is_integer or not math.isfinite(high - low) or not values.min <= values.max:
            raise BadInput(f"{values} can't be quantised to {kind}")
        scale = (high - low) / (kind.max - kind.min) or 1.0
        return cls(round(-low / scale) + int(kind.min), scale)

    def range(self, dtype: object) -> ValueRange:
        kind = as_dtype(dtype)
        return ValueRange((kind.min - self.zero_point) * self.scale, (kind.max - self.zero_point) * self.scale)

    def almost_equal(self, other: "QuantParam") -> bool:
        return self.zero_point == other.zero_point and abs(self.scale - other.scale) <= FP32.epsilon
