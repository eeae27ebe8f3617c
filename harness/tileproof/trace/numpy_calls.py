"""Traces a reference that is written in numpy. It computes in fp64, and every step counts as fp32."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tileproof.scalars.dtypes import FP64, Array, as_dtype
from tileproof.scalars.rounding import to_fp64, widen
from tileproof.scalars.tensors import is_tensor, to_numpy
from tileproof.trace.runs import ACTIVE, Run, flat_view
from tileproof.trace.steps import ROLES, Role, Site, Step, is_float_array, scales_by_a_constant

_TORCH_NAMES = {
    "subtract": "sub",
    "multiply": "mul",
    "divide": "div",
    "negative": "neg",
    "absolute": "abs",
    "fabs": "abs",
    "power": "pow",
    "float_power": "pow",
    "rint": "round",
    "clip": "clamp",
    "conjugate": "conj",
    "outer": "mul",
    "equal": "eq",
    "not_equal": "ne",
    "less": "lt",
    "less_equal": "le",
    "greater": "gt",
    "greater_equal": "ge",
    **{f"arc{name}": f"a{name}" for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")},
    "add.reduce": "sum",
    "add.accumulate": "cumsum",
    "add.at": "index_add",
    "add.reduceat": "index_add",
    "multiply.reduce": "prod",
    "multiply.accumulate": "cumprod",
    "maximum.reduce": "amax",
    "minimum.reduce": "amin",
    "correlate": "convolve",
    "concatenate": "cat",
    "tile": "repeat",
    "repeat": "repeat_interleave",
}
# numpy implements these with array methods and ufuncs, which are already traced.
_BUILT_FROM_STEPS = """sum mean max min amax amin prod cumsum cumprod clip round around diff average ptp nansum nanmean
    reshape ravel transpose swapaxes moveaxis squeeze expand_dims split array_split flip shape ndim size"""
_MOVES = """stack hstack vstack column_stack append take_along_axis put_along_axis broadcast_to broadcast_arrays pad
    sort partition diag diagonal atleast_1d atleast_2d copyto empty_like select choose compress delete insert unique
    argwhere flatnonzero sliding_window_view array_equal result_type shares_memory may_share_memory real imag"""
_PASSED_THROUGH, _MOVE_NAMES = set(_BUILT_FROM_STEPS.split()), set(_MOVES.split())


def run_numpy(
    reference: Callable[..., Any], run: Run, operands: Sequence[Any], attributes: Mapping[str, Any]
) -> list[Array]:
    run.inputs = [None if x is None else for_reference(x) for x in operands]
    names = map(run.trace.input_name, itertools.count())
    read = [x if x is None or not x.ndim else run.given(x, next(names)) for x in run.inputs]
    given = [run.with_untraced_error(x, is_input=True) if is_float_array(x) else x for x in read]
    returned = reference(*(None if x is None else x.view(Tracked) for x in given), **attributes)
    return [_result(run, each) for each in (returned if isinstance(returned, tuple) else (returned,))]


def for_reference(operand: Array) -> Array:
    """Returns a copy of the operand with floats in fp64, so that a reference can't change the kernel's input."""
    wide = to_fp64(operand) if as_dtype(operand.dtype).is_float else widen(operand)
    return wide.copy() if wide is operand else wide


def may_round(values: Array) -> Array:
    """Returns the values, and tells the traced budget that a kernel may round them to the case's 16-bit type."""
    run = ACTIVE.get()
    if run is None or run.trace.narrow is None or not isinstance(values, Tracked):
        return values
    rounded = np.array(values, order="C")
    run.round(rounded.reshape(-1), run.trace.narrow)
    return rounded.view(Tracked)


def _result(run: Run, value: Any) -> Array:
    if hasattr(value, "traced_values"):  # It comes from a function inside tp.on_torch.
        return np.asarray(value.traced_values())
    plain = _plain(run, value if isinstance(value, np.ndarray) or is_tensor(value) else np.asarray(value))
    return plain if isinstance(plain, np.ndarray) else to_numpy(plain)


