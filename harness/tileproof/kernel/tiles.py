"""The values that a kernel body computes with, and the operations on them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from tileproof.errors import BadInput
from tileproof.kernel.primitives import PRIMITIVES, REDUCTIONS
from tileproof.kernel.program import Apply, Cast, Node, Reduce, Scalar
from tileproof.scalars import dtypes
from tileproof.scalars.dtypes import DType
from tileproof.scalars.element import Element
from tileproof.scalars.rounding import convert


@dataclass(frozen=True, eq=False)
class Tile:
    """One tile of a tensor. Operands must have one type: every conversion is written out with `to`."""

    node: Node
    row_axes: tuple[int, ...] | None = None

    @property
    def dtype(self) -> DType:
        return self.node.dtype

    def to(self, dtype: object) -> Tile:
        kind, node = dtypes.dtype(dtype), self.node
        if kind is node.dtype:
            return self
        if isinstance(node, Scalar):
            return Tile(Scalar(kind, node.shape, convert(node.value, kind)), self.row_axes)
        return Tile(Cast(kind, node.shape, args=(node,)), self.row_axes)

    def __bool__(self) -> bool:
        raise BadInput("a tile has no values while the kernel is traced, so Python can't branch on it")

    def __add__(self, other: Operand) -> Tile:
        return apply("add", self, other)

    def __radd__(self, other: Operand) -> Tile:
        return apply("add", other, self)

    def __sub__(self, other: Operand) -> Tile:
        return apply("sub", self, other)

    def __rsub__(self, other: Operand) -> Tile:
        return apply("sub", other, self)

    def __mul__(self, other: Operand) -> Tile:
        return apply("mul", self, other)

    def __rmul__(self, other: Operand) -> Tile:
        return apply("mul", other, self)

    def __truediv__(self, other: Operand) -> Tile:
        return apply("div", self, other)

    def __rtruediv__(self, other: Operand) -> Tile:
        return apply("div", other, self)


Operand: TypeAlias = Tile | Element | float


def scalar(value: Element | float, dtype: DType, rank: int) -> Scalar:
    return Scalar(dtype, (1,) * rank, Element.of(value).as_operand(dtype))


def apply(name: str, *operands: Operand) -> Tile:
    tiles = [operand for operand in operands if isinstance(operand, Tile)]
    kinds = {tile.dtype for tile in tiles}
    if len(kinds) != 1:
        found = " and ".join(sorted(map(str, kinds))) or "no tile"
        raise BadInput(f"{name} needs tiles of one type, and has {found}; convert with .to(dtype)")
    first = tiles[0]
    if name in ("div", "exp") and not first.dtype.is_float:
        raise BadInput(f"{name} needs float tiles, not {first.dtype}")
    nodes = tuple(
        operand.node if isinstance(operand, Tile) else scalar(operand, first.dtype, len(first.node.shape))
        for operand in operands
    )
    shape = np.broadcast_shapes(*(node.shape for node in nodes))
    return Tile(Apply(first.dtype, shape, PRIMITIVES[name], args=nodes), first.row_axes)


def reduce(name: str, tile: Tile) -> Tile:
    if tile.row_axes is None:
        raise BadInput(f"{name} reduces rows, so it needs the `rows` schedule")
    node, reduction = tile.node, REDUCTIONS[name]
    for axis in reversed(tile.row_axes):
        if node.shape[axis] != 1:
            shape = (*node.shape[:axis], 1, *node.shape[axis + 1 :])
            node = Reduce(node.dtype, shape, reduction, axis, reduction.identity(node.dtype), args=(node,))
    return Tile(node, tile.row_axes)
