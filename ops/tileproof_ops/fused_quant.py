"""Operators on each token's row that fuse a residual sum, an RMSNorm or a SwiGLU with quantisation to integers."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import tileproof as tp
from tileproof import tl
from tileproof_ops.shared import RAGGED, TILED, by_device, positions, tensor_at, torch_function

_EPS = tp.attributes.number(1e-6)
_INT4 = tp.dtype("int4")
_TO = tp.attributes.Attribute(tp.INT8, tp.attributes.data_type(tp.INT8, _INT4).check)
_LONGEST_NPU_SWIGLU_ROW = 8192


def _draw_not_finite(request: tp.data.Request) -> tp.Array:
    """Returns rows of which every third has one NaN or infinity."""
    values = request.ordinary().reshape(request.tensor.shape)
    rows = np.arange(0, len(values), 3)
    columns = request.stream.integers(0, values.shape[1] - 1, rows.size)
    values[rows, columns] = np.resize([np.nan, np.inf, -np.inf], rows.size)
    return values


_NOT_FINITE = tp.data.Data("not_finite", _draw_not_finite)


def _shapes() -> Iterator[tuple[tp.Shape, dict[str, Any]]]:
    """Yields (shape, sample options): ragged tiles, long rows, no rows, other ranks, and two models' widths."""
    yield RAGGED, {"smoke": True, **TILED}
    yield (3, 1030), {"smoke": True}
    yield RAGGED, {"view": (13, 50), "tile": (4, 32)}
    for shape in ((1, 1), (8, 32), (9, 33), (7, 31)):
        yield shape, TILED
    for other in ((0, 5), (100,), (2, 3, 5, 35), (4, 4096), (3, 7168)):
        yield other, {}


def _check_shape(name: str, given: tp.TensorType | None, wanted: tp.Shape, why: str) -> None:
    if given is not None and given.shape != wanted:
        raise tp.BadInput(f"{name} has shape {given.shape}, but must have shape {wanted}, {why}")


def _check_for_npu(name: str, x: Any, dtypes: tuple[tp.DType, ...], least_rank: int = 1) -> None:
    if tp.dtype(x.dtype) not in dtypes:
        raise tp.Unsupported(f"torch_npu.{name} takes {' and '.join(map(str, dtypes))}, not {tp.dtype(x.dtype)}")
    if not x.numel() or not least_rank <= x.ndim <= 8:
        raise tp.Unsupported(f"torch_npu.{name} needs x to have {least_rank} to 8 axes and at least one element")


def _saturated(steps: tl.Tile, to: tp.DType) -> tl.Tile:
    """Returns the nearest integers of the dtype `to`, with NaN as 0."""
    return tl.minimum(tl.maximum(tl.where(steps != steps, 0, steps), to.min), to.max).to(to, "rint")


def _torch_saturated(steps: Any, to: tp.DType) -> Any:
    return steps.nan_to_num(0).round().clamp(to.min, to.max).to(tp.torch_dtype(to))


def _normalised_axes(x: Any, weight: Any) -> tuple[int, ...]:
    return tuple(range(x.ndim - weight.ndim, x.ndim))


def _check_norm(x: tp.TensorType, residual: tp.TensorType, weight: tp.TensorType) -> None:
    _check_shape("residual", residual, x.shape, "the same as x")
    if not weight.ndim or not weight.size or x.shape[-weight.ndim :] != weight.shape:
        raise tp.BadInput(
            f"weight has shape {weight.shape}, but must have the last sizes of x, {x.shape}, and at least one element"
        )


def _add_rms_norm_output(
    x: tp.TensorType, residual: tp.TensorType, weight: tp.TensorType, eps: float
) -> tuple[tp.TensorType, ...]:
    _check_norm(x, residual, weight)
    return x, tp.TensorType(x.shape[: -weight.ndim] + (1,) * weight.ndim, tp.FP32), x


def _add_rms_norm(x: tp.Array, residual: tp.Array, weight: tp.Array, eps: float) -> Any:
    total = x + residual
    stored = tp.may_round(total)  # Most kernels normalise the sum as they have stored it.
    inverse_rms = 1 / np.sqrt(np.square(stored).mean(_normalised_axes(x, weight), keepdims=True) + eps)
    return tp.may_round(stored * inverse_rms) * weight, inverse_rms, total


