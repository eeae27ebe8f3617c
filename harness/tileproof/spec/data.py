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
        kind, count = self.tensor.dtype, self.tensor.size
        if kind.is_float:
            return self.stream.uniform(low, high, count, kind)
        low, high = (min(max(bound, kind.min), kind.max) for bound in (low, high))
        return self.stream.integers(math.ceil(low), max(math.floor(high), math.ceil(low)), count, kind)

    def ordinary(self) -> Array:
        """Floats from the operand's domain; integers from the whole type."""
        kind = self.tensor.dtype
        return self.uniform(*(self.domain if kind.is_float else (kind.min, kind.max)))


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


def special_values(kind: DType, finite: bool = False) -> Array:
    """The values at which kernels go wrong."""
    if not kind.is_float:
        past_a_float = [sign * (2**bits + 1) for bits in (8, 11, 24, 53) for sign in (1, -1)]
        wanted = [0, 1, -1, kind.min, kind.min + 1, kind.max - 1, kind.max, *past_a_float]
        return np.array([value for value in wanted if kind.min <= value <= kind.max], kind.numpy)
    tiny, normal = kind.smallest_subnormal, kind.smallest_normal
    sizes = [0.0, tiny, normal - tiny, normal, 1.0, 1 + kind.epsilon, kind.max] + [math.inf] * (not finite)
    return convert(np.array(sizes + [-size for size in sizes] + [math.nan] * (not finite)), kind)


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
    kind, count = request.tensor.dtype, request.tensor.size
    if kind.kind == "bool":
        return request.ordinary()
    if not kind.is_float:
        return request.ordinary() >> request.stream.integers(0, kind.bits - 1, count, kind)
    exponents = request.stream.integers(kind.min_exponent - kind.mantissa_bits, -kind.min_exponent + 1, count)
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
