"""Handlers for casts, quantisation and dequantisation."""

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
        raise Unsupported(f"cast does not support {to} as its output type")
    return node.call("cast", x, to=to, saturate=saturate)


def _cast(node: Node, x: Value, like: Value | None = None) -> Value:
    """Returns `x` cast to the node's `to` type, or to the type of `like`."""
    named = like.onnx_type if like else node.attribute("to")
    to = as_dtype(named) if isinstance(named, str) else our_type(named)
    node.attribute("round_mode")  # It matters only for fp8e8m0, which `cast` does not support.
    return cast(node, x, to, bool(node.attribute("saturate")) and to.is_float and to.bits == 8)


def _parameters(
    node: Node, x: Value, scale: Value, zero: Value | None, dtype: DType
) -> tuple[Value, Value, int | None]:
    """Returns the scale, the zero point and their axis. The axis is None for per-tensor or blocked quantisation."""
    axis, block = node.attribute("axis", 1), node.attribute("block_size")
    zero = zero or constant(np.zeros(scale.shape), dtype)
    if scale.size == 1:
        return scale.reshape(), zero.reshape(), None
    axis = node.axis(axis, x.ndim)
    if block and x.shape[axis] % block:
        raise node.refuse("block_size")
    blocks = tuple(size // block if block and at == axis else size for at, size in enumerate(x.shape))
    if scale.shape != (blocks if block else (x.shape[axis],)):
        raise BadInput(f"the scale is {scale}, but needs one value for each index or block on axis {axis} of {x}")
    return scale, zero.reshape(*scale.shape), None if block else axis


def _quantize(node: Node, x: Value, scale: Value, zero: Value | None = None) -> Value:
    node.attribute("saturate")  # It matters only for 8-bit floats, which `quantize` does not support.
    named = node.attribute("output_dtype")
    scale, zero, axis = _parameters(node, x, scale, zero, our_type(named) if named else UINT8)
    if scale.static and scale.size and zero.dtype.is_integer and x.dtype.is_float:
        # Generated values must cover the range of the quantised type, and go beyond both ends.
        reach = min(float(abs(scale.array()).max()) * (zero.dtype.max - zero.dtype.min) * 1.1, x.dtype.max)
        x = x.generated_from(between(-(reach := float(f"{reach:.2g}")), reach))
    # A kernel for this node takes the scale as a tensor, so the scale must not become an Element.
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