def _add_rms_norm_tiles(x: tl.Tile, residual: tl.Tile, weight: tl.Tile, n: int, eps: float) -> tuple[tl.Tile, ...]:
    """Returns the three results in fp32, for rows of `n` elements."""
    total = x.to(tp.FP32) + residual.to(tp.FP32)
    inverse_rms = tl.rsqrt(tl.sum(total * total) / n + eps)
    return total * inverse_rms * weight.to(tp.FP32), inverse_rms, total


def _add_rms_norm_kernel(x: tl.Tensor, residual: tl.Tensor, weight: tl.Tensor, eps: float) -> Any:
    def body(tile: tl.Tile, added: tl.Tile, factor: tl.Tile) -> tuple[tl.Tile, ...]:
        y, inverse_rms, total = _add_rms_norm_tiles(tile, added, factor, weight.size, eps)
        return y.to(x.dtype), inverse_rms, total.to(x.dtype)

    return tl.rows(body, x, residual, weight, axis=_normalised_axes(x, weight))


def _torch_add_rms_norm_in_fp32(x: Any, residual: Any, weight: Any, eps: float) -> Any:
    total = x.float() + residual
    inverse_rms = (total.square().mean(_normalised_axes(x, weight), keepdim=True) + eps).rsqrt()
    return total * inverse_rms * weight, inverse_rms, total


def _torch_add_rms_norm(x: Any, residual: Any, weight: Any, eps: float) -> Any:
    y, inverse_rms, total = _torch_add_rms_norm_in_fp32(x, residual, weight, eps)
    return y.to(x.dtype), inverse_rms, total.to(x.dtype)


def _npu_add_rms_norm(torch_npu: Any, x: Any, residual: Any, weight: Any, eps: float) -> Any:
    _check_for_npu("npu_add_rms_norm", x, tp.FLOATS)
    return torch_npu.npu_add_rms_norm(x, residual, weight, eps)


def _add_rms_norm_samples(dtype: tp.DType) -> Iterator[tp.Sample]:
    for shape, options in _shapes():
        yield tp.sample(shape, shape, shape[-1:], **options)
    yield tp.sample((5, 3, 35), (5, 3, 35), (3, 35), eps=0.5)
    yield tp.sample((9, 4099), (9, 4099), (4099,), data=[tp.data.POSITIVE, tp.data.POSITIVE, None], tile=(4, 128))
    yield tp.sample(RAGGED, RAGGED, (100,), data=[tp.data.SUBNORMAL, tp.data.SUBNORMAL, None], smoke=True)
    yield tp.sample(RAGGED, RAGGED, (100,), data=[_NOT_FINITE, None, None], smoke=True, **TILED)


# It normalises x + residual over the axes that weight has.
add_rms_norm = tp.Spec(
    name="add_rms_norm",
    operands=[tp.Operand("x"), tp.Operand("residual"), tp.Operand("weight")],
    attributes={"eps": _EPS},
    output=_add_rms_norm_output,
    output_names=("y", "inverse_rms", "total"),
    reference=_add_rms_norm,
    kernel=_add_rms_norm_kernel,
    torch=by_device(_npu_add_rms_norm, _torch_add_rms_norm),
    shapes_for=lambda shape: [shape, shape, shape[-1:]],
    any_data=False,
    samples=_add_rms_norm_samples,
)


def _add_rms_norm_quant_output(
    x: tp.TensorType, residual: tp.TensorType, weight: tp.TensorType, *given: tp.TensorType | None, **_: Any
) -> tuple[tp.TensorType, ...]:
    _check_norm(x, residual, weight)
    for name, each in zip(("scale", "zero_point", "bias"), given, strict=True):
        _check_shape(name, each, weight.shape, "the same as weight")
    return tp.TensorType(x.shape, tp.INT8), x


def _check_scale(x: tp.Array, residual: tp.Array, weight: tp.Array, scale: tp.Array, *_: Any, **options: Any) -> None:
    if options["divide"] and (scale == 0).any():
        raise tp.BadInput(f"scale is 0 at position {np.flatnonzero(scale == 0)[0]}, but a divisor must not be 0")


