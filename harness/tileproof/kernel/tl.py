"""The tile language, public as `tileproof.tl`: the schedules, and the functions that compute on tiles."""

from functools import partial

from tileproof.kernel.moves import concat, move, scatter, transpose
from tileproof.kernel.schedules import constant, contraction, map, rows
from tileproof.kernel.tiles import Operand, Tile, apply, argsort, cumsum, reduce
from tileproof.kernel.tracing import Tensor, automatic_tiling

# fmt: off
__all__ = [
    "Operand", "Tensor", "Tile", "abs", "argsort", "automatic_tiling", "cbrt", "ceil", "concat", "constant",
    "contraction", "copysign", "cos", "cumsum", "exp", "expm1", "floor", "fmod", "gcd", "hypot", "log", "log1p", "log2",
    "log10", "map", "max", "maximum", "min", "minimum", "move", "pow", "prod", "reciprocal", "round", "rows", "rsqrt",
    "scatter", "sin", "sqrt", "sum", "transpose", "trunc", "where",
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
