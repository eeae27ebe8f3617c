"""Nodes that rearrange, cut, pad or create tensors."""

import math
from itertools import accumulate

import numpy as np

from tileproof.errors import BadInput
from tileproof.readers.onnx.families.shapes import tensor_attribute
from tileproof.readers.onnx.node import Handler, Node, known_array
from tileproof.readers.onnx.values import Value, constant
from tileproof.scalars.dtypes import FP32, INT32
from tileproof.scalars.element import Element


def sliced(node: Node, x: Value, kept: dict[int, range]) -> Value:
    """Returns a slice of `x`. `kept` maps an axis to the positions to keep, and other axes stay whole."""
    spans = [kept.get(axis, range(size)) for axis, size in enumerate(x.shape)]
    starts, steps = [span.start if span else 0 for span in spans], [span.step if len(span) > 1 else 1 for span in spans]
    return node.call("slice", x, sizes=list(map(len, spans)), starts=starts, steps=steps)


def repeated(node: Node, x: Value, axis: int, times: int) -> Value:
    """Returns `x` repeated `times` times along a new axis, which is inserted at `axis`."""
    rows = x.reshape(math.prod(x.shape[:axis]), 1, math.prod(x.shape[axis:]))
    return node.call("expand", rows, shape=(1, times, 1)).reshape(*x.shape[:axis], times, *x.shape[axis:])


def _slice(
    node: Node,
    x: Value,
    starts: Value | None = None,
    ends: Value | None = None,
    axes: Value | None = None,
    steps: Value | None = None,
) -> Value:
    first, last = node.setting("starts", starts), node.setting("ends", ends)
    named, strides = node.setting("axes", axes) or range(len(first)), node.setting("steps", steps) or [1] * len(first)
    kept = {}
    for axis, start, end, step in zip(named, first, last, strides, strict=True):
        size = x.shape[node.axis(axis, x.ndim)]
        # ONNX clamps a start before the first element to that element. With a negative step, Python does not.
        kept[axis % x.ndim] = range(size)[max(start, -size) : end : step]
    return sliced(node, x, kept)


def _split(node: Node, x: Value, split: Value | None = None) -> list[Value]:
    axis, count = node.axis(node.attribute("axis", 0), x.ndim), node.attribute("num_outputs", len(node.proto.output))
    whole, even = x.shape[axis], -(-x.shape[axis] // count)
    sizes = node.setting("split", split) or [len(range(whole)[at * even : (at + 1) * even]) for at in range(count)]
    if len(sizes) != len(node.proto.output) or sum(sizes) != whole or min(sizes) < 0:
        raise BadInput(f"sizes {sizes} don't split {whole} elements into {len(node.proto.output)} outputs")
    return [sliced(node, x, {axis: range(end - size, end)}) for size, end in zip(sizes, accumulate(sizes), strict=True)]


def _transpose(node: Node, x: Value) -> Value:
    return node.call("transpose", x, order=node.attribute("perm"))


def _expand(node: Node, x: Value, shape: Value) -> Value:
    return node.call("expand", x, shape=node.setting("shape", shape))


def _tile(node: Node, x: Value, repeats: Value) -> Value:
    for axis, times in enumerate(node.setting("repeats", repeats)):
        if times != 1:
            x = repeated(node, x, axis, times).reshape(*x.shape[:axis], times * x.shape[axis], *x.shape[axis + 1 :])
    return x


def _pad(
    node: Node, x: Value, pads: Value | None = None, fill: Value | None = None, axes: Value | None = None
) -> Value:
    mode, amounts = node.attribute("mode"), node.setting("paddings" if node.version < 2 else "pads", pads)
    if mode not in ("constant", "reflect", "edge", "wrap"):
        raise node.refuse("mode")
    named = [node.axis(axis, x.ndim) for axis in node.setting("axes", axes) or range(x.ndim)]
    pairs = dict(zip(named, zip(amounts[: len(named)], amounts[len(named) :], strict=True), strict=True))
    if mode == "wrap":
        for axis, pair in pairs.items():
            x = node.call("gather", x, _wrapped(x.shape[axis], *pair), axis=axis) if any(pair) else x
        return x
    value = _element("constant_value", fill) if fill and fill.size else node.attribute("value", 0)
    each_axis = [_cropping_no_more_than(size, *pairs.get(axis, (0, 0))) for axis, size in enumerate(x.shape)]
    return node.call("pad", x, pads=each_axis, mode=mode, value=value)


def _wrapped(size: int, before: int, after: int) -> Value:
    kept = np.arange(-min(before, 0), size + min(after, 0))
    return constant(np.pad(kept, (max(before, 0), max(after, 0)), "wrap"), INT32)


def _cropping_no_more_than(size: int, before: int, after: int) -> tuple[int, int]:
    """Returns equivalent pads that crop at most `size` elements. ONNX lets a crop reach the other end's padding."""
    if before < -size:
        return -size, after + before + size
    return (before + after + size, -size) if after < -size else (before, after)


def _element(name: str, value: Value) -> Element:
    array = known_array(name, value)
    return Element(value.dtype, array.reshape(())[()])


def _full(node: Node, shape: Value) -> Value:
    value = tensor_attribute(node, "value") if node.attribute("value") else constant(0, FP32)
    return node.call("full", _element("value", value), shape=node.setting("shape", shape))


def _range(node: Node, start: Value, limit: Value, delta: Value) -> Value:
    return node.call("arange", _element("start", start), _element("limit", limit), _element("delta", delta))


def _triangle(node: Node, x: Value, k: Value | None = None) -> Value:
    (diagonal,) = node.setting("k", k) or [0]
    return node.call("triu" if node.attribute("upper") else "tril", x, diagonal=diagonal)


HANDLERS: dict[str, Handler] = {
    "Concat": lambda node, *parts: node.call("concat", *parts, axis=node.attribute("axis", 1)),
    "ConstantOfShape": _full,
    "Expand": _expand,
    "Pad": _pad,
    "Range": _range,
    "Slice": _slice,
    "Split": _split,
    "Tile": _tile,
    "Transpose": _transpose,
    "Trilu": _triangle,
}