def _add_rms_norm_quant(
    x: tp.Array,
    residual: tp.Array,
    weight: tp.Array,
    scale: tp.Array,
    zero_point: Any,
    bias: Any,
    eps: float,
    divide: bool,
) -> Any:
    """Returns the rounded steps and the sum. The later cast to the output saturates the steps, NaN to 0."""
    y, _, total = _add_rms_norm(x, residual, weight, eps)
    shifted = y if bias is None else y + bias
    steps = shifted / scale if divide else shifted * scale
    return np.rint(steps if zero_point is None else steps + zero_point), total


def _add_rms_norm_quant_kernel(
    x: tl.Tensor, residual: tl.Tensor, weight: tl.Tensor, *given: tl.Tensor | None, eps: float, divide: bool
) -> Any:
    _, zero_point, bias = given

    def body(tile: tl.Tile, added: tl.Tile, factor: tl.Tile, scale: tl.Tile, *rest: tl.Tile) -> tuple[tl.Tile, ...]:
        y, _, total = _add_rms_norm_tiles(tile, added, factor, weight.size, eps)
        shifted = y if bias is None else y + rest[-1].to(tp.FP32)
        steps = shifted / scale.to(tp.FP32) if divide else shifted * scale.to(tp.FP32)
        return _saturated(steps if zero_point is None else steps + rest[0].to(tp.FP32), tp.INT8), total.to(x.dtype)

    return tl.rows(body, x, residual, weight, *filter(None, given), axis=_normalised_axes(x, weight))


def _torch_add_rms_norm_quant(
    x: Any, residual: Any, weight: Any, scale: Any, zero_point: Any, bias: Any, eps: float, divide: bool
) -> Any:
    y, _, total = _torch_add_rms_norm_in_fp32(x, residual, weight, eps)
    shifted = y if bias is None else y + bias
    steps = shifted / scale if divide else shifted * scale
    return _torch_saturated(steps if zero_point is None else steps + zero_point, tp.INT8), total.to(x.dtype)


def _parameter_types(dtype: tp.DType) -> tuple[tp.DType, tp.DType]:
    """Returns the dtypes of scale and zero_point that torch_npu takes with an x of `dtype`."""
    return (tp.BF16, tp.BF16) if dtype is tp.BF16 else (tp.FP32, tp.INT32)


def _npu_add_rms_norm_quant(
    torch_npu: Any, x: Any, residual: Any, weight: Any, scale: Any, zero_point: Any, bias: Any, eps: float, divide: bool
) -> Any:
    _check_for_npu("npu_add_rms_norm_quant", x, (tp.FP16, tp.BF16))
    dtype = tp.dtype(x.dtype)
    for name, given, wanted in zip(("scale", "zero_point"), (scale, zero_point), _parameter_types(dtype), strict=True):
        if given is not None and tp.dtype(given.dtype) is not wanted:
            raise tp.Unsupported(f"with an x of {dtype}, torch_npu.npu_add_rms_norm_quant needs a {name} of {wanted}")
    q, _, total = torch_npu.npu_add_rms_norm_quant(
        x, residual, weight, scale, zero_point, bias, epsilon=eps, div_mode=divide
    )
    return q, total


def _add_rms_norm_quant_samples(dtype: tp.DType) -> Iterator[tp.Sample]:
    def operands(shape: tp.Shape, axes: int = 1) -> list[Any]:
        row = shape[-axes:]
        return [shape, shape, row, *(tp.TensorType(row, each) for each in _parameter_types(dtype)), row]

    for shape, options in _shapes():
        yield tp.sample(*operands(shape), **options)
    usual, large = operands(RAGGED), tp.data.between(20, 200)
    yield tp.sample(*usual[:4], **TILED)
    yield tp.sample(*usual[:4], None, usual[5], **TILED)
    yield tp.sample(*operands((5, 3, 35), axes=2), eps=0.5)
    yield tp.sample(*usual[:5], data=[None, None, None, large, None], divide=False, smoke=True, **TILED)
    yield tp.sample(*usual[:4], data=[tp.data.SUBNORMAL, tp.data.SUBNORMAL, None, None], smoke=True)
    yield tp.sample(*usual[:4], data=[_NOT_FINITE, None, None, None], smoke=True, **TILED)


_ZERO_POINTS = tp.data.Data("", lambda request: request.stream.integers(-20, 20, request.tensor.size))

