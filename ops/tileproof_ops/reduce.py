"""Reductions, scans and sorts."""

import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any

import numpy as np

import tileproof as tp
from tileproof import tl
from tileproof_ops.move import gather_along
from tileproof_ops.shared import EXACT, RAGGED, TILED, positions

Axes = tuple[int, ...]
Rounding = tp.budgets.Rounding


def count(x: Any, axis: Axes) -> int:
    return math.prod(x.shape[at] for at in axis)


def axes_before(*_: Any, axis: Axes, **__: Any) -> int:
    return min(axis, default=0)


def _reduced(x: tp.TensorType, axis: Axes, keepdims: bool, **_: Any) -> tp.TensorType:
    shape = tuple(1 if at in axis else size for at, size in enumerate(x.shape) if keepdims or at not in axis)
    return tp.TensorType(shape, x.dtype)


def _samples(dtype: tp.DType, several_axes: bool = True, **attributes: Any) -> Iterator[tp.Sample]:
    yield from tp.suites.rows(dtype, several_axes, **attributes)
    yield tp.sample(RAGGED, **TILED, **attributes)
    yield tp.sample((3, 9, 33), axis=1, keepdims=True, **attributes)


def _reduction(name: str, body: Callable[..., tl.Tile], torch: Callable[..., Any], **fields: Any) -> tp.Spec:
    """Returns the spec of a reduction. `body` takes a tile and the length of a row, and returns the reduced tile."""

    def kernel(x: tl.Tensor, axis: Axes, keepdims: bool, **more: Any) -> Any:
        wide = x.dtype if fields["budget"] is EXACT else x.dtype.accumulator
        return tl.rows(lambda tile: body(tile.to(wide), count(x, axis), **more).to(x.dtype), x, axis=axis)

    def torch_form(x: Any, axis: Axes, keepdims: bool, **more: Any) -> Any:
        # torch would read an empty list of axes as all axes.
        return torch(x, axis, keepdims, **more) if axis else torch(x[..., None], (-1,), False, **more)

    attributes = {"axis": tp.attributes.axes(None), "keepdims": tp.attributes.flag(), **fields.pop("attributes", {})}
    fields = {"operands": [tp.Operand("x")], "dtypes": tp.NUMBERS, "samples": _samples, **fields}
    return tp.Spec(
        name=name,
        attributes=attributes,
        output=_reduced,
        kernel=kernel,
        torch=torch_form,
        batch_axes=axes_before,
        **fields,
    )


reduce_sum = _reduction(
    "reduce_sum",
    lambda x, n: tl.sum(x),
    lambda x, axis, keepdims: x.sum(axis, keepdims, dtype=x.dtype),
    reference=lambda x, axis, keepdims: x.sum(axis, x.dtype, keepdims=keepdims),
    budget=tp.budgets.Sum(),
)


def mean_of(x: tl.Tile, n: int) -> tl.Tile:
    return tl.sum(x) / n


def exact_mean(x: tp.Array, axis: Axes) -> Any:
    return x.sum(axis, keepdims=True) / count(x, axis)


def mean_error(r: Rounding, x: tp.Array, axis: Axes, mean: Any) -> Any:
    return r.sum(x, axis) / max(count(x, axis), 1) + 2 * r.u * np.abs(mean)


def variance_error(r: Rounding, squares: tp.Array, axis: Axes, mean: Any, of_mean: Any, variance: Any) -> Any:
    """Returns the error allowed in a variance. `squares` are the squared deviations, and `of_mean` is the mean's error.

    An error d in the mean adds d² with two passes, and up to 2·d·sigma with Welford's single pass.
    """
    drift = of_mean + 2 * r.u * np.sqrt(variance + mean * mean)
    of_sum = r.sum(squares, axis) / max(count(squares, axis), 1)
    return of_sum + drift * (drift + 2 * np.sqrt(variance)) + 6 * r.u * variance


def _bound(r: Rounding, error: Any, terms: Callable[[], tp.Array], axis: Axes) -> tp.budgets.Bound:
    """Returns a Bound of `error` in the output's shape. A recheck (`r.measured`) adds where `terms` may overflow."""
    return tp.budgets.Bound(np.reshape(error, r.g.shape), r.measured and r.overflows(terms(), axis).reshape(r.g.shape))


def _mean_error(r: Rounding, x: tp.Array, axis: Axes, keepdims: bool) -> Any:
    mean = r.g.reshape([1 if at in axis else size for at, size in enumerate(x.shape)])
    return _bound(r, mean_error(r, x, axis, mean), lambda: x, axis)


