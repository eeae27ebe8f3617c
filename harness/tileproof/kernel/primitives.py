"""What a tile program can compute: one row for each primitive."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Flag, auto

import numpy as np

from tileproof.scalars.dtypes import BOOL, FLOATS, FP16, FP32, INT8, INT16, INT32, Array, DType, bits_of


class Trait(Flag):
    NONE = 0
    FLOAT = auto()  # defined for floats
    INTEGER = auto()  # defined for integers
    ROUNDS = auto()
    COMMUTES = auto()
    GIVES_BOOL = auto()
    SIGN_BLIND = auto()  # the same bits for signed and unsigned integers
    # Of PyPTO's call:
    TAKES_SCALAR = auto()  # as its second operand
    FINITE_SECOND = auto()  # its docs exclude NaN and infinity there


@dataclass(frozen=True)
class Primitive:
    """An elementwise operation. `types` are those of the call `pypto` in each release's docs, on both SoCs."""

    name: str
    numpy: Callable[..., Array]
    pypto: str
    types: tuple[DType, ...]
    result: str  # names its result in generated source
    traits: Trait


@dataclass(frozen=True)
class Reduction:
    name: str
    numpy: np.ufunc
    pypto: str
    types: tuple[DType, ...]
    identity: Callable[[DType], float]


def _where(mask: Array, a: Array, b: Array) -> Array:
    """By bits, since np.where branches on each element and takes several times as long on a random mask."""
    chosen: Array = (bits_of(a) ^ bits_of(b)) * mask
    chosen ^= bits_of(b)
    return chosen.view(a.dtype)


_NUMBER = Trait.FLOAT | Trait.INTEGER
_MATHS = Trait.FLOAT | Trait.ROUNDS
_RING = _NUMBER | Trait.ROUNDS | Trait.SIGN_BLIND | Trait.TAKES_SCALAR | Trait.FINITE_SECOND
_ORDER = _NUMBER | Trait.COMMUTES | Trait.TAKES_SCALAR
_TEST = _NUMBER | Trait.GIVES_BOOL | Trait.TAKES_SCALAR
_BITS = Trait.INTEGER | Trait.SIGN_BLIND
_MASK = _BITS | Trait.COMMUTES | Trait.TAKES_SCALAR
_COMPARED = (FP32, FP16)
_ARITHMETIC = (*FLOATS, INT16, INT32)

