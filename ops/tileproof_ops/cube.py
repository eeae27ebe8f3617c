"""Matrix products, and rotary embedding."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

import tileproof as tp
from tileproof import tl
from tileproof_ops.shared import RAGGED, TILED, one_shape, torch_function

_CUBE_TILED: dict[str, Any] = {"view": (32, 64), "tile": (16, 32, 32)}


def _matrix_shape(name: str, x: Any, layout: str, transposed: bool) -> tp.Shape:
    """Returns the shape of the operand as plain matrices, after its layout and any transposition are undone.

    In the NZ layout a matrix is [columns / c, rows / 16, 16, c], where c elements are 32 bytes. As in torch, a vector
    is a row if it is `a`, and a column if it is `b`.
    """
    shape = tuple(x.shape)
    if layout == "nz":
        if len(shape) < 4 or shape[-2:] != (16, 32 // x.dtype.size):
            raise tp.BadInput(f"{name} has shape {shape}, but NZ layout needs (..., n, m, 16, {32 // x.dtype.size})")
        shape = (*shape[:-4], shape[-3] * 16, shape[-4] * shape[-1])
    if len(shape) < 1 + transposed:
        needed = "2 dimensions to be transposed" if transposed else "1 dimension"
        raise tp.BadInput(f"{name} has shape {shape}, but needs at least {needed}")
    if len(shape) == 1:
        return (1, *shape) if name == "a" else (*shape, 1)
    return (*shape[:-2], shape[-1], shape[-2]) if transposed else shape


def _product_type(a: tp.TensorType, b: tp.TensorType, bias: Any, scale: Any, **how: Any) -> tp.TensorType:
    left = _matrix_shape("a", a, how["a_layout"], how["transpose_a"])
    right = _matrix_shape("b", b, how["b_layout"], how["transpose_b"])
    if left[-1] != right[-2]:
        raise tp.BadInput(f"needs matrices of MxK and KxN, but K is {left[-1]} in a and {right[-2]} in b")
    batches = tp.broadcast(tp.TensorType(left[:-2], a.dtype), tp.TensorType(right[:-2], a.dtype)).shape
    floats = tp.FP32 if how["wide"] else a.dtype
    sizes = [size for size, x in ((left[-2], a), (right[-1], b)) if x.ndim > 1]
    result = tp.TensorType((*batches, *sizes), floats if a.dtype.is_float else tp.FP16 if scale else tp.INT32)
    if how["wide"] and not a.dtype.is_float:
        raise tp.BadInput(f"wide is set and a is {a.dtype}, but wide is allowed only for floats")
    if scale and a.dtype.is_float:
        raise tp.BadInput(f"scale is given and a is {a.dtype}, but scale is allowed only for int8")
    if bias and bias.dtype not in ((a.dtype, tp.FP32) if a.dtype.is_float else (tp.INT32,)):
        raise tp.BadInput(
            f"bias is {bias.dtype}, but must be {'fp32 or the dtype of a' if a.dtype.is_float else 'int32'}"
        )
    if tp.broadcast(result, bias, scale).shape != result.shape:
        raise tp.BadInput(f"bias and scale must broadcast to the output's shape, {result.shape}")
    return result


def _from_nz(x: Any, move: Any) -> Any:
    *batches, across, down, height, width = x.shape
    at = len(batches)
    return move(x, (*range(at), at + 1, at + 2, at, at + 3)).reshape((*batches, down * height, across * width))


def _factors(a: Any, b: Any, bias: Any, scale: Any, move: Any = np.transpose, **how: Any) -> tuple[Any, Any, Any]:
    """Returns (a, b, bias), with the NZ layout and any transposition undone. It takes numpy arrays or torch tensors."""
    a, b = (_from_nz(x, move) if how[f"{side}_layout"] == "nz" else x for x, side in ((a, "a"), (b, "b")))
    return a.swapaxes(-1, -2) if how["transpose_a"] else a, b.swapaxes(-1, -2) if how["transpose_b"] else b, bias


def _matmul(a: tp.Array, b: tp.Array, bias: Any, scale: Any, **how: Any) -> Any:
    # fp64 holds every sum of int8 products exactly.
    left, right, _ = _factors(a.astype(np.float64, copy=False), b.astype(np.float64, copy=False), bias, scale, **how)
    product = left @ right if a.dtype.kind == "f" else (left @ right).astype(np.int64).astype(np.int32)
    product = product if bias is None else product + bias
    return product if scale is None else product * scale


def _with_unit_axis(x: Any, after: int) -> Any:
    """Returns the tensor, if there is one, with an axis of size 1 before its last `after` axes."""
    at = x and max(x.ndim - after, 0)
    return x and x.reshape((*x.shape[:at], 1, *x.shape[at:]))


def _matmul_kernel(a: tl.Tensor, b: tl.Tensor, bias: Any, scale: Any, **how: Any) -> tl.Tensor:
    result = _product_type(a, b, bias, scale, **how).dtype
    # A vector becomes a matrix, and the bias and the scale gain the axis that the product does.
    if b.ndim == 1:
        b, bias, scale = (_with_unit_axis(x, 0) for x in (b, bias, scale))
    if a.ndim == 1:
        a, bias, scale = (_with_unit_axis(x, 1) for x in (a, bias, scale))
    with tl.automatic_tiling():
        left, right = (
            _from_nz(x, tl.transpose) if how[f"{side}_layout"] == "nz" else x for x, side in ((a, "a"), (b, "b"))
        )

    def epilogue(product: tl.Tile, *rest: tl.Tile) -> tl.Tile:
        product = product + rest[0].to(product.dtype) if bias else product
        return (product.to(tp.FP32) * rest[-1] if scale else product).to(result)

    return tl.contraction(
        left, right, epilogue, *filter(None, (bias, scale)), transposed=(how["transpose_a"], how["transpose_b"])
    )


def _torch_matmul(a: Any, b: Any, bias: Any, scale: Any, **how: Any) -> Any:
    left, right, _ = _factors(a, b, bias, scale, lambda x, order: x.permute(order), **how)
    if a.is_floating_point():
        # In 16 bits, the product would be rounded before the bias is added.
        if how["wide"]:
            return left.float() @ right.float() + (0 if bias is None else bias)
        return left @ right if bias is None else (left.float() @ right.float() + bias).to(a.dtype)
    product = left.int() @ right.int() + (0 if bias is None else bias)
    return product if scale is None else (product * scale).half()


def _shapes(shape: tp.Shape, transpose_a: bool = False, transpose_b: bool = False) -> list[tp.Shape]:
    """Returns the shapes of the two matrices for `--shape MxKxN`."""
    if len(shape) != 3:
        raise tp.BadInput(f"matmul: the shape is {shape}, but must be MxKxN, or both matrices as MxK,KxN")
    m, k, n = shape
    return [(k, m) if transpose_a else (m, k), (n, k) if transpose_b else (k, n)]


def _samples(dtype: tp.DType) -> Iterator[tp.Sample]:
    tiled, data, ragged = _CUBE_TILED, tp.data, _shapes((37, 100, 70))
    for values in (None, data.WHOLE, data.RARE):
        yield tp.sample(*ragged, data=values, smoke=True, **tiled)
    yield tp.sample(*ragged, data=[data.SUBNORMAL if dtype.is_float else None, None])
    yield tp.sample(*ragged, view=(20, 50), tile=(16, 64, 32))
    for sizes in itertools.product((1, 15, 17), (1, 31, 32, 33), (1, 33)):
        yield tp.sample(*_shapes(sizes), **tiled)
    for sizes in ((16, 32, 32), (0, 5, 3), (3, 0, 5), (3, 5, 0), (130, 257, 131)):
        yield tp.sample(*_shapes(sizes), smoke=sizes[1] == 0)
    for values in (data.POSITIVE, data.WHOLE, data.CONSTANT, data.NARROW, data.SORTED, data.ALTERNATING):
        yield tp.sample(*_shapes((9, 4099, 17)), data=values)
    for left, right in (((3,), (3,)), ((3,), ()), ((2, 1), (3,)), ((2, 3), (2, 3))):
        yield tp.sample((*left, 37, 50), (*right, 50, 70), **tiled)
    yield tp.sample((100, 37), (100, 70), transpose_a=True, view=(32, 64), tile=(32, 32, 32))
    yield tp.sample((2, 37, 100), (70, 100), transpose_b=True, **tiled)
    yield tp.sample((37, 96), (2, 6, 16, 32 // dtype.size), b_layout="nz", **tiled)
    yield tp.sample((dtype.size * 3, 3, 16, 32 // dtype.size), (96, 70), a_layout="nz", **tiled)
    bias = tp.TensorType((70,), dtype if dtype.is_float else tp.INT32)
    yield tp.sample(*ragged, bias, smoke=True, **tiled)
    if dtype.bits == 16:
        yield tp.sample(*ragged, wide=True, **tiled)
    if not dtype.is_float:
        yield tp.sample(*ragged, bias, (70,), smoke=True, **tiled)
        yield tp.sample(*ragged, None, (), **tiled)
        yield tp.sample(*ragged, tp.TensorType((37, 70), tp.INT32), data=[None, None, data.SPECIAL], **tiled)
        yield tp.sample(*ragged, None, (37, 70), data=[None, None, data.WIDE], **tiled)
        yield tp.sample(*ragged, None, (37, 70), data=[None, None, data.SPECIAL], **tiled)
    for a, b in (((100,), (100, 70)), ((37, 100), (100,)), ((100,), (3, 100, 70)), ((3, 37, 100), (100,))):
        each = (*a[:-1], *b[:-2], *b[1:][-1:])
        yield tp.sample(a, b, tp.TensorType(each, bias.dtype), None if dtype.is_float else each[-1:], **tiled)
    yield tp.sample((100,), (70, 100), transpose_b=True, **tiled)
    for values in (None, data.CONSTANT):
        yield tp.sample((4099,), (4099,), data=values)


_BIAS = tp.data.Data(
    "", lambda request: request.uniform(*((-4, 4) if request.tensor.dtype.is_float else (-9999, 9999)))
)
matmul = tp.Spec(
    name="matmul",
    operands=[
        tp.Operand("a"),
        tp.Operand("b"),
        tp.Operand("bias", dtypes=(*tp.FLOATS, tp.INT32), data=_BIAS, optional=True),
        tp.Operand("scale", dtypes=(tp.FP32,), domain=(0.001, 0.01), optional=True),
    ],
    dtypes=(*tp.FLOATS, tp.INT8),
    attributes={
        **{f"transpose_{side}": tp.attributes.flag() for side in "ab"},
        **{f"{side}_layout": tp.attributes.choice("nd", "nz") for side in "ab"},
        "wide": tp.attributes.flag(),
    },
    output=_product_type,
    reference=_matmul,
    budget=tp.budgets.Matmul(_factors),
    kernel=_matmul_kernel,
    torch=_torch_matmul,
    shapes_for=_shapes,
    samples=_samples,
)


def _rotated_type(x: tp.TensorType, cos: tp.TensorType, sin: tp.TensorType, interleaved: bool) -> tp.TensorType:
    if not x.ndim or x.shape[-1] % 2 or tp.broadcast(x, cos, sin).shape != x.shape:
        raise tp.BadInput(
            f"x, cos and sin have shapes {x.shape}, {cos.shape} and {sin.shape}, but x needs a last axis of even size, "
            "and cos and sin must broadcast to x"
        )
    return x


def _turned(x: Any, interleaved: bool, join: Any) -> Any:
    """Returns `x` with each pair (a, b) as (-b, a). Pairs are neighbours if `interleaved`, else half a row apart."""
    half = x.shape[-1] // 2
    if interleaved:
        return join([-x[..., 1::2, None], x[..., ::2, None]], -1).reshape(x.shape)
    return join([-x[..., half:], x[..., :half]], -1)


def _rope_error(r: tp.budgets.Rounding, x: tp.Array, cos: tp.Array, sin: tp.Array, interleaved: bool) -> Any:
    """Returns the error allowed in rope. Each product may be rounded to the output's dtype, as Hugging Face does."""
    products = x * cos, _turned(x, interleaved, np.concatenate) * sin
    error = 2 * r.u * sum(map(np.abs, products))
    if r.output.holds(r.compute):
        return error
    lost = sum(np.abs(tp.convert(tp.convert(each, r.output), tp.FP64) - each) for each in products)
    # Propagated already allows one ULP for these roundings, so only the excess is added.
    beyond = np.where(np.isfinite(lost), np.fmax(lost - tp.ulp(r.g, r.output), 0), 0)
    overflows = r.measured and np.any(
        [np.isfinite(each) & np.isinf(tp.convert(each, r.output)) for each in products], axis=0
    )
    return tp.budgets.Bound(error + beyond, overflows)


