"""Operators on bit masks. As on the vector unit, each byte holds eight booleans, with the first in the lowest bit."""

import operator
from collections.abc import Iterator
from typing import Any

import numpy as np

import tileproof as tp
from tileproof import tl
from tileproof_ops import binary
from tileproof_ops.activate import where
from tileproof_ops.shared import EXACT, MOVED, PICKS_THE_SCALAR, TILED, one_shape

_RELATIONS = {name: getattr(binary, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_WEIGHTS = 1 << np.arange(8, dtype=np.int32)
_RAGGED, _RAGGED_BYTES = (37, 104), (37, 13)


def _byte_shapes() -> Iterator[tuple[tp.Shape, tp.Shape, dict[str, Any]]]:
    """Yields (packed shape, unpacked shape, sample options). The unpacked last axis is 8 times as long."""
    for shape, options in one_shape(1):
        count = -(-shape[-1] // 8)
        yield (*shape[:-1], count), (*shape[:-1], 8 * count), options


def _packed_type(a: Any, b: Any, relation: str) -> tp.TensorType:
    tensors = [each for each in (a, b) if isinstance(each, tp.TensorType)]
    shape = tp.broadcast(*tensors).shape if tensors else ()
    if not shape or shape[-1] % 8:
        raise tp.BadInput(f"a and b broadcast to shape {shape}, but need a last axis whose size is a multiple of 8")
    return tp.TensorType((*shape[:-1], shape[-1] // 8), tp.UINT8)


def _packing_kernel(a: Any, b: Any, relation: str) -> Any:
    truth = _RELATIONS[relation].kernel(a, b)

    def byte(bits: tl.Tile, weights: tl.Tile) -> tl.Tile:
        return tl.sum(tl.where(bits, weights.to(tp.FP32), 0)).to(tp.INT16).to(tp.UINT8)

    with tl.automatic_tiling():
        return tl.rows(byte, truth.reshape((truth.size // 8, 8)), tl.constant("weights", _WEIGHTS), axis=[1])


def _torch_packed(a: Any, b: Any, relation: str) -> Any:
    bits = _RELATIONS[relation].torch(a, b).byte()
    return (bits.unflatten(-1, (bits.shape[-1] // 8, 8)) * bits.new_tensor(_WEIGHTS.tolist())).sum(-1, dtype=bits.dtype)


def _comparing_samples(dtype: tp.DType) -> Iterator[tp.Sample]:
    yield from (tp.sample(shape, shape, **options) for _, shape, options in _byte_shapes())
    for relation in _RELATIONS:
        yield tp.sample(_RAGGED, _RAGGED, relation=relation, data=tp.data.SPECIAL, **TILED)
    yield tp.sample((37, 1), (1, 104), relation="lt", **TILED)
    yield from (tp.sample(_RAGGED, scalar, relation="le", **TILED) for scalar in tp.suites.scalars(dtype))


compare_bits = tp.Spec(
    name="compare_bits",
    operands=binary.TESTED,
    attributes={"relation": tp.attributes.choice(*_RELATIONS)},
    output=_packed_type,
    reference=lambda a, b, relation: np.packbits(getattr(operator, relation)(a, b), -1, bitorder="little"),
    budget=EXACT,
    kernel=_packing_kernel,
    torch=_torch_packed,
    batch_axes=lambda a, b, relation: tp.broadcast(a, b).ndim - 1,
    samples=_comparing_samples,
    equivalent_faults=dict.fromkeys(
        ("saturation in place of wrapping", "16-bit accumulator", "10-bit step in fp32"),
        "the last steps add distinct powers of two, and their sum always fits in eight bits",
    ),
)


def _unpacked_shape(mask: Any) -> tp.Shape:
    if not mask.shape:
        raise tp.BadInput("mask has shape (), but needs at least 1 dimension")
    return (*mask.shape[:-1], 8 * mask.shape[-1])


def _selecting_kernel(mask: tl.Tensor, a: Any, b: Any) -> Any:
    def bit(byte: tl.Tile, weights: tl.Tile) -> tl.Tile:
        return (byte.to(tp.INT16) & weights.to(tp.INT16)) != 0

    with tl.automatic_tiling():
        truth = tl.map(bit, mask.reshape((mask.size, 1)), tl.constant("weights", _WEIGHTS))
    assert where.kernel
    return where.kernel(truth.reshape(_unpacked_shape(mask)), a, b)


def _torch_selected(mask: Any, a: Any, b: Any) -> Any:
    assert where.torch
    return where.torch((mask[..., None] & mask.new_tensor(_WEIGHTS.tolist())).flatten(-2), a, b)


def _selecting_samples(dtype: tp.DType) -> Iterator[tp.Sample]:
    yield from (tp.sample(mask, shape, shape, **options) for mask, shape, options in _byte_shapes())
    yield tp.sample((13,), (37, 1), _RAGGED, **TILED)
    yield from (tp.sample(_RAGGED_BYTES, _RAGGED, scalar, **TILED) for scalar in tp.suites.scalars(dtype))


where_bits = tp.Spec(
    name="where_bits",
    operands=[tp.Operand("mask", dtypes=(tp.UINT8,)), *where.operands[1:]],
    output=lambda mask, a, b: where.output(tp.TensorType(_unpacked_shape(mask), tp.BOOL), a, b),
    reference=lambda mask, a, b: np.where(np.unpackbits(mask, -1, bitorder="little"), a, b),
    budget=MOVED,
    kernel=_selecting_kernel,
    torch=_torch_selected,
    shapes_for=lambda shape: [(*shape[:-1], -(-shape[-1] // 8)), shape, shape] if shape else [()] * 3,
    samples=_selecting_samples,
    equivalent_faults=PICKS_THE_SCALAR,
)
