"""The elementwise operations and reductions that a tile program can use."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Flag, auto

import numpy as np

from tileproof.scalars.dtypes import Array, DType, bits_of


class Trait(Flag):
    FLOAT = auto()  # It is defined for floats.
    INTEGER = auto()  # It is defined for integers.
    BOOL = auto()  # It is defined for bools alone.
    ROUNDS = auto()
    COMMUTES = auto()
    GIVES_BOOL = auto()
    SIGN_BLIND = auto()  # It gives the same bits for signed and for unsigned integers.


@dataclass(frozen=True)
class Primitive:
    """An elementwise operation."""

    name: str
    numpy: Callable[..., Array]
    result: str  # It is the name of the result's variable in generated source.
    traits: Trait


@dataclass(frozen=True)
class Reduction:
    name: str
    numpy: np.ufunc
    identity: Callable[[DType], float]


def _where(mask: Array, a: Array, b: Array) -> Array:
    """Returns np.where(mask, a, b), computed with bit operations, which are several times faster on a random mask."""
    chosen: Array = (bits_of(a) ^ bits_of(b)) * mask
    chosen ^= bits_of(b)
    return chosen.view(a.dtype)


_NUMBER = Trait.FLOAT | Trait.INTEGER
_MATHS = Trait.FLOAT | Trait.ROUNDS
_RING = _NUMBER | Trait.ROUNDS | Trait.SIGN_BLIND
_ORDER = _NUMBER | Trait.COMMUTES
_TEST = _NUMBER | Trait.GIVES_BOOL
_BITS = Trait.INTEGER | Trait.SIGN_BLIND
_MASK = _BITS | Trait.COMMUTES

# fmt: off
PRIMITIVES = {row[0]: Primitive(*row) for row in (
    ("add",         np.add,                   "total",        _RING | Trait.COMMUTES),
    ("sub",         np.subtract,              "difference",   _RING),
    ("mul",         np.multiply,              "product",      _RING | Trait.COMMUTES),
    ("div",         np.divide,                "quotient",     _RING & ~Trait.INTEGER),
    ("floor_div",   np.floor_divide,          "quotient",     Trait.INTEGER),
    ("fmod",        np.fmod,                  "remainder",    Trait.FLOAT),
    ("pow",         np.power,                 "power",        _MATHS),
    ("hypot",       np.hypot,                 "length",       _MATHS),
    ("copysign",    np.copysign,              "signed",       Trait.FLOAT),
    ("gcd",         np.gcd,                   "divisor",      Trait.INTEGER),
    ("maximum",     np.maximum,               "greater",      _ORDER),
    ("minimum",     np.minimum,               "lesser",       _ORDER),
    ("eq",          np.equal,                 "equal",        _TEST | Trait.COMMUTES),
    ("ne",          np.not_equal,             "unequal",      _TEST | Trait.COMMUTES),
    ("lt",          np.less,                  "below",        _TEST),
    ("le",          np.less_equal,            "at_most",      _TEST),
    ("gt",          np.greater,               "above",        _TEST),
    ("ge",          np.greater_equal,         "at_least",     _TEST),
    ("and",         np.bitwise_and,           "both_bits",    _MASK),
    ("or",          np.bitwise_or,            "either_bits",  _MASK),
    ("xor",         np.bitwise_xor,           "odd_bits",     _BITS | Trait.COMMUTES),
    ("not",         np.invert,                "inverted",     _BITS),
    ("shift_left",  np.left_shift,            "shifted",      _BITS),
    ("shift_right", np.right_shift,           "shifted",      Trait.INTEGER),
    ("both",        np.logical_and,           "both",         Trait.BOOL),
    ("negation",    np.logical_not,           "negation",     Trait.BOOL),
    ("where",       _where,                   "chosen",       _NUMBER | Trait.SIGN_BLIND),
    ("neg",         np.negative,              "negated",      _NUMBER | Trait.SIGN_BLIND),
    ("abs",         np.abs,                   "magnitude",    Trait.FLOAT),
    ("floor",       np.floor,                 "floored",      Trait.FLOAT),
    ("ceil",        np.ceil,                  "ceiling",      Trait.FLOAT),
    ("trunc",       np.trunc,                 "truncated",    Trait.FLOAT),
    ("round",       np.rint,                  "rounded",      Trait.FLOAT),
    ("sqrt",        np.sqrt,                  "root",         _MATHS),
    ("rsqrt",       lambda x: 1 / np.sqrt(x), "inverse_root", _MATHS),
    ("reciprocal",  np.reciprocal,            "inverse",      _MATHS),
    ("cbrt",        np.cbrt,                  "root",         _MATHS),
    ("log2",        np.log2,                  "logarithm",    _MATHS),
    ("log10",       np.log10,                 "logarithm",    _MATHS),
    ("exp",         np.exp,                   "exponential",  _MATHS),
    ("expm1",       np.expm1,                 "growth",       _MATHS),
    ("log",         np.log,                   "logarithm",    _MATHS),
    ("log1p",       np.log1p,                 "logarithm",    _MATHS),
    ("sin",         np.sin,                   "sine",         _MATHS),
    ("cos",         np.cos,                   "cosine",       _MATHS),
)}

REDUCTIONS = {row[0]: Reduction(*row) for row in (
    ("sum",  np.add,      lambda dtype: 0),
    ("prod", np.multiply, lambda dtype: 1),
    ("max",  np.maximum,  lambda dtype: -np.inf if dtype.is_float else dtype.min),
    ("min",  np.minimum,  lambda dtype: np.inf if dtype.is_float else dtype.max),
)}
# fmt: on
