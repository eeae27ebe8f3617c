"""Matrix products of quantised operands: int8 on both sides, or only the weights."""

from collections.abc import Iterator
from typing import Any

import numpy as np

import tileproof as tp
from tileproof import tl
from tileproof_ops.shared import by_device

_HALVES = (tp.FP16, tp.BF16)
_TILED: dict[str, Any] = {"view": (32, 64), "tile": (16, 32, 32)}
_LONGEST_ON_NPU = 65_535
_USUAL_COLUMNS = 512
_PER_WORD = 8  # An int32 holds this many int4 values, the first in its lowest bits.
_TOP_19_BITS = 0xFFFFE000
_BIAS = tp.data.Data(
    "", lambda request: request.uniform(*((-4, 4) if request.tensor.dtype.is_float else (-9999, 9999)))
)


def _sizes(shape: tp.Shape) -> tp.Shape:
    """Returns M, K and N for `--shape MxKxN` or `--shape MxK`."""
    if len(shape) not in (2, 3):
        raise tp.BadInput(f"the shape is {shape}, but must be MxKxN, or MxK for an N of {_USUAL_COLUMNS}")
    return (*shape, _USUAL_COLUMNS)[:3]


def _check_shape(name: str, given: tp.TensorType | None, allowed: list[tp.Shape], meaning: str) -> None:
    if given and given.shape not in allowed:
        listed = " or ".join(map(str, dict.fromkeys(allowed)))
        raise tp.BadInput(f"{name} has shape {given.shape}, but must have shape {listed}: {meaning}")


def _check_sizes_on_npu(operator: str, left: Any, right: Any, columns: int) -> None:
    if not left.numel() or not right.numel() or max(left.shape[-1], columns) > _LONGEST_ON_NPU:
        raise tp.Unsupported(f"{operator} takes no empty tensor, and no K or N over {_LONGEST_ON_NPU:,}")


def _scaled_type(
    a: tp.TensorType, b: tp.TensorType, scale: Any, token_scale: Any, bias: Any, transpose_b: bool, to: tp.DType
) -> tp.TensorType:
    for name, x in (("a", a), ("b", b)):
        if x.ndim < 2:
            raise tp.BadInput(f"{name} has shape {x.shape}, but needs at least 2 dimensions")
    rows, (depth, columns) = a.shape[-2], b.shape[-2:][:: -1 if transpose_b else 1]
    if a.shape[-1] != depth:
        raise tp.BadInput(f"needs matrices of MxK and KxN, but K is {a.shape[-1]} in a and {depth} in b")
    try:
        batches = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    except ValueError:
        raise tp.BadInput(f"a and b have shapes {a.shape} and {b.shape}, whose leading axes don't broadcast") from None
    _check_shape("scale", scale, [(columns,), (1,)], "one value for each column, or one for all")
    _check_shape("token_scale", token_scale, [(rows,)], "one value for each row of a")
    in_batches = [(*batches, 1, columns)] if len(batches) == 1 else []
    _check_shape("bias", bias, [(columns,), *in_batches], "one value for each column")
    return tp.TensorType((*batches, rows, columns), to)


def _quant_matmul(
    a: tp.Array, b: tp.Array, scale: tp.Array, token_scale: Any, bias: Any, transpose_b: bool, to: tp.DType
) -> Any:
    """Returns a @ b * scale * token_scale. An int32 bias is added before the scales, and a float one after them."""
    # Plain arrays keep the product out of the trace, so it is allowed no error. fp64 holds its sums exactly.
    left, right = np.asarray(a, np.float64), np.asarray(b, np.float64)
    sums = (left @ (right.swapaxes(-1, -2) if transpose_b else right)).astype(np.int64).astype(np.int32)
    is_early = bias is not None and bias.dtype.kind == "i"
    result = (sums + bias if is_early else sums) * scale
    result = result if token_scale is None else result * token_scale[:, None]
    return result if bias is None or is_early else result + bias


