"""Quantise, dequantise and requantise, with parameters per tensor, per axis or per block."""

from collections.abc import Iterator
from typing import Any

import numpy as np

import tileproof as tp
from tileproof import tl
from tileproof_ops.shared import EXACT, NEVER_WRAPS, RAGGED, TILED, torch_function

_QUANTISED = (tp.INT8, tp.UINT8, tp.INT16, tp.UINT16, tp.dtype("int4"), tp.dtype("uint4"))
_AXIS = tp.attributes.Attribute(None, lambda value, _: None if value is None else tp.attributes.whole_number(value))
_NEAR_THE_MIDDLE = tp.data.Data(
    "", lambda request: request.uniform(*np.array([-5, 5]) + (request.tensor.dtype.min + request.tensor.dtype.max) // 2)
)


def _lined_up(x: Any, parameter: Any, axis: int | None) -> tp.Shape:
    """Returns the parameter's shape, padded with 1s to the rank of `x`. A 1-D parameter lies on `axis`, if given."""
    if axis is not None and not -len(x.shape) <= axis < len(x.shape):
        raise tp.BadInput(f"axis {axis} is out of range for an input with {len(x.shape)} dimensions")
    shape = (
        (*parameter.shape, *[1] * (len(x.shape) - 1 - axis % len(x.shape)))
        if axis is not None and len(parameter.shape) == 1
        else parameter.shape
    )
    shape = (*[1] * (len(x.shape) - len(shape)), *shape)
    if len(shape) != len(x.shape) or any(
        blocks != size and (not blocks or size % blocks) for blocks, size in zip(shape, x.shape, strict=True)
    ):
        raise tp.BadInput(
            f"scale or zero_point has shape {tuple(parameter.shape)}, but each of its sizes must divide the matching "
            f"size of the input, {tuple(x.shape)}"
        )
    return shape


def _repeated(x: Any, parameter: Any, axis: int | None, repeat: Any = np.repeat) -> Any:
    parameter = parameter.reshape(_lined_up(x, parameter, axis))
    for at, (blocks, size) in enumerate(zip(parameter.shape, x.shape, strict=True)):
        parameter = parameter if blocks in (1, size) else repeat(parameter, size // blocks, at)
    return parameter


def _in_torch(x: Any, parameter: Any, axis: int | None) -> Any:
    if isinstance(parameter, int | float):
        return parameter
    return _repeated(x, parameter.float(), axis, torch_function("repeat_interleave"))


def _tensors(*parameters: Any) -> list[Any]:
    return [each for each in parameters if not isinstance(each, tp.Element)]


def _in_blocks(x: tl.Tensor, parameter: Any, axis: int | None) -> Any:
    if isinstance(parameter, tp.Element):
        return parameter
    parameter = parameter.reshape(_lined_up(x, parameter, axis))
    sizes = zip(parameter.shape, x.shape, strict=True)
    index = [None if blocks in (1, size) else np.arange(size) * blocks // max(size, 1) for blocks, size in sizes]
    return parameter if all(each is None for each in index) else tl.move(parameter, index)


def _typed(
    x: tp.TensorType, scale: tp.TensorType, zero_point: tp.TensorType, axis: int | None, dtype: tp.DType
) -> tp.TensorType:
    for parameter in _tensors(scale, zero_point):
        _lined_up(x, parameter, axis)
    return tp.TensorType(x.shape, dtype)


def _parameter_samples(first: Any, zero_types: tuple[tp.DType, ...]) -> Iterator[tp.Sample]:
    """Yields test inputs with per-tensor, per-axis and per-block parameters, for each dtype in `zero_types`.

    `first(shape, dtype)` returns the first operand for a zero point of that dtype.
    """
    for shape, options in tp.suites.shapes():
        yield tp.sample(first(shape, tp.INT8), (), (), **options)
    for dtype in zero_types:
        for parameters, axis in (((), None), ((37,), 0), ((100,), None), ((37, 5), None)):
            yield tp.sample(first(RAGGED, dtype), parameters, tp.TensorType(parameters, dtype), axis=axis, **TILED)


def _quantize(x: tp.Array, scale: tp.Array, zero_point: tp.Array, axis: int | None, zero_first: bool) -> Any:
    """Returns x / scale + zero_point, rounded but not clamped. The later cast to the output saturates it, NaN to 0."""
    steps, zero = x / _repeated(x, scale, axis), _repeated(x, zero_point, axis)
    return np.rint(steps + zero) if zero_first else np.rint(steps) + zero


def _near_a_tie(
    r: tp.budgets.Rounding, x: tp.Array, scale: tp.Array, zero_point: tp.Array, axis: int | None, zero_first: bool
) -> Any:
    """Returns a mask of where the result may be off by 1, because rounding x / scale can move it across a tie."""
    scale, zero = _repeated(x, scale, axis), _repeated(x, zero_point, axis) * float(zero_first)
    steps = x / scale
    size, shifted = np.abs(steps), steps + zero
    # Dividing by a power of two is exact.
    of_quotient = (np.abs(np.frexp(scale)[0]) != 0.5) * 4 * size
    inexact = of_quotient + (tp.convert(shifted, tp.FP32) != shifted) * np.abs(shifted)
    return (np.abs(steps - np.floor(steps) - 0.5) < r.u * inexact) & (size < 2**17)


def _unblocked_axes(x: tp.TensorType, *given: Any, axis: int | None, **_: Any) -> int:
    """Returns how many leading axes of `x` have parameters that only broadcast, and are not repeated in blocks."""
    parameters = _tensors(*given)
    if any(_lined_up(x, each, axis)[x.ndim - each.ndim :] != each.shape for each in parameters):
        return 0
    blocked = (at for each in parameters for at, n in enumerate(_lined_up(x, each, axis)) if n not in (1, x.shape[at]))
    return min(blocked, default=x.ndim)


def _quantize_kernel(x: tl.Tensor, scale: tl.Tensor, zero_point: tl.Tensor, axis: int | None, zero_first: bool) -> Any:
    to = zero_point.dtype

    def body(*tiles: tl.Tile) -> tl.Tile:
        value, step, zero = (tile.to(tp.FP32) for tile in tiles)
        whole = tl.round(value / step + zero) if zero_first else tl.round(value / step) + zero
        return tl.where(whole != whole, 0, tl.minimum(tl.maximum(whole, to.min), to.max)).to(to)

    return tl.map(body, x, _in_blocks(x, scale, axis), _in_blocks(x, zero_point, axis))


def _torch_quantize(x: Any, scale: Any, zero_point: Any, axis: int | None, zero_first: bool) -> Any:
    to, steps, zero = tp.dtype(zero_point.dtype), x.float() / _in_torch(x, scale, axis), _in_torch(x, zero_point, axis)
    whole = (steps + zero).round() if zero_first else steps.round() + zero
    return whole.nan_to_num(0, to.max, to.min).clamp(to.min, to.max).to(zero_point.dtype)


def _quantize_samples(dtype: tp.DType) -> Iterator[tp.Sample]:
    yield from _parameter_samples(lambda shape, _: shape, _QUANTISED)
    yield tp.sample(RAGGED, tp.Element(tp.FP32, 0.03), (), **TILED)
    halves = tp.data.Data("ties", lambda request: request.stream.integers(-99, 99, request.tensor.size) / 8)
    quarter = tp.data.between(0.25, 0.25)
    for zero_first in (False, True):
        yield tp.sample(RAGGED, (37, 1), (37, 1), data=[halves, quarter, None], zero_first=zero_first, smoke=True)
    yield tp.sample(RAGGED, (), (), data=[tp.data.SPECIAL, None, None], **TILED)
    tiny = dtype.smallest_normal / 64
    yield tp.sample(RAGGED, (), (), data=[tp.data.SUBNORMAL, tp.data.between(tiny, tiny), None])


quantize = tp.Spec(
    name="quantize",
    operands=[
        tp.Operand("x"),
        tp.Operand("scale", scalar=True, domain=(0.02, 0.06)),
        tp.Operand("zero_point", dtypes=_QUANTISED, data=_NEAR_THE_MIDDLE),
    ],
    attributes={"axis": _AXIS, "zero_first": tp.attributes.flag()},
    output=lambda x, scale, zero_point, axis, zero_first: _typed(x, scale, zero_point, axis, zero_point.dtype),
    reference=_quantize,
    budget=tp.budgets.Propagated(_near_a_tie, lambda *_, **__: 1),
    kernel=_quantize_kernel,
    torch=_torch_quantize,
    batch_axes=_unblocked_axes,
    shapes_for=lambda shape: [shape, (), ()],
    any_data=False,
    samples=_quantize_samples,
)


def _dequantized(q: tp.TensorType, scale: tp.TensorType, zero_point: tp.TensorType, axis: int | None) -> tp.TensorType:
    if zero_point.dtype is not q.dtype:
        raise tp.BadInput(f"zero_point is {zero_point.dtype}, but must be {q.dtype}, the same as q")
    return _typed(q, scale, zero_point, axis, scale.dtype)


def _dequantize_kernel(q: tl.Tensor, scale: tl.Tensor, zero_point: tl.Tensor, axis: int | None) -> Any:
    wide = tp.FP32 if tp.FP32.holds(q.dtype) else tp.INT64

    def body(value: tl.Tile, step: tl.Tile, zero: tl.Tile) -> tl.Tile:
        return ((value.to(wide) - zero.to(wide)).to(tp.FP32) * step.to(tp.FP32)).to(scale.dtype)

    return tl.map(body, q, _in_blocks(q, scale, axis), _in_blocks(q, zero_point, axis))


def _torch_dequantize(q: Any, scale: Any, zero_point: Any, axis: int | None) -> Any:
    zero = _repeated(q, zero_point.long(), axis, torch_function("repeat_interleave"))
    product = (q.long() - zero) * _in_torch(q, scale, axis)
    return product.to(getattr(scale, "dtype", product.dtype))


dequantize = tp.Spec(
    name="dequantize",
    operands=[
        tp.Operand("q", dtypes=(*_QUANTISED, tp.INT32)),
        tp.Operand("scale", scalar=True, domain=(0.02, 0.06)),
        tp.Operand("zero_point", dtypes=(*_QUANTISED, tp.INT32), data=_NEAR_THE_MIDDLE),
    ],
    attributes={"axis": _AXIS},
    output=_dequantized,
    reference=lambda q, scale, zero_point, axis: (
        (q.astype(np.int64) - _repeated(q, zero_point, axis)) * _repeated(q, scale, axis)
    ),
    budget=tp.budgets.Ulps(0, lambda *_, **__: 2),  # The difference and the product each round in fp32.
    kernel=_dequantize_kernel,
    torch=_torch_dequantize,
    shapes_for=lambda shape: [shape, (), ()],
    any_data=False,
    samples=lambda dtype: [
        *_parameter_samples(tp.TensorType, (*_QUANTISED, tp.INT32)),
        tp.sample(RAGGED, (37, 100), (), data=tp.data.SPECIAL, **TILED),
    ],
)


def _requantized(
    x: tp.TensorType, multiplier: int, shift: int, zero_point: int, to: tp.DType, banker: bool
) -> tp.TensorType:
    if not (abs(multiplier) < 2**31 and 0 <= shift < 63 and to.min <= zero_point <= to.max):
        raise tp.BadInput(
            f"multiplier is {multiplier}, shift is {shift} and zero_point is {zero_point}, but multiplier must fit "
            f"int32, shift must be from 0 to 62, and zero_point must fit {to}"
        )
    return tp.TensorType(x.shape, to)


def _requantize(x: tp.Array, multiplier: int, shift: int, zero_point: int, to: tp.DType, banker: bool) -> Any:
    shifted = tp.carry_shift(x.astype(np.int64) * multiplier, shift, banker)
    return np.clip(shifted + zero_point, to.min, to.max)


def _shifted(product: Any, shift: int, banker: bool) -> Any:
    """Returns product / 2^shift, rounded, for a tile or torch tensor. Ties go up, or to even with `banker`."""
    if not shift:
        return product
    return (product + ((1 << shift - 1) - 1) + ((product >> shift) & 1 if banker else 1)) >> shift


def _requantize_kernel(x: tl.Tensor, multiplier: int, shift: int, zero_point: int, to: tp.DType, banker: bool) -> Any:
    def body(tile: tl.Tile) -> tl.Tile:
        result = _shifted(tile.to(tp.INT64) * multiplier, shift, banker) + zero_point
        return tl.minimum(tl.maximum(result, to.min), to.max).to(to)

    return tl.map(body, x)


def _requantize_samples(dtype: tp.DType) -> Iterator[tp.Sample]:
    fixed = tp.FixedMul.of(150 / dtype.max, max_shift=62)
    for shape, options in tp.suites.shapes():
        yield tp.sample(shape, multiplier=fixed.rounded_mul, shift=fixed.shift, zero_point=-3, **options)
    for banker in (False, True):
        yield tp.sample(
            RAGGED, multiplier=1, shift=2, banker=banker, data=tp.data.between(-99, 99), smoke=True, **TILED
        )
        for to in (tp.UINT8, tp.INT16, tp.INT32):
            yield tp.sample(
                RAGGED, multiplier=2**31 - 1, shift=31, zero_point=7, to=to, banker=banker, data=tp.data.SPECIAL
            )


requantize = tp.Spec(
    name="requantize",
    operands=[tp.Operand("x")],
    dtypes=(tp.INT32, tp.INT16, tp.INT8, tp.UINT8),
    attributes={
        "multiplier": tp.attributes.integer(1),
        "shift": tp.attributes.integer(0),
        "zero_point": tp.attributes.integer(0),
        "to": tp.attributes.Attribute(tp.INT8, tp.attributes.data_type(*_QUANTISED[:4], tp.INT32).check),
        "banker": tp.attributes.flag(),
    },
    output=_requantized,
    reference=_requantize,
    budget=EXACT,
    kernel=_requantize_kernel,
    torch=lambda x, multiplier, shift, zero_point, to, banker: (
        (_shifted(x.long() * multiplier, shift, banker) + zero_point).clamp(to.min, to.max).to(tp.torch_dtype(to))
    ),
    batch_axes=lambda x, **_: x.ndim,
    samples=_requantize_samples,
    equivalent_faults=NEVER_WRAPS,
)
