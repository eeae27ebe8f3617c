"""Operators that create a tensor from scalar Elements. The tensor has their dtype."""

import math
from collections.abc import Iterator
from fractions import Fraction
from typing import Any

import numpy as np

import tileproof as tp
from tileproof import tl
from tileproof_ops.shared import (
    EVERY_TYPE,
    MOVED,
    NEVER_WRAPS,
    NO_INFINITY,
    NO_NAN,
    RAGGED,
    TILED,
    torch_cpu_fault,
    torch_function,
)


def _full_samples(dtype: tp.DType) -> Iterator[tp.Sample]:
    usual = tp.Element(dtype, 0.1 if dtype.is_float else min(dtype.max, 2**24 + 1))
    yield from (tp.sample(usual, shape=shape, **options) for shape, options in tp.suites.shapes())
    for value in (-math.inf, math.nan, -0.0, dtype.smallest_subnormal) if dtype.is_float else (dtype.min, dtype.max):
        yield tp.sample(tp.Element(dtype, value), shape=RAGGED, **TILED)


def _scalars_only(*operands: Any) -> None:
    if not all(isinstance(operand, tp.Element) for operand in operands):
        raise tp.BadInput("an operand is a tensor, but every operand must be a scalar")


def _filled(value: tp.Element, shape: tp.Shape) -> tp.TensorType:
    _scalars_only(value)
    return tp.TensorType(shape, value.dtype)


full = tp.Spec(
    name="full",
    operands=[tp.Operand("value", scalar=True)],
    dtypes=EVERY_TYPE,
    attributes={"shape": tp.attributes.shape(RAGGED)},
    compute=lambda dtype: dtype,
    output=_filled,
    reference=lambda value, shape: np.full(shape, value),
    budget=MOVED,
    kernel=lambda value, shape: tl.map(lambda tile: tile, value, shape=shape),
    torch=lambda value, shape: value.expand(shape).clone(),
    samples=_full_samples,
    equivalent_faults={"output transposed": "every element is the same"},
)


def _length(*bounds: Any) -> int:
    if not all(map(math.isfinite, bounds)) or not bounds[2]:
        raise tp.BadInput(f"(start, stop, step) is {bounds}, but all must be finite and step must not be 0")
    start, stop, step = map(Fraction, bounds)
    return max(math.ceil((stop - start) / step), 0)


def _counted(start: tp.Element, stop: tp.Element, step: tp.Element) -> tp.TensorType:
    _scalars_only(start, stop, step)
    return tp.TensorType((_length(start.value, stop.value, step.value),), start.dtype)


def _arange(start: tp.Array, stop: tp.Array, step: tp.Array) -> Any:
    return start + np.arange(_length(start.item(), stop.item(), step.item())).astype(step.dtype) * step


def _arange_kernel(start: tp.Element, stop: tp.Element, step: tp.Element) -> Any:
    counter = tl.constant("counter", np.arange(_counted(start, stop, step).size, dtype=np.int32))
    wide = start.dtype.accumulator
    return tl.map(
        lambda at, first, by: (at.to(wide) * by.to(wide) + first.to(wide)).to(start.dtype), counter, start, step
    )


def _torch_arange(start: Any, stop: Any, step: Any) -> Any:
    bounds = start.item(), stop.item(), step.item()
    if not _length(*bounds):
        return start.new_empty(0)
    if not start.is_floating_point() and max(map(abs, bounds)) > 2**53:
        raise tp.Unsupported("torch's arange takes its bounds through a float")
    return torch_function("arange")(*bounds, dtype=start.dtype, device=start.device)


def _arange_samples(dtype: tp.DType) -> Iterator[tp.Sample]:
    bounds: list[tuple[float, float, float]] = [(1, 100, 1), (0, 0, 1), (3, 4, 7), (2, 127, 3)]
    if dtype.min < 0:
        bounds.append((100, -27, -1))
    if dtype.is_float:
        bounds += [(-1.7, 3.3, 0.01), (0, 5000, 1), (0, 60 * dtype.smallest_subnormal, dtype.smallest_subnormal)]
    else:
        bounds += [(int(dtype.max) - 100, int(dtype.max), 1)] + ([(0, 5000, 1)] if dtype.bits > 8 else [])
    for at, each in enumerate(bounds):
        yield tp.sample(
            *(tp.Element(dtype, value) for value in each), smoke=at < 2, **({} if each[1] == 5000 else TILED)
        )


arange = tp.Spec(
    name="arange",
    operands=[tp.Operand(name, scalar=True) for name in ("start", "stop", "step")],
    dtypes=tp.NUMBERS,
    compute=lambda dtype: dtype,
    output=_counted,
    reference=_arange,
    # The product and the sum each round in fp32, and a vector kernel adds its lanes' offsets after that.
    budget=tp.budgets.Propagated(
        lambda r, start, stop, step: (
            4 * r.output.accumulator.unit_roundoff * (np.abs(start) + np.abs(r.g - start))
            if r.output.is_float
            else None
        )
    ),
    kernel=_arange_kernel,
    torch=_torch_arange,
    samples=_arange_samples,
    equivalent_faults=NEVER_WRAPS | dict.fromkeys((NO_INFINITY, NO_NAN), "every result lies between finite bounds"),
    expected_failures=[
        torch_cpu_fault(
            "arange-??16-*",
            "torch rounds the start of each vector to 16 bits: arange(0, 5000) in bf16 has 4096 at 4127, not 4128",
            lambda *bounds: (
                (exact := _arange(*(tp.convert(each, tp.FP64) for each in bounds)))
                != tp.convert(tp.convert(exact, tp.dtype(bounds[0].dtype)), tp.FP64)
            ),
            surely=4000,
        )
    ],
)
