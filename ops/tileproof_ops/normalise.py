from collections.abc import Iterator
from typing import Any

import numpy as np

import tileproof as tp
from tileproof import tl


def _softmax(x: tp.Array, axis: tuple[int, ...]) -> Any:
    weights = np.exp(x - x.max(axis, keepdims=True, initial=-np.inf))
    return weights / weights.sum(axis, keepdims=True)


def _softmax_body(x: tl.Tile) -> tl.Tile:
    wide = x.to(tp.FP32)
    weights = tl.exp(wide - tl.max(wide))
    return (weights / tl.sum(weights)).to(x.dtype)


def _torch_softmax(x: Any, axis: tuple[int, ...]) -> Any:
    if len(axis) == 1:
        return x.softmax(axis[0])
    # torch's takes one axis, so several are brought to the end and merged.
    last = tuple(range(x.ndim - len(axis), x.ndim))
    moved = x.movedim(axis, last)
    return moved[..., None].flatten(x.ndim - len(axis)).softmax(-1).reshape(moved.shape).movedim(last, axis)


def _samples(kind: tp.DType) -> Iterator[tp.Sample]:
    yield from tp.suites.rows(kind)
    ragged, tiled = tp.suites.RAGGED, tp.suites.TILED
    masked = tp.data.Data("masked", lambda request: tp.data.planted(request, np.array([-np.inf]), 3))
    yield tp.sample(ragged, data=masked, smoke=True, **tiled)
    yield tp.sample(ragged, data=tp.data.between(-100, 100), **tiled)
    yield tp.sample(ragged, data=tp.data.between(1000, 1010), **tiled)


softmax = tp.Spec(
    name="softmax",
    operands=[tp.Operand("x")],
    attributes={"axis": tp.attributes.axes(-1)},
    reference=_softmax,
    budget=tp.budgets.Softmax(),
    kernel=lambda x, axis: tl.rows(_softmax_body, x, axis=axis),
    torch=_torch_softmax,
    batch_axes=lambda x, axis: min(axis, default=0),
    samples=_samples,
    equivalent_faults={"saturation in place of infinity": "no result is above 1"},
)
