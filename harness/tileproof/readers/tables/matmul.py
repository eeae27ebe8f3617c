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
        draft.remarks.append("enableKSplit shares the same sum among cores; here one core adds its tiles in order")
    columns.pass_over("broadcast")  # it restates what the shapes show
    with columns.blaming("l0c2l1_info"):
        if "l0c2l1_info" in columns:
            raise Unsupported("no operator chains two products through L1")


def cube_tile(text: str) -> Shape:
    """`[m, M], [k, K], [n, N]` gives each size in L0, then in L1. The L0 tile decides the order of the sum."""
    pairs = cells.shapes(text)
    if len(pairs) != 3 or not all(pairs):
        raise BadInput(f"{cells.shown(text)} is neither one list of sizes nor a cube tile's three")
    return tuple(pair[0] for pair in pairs)


def _in_fractals(matrix: Input) -> Shape:
    """A table gives the plain shape of an NZ matrix."""
    width = 32 // matrix.dtype.size
    if len(matrix.shape) < 2 or matrix.shape[-2] % 16 or matrix.shape[-1] % width:
        raise Unsupported(f"column input_format: {format_shape(matrix.shape)} is not whole NZ blocks of 16x{width}")
    return (*matrix.shape[:-2], matrix.shape[-1] // width, matrix.shape[-2] // 16, 16, width)


def _tensor(draft: Draft, info: Columns, shape_key: str, range_key: str, dtype: DType) -> Input:
    shape = info.get(shape_key, cells.shapes)[0]
    return Input(shape, dtype, info.get(range_key, lambda text: draft.drawn_range(cells.words(text), dtype)))


def _bias(draft: Draft, info: Columns) -> Input:
    bias = _tensor(draft, info, "bias_shape", "bias_range", info.get("bias_dtype", cells.data_type, FP16))
    info.refuse_unread()
    return bias


def _scale(draft: Draft, info: Columns) -> Input | None:
    """`quant_type` 1 has one scale, and 2 has one for each column."""
    scale = None
    if info.get("relu_type", cells.one_of({"0": False, "1": True}), False):
        raise Unsupported("key relu_type: matmul has no ReLU before its scale")
    if info.get("quant_type", cells.one_of({"0": False, "1": False, "2": True}), False):
        scale = _tensor(draft, info, "scale_shape", "scale_tensor_range", FP32)
    elif "scale_value" in info:
        scale = Input((), FP32, (info.get("scale_value", lambda text: cells.element(FP32, text).value),) * 2)
    info.refuse_unread()
    return replace(scale, special=_cut_short(between(*scale.bounds))) if scale and scale.bounds else None


def _cut_short(scales: Data) -> Data:
    """The hardware reads only the first 19 bits of a scale."""

    def draw(request: Request) -> Array:
        return (convert(scales.draw(request), FP32).view(np.uint32) & np.uint32(_BITS_OF_A_SCALE)).view(np.float32)

    return Data(f"{scales.name}:19bit", draw)