def _quant_matmul_kernel(
    a: tl.Tensor, b: tl.Tensor, scale: tl.Tensor, token_scale: Any, bias: Any, transpose_b: bool, to: tp.DType
) -> tl.Tensor:
    def epilogue(sums: tl.Tile, of_columns: tl.Tile, *rest: tl.Tile) -> tl.Tile:
        sums = sums + rest[-1] if bias and bias.dtype is tp.INT32 else sums
        value = sums.to(tp.FP32) * of_columns.to(tp.FP32)
        value = value * rest[0] if token_scale else value
        return (value + rest[-1].to(tp.FP32) if bias and bias.dtype.is_float else value).to(to)

    of_rows = token_scale and token_scale.reshape((token_scale.size, 1))
    return tl.contraction(a, b, epilogue, scale, *filter(None, (of_rows, bias)), transposed=(False, transpose_b))


def _npu_quant_matmul(
    torch_npu: Any, a: Any, b: Any, scale: Any, token_scale: Any, bias: Any, transpose_b: bool, to: tp.DType
) -> Any:
    b = b.mT if transpose_b else b
    _check_sizes_on_npu("npu_quant_matmul", a, b, b.shape[-1])
    if max(a.ndim, b.ndim) > 6:
        raise tp.Unsupported("npu_quant_matmul takes at most 6 dimensions")
    bias_type = None if bias is None else tp.dtype(bias.dtype)
    if to is tp.FP16 and token_scale is None and bias_type in tp.FLOATS:
        raise tp.Unsupported("for an fp16 result, npu_quant_matmul takes a float bias only with a token_scale")
    # Widening to fp32 is exact, and gives a combination of types that the operator lists.
    scale = scale.float() if to is tp.FP16 else scale
    bias = bias.float() if bias_type in _HALVES and (to, bias_type) != (tp.BF16, tp.BF16) else bias
    return torch_npu.npu_quant_matmul(
        a, b, scale, pertoken_scale=token_scale, bias=bias, output_dtype=tp.torch_dtype(to)
    )


def _torch_quant_matmul(
    a: Any, b: Any, scale: Any, token_scale: Any, bias: Any, transpose_b: bool, to: tp.DType
) -> Any:
    # Not every device multiplies integer matrices. In fp32, a sum of up to 1,024 products of int8 is exact.
    parts = zip(a.split(1024, -1), (b.mT if transpose_b else b).split(1024, -2), strict=True)
    sums: Any = sum((left.float() @ right.float()).int() for left, right in parts)
    is_early = bias is not None and not bias.is_floating_point()
    result = (sums + bias if is_early else sums).float() * scale
    result = result if token_scale is None else result * token_scale[:, None]
    return (result if bias is None or is_early else result + bias).to(tp.torch_dtype(to))


def _draw_scale(request: tp.data.Request) -> tp.Array:
    """Returns scales. For fp16 with no token_scale they have 19 bits, since the cube unit then reads only those."""
    values = request.ordinary()
    if request.tensor.dtype is tp.FP32 and request.attributes["to"] is tp.FP16 and request.operands[3] is None:
        return (values.view(np.uint32) & _TOP_19_BITS).view(np.float32)
    return values


def _quant_matmul_shapes(shape: tp.Shape, transpose_b: bool = False) -> list[tp.Shape]:
    m, k, n = _sizes(shape)
    return [(m, k), (n, k) if transpose_b else (k, n), (n,), (m,)]


