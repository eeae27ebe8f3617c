from collections.abc import Iterator
from typing import Any

import tileproof as tp
from tileproof import tl


def _reduced(x: tp.TensorType, axis: tuple[int, ...], keepdims: bool) -> tp.TensorType:
    shape = tuple(1 if at in axis else size for at, size in enumerate(x.shape) if keepdims or at not in axis)
    return tp.TensorType(shape, x.dtype)


def _samples(kind: tp.DType) -> Iterator[tp.Sample]:
    yield from tp.suites.rows(kind)
    yield tp.sample(tp.suites.RAGGED, **tp.suites.TILED)
    yield tp.sample((3, 9, 33), axis=1, keepdims=True)


def _sum_kernel(x: tl.Tensor, axis: tuple[int, ...], keepdims: bool) -> Any:
    return tl.rows(lambda tile: tl.sum(tile.to(x.dtype.accumulator)).to(x.dtype), x, axis=axis)


reduce_sum = tp.Spec(
    name="reduce_sum",
    operands=[tp.Operand("x")],
    dtypes=tp.NUMBERS,
    attributes={"axis": tp.attributes.axes(None), "keepdims": tp.attributes.flag()},
    output=_reduced,
    reference=lambda x, axis, keepdims: x.sum(axis, x.dtype, keepdims=keepdims),
    budget=tp.budgets.Sum(),
    kernel=_sum_kernel,
    # To torch, no axes means all of them.
    torch=lambda x, axis, keepdims: x.sum(axis, keepdims, dtype=x.dtype) if axis else x.clone(),
    batch_axes=lambda x, axis, keepdims: min(axis, default=0),
    samples=_samples,
)
