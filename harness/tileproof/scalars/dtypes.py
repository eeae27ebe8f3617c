"""The table of data types, with their names and codes in each library."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from tileproof.errors import BadInput

Array: TypeAlias = NDArray[Any]
Shape: TypeAlias = tuple[int, ...]


@dataclass(frozen=True, eq=False, repr=False)
class DType:
    """A data type, with its name or code in each library. A field is None if that library lacks the type."""

    name: str
    kind: Literal["signed", "unsigned", "bool", "float", "bottom"]
    bits: int
    scalar: Any
    torch: str | None
    pypto: str | None
    pypto_code: int | None
    onnx: str | None
    onnx_code: int | None
    webnn: str | None
    nncase_code: int | None

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return as_dtype, (self.name,)

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        if self.scalar is None:
            raise BadInput(f"{self} has no numpy dtype, so tileproof can't compute with its values")
        return np.dtype(self.scalar)  # type: ignore[no-any-return]

    @property
    def size(self) -> int:
        """Returns the bytes per element. A 4-bit type is not packed, so it takes one byte."""
        return -(-self.bits // 8)

    @property
    def is_float(self) -> bool:
        return self.kind == "float"

    @property
    def is_integer(self) -> bool:
        return self.kind in ("signed", "unsigned")

    @cached_property
    def max(self) -> float:
        """Returns the greatest finite value. For an integer type, it is an exact int."""
        if self.is_float:
            return float(ml_dtypes.finfo(self.numpy).max)
        return 1 if self.kind == "bool" else (1 << self.bits - (self.kind == "signed")) - 1

    @cached_property
    def min(self) -> float:
        """Returns the lowest finite value. For an integer type, it is an exact int."""
        if self.is_float:
            return float(ml_dtypes.finfo(self.numpy).min)
        return -self.max - 1 if self.kind == "signed" else 0

    @cached_property
    def mantissa_bits(self) -> int:
        """Returns the number of stored fraction bits, without the implicit leading 1."""
        return int(ml_dtypes.finfo(self.numpy).nmant)

    @cached_property
    def min_exponent(self) -> int:
        """Returns the base-2 exponent of the smallest normal value."""
        return int(ml_dtypes.finfo(self.numpy).minexp)

    @property
    def epsilon(self) -> float:
        """Returns the gap between 1 and the next greater value, or 0 if this is not a float type."""
        return math.ldexp(1, -self.mantissa_bits) if self.is_float else 0.0

    @property
    def unit_roundoff(self) -> float:
        return self.epsilon / 2

    @property
    def smallest_normal(self) -> float:
        return math.ldexp(1, self.min_exponent)

    @property
    def smallest_subnormal(self) -> float:
        return math.ldexp(1, self.min_exponent - self.mantissa_bits)

    @property
    def accumulator(self) -> DType:
        """Returns the dtype that kernels usually compute in: fp32 for a narrower float, or else this dtype."""
        return FP32 if self.is_float and self.bits < 32 else self

    @cached_property
    def spacing(self) -> tuple[float, float, float]:
        """Returns (epsilon, smallest normal, greatest value), which compiled loops need to compute an ULP."""
        return self.epsilon, self.smallest_normal, self.max

    def holds(self, other: DType) -> bool:
        """Returns whether this dtype can represent every value of `other` exactly."""
        if self.min > other.min or self.max < other.max:
            return False
        if not self.is_float:
            return not other.is_float
        if other.is_float:
            return self.epsilon <= other.epsilon and self.smallest_subnormal <= other.smallest_subnormal
        return other.max <= 2 / self.epsilon


# PyPTO's codes are those of 0.2.0. Later versions renumber some, so generated source uses the names.
# fmt: off
TABLE = (
    #     name          kind       bits numpy                    torch             PyPTO                ONNX                WebNN     nncase
    DType("int4",       "signed",   4,  ml_dtypes.int4,          None,             "DT_INT4",       0,  "INT4",         22, "int4",    None),
    DType("int8",       "signed",   8,  np.int8,                 "int8",           "DT_INT8",       1,  "INT8",          3, "int8",    0),
    DType("int16",      "signed",   16, np.int16,                "int16",          "DT_INT16",      2,  "INT16",         5, None,      1),
    DType("int32",      "signed",   32, np.int32,                "int32",          "DT_INT32",      3,  "INT32",         6, "int32",   2),
    DType("int64",      "signed",   64, np.int64,                "int64",          "DT_INT64",      4,  "INT64",         7, "int64",   3),
    DType("uint4",      "unsigned", 4,  ml_dtypes.uint4,         None,             None,         None,  "UINT4",        21, "uint4",   None),
    DType("uint8",      "unsigned", 8,  np.uint8,                "uint8",          "DT_UINT8",     11,  "UINT8",         2, "uint8",   4),
    DType("uint16",     "unsigned", 16, np.uint16,               "uint16",         "DT_UINT16",    12,  "UINT16",        4, None,      5),
    DType("uint32",     "unsigned", 32, np.uint32,               "uint32",         "DT_UINT32",    13,  "UINT32",       12, "uint32",  6),
    DType("uint64",     "unsigned", 64, np.uint64,               "uint64",         "DT_UINT64",    14,  "UINT64",       13, "uint64",  7),
    DType("bool",       "bool",     8,  np.bool_,                "bool",           "DT_BOOL",      15,  "BOOL",          9, None,      None),
    DType("fp16",       "float",    16, np.float16,              "float16",        "DT_FP16",       6,  "FLOAT16",      10, "float16", 8),
    DType("fp32",       "float",    32, np.float32,              "float32",        "DT_FP32",       7,  "FLOAT",         1, "float32", 9),
    DType("fp64",       "float",    64, np.float64,              "float64",        "DT_DOUBLE",    16,  "DOUBLE",       11, None,      10),
    DType("bf16",       "float",    16, ml_dtypes.bfloat16,      "bfloat16",       "DT_BF16",       8,  "BFLOAT16",     16, None,      11),
    DType("fp8e4m3",    "float",    8,  ml_dtypes.float8_e4m3fn, "float8_e4m3fn",  "DT_FP8E4M3",   18,  "FLOAT8E4M3FN", 17, None,      None),
    DType("fp8e5m2",    "float",    8,  ml_dtypes.float8_e5m2,   "float8_e5m2",    "DT_FP8E5M2",   17,  "FLOAT8E5M2",   19, None,      None),
    DType("fp8e8m0",    "float",    8,  ml_dtypes.float8_e8m0fnu, "float8_e8m0fnu", "DT_FP8E8M0",  19,  "FLOAT8E8M0",   24, None,      None),
    DType("fp4e2m1",    "float",    4,  ml_dtypes.float4_e2m1fn, None,             None,         None,  "FLOAT4E2M1",   23, None,      None),
    DType("fp8",        "float",    8,  None,                    None,             "DT_FP8",        5,  None,         None, None,      None),
    DType("hf4",        "float",    4,  None,                    None,             "DT_HF4",        9,  None,         None, None,      None),
    DType("hf8",        "float",    8,  None,                    None,             "DT_HF8",       10,  None,         None, None,      None),
    DType("fp4_e2m1x2", "float",    8,  None,                    None,             "DT_FP4_E2M1X2", 20, None,         None, None,      None),
    DType("fp4_e1m2x2", "float",    8,  None,                    None,             "DT_FP4_E1M2X2", 21, None,         None, None,      None),
    DType("bottom",     "bottom",   0,  None,                    None,             "DT_BOTTOM",    22,  None,         None, None,      None),
)
# fmt: on

_BY_NUMPY = {row.numpy: row for row in TABLE if row.scalar}
_BY_NAME = {
    spelling.lower().removeprefix("dt_"): row
    for row in TABLE
    for spelling in (row.name, row.scalar and row.numpy.name, row.torch, row.pypto, row.onnx, row.webnn)
    if spelling
}
_BY_NAME |= {"half": _BY_NAME["fp16"], "fp4": _BY_NAME["fp4e2m1"], "hifloat8": _BY_NAME["hf8"]}
_BY_NAME |= {name[3:]: _BY_NAME[name] for name in ("fp8e4m3", "fp8e5m2", "fp8e8m0", "fp4e2m1")}


def dtype(spelling: object) -> DType:
    """Returns the DType for a name, a numpy dtype or a torch dtype."""
    if isinstance(spelling, DType):
        return spelling
    if isinstance(spelling, np.dtype) and spelling in _BY_NUMPY:
        return _BY_NUMPY[spelling]
    if isinstance(spelling, np.dtype) or (isinstance(spelling, type) and issubclass(spelling, np.generic)):
        found = _BY_NUMPY.get(np.dtype(spelling))
    else:
        found = _BY_NAME.get(str(spelling).strip().lower().rpartition(".")[2].removeprefix("dt_"))
    if found is None:
        usual = ", ".join(row.name for row in _BY_NUMPY.values())
        raise BadInput(f"unknown data type {str(spelling)!r}; the types are {usual}")
    return found


as_dtype = dtype  # Other modules use this name, because `dtype` is their usual name for a variable.


def dtype_from_code(library: Literal["pypto", "onnx", "nncase"], code: int) -> DType:
    """Returns the DType that has this numeric code in `library`."""
    for row in TABLE:
        if type(code) is int and getattr(row, f"{library}_code") == code:
            return row
    raise BadInput(f"{code!r} is not one of {library}'s data type codes")


FP16, BF16, FP32, FP64 = map(as_dtype, ("fp16", "bf16", "fp32", "fp64"))
INT8, INT16, INT32, INT64 = map(as_dtype, ("int8", "int16", "int32", "int64"))
UINT8, UINT16, UINT32, UINT64 = map(as_dtype, ("uint8", "uint16", "uint32", "uint64"))
E2M1, E8M0 = as_dtype("e2m1"), as_dtype("e8m0")
BOOL, BOTTOM = as_dtype("bool"), as_dtype("bottom")

FLOATS = (FP32, FP16, BF16)
INTEGERS = (INT8, INT16, INT32, INT64, UINT8, UINT16, UINT32, UINT64)
NUMBERS = FLOATS + INTEGERS


def bits_of(array: Array) -> Array:
    """Returns a view of the array as unsigned integers of the same width, for comparing bit patterns."""
    return array.view(f"u{array.itemsize}")


def format_shape(shape: Shape) -> str:
    return "x".join(map(str, shape)) or "scalar"
