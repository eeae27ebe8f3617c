"""The operands that `tp.operator` is given, and the relation between their shapes and the named sizes."""

import graphlib
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from tileproof.errors import BadInput, prefixing_errors
from tileproof.kernel.tracing import TensorType
from tileproof.scalars.dtypes import FP32, INT32, Array, DType, Shape, format_shape
from tileproof.scalars.element import Element
from tileproof.scalars.rounding import convert
from tileproof.scalars.stream import Stream
from tileproof.spec.data import Request
from tileproof.spec.inputs import Shaped, parse_size, size_of
from tileproof.spec.sample import SampleOperand


class Declaration:
    """An operator's operands, with shapes in named sizes. A size in `allowed` takes only the values listed."""

    def __init__(self, name: str, operands: Mapping[str, object], allowed: Mapping[str, Sequence[int]]) -> None:
        self.name, self.allowed = name, allowed
        self.operands = {key: _operand(name, key, each) for key, each in operands.items()}
        self.tensors = {key: each for key, each in self.operands.items() if isinstance(each, Shaped)}
        if not self.tensors:
            raise BadInput(f"{name}: at least one operand must be a tensor")
        self.names = _names_in(" ".join(each.axes for each in self.tensors.values()))
        read = _names_in(" ".join(size for each in self.tensors.values() for size in each.sizes))
        if unknown := {*allowed, *read} - set(self.names):
            raise BadInput(f"{name}: no operand has an axis named {min(unknown)}")
        for key, each in self.tensors.items():
            if unknown := set(each.sources) - self.tensors.keys():
                raise BadInput(f"{name}: {key} is derived from {min(unknown)}, which is not a tensor operand")
        try:
            graphlib.TopologicalSorter({key: each.sources for key, each in self.tensors.items()}).prepare()
        except graphlib.CycleError as error:
            raise BadInput(f"{name}: operands are derived from each other: {', '.join(error.args[1])}") from None

    def names_of_first_operand(self) -> list[str]:
        """Returns the last name in each of its axes, or an empty string for an axis that has none."""
        return [["", *_names_in(axis)][-1] for axis in next(iter(self.tensors.values())).axes.split()]

    def operands_at(self, sizes: Mapping[str, int]) -> list[SampleOperand]:
        return [each if isinstance(each, Element) else _shape(each.axes, sizes) for each in self.operands.values()]

    def sizes_of(self, operands: Sequence[Any]) -> dict[str, int]:
        """Returns the named sizes of these operands. Raises BadInput if they don't fit the declaration."""
        given = dict(zip(self.operands, operands, strict=False))
        for key in self.operands.keys() - self.tensors.keys():
            if not isinstance(given[key], Element) and given[key].ndim:
                raise BadInput(f"{key} must be a scalar")
        axes = [
            pair
            for key, each in self.tensors.items()
            for pair in zip(each.axes.split(), given[key].shape, strict=False)
        ]
        found = _solved(axes)
        for key, each in self.tensors.items():
            if len(each.axes.split()) != given[key].ndim or (
                found.keys() >= set(_names_in(each.axes)) and _shape(each.axes, found) != given[key].shape
            ):
                raise BadInput(f"{key} must have the shape [{each.axes}], but has {format_shape(given[key].shape)}")
        if unknown := [name for name in self.names if name not in found]:
            raise BadInput(
                f"the shapes do not tell the sizes {' and '.join(unknown)}; give one of them an axis of its own"
            )
        self.check_room(found)
        return {name: found[name] for name in self.names}

    def sizes_in_option(self, shape: Shape) -> dict[str, int]:
        """Returns the sizes in a `--shape`, which is one size for each name, or the first operand's shape."""
        axes = self.names if len(shape) == len(self.names) else next(iter(self.tensors.values())).axes.split()
        if len(shape) != len(axes):
            names = ", ".join(self.names)
            raise BadInput(f"{self.name}: --shape must give the sizes of {names}, or the first operand's shape")
        return _solved(list(zip(axes, shape, strict=True)))

    def with_room(self, sizes: Mapping[str, int]) -> dict[str, int]:
        """Returns the sizes, with a free one raised where it is too small, as a cache may be for its block table."""
        sizes = dict(sizes)
        for needed, room in (each.needs for each in self.tensors.values() if each.needs):
            lacking = math.prod(_shape(needed, sizes)) - size_of(room, sizes)
            if lacking > 0 and (
                free := [name for name in _names_in(room) if name not in (*self.allowed, *_names_in(needed))]
            ):
                step = size_of(room, sizes | {free[0]: 1}) - size_of(room, sizes | {free[0]: 0})
                sizes[free[0]] += lacking // max(step, 1) + 3
        return sizes

    def check_room(self, sizes: Mapping[str, int]) -> None:
        for key, each in self.tensors.items():
            if each.needs and math.prod(_shape(each.axes, sizes)):
                needed, room = math.prod(_shape(each.needs[0], sizes)), size_of(each.needs[1], sizes)
                if needed > room:
                    raise BadInput(f"{key} needs room for {needed}, but {each.needs[1]} = {room} is too small for that")

    def trial_values(self, dtype: DType, sizes: Mapping[str, int]) -> list[Array]:
        """Returns valid values for every operand, on which the reference can be tried."""
        with prefixing_errors(self.name):
            self.check_room(sizes)
        types = [
            each if isinstance(each, Element) else TensorType(_shape(each.axes, sizes), each.dtype or dtype)
            for each in self.operands.values()
        ]

        @cache
        def values(key: str) -> Array:
            tensor = types[list(self.operands).index(key)]
            if isinstance(tensor, Element):
                return np.array(tensor.value)
            if (each := self.tensors[key]).generate:
                with prefixing_errors(key):
                    found = each.generate(Request(tensor, each.domain, Stream(key), types, {}, sizes, 0, values))
            else:
                found = np.resize(np.linspace(0.5, 1, 13) if tensor.dtype.is_float else 1, tensor.size)
            return convert(found, tensor.dtype).reshape(tensor.shape)

        return list(map(values, self.operands))

    def describe(self, sizes: Mapping[str, int]) -> str:
        return ", ".join(
            f"{key} [{each.axes}] of {format_shape(_shape(each.axes, sizes))}" for key, each in self.tensors.items()
        )

    def contradiction(self, dtype: DType, sizes: Mapping[str, int], runs: Callable[[list[Array]], bool]) -> str:
        """Returns a phrase that names an operand with whose axes changed the reference runs, or an empty string."""
        for key, each in reversed(self.tensors.items()):
            axes = each.axes.split()
            renamed = ([*axes[:at], name, *axes[at + 1 :]] for at in range(len(axes)) for name in self.names)
            for other in (axes[::-1], *renamed):
                with suppress(BadInput):
                    changed = Declaration(self.name, self.operands | {key: replace(each, axes=" ".join(other))}, {})
                    if runs(changed.trial_values(dtype, sizes)):
                        return f"{key} is declared as [{each.axes}], but the reference takes [{' '.join(other)}]: "
        return ""


def _operand(name: str, key: str, given: object) -> Shaped | Element:
    if isinstance(given, str):
        return Shaped(given)
    if isinstance(given, int | float):
        return Element(FP32 if isinstance(given, float) else INT32, given)
    if not isinstance(given, Shaped | Element):
        raise BadInput(f'{name}: {key} must be a shape such as "rows 128", or a scalar, not {given!r}')
    return given


def _names_in(axes: str) -> list[str]:
    return list(dict.fromkeys(each for axis in axes.split() for each in parse_size(axis)[0] if not each.isdecimal()))


def _shape(axes: str, sizes: Mapping[str, int]) -> Shape:
    return tuple(size_of(axis, sizes) for axis in axes.split())


def _solved(axes: Sequence[tuple[str, int]]) -> dict[str, int]:
    """Returns the named sizes that follow from axes and their lengths. Each pass solves those with one unknown."""
    found: dict[str, int] = {}
    for _ in axes:
        for axis, length in axes:
            if len(unknown := [name for name in _names_in(axis) if name not in found]) == 1:
                offset = parse_size(axis)[1]
                found[unknown[0]] = (length - offset) // max(size_of(axis, found | {unknown[0]: 1}) - offset, 1)
    return found
