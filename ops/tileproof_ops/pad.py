"""Padding and cropping."""

from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np

import tileproof as tp
from tileproof import tl
from tileproof_ops.shared import EVERY_TYPE, MOVED, RAGGED, TILED, one_shape

Pads: TypeAlias = tuple[tuple[int, int], ...]
_MODES = ("constant", "reflect", "symmetric", "edge")


def _check_pads(value: Any, x: tp.TensorType) -> Pads:
    """Returns a (before, after) pair for every axis of `x`. `value` gives the last ones, and the rest are 0."""
    try:
        pads = tuple((before.__index__(), after.__index__()) for before, after in value)
    except (AttributeError, TypeError, ValueError):
        raise tp.BadInput(f"{value!r} is not a list of (before, after) pairs of whole numbers") from None
    if len(pads) > x.ndim:
        raise tp.BadInput(f"{pads} has more (before, after) pairs than x, of shape {x.shape}, has axes")
    return ((0, 0),) * (x.ndim - len(pads)) + pads


def _padded(x: tp.TensorType, pads: Pads, mode: str, value: tp.Element) -> tp.TensorType:
    for axis, (size, pair) in enumerate(zip(x.shape, pads, strict=True)):
        left = size + sum(min(amount, 0) for amount in pair)
        if left < 0:
            raise tp.BadInput(f"pads {pair} remove more elements than axis {axis} has ({size})")
        if left == 0 and mode != "constant" and max(pair) > 0:
            raise tp.BadInput(f"axis {axis} is empty after any cropping, but {mode} padding needs an element to copy")
    return tp.TensorType(tuple(size + sum(pair) for size, pair in zip(x.shape, pads, strict=True)), x.dtype)


def _crop(x: Any, pads: Pads) -> Any:
    pairs = zip(x.shape, pads, strict=True)
    return x[(..., *(slice(-min(before, 0), size + min(after, 0)) for size, (before, after) in pairs))]


def _pad(x: tp.Array, pads: Pads, mode: Any, value: tp.Element) -> Any:
    if not x.ndim:
        return x
    options = {"constant_values": np.array(value.value, x.dtype)} if mode == "constant" else {}
    return np.pad(_crop(x, pads), np.maximum(pads, 0), mode, **options)


def _read_from(size: int, before: int, after: int, mode: str) -> Any:
    """Returns, for each position of the padded axis, the input position to read, or -1 for the constant value."""
    first, left = -min(before, 0), size + min(before, 0) + min(after, 0)
    at = np.arange(-max(before, 0), left + max(after, 0))
    if mode == "constant" or not at.size:
        return np.where((at >= 0) & (at < left), first + at, -1)
    if mode == "edge":
        return first + at.clip(0, left - 1)
    repeats_edge = mode == "symmetric"
    period = max(2 * left - 2 + 2 * repeats_edge, 1)
    return first + np.minimum(at % period, period - repeats_edge - at % period)


def _pad_kernel(x: tl.Tensor, pads: Pads, mode: str, value: tp.Element) -> tl.Tensor:
    return tl.move(x, [_read_from(size, *pair, mode) for size, pair in zip(x.shape, pads, strict=True)], value)


def _torch_pad(x: Any, pads: Pads, mode: str, value: tp.Element) -> Any:
    import torch

    x, pads = _crop(x, pads), tuple((max(before, 0), max(after, 0)) for before, after in pads)
    if mode == "constant":
        if value.dtype.is_integer and float(value.value) != value.value:
            raise tp.Unsupported(f"torch's pad takes its value as a float, which can't represent {value.value} exactly")
        return torch.nn.functional.pad(x, [amount for pair in pads[::-1] for amount in pair], value=value.value)
    if mode == "symmetric":
        raise tp.Unsupported("torch's pad has no symmetric mode")
    # In these modes torch pads only the last axes, so each axis is moved to the end in turn.
    for axis, pair in enumerate(pads):
        if mode == "reflect" and max(pair) >= x.shape[axis] and any(pair):
            raise tp.Unsupported(f"axis {axis} has pads {pair}, but torch reflects only by less than the axis's size")
        if any(pair):
            rows = x.movedim(axis, -1)
            flat = rows.reshape(-1, 1, rows.shape[-1])
            padded = torch.nn.functional.pad(flat, pair, "replicate" if mode == "edge" else mode)
            x = padded.reshape(*rows.shape[:-1], padded.shape[-1]).movedim(-1, axis)
    return x.clone()


