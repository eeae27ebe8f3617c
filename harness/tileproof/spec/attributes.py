"""An operator's attributes, and functions that declare the common ones. It is public as `tileproof.attributes`."""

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
    """A parameter of an operator that is not an operand, such as `axis` or `eps`.

    `check(value, first_tensor)` returns the value as the spec's functions receive it, or raises BadInput. A call must
    give a `required` attribute; its default is then used only for `--shape` without `--attr`.
    """

    default: Any
    check: Callable[[Any, TensorType], Any]
    required: bool = False
    options: tuple[Any, ...] = ()  # All valid values, if they are few. A diagnosis tries each of them.


def axes(default: int | tuple[int, ...] | None) -> Attribute:
    """Returns an attribute for one axis, several, or None for all. A spec gets a sorted tuple of non-negative axes."""

    def check(value: Any, first: TensorType) -> tuple[int, ...]:
        if value is None:
            return tuple(range(first.ndim))
        given = [whole_number(axis) for axis in (value if isinstance(value, tuple | list) else [value])]
        rank = max(first.ndim, 1)  # As in numpy and torch, a scalar accepts 0 and -1.
        for axis in given:
            if not -rank <= axis < rank:
                raise BadInput(f"{axis} is out of range for {first.ndim} axes")
        if len({axis % rank for axis in given}) != len(given):
            raise BadInput(f"{value} names an axis twice")
        return tuple(sorted(axis % rank for axis in given)) if first.ndim else ()

    return Attribute(default, check)


def axis(default: int) -> Attribute:
    """Returns an attribute for exactly one axis. A spec gets it in a tuple, which is empty for a 0-d tensor."""
    several = axes(default)

    def check(value: Any, x: Any) -> tuple[int, ...]:
        found: tuple[int, ...] = several.check(value, x)
        if len(found) != min(x.ndim, 1):
            raise BadInput(f"must be exactly one axis, but is {value!r}")
        return found

    return replace(several, check=check)


def number(default: float) -> Attribute:
    """Returns an attribute for a finite real number. A spec gets it as a float that is rounded to fp32."""

    def check(value: Any, _: TensorType) -> float:
        narrowed = float(Element.of(value).as_operand(FP32))
        if not np.isfinite(narrowed):
            raise BadInput(f"{value!r} is not a finite number")
        return narrowed

    return Attribute(default, check)


def shape(example: Shape) -> Attribute:
    """Returns a required attribute for a tuple of sizes. `example` is used for `--shape` without `--attr`."""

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
    """Returns an attribute whose value is one of `options`. The first is the default."""

    def check(value: Any, _: TensorType) -> str:
        if value not in options:
            raise BadInput(f"{value!r} is not one of {', '.join(options)}")
        return str(value)

    return Attribute(options[0], check, options=options)


def data_type(*options: DType) -> Attribute:
    """Returns a required attribute whose value is one of the dtypes in `options`."""

    def check(value: Any, _: TensorType) -> DType:
        if as_dtype(value) not in options:
            raise BadInput(f"{as_dtype(value)} is not one of {', '.join(map(str, options))}")
        return as_dtype(value)

    return Attribute(options[0], check, required=True)


def element(default: float) -> Attribute:
    """Returns an attribute for a number or an Element. A spec gets it as an Element of the first tensor's dtype."""
    return Attribute(default, lambda value, first: Element.of(Element.of(value).as_operand(first.dtype)[()]))


def whole_number(value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise BadInput(f"{value!r} is not a whole number") from None
