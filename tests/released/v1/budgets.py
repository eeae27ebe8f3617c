"""A user's specs, one for each way to reach the library from a reference or a budget."""

from math import floor

import numpy as np
from numpy import rint

import tileproof as tp
from tileproof import tl


class Loose(tp.budgets.Ulps):
    def slack(self, problem, expected):
        return 2 * tp.ulp(expected, problem.output)


def _rows(name, body, reference, budget, **fields):
    return tp.Spec(
        name=name,
        operands=[tp.Operand("x")],
        attributes={"axis": tp.attributes.axes(-1)},
        reference=reference,
        budget=budget,
        samples=tp.suites.rows,
        kernel=lambda x, axis: tl.rows(lambda tile: body(tile.to(tp.FP32)).to(x.dtype), x, axis=axis),
        **fields,
    )


def _total(x, axis):
    return tp.TensorType((*x.shape[:-1], 1), x.dtype)


def _shares(x):
    weights = tl.exp(x - tl.max(x))
    return weights / tl.sum(weights)


def _error(r, x, axis):
    return tp.budgets.Bound(r.sum(x, axis), r.overflows(x, axis))


automatic = tp.elementwise("own_automatic", body=lambda x: x * x, reference=lambda x: x * x)
ulps = tp.elementwise("own_ulps", body=tl.exp, reference=tp.exp, budget=tp.budgets.Ulps(3, condition=np.abs))
subclassed = tp.elementwise("own_subclassed", body=lambda x: x * x, reference=np.square, budget=Loose(1))
exact = tp.elementwise(
    "own_exact",
    body=lambda x: tl.round(x),
    reference=lambda x: tp.convert(rint(x), tp.FP64) + floor(0.5),
    budget=tp.budgets.Exact(),
)
on_torch = tp.elementwise("own_on_torch", body=lambda x: -x, reference=tp.on_torch(lambda x: x.neg()))
softmax = _rows(
    "own_softmax", _shares, lambda x, axis: tp.exp(x) / tp.exp(x).sum(axis, keepdims=True), tp.budgets.Softmax()
)
summed = _rows("own_summed", tl.sum, lambda x, axis: x.sum(axis, keepdims=True), tp.budgets.Sum(), output=_total)
propagated = _rows(
    "own_propagated", tl.sum, lambda x, axis: x.sum(axis, keepdims=True), tp.budgets.Propagated(_error), output=_total
)
