"""Selections and activations."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

import tileproof as tp
from tileproof import tl
from tileproof_ops.shared import (
    BOUNDED,
    EVERY_TYPE,
    EXACT,
    LIMITS,
    MOVED,
    NO_SUBNORMALS,
    PICKS_THE_SCALAR,
    RAGGED,
    SIGNED,
    TILED,
    half_a_subnormal,
    one_shape,
    torch_function,
    underflow_before_scaling,
)
from tileproof_ops.unary import erf_of

Ulps = tp.budgets.Ulps


def _where_samples(dtype: tp.DType) -> Iterator[tp.Sample]:
    for shape, options in one_shape():
        yield tp.sample(shape, shape, shape, **options)
    yield tp.sample((37, 1), (100,), RAGGED, **TILED)
    yield tp.sample((3, 1, 9, 1), (5, 1, 35), (), **TILED)
    for scalar in tp.suites.scalars(dtype):
        yield tp.sample(RAGGED, scalar, RAGGED, **TILED)
        yield tp.sample(RAGGED, RAGGED, scalar, **TILED)
    yield tp.sample(RAGGED, tp.Element(dtype, 1), tp.Element(dtype, 0), **TILED)


def _selected_type(condition: tp.TensorType, a: Any, b: Any) -> tp.TensorType:
    """Returns the output type of `where`. The dtype is a's, unless a is an Element and b is a tensor."""
    leading = b if isinstance(a, tp.Element) and isinstance(b, tp.TensorType) else a
    return tp.TensorType(tp.broadcast(condition, a, b).shape, leading.dtype)


where = tp.elementwise(
    "where",
    dtypes=EVERY_TYPE,
    operands=[
        tp.Operand("condition", dtypes=(tp.BOOL, tp.UINT8)),
        tp.Operand("a", scalar=True),
        tp.Operand("b", scalar=True),
    ],
    body=lambda condition, a, b: tl.where(condition.to(tp.BOOL), a, b),
    reference=np.where,
    torch=lambda condition, a, b: a.where(condition.bool(), b),
    budget=MOVED,
    native=True,
    output=_selected_type,
    samples=_where_samples,
    equivalent_faults=PICKS_THE_SCALAR,
)


def _torch_where(usual_form: Any, condition: Any, a: Any, b: Any) -> Any:
    if not hasattr(a, "shape") and not hasattr(b, "shape"):
        raise tp.Unsupported("a and b are both scalars, but torch's where needs a tensor to set the output's dtype")
    return usual_form(condition, a, b)


where = replace(where, torch=partial(_torch_where, where.torch))


def _clamp_body(x: tl.Tile, low: tl.Tile | None, high: tl.Tile | None) -> tl.Tile:
    """Returns `x` clamped to the bounds. A NaN bound is ignored, as in WebNN. If low > high, the result is `high`."""
    if low is not None:
        x = tl.where(x < low, low, x) if x.dtype.is_float else tl.maximum(x, low)
    if high is not None:
        x = tl.where(x > high, high, x) if x.dtype.is_float else tl.minimum(x, high)
    return x


def _clamp(x: tp.Array, low: Any, high: Any) -> Any:
    bounded = np.fmin(
        np.fmax(x, x if low is None else low), high if high is not None else np.fmax(x, x if low is None else low)
    )
    return np.where(x != x, x, bounded)


