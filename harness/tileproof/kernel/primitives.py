"""What a tile program can compute: one row for each primitive."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tileproof.scalars.dtypes import FLOATS, FP32, INT16, INT32, Array, DType


@dataclass(frozen=True)
class Primitive:
    """An elementwise operation. `types` are those in PyPTO 0.2.0's docs, the same on both SoCs."""

    name: str
    numpy: Callable[..., Array]
    pypto: str
    types: tuple[DType, ...]
    result: str  # names its result in generated source
    commutative: bool = False
    rounds: bool = True
    finite_second_operand: bool = False  # PyPTO's docs exclude NaN and infinity there


@dataclass(frozen=True)
class Reduction:
    name: str
    numpy: np.ufunc
    pypto: str
    types: tuple[DType, ...]
    identity: Callable[[DType], float]


_ARITHMETIC = (*FLOATS, INT16, INT32)

# fmt: off
PRIMITIVES = {row.name: row for row in (
    Primitive("add", np.add, "add", _ARITHMETIC, "total", commutative=True, finite_second_operand=True),
    Primitive("sub", np.subtract, "sub", _ARITHMETIC, "difference", finite_second_operand=True),
    Primitive("mul", np.multiply, "mul", _ARITHMETIC, "product", commutative=True, finite_second_operand=True),
    Primitive("div", np.divide, "div", FLOATS, "quotient", finite_second_operand=True),
    Primitive("maximum", np.maximum, "maximum", _ARITHMETIC, "greater", commutative=True, rounds=False),
    Primitive("minimum", np.minimum, "minimum", _ARITHMETIC, "lesser", commutative=True, rounds=False),
    Primitive("exp", np.exp, "exp", FLOATS, "exponential"),
)}

REDUCTIONS = {row.name: row for row in (
    Reduction("sum", np.add, "sum", (FP32,), lambda kind: 0),
    Reduction("max", np.maximum, "amax", FLOATS, lambda kind: -np.inf if kind.is_float else kind.min),
    Reduction("min", np.minimum, "amin", FLOATS, lambda kind: np.inf if kind.is_float else kind.max),
)}
# fmt: on
