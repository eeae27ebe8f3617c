"""Whole numbers that a kernel computes as it runs: loop counters, offsets, and values read from tensors."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NoReturn, TypeAlias

from tileproof.errors import BadInput
from tileproof.kernel.program import Window

Number: TypeAlias = "Index | int"
OPERATIONS: dict[str, Callable[[int, int], int]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "//": operator.floordiv,
    "min": min,
    "max": max,
}


def _method(name: str, swapped: bool = False) -> Callable[[Index, Number], Number]:
    return lambda self, other: combined(name, other, self) if swapped else combined(name, self, other)


class Index:
    """A whole number that is known only when the kernel runs. Use `//` and `%` only where it is not negative."""

    __add__, __radd__ = _method("+"), _method("+", swapped=True)
    __sub__, __rsub__ = _method("-"), _method("-", swapped=True)
    __mul__, __rmul__ = _method("*"), _method("*", swapped=True)
    __floordiv__ = _method("//")

    def __mod__(self, other: int) -> Number:
        return 0 if other == 1 else self - self // other * other

    def __bool__(self) -> NoReturn:
        raise BadInput("an index has no value while the kernel is traced, so Python can't branch on it")


@dataclass(frozen=True, eq=False)
class Counter(Index):
    """The number of the current trip of a loop."""


@dataclass(frozen=True)
class Formula(Index):
    operation: str
    left: Number
    right: Number


@dataclass(frozen=True)
class Entry(Index):
    """The element at `position` of a vector of integers."""

    window: Window
    position: Number


def combined(operation: str, left: Number, right: Number) -> Number:
    """Returns the result of an operation, simplified so that generated source stays readable."""
    if isinstance(left, int) and isinstance(right, int):
        return OPERATIONS[operation](left, right)
    if (
        operation in "+-"
        and isinstance(right, int)
        and isinstance(left, Formula)
        and left.operation in "+-"
        and isinstance(left.right, int)
    ):
        total = OPERATIONS[operation](OPERATIONS[left.operation](0, left.right), right)
        return combined("+" if total >= 0 else "-", left.left, abs(total))
    if (operation, right) in (("+", 0), ("-", 0), ("*", 1), ("//", 1)):
        return left
    if (operation, left) in (("+", 0), ("*", 1)):
        return right
    return 0 if operation == "*" and 0 in (left, right) else Formula(operation, left, right)


def least(left: Number, right: Number) -> Number:
    return combined("min", left, right)


def greatest(left: Number, right: Number) -> Number:
    return combined("max", left, right)


def windows_in(number: Number) -> Iterator[Window]:
    if isinstance(number, Entry):
        yield number.window
        yield from windows_in(number.position)
    elif isinstance(number, Formula):
        yield from (*windows_in(number.left), *windows_in(number.right))


@dataclass(frozen=True)
class Span:
    """The rows or the columns of a tile: room for `size` of them, of which `valid` are used, from `start` on.

    Adding a number moves it.
    """

    start: Number
    size: int
    valid: Number

    def __add__(self, offset: Number) -> Span:
        return replace(self, start=self.start + offset)
