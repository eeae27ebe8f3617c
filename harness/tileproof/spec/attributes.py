"""An operator's attributes, and the common kinds, public as `tileproof.attributes`."""

import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tileproof.errors import BadInput
from tileproof.kernel.tracing import TensorType
from tileproof.scalars.dtypes import FP32, DType, Shape, as_dtype
from tileproof.scalars.element import Element


@dataclass(frozen=True)
class Attribute:
    """`check(value, first_tensor)` raises BadInput, or gives the form that the spec's functions receive.

    A call must give a `required` attribute; its default then serves only `--shape` without `--attr`.
    """

    default: Any
    check: Callable[[Any, TensorType], Any]
    required: bool = False
    options: tuple[Any, ...] = ()  # Its values, where they are few. A diagnosis tries the others.


def axes(default: int | tuple[int, ...] | None) -> Attribute:
    """One axis, several, or None for all. It is received as a sorted tuple of non-negative axes."""

    def check(value: Any, first: TensorType) -> tuple[int, ...]:
        if value is None:
            return tuple(range(first.ndim))
        given = [whole_number(axis) for axis in (value if isinstance(value, tuple | list) else [value])]
        rank = max(first.ndim, 1)  # as in numpy and torch, a scalar accepts 0 and -1
        for axis in given:
            if not -rank <= axis < rank:
                raise BadInput(f"{axis} is out of range for {first.ndim} axes")
        if len({axis % rank for axis in given}) != len(given):
            raise BadInput(f"{value} names an axis twice")
        return tuple(sorted(axis % rank for axis in given)) if first.ndim else ()

    return Attribute(default, check)


def axis(default: int) -> Attribute:
    """Like `axes`, for an operator that takes one. A tensor of no axes gives an empty tuple."""
    several = axes(default)

    def check(value: Any, x: Any) -> tuple[int, ...]:
        found: tuple[int, ...] = several.check(value, x)
        if len(found) != min(x.ndim, 1):
            raise BadInput(f"takes one axis, not {value!r}")
        return found

    return replace(several, check=check)


def number(default: float) -> Attribute:
    """A finite real number, received as the float that fp32 holds."""

    def check(value: Any, _: TensorType) -> float:
        narrowed = float(Element.of(value).as_operand(FP32))
        if not np.isfinite(narrowed):
            raise BadInput(f"{value!r} is not a finite number")
        return narrowed

    return Attribute(default, check)


def shape(example: Shape) -> Attribute:
    """A required tuple of sizes."""

    def check(value: Any, _: TensorType) -> Shape:
        sizes = tuple(map(whole_number, value if isinstance(value, tuple | list) else [value]))
        if any(size < 0 for size in sizes):
            raise BadInput(f"{value} has a negative size")
        return sizes

    return Attribute(example, check, required=True)


def flag(default: bool = False) -> Attribute:
    def check(value: Any, _: TensorType) -> bool:
        if not isinstance(value, int | np.bool_) or value not in (0, 1):
            raise BadInput(f"{value!r} is neither true nor false")
        return bool(value)

    return Attribute(default, check, options=(False, True))


def integer(default: int) -> Attribute:
    return Attribute(default, lambda value, _: whole_number(value))


def choice(*options: str) -> Attribute:
    """One of `options`; the first is the default."""

    def check(value: Any, _: TensorType) -> str:
        if value not in options:
            raise BadInput(f"{value!r} is not one of {', '.join(options)}")
        return str(value)

    return Attribute(options[0], check, options=options)


def data_type(*options: DType) -> Attribute:
    """A required type, one of `options`."""

    def check(value: Any, _: TensorType) -> DType:
        if as_dtype(value) not in options:
            raise BadInput(f"{as_dtype(value)} is not one of {', '.join(map(str, options))}")
        return as_dtype(value)

    return Attribute(options[0], check, required=True)


def element(default: float) -> Attribute:
    """A number or an Element, received as an Element in the first tensor's type."""
    return Attribute(default, lambda value, first: Element.of(Element.of(value).as_operand(first.dtype)[()]))


def whole_number(value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise BadInput(f"{value!r} is not a whole number") from None
