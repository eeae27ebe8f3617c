import math
from collections.abc import Iterator
from typing import Any

import numpy as np

import tileproof as tp
from tileproof import tl


def _scattered(data: tp.TensorType, indices: tp.TensorType, updates: tp.TensorType) -> tp.TensorType:
    if not indices.ndim or not 1 <= indices.shape[-1] <= data.ndim:
        raise tp.BadInput(f"the last axis of indices ({indices}) must have 1 to {data.ndim} entries")
    needed = tp.TensorType(indices.shape[:-1] + data.shape[indices.shape[-1] :], data.dtype)
    if updates.shape != needed.shape:
        raise tp.BadInput(f"updates must be {needed}, not {updates}")
    return data


def _check_indices(data: tp.Array, indices: tp.Array, updates: tp.Array) -> None:
    sizes = np.array(data.shape[: indices.shape[-1]])
    outside = np.argwhere((indices < -sizes) | (indices >= sizes))
    if len(outside):
        index, axis = indices[tuple(outside[0])], outside[0][-1]
        raise tp.BadInput(f"index {index} is out of range for axis {axis} of data, of size {sizes[axis]}")


def _writes(data: tp.Array, indices: tp.Array, updates: tp.Array) -> tuple[tp.Array, tp.Array]:
    """The flat position that each update writes, and its value."""
    depth = indices.shape[-1]
    width = math.prod(data.shape[depth:])
    rows: Any = np.ravel_multi_index(tuple(indices.reshape(-1, depth).T), data.shape[:depth], mode="wrap")
    return (rows[:, None] * width + np.arange(width)).reshape(-1), updates.reshape(-1)


def _scatter_nd(data: tp.Array, indices: tp.Array, updates: tp.Array) -> tp.Array:
    result = data.copy()
    if updates.size:
        np.put(result, *_writes(data, indices, updates))
    return result


def _scatter_nd_kernel(data: tl.Tensor, indices: tl.Tensor, updates: tl.Tensor) -> tl.Tensor:
    depth = indices.shape[-1]
    count, width = math.prod(indices.shape[:-1]), math.prod(data.shape[depth:])

    def row_of(*columns: tl.Tile) -> tl.Tile | None:
        row = None
        for column, size in zip(columns, data.shape, strict=False):
            index = column.to(tp.INT32)
            index -= tl.maximum(tl.minimum(index, 0), -1) * size  # a negative index counts from the end
            row = index if row is None else row * size + index
        return row

    matrix = data.reshape((math.prod(data.shape[:depth]), width))
    return tl.scatter(matrix, updates.reshape((count, width)), indices.reshape((count, depth)), row_of)


def _indices(request: tp.data.Request, repeat: bool) -> tp.Array:
    """Distinct rows, unless `repeat`; each index counts from either end."""
    data, indices = request.operands[0], request.tensor
    assert isinstance(data, tp.TensorType)
    sizes, count = data.shape[: indices.shape[-1]], math.prod(indices.shape[:-1])
    if not indices.size or not math.prod(sizes):
        return np.zeros(indices.shape)
    rows = np.resize(request.stream.permutation(math.prod(sizes))[: max(count // 3, 1) if repeat else count], count)
    from_end = request.stream.integers(0, 1, indices.size).reshape(count, -1)
    return np.asarray(np.stack(np.unravel_index(rows, sizes), -1) - from_end * sizes)


def _shapes(data: tp.Shape, batch: tp.Shape | None = None, depth: int = 1) -> list[tp.Shape]:
    """With only `--shape`, half of the rows are updated."""
    batch = tuple(-(-size // 2) for size in data[:1]) if batch is None else batch
    return [data, (*batch, depth), (*batch, *data[depth:])]


def _samples(kind: tp.DType) -> Iterator[tp.Sample]:
    ragged, tiled = tp.suites.RAGGED, tp.suites.TILED
    data, indices, updates = _shapes(ragged)
    repeated = tp.data.Data("repeated", lambda request: _indices(request, repeat=True))
    yield tp.sample(data, indices, updates, data=tp.data.SPECIAL, smoke=True, **tiled)
    yield tp.sample(data, tp.TensorType(indices, tp.INT64), updates, data=[None, repeated, None], smoke=True, **tiled)
    for count in (0, 1, 7, 8, 9, 37):
        yield tp.sample(*_shapes(ragged, (count,)), **tiled)
    for shapes in (
        _shapes(ragged, (50,), 2),
        _shapes((1000,)),
        _shapes((5, 0)),
        _shapes((3, 126), ()),
        _shapes((3, 5, 9, 35), (2, 3), 2),
        _shapes((2, 3, 2, 3, 5, 7), (11,), 5),
        _shapes((130, 1030)),
    ):
        yield tp.sample(*shapes)


scatter_nd = tp.Spec(
    name="scatter_nd",
    operands=[
        tp.Operand("data"),
        tp.Operand(
            "indices",
            dtypes=(tp.INT32, tp.INT64),
            data=tp.data.Data("", lambda request: _indices(request, repeat=False)),
        ),
        tp.Operand("updates"),
    ],
    dtypes=tp.NUMBERS,
    output=_scattered,
    validate=_check_indices,
    reference=_scatter_nd,
    budget=tp.budgets.AnyWriter(_writes, signed_zero=True),
    kernel=_scatter_nd_kernel,
    torch=lambda data, indices, updates: data.index_put(tuple(indices.long().unbind(-1)), updates),
    shapes_for=_shapes,
    samples=_samples,
)
