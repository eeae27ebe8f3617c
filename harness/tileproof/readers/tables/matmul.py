"""The columns of PyPTO's matrix products."""

from dataclasses import replace

import numpy as np

from tileproof.errors import BadInput, Unsupported
from tileproof.readers.tables import cells
from tileproof.readers.tables.row import Columns, Draft, Input
from tileproof.scalars.dtypes import FP16, FP32, Array, DType, Shape, format_shape
from tileproof.scalars.rounding import convert
from tileproof.spec.data import Data, Request, between

_BITS_OF_A_SCALE = 0xFFFFE000


def matmul(draft: Draft) -> None:
    columns, inputs = draft.columns, draft.exactly(2, 3, 4)
    layouts = draft.for_each_input("input_format", cells.each(str.lower), len(inputs), [])
    flags = draft.for_each_input("input_trans", cells.each(cells.flag), len(inputs), [])
    draft.attributes |= dict(zip(("transpose_a", "transpose_b"), flags, strict=False))
    for at, (side, layout) in enumerate(zip("ab", layouts, strict=False)):
        if layout != "nd":
            draft.attributes[f"{side}_layout"] = layout
            draft.operands[at] = replace(inputs[at], shape=_in_fractals(inputs[at]))
    bias = columns.get("bias_info", lambda text: _bias(draft, Columns.of_dict(text)), None)
    scale = columns.get("fixpipe_info", lambda text: _scale(draft, Columns.of_dict(text)), None)
    if bias or scale:
        draft.operands += [bias, scale] if scale else [bias]
    if inputs[0].dtype.is_float and draft.output_types and draft.output_types[0] is FP32:
        draft.attributes["wide"] = inputs[0].dtype is not FP32
    if columns.get("enableKSplit", cells.flag, False):
        draft.remarks.append("enableKSplit is ignored: one core adds all tiles along K in order")
    columns.ignore("broadcast")  # The shapes already show it.
    if "l0c2l1_info" in columns:
        with columns.blaming("l0c2l1_info"):
            raise Unsupported("a second matmul chained through L1 is not supported")


def cube_tile(text: str) -> Shape:
    """Returns the L0 tile sizes (m, k, n) from a cell `[m, M], [k, K], [n, N]`. It ignores the L1 sizes M, K and N."""
    pairs = cells.shapes(text)
    if len(pairs) != 3 or not all(pairs):
        raise BadInput(f"{cells.shown(text)} must be one list of sizes, or three lists: [m, M], [k, K], [n, N]")
    return tuple(pair[0] for pair in pairs)


def _in_fractals(matrix: Input) -> Shape:
    """Returns the shape that a matrix has in the blocked NZ layout, given its plain shape from the table."""
    width = 32 // matrix.dtype.size
    if len(matrix.shape) < 2 or matrix.shape[-2] % 16 or matrix.shape[-1] % width:
        raise Unsupported(
            f"column input_format: {format_shape(matrix.shape)} does not divide into 16x{width} NZ blocks"
        )
    return (*matrix.shape[:-2], matrix.shape[-1] // width, matrix.shape[-2] // 16, 16, width)


def _tensor(draft: Draft, info: Columns, shape_key: str, range_key: str, dtype: DType) -> Input:
    shape = info.get(shape_key, cells.shapes)[0]
    return Input(shape, dtype, info.get(range_key, lambda text: draft.value_range(cells.words(text), dtype)))


def _bias(draft: Draft, info: Columns) -> Input:
    bias = _tensor(draft, info, "bias_shape", "bias_range", info.get("bias_dtype", cells.data_type, FP16))
    info.refuse_unread()
    return bias


def _scale(draft: Draft, info: Columns) -> Input | None:
    """Returns matmul's scale from the `fixpipe_info` cell, or None. With `quant_type` 2, each column has a scale."""
    scale = None
    if info.get("relu_type", cells.one_of({"0": False, "1": True}), False):
        raise Unsupported("key relu_type: a ReLU after matmul is not supported")
    if info.get("quant_type", cells.one_of({"0": False, "1": False, "2": True}), False):
        scale = _tensor(draft, info, "scale_shape", "scale_tensor_range", FP32)
    elif "scale_value" in info:
        scale = Input((), FP32, (info.get("scale_value", lambda text: cells.element(FP32, text).value),) * 2)
    info.refuse_unread()
    return replace(scale, special=_cut_to_19_bits(between(*scale.bounds))) if scale and scale.bounds else None


def _cut_to_19_bits(scales: Data) -> Data:
    """Returns a generator of `scales` cut to the top 19 bits of fp32, since the hardware reads only those."""

    def draw(request: Request) -> Array:
        return (convert(scales.draw(request), FP32).view(np.uint32) & np.uint32(_BITS_OF_A_SCALE)).view(np.float32)

    return Data(f"{scales.name}:19bit", draw)
