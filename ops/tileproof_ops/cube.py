import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

import tileproof as tp
from tileproof import tl


def _product_type(a: tp.TensorType, b: tp.TensorType) -> tp.TensorType:
    if a.ndim != 2 or b.ndim != 2 or a.shape[1] != b.shape[0]:
        raise tp.BadInput(f"needs matrices of MxK and KxN, not {a} and {b}")
    return tp.TensorType((a.shape[0], b.shape[1]), a.dtype if a.dtype.is_float else tp.INT32)


def _matmul(a: tp.Array, b: tp.Array) -> Any:
    # fp64 holds every sum of int8 products exactly.
    product = a.astype(np.float64, copy=False) @ b.astype(np.float64, copy=False)
    return product if a.dtype.kind == "f" else product.astype(np.int64)


def _shapes(shape: tp.Shape) -> list[tp.Shape]:
    """`--shape MxKxN` stands for both matrices."""
    if len(shape) != 3:
        raise tp.BadInput("matmul: give MxKxN, or both matrices as MxK,KxN")
    return [shape[:2], shape[1:]]


def _samples(kind: tp.DType) -> Iterator[tp.Sample]:
    tiled: dict[str, Any] = {"view": (32, 64), "tile": (16, 32, 32)}
    ragged = _shapes((37, 100, 70))
    yield tp.sample(*ragged, smoke=True, **tiled)
    yield tp.sample(*ragged, data=tp.data.WHOLE, smoke=True, **tiled)
    yield tp.sample(*ragged, data=tp.data.RARE, smoke=True, **tiled)
    yield tp.sample(*ragged, data=[tp.data.SUBNORMAL if kind.is_float else None, None])
    yield tp.sample(*ragged, view=(20, 50), tile=(16, 64, 32))
    for sizes in itertools.product((1, 15, 17), (1, 31, 32, 33), (1, 33)):
        yield tp.sample(*_shapes(sizes), **tiled)
    for sizes in ((16, 32, 32), (0, 5, 3), (3, 0, 5), (3, 5, 0), (130, 257, 131)):
        yield tp.sample(*_shapes(sizes), smoke=sizes[1] == 0)
    data = tp.data
    for values in (data.POSITIVE, data.WHOLE, data.CONSTANT, data.NARROW, data.SORTED, data.ALTERNATING):
        yield tp.sample(*_shapes((9, 4099, 17)), data=values)


matmul = tp.Spec(
    name="matmul",
    operands=[tp.Operand("a"), tp.Operand("b")],
    dtypes=(*tp.FLOATS, tp.INT8),
    output=_product_type,
    reference=_matmul,
    budget=tp.budgets.Matmul(),
    kernel=lambda a, b: tl.contraction(a, b, lambda product: product.to(_product_type(a, b).dtype)),
    torch=lambda a, b: a @ b if a.is_floating_point() else a.int() @ b.int(),
    shapes_for=_shapes,
    samples=_samples,
)
