"""Handlers for gather, scatter and one-hot nodes."""

import math

import numpy as np

from tileproof.errors import BadInput, Unsupported
from tileproof.readers.onnx.families.conversions import cast
from tileproof.readers.onnx.node import Handler, Node
from tileproof.readers.onnx.values import Value, constant
from tileproof.scalars.dtypes import BOOL, INT64
from tileproof.spec.data import between


def _reduction(node: Node) -> str:
    reduction: str = node.attribute("reduction") or "none"
    if reduction not in ("none", "add", "mul", "max", "min"):
        raise node.refuse("reduction")
    return reduction


def _scatter_elements(node: Node, *inputs: Value) -> Value:
    return node.call("scatter_elements", *inputs, axis=node.attribute("axis"), reduction=_reduction(node))


def _gather_nd(node: Node, x: Value, indices: Value) -> Value:
    """Returns GatherND's output. It turns each index tuple into one row number, and then gathers those rows."""
    batch, depth = node.attribute("batch_dims", 0), indices.shape[-1]
    sizes, rest = x.shape[batch : batch + depth], x.shape[batch + depth :]
    if indices.known and ((indices.array() < np.negative(sizes)) | (indices.array() >= sizes)).any():
        raise BadInput(f"an index is out of range for {x}, whose indexed axes have the sizes {sizes}")
    forward = node.call("floor_mod", cast(node, indices, INT64), constant(sizes, INT64))
    strides = constant([math.prod(sizes[at + 1 :]) for at in range(depth)], INT64)
    rows = node.call("reduce_sum", node.call("mul", forward, strides), axis=-1)
    if batch:
        starts = np.arange(math.prod(x.shape[:batch])) * math.prod(sizes)
        rows = node.call("add", rows, constant(starts, INT64).reshape(*x.shape[:batch], *[1] * (rows.ndim - batch)))
    return node.call("gather", x.reshape(math.prod(x.shape[: batch + depth]), *rest), rows)


def _one_hot(node: Node, indices: Value, depth: Value, values: Value) -> Value:
    classes, (off, on) = int(*node.setting("depth", depth)), node.setting("values", values)
    if not indices.dtype.is_integer:
        indices = cast(node, indices.generated_from(between(0, classes - 1)), INT64)
    if indices.known:
        least = -classes if node.version >= 11 else 0
        if ((indices.array() < least) | (indices.array() >= classes)).any():
            raise Unsupported(f"one_hot takes only indices from {least} to {classes - 1}")
        if (indices.array() < 0).any():
            indices = node.call("floor_mod", cast(node, indices, INT64), classes)
    plain = (off, on) == (0, 1)
    rows = node.call("one_hot", indices, classes=classes, to=values.dtype if plain else BOOL)
    if not plain:
        rows = node.call("where", rows, constant(on, values.dtype), constant(off, values.dtype))
    axis, last = node.axis(node.attribute("axis"), rows.ndim), indices.ndim
    return rows if axis == last else node.call("transpose", rows, order=[*range(axis), last, *range(axis, last)])


HANDLERS: dict[str, Handler] = {
    "Gather": lambda node, x, indices: node.call("gather", x, indices, axis=node.attribute("axis")),
    "GatherElements": lambda node, x, indices: node.call("gather_elements", x, indices, axis=node.attribute("axis")),
    "GatherND": _gather_nd,
    "OneHot": _one_hot,
    "Scatter": _scatter_elements,
    "ScatterElements": _scatter_elements,
    "ScatterND": lambda node, *inputs: node.call("scatter_nd", *inputs, reduction=_reduction(node)),
}
