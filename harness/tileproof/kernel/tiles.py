"""The values that a kernel body computes with, and the operations on them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NoReturn, TypeAlias

import numpy as np

from tileproof.errors import BadInput
from tileproof.kernel.primitives import PRIMITIVES, REDUCTIONS, Trait
from tileproof.kernel.program import Apply, Cast, Node, Reduce, Scalar, Scan, Sort
from tileproof.scalars.dtypes import BOOL, INT32, DType, as_dtype
from tileproof.scalars.element import Element
from tileproof.scalars.rounding import Mode, convert

Operand: TypeAlias = "Tile | Element | float"


def _method(name: str, swapped: bool = False) -> Callable[[Tile, Operand], Tile]:
    return lambda self, other: apply(name, other, self) if swapped else apply(name, self, other)


@dataclass(frozen=True, eq=False)
class Tile:
    """One tile of a tensor. The operands of an operation must have the same dtype, so convert them with `to`."""

    node: Node
    row_axes: tuple[int, ...] | None = None
    __array_priority__ = 1  # With a numpy scalar on the left, the tile's operator is used.

    @property
    def dtype(self) -> DType:
        return self.node.dtype

    def to(self, dtype: object, mode: Mode | None = None) -> Tile:
        """Returns the tile as `dtype`. By default, floats round to nearest even, and float to integer truncates."""
        dtype, node = as_dtype(dtype), self.node
        if dtype is node.dtype:
            return self
        if isinstance(node, Scalar):
            return Tile(Scalar(dtype, node.shape, convert(node.value, dtype, mode)), self.row_axes)
        return Tile(Cast(dtype, node.shape, mode, args=(node,)), self.row_axes)

    def __array__(self, *_: object, **__: object) -> NoReturn:
        raise BadInput("numpy can't compute on a tile; in a kernel use the functions of tileproof.tl")

    def __bool__(self) -> bool:
        raise BadInput("a tile has no values while the kernel is traced, so Python can't branch on it")

    __add__, __radd__ = _method("add"), _method("add", swapped=True)
    __sub__, __rsub__ = _method("sub"), _method("sub", swapped=True)
    __mul__, __rmul__ = _method("mul"), _method("mul", swapped=True)
    __truediv__, __rtruediv__ = _method("div"), _method("div", swapped=True)
    __floordiv__, __lshift__, __rshift__ = _method("floor_div"), _method("shift_left"), _method("shift_right")
    __lt__, __le__, __gt__, __ge__ = _method("lt"), _method("le"), _method("gt"), _method("ge")

    def __eq__(self, other: Operand) -> Tile:  # type: ignore[override]
        return apply("eq", self, other)

    def __ne__(self, other: Operand) -> Tile:  # type: ignore[override]
        return apply("ne", self, other)

    def __neg__(self) -> Tile:
        return apply("neg", self)

    def __and__(self, other: Operand) -> Tile:
        return apply("both" if self.dtype is BOOL else "and", self, other)

    def __invert__(self) -> Tile:
        return apply("negation" if self.dtype is BOOL else "not", self)

    def __or__(self, other: Tile) -> Tile:
        return ~(~self & ~other) if self.dtype is BOOL else apply("or", self, other)

    def __xor__(self, other: Tile) -> Tile:
        return (self | other) & ~(self & other) if self.dtype is BOOL else apply("xor", self, other)


def scalar(value: Element | float, dtype: DType, rank: int) -> Scalar:
    return Scalar(dtype, (1,) * rank, Element.of(value).as_operand(dtype))


def apply(name: str, *operands: Operand) -> Tile:
    primitive, tiles = PRIMITIVES[name], [operand for operand in operands if isinstance(operand, Tile)]
    dtypes = {tile.dtype for tile in (tiles[1:] if name == "where" else tiles)}
    if len(dtypes) != 1:
        found = " and ".join(sorted(map(str, dtypes))) or "no tile"
        raise BadInput(f"{name} needs tiles of one type, but got {found}; convert with .to(dtype)")
    dtype, first = dtypes.pop(), tiles[0]
    needed = Trait.FLOAT if dtype.is_float else Trait.INTEGER | Trait.BOOL if dtype is BOOL else Trait.INTEGER
    if not needed & primitive.traits:
        raise BadInput(f"{name} is not defined for {dtype} tiles")
    if name == "where" and (first is not operands[0] or first.dtype is not BOOL):
        raise BadInput("where's condition must be a tile of bool")
    rank = len(first.node.shape)
    nodes = tuple(each.node if isinstance(each, Tile) else scalar(each, dtype, rank) for each in operands)
    shape = np.broadcast_shapes(*(node.shape for node in nodes))
    result = BOOL if Trait.GIVES_BOOL in primitive.traits else dtype
    if all(isinstance(node, Scalar) for node in nodes):
        with np.errstate(all="ignore"):
            value = primitive.numpy(*(node.value for node in nodes if isinstance(node, Scalar)))
        return Tile(Scalar(result, shape, convert(value, result)), first.row_axes)
    return Tile(Apply(result, shape, primitive, args=nodes), first.row_axes)


def reduce(name: str, tile: Tile) -> Tile:
    node, reduction = tile.node, REDUCTIONS[name]
    for axis in reversed(_row_axes(name, tile)):
        if node.shape[axis] != 1:
            shape = (*node.shape[:axis], 1, *node.shape[axis + 1 :])
            node = Reduce(node.dtype, shape, axis, reduction, reduction.identity(node.dtype), args=(node,))
    return Tile(node, tile.row_axes)


def cumsum(x: Tile) -> Tile:
    """Returns the cumulative sum along each row, in the tile's dtype."""
    axes = _row_axes("cumsum", x, most=1)
    return Tile(Scan(x.dtype, x.node.shape, axes[0], args=(x.node,)), x.row_axes) if axes else x


def argsort(x: Tile, descending: bool = False) -> Tile:
    """Returns the int32 indices that sort each row. NaN is greatest, and equal values keep their order."""
    axes, shape = _row_axes("argsort", x, most=1), x.node.shape
    node = Sort(INT32, shape, axes[0], descending, args=(x.node,)) if axes else scalar(0, INT32, len(shape))
    return Tile(node, x.row_axes)


def _row_axes(name: str, tile: Tile, most: int | None = None) -> tuple[int, ...]:
    if tile.row_axes is None:
        raise BadInput(f"{name} works along rows, so it needs the `rows` schedule")
    if most is not None and len(tile.row_axes) > most:
        raise BadInput(f"{name} works along one axis, but tl.rows was given {len(tile.row_axes)}")
    return tile.row_axes
