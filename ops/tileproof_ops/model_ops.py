"""Operators that models need, beyond those of the other families."""

from collections.abc import Iterator
from typing import Any

import numpy as np

import tileproof as tp
from tileproof import tl
from tileproof_ops.shared import EVERY_TYPE, MOVED, RAGGED, TILED, one_shape


def _for_each_axis(default: int) -> tp.attributes.Attribute:
    def check(value: Any, x: tp.TensorType) -> tuple[int, ...]:
        given = value if isinstance(value, tuple | list) else [value] * x.ndim
        if len(given) != x.ndim:
            raise tp.BadInput(f"needs one value for each axis of x, which has shape {x.shape}, but got {value}")
        return tuple(map(tp.attributes.whole_number, given))

    return tp.attributes.Attribute(default, check)


def _sliced(x: tp.TensorType, sizes: tp.Shape, starts: tp.Shape, steps: tp.Shape) -> tp.TensorType:
    for axis, (whole, size, start, step) in enumerate(zip(x.shape, sizes, starts, steps, strict=True)):
        if size < 0 or not step or (size and not (0 <= start < whole and 0 <= start + (size - 1) * step < whole)):
            raise tp.BadInput(
                f"axis {axis} has start {start}, size {size} and step {step}, but the size must be at least 0, the "
                f"step must not be 0, and each position read must be in [0, {whole})"
            )
    return tp.TensorType(sizes, x.dtype)


def _slice(x: Any, sizes: tp.Shape, starts: tp.Shape, steps: tp.Shape) -> Any:
    onwards = x[(..., *(slice(start, None, step) for start, step in zip(starts, steps, strict=True)))]
    return onwards[(..., *map(slice, sizes))]


def _slice_kernel(x: tl.Tensor, sizes: tp.Shape, starts: tp.Shape, steps: tp.Shape) -> tl.Tensor:
    return tl.move(x, [start + step * np.arange(size) for size, start, step in zip(sizes, starts, steps, strict=True)])


def _torch_slice(x: Any, sizes: tp.Shape, starts: tp.Shape, steps: tp.Shape) -> Any:
    """Returns the slice computed with torch. torch has no negative steps, so those axes are flipped afterwards."""
    for axis, (size, start, step) in enumerate(zip(sizes, starts, steps, strict=True)):
        first = min(start, start + (size - 1) * step) if size else 0
        x = x[(*[slice(None)] * axis, slice(first, None, abs(step)))].narrow(axis, 0, size)
        x = x.flip(axis) if step < 0 else x
    return x.clone().contiguous()


def _slice_samples(dtype: tp.DType) -> Iterator[tp.Sample]:
    for shape, options in one_shape():
        starts = [size // 9 for size in shape]
        yield tp.sample(shape, sizes=[size - size // 9 * 2 for size in shape], starts=starts, **options)
    yield tp.sample(RAGGED, sizes=(18, 33), starts=(1, 2), steps=(2, 3), **TILED)
    yield tp.sample(RAGGED, sizes=(37, 50), starts=(36, 99), steps=(-1, -2), **TILED)
    yield tp.sample((3, 9, 35), sizes=(3, 1, 35), starts=(0, 8, 0), **TILED)
    yield tp.sample((3, 1030), sizes=(2, 1027), starts=(1, 2), smoke=True)
    yield tp.sample(RAGGED, sizes=(0, 100))


# On each axis, it takes `sizes` elements that begin at `starts` and are `steps` apart.
strided_slice = tp.Spec(
    name="slice",
    operands=[tp.Operand("x")],
    dtypes=EVERY_TYPE,
    attributes={"sizes": _for_each_axis(1), "starts": _for_each_axis(0), "steps": _for_each_axis(1)},
    output=_sliced,
    reference=_slice,
    budget=MOVED,
    kernel=_slice_kernel,
    torch=_torch_slice,
    samples=_slice_samples,
)
