"""The tensors of an ONNX graph. Each has a shape and a type, and some have values that are computed when used."""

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
from tileproof.spec.data import Data

# Sizes, axes and pads fit in this many elements: two for each of 8 axes.
SMALL = 16


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor of an ONNX graph, whose elements are either known or generated for each test case.

    If they are known, `compute` returns them from the arrays of `sources`, and `digest` identifies them. If not, `data`
    may say how to generate them. A `static` tensor does not depend on the values of the model's inputs. `slack` takes
    the same arguments as `compute`, and returns the error allowed in each element.
    """

    shape: Shape
    onnx_type: int
    digest: str = ""
    compute: Callable[..., Any] | None = None
    sources: tuple[Value, ...] = ()
    static: bool = False
    data: Data | None = None
    slack: Callable[..., Array] | None = None
    _cached: list[Array] = field(default_factory=list, init=False)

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
            raise BadInput(f"{self} can't be reshaped to {format_shape(shape)}")
        if not self.known:
            return replace(self, shape=shape)
        return replace(self, shape=shape, compute=lambda array: array, sources=(self,), slack=None)

    def generated_from(self, data: Data) -> Value:
        return self if self.known else replace(self, data=data)

    def array(self) -> Array:
        """Returns the tensor's elements. It uses no recursion, since a model can be thousands of nodes deep."""
        found: dict[Value, Array] = {}
        pending = [self]
        while pending:
            value = pending.pop()
            if value._cached:
                found[value] = value._cached[0]
            elif missing := [source for source in value.sources if source not in found]:
                pending += [value, *missing]
            elif value not in found:
                assert value.compute is not None
                found[value] = np.asarray(value.compute(*map(found.get, value.sources))).reshape(value.shape)
                # Weights are cheap to read again, and all of them together may not fit in memory.
                if not value.static or value.size <= SMALL:
                    value._cached.append(found[value])
        return found[self]

    def as_data(self) -> Data | None:
        return Data(f"values={self.digest}", lambda _: self.array().copy()) if self.known else self.data


@dataclass(frozen=True)
class Unknown:
    """A placeholder for a value that is not a tensor of known shape. `why` completes the sentence "its input ..."."""

    why: str


def digest_of(*parts: object) -> str:
    return xxhash.xxh3_64_hexdigest(repr(parts).encode())


def constant(values: Any, dtype: DType | None = None) -> Value:
    array = np.array(values, dtype.numpy if dtype else None, order="C")
    onnx_type = helper.np_dtype_to_tensor_dtype(array.dtype)
    return Value(array.shape, onnx_type, digest_of(onnx_type, checksum(array)), lambda: array, static=True)


def derived(shape: Shape, onnx_type: int, sources: Sequence[Value], compute: Callable[..., Any], how: object) -> Value:
    """Returns a tensor computed from `sources`, with known values only if theirs are. `how` identifies `compute`."""
    if not all(source.known for source in sources):
        return Value(shape, onnx_type)
    digest = digest_of(how, [(source.digest, source.shape) for source in sources])
    return Value(shape, onnx_type, digest, compute, tuple(sources), all(source.static for source in sources))


def of_type(declared: TypeProto, size_of: Callable[[int, str], int | None] = lambda *_: None) -> Value | None:
    """Returns a Value of the declared type and shape, or None if either is unknown. `size_of` gives symbolic sizes."""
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
