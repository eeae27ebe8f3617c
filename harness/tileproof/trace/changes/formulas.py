"""Changes that leave a step out, or replace it with another function."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from tileproof.scalars.dtypes import Array
from tileproof.scalars.tensors import import_torch
from tileproof.trace.changes.change import Change, arrays_of
from tileproof.trace.changes.constants import constant_of, is_eps
from tileproof.trace.changes.masks import is_mask
from tileproof.trace.steps import Role, Site, Step, is_float_array

Table: TypeAlias = dict[str, Callable[[Array], Any]]


def _sigmoid(x: Array) -> Any:
    return 1 / (1 + np.exp(-x))


def _gelu(x: Array) -> Any:
    if x.size < 100:  # `written_out` tests small samples, and should not import torch for that.
        return x / 2 * np.vectorize(math.erfc)(-x / math.sqrt(2))
    return import_torch().nn.functional.gelu(import_torch().from_numpy(np.ascontiguousarray(x))).numpy()


_ACTIVATIONS: Table = {
    "gelu with erf": _gelu,
    "gelu with tanh": lambda x: x * _sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)),
    "x * sigmoid(1.702 x)": lambda x: x * _sigmoid(1.702 * x),
    "silu": lambda x: x * _sigmoid(x),
    "relu": lambda x: np.maximum(x, 0),
    "sigmoid": _sigmoid,
    "tanh": np.tanh,
}
_ROUNDINGS: Table = {
    "towards zero": np.trunc,
    "down": np.floor,
    "up": np.ceil,
    "to nearest, with ties away from zero": lambda x: np.trunc(x + np.copysign(0.5, x)),
    "to nearest, with ties upwards": lambda x: np.floor(x + 0.5),
    "to nearest even": np.rint,
    "by adding 0.5 and truncating towards zero": lambda x: np.trunc(x + 0.5),
}
_SIBLINGS: dict[str, Table] = {
    **dict.fromkeys(("gelu", "silu", "relu", "sigmoid", "tanh"), _ACTIVATIONS),
    "exp": {"exp2": np.exp2, "1 + x": lambda x: 1 + x},
    "exp2": {"exp": np.exp},
    "log": {"log2": np.log2},
    "log1p": {"log2(1 + x)": lambda x: np.log2(1 + x)},
    "rsqrt": {"sqrt": np.sqrt, "1 / x": np.reciprocal},
    "sin": {"cos": np.cos},
    "cos": {"sin": np.sin},
    "_softmax": {"sigmoid": _sigmoid},
}


def others(step: Step, result: Array) -> Iterator[Change]:
    def change(text: str, alter: Callable[[Step, Any], Any], amounts: tuple[Any, ...] = (None,)) -> Change:
        return Change("other function", text, step.site, alter, amounts)

    name, arrays = step.name, arrays_of(step)
    if not is_float_array(arrays[0]):
        return
    if table := _SIBLINGS.get(name):
        yield change(f"it computes {{}} in place of {name.strip('_')}", partial(_from_table, table), (*table,))
    if name in ("round", "trunc", "floor") and result.dtype.kind != "b":
        yield Change("rounding mode", "it rounds {}", step.site, _rounded_otherwise, (*_ROUNDINGS,))
    if name in ("add", "sub") and len(arrays) == 2 and not constant_of(step):
        yield change(f"the second operand of {name} has the wrong sign", _negated)
    if name in ("mul", "sin", "neg") and not constant_of(step):
        yield change(f"the result of {name} has the wrong sign", lambda step, _: -step.result())
    if step.role is Role.SCAN:
        yield change("the scan is exclusive instead of inclusive", lambda step, _: step.result() - step.operands[0])
    if name in ("sum", "mean") and step.axes:
        yield change("it takes the {} of the terms", _other_reduction, ("mean" if name == "sum" else "sum", "max"))
    if name in ("cat", "stack") and len(arrays) == 2 and arrays[0].shape == arrays[1].shape:
        text = f"the two parts of {name} are swapped"
        yield change(text, lambda step, _: step.result(step.with_operand(0, step.operands[0][::-1])))


def written_out(step: Step, result: Array, recent: Sequence[tuple[Site, Array]]) -> Iterator[Change]:
    """Yields changes that replace or omit an activation, if the `recent` steps together compute one."""
    if step.name not in ("mul", "div") or not is_float_array(result) or result.size < 8:
        return
    some = slice(0, None, -(-result.size // 64))
    for site, x in recent:
        if x.shape == result.shape and site != step.site and x.flat[some].min() < 0:
            for name, function in _ACTIVATIONS.items():
                if np.allclose(function(x.flat[some]), result.flat[some], rtol=1e-6, atol=0):
                    text, alter = f"it computes {{}} in place of {name}", partial(_from_table, _ACTIVATIONS)
                    yield Change("other function", text, step.site, alter, (*_ACTIVATIONS,), source=site)
                    text = f"{name} is left out"
                    yield Change("missing step", text, step.site, lambda step, _: step.operands[0], source=site)
                    return


def too_early(step: Step, recent: Sequence[tuple[Site, Array]]) -> Iterator[Change]:
    """Yields changes in which the step reads an earlier value, as if some `recent` steps had not run yet."""
    x = step.operands[0]
    if is_float_array(x) and (step.axes or step.role is Role.PRODUCT or step.name in ("abs", "mul")):
        earlier = {
            id(each): site for site, each in recent if each.shape == x.shape and not np.may_share_memory(each, x)
        }
        for site in list(earlier.values())[-3:]:
            text = f"{step.name.strip('_')} reads a value from before {site.name.strip('_')} in line {site.line}"
            yield Change("wrong order", text, step.site, lambda step, _: step.result(), source=site)


def missing(step: Step, result: Array) -> Iterator[Change]:
    name = step.name.strip("_")
    roles = (Role.ARITHMETIC, Role.FUNCTION, Role.CLAMP, Role.SOFTMAX)
    if (step.role not in roles and name not in ("neg", "abs")) or not is_float_array(result):
        return
    if is_eps(step) or (constant_of(step) and name in ("mul", "div", "pow")) or any(map(is_mask, step.operands)):
        return  # Other changes cover those.
    arrays = [at for at, x in enumerate(step.operands[:2]) if isinstance(x, np.ndarray)]
    for at in arrays if name in ("add", "mul") else arrays[:1]:
        if step.operands[at].shape == result.shape:
            kept = f", with only its {('first', 'second')[at]} operand kept" if len(arrays) == 2 else ""
            yield Change("missing step", f"{name} is left out{kept}", step.site, _skipped, (at,))


def _skipped(step: Step, at: int) -> Any:
    return step.operands[at] * 1.0


def _from_table(table: Table, step: Step, name: str) -> Any:
    return table[name](step.operands[0])


def _rounded_otherwise(step: Step, way: str) -> Any:
    return step.result(step.with_operand(0, np.asarray(_ROUNDINGS[way](step.operands[0]))))


def _negated(step: Step, _: None) -> Any:
    return step.result(step.with_operand(1, np.asarray(-step.operands[1])))


def _other_reduction(step: Step, name: str) -> Any:
    terms = step.operands[0]
    return getattr(terms, name)(step.axes).reshape(step.result().shape) if terms.size else None