# It gives round((norm + bias) / scale + zero_point) as int8. Without `divide`, it multiplies by scale.
add_rms_norm_quant = tp.Spec(
    name="add_rms_norm_quant",
    operands=[
        *add_rms_norm.operands,
        tp.Operand("scale", dtypes=(tp.FP32, tp.BF16), domain=(0.02, 0.06)),
        tp.Operand("zero_point", dtypes=(tp.INT32, tp.BF16), data=_ZERO_POINTS, optional=True),
        tp.Operand("bias", optional=True),
    ],
    attributes={"eps": _EPS, "divide": tp.attributes.flag(True)},
    output=_add_rms_norm_quant_output,
    output_names=("q", "total"),
    validate=_check_scale,
    reference=_add_rms_norm_quant,
    kernel=_add_rms_norm_quant_kernel,
    torch=by_device(_npu_add_rms_norm_quant, _torch_add_rms_norm_quant),
    shapes_for=lambda shape: [shape, shape, *[shape[-1:]] * 4],
    any_data=False,
    samples=_add_rms_norm_quant_samples,
)


def _row_count(x: Any) -> int:
    return math.prod(x.shape[:-1])


def _dynamic_quant_output(
    x: tp.TensorType, smooth: tp.TensorType | None, group_ends: tp.TensorType | None, to: tp.DType
) -> tuple[tp.TensorType, ...]:
    if not x.ndim or not x.shape[-1]:
        raise tp.BadInput(f"x has shape {x.shape}, but must have a last axis of at least one element")
    if group_ends is None:
        _check_shape("smooth", smooth, x.shape[-1:], "a factor for each column of the result")
    elif group_ends.ndim != 1 or not group_ends.size:
        raise tp.BadInput(f"group_ends has shape {group_ends.shape}, but must be a vector of at least one element")
    elif smooth is None:
        raise tp.BadInput("group_ends is given, so smooth must be too, with a row for each group")
    else:
        _check_shape("smooth", smooth, (group_ends.size, x.shape[-1]), "a row of factors for each of group_ends")
    return tp.TensorType(x.shape, to), tp.TensorType(x.shape[:-1], tp.FP32)


def _check_group_ends(x: tp.Array, smooth: Any, group_ends: Any, **_: Any) -> None:
    if group_ends is None:
        return
    bounds = np.concatenate([[0], group_ends])
    for at in np.flatnonzero(np.diff(bounds) < 0):
        raise tp.BadInput(f"group_ends[{at}] is {bounds[at + 1]}, but must be at least {bounds[at]}, the group's start")
    if bounds[-1] != _row_count(x):
        raise tp.BadInput(f"the last of group_ends is {bounds[-1]}, but must be {_row_count(x)}, the rows of x")


def _dynamic_quant(x: tp.Array, smooth: Any, group_ends: Any, to: tp.DType) -> Any:
    """Returns the rounded steps and each row's scale. A row of zeros has NaN steps, which the later cast makes 0."""
    if group_ends is not None:
        smooth = smooth[np.searchsorted(group_ends, np.arange(_row_count(x)), side="right")].reshape(x.shape)
    smoothed = x if smooth is None else x * smooth
    scale = np.abs(smoothed).max(-1, keepdims=True) / to.max
    return np.rint(smoothed / scale), scale[..., 0]


def _quantised_rows(
    values_of: Callable[..., tl.Tile], sources: list[tl.Tensor], smooth: Any, group_ends: Any, to: tp.DType
) -> Any:
    """Returns the integers and scales of the fp32 rows that `values_of` computes from a tile of each source."""
    shape = sources[0].shape
    if group_ends is not None:
        with tl.automatic_tiling():
            groups = tl.rows(
                lambda row, ends: tl.sum((row >= ends).to(tp.FP32)).to(tp.INT32),
                positions((_row_count(sources[0]), 1), 0),
                group_ends,
                axis=[1],
            )
            smooth = tl.move(smooth, [groups, None]).reshape(shape)

    def body(*tiles: tl.Tile) -> tuple[tl.Tile, tl.Tile]:
        values = values_of(*(tile.to(tp.FP32) for tile in tiles[: len(sources)]))
        smoothed = values if smooth is None else values * tiles[-1].to(tp.FP32)
        scale = tl.max(tl.abs(smoothed)) / to.max
        return _saturated(smoothed / scale, to), scale

    return tl.rows(body, *sources, *filter(None, [smooth]), axis=[len(shape) - 1])


