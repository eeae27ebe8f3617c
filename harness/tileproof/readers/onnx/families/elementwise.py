"""Arithmetic, comparisons, logic and activations."""

import math
from functools import partial, reduce

import numpy as np

from tileproof.errors import Unsupported
from tileproof.readers.onnx.families.conversions import cast
from tileproof.readers.onnx.node import AsDefined, Handler, Node, same_as
from tileproof.readers.onnx.values import Value, constant
from tileproof.scalars.dtypes import FP32
from tileproof.spec.data import between

_SAME_NAME = (
    "Abs Ceil Cos Erf Exp Expm1 Floor IsNaN Log Log1p Neg Reciprocal Relu Round Sigmoid Sign Sin Sqrt Tanh Where"
)
_BINARY = {
    "Add": "add",
    "And": "logical_and",
    "BitwiseAnd": "bitwise_and",
    "BitwiseOr": "bitwise_or",
    "BitwiseXor": "bitwise_xor",
    "Div": "div",
    "Equal": "eq",
    "Greater": "gt",
    "GreaterOrEqual": "ge",
    "Less": "lt",
    "LessOrEqual": "le",
    "Mul": "mul",
    "Or": "logical_or",
    "Sub": "sub",
    "Xor": "logical_xor",
}


def along_axis(value: Value, axis: int, rank: int) -> Value:
    """Returns `value` with trailing axes of size 1, so that it broadcasts from `axis` of a tensor of `rank` axes."""
    return value.reshape(*value.shape, *[1] * (rank - axis - value.ndim))


def _binary(operator: str, node: Node, a: Value, b: Value) -> Value:
    # Before opset 7, `axis` said where b lines up with a.
    axis = node.attribute("axis")
    if node.attribute("broadcast") and axis is not None:
        b = along_axis(b, node.axis(axis, a.ndim), a.ndim)
    return node.call(operator, a, b)


def _pow(node: Node, base: Value, exponent: Value) -> Value:
    if not (exponent.static and exponent.size == 1 and float(exponent.array().item()).is_integer()):
        base = base.generated_from(between(0, 4))
    if exponent.onnx_type != base.onnx_type:
        if exponent.static and not exponent.ndim:
            return node.call("pow", base, exponent.array().item())
        # In 16 bits, the exponent would lose significant digits.
        wide = [cast(node, each, FP32) for each in (base, exponent)] if base.dtype.is_float else [base, exponent]
        return cast(node, node.call("pow", *wide), base.dtype)
    return _binary("pow", node, base, exponent)


def _shift(node: Node, x: Value, amount: Value) -> Value:
    operator = {"LEFT": "shift_left", "RIGHT": "shift_right"}.get(node.attribute("direction"))
    if operator is None:
        raise node.refuse("direction")
    if amount.known and ((amount.array() < 0) | (amount.array() >= x.dtype.bits)).any():
        raise Unsupported(f"{operator} takes only shift amounts from 0 to {x.dtype.bits - 1}")
    return node.call(operator, x, amount)


def _chain(operator: str, node: Node, *inputs: Value) -> Value:
    return reduce(partial(node.call, operator), inputs)


def _mean(node: Node, *inputs: Value) -> Value:
    return node.call("div", _chain("add", node, *inputs), len(inputs))


def _clip(node: Node, x: Value, low: Value | None = None, high: Value | None = None) -> Value:
    if node.version < 11:
        low, high = (None if (n := node.attribute(name)) is None else constant(n, FP32) for name in ("min", "max"))
    # Generated values must lie on both sides of each bound, unless that is just the type's limit.
    bounds = [float(each.array().item()) for each in (low, high) if each and each.static and each.size == 1]
    if near := [bound for bound in bounds if abs(bound) < x.dtype.max / 4]:
        margin = max(max(near) - min(near), *map(abs, near)) / 2 or 4
        x = x.generated_from(between(min(near) - margin, max(near) + margin))
    return node.call("clamp", x, low, high)


def _prelu(node: Node, x: Value, slope: Value) -> Value:
    per_channel = node.version < 7 and slope.shape == x.shape[1:2]
    return node.call("prelu", x, along_axis(slope, 1, x.ndim) if per_channel else slope)


def _is_inf(node: Node, x: Value) -> Value:
    signs = [sign for sign, name in ((1, "positive"), (-1, "negative")) if node.attribute(f"detect_{name}")]
    if len(signs) == 2:
        return node.call("eq", node.call("abs", x), math.inf)
    return node.call("eq", x, signs[0] * math.inf if signs else np.nan)


def _gelu(node: Node, x: Value) -> Value:
    if node.attribute("approximate") not in ("none", "tanh"):
        raise node.refuse("approximate")
    return node.call("gelu", x, approximate=node.attribute("approximate"))


def _if_alpha_is_1(operator: str, node: Node, *inputs: Value) -> Value:
    if node.attribute("alpha") != 1:
        raise AsDefined
    return node.call(operator, *inputs)


HANDLERS: dict[str, Handler] = {
    **{name: same_as(name.lower()) for name in _SAME_NAME.split()},
    **{name: partial(_binary, operator) for name, operator in _BINARY.items()},
    "BitShift": _shift,
    "BitwiseNot": same_as("bitwise_not"),
    "Clip": _clip,
    "Gelu": _gelu,
    "IsInf": _is_inf,
    "LeakyRelu": lambda node, x: node.call("leaky_relu", x, slope=node.attribute("alpha")),
    "Max": partial(_chain, "max"),
    "Mean": _mean,
    "Min": partial(_chain, "min"),
    "Mod": lambda node, a, b: node.call("fmod" if node.attribute("fmod") else "floor_mod", a, b),
    "Not": same_as("logical_not"),
    "Pow": _pow,
    "PRelu": _prelu,
    "Sum": partial(_chain, "add"),
    "SwiGLU": partial(_if_alpha_is_1, "swiglu"),
    "Swish": partial(_if_alpha_is_1, "silu"),
}