reduce_mean = _reduction(
    "reduce_mean",
    mean_of,
    lambda x, axis, keepdims: x.mean(axis, keepdims),
    dtypes=tp.FLOATS,
    reference=lambda x, axis, keepdims: x.sum(axis, keepdims=keepdims) / count(x, axis),
    budget=tp.budgets.Propagated(_mean_error),
)


def _variance_body(x: tl.Tile, n: int, correction: int) -> tl.Tile:
    centred = x - mean_of(x, n)
    return tl.sum(centred * centred) / max(n - correction, 0)


def _variance(x: tp.Array, axis: Axes, keepdims: bool, correction: int) -> Any:
    return np.square(x - exact_mean(x, axis)).sum(axis, keepdims=keepdims) / np.float64(
        max(count(x, axis) - correction, 0)
    )


def _variance_error(r: Rounding, x: tp.Array, axis: Axes, keepdims: bool, correction: int) -> Any:
    mean = exact_mean(x, axis)
    squares = np.square(x - mean)
    error = variance_error(r, squares, axis, mean, mean_error(r, x, axis, mean), exact_mean(squares, axis))
    error *= count(x, axis) / max(count(x, axis) - correction, 1)
    return _bound(r, error, lambda: 4 * np.square(x), axis)


def _torch_variance(x: Any, axis: Axes, keepdims: bool, correction: int) -> Any:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*degrees of freedom")  # Such cases are intended, and give NaN.
        return x.var(axis, keepdim=keepdims, correction=correction)