def _quant_matmul_samples(dtype: tp.DType) -> Iterator[tp.Sample]:
    data, (a, b, scale, tokens) = tp.data, _quant_matmul_shapes((37, 100, 70))
    whole, fp32, bf16 = (tp.TensorType((70,), each) for each in (tp.INT32, tp.FP32, tp.BF16))
    yield tp.sample(a, b, scale, tokens, whole, smoke=True, **_TILED)
    yield tp.sample(a, b, scale, None, whole, smoke=True, **_TILED)
    yield tp.sample(a, (70, 100), bf16, tokens, bf16, transpose_b=True, to=tp.BF16, smoke=True, **_TILED)
    yield tp.sample(a, b, scale, tokens, fp32, data=[None, None, data.SPECIAL, None, None], smoke=True, **_TILED)
    yield tp.sample(a, b, scale, tokens, data=data.WHOLE, smoke=True, **_TILED)
    yield tp.sample(a, b, scale, tokens, tp.TensorType((70,), tp.FP16), view=(20, 50), tile=(16, 64, 32))
    for to in _HALVES:
        yield tp.sample(a, b, (1,), to=to, **_TILED)
        yield tp.sample(a, b, scale, tokens, data=[None, None, None, data.WIDE], to=to, **_TILED)
        # These sums pass 2^24, where fp32 no longer holds every whole number.
        yield tp.sample(*_quant_matmul_shapes((9, 4099, 17)), data=data.between(100, 127), to=to)
    yield tp.sample(a, b, scale, None, fp32, to=tp.BF16, **_TILED)
    yield tp.sample((3, *a), b, scale, tokens, tp.TensorType((3, 1, 70), tp.INT32), **_TILED)
    yield tp.sample((2, 1, *a), (3, *b), scale, tokens, **_TILED)
    for sizes in ((1, 1, 1), (1, 33, 33), (15, 31, 1), (16, 32, 32), (17, 33, 65), (0, 5, 3), (3, 0, 5), (3, 5, 0)):
        yield tp.sample(*_quant_matmul_shapes(sizes), **_TILED)
    yield tp.sample(*_quant_matmul_shapes((4, 7168, 128), True), transpose_b=True, to=tp.BF16)
    yield tp.sample(*_quant_matmul_shapes((2, 128, 4096)))


quant_matmul = tp.Spec(
    name="quant_matmul",
    operands=[
        tp.Operand("a"),
        tp.Operand("b"),
        tp.Operand("scale", dtypes=(tp.FP32, tp.BF16), domain=(0.001, 0.01), data=tp.data.Data("", _draw_scale)),
        tp.Operand("token_scale", dtypes=(tp.FP32,), domain=(0.01, 0.1), optional=True),
        tp.Operand("bias", dtypes=(tp.INT32, *tp.FLOATS), data=_BIAS, optional=True),
    ],
    dtypes=(tp.INT8,),
    attributes={
        "transpose_b": tp.attributes.flag(),
        "to": tp.attributes.Attribute(tp.FP16, tp.attributes.data_type(*_HALVES).check),
    },
    output=_scaled_type,
    reference=_quant_matmul,
    kernel=_quant_matmul_kernel,
    torch=by_device(_npu_quant_matmul, _torch_quant_matmul),
    shapes_for=_quant_matmul_shapes,
    any_data=False,
    samples=_quant_matmul_samples,
)


