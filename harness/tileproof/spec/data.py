"""Generators of input data, public as `tileproof.data`. Each is meant to expose a fault that real kernels have."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tileproof.kernel.tracing import TensorType
from tileproof.scalars.dtypes import Array, DType
from tileproof.scalars.element import Element
from tileproof.scalars.rounding import convert, to_fp64
from tileproof.scalars.stream import Stream


@dataclass(frozen=True)
class Request:
    """A request to generate one input tensor. It also holds the case's operands and attributes."""

    tensor: TensorType
    domain: tuple[float, float]
    stream: Stream
    operands: Sequence[TensorType | Element | None]
    attributes: Mapping[str, Any]
    sizes: Mapping[str, int]  # The case's named sizes, if its spec has any.
    seed: int
    input: Callable[[str], Array]  # It returns the values of another input, by name.

    def uniform(self, low: float, high: float) -> Array:
        """Returns uniform random values for the whole tensor. For integers, the bounds are clipped to the dtype."""
        dtype, count = self.tensor.dtype, self.tensor.size
        if dtype.is_float:
            return self.stream.uniform(low, high, count, dtype)
        low, high = (min(max(bound, dtype.min), dtype.max) for bound in (low, high))
        return self.stream.integers(math.ceil(low), max(math.floor(high), math.ceil(low)), count, dtype)

    def ordinary(self) -> Array:
        """Returns uniform random values: floats from the operand's domain, or integers from the dtype's range."""
        dtype = self.tensor.dtype
        return self.uniform(*(self.domain if dtype.is_float else (dtype.min, dtype.max)))


@dataclass(frozen=True)
class Data:
    """A generator of input data. `name` appears in case ids.

    `draw` returns a tensor's values, flat or shaped. It must take its random numbers only from `request.stream`. If the
    values are `plain`, and not indices or the like, stress cases may replace them.
    """

    name: str
    draw: Callable[[Request], Array]
    plain: bool = False


def between(low: float, high: float) -> Data:
    """Returns a generator of uniform values from `low` to `high`, or only of `low` if it equals `high` or is NaN."""

    def draw(request: Request) -> Array:
        if low == high or math.isnan(low):
            return np.full(request.tensor.size, convert(low, request.tensor.dtype))
        return request.uniform(low, high)

    bounds = dict.fromkeys(repr(bound).removesuffix(".0") for bound in (low, high))
    return Data(("all=" if len(bounds) == 1 else "range=") + "..".join(bounds), draw)


def special_values(dtype: DType, finite: bool = False) -> Array:
    """Returns the dtype's edge values, such as zero and its limits. `finite` leaves out NaN and the infinities."""
    if not dtype.is_float:
        past_a_float = [sign * (2**bits + 1) for bits in (8, 11, 24, 53) for sign in (1, -1)]
        wanted = [0, 1, -1, dtype.min, dtype.min + 1, dtype.max - 1, dtype.max, *past_a_float]
        return np.array([value for value in wanted if dtype.min <= value <= dtype.max], dtype.numpy)
    tiny, normal = dtype.smallest_subnormal, dtype.smallest_normal
    sizes = [0.0, tiny, normal - tiny, normal, 1.0, 1 + dtype.epsilon, dtype.max, math.inf]
    values = np.array([*sizes, *(-size for size in sizes), math.nan])
    return convert(values[np.isfinite(values)] if finite else values, dtype)


def planted(request: Request, values: Array, one_in: int, among: Array | None = None) -> Array:
    """Returns random data, or `among`, with about one element in `one_in` replaced by one of `values`."""
    base = request.ordinary() if among is None else among
    places = np.flatnonzero(request.stream.integers(1, one_in, base.size) == 1)
    base[places] = values[request.stream.integers(0, len(values) - 1, len(places))]
    return base


def _rare(request: Request) -> Array:
    """Returns random data with so few special values that most rows and columns stay finite."""
    longest = max((1, *request.tensor.shape))
    return planted(request, special_values(request.tensor.dtype), 2 * longest)


def _wide(request: Request) -> Array:
    """Returns random values of every magnitude that the dtype can hold."""
    dtype, count = request.tensor.dtype, request.tensor.size
    if dtype.kind == "bool":
        return request.ordinary()
    if not dtype.is_float:
        return request.ordinary() >> request.stream.integers(0, dtype.bits - 1, count, dtype)
    exponents = request.stream.integers(dtype.min_exponent - dtype.mantissa_bits, -dtype.min_exponent + 1, count)
    return np.ldexp(request.stream.uniform(-1.99, 1.99, count), exponents)


def _alternating(request: Request) -> Array:
    signs = 1 - 2 * (np.indices(request.tensor.shape).sum(0).reshape(-1) % 2)
    return np.asarray(to_fp64(request.uniform(1, 1.001)) * signs)


UNIFORM = Data("", Request.ordinary, plain=True)
SPECIAL = Data("special", lambda request: planted(request, special_values(request.tensor.dtype), 3))
EDGES = Data("edges", lambda request: planted(request, special_values(request.tensor.dtype, finite=True), 3))
RARE = Data("rare", _rare)
WIDE = Data("wide", _wide)
# These lie so far below zero that every exponential underflows if a maximum is padded with zeros.
NEGATIVE = Data("negative", lambda request: request.uniform(-130, -120))
SUBNORMAL = Data("subnormal", lambda request: request.uniform(0, request.tensor.dtype.smallest_normal))
POSITIVE = Data("positive", lambda request: request.uniform(0, 1))
# These add up exactly in any order, and none is zero, so one lost term always shows.
WHOLE = Data("whole", lambda request: request.stream.integers(1, 4, request.tensor.size))
CONSTANT = Data("constant", lambda request: np.full(request.tensor.size, request.stream.uniform(0.1, 1, 1)[0]))
NARROW = Data("narrow", lambda request: request.uniform(1, 1.001))
SORTED = Data("sorted", lambda request: np.sort(to_fp64(request.ordinary())))
ALTERNATING = Data("alternating", _alternating)