def _torch_dynamic_quant(x: Any, smooth: Any, group_ends: Any, to: tp.DType) -> Any:
    if group_ends is not None:
        sizes = group_ends.diff(prepend=group_ends.new_zeros(1))
        smooth = smooth.repeat_interleave(sizes, 0).reshape(x.shape)
    smoothed = x.float() if smooth is None else x.float() * smooth
    scale = smoothed.abs().amax(-1) / to.max
    return _torch_saturated(smoothed / scale[..., None], to), scale


def _npu_dynamic_quant(torch_npu: Any, x: Any, smooth: Any, group_ends: Any, to: tp.DType) -> Any:
    _check_for_npu("npu_dynamic_quant", x, (tp.FP16, tp.BF16), least_rank=2)
    return torch_npu.npu_dynamic_quant(x, smooth_scales=smooth, group_index=group_ends)


def _draw_group_ends(request: tp.data.Request) -> tp.Array:
    """Returns rising ends that cover every row. If there are over two groups, the second is empty."""
    rows = _row_count(tensor_at(request, 0))
    ends = np.sort(request.stream.integers(0, rows, request.tensor.size))
    ends[1:2] = ends[0]
    ends[-1] = rows
    return ends


def _dynamic_samples(parts: int) -> Iterator[tp.Sample]:
    """Yields the samples of an operator whose x has `parts` columns for each column of the result."""

    def x(shape: tp.Shape) -> tp.Shape:
        return (*shape[:-1], parts * shape[-1])

    for shape, options in _shapes():
        yield tp.sample(x(shape), shape[-1:], **options)
    yield tp.sample(x(RAGGED), (5, 100), (5,), smoke=True, **TILED)
    yield tp.sample(x((3, 7, 64)), (40, 64), (40,))
    yield tp.sample(x((99, 8)), (2500, 8), (2500,))
    yield tp.sample(x((1, 33)), (1, 33), (1,))
    yield tp.sample(x(RAGGED), **TILED)
    yield tp.sample(x((4, 4096)))
    yield tp.sample(x(RAGGED), to=_INT4, **TILED)
    yield tp.sample(x(RAGGED), data=_NOT_FINITE, smoke=True, **TILED)


_GROUP_ENDS = tp.Operand("group_ends", dtypes=(tp.INT32,), data=tp.data.Data("", _draw_group_ends), optional=True)
_DYNAMIC_EQUIVALENTS = {
    "reduction padded with zeros": "the maximum is one of magnitudes, which 0 never exceeds",
    "truncation": "the only float result is the fp32 scale, where it errs by less than one ULP, as a division may",
}

# Each row of x * smooth is divided by a scale that takes its greatest magnitude to the greatest value of `to`.
# With group_ends, the rows before group_ends[0] use the first row of smooth, and so on.
dynamic_quant = tp.Spec(
    name="dynamic_quant",
    operands=[tp.Operand("x"), tp.Operand("smooth", domain=(0.5, 2), optional=True), _GROUP_ENDS],
    attributes={"to": _TO},
    output=_dynamic_quant_output,
    output_names=("q", "scale"),
    validate=_check_group_ends,
    reference=_dynamic_quant,
    kernel=lambda x, smooth, group_ends, to: _quantised_rows(lambda tile: tile, [x], smooth, group_ends, to),
    torch=by_device(_npu_dynamic_quant, _torch_dynamic_quant),
    shapes_for=lambda shape: [shape],
    any_data=False,
    samples=lambda dtype: [*_dynamic_samples(1), tp.sample(RAGGED, data=tp.data.SUBNORMAL, smoke=True)],
    equivalent_faults=_DYNAMIC_EQUIVALENTS,
)