variance = _reduction(
    "variance",
    _variance_body,
    _torch_variance,
    dtypes=tp.FLOATS,
    attributes={"correction": tp.attributes.integer(0)},
    reference=_variance,
    budget=tp.budgets.Propagated(_variance_error),
    samples=lambda dtype: [
        *_samples(dtype),
        tp.sample(RAGGED, axis=1, correction=1, **TILED),
        tp.sample(RAGGED, axis=1, data=tp.data.between(0, 2.0 ** (dtype.min_exponent // 2))),
    ],
)


def _product_error(r: Rounding, x: tp.Array, axis: Axes, keepdims: bool) -> Any:
    """Returns the error allowed in a product of floats, or None for integers.

    Each multiplication rounds once. The large factors alone may overflow, or magnify an underflow of the small ones.
    """
    if x.dtype.kind != "f":
        return None
    growth = np.where(np.isfinite(x), np.maximum(np.abs(x), 1), 1).prod(axis, keepdims=keepdims)
    decay = np.where(x != 0, np.minimum(np.abs(x), 1), 1).prod(axis, keepdims=keepdims)
    underflows = decay < r.compute.smallest_normal
    error = count(x, axis) * (r.u * np.abs(r.g) + underflows * r.compute.smallest_subnormal * growth)
    overflows = (growth >= r.compute.max) | (underflows & np.isinf(x).any(axis, keepdims=keepdims))
    return tp.budgets.Bound(error, overflows, undefined=underflows & (growth >= r.compute.max))


def _product(x: tp.Array, axis: Axes, keepdims: bool) -> Any:
    plain = x.prod(axis, x.dtype, keepdims=keepdims)
    if x.dtype.kind != "f":
        return plain
    # The partial products of a long row can leave even fp64's range.
    size = np.exp2(np.log2(np.abs(x)).sum(axis, keepdims=keepdims))
    return np.where(np.isfinite(plain) & (plain != 0), plain, np.copysign(1, x).prod(axis, keepdims=keepdims) * size)


def _torch_prod(x: Any, axis: Axes, keepdims: bool) -> Any:
    wide = x.float() if x.is_floating_point() else x  # In 16 bits, torch would round every partial product.
    for at in sorted(axis, reverse=True):
        wide = wide.prod(at, keepdims, dtype=wide.dtype)
    return wide.to(x.dtype)


def _factors(request: tp.data.Request) -> tp.Array:
    """Returns random floats near 1 or -1, or random odd integers, so that a long product does not become 0."""
    if not request.tensor.dtype.is_float:
        return request.ordinary() | 1
    stream, size = request.stream, request.tensor.size
    return np.asarray(stream.uniform(0.95, 1.05, size) * (1 - 2 * stream.integers(0, 1, size)))


reduce_prod = _reduction(
    "reduce_prod",
    lambda x, n: tl.prod(x),
    _torch_prod,
    operands=[tp.Operand("x", data=tp.data.Data("", _factors))],
    reference=_product,
    budget=tp.budgets.Propagated(_product_error),
)


def _extreme(name: str, body: Any, function: np.ufunc, sign: int) -> tp.Spec:
    """Returns the spec of a max or min reduction. An empty axis gives an infinity, or the integer dtype's limit."""

    def reference(x: tp.Array, axis: Axes, keepdims: bool) -> Any:
        kind = tp.dtype(x.dtype)
        identity = -sign * np.inf if kind.is_float else kind.min if sign > 0 else kind.max
        return function.reduce(x, axis, keepdims=keepdims, initial=identity)

    def torch(x: Any, axis: Axes, keepdims: bool) -> Any:
        if not count(x, axis):
            raise tp.Unsupported("torch's amax and amin can't reduce an empty axis")
        return (x.amax if sign > 0 else x.amin)(axis, keepdims)

    return _reduction(name, lambda x, n: body(x), torch, reference=reference, budget=EXACT)


reduce_max, reduce_min = _extreme("reduce_max", tl.max, np.maximum, 1), _extreme("reduce_min", tl.min, np.minimum, -1)


def _along_one_axis(name: str, **fields: Any) -> tp.Spec:
    attributes = {"axis": tp.attributes.axis(-1), **fields.pop("attributes", {})}
    fields = {"samples": partial(tp.suites.rows, several_axes=False), "budget": tp.budgets.AnyOfEqual(), **fields}
    return tp.Spec(
        name=name,
        operands=[tp.Operand("x")],
        dtypes=tp.NUMBERS,
        attributes=attributes,
        batch_axes=axes_before,
        **fields,
    )


def _arg_extreme(name: str, extreme: Any) -> tp.Spec:
    """Returns the spec of argmax or argmin. Ties give the first position, and NaN counts as the extreme value."""

    def output(x: tp.TensorType, axis: Axes, keepdims: bool) -> tp.TensorType:
        if not count(x, axis):
            raise tp.BadInput(f"x has shape {x.shape}, but axis {axis[0]} needs at least 1 element")
        return tp.TensorType(_reduced(x, axis, keepdims).shape, tp.INT64)

    def body(x: tl.Tile, at: tl.Tile) -> tl.Tile:
        hit = (x == extreme(x)) | (x != x) if x.dtype.is_float else x == extreme(x)
        return tl.min(tl.where(hit, at, at.dtype.max))

    def kernel(x: tl.Tensor, axis: Axes, keepdims: bool, index_type: tp.DType = tp.INT64) -> Any:
        x, (along,) = (x, axis) if axis else (x.reshape((1,)), (0,))
        # PyPTO's amin takes only floats, and fp32 represents positions exactly up to 2^24.
        counter = tp.FP32 if x.shape[along] <= 2**24 else tp.INT32
        return tl.rows(lambda x, at: body(x, at.to(counter)).to(index_type), x, positions(x.shape, along), axis=[along])

    def samples(dtype: tp.DType) -> Iterator[tp.Sample]:
        for each in _samples(dtype, several_axes=False):
            shape: Any = each.operands[0]
            if not shape or shape[each.attributes.get("axis", -1)]:
                yield each

    return _along_one_axis(
        name,
        attributes={"keepdims": tp.attributes.flag()},
        output=output,
        reference=lambda x, axis, keepdims: getattr(x, name)(*axis, keepdims=keepdims),
        kernel=kernel,
        torch=lambda x, axis, keepdims: getattr(x, name)(*axis or [0], keepdims),
        samples=samples,
    )


argmax, argmin = _arg_extreme("argmax", tl.max), _arg_extreme("argmin", tl.min)


def _cumsum_error(r: Rounding, x: tp.Array, axis: Axes) -> Any:
    """Returns the error allowed in each element of a cumulative sum, or None if the result must be exact.

    Each prefix gets the same allowance as a `Sum`, capped at the worst case. In that worst case, each partial sum of a
    sequential scan rounds once, and each term of a tree scan takes part in 2·log2(n) sums.
    """
    if x.dtype.kind != "f" or not axis:
        return None
    terms = np.where(np.isfinite(x), x, 0)
    sizes = np.cumsum(np.abs(terms), axis[0])
    if np.array_equal(x, np.rint(x)) and np.isfinite(x).all() and sizes.max(initial=0) <= 1 / r.u:
        return None
    worst = r.u * (np.cumsum(np.abs(r.g), axis[0]) + 2 * math.log2(count(x, axis) + 1) * sizes)
    lengths = np.indices(x.shape, sparse=True)[axis[0]] + 1
    spread = np.sqrt(lengths * np.cumsum(np.square(terms), axis[0]))
    error = 4 * r.u * (spread + np.sqrt(np.cumsum(np.square(r.g), axis[0])))
    if r.measured:
        error = error + 4 * _running_error(terms, axis[0], r.compute)
    return tp.budgets.Bound(np.fmin(error, worst), sizes >= r.compute.max)


def _running_error(terms: tp.Array, axis: int, kind: tp.DType) -> Any:
    """Returns the largest error so far, at each position, of cumulative sums in the dtype `kind` by any block size."""
    rows = np.moveaxis(terms, axis, -1)
    length, worst = rows.shape[-1], np.zeros(rows.shape)
    for block in (2**bits for bits in range(length.bit_length())):
        totals = np.add.reduceat(rows, np.arange(0, length, block), -1)
        errors = np.abs(np.cumsum(totals.astype(kind.numpy), -1) - np.cumsum(totals, -1))
        worst = np.fmax(worst, np.fmax.accumulate(errors, -1).repeat(block, -1)[..., :length])
    return np.moveaxis(worst, -1, axis)


cumsum = _along_one_axis(
    "cumsum",
    reference=lambda x, axis: x.cumsum(*axis, dtype=x.dtype).reshape(x.shape),
    budget=tp.budgets.Propagated(_cumsum_error),
    kernel=lambda x, axis: tl.rows(lambda tile: tl.cumsum(tile.to(x.dtype.accumulator)).to(x.dtype), x, axis=axis),
    torch=lambda x, axis: x.cumsum(*axis or [0], dtype=x.dtype),
)


def _cumprod_error(r: Rounding, x: tp.Array, axis: Axes) -> Any:
    """Returns the error allowed in each element of a cumulative product.

    Each multiplication rounds once. A scan may multiply any run of neighbouring factors first, so the greatest product
    of such a run may overflow. The least may underflow, and the factors on both sides of it then magnify that error.
    """
    if not axis:
        return None
    logs = np.log2(np.where(np.isfinite(x) & (x != 0), np.abs(x), 1)).cumsum(axis[0])
    greatest, least = (
        extreme.accumulate(logs - opposite(opposite.accumulate(logs, axis[0]), 0), axis[0])
        for extreme, opposite in ((np.maximum, np.minimum), (np.minimum, np.maximum))
    )
    growth, around = np.exp2(greatest), np.exp2(np.maximum(greatest, logs - least))
    underflows = np.exp2(least) < r.compute.smallest_normal
    steps: tp.Array = np.indices(x.shape, sparse=True)[axis[0]]
    error = steps * (r.u * np.abs(r.g) + np.where(underflows, r.compute.smallest_subnormal * around, 0))
    overflows = (growth >= r.compute.max) | (underflows & np.logical_or.accumulate(np.isinf(x), axis[0]))
    return tp.budgets.Bound(error, overflows, undefined=underflows & (growth >= r.compute.max))


def _cumprod(x: tp.Array, axis: Axes) -> Any:
    if not axis:
        return x
    # The partial products of a long row can leave even fp64's range.
    plain, size = x.cumprod(axis[0]), np.exp2(np.log2(np.abs(x)).cumsum(axis[0]))
    return np.where(np.isfinite(plain) & (plain != 0), plain, np.copysign(1, x).cumprod(axis[0]) * size)


def _cumprod_kernel(x: tl.Tensor, axis: Axes) -> Any:
    """Returns the products by doubling: each step multiplies by the partial product that lies twice as far back."""
    products, length = tl.map(lambda tile: tile.to(tp.FP32), x), count(x, axis)
    for step in range(max(length - 1, 0).bit_length()):
        back = np.maximum(np.arange(length) - 2**step, -1)
        earlier = tl.move(products, [back if at in axis else None for at in range(x.ndim)], tp.Element(tp.FP32, 1))
        products = tl.map(lambda a, b: a * b, earlier, products)
    return products if x.dtype is tp.FP32 else tl.map(lambda tile: tile.to(x.dtype), products)


def _cumprod_samples(dtype: tp.DType) -> Iterator[tp.Sample]:
    for shape, options in tp.suites.shapes():
        yield tp.sample(shape, **{**options, "smoke": False})
    yield tp.sample((37, 13), axis=0, smoke=True, **TILED)
    yield tp.sample((200, 3), data=tp.data.SPECIAL, smoke=True)
    yield tp.sample((3, 5, 9, 35), axis=1, **TILED)
    yield tp.sample(RAGGED, data=tp.data.between(-10, 10), **TILED)


cumprod = tp.Spec(
    name="cumprod",
    operands=reduce_prod.operands,
    attributes=cumsum.attributes,
    reference=_cumprod,
    budget=tp.budgets.Propagated(_cumprod_error),
    kernel=_cumprod_kernel,
    torch=lambda x, axis: x.float().cumprod(*axis or [0]).to(x.dtype),
    batch_axes=axes_before,
    samples=_cumprod_samples,
)


def _order(x: tp.Array, axis: Axes, descending: bool) -> Any:
    """Returns the indices that sort `x` along `axis`. The sort is stable, and NaN counts as the greatest value."""
    if not axis:
        return np.zeros((), np.int64)
    rank = np.unique(x, return_inverse=True)[1].reshape(x.shape)
    # numpy's fastest sort is not stable, so each key holds its position in its low bits.
    bits = count(x, axis).bit_length()
    keys = (-rank if descending else rank) << bits | np.indices(x.shape, sparse=True)[axis[0]]
    return np.sort(keys, axis[0]) & (1 << bits) - 1


def _argsort_kernel(x: tl.Tensor, axis: Axes, descending: bool, index_type: tp.DType = tp.INT64) -> Any:
    return tl.rows(lambda tile: tl.argsort(tile, descending).to(index_type), x, axis=axis)


def _interpreter_missorts(x: tp.Array, axis: Axes, descending: bool) -> bool | None:
    """Returns whether PyPTO's interpreter sorts `x` wrongly, or None if that depends on the order of equal values."""
    if not axis:
        return False
    is_nan = x != x
    if not descending and (is_nan.any(axis) & ~is_nan.all(axis)).any():
        return True
    return None if (x == (-np.inf if descending else np.inf)).any() else False


argsort = _along_one_axis(
    "argsort",
    attributes={"descending": tp.attributes.flag()},
    output=lambda x, **_: tp.TensorType(x.shape, tp.INT64),
    reference=_order,
    kernel=_argsort_kernel,
    torch=lambda x, axis, descending: x.argsort(*axis or [0], descending),
    samples=lambda dtype: [
        *tp.suites.rows(dtype, False),
        tp.sample(RAGGED, descending=True, data=tp.data.SPECIAL, **TILED),
    ],
    expected_failures=[
        tp.ExpectedFailure(
            "argsort-*",
            "pypto-cpu",
            "PyPTO 0.2.0's interpreter (BitSort in calc_torch.cpp) puts NaN first in ascending order, "
            "and can take its padding for an infinite value",
            when=_interpreter_missorts,
        )
    ],
)


def _top_types(x: tp.TensorType, axis: Axes, k: int, largest: bool) -> tuple[tp.TensorType, ...]:
    if not axis:
        raise tp.BadInput("x has shape (), but needs at least 1 dimension")
    if not 0 <= k <= count(x, axis):
        raise tp.BadInput(f"k is {k}, but must be from 0 to {count(x, axis)}, the size of axis {axis[0]}")
    shape = tuple(k if at in axis else size for at, size in enumerate(x.shape))
    return tp.TensorType(shape, x.dtype), tp.TensorType(shape, tp.INT64)


def _topk(x: tp.Array, axis: Axes, k: int, largest: bool) -> Any:
    first = _order(x, axis, largest).take(np.arange(k), *axis)
    return np.take_along_axis(x, first, *axis), first


def _topk_kernel(x: tl.Tensor, axis: Axes, k: int, largest: bool, index_type: tp.DType = tp.INT64) -> Any:
    # PyPTO's interpreter sorts a tail view wrongly for later loops, if two or more axes follow the sorted one.
    merges = x.ndim - axis[0] > 2
    merged = x.reshape((*x.shape[: axis[0] + 1], math.prod(x.shape[axis[0] + 1 :]))) if merges else x
    with tl.automatic_tiling() if merges else nullcontext():
        order = tl.rows(lambda tile: tl.argsort(tile, largest), merged, axis=axis).reshape(x.shape)
    first = tl.move(order, [np.arange(k) if at in axis else None for at in range(x.ndim)])
    return gather_along(x, first, *axis), tl.map(lambda tile: tile.to(index_type), first)


def _topk_samples(dtype: tp.DType) -> Iterator[tp.Sample]:
    for each in tp.suites.rows(dtype, several_axes=False):
        shape: Any = each.operands[0]
        if shape:
            size = shape[each.attributes["axis"]]
            options = {"data": each.data, "smoke": each.smoke, **vars(each.tiling)}
            yield tp.sample(shape, k=min(-(-size // 2), 40), **each.attributes, **options)
    yield tp.sample(RAGGED, k=100, largest=False, data=tp.data.SPECIAL, **TILED)


topk = _along_one_axis(
    "topk",
    attributes={"k": tp.attributes.integer(1), "largest": tp.attributes.flag(True)},
    output=_top_types,
    reference=_topk,
    kernel=_topk_kernel,
    torch=lambda x, axis, k, largest: tuple(x.topk(k, *axis, largest)),
    samples=_topk_samples,
)
