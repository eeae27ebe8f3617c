"""Budgets for operators that have more than one right answer."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from tileproof.budget.base import Budget, Problem, Revised, Suspects
from tileproof.scalars.dtypes import Array, bits_of
from tileproof.scalars.rounding import convert


@dataclass(frozen=True)
class AnyWriter(Budget):
    """An exact budget for scatters. If several updates write to one element, any of their values is accepted.

    `writes(*operands, **attributes)` returns the flat position and the value of every update.
    """

    writes: Callable[..., tuple[Array, Array]]
    may_vary: ClassVar[bool] = True

    def second_look(self, problem: Problem, suspects: Suspects) -> Revised | None:
        positions, values = self.writes(*problem.operands, **problem.attributes)
        wanted = np.ravel_multi_index(suspects.index, problem.operands[0].shape)
        order = np.argsort(wanted)
        nearest = order[np.searchsorted(wanted, positions, sorter=order).clip(max=len(wanted) - 1)]
        actual = convert(suspects.actual, problem.output)
        same = (bits_of(values) == bits_of(actual)[nearest]) | ((values != values) & (actual != actual)[nearest])
        won = np.zeros(len(wanted), bool)
        won[nearest[same & (wanted[nearest] == positions)]] = True
        return Revised(suspects.slack, won)


@dataclass(frozen=True)
class AnyOfEqual(Budget):
    """An exact budget that accepts any distinct indices of equal values. The indices must be the last output."""

    def second_look(self, problem: Problem, suspects: Suspects) -> Revised | None:
        if not problem.is_last_output or problem.output.is_float:
            return None
        if "axes" not in problem.memo:
            problem.memo["axes"] = _index_axes(problem)
        if len(problem.memo["axes"]) != 1:
            return None
        x, (axis,), chosen = problem.operands[0], problem.memo["axes"], suspects.output
        index = list(suspects.index)
        if chosen.ndim < x.ndim:
            chosen, index = (
                np.expand_dims(chosen, axis),
                [*index[:axis], np.zeros(suspects.actual.size, int), *index[axis:]],
            )

        def value_at(positions: Array) -> Array:
            return np.asarray(x[(*index[:axis], positions.clip(0, x.shape[axis] - 1), *index[axis + 1 :])])

        if "repeats" not in problem.memo:
            problem.memo["repeats"] = (np.diff(np.sort(chosen, axis), axis=axis) == 0).any(axis)
        repeats = problem.memo["repeats"][(*index[:axis], *index[axis + 1 :])]
        found, right = value_at(suspects.actual), value_at(suspects.expected)
        equal = (found == right) | ((found != found) & (right != right))
        accepted = equal & ~repeats & (suspects.actual >= 0) & (suspects.actual < x.shape[axis])
        return Revised(suspects.slack, accepted)


def _index_axes(problem: Problem) -> tuple[int, ...]:
    """Returns the axes that the output indices refer to: the `axis` attribute, or else those found by testing."""
    x, *others = problem.operands
    if isinstance(stated := problem.attributes.get("axis"), tuple):
        return stated
    found = []
    for axis, size in enumerate(x.shape):
        steps = np.indices(x.shape, sparse=True)[axis] * 100 // max(size - 1, 1)
        rising = np.broadcast_to(steps, x.shape).astype(x.dtype)
        if not np.array_equal(problem.reference(rising, *others), problem.reference(np.flip(rising, axis), *others)):
            found.append(axis)
    return tuple(found)