class Tracked(np.ndarray[Any, Any]):
    """A numpy array that passes each operation on it to the active run as a step."""

    product: Site | None = None

    def __array_ufunc__(self, ufunc: Any, method: Any, *inputs: Any, **options: Any) -> Any:
        name = ufunc.__name__ if method in ("__call__", "outer") else f"{ufunc.__name__}.{method}"
        call, outs = getattr(ufunc, method), options.pop("out", None)
        if method == "at":
            call, outs = _on_a_copy(call), inputs[:1]
        written = np.asarray(options.pop("where", True) if outs and method == "__call__" else True)
        if name in _TORCH_NAMES or name in ROLES or "." not in name:
            role = ROLES.get(_TORCH_NAMES.get(name, name), Role.FUNCTION)
        else:
            role = Role.MOVE if ROLES.get(ufunc.__name__) in (Role.CLAMP, Role.MOVE) else Role.OTHER
        axes = _axes(inputs[0], options.get("axis", 0)) if method in ("reduce", "accumulate") else ()
        result = _take(name, role, call, inputs, options, axes)
        for out, values in zip(outs or (), result if isinstance(result, tuple) else (result,), strict=False):
            np.copyto(np.asarray(out), np.asarray(values), "unsafe", written)
            if isinstance(out, Tracked):
                out.product = None
        return result if not outs else outs[0] if len(outs) == 1 else outs

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        name = function.__name__
        if name in _PASSED_THROUGH:
            return super().__array_function__(function, types, args, kwargs)
        if name in ("argmax", "argmin", "argsort", "var", "std", "astype"):
            return getattr(args[0], name)(*args[1:], **kwargs)
        if name == "norm" and len(args) == 1 and not kwargs.keys() - {"axis", "keepdims"}:
            return np.sqrt((args[0] * args[0]).sum(**kwargs))
        role = Role.MOVE if name in _MOVE_NAMES else ROLES.get(_TORCH_NAMES.get(name, name), Role.OTHER)
        return _take(name, role, function, args, kwargs)

    def __getitem__(self, index: Any) -> Any:
        found = super().__getitem__(index)
        return np.asarray(found).view(Tracked) if isinstance(found, np.floating) else found

    def dot(self, other: Any) -> Any:  # type: ignore[override]
        return np.dot(self, other)

    def var(self, axis: Any = None, **options: Any) -> Any:  # type: ignore[override]
        return _take("var", Role.VARIANCE, np.var, (self, axis), options, _axes(self, axis))

    def std(self, axis: Any = None, **options: Any) -> Any:  # type: ignore[override]
        return np.sqrt(self.var(axis, **options))

    def astype(self, dtype: Any, *args: Any, **options: Any) -> Any:
        if self.dtype.kind == "f" and np.dtype(dtype) != np.float64:
            return _take("trunc", Role.JUMP, lambda x: x.astype(dtype), (self,), {})
        return super().astype(dtype, *args, **options)

    def argmax(self, axis: Any = None, *, keepdims: bool = False) -> Any:  # type: ignore[override]
        return self._extreme(np.argmax, axis, keepdims)

    def argmin(self, axis: Any = None, *, keepdims: bool = False) -> Any:  # type: ignore[override]
        return self._extreme(np.argmin, axis, keepdims)

    def argsort(self, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> Any:  # type: ignore[override]
        def order(x: Array, along: int) -> Array:
            return x.argsort(along, kind, stable=stable)

        return self._selected(order, axis, largest=False, stable=bool(stable) or kind in ("stable", "mergesort"))

    def _extreme(self, find: Any, axis: int | None, keepdims: bool) -> Any:
        found = self._selected(lambda x, along: find(x, along, keepdims=True), axis, find is np.argmax, stable=False)
        return found.reshape(np.broadcast_to(0, self.shape).max(axis, keepdims=keepdims, initial=0).shape)

    def _selected(self, find: Any, axis: int | None, largest: bool, stable: bool) -> Any:
        x, along = (self.reshape(-1), 0) if axis is None or not self.ndim else (self, axis % self.ndim)

        def call(values: Array, **_: Any) -> tuple[Array, Array]:
            indices = find(values, along)
            return np.take_along_axis(values, indices, along), indices

        options = {"largest": largest, "ordered": True, "stable": stable}
        return _take("topk", Role.SELECTION, call, (x,), options, (along,))[1]


def _take(
    name: str, role: Role, call: Any, operands: Sequence[Any], options: Mapping[str, Any], axes: tuple[int, ...] = ()
) -> Any:
    """Returns the result of one numpy operation, which the active run computes as a step."""
    run, name = ACTIVE.get(), _TORCH_NAMES.get(name, name)
    plain = [_plain(run, each) for each in operands]
    options = {key: _plain(run, each) for key, each in options.items()}
    if run is None:
        return call(*plain, **options)
    dtype = run.type_of(FP64) if any(map(_has_floats, plain)) or role is Role.FUNCTION else None
    if role is Role.PRODUCT and min(np.ndim(each) for each in plain) < 2:
        role = Role.CONTRACTION
    step = Step(name, role, lambda *given, **more: _arrays(call(*given, **more)), plain, options, dtype, axes)
    for tensor, factor in (operands, operands[::-1]) if len(operands) == 2 else ():
        if isinstance(tensor, Tracked) and tensor.product and scales_by_a_constant(name, factor):
            step.scaled_product = tensor.product
    result = run.take(step)
    if role is Role.SELECTION:
        run.used_selections.add(step.key)
    is_rounded = role in (Role.MOVE, Role.CLAMP) or step.result_held is dtype
    if dtype and is_float_array(result) and not is_rounded and result.itemsize >= 8:
        run.round(flat_view(result), dtype)
    tracked = _tracked(result)
    if role in (Role.PRODUCT, Role.CONTRACTION) and isinstance(tracked, Tracked):
        tracked.product = step.site
    return tracked


def _plain(run: Run | None, value: Any) -> Any:
    if isinstance(value, Tracked):
        return value.view(np.ndarray)
    if type(value) in (list, tuple):
        return type(value)(_plain(run, each) for each in value)
    if isinstance(value, np.floating):
        return float(value) if value.dtype == np.float64 else value
    # A plain fp64 array may be a table of constants, but it may also be the result of untraced code.
    if run and is_float_array(value) and value.dtype == np.float64 and (value.astype(np.float32) != value).any():
        run.trace.leaves_the_trace = True
        return run.with_untraced_error(value, is_input=False)
    return value


def _arrays(result: Any) -> Any:
    if type(result) is tuple:
        return tuple(map(_arrays, result))
    return np.asarray(result) if isinstance(result, np.floating) else result


def _tracked(result: Any) -> Any:
    if type(result) in (list, tuple):
        return type(result)(map(_tracked, result))
    return result.view(Tracked) if isinstance(result, np.ndarray) else result


def _has_floats(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_has_floats, value))
    return isinstance(value, float) or is_float_array(value)


def _axes(x: Any, axis: Any) -> tuple[int, ...]:
    rank = np.ndim(x)
    return tuple(range(rank)) if axis is None or not rank else tuple(int(at) % rank for at in np.atleast_1d(axis))


def _on_a_copy(in_place: Callable[..., None]) -> Callable[..., Array]:
    def call(target: Array, *rest: Any) -> Array:
        copy = target.copy()
        in_place(copy, *rest)
        return copy

    return call
