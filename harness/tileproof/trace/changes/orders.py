"""Changes to the order of two steps, and to which parts of an intermediate tensor a step reads."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from tileproof.scalars.dtypes import Array
from tileproof.trace.changes.change import Change
from tileproof.trace.steps import Role, Step, is_float_array

_ELEMENTWISE = (Role.ARITHMETIC, Role.FUNCTION, Role.CLAMP)
_GATHERS = ("index", "index_select", "gather", "embedding")


def exchanged(step: Step, before: Step | None, made: Any) -> Iterator[Change]:
    """Yields changes that swap an elementwise step with the step `before` it, whose result is `made`."""
    if before and step.role in _ELEMENTWISE and before.role in _ELEMENTWISE and step.name != before.name:
        for at, operand in enumerate(step.operands[:2]):
            if is_float_array(operand) and is_float_array(made) and np.may_share_memory(operand, made):
                carried = tuple(n for n, x in enumerate(before.operands[:2]) if np.shape(x) == made.shape)
                text = f"{step.name} is done before {before.name} in line {before.site.line}, and not after it"
                yield Change("wrong order", text, step.site, amounts=tuple((at, n) for n in carried), after=before.site)


def parts(step: Step, result: Array) -> Iterator[Change]:
    name = step.name.strip("_")
    if not is_float_array(result) or not result.ndim:
        return
    if step.role is Role.PRODUCT and result.shape[-1] % 2 == 0:
        yield Change("wrong order", "the two halves of the product's columns are swapped", step.site, _halves_swapped)
    if name in ("mean", "amax", "var") and step.axes and result.size > 1:
        axes = tuple(at for at, size in enumerate(result.shape) if size > 1)
        text = f"a single {name} is shared by all positions along axis {{}}"
        yield Change("wrong index", text, step.site, _one_statistic, (*axes[::-1], axes) if len(axes) > 1 else axes)
    if name in _GATHERS and not step.reads_only_inputs:
        yield Change("wrong index", f"the indices of {name} are off by {{}}", step.site, _moved_indices, (1, -1))
    if step.role in (Role.SELECTION, Role.MOVE) and name not in ("clone", "cat") and 1 < result.shape[-1] <= 16:
        text = f"the values from {name} are divided by their sum"
        yield Change("other function", text, step.site, partial(_of_values, lambda x: x / x.sum(-1, keepdims=True)))
        text = f"the values from {name} come in the reverse order"
        yield Change("wrong order", text, step.site, partial(_of_values, lambda x: x[..., ::-1].copy()))


def _halves_swapped(step: Step, _: None) -> Any:
    result = step.result()
    return np.roll(result, result.shape[-1] // 2, -1)


def _one_statistic(step: Step, axis: int | tuple[int, ...]) -> Any:
    result = step.result()
    return np.broadcast_to((result.max if step.name == "amax" else result.mean)(axis, keepdims=True), result.shape)


def _moved_indices(step: Step, by: int) -> Any:
    def moved(x: Any) -> Any:
        if isinstance(x, list | tuple):
            return type(x)(map(moved, x))
        return (x + by).clip(0, x.max()) if isinstance(x, np.ndarray) and x.dtype.kind == "i" and x.ndim else x

    return step.result([step.operands[0], *map(moved, step.operands[1:])])


def _of_values(function: Any, step: Step, _: None) -> Any:
    result = step.result()
    return (function(result[0]), *result[1:]) if isinstance(result, tuple | list) else function(result)