def _clamp_samples(dtype: tp.DType) -> Iterator[tp.Sample]:
    low, high = (
        (tp.Element(tp.FP32, bound) for bound in (-1.1, 2.3))
        if dtype.is_float
        else (tp.Element(dtype, bound) for bound in (dtype.min // 2 + 3, dtype.max - dtype.max // 3))
    )
    for shape, options in one_shape():
        yield tp.sample(shape, low, high, **options)
    for bounds in ((low,), (None, high), (high, low), ((100,), (37, 1)), (RAGGED, RAGGED)):
        yield tp.sample(RAGGED, *bounds, data=tp.data.SPECIAL, **TILED)
    yield from (tp.sample(RAGGED, scalar, **TILED) for scalar in tp.suites.scalars(dtype))


# torch returns NaN for a NaN bound, so none is generated.
_BOUNDS = [
    tp.Operand(name, scalar=True, optional=True, tame=lambda x: np.where(x != x, np.zeros_like(x), x))
    for name in ("low", "high")
]
clamp = tp.elementwise(
    "clamp",
    dtypes=tp.NUMBERS,
    operands=[tp.Operand("x"), *_BOUNDS],
    body=_clamp_body,
    reference=_clamp,
    torch=lambda x, low, high: x.clone() if low is None and high is None else x.clamp(low, high),
    budget=EXACT,
    native=True,
    samples=_clamp_samples,
    equivalent_faults=PICKS_THE_SCALAR,
)

relu = tp.elementwise(
    "relu",
    dtypes=SIGNED,
    body=lambda x: tl.maximum(x, 0),
    reference=lambda x: np.where(x < 0, np.zeros_like(x), x),
    torch=torch_function("relu"),
    budget=EXACT,
    native=True,
)
leaky_relu = tp.elementwise(
    "leaky_relu",
    attributes={"slope": tp.attributes.number(0.01)},
    body=lambda x, slope: tl.where(x < 0, x * slope, x),
    reference=lambda x, slope: np.where(x < 0, x * slope, x),
    torch=lambda x, slope: torch_function("nn.functional.leaky_relu")(x, slope),
    budget=Ulps(0, lambda x, slope: 1),  # The product rounds in fp32, and again to a 16-bit output.
)


def _torch_prelu(x: Any, slope: Any) -> Any:
    """Returns prelu computed with torch. torch takes one slope for each channel, so each element becomes a channel."""
    x, slope = torch_function("broadcast_tensors")(x, slope)
    return x.reshape(1, -1).prelu(slope.reshape(-1)).reshape(x.shape) if x.numel() else x.clone()


prelu = tp.elementwise(
    "prelu",
    body=lambda x, slope: tl.where(x > 0, x, x * slope),
    reference=lambda x, slope: np.where(x > 0, x, x * slope),
    torch=_torch_prelu,
    budget=EXACT,
    native=True,
)


def _sigmoid_body(x: tl.Tile) -> tl.Tile:
    """Returns sigmoid(x), computed from exp(-|x|), which can't overflow."""
    small = tl.exp(-tl.abs(x))
    return tl.where(x < 0, small, 1) / (small + 1)


def _sigmoid(x: tp.Array) -> Any:
    return 1 / (1 + tp.exp(-x))


def _sigmoid_budget(factor: Any) -> tp.budgets.Budget:
    """Returns the error budget of factor(x) * sigmoid(x). It accepts 0 below x = -88, where exp(-x) overflows."""
    return Ulps(
        LIMITS["sigmoid"],
        lambda x, *_: 2 * np.clip(x, -200, 0),
        cancels=lambda x, *more: (x < -87) * 2.0**-101 * factor(x, *more),
    )


sigmoid = tp.elementwise(
    "sigmoid",
    domain=(-10, 10),
    body=_sigmoid_body,
    reference=_sigmoid,
    torch=torch_function("sigmoid"),
    budget=_sigmoid_budget(lambda x: 1),
    equivalent_faults={
        **BOUNDED,
        NO_SUBNORMALS: lambda dtype: None if dtype is tp.FP16 else "a correct 1 / (1 + exp(-x)) also gives 0 there",
    },
)
silu = tp.elementwise(
    "silu",
    domain=(-10, 10),
    body=lambda x: _sigmoid_body(x) * x,
    reference=lambda x: x * _sigmoid(x),
    torch=torch_function("nn.functional.silu"),
    budget=_sigmoid_budget(lambda x: np.maximum(x, -200)),
)


def _swiglu_error(r: tp.budgets.Rounding, gate: tp.Array, up: tp.Array) -> Any:
    """Returns the error allowed in swiglu: that of sigmoid, plus any underflow of silu(gate), multiplied by `up`.

    An infinite `up` turns that underflow into NaN. Hugging Face's form rounds silu(gate) to the output's dtype, so it
    may underflow there too.
    """
    underflow = ((gate < -87) * 2.0**-117 + 2 * r.compute.smallest_subnormal) * np.abs(up)
    error = r.u * np.abs(r.g) * (2 * LIMITS["sigmoid"] + 2 - 2 * np.clip(gate, -200, 0)) + underflow
    vanishes = r.measured and np.abs(gate * _sigmoid(gate)) < max(2.0**-117, half_a_subnormal(r))
    return tp.budgets.Bound(error + underflow_before_scaling(r, up), overflows=np.isinf(up) & vanishes)


swiglu = tp.elementwise(
    "swiglu",
    domain=(-10, 10),
    body=lambda gate, up: _sigmoid_body(gate) * gate * up,
    reference=lambda gate, up: gate * _sigmoid(gate) * up,
    torch=lambda gate, up: (torch_function("nn.functional.silu")(gate.float()) * up).to(gate.dtype),
    budget=tp.budgets.Propagated(_swiglu_error),
)


_GELU_SCALE, _GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715


def _gelu_body(x: tl.Tile, approximate: str) -> tl.Tile:
    if approximate == "tanh":
        return _sigmoid_body((x * x * _GELU_CUBIC + 1) * x * (2 * _GELU_SCALE)) * x
    return (erf_of(x * math.sqrt(0.5)) + 1) * (x * 0.5)


def _gelu(x: tp.Array, approximate: str) -> Any:
    """Returns gelu(x) without cancellation: it uses 2 * sigmoid(2z) for 1 + tanh(z), and erfc(-z) for 1 + erf(z)."""
    if approximate == "tanh":
        return x * _sigmoid(2 * _GELU_SCALE * x * (1 + _GELU_CUBIC * x * x))
    return x / 2 * tp.on_torch(torch_function("erfc"))(-x / math.sqrt(2)).numpy()


def _gelu_cancels(x: tp.Array, approximate: str) -> Any:
    """Returns the absolute error allowed, in units of roundoff, because 1 + erf and 1 + tanh cancel for x < 0.

    The error of erf or tanh is multiplied by x / 2, and the 4 covers the other steps.
    """
    return (LIMITS["tanh" if approximate == "tanh" else "erf"] / 2 + 4) * np.clip(x, -10, 10)


def _gelu_samples(dtype: tp.DType) -> Iterator[tp.Sample]:
    yield from tp.suites.unary(dtype)
    yield from (
        replace(each, smoke=each.data is tp.data.SPECIAL) for each in tp.suites.unary(dtype, approximate="tanh")
    )


gelu = tp.elementwise(
    "gelu",
    attributes={"approximate": tp.attributes.choice("none", "tanh")},
    body=_gelu_body,
    reference=_gelu,
    torch=torch_function("nn.functional.gelu"),
    budget=Ulps(4, cancels=_gelu_cancels),
    samples=_gelu_samples,
)
