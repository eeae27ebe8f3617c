"""The tile language, public as `tileproof.tl`: the schedules, and the functions that compute on tiles."""

from functools import partial

from tileproof.kernel.blocks import block_sizes, blocks, dot, empty, entry, fold, full, loop, read, tril, write
from tileproof.kernel.indices import Number, Span, greatest, least
from tileproof.kernel.moves import concat, move, scatter, transpose
from tileproof.kernel.schedules import constant, contraction, map, rows
from tileproof.kernel.tiles import Operand, Tile, apply, argsort, cumsum, reduce
from tileproof.kernel.tracing import Tensor, automatic_tiling

# fmt: off
__all__ = [
    "Number", "Operand", "Span", "Tensor", "Tile", "abs", "argsort", "automatic_tiling", "block_sizes", "blocks",
    "cbrt", "ceil", "concat", "constant", "contraction", "copysign", "cos", "cumsum", "dot", "empty", "entry", "exp",
    "expm1", "floor", "fmod", "fold", "full", "gcd", "greatest", "hypot", "least", "log", "log1p", "log2", "log10",
    "loop", "map", "max", "maximum", "min", "minimum", "move", "pow", "prod", "read", "reciprocal", "round", "rows",
    "rsqrt", "scatter", "sin", "sqrt", "sum", "transpose", "tril", "trunc", "where", "write",
]
# fmt: on

abs, floor, ceil, trunc, round = (partial(apply, name) for name in ("abs", "floor", "ceil", "trunc", "round"))
sqrt, exp, expm1, log, log1p = (partial(apply, name) for name in ("sqrt", "exp", "expm1", "log", "log1p"))
sin, cos, pow, hypot, fmod = (partial(apply, name) for name in ("sin", "cos", "pow", "hypot", "fmod"))
rsqrt, reciprocal, cbrt = (partial(apply, name) for name in ("rsqrt", "reciprocal", "cbrt"))
log2, log10 = (partial(apply, name) for name in ("log2", "log10"))
copysign, gcd, where = (partial(apply, name) for name in ("copysign", "gcd", "where"))
maximum, minimum = (partial(apply, name) for name in ("maximum", "minimum"))

# These reduce along each row, in the tile's dtype.
sum, prod, max, min = (partial(reduce, name) for name in ("sum", "prod", "max", "min"))
