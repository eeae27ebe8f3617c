"""What a change is, and how a run makes it."""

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
    """`alter(step, amount)` gives the result of the steps at `site`, or None to leave one as it is.

    With no site it sees every step. `amounts` are those worth trying, and `text` may show the amount. If it `varies`,
    the right amount may lie between those. `inputs` gives, by name, a function of a tensor and the amount that
    replaces that tensor, and `outputs` one for each output. With a `source`, the step's first tensor is replaced by
    the one that the step at `source` read. With `after`, it is done before that step, and the amount says by which
    operand each of the two passes the value on.
    """

    cause: str
    text: str
    site: Site | None = None
    alter: Callable[[Step, Any], Any] = lambda step, amount: None
    amounts: tuple[Any, ...] = (None,)
    varies: bool = False
    occurrence: int | None = None  # Where a site is reached several times, the one time that is changed.
    inputs: Mapping[str, Callable[[Array, Any], Any]] = field(default_factory=dict)
    source: Site | None = None
    after: Site | None = None
    outputs: Callable[[Array, Any], Array] | None = None

    @property
    def key(self) -> Hashable:
        """Returns what it shares with the same change at other sizes, which its text may name."""
        return re.sub(r"over \d+ terms|than \d+|constant \S+", "", self.text), self.site, self.occurrence, self.source

    def describe(self, amount: Any) -> str:
        which = f"in use {self.occurrence} of " if self.occurrence else "at "
        return self.text.format(amount) + (f", {which}{self.site.place}" if self.site else "")


class Changed(Run):
    """`products` holds the results of the products that read only inputs, which need not be computed again."""

    def __init__(self, trace: Trace, change: Change, amount: Any, products: Mapping[Hashable, Array]) -> None:
        super().__init__(trace)
        self.change, self.amount, self.products = change, amount, products
        self.remembered: Any = None
        self.postponed: Step | None = None

    def results(self) -> list[Array]:
        after = self.change.outputs
        return [after(each, self.amount) if after else each for each in super().results()]

    def given(self, values: Array, name: str) -> Array:
        if name not in self.change.inputs:
            return values
        return np.array(
            np.broadcast_to(self.change.inputs[name](values, self.amount), values.shape), values.dtype, order="C"
        )

    def evaluate(self, step: Step) -> Any:
        change, found = self.change, None
        if step.site == change.source:
            self.remembered = arrays_of(step)[0]
        if step.site == change.after:
            self.postponed = replace(
                step, operands=[x.copy() if isinstance(x, np.ndarray) else x for x in step.operands]
            )
        if change.site in (None, step.site) and change.occurrence in (None, self.occurrences[step.site]):
            if first_step := self.postponed:
                own, other = self.amount
                early = np.asarray(step.result(step.with_operand(own, first_step.operands[other])))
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
    """Returns the first operand, or `values` of its shape, with the step's axes merged into the last."""
    x, count = step.operands[0] if values is None else values, len(step.axes)
    moved = np.moveaxis(x, step.axes, range(x.ndim - count, x.ndim))
    return np.asarray(moved.reshape(*moved.shape[: x.ndim - count], -1))


def from_rows(step: Step, rows: Array) -> Array:
    x, count = step.operands[0], len(step.axes)
    last = range(x.ndim - count, x.ndim)
    return np.ascontiguousarray(np.moveaxis(rows.reshape(np.moveaxis(x, step.axes, last).shape), last, step.axes))