# fmt: off
PRIMITIVES = {row[0]: Primitive(*row) for row in (
    ("add",         np.add,           "add",                 _ARITHMETIC, "total",       _RING | Trait.COMMUTES),
    ("sub",         np.subtract,      "sub",                 _ARITHMETIC, "difference",  _RING),
    ("mul",         np.multiply,      "mul",                 _ARITHMETIC, "product",     _RING | Trait.COMMUTES),
    ("div",         np.divide,        "div",                 FLOATS,      "quotient",    _RING & ~Trait.INTEGER),
    ("floor_div",   np.floor_divide,  "",                    (),          "quotient",    Trait.INTEGER),
    ("fmod",        np.fmod,          "fmod",                FLOATS,      "remainder",   Trait.FLOAT | Trait.FINITE_SECOND),
    ("pow",         np.power,         "pow",                 FLOATS,      "power",       _MATHS),
    ("hypot",       np.hypot,         "hypot",               FLOATS,      "length",      _MATHS | Trait.FINITE_SECOND),
    ("copysign",    np.copysign,      "copysign",            FLOATS,      "signed",      Trait.FLOAT),
    ("gcd",         np.gcd,           "gcd",                 (INT8, INT16, INT32), "divisor", Trait.INTEGER),
    ("maximum",     np.maximum,       "maximum",             _ARITHMETIC, "greater",     _ORDER),
    ("minimum",     np.minimum,       "minimum",             _ARITHMETIC, "lesser",      _ORDER),
    ("eq",          np.equal,         "eq",                  _COMPARED,   "equal",       _TEST | Trait.COMMUTES),
    ("ne",          np.not_equal,     "ne",                  _COMPARED,   "unequal",     _TEST | Trait.COMMUTES),
    ("lt",          np.less,          "lt",                  _COMPARED,   "below",       _TEST),
    ("le",          np.less_equal,    "le",                  _COMPARED,   "at_most",     _TEST),
    ("gt",          np.greater,       "gt",                  _COMPARED,   "above",       _TEST),
    ("ge",          np.greater_equal, "ge",                  _COMPARED,   "at_least",    _TEST),
    ("and",         np.bitwise_and,   "bitwise_and",         (INT16,),    "both_bits",   _MASK),
    ("or",          np.bitwise_or,    "bitwise_or",          (INT16,),    "either_bits", _MASK),
    ("xor",         np.bitwise_xor,   "bitwise_xor",         (INT16,),    "odd_bits",    _BITS | Trait.COMMUTES),
    ("not",         np.invert,        "bitwise_not",         (INT16,),    "inverted",    _BITS),
    ("shift_left",  np.left_shift,    "bitwise_left_shift",  (INT16,),    "shifted",     _BITS | Trait.TAKES_SCALAR),
    ("shift_right", np.right_shift,   "bitwise_right_shift", (INT16,),    "shifted",     Trait.INTEGER | Trait.TAKES_SCALAR),
    ("both",        np.logical_and,   "logical_and",         (BOOL,),     "both",        Trait.NONE),
    ("negation",    np.logical_not,   "logical_not",         (BOOL,),     "negation",    Trait.NONE),
    ("where",       _where,           "where",               FLOATS,      "chosen",      _NUMBER | Trait.SIGN_BLIND),
    ("neg",         np.negative,      "neg",                 _ARITHMETIC, "negated",     _NUMBER | Trait.SIGN_BLIND),
    ("abs",         np.abs,           "abs",                 FLOATS,      "magnitude",   Trait.FLOAT),
    ("floor",       np.floor,         "floor",               FLOATS,      "floored",     Trait.FLOAT),
    ("ceil",        np.ceil,          "ceil",                FLOATS,      "ceiling",     Trait.FLOAT),
    ("trunc",       np.trunc,         "trunc",               FLOATS,      "truncated",   Trait.FLOAT),
    ("round",       np.rint,          "round",               FLOATS,      "rounded",     Trait.FLOAT),
    ("sqrt",        np.sqrt,          "sqrt",                FLOATS,      "root",        _MATHS),
    ("rsqrt",       lambda x: 1 / np.sqrt(x), "rsqrt",       FLOATS,      "inverse_root", _MATHS),
    ("reciprocal",  np.reciprocal,    "reciprocal",          FLOATS,      "inverse",     _MATHS),
    ("cbrt",        np.cbrt,          "cbrt",                FLOATS,      "root",        _MATHS),
    ("log2",        np.log2,          "log2",                FLOATS,      "logarithm",   _MATHS),
    ("log10",       np.log10,         "log10",               FLOATS,      "logarithm",   _MATHS),
    ("exp",         np.exp,           "exp",                 FLOATS,      "exponential", _MATHS),
    ("expm1",       np.expm1,         "expm1",               FLOATS,      "growth",      _MATHS),
    ("log",         np.log,           "log",                 FLOATS,      "logarithm",   _MATHS),
    ("log1p",       np.log1p,         "log1p",               FLOATS,      "logarithm",   _MATHS),
    ("sin",         np.sin,           "sin",                 (FP32,),     "sine",        _MATHS),
    ("cos",         np.cos,           "cos",                 (FP32,),     "cosine",      _MATHS),
)}

REDUCTIONS = {row[0]: Reduction(*row) for row in (
    ("sum",  np.add,      "sum",  (FP32,), lambda kind: 0),
    ("prod", np.multiply, "prod", (FP32,), lambda kind: 1),
    ("max",  np.maximum,  "amax", FLOATS,  lambda kind: -np.inf if kind.is_float else kind.min),
    ("min",  np.minimum,  "amin", FLOATS,  lambda kind: np.inf if kind.is_float else kind.max),
)}
# fmt: on
