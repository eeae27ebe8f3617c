"""Changes to which elements a step reads: its mask, its heads and its layout."""

import itertools
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from tileproof.scalars.dtypes import Array
from tileproof.trace.changes.change import Change
from tileproof.trace.steps import Role, Step, is_float_array

_MAPPINGS = ("in turn, as h % n", "in groups, as h // g", "all to the first")


def is_mask(values: Any) -> bool:
    """Returns whether `values` is a boolean mask, or an additive mask of zeros and very negative numbers."""
    if not isinstance(values, np.ndarray) or not values.ndim or not values.size:
        return False
    return bool(values.dtype == bool or (is_float_array(values) and values.max() == 0 and values.min() <= -1e4))


def masks(step: Step, result: Array) -> Iterator[Change]:
    if step.name in ("tril", "triu"):
        yield Change("mask", "the mask's diagonal is moved by {}", step.site, _moved_diagonal, _shifts(result))
        yield Change("mask", f"{step.name} masks nothing", step.site, lambda step, _: step.operands[0])
    if step.role is Role.COMPARISON and not any(map(is_float_array, step.operands)):
        text = f"the bound of the comparison {step.name} is off by {{}}"
        yield Change("mask", text, step.site, _moved_bound, (1, -1))
        yield Change("mask", f"the comparison {step.name} is always {{}}", step.site, _always, (False, True))
    for at, mask in enumerate(step.operands[:2]) if step.name in ("where", "masked_fill", "add", "mul") else ():
        if is_mask(mask):
            text = "the mask is shifted by {} along its last axis"
            yield Change("mask", text, step.site, partial(_shifted, at), _shifts(mask))
            moves = tuple(itertools.product((1, -1), (np.maximum, np.minimum)))
            yield Change("mask", "one edge of the mask is moved by {0[0]}", step.site, partial(_edge_moved, at), moves)
            fills = (False, True) if mask.dtype == bool else (0.0,)
            yield Change("mask", "the mask is ignored", step.site, partial(_filled, at), fills)


def _shifts(mask: Array) -> tuple[int, ...]:
    """Returns the likely shifts of a mask: ±1, and ± the distance between top-left and bottom-right alignment."""
    aligned = mask.shape[-1] - mask.shape[-2] if mask.ndim > 1 else 0
    return tuple(dict.fromkeys(each for each in (1, -1, aligned, -aligned) if each))


def _moved_diagonal(step: Step, by: int) -> Any:
    return step.result([step.operands[0], (step.operands[1:] or [0])[0] + by])


def _moved_bound(step: Step, by: int) -> Any:
    bound = step.operands[1] + by
    return step.result(step.with_operand(1, np.asarray(bound) if isinstance(bound, np.generic) else bound))


def _always(step: Step, value: bool) -> Any:
    return np.full_like(step.result(), value)


def _shifted(at: int, step: Step, by: int) -> Any:
    mask = step.operands[at]
    positions = np.arange(mask.shape[-1]) - by
    moved = mask[..., positions.clip(0, mask.shape[-1] - 1)]
    # Positions past the last key get the first query's last value, which continues a causal mask.
    moved[..., positions >= mask.shape[-1]] = mask[(0,) * (mask.ndim - 1)][-1]
    return step.result(step.with_operand(at, np.ascontiguousarray(moved)))


def _edge_moved(at: int, step: Step, how: tuple[int, Any]) -> Any:
    """Returns the step's result when the window of its mask grows or shrinks by one position at one end."""
    (by, combine), mask = how, step.operands[at]
    moved = np.take(mask, np.arange(mask.shape[-1]) - by, -1, mode="clip")
    return step.result(step.with_operand(at, combine(mask, moved)))


def _filled(at: int, step: Step, value: Any) -> Any:
    return step.result(step.with_operand(at, np.full_like(step.operands[at], value)))


def heads(step: Step, result: Array) -> Iterator[Change]:
    if _repeated_heads(step, result) is not None:
        for site in (None, step.site):
            yield Change("head mapping", "query heads are mapped to shared heads {}", site, _other_heads, _MAPPINGS)


def _repeated_heads(step: Step, result: Any) -> tuple[int, Array] | None:
    """Returns the axis along which the step repeats attention heads and the original heads, or else None."""
    x: Any = step.operands[0] if step.operands else None
    if not is_float_array(x) or x.ndim < 2 or not isinstance(result, np.ndarray):
        return None
    if step.name == "clone":  # torch repeats by expanding a new axis, and copying.
        axis = next((at for at in range(1, x.ndim) if x.strides[at] == 0 and min(x.shape[at - 1 : at + 1]) > 1), 0)
        return (axis - 1, np.take(x, 0, axis)) if axis else None
    if step.name in ("repeat", "repeat_interleave", "index_select", "index") and x.ndim == result.ndim:
        grown = [at for at in range(x.ndim) if result.shape[at] != x.shape[at]]
        if len(grown) == 1 and x.shape[grown[0]] > 1 and result.shape[grown[0]] % x.shape[grown[0]] == 0:
            return grown[0], x
    return None


def _other_heads(step: Step, mapping: str) -> Any:
    if step.role is not Role.MOVE or (found := _repeated_heads(step, result := step.result())) is None:
        return None
    axis, shared = found
    count, every = shared.shape[axis], np.arange(shared.shape[axis] * result.size // shared.size)
    chosen = (every % count, every * count // every.size, every * 0)[_MAPPINGS.index(mapping)]
    return np.take(shared, chosen, axis).reshape(result.shape)


def layouts(step: Step) -> Iterator[Change]:
    for at in (0, 1) if step.role is Role.PRODUCT and not step.reads_only_inputs else ():
        if min(step.operands[at].shape[-2:]) > 1:
            text = f"the {('first', 'second')[at]} operand of the product is read in the transposed layout"
            yield Change("stride", text, step.site, _transposed, (at,))


def _transposed(step: Step, at: int) -> Any:
    x = step.operands[at]
    if x.strides[-1] > x.strides[-2]:
        other = x.swapaxes(-1, -2).reshape(x.shape)
    else:
        other = x.reshape(*x.shape[:-2], x.shape[-1], x.shape[-2]).swapaxes(-1, -2)
    return step.result(step.with_operand(at, np.ascontiguousarray(other)))
