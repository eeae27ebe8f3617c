"""Casts, and quantising and its inverse."""

from dataclasses import replace

import numpy as np

from tileproof.errors import BadInput, Unsupported
from tileproof.readers.onnx.node import Handler, Node
from tileproof.readers.onnx.values import Value, constant, our_type
from tileproof.scalars.dtypes import UINT8, DType, as_dtype
from tileproof.spec.data import between
from tileproof.spec.loading import find_spec


def cast(node: Node, x: Value, to: DType, saturate: bool = False) -> Value:
    if to is x.dtype:
        return x
    if to not in find_spec("cast").dtypes:
        raise Unsupported(f"cast does not give {to}")
    return node.call("cast", x, to=to, saturate=saturate)


def _cast(node: Node, x: Value, like: Value | None = None) -> Value:
    """`saturate` concerns only the 8-bit floats, and `round_mode` only fp8e8m0, which `cast` does not give."""
    named = like.onnx_type if like else node.attribute("to")
    to = as_dtype(named) if isinstance(named, str) else our_type(named)
    node.attribute("round_mode")
    return cast(node, x, to, bool(node.attribute("saturate")) and to.is_float and to.bits == 8)


def _parameters(
    node: Node, x: Value, scale: Value, zero: Value | None, dtype: DType
) -> tuple[Value, Value, int | None]:
    """The scale, the zero point, and their axis if they are not for the whole tensor or for blocks."""
    axis, block = node.attribute("axis", 1), node.attribute("block_size")
    zero = zero or constant(np.zeros(scale.shape), dtype)
    if scale.size == 1:
        return scale.reshape(), zero.reshape(), None
    axis = node.axis(axis, x.ndim)
    if block and x.shape[axis] % block:
        raise node.refuse("block_size")
    blocks = tuple(size // block if block and at == axis else size for at, size in enumerate(x.shape))
    if scale.shape != (blocks if block else (x.shape[axis],)):
        raise BadInput(f"a scale of {scale} does not suit axis {axis} of {x}")
    return scale, zero.reshape(*scale.shape), None if block else axis


def _quantize(node: Node, x: Value, scale: Value, zero: Value | None = None) -> Value:
    """`saturate` concerns only the 8-bit floats, which `quantize` does not give."""
    node.attribute("saturate")
    named = node.attribute("output_dtype")
    scale, zero, axis = _parameters(node, x, scale, zero, our_type(named) if named else UINT8)
    if scale.static and scale.size and zero.dtype.is_integer and x.dtype.is_float:
        # Drawn values must span the quantised type, and pass its ends.
        reach = min(float(abs(scale.array()).max()) * (zero.dtype.max - zero.dtype.min) * 1.1, x.dtype.max)
        x = x.drawn_from(between(-(reach := float(f"{reach:.2g}")), reach))
    # ONNX gives the scale as a tensor, which a kernel for this node takes; so it does not become an Element.
    return node.call("quantize", x, replace(scale, static=False), zero, axis=axis)


def _dequantize(node: Node, q: Value, scale: Value, zero: Value | None = None) -> Value:
    if node.attribute("output_dtype") not in (None, 0, scale.onnx_type):
        raise node.refuse("output_dtype")
    scale, zero, axis = _parameters(node, q, scale, zero, q.dtype)
    return node.call("dequantize", q, scale, zero, axis=axis)


HANDLERS: dict[str, Handler] = {
    "Cast": _cast,
    "CastLike": _cast,
    "DequantizeLinear": _dequantize,
    "QuantizeLinear": _quantize,
}
