"""The grouped matrix product of a mixture of experts."""

from collections.abc import Iterator
from typing import Any

import numpy as np

import tileproof as tp
from tileproof import tl
from tileproof_ops.shared import by_device, tensor_at, torch_function


def _grouped_type(x: tp.TensorType, weight: tp.TensorType, group_list: tp.TensorType) -> tp.TensorType:
    if x.ndim != 2:
        raise tp.BadInput(f"x has shape {x.shape}, but must be a matrix of MxK")
    if weight.ndim != 3 or weight.shape[1] != x.shape[1] or not weight.shape[0]:
        raise tp.BadInput(f"weight has shape {weight.shape}, but must be (groups, {x.shape[1]}, N), with a group")
    if group_list.shape != weight.shape[:1]:
        raise tp.BadInput(
            f"group_list has shape {group_list.shape}, but needs an end for each of {weight.shape[0]} groups"
        )
    return tp.TensorType((x.shape[0], weight.shape[2]), x.dtype)


def _check_groups(x: tp.Array, weight: tp.Array, group_list: tp.Array) -> None:
    if (np.diff(group_list, prepend=0) < 0).any() or group_list[-1] != len(x):
        raise tp.BadInput(
            f"group_list ends in {group_list[-8:].tolist()}, but must rise from 0 or more to the {len(x)} rows of x"
        )


def _grouped_matmul(x: tp.Array, weight: tp.Array, group_list: tp.Array) -> Any:
    ends = np.asarray(group_list).tolist()
    return np.concatenate([x[start:end] @ matrix for start, end, matrix in zip([0, *ends], ends, weight, strict=False)])


def _grouped_kernel(x: tl.Tensor, weight: tl.Tensor, group_list: tl.Tensor) -> tl.Tensor:
    (groups, depth, width), out = weight.shape, tl.empty((x.shape[0], weight.shape[2]), x.dtype)
    row_block, depth_block, column_block = tl.block_sizes(128, 1024, 512)
    matrices = weight.reshape((groups * depth, width))

    def product(group: tl.Number, rows: tl.Span, columns: tl.Span) -> tl.Tile:
        def step(span: tl.Span, total: tl.Tile) -> list[tl.Tile]:
            return [total + tl.dot(tl.read(x, rows, span), tl.read(matrices, span + group * depth, columns))]

        return tl.fold(step, [tl.full(0, rows, columns)], tl.blocks(depth, depth_block))[0]

    for group in tl.loop(groups):
        start = tl.entry(group_list, tl.greatest(group - 1, 0)) * tl.least(group, 1)
        for rows in tl.blocks(tl.entry(group_list, group) - start, min(row_block, max(x.shape[0], 1))):
            for columns in tl.blocks(width, column_block):
                tl.write(out, rows + start, columns, product(group, rows + start, columns).to(x.dtype))
    return out


def _torch_grouped(x: Any, weight: Any, group_list: Any) -> Any:
    parts = x.float().tensor_split(group_list[:-1].tolist())
    return torch_function("cat")([part @ matrix.float() for part, matrix in zip(parts, weight, strict=True)]).to(
        x.dtype
    )


def _npu_grouped(torch_npu: Any, x: Any, weight: Any, group_list: Any) -> Any:
    options = {"split_item": 2, "group_type": 0, "group_list_type": 0}
    return torch_npu.npu_grouped_matmul([x], [weight], group_list=group_list.long(), **options)[0]


def _ends(request: tp.data.Request) -> tp.Array:
    """Returns the ends of random groups. Of three or more, the second is empty."""
    rows = tensor_at(request, 0).shape[0]
    ends = np.sort(request.stream.integers(0, rows, request.tensor.size))
    ends[1:2], ends[-1] = ends[0], rows
    return ends


def _grouped_shapes(shape: tp.Shape) -> list[tp.Shape]:
    """Returns the operands' shapes for `--shape GROUPSxMxKxN`."""
    if len(shape) != 4:
        raise tp.BadInput(f"grouped_matmul: the shape is {shape}, but must be GROUPSxMxKxN")
    groups, rows, depth, width = shape
    return [(rows, depth), (groups, depth, width), (groups,)]


def _grouped_samples(dtype: tp.DType) -> Iterator[tp.Sample]:
    tiled: dict[str, Any] = {"view": (32, 64), "tile": (32, 64, 64)}
    usual = _grouped_shapes((4, 70, 100, 80))
    yield tp.sample(*usual, smoke=True, **tiled)
    yield tp.sample(*usual[:2], tp.TensorType((4,), tp.INT64), data=tp.data.WHOLE, smoke=True)
    for values in (tp.data.RARE, tp.data.SPECIAL, tp.data.SUBNORMAL):
        yield tp.sample(*usual, data=[values, None, None], **tiled)
    for shape in ((1, 1, 1, 1), (3, 0, 8, 8), (2, 5, 0, 3), (16, 9, 33, 31), (3, 140, 2048, 32)):
        yield tp.sample(*_grouped_shapes(shape))
    yield tp.sample(*_grouped_shapes((2, 9, 4099, 17)), data=tp.data.POSITIVE)


grouped_matmul = tp.Spec(
    name="grouped_matmul",
    operands=[
        tp.Operand("x"),
        tp.Operand("weight"),
        tp.Operand("group_list", dtypes=(tp.INT32, tp.INT64), data=tp.data.Data("", _ends)),
    ],
    output=_grouped_type,
    validate=_check_groups,
    reference=_grouped_matmul,
    kernel=_grouped_kernel,
    torch=by_device(_npu_grouped, _torch_grouped),
    shapes_for=_grouped_shapes,
    samples=_grouped_samples,
)
