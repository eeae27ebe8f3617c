"""The tile language, public as `tileproof.tl`: schedules, and the functions that a body calls."""

from tileproof.kernel.schedules import contraction, map, move, rows, scatter
from tileproof.kernel.tiles import Operand, Tile, apply, reduce
from tileproof.kernel.tracing import Tensor

__all__ = [
    "Tensor",
    "Tile",
    "contraction",
    "exp",
    "map",
    "max",
    "maximum",
    "min",
    "minimum",
    "move",
    "rows",
    "scatter",
    "sum",
]


def exp(x: Tile) -> Tile:
    return apply("exp", x)


def maximum(a: Operand, b: Operand) -> Tile:
    return apply("maximum", a, b)


def minimum(a: Operand, b: Operand) -> Tile:
    return apply("minimum", a, b)


def sum(x: Tile) -> Tile:
    """The sum of each row, accumulated in the tile's own type."""
    return reduce("sum", x)


def max(x: Tile) -> Tile:
    return reduce("max", x)


def min(x: Tile) -> Tile:
    return reduce("min", x)
