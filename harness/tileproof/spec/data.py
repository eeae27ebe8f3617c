"""Kinds of input data, public as `tileproof.data`. Each aims at a fault that real kernels have."""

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
    """One tensor to draw, with the rest of its case."""

    tensor: TensorType
    domain: tuple[float, float]
    stream: Stream
    operands: Sequence[TensorType | Element | None]
    attributes: Mapping[str, Any]

    def uniform(self, low: float, high: float) -> Array:
        """Values for the whole tensor. For an integer type, the bounds are clipped to its range."""
        dtype, count = self.tensor.dtype, self.tensor.size
        if dtype.is_float:
            return self.stream.uniform(low, high, count, dtype)
        low, high = (min(max(bound, dtype.min), dtype.max) for bound in (low, high))
        return self.stream.integers(math.ceil(low), max(math.floor(high), math.ceil(low)), count, dtype)

    def ordinary(self) -> Array:
        """Floats from the operand's domain; integers from the whole type."""
        dtype = self.tensor.dtype
        return self.uniform(*(self.domain if dtype.is_float else (dtype.min, dtype.max)))


@dataclass(frozen=True)
class Data:
    """`draw` gives the tensor's values, flat or shaped, from `request.stream` alone. Ids show `name`."""

    name: str
    draw: Callable[[Request], Array]


def between(low: float, high: float) -> Data:
    """Uniform from `low` to `high`; that one value where they are equal, or NaN."""

    def draw(request: Request) -> Array:
        if low == high or math.isnan(low):
            return np.full(request.tensor.size, convert(low, request.tensor.dtype))
        return request.uniform(low, high)

    bounds = dict.fromkeys(repr(bound).removesuffix(".0") for bound in (low, high))
    return Data(("all=" if len(bounds) == 1 else "range=") + "..".join(bounds), draw)


def special_values(dtype: DType, finite: bool = False) -> Array:
    """The values at which kernels go wrong."""
    if not dtype.is_float:
        past_a_float = [sign * (2**bits + 1) for bits in (8, 11, 24, 53) for sign in (1, -1)]
        wanted = [0, 1, -1, dtype.min, dtype.min + 1, dtype.max - 1, dtype.max, *past_a_float]
        return np.array([value for value in wanted if dtype.min <= value <= dtype.max], dtype.numpy)
    tiny, normal = dtype.smallest_subnormal, dtype.smallest_normal
    sizes = [0.0, tiny, normal - tiny, normal, 1.0, 1 + dtype.epsilon, dtype.max] + [math.inf] * (not finite)
    return convert(np.array(sizes + [-size for size in sizes] + [math.nan] * (not finite)), dtype)


def planted(request: Request, values: Array, one_in: int, among: Array | None = None) -> Array:
    """Ordinary data, or `among`, with about one element in `one_in` taken from `values`."""
    base = request.ordinary() if among is None else among
    places = np.flatnonzero(request.stream.integers(1, one_in, base.size) == 1)
    base[places] = values[request.stream.integers(0, len(values) - 1, len(places))]
    return base


def _rare(request: Request) -> Array:
    """Few enough that most rows and columns stay finite."""
    longest = max((1, *request.tensor.shape))
    return planted(request, special_values(request.tensor.dtype), 2 * longest)


def _wide(request: Request) -> Array:
    """Every exponent of the type."""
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


UNIFORM = Data("", Request.ordinary)
SPECIAL = Data("special", lambda request: planted(request, special_values(request.tensor.dtype), 3))
EDGES = Data("edges", lambda request: planted(request, special_values(request.tensor.dtype, finite=True), 3))
RARE = Data("rare", _rare)
WIDE = Data("wide", _wide)
# So far below zero that a maximum padded with zeros makes every exponential underflow.
NEGATIVE = Data("negative", lambda request: request.uniform(-130, -120))
SUBNORMAL = Data("subnormal", lambda request: request.uniform(0, request.tensor.dtype.smallest_normal))
POSITIVE = Data("positive", lambda request: request.uniform(0, 1))
# Every order of adding these is exact, and none is zero, so one lost term always shows.
WHOLE = Data("whole", lambda request: request.stream.integers(1, 4, request.tensor.size))
CONSTANT = Data("constant", lambda request: np.full(request.tensor.size, request.stream.uniform(0.1, 1, 1)[0]))
NARROW = Data("narrow", lambda request: request.uniform(1, 1.001))
SORTED = Data("sorted", lambda request: np.sort(to_fp64(request.ordinary())))
ALTERNATING = Data("alternating", _alternating)
