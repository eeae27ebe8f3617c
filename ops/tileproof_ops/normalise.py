"""Softmax and normalisation operators."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

import tileproof as tp
from tileproof import tl
from tileproof_ops.reduce import Axes, Rounding, axes_before, count, exact_mean, mean_error, mean_of, variance_error
from tileproof_ops.shared import (
    BOUNDED,
    NO_SUBNORMALS,
    RAGGED,
    TILED,
    half_a_subnormal,
    sizes_along,
    torch_function,
    underflow_before_scaling,
)


def _softmax(x: tp.Array, axis: Axes) -> Any:
    weights = tp.exp(x - x.max(axis, keepdims=True, initial=-np.inf))
    weights /= weights.sum(axis, keepdims=True)
    return weights


def _softmax_body(x: tl.Tile) -> tl.Tile:
    wide = x.to(tp.FP32)
    weights = tl.exp(wide - tl.max(wide))
    return (weights / tl.sum(weights)).to(x.dtype)


def _torch_along(name: str, x: Any, axis: Axes) -> Any:
    if len(axis) == 1:
        return getattr(x, name)(axis[0])
    # torch takes one axis, so several are moved to the end and merged.
    last = tuple(range(x.ndim - len(axis), x.ndim))
    moved = x.movedim(axis, last)
    return getattr(moved[..., None].flatten(x.ndim - len(axis)), name)(-1).reshape(moved.shape).movedim(last, axis)


def _samples(dtype: tp.DType) -> Iterator[tp.Sample]:
    yield from tp.suites.rows(dtype)
    masked = tp.data.Data("masked", lambda request: tp.data.planted(request, np.array([-np.inf]), 3))
    yield tp.sample(RAGGED, data=masked, smoke=True, **TILED)
    yield tp.sample(RAGGED, data=tp.data.between(-100, 100), **TILED)
    yield tp.sample(RAGGED, data=tp.data.between(1000, 1010), **TILED)


softmax = tp.Spec(
    name="softmax",
    operands=[tp.Operand("x")],
    attributes={"axis": tp.attributes.axes(-1)},
    reference=_softmax,
    budget=tp.budgets.Softmax(),
    kernel=lambda x, axis: tl.rows(_softmax_body, x, axis=axis),
    torch=partial(_torch_along, "softmax"),
    batch_axes=axes_before,
    samples=_samples,
    equivalent_faults=BOUNDED,
)


def _log_softmax(x: tp.Array, axis: Axes) -> Any:
    shifted = x - x.max(axis, keepdims=True, initial=-np.inf)
    return shifted - np.log(tp.exp(shifted).sum(axis, keepdims=True))


def _log_softmax_body(x: tl.Tile) -> tl.Tile:
    wide = x.to(tp.FP32)
    shifted = wide - tl.max(wide)
    return (shifted - tl.log(tl.sum(tl.exp(shifted)))).to(x.dtype)


def _log_softmax_error(r: Rounding, x: tp.Array, axis: Axes) -> Any:
    """Returns the error allowed in log_softmax. The logarithm turns the sum's relative error into an absolute one.

    It does not allow for x - (max + log(sum)), which loses precision when the maximum is large.
    """
    most = x.max(axis, keepdims=True, initial=-np.inf)
    weights = tp.exp(x - most)
    of_the_sum = r.sum(weights, axis) / weights.sum(axis, keepdims=True)
    return of_the_sum + r.u * (8 + 8 * np.log(count(x, axis) + 1) + 3 * np.abs(r.g))


def _shows_a_rounded_sum(x: tp.Array, axis: tp.Shape) -> bool | None:
    """Returns whether a 16-bit sum must fail, or None if it may. It shows only in results that are near zero."""
    results = _log_softmax(tp.convert(x, tp.FP64), axis)
    if (len(axis) < 2 and x.ndim - 1 not in axis) or not (np.abs(results + 1) < 1).any():
        return False
    return True if np.count_nonzero((results > -0.25) & (results < -0.01)) >= 400 else None


log_softmax = tp.Spec(
    name="log_softmax",
    operands=[tp.Operand("x")],
    attributes={"axis": tp.attributes.axes(-1)},
    reference=_log_softmax,
    budget=tp.budgets.Propagated(_log_softmax_error),
    kernel=lambda x, axis: tl.rows(_log_softmax_body, x, axis=axis),
    torch=partial(_torch_along, "log_softmax"),
    equivalent_faults={NO_SUBNORMALS: "the logarithm's own rounding is far larger than any subnormal"},
    expected_failures=[
        tp.ExpectedFailure(
            "log_softmax-??16-*",
            "torch",
            "along the last axis, torch rounds the sum of the exponentials to 16 bits: it gives -0.04581 for -0.04611",
            device="cpu",
            when=_shows_a_rounded_sum,
        )
    ],
    batch_axes=axes_before,
    samples=_samples,
)


@tp.jit
def _fill_squared_deviations(rows: tp.Array, means: tp.Array, out: tp.Array) -> None:
    for at in range(len(rows)):
        mean = means[at, 0]
        for i in range(rows.shape[1]):
            out[at, i] = (rows[at, i] - mean) ** 2


@tp.jit
def _fill_errors(rows: tp.Array, of_rows: tp.Array, scale: tp.Array, of_bias: tp.Array, out: tp.Array) -> None:
    for at in range(len(rows)):
        mean, of_deviation, of_size, floor = of_rows[at]
        for i in range(rows.shape[1]):
            x = rows[at, i]
            out[at, i] = (abs(x - mean) * of_deviation + (abs(x) * of_size if of_size else 0) + floor) * scale[
                i
            ] + of_bias[i]


def _norm(name: str, parameters: list[str], centred: bool) -> tp.Spec:
    """Returns the spec of (x - mean) / sqrt(variance + eps) * weight + bias. The mean is 0 unless `centred` is set.

    The weight and the bias have the sizes of the normalised axes.
    """

    def output(x: tp.TensorType, *given: tp.TensorType | None, axis: Axes, eps: float) -> tp.TensorType:
        wanted = tp.TensorType(tuple(x.shape[at] for at in axis), x.dtype)
        for label, each in zip(parameters, given, strict=True):
            if each is not None and each.shape != wanted.shape:
                raise tp.BadInput(f"{label} must be of shape {wanted.shape} (the normalised axes), not {each.shape}")
        return x

    def lined_up(x: Any, given: tuple[Any, ...], axis: Axes) -> list[Any]:
        """Returns [weight, bias], reshaped to broadcast against `x`. A missing one is None."""
        shape = tuple(size if at in axis else 1 for at, size in enumerate(x.shape))
        return [None if each is None else each.reshape(shape) for each in (*given, None)[:2]]

    def reference(x: tp.Array, *given: Any, axis: Axes, eps: float) -> Any:
        weight, bias = lined_up(x, given, axis)
        normal = x - exact_mean(x, axis) if centred else x.copy()
        normal /= np.sqrt(exact_mean(np.square(normal), axis) + eps)
        normal *= 1 if weight is None else weight
        normal += 0 if bias is None else bias
        return normal

    def error(r: Rounding, x: tp.Array, *given: Any, axis: Axes, eps: float) -> Any:
        """Returns the error allowed in each element. It also covers x / sigma - mean / sigma, which can cancel."""
        last, n, along = tuple(range(x.ndim - len(axis), x.ndim)), count(x, axis), (1,)
        moved = np.moveaxis(x, axis, last)
        rows = np.ascontiguousarray(moved).reshape(math.prod(moved.shape[: x.ndim - len(axis)]), n)
        mean = exact_mean(rows, along) if centred else np.zeros((len(rows), 1))
        of_mean = mean_error(r, rows, along, mean) if centred else 0
        _fill_squared_deviations(rows, mean, total := np.empty(rows.shape))
        variance = exact_mean(total, along)
        of_variance = (
            variance_error(r, total, along, mean, of_mean, variance)
            if centred
            else mean_error(r, total, along, variance)
        )
        sigma = np.sqrt(variance + eps)
        of_deviation = (of_variance / (variance + eps) + 12 * r.u) / sigma
        of_size = 4 * r.u / sigma if centred else np.zeros(sigma.shape)
        floor = (of_mean + 4 * r.u * np.abs(mean)) / sigma + r.compute.smallest_subnormal
        weight, bias = (*given, None)[:2]
        scale = np.ones(n) if weight is None else np.abs(weight).reshape(n)
        of_bias = np.zeros(n) if bias is None else 2 * r.u * np.abs(bias).reshape(n)
        _fill_errors(rows, np.hstack([mean, of_deviation, of_size, floor]), scale, of_bias, total)
        in_place = np.moveaxis(total.reshape(moved.shape), last, axis)
        # The overflow mask is needed only when suspect elements are checked again (the second look).
        return tp.budgets.Bound(in_place, undefined=r.measured and r.overflows(4 * np.square(x), axis))

    def error_if_rounded_first(r: Rounding, x: tp.Array, weight: Any, axis: Axes, eps: float) -> Any:
        """Returns the error allowed in an RMSNorm that may round before applying the weight, as Hugging Face's does."""
        bound = error(r, x, weight, axis=axis, eps=eps)
        if weight is None or r.output.holds(r.compute):
            return bound
        factor = lined_up(x, (weight,), axis)[0]
        # An infinite weight turns a value that was rounded to 0 into NaN.
        vanishes = r.measured and np.abs(reference(x, None, axis=axis, eps=eps)) < half_a_subnormal(r)
        return replace(
            bound, error=bound.error + underflow_before_scaling(r, factor), overflows=np.isinf(factor) & vanishes
        )

    def kernel(x: tl.Tensor, *given: tl.Tensor | None, axis: Axes, eps: float) -> Any:
        weight, bias = lined_up(x, given, axis)

        def body(tile: tl.Tile, *rest: tl.Tile) -> tl.Tile:
            wide, n = tile.to(tp.FP32), count(x, axis)
            deviation = wide - mean_of(wide, n) if centred else wide
            result = deviation / tl.sqrt(mean_of(deviation * deviation, n) + eps)
            result = result if weight is None else result * rest[0].to(tp.FP32)
            return (result if bias is None else result + rest[-1].to(tp.FP32)).to(x.dtype)

        return tl.rows(body, x, *filter(None, (weight, bias)), axis=axis)

    def torch(x: Any, *given: Any, axis: Axes, eps: float) -> Any:
        """Returns the norm computed with torch, which normalises only the last axes, and needs at least one."""
        last = tuple(range(x.ndim - len(axis), x.ndim))
        moved, given = x.movedim(axis, last)[..., None], tuple(g if g is None else g[..., None] for g in given)
        result = torch_function(f"nn.functional.{name}")(moved, moved.shape[x.ndim - len(axis) :], *given, eps=eps)
        return result[..., 0].movedim(last, axis)

    def samples(dtype: tp.DType) -> Iterator[tp.Sample]:
        for each in tp.suites.rows(dtype):
            shape: Any = each.operands[0]
            sizes = tuple(shape[at] for at in np.atleast_1d(each.attributes["axis"])) if shape else ()
            data = [each.data, *[None] * len(parameters)] if isinstance(each.data, tp.data.Data) else None
            yield replace(each, operands=(shape, *[sizes] * len(parameters)), data=data)
        yield tp.sample(RAGGED, eps=0.5, **TILED)
        yield tp.sample(RAGGED, (100,), data=[None, tp.data.SPECIAL], **TILED)

    return tp.Spec(
        name=name,
        operands=[tp.Operand("x"), *(tp.Operand(each, optional=True) for each in parameters)],
        attributes={"axis": tp.attributes.axes(-1), "eps": tp.attributes.number(1e-5)},
        output=output,
        reference=reference,
        budget=tp.budgets.Propagated(error if centred else error_if_rounded_first),
        kernel=kernel,
        torch=torch,
        batch_axes=lambda x, *_, axis, eps: axis[0] if axis == tuple(range(x.ndim))[-len(axis) :] and axis else 0,
        shapes_for=lambda shape, axis=-1: [shape, *[sizes_along(shape, axis)] * len(parameters)],
        any_data=False,
        samples=samples,
    )


layer_norm = _norm("layer_norm", ["weight", "bias"], centred=True)
rms_norm = _norm("rms_norm", ["weight"], centred=False)