def _samples(dtype: tp.DType) -> Iterator[tp.Sample]:
    fill = tp.suites.scalars(dtype)[0]
    for shape, options in tp.suites.shapes():
        yield tp.sample(shape, pads=[(1, 2), (3, 5)][: len(shape)], value=fill, **options)
    for mode in _MODES:
        yield tp.sample(
            RAGGED, pads=[(2, 3), (5, 34)], mode=mode, data=tp.data.SPECIAL, smoke=mode == "reflect", **TILED
        )
        yield tp.sample(RAGGED, pads=[(-3, 2), (4, -35)], mode=mode, **TILED)
        yield tp.sample(RAGGED, pads=[(0, 1)], mode=mode, **TILED)
        yield tp.sample((3, 1, 5), pads=[(7, 8), (2, 1), (0, 0)], mode=mode)
        yield tp.sample((2, 3, 4, 5, 6), pads=[(1, 0), (0, 0), (0, 0), (0, 0), (2, 2)], mode=mode)
    yield tp.sample(RAGGED, pads=[(-37, 2), (0, 0)])
    for value in (-np.inf, np.nan, -0.0) if dtype.is_float else (dtype.min, 1):
        yield tp.sample(RAGGED, pads=[(0, 3), (1, 0)], value=value, **TILED)


pad = tp.Spec(
    name="pad",
    operands=[tp.Operand("x")],
    dtypes=EVERY_TYPE,
    attributes={
        "pads": tp.attributes.Attribute([(1, 2)], _check_pads, required=True),
        "mode": tp.attributes.choice(*_MODES),
        "value": tp.attributes.element(0),
    },
    output=_padded,
    reference=_pad,
    budget=MOVED,
    kernel=_pad_kernel,
    torch=_torch_pad,
    samples=_samples,
)


def _refilled(x: tp.TensorType, valid: tp.Shape, shape: tp.Shape, value: tp.Element) -> tp.TensorType:
    if not len(valid) == len(shape) == x.ndim:
        raise tp.BadInput(f"valid is {valid} and shape is {shape}, but each needs {x.ndim} sizes, one per axis of x")
    return tp.TensorType(shape, x.dtype)


def _fill_pad(x: tp.Array, valid: tp.Shape, shape: tp.Shape, value: tp.Element) -> Any:
    result, corner = np.full(shape, value.value, x.dtype), tuple(map(slice, map(min, valid, shape, x.shape)))
    result[corner] = x[corner]
    return result


def _fill_pad_kernel(x: tl.Tensor, valid: tp.Shape, shape: tp.Shape, value: tp.Element) -> tl.Tensor:
    ends = zip(map(np.arange, shape), valid, x.shape, strict=True)
    return tl.move(x, [np.where(at < min(kept, size), at, -1) for at, kept, size in ends], value)


def _torch_fill_pad(x: Any, valid: tp.Shape, shape: tp.Shape, value: tp.Element) -> Any:
    kept = x[(..., *map(slice, valid))]
    return _torch_pad(
        kept, tuple((0, new - old) for old, new in zip(kept.shape, shape, strict=True)), "constant", value
    )


def _fill_pad_samples(dtype: tp.DType) -> Iterator[tp.Sample]:
    fill = tp.suites.scalars(dtype)[0]
    for shape, options in one_shape(1):
        yield tp.sample(shape, valid=tuple(size - size // 5 for size in shape), shape=shape, value=fill, **options)
    for shape in ((20, 50), (40, 130)):
        yield tp.sample(RAGGED, valid=(30, 70), shape=shape, value=-np.inf if dtype.is_float else 1, **TILED)


fill_pad = tp.Spec(
    name="fill_pad",
    operands=[tp.Operand("x")],
    dtypes=EVERY_TYPE,
    attributes={
        "valid": tp.attributes.shape((30, 70)),
        "shape": tp.attributes.shape(RAGGED),
        "value": tp.attributes.element(0),
    },
    output=_refilled,
    reference=_fill_pad,
    budget=MOVED,
    kernel=_fill_pad_kernel,
    torch=_torch_fill_pad,
    samples=_fill_pad_samples,
)
