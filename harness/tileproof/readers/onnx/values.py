"""A graph's tensors: each has a shape and a type, and some have values that can be had on demand."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import xxhash
from onnx import TensorProto, TypeProto, helper

from tileproof.errors import BadInput, Unsupported
from tileproof.scalars.dtypes import Array, DType, Shape, dtype_from_code, format_shape
from tileproof.scalars.tensors import checksum
from tileproof.spec.data import Data, Request

# Sizes, axes and pads fit in this many elements: two for each of 8 axes.
SMALL = 16


@dataclass(frozen=True, eq=False)
class Value:
    """`compute` gives its elements from those of `sources`, and `digest` names them; without those it is drawn.

    A `static` value does not depend on the values of the model's inputs. `data` suits one that is drawn to its node.
    `slack` takes what `compute` does, and gives the error that the budget allows a right kernel.
    """

    shape: Shape
    onnx_type: int
    digest: str = ""
    compute: Callable[..., Any] | None = None
    sources: tuple[Value, ...] = ()
    static: bool = False
    data: Data | None = None
    slack: Callable[..., Array] | None = None
    _kept: list[Array] = field(default_factory=list, init=False)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def known(self) -> bool:
        return self.compute is not None

    @property
    def dtype(self) -> DType:
        return our_type(self.onnx_type)

    @property
    def type_proto(self) -> TypeProto:
        return helper.make_tensor_type_proto(self.onnx_type, self.shape)

    def __repr__(self) -> str:
        return f"{type_name(self.onnx_type)}[{format_shape(self.shape)}]"

    def reshape(self, *shape: int) -> Value:
        if math.prod(shape) != self.size:
            raise BadInput(f"{self} can't take the shape {format_shape(shape)}")
        if not self.known:
            return replace(self, shape=shape)
        return replace(self, shape=shape, compute=lambda array: array, sources=(self,), slack=None)

    def drawn_from(self, data: Data) -> Value:
        return self if self.known else replace(self, data=data)

    def array(self) -> Array:
        """Walks the sources without recursion, since a model can be thousands of nodes deep."""
        found: dict[Value, Array] = {}
        pending = [self]
        while pending:
            value = pending.pop()
            if value._kept:
                found[value] = value._kept[0]
            elif missing := [source for source in value.sources if source not in found]:
                pending += [value, *missing]
            elif value not in found:
                assert value.compute is not None
                found[value] = np.asarray(value.compute(*map(found.get, value.sources))).reshape(value.shape)
                # Weights are cheap to read again, and all of them together may not fit in memory.
                if not value.static or value.size <= SMALL:
                    value._kept.append(found[value])
        return found[self]

    def as_data(self) -> Data | None:
        return Data(f"values={self.digest}", _OwnValues(self)) if self.known else self.data


@dataclass(frozen=True)
class Unknown:
    """Not a tensor of a known shape. `why` follows the words "its input"."""

    why: str


class _OwnValues:
    def __init__(self, value: Value) -> None:
        self.value = value

    def __call__(self, _: Request) -> Array:
        return self.value.array().copy()

    @property
    def __name__(self) -> str:
        """A golden's fingerprint takes this for the whole object, and so does not walk through the model."""
        return checksum(self.value.array())


def digest_of(*parts: object) -> str:
    return xxhash.xxh3_64_hexdigest(repr(parts).encode())


def constant(values: Any, dtype: DType | None = None) -> Value:
    array = np.array(values, dtype.numpy if dtype else None, order="C")
    onnx_type = helper.np_dtype_to_tensor_dtype(array.dtype)
    return Value(array.shape, onnx_type, digest_of(onnx_type, checksum(array)), lambda: array, static=True)


def derived(shape: Shape, onnx_type: int, sources: Sequence[Value], compute: Callable[..., Any], how: object) -> Value:
    """Known if all of its sources are. `how` tells `compute` from any other."""
    if not all(source.known for source in sources):
        return Value(shape, onnx_type)
    digest = digest_of(how, [(source.digest, source.shape) for source in sources])
    return Value(shape, onnx_type, digest, compute, tuple(sources), all(source.static for source in sources))


def of_type(declared: TypeProto, size_of: Callable[[int, str], int | None] = lambda *_: None) -> Value | None:
    """The tensor, if its type and all of its sizes are known. `size_of(axis, name)` gives a symbolic size."""
    tensor = declared.tensor_type
    if not holds_numbers(tensor.elem_type) or not tensor.HasField("shape"):
        return None
    sizes = [
        size.dim_value if size.HasField("dim_value") and size.dim_value >= 0 else size_of(axis, str(size.dim_param))
        for axis, size in enumerate(tensor.shape.dim)
    ]
    return None if None in sizes else Value(tuple(size or 0 for size in sizes), tensor.elem_type)


def holds_numbers(onnx_type: int) -> bool:
    return onnx_type in TensorProto.DataType.values() and onnx_type not in (TensorProto.UNDEFINED, TensorProto.STRING)


def type_name(onnx_type: int) -> str:
    try:
        return dtype_from_code("onnx", onnx_type).name
    except BadInput:
        return str(TensorProto.DataType.Name(onnx_type)).lower()


def our_type(onnx_type: int) -> DType:
    try:
        return dtype_from_code("onnx", onnx_type)
    except BadInput:
        raise Unsupported(f"tileproof has no type {type_name(onnx_type)}") from None