def _swiglu_quant_output(
    x: tp.TensorType, smooth: tp.TensorType | None, group_ends: tp.TensorType | None, activate_left: bool, to: tp.DType
) -> tuple[tp.TensorType, ...]:
    if not x.ndim or not x.shape[-1] or x.shape[-1] % 2:
        raise tp.BadInput(f"x has shape {x.shape}, but its last size must be even and not 0, to hold two halves")
    return _dynamic_quant_output(tp.TensorType((*x.shape[:-1], x.shape[-1] // 2), x.dtype), smooth, group_ends, to)


def _swiglu_quant(x: tp.Array, smooth: Any, group_ends: Any, activate_left: bool, to: tp.DType) -> Any:
    gate, up = np.split(x, 2, -1)[:: 1 if activate_left else -1]
    return _dynamic_quant(gate / (1 + np.exp(-gate)) * up, smooth, group_ends, to)


def _swiglu_tile(gate: tl.Tile, up: tl.Tile) -> tl.Tile:
    """Returns silu(gate) * up, computed from exp(-|gate|), which can't overflow."""
    small = tl.exp(-tl.abs(gate))
    return tl.where(gate < 0, small, 1) * gate / (small + 1) * up


def _swiglu_quant_kernel(x: tl.Tensor, smooth: Any, group_ends: Any, activate_left: bool, to: tp.DType) -> Any:
    halves = [tl.move(x, [*[None] * (x.ndim - 1), columns]) for columns in np.arange(x.shape[-1]).reshape(2, -1)]
    return _quantised_rows(_swiglu_tile, halves if activate_left else halves[::-1], smooth, group_ends, to)


def _torch_swiglu_quant(x: Any, smooth: Any, group_ends: Any, activate_left: bool, to: tp.DType) -> Any:
    gate, up = x.float().chunk(2, -1)[:: 1 if activate_left else -1]
    return _torch_dynamic_quant(torch_function("nn.functional.silu")(gate) * up, smooth, group_ends, to)


def _npu_swiglu_quant(torch_npu: Any, x: Any, smooth: Any, group_ends: Any, activate_left: bool, to: tp.DType) -> Any:
    _check_for_npu("npu_swiglu_quant", x, tp.FLOATS, least_rank=2)
    if x.shape[-1] > _LONGEST_NPU_SWIGLU_ROW:
        raise tp.Unsupported(f"torch_npu.npu_swiglu_quant takes rows of at most {_LONGEST_NPU_SWIGLU_ROW:,} elements")
    matrix = None if smooth is None else smooth.reshape(-1, smooth.shape[-1])
    q, factor = torch_npu.npu_swiglu_quant(
        x, smooth_scales=matrix, group_index=group_ends, activate_left=activate_left, quant_mode=1
    )
    # Unlike npu_dynamic_quant, it returns the factor that it multiplied by, which is 127 / max.
    return q, factor.reciprocal()


def _draw_subnormal_up(request: tp.data.Request) -> tp.Array:
    """Returns rows with subnormals in the left half, and gates that magnify them in the right half."""
    shape = request.tensor.shape
    up, gate = tp.data.SUBNORMAL.draw(request).reshape(shape), request.uniform(100, 200).reshape(shape)
    return np.where(np.arange(shape[-1]) < shape[-1] // 2, up, gate)


def _swiglu_quant_samples(dtype: tp.DType) -> Iterator[tp.Sample]:
    # The stress cases are made from this one. It has no smooth, so they can vary its width.
    yield tp.sample((37, 200), activate_left=True, smoke=True, **TILED)
    yield from _dynamic_samples(2)
    yield tp.sample((37, 200), data=tp.data.between(-10, 10), **TILED)
    yield tp.sample((37, 200), data=tp.data.Data("subnormal_up", _draw_subnormal_up))


# It is the dynamic_quant of silu(gate) * up. The gate is the right half of each row, or the left with `activate_left`.
swiglu_quant = tp.Spec(
    name="swiglu_quant",
    operands=[tp.Operand("x"), tp.Operand("smooth", dtypes=(tp.FP32,), domain=(0.5, 2), optional=True), _GROUP_ENDS],
    attributes={"activate_left": tp.attributes.flag(), "to": _TO},
    output=_swiglu_quant_output,
    output_names=("q", "scale"),
    validate=_check_group_ends,
    reference=_swiglu_quant,
    kernel=_swiglu_quant_kernel,
    torch=by_device(_npu_swiglu_quant, _torch_swiglu_quant),
    shapes_for=lambda shape: [shape],
    any_data=False,
    samples=_swiglu_quant_samples,
    equivalent_faults=_DYNAMIC_EQUIVALENTS,
)
