"""Reductions, global pools, scans and sorts."""

from functools import partial

from tileproof.readers.onnx.families.conversions import cast
from tileproof.readers.onnx.families.moves import sliced
from tileproof.readers.onnx.node import Handler, Node
from tileproof.readers.onnx.values import Value
from tileproof.scalars.dtypes import BOOL, UINT8


def _reduce(operator: str, node: Node, x: Value, axes: Value | None = None) -> Value:
    named, keepdims = node.setting("axes", axes), node.attribute("keepdims")
    if node.attribute("noop_with_empty_axes") and not named:
        return x
    numbers = cast(node, x, UINT8) if x.dtype is BOOL else x
    return cast(node, node.call(operator, numbers, axis=named or None, keepdims=keepdims), x.dtype)


def _global_pool(operator: str, node: Node, x: Value) -> Value:
    return node.call(operator, x, axis=list(range(2, x.ndim)), keepdims=True)


def _reversed(node: Node, x: Value, axis: int) -> Value:
    return sliced(node, x, {axis: range(x.shape[axis])[::-1]})


def _arg_extreme(operator: str, node: Node, x: Value) -> Value:
    axis, last = node.axis(node.attribute("axis"), x.ndim), node.attribute("select_last_index")
    found = node.call(operator, _reversed(node, x, axis) if last else x, axis=axis, keepdims=node.attribute("keepdims"))
    return node.call("sub", x.shape[axis] - 1, found) if last else found


def _cumsum(node: Node, x: Value, along: Value) -> Value:
    axis, backwards = node.axis(node.setting("axis", along)[0], x.ndim), node.attribute("reverse")
    sums = node.call("cumsum", _reversed(node, x, axis) if backwards else x, axis=axis)
    if node.attribute("exclusive") and x.size:
        sums = node.call("pad", sums, pads=[(1, -1) if at == axis else (0, 0) for at in range(x.ndim)])
    return _reversed(node, sums, axis) if backwards else sums


def _topk(node: Node, x: Value, k: Value | None = None) -> list[Value]:
    count = node.setting("k", k)
    node.attribute("sorted")  # With sorted=0 any order is right, including the sorted one.
    how = {"axis": node.attribute("axis"), "largest": node.attribute("largest", True)}
    return node.call_for_all("topk", x, k=count[0] if k else count, **how)


HANDLERS: dict[str, Handler] = {
    **{f"Reduce{name}": partial(_reduce, f"reduce_{name.lower()}") for name in ("Max", "Mean", "Min", "Prod", "Sum")},
    "ArgMax": partial(_arg_extreme, "argmax"),
    "ArgMin": partial(_arg_extreme, "argmin"),
    "CumSum": _cumsum,
    "GlobalAveragePool": partial(_global_pool, "reduce_mean"),
    "GlobalMaxPool": partial(_global_pool, "reduce_max"),
    "TopK": _topk,
}