def _rope_kernel(x: tl.Tensor, cos: tl.Tensor, sin: tl.Tensor, interleaved: bool) -> Any:
    at = np.arange(x.shape[-1])
    partner = at ^ 1 if interleaved else np.roll(at, len(at) // 2)
    signs = tl.constant("signs", np.sign(at - partner).astype(np.int32))

    def body(*tiles: tl.Tile) -> tl.Tile:
        value, other, cosine, sine, sign = (tile.to(tp.FP32) for tile in tiles)
        return (value * cosine + other * sign * sine).to(x.dtype)

    return tl.map(body, x, tl.move(x, [*[None] * (x.ndim - 1), partner]), cos, sin, signs)


def _rope_samples(dtype: tp.DType) -> Iterator[tp.Sample]:
    for shape, options in one_shape(1):
        even = (*shape[:-1], shape[-1] + shape[-1] % 2)
        yield tp.sample(even, even[-2:], even[-2:], **{**options, "data": [options.get("data"), None, None]})
    yield tp.sample(RAGGED, (100,), (100,), interleaved=True, **TILED)
    yield tp.sample(RAGGED, (100,), (100,), data=[tp.data.SUBNORMAL, None, None])


rope = tp.Spec(
    name="rope",
    operands=[tp.Operand("x"), tp.Operand("cos", domain=(-1, 1)), tp.Operand("sin", domain=(-1, 1))],
    attributes={"interleaved": tp.attributes.flag()},
    output=_rotated_type,
    reference=lambda x, cos, sin, interleaved: x * cos + _turned(x, interleaved, np.concatenate) * sin,
    budget=tp.budgets.Propagated(_rope_error),
    kernel=_rope_kernel,
    batch_axes=lambda x, cos, sin, interleaved: x.ndim - 1,
    torch=lambda x, cos, sin, interleaved: (
        x.float() * cos + _turned(x.float(), interleaved, torch_function("cat")) * sin
    ).to(x.dtype),
    any_data=False,
    samples=_rope_samples,
)