def _weighted_type(
    x: tp.TensorType, weight: tp.TensorType, scale: tp.TensorType, offset: Any, bias: Any, group_size: int
) -> tp.TensorType:
    if x.ndim != 2:
        raise tp.BadInput(f"x has shape {x.shape}, but must be a matrix of MxK")
    rows, depth = x.shape
    if weight.ndim != 2 or weight.shape[0] != depth:
        raise tp.BadInput(f"weight has shape {weight.shape}, but must be a matrix with {depth} rows, the K of x")
    if group_size < 0:
        raise tp.BadInput(f"group_size is {group_size}, but must be positive, or 0 for no groups")
    is_packed = weight.dtype is tp.INT32
    columns = weight.shape[1] * (_PER_WORD if is_packed else 1)
    each = f"one value for each column{f' (an int32 of weight holds {_PER_WORD})' if is_packed else ''}"
    if group_size:
        groups = -(-depth // group_size)
        _check_shape("scale", scale, [(groups, columns)], f"{each}, in each group of {group_size} rows of weight")
    else:
        _check_shape("scale", scale, [(columns,), (1, columns), (1,)], f"with no group_size, {each}, or one for all")
    _check_shape("offset", offset, [scale.shape], "that of scale")
    _check_shape("bias", bias, [(columns,), (1, columns)], each)
    if bias and bias.dtype not in (x.dtype, tp.FP32):
        raise tp.BadInput(f"bias is {bias.dtype}, but must be fp32 or {x.dtype}, the dtype of x")
    return tp.TensorType((rows, columns), x.dtype)


def _weight_quant_matmul(
    x: tp.Array, weight: tp.Array, scale: tp.Array, offset: Any, bias: Any, group_size: int
) -> Any:
    """Returns x @ ((weight + offset) * scale) + bias."""
    if weight.dtype.itemsize == 4:
        octets = np.ascontiguousarray(weight, "<i4").view(np.int8)
        weight = np.stack([octets << 4 >> 4, octets >> 4], -1).reshape(len(octets), 2 * octets.shape[1])
    group_of_row = np.arange(len(weight)) // group_size if group_size else ...
    shifted = weight if offset is None else weight + offset[group_of_row]
    product = x @ (shifted * scale[group_of_row])
    return product if bias is None else product + bias


def _dequantised(weight: tl.Tensor, parameters: list[tl.Tensor], group_size: int) -> tl.Tensor:
    """Returns the weights in the dtype of the scale. `parameters` are the scale, and the offset if there is one."""
    (depth, words), is_packed = weight.shape, weight.dtype is tp.INT32
    if group_size and depth % group_size:
        # Groups of unequal size don't broadcast, so each row gets its own copy of the parameters.
        parameters, group_size = [tl.move(each, [np.arange(depth) // group_size, None]) for each in parameters], 1
    groups, rows = (depth // group_size, group_size) if group_size else (1, depth)
    lanes = (_PER_WORD,) if is_packed else ()
    across = (words, *lanes) if parameters[0].shape[-1] != 1 else (1,) * (1 + is_packed)
    places = [tl.constant("places", 16 ** np.arange(_PER_WORD, dtype=np.int32))] if is_packed else []

    def body(code: tl.Tile, scale: tl.Tile, *rest: tl.Tile) -> tl.Tile:
        # PyPTO shifts only int16, so a division brings each int4 down. The shifts then extend its sign.
        value = ((code // rest[-1]).to(tp.INT16) << 12 >> 12 if is_packed else code).to(tp.FP32)
        value = value + rest[0].to(tp.FP32) if len(parameters) > 1 else value
        return (value * scale.to(tp.FP32)).to(scale.dtype)

    codes = weight.reshape((groups, rows, words, *[1] * is_packed))
    result: tl.Tensor = tl.map(body, codes, *(each.reshape((groups, 1, *across)) for each in parameters), *places)
    return result.reshape((depth, words * (_PER_WORD if is_packed else 1)))


def _weight_quant_matmul_kernel(
    x: tl.Tensor, weight: tl.Tensor, scale: tl.Tensor, offset: Any, bias: Any, group_size: int
) -> tl.Tensor:
    with tl.automatic_tiling():
        right = _dequantised(weight, [scale, offset] if offset else [scale], group_size)

    def epilogue(product: tl.Tile, *rest: tl.Tile) -> tl.Tile:
        return (product + rest[0].to(tp.FP32) if bias else product).to(x.dtype)

    return tl.contraction(x, right, epilogue, *filter(None, [bias]))


def _npu_weight_quant_matmul(
    torch_npu: Any, x: Any, weight: Any, scale: Any, offset: Any, bias: Any, group_size: int
) -> Any:
    name, dtype = "npu_weight_quant_batchmatmul", tp.dtype(x.dtype)
    _check_sizes_on_npu(name, x, weight, weight.shape[1] * (_PER_WORD if weight.element_size() == 4 else 1))
    group_size = group_size if group_size < x.shape[1] else 0  # A single group has one scale for each column.
    if group_size % 32:
        raise tp.Unsupported(f"{name} needs a group size that is a multiple of 32")
    if bias is not None:
        if dtype is tp.FP16 and bias.dtype != x.dtype:
            raise tp.Unsupported(f"with fp16, {name} takes only an fp16 bias")
        bias = (bias.float() if dtype is tp.BF16 else bias).contiguous()
    # The operator would read a transposed int32 matrix as packed along K.
    weight = weight.contiguous() if weight.element_size() == 4 else weight
    return torch_npu.npu_weight_quant_batchmatmul(
        x, weight, scale, antiquant_offset=offset, bias=bias, antiquant_group_size=group_size
    )


def _torch_weight_quant_matmul(x: Any, weight: Any, scale: Any, offset: Any, bias: Any, group_size: int) -> Any:
    if weight.element_size() == 4:
        weight = (weight[..., None] << weight.new_tensor(range(28, -1, -4)) >> 28).flatten(1)

    def by_row(parameter: Any) -> Any:
        return parameter.repeat_interleave(group_size, 0)[: len(weight)] if group_size else parameter

    shifted = weight.float() if offset is None else weight.float() + by_row(offset)
    product = x.float() @ (shifted * by_row(scale))
    return (product if bias is None else product + bias).to(x.dtype)


def _weighted_shapes(shape: tp.Shape, group_size: Any = 0) -> list[tp.Shape]:
    m, k, n = _sizes(shape)
    is_grouped = isinstance(group_size, int) and group_size > 0
    return [(m, k), (k, n), (-(-k // group_size), n) if is_grouped else (n,)]


def _weighted_samples(dtype: tp.DType) -> Iterator[tp.Sample]:
    def sample(sizes: tp.Shape, bits: int = 8, group_size: int = 0, plain: bool = False, **options: Any) -> tp.Sample:
        """Returns a sample of MxKxN. Unless it is `plain`, it has an offset and a bias."""
        x, (k, n), scale = _weighted_shapes(sizes, group_size)
        weight = tp.TensorType((k, n), tp.INT8) if bits == 8 else tp.TensorType((k, n // _PER_WORD), tp.INT32)
        rest: list[Any] = [] if plain else [scale, tp.TensorType((n,), dtype)]
        return tp.sample(x, weight, scale, *rest, group_size=group_size, **options)

    data, ragged = tp.data, (37, 100, 72)
    yield sample(ragged, smoke=True, **_TILED)
    yield sample(ragged, 4, 32, smoke=True, **_TILED)
    yield sample((37, 192, 72), 4, 64, plain=True, smoke=True, **_TILED)
    # A scale of 1 leaves the weights whole, so that every sum is exact.
    whole = [data.WHOLE, data.WHOLE, data.between(1, 1)]
    yield sample((37, 100, 300), plain=True, data=whole, smoke=True, **_TILED)
    yield sample(ragged, plain=True, data=[data.RARE, None, None], smoke=True, **_TILED)
    yield sample(ragged, plain=True, data=[data.SUBNORMAL, None, None])
    yield sample(ragged, 4, view=(20, 50), tile=(16, 64, 32))
    yield sample((9, 4099, 17), plain=True, data=[data.POSITIVE, data.between(0, 127), None])
    yield sample((9, 4099, 17), plain=True, data=whole)
    yield tp.sample((37, 100), (100, 70), (1,), (1,), **_TILED)
    yield tp.sample((37, 100), tp.TensorType((100, 9), tp.INT32), (1,), **_TILED)
    yield tp.sample((37, 100), (100, 70), (1, 70), None, tp.TensorType((1, 70), tp.FP32), **_TILED)
    for bits in (8, 4):
        for depth, group_size in ((1, 32), (32, 32), (33, 32), (96, 32), (255, 128), (1025, 64), (30, 7)):
            yield sample((5, depth, 40), bits, group_size)
        for sizes in ((1, 1, 8), (17, 33, 8), (0, 5, 8), (3, 0, 8), (3, 5, 0)):
            yield sample(sizes, bits, **_TILED)
    yield sample((3, 64, 1), 8, 32)
    yield sample((4, 4096, 128), 4, 128)
    yield sample((1, 128, 4096), 8)


weight_quant_matmul = tp.Spec(
    name="weight_quant_matmul",
    operands=[
        tp.Operand("x"),
        tp.Operand("weight", dtypes=(tp.INT8, tp.INT32)),
        tp.Operand("scale", domain=(0.005, 0.02)),
        tp.Operand("offset", domain=(-8, 8), optional=True),
        tp.Operand("bias", dtypes=tp.FLOATS, optional=True),
    ],
    dtypes=_HALVES,
    attributes={"group_size": tp.attributes.integer(0)},
    output=_weighted_type,
    reference=_weight_quant_matmul,
    kernel=_weight_quant_matmul_kernel,
    torch=by_device(_npu_weight_quant_matmul, _torch_weight_quant_matmul),
    shapes_for=_weighted_shapes,
    any_data=False,
    samples=_weighted_samples,
)
