"""A typed scalar, with the behaviour of PyPTO's `Element`."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Mapping
from decimal import Decimal, InvalidOperation
from typing import Any

import numpy as np

from tileproof.errors import BadInput
from tileproof.scalars import dtypes
from tileproof.scalars.dtypes import BOOL, BOTTOM, FP32, FP64, INT32, INT64, UINT64, Array, DType, as_dtype
from tileproof.scalars.rounding import convert

EPSILON = 1e-9
_NOT_FINITE = {"nan": math.nan, "inf": math.inf, "-inf": -math.inf}


class Element:
    """A scalar with a dtype. The value is stored as int64, uint64 or fp64, and is not narrowed to the dtype."""

    __slots__ = ("_dtype", "_value")
    __hash__ = None  # type: ignore[assignment]  # Equality within an epsilon is not transitive.
    __array_ufunc__ = None

    def __init__(self, dtype: object = BOTTOM, value: object = None) -> None:
        self._dtype = as_dtype(dtype)
        self._value: Any = _checked_value(self._dtype, value)

    @property
    def dtype(self) -> DType:
        return self._dtype

    @property
    def value(self) -> Any:
        """Returns the value as a Python int or float, or None for the empty Element."""
        return self._value

    @classmethod
    def of(cls, value: object) -> Element:
        """Returns `value` as an Element. A numpy scalar keeps its dtype, and a Python int or float gets 64 bits."""
        if isinstance(value, Element):
            return value
        if isinstance(value, np.generic):
            return cls(value.dtype, value)
        if isinstance(value, int):
            return cls(BOOL if isinstance(value, bool) else UINT64 if value > INT64.max else INT64, value)
        if isinstance(value, float):
            return cls(FP64, value)
        raise BadInput(f"expected a tensor, a number or an Element, not {type(value).__name__}")

    @classmethod
    def parse(cls, dtype: object, text: str) -> Element:
        """Returns the Element for a decimal number, `true`, `false`, `min` or `max`. Integers are read exactly."""
        dtype, word = as_dtype(dtype), text.strip().lower()
        named = {"true": 1, "false": 0}.get(word) if word not in ("min", "max") else getattr(dtype, word)
        try:
            return cls(dtype, Decimal(word) if named is None else named)
        except InvalidOperation:
            raise BadInput(f"{text!r} is not a number") from None

    def cast(self, dtype: object) -> Any:
        """Returns the value as a numpy scalar of `dtype`, by C's rules. Raises BadInput where C is undefined."""
        to = as_dtype(dtype)
        if to is BOOL:
            return np.bool_(bool(self))
        value = self._as_stored()
        if self._dtype.is_float and to.is_integer:
            if not (math.isfinite(self._value) and to.min <= int(self._value) <= to.max):
                raise BadInput(f"can't cast {self!r} to {to}: the value must be from {to.min} to {to.max}")
            return to.numpy.type(int(self._value))
        return convert(value, to)[()]

    def as_operand(self, compute: DType) -> Array:
        """Returns the value as a kernel sees it: narrowed to the Element's dtype, then converted to `compute`."""
        dtype = self._dtype
        if not dtype.is_float and not dtype.min <= self._as_stored().item() <= dtype.max:
            raise BadInput(f"{self!r} does not fit {dtype}")
        narrowed = np.asarray(self.cast(dtype))
        if not compute.is_float:
            value = Element(dtype, narrowed[()]).value
            if not (compute.min <= value <= compute.max and value == int(value)):
                raise BadInput(f"{self!r} does not fit {compute}")
        return convert(narrowed, compute)

    def identical(self, other: Element) -> bool:
        """Returns whether both Elements have the same dtype, and the same bytes when cast to it."""
        if self._dtype is not other._dtype:
            return False
        return self._dtype is BOTTOM or bool(self.cast(self._dtype).tobytes() == other.cast(self._dtype).tobytes())

    def to_json(self) -> dict[str, Any]:
        """Returns the Element in PyPTO's JSON format. NaN and infinities become the strings "nan", "inf", "-inf"."""
        if self._dtype.pypto_code is None:
            raise BadInput(f"can't write the Element as JSON: PyPTO has no dtype code for {self._dtype}")
        finite = not self._dtype.is_float or math.isfinite(self._value)
        return {"data_type": self._dtype.pypto_code, "value": self._value if finite else str(self._value)}

    @classmethod
    def from_json(cls, obj: Mapping[str, Any]) -> Element:
        for key in ("data_type", "value"):
            if not isinstance(obj, Mapping) or key not in obj:
                raise BadInput(f"an Element's JSON needs the key {key!r}, but is {obj!r}")
        dtype, value = dtypes.dtype_from_code("pypto", obj["data_type"]), obj["value"]
        if value is None:
            return cls()
        return cls(dtype, _NOT_FINITE.get(value, value) if isinstance(value, str) else value)

    @staticmethod
    def to_int_vector(elements: Iterable[Element]) -> list[int]:
        return [int(element.cast(INT32)) for element in elements]

    @staticmethod
    def to_float_vector(elements: Iterable[Element]) -> list[float]:
        return [float(element.cast(FP32)) for element in elements]

    def __repr__(self) -> str:
        return "Element()" if self._dtype is BOTTOM else f"Element({self._dtype.name!r}, {self._value!r})"

    def __bool__(self) -> bool:
        return bool(abs(self._as_stored().item()) > EPSILON)

    def __add__(self, other: Element) -> Element:
        return self._calculate(other, operator.add)

    def __sub__(self, other: Element) -> Element:
        return self._calculate(other, operator.sub)

    def __mul__(self, other: Element) -> Element:
        return self._calculate(other, operator.mul)

    def __truediv__(self, other: Element) -> Element:
        return self._calculate(other, _divide_floats if self._dtype.is_float else _divide_integers)

    def __mod__(self, other: Element) -> Element:
        if self._dtype.is_float:
            raise TypeError(f"% is not defined for {self._dtype} Elements")
        return self._calculate(other, lambda a, b: a - b * _divide_integers(a, b))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Element):
            return NotImplemented
        if self._dtype is other._dtype is BOTTOM:
            return True
        mine, theirs = self._values_with(other)
        return bool(mine == theirs or abs(mine - theirs) < EPSILON)

    def __lt__(self, other: Element) -> bool:
        return bool(operator.lt(*self._values_with(other)))

    def __le__(self, other: Element) -> bool:
        return bool(operator.le(*self._values_with(other)))

    def __gt__(self, other: Element) -> bool:
        return bool(operator.gt(*self._values_with(other)))

    def __ge__(self, other: Element) -> bool:
        return bool(operator.ge(*self._values_with(other)))

    def _as_stored(self) -> Array:
        if self._dtype is BOTTOM:
            raise BadInput("the empty Element has no value")
        return np.array(self._value, _storage_dtype(self._dtype).numpy)

    def _values_with(self, other: Element) -> tuple[Any, Any]:
        if not isinstance(other, Element) or other._dtype is not self._dtype:
            raise TypeError(f"{self!r} and {other!r} must be Elements of the same dtype")
        if self._dtype is BOTTOM:
            raise TypeError("the empty Element has no value")
        return self._value, other._value

    def _calculate(self, other: Element, function: Callable[[Any, Any], Any]) -> Element:
        result = function(*self._values_with(other))
        if not self._dtype.is_float:
            lowest = _storage_dtype(self._dtype).min
            result = (result - lowest) % 2**64 + lowest
        return Element(self._dtype, result)


def _storage_dtype(dtype: DType) -> DType:
    return FP64 if dtype.is_float else UINT64 if dtype.kind == "unsigned" else INT64


def _checked_value(dtype: DType, value: Any) -> int | float | None:
    if dtype is BOTTOM and value is None:
        return None
    if isinstance(value, np.generic):
        value = value.item()
    if dtype is BOTTOM or not isinstance(value, int | float | Decimal):
        raise BadInput(f"an Element needs a number and a dtype other than bottom, but got {value!r} and {dtype}")
    if dtype.is_float:
        return float(Decimal(value) if isinstance(value, int) else value)
    storage = _storage_dtype(dtype)
    if value != value or not storage.min <= value <= storage.max or value != int(value):
        raise BadInput(f"an Element of {dtype} needs a whole number from {storage.min} to {storage.max}, not {value}")
    return int(value)


def _divide_floats(a: float, b: float) -> float:
    with np.errstate(all="ignore"):
        return float(np.float64(a) / b)


def _divide_integers(a: int, b: int) -> int:
    quotient = abs(a) // abs(b)
    return quotient if (a < 0) == (b < 0) else -quotient
