"""A change to a reference, and the run that applies it."""

import math
import re
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from tileproof.scalars.dtypes import Array
from tileproof.trace.runs import Run, Trace
from tileproof.trace.steps import Role, Site, Step


@dataclass(frozen=True, eq=False)
class Change:
    """A change to a reference that imitates one kernel fault. `text` describes it, and may show the amount.

    `alter(step, amount)` returns the changed result of a step at `site`, or None to leave the step as it is.
    """

    cause: str
    text: str
    site: Site | None = None  # If it is None, `alter` gets every step.
    alter: Callable[[Step, Any], Any] = lambda step, amount: None
    amounts: tuple[Any, ...] = (None,)  # These values are tried, the likeliest first.
    varies: bool = False  # If set, the true amount may lie between those in `amounts`.
    occurrence: int | None = None  # If set, only this call at the site is changed, counting from 1.
    inputs: Mapping[str, Callable[[Array, Any], Any]] = field(default_factory=dict)  # Each changes the named input.
    source: Site | None = None  # If set, the step reads the first tensor of the step at `source` in place of its own.
    after: Site | None = None  # If set, the step moves before this one. The amount is the operand position in each.
    outputs: Callable[[Array, Any], Array] | None = None  # If set, it changes each output.

    @property
    def key(self) -> Hashable:
        """Returns a key that identifies this change regardless of the sizes and constants in its text."""
        return re.sub(r"over \d+ terms|constant \S+", "", self.text), self.site, self.occurrence, self.source

    def describe(self, amount: Any) -> str:
        which = f"in call {self.occurrence} of " if self.occurrence else "at "
        return self.text.format(amount) + (f", {which}{self.site.place}" if self.site else "")


class Changed(Run):
    """A run of the reference with one change. `products` caches the matrix products that read only inputs."""

    def __init__(self, trace: Trace, change: Change, amount: Any, products: Mapping[Hashable, Array]) -> None:
        super().__init__(trace)
        self.change, self.amount, self.products = change, amount, products
        self.remembered: Any = None
        self.postponed: Step | None = None

    def results(self) -> list[Array]:
        alter = self.change.outputs
        return [alter(each, self.amount) if alter else each for each in super().results()]

    def given(self, values: Array, name: str) -> Array:
        if name not in self.change.inputs:
            return values
        changed = self.change.inputs[name](values, self.amount)
        return np.array(np.broadcast_to(changed, values.shape), values.dtype, order="C")

    def evaluate(self, step: Step) -> Any:
        change, found = self.change, None
        if step.site == change.source:
            self.remembered = arrays_of(step)[0]
        if step.site == change.after:
            copies = [x.copy() if isinstance(x, np.ndarray) else x for x in step.operands]
            self.postponed = replace(step, operands=copies)
        if change.site in (None, step.site) and change.occurrence in (None, self.occurrences[step.site]):
            if first_step := self.postponed:
                at, other = self.amount
                early = np.asarray(step.result(step.with_operand(at, first_step.operands[other])))
                return np.array(first_step.result(first_step.with_operand(other, early)), order="C")
            if change.source:
                first = next(at for at, each in enumerate(step.operands) if isinstance(each, np.ndarray))
                step.operands = step.with_operand(first, self.remembered)
            found = change.alter(step, self.amount)
        if found is None:
            known = self.products.get(step.key) if step.reads_only_inputs else None
            return step.result() if known is None else known.copy()
        return np.array(found, order="C") if isinstance(found, np.ndarray | np.generic) else found


def arrays_of(step: Step) -> list[Array]:
    listed = (each if isinstance(each, list | tuple) else [each] for each in step.operands)
    return [x for each in listed for x in each if isinstance(x, np.ndarray)]


def term_count(step: Step) -> int:
    x = step.operands[0]
    return int(x.shape[-1]) if step.role is Role.PRODUCT else math.prod(x.shape[axis] for axis in step.axes)


def as_rows(step: Step, values: Array | None = None) -> Array:
    """Returns the step's first operand, or `values` of the same shape, with the step's axes merged and last."""
    x, count = step.operands[0] if values is None else values, len(step.axes)
    moved = np.moveaxis(x, step.axes, range(x.ndim - count, x.ndim))
    return np.asarray(moved.reshape(*moved.shape[: x.ndim - count], -1))


def from_rows(step: Step, rows: Array) -> Array:
    """Returns `rows` in the shape of the step's first operand. It is the inverse of `as_rows`."""
    x, count = step.operands[0], len(step.axes)
    last = range(x.ndim - count, x.ndim)
    return np.ascontiguousarray(np.moveaxis(rows.reshape(np.moveaxis(x, step.axes, last).shape), last, step.axes))
