"""Checks for what the docs of PyPTO 0.2.0 or later exclude. Its interpreter accepts more than a card does."""

import math
from collections.abc import Sequence

import numpy as np

from tileproof.errors import TilingError, Unsupported
from tileproof.kernel.folding import HIGHEST_RANK
from tileproof.kernel.program import (
    Apply,
    Expand,
    Load,
    Matmul,
    Node,
    Program,
    Reduce,
    Scalar,
    Scan,
    Sort,
    Stage,
    Swap,
    Take,
)
from tileproof.kernel.routine import Dot, Routine
from tileproof.kernel.soc import BLOCK_BYTES, align_up
from tileproof.scalars.dtypes import (
    BOOL,
    FLOATS,
    FP32,
    INT8,
    INT16,
    INT32,
    INTEGERS,
    UINT8,
    UINT16,
    UINT32,
    Array,
    DType,
    as_dtype,
)
from tileproof.scalars.rounding import widen
from tileproof.spec.call import Call
from tileproof.targets.pypto.memory import check_fits
from tileproof.targets.pypto.spellings import spelling

_MOST_ELEMENTS = 2**31 - 1
_LONGEST_MATRIX_ROW = 65_535
_ROWS_TO_TRANSPOSE = 16
_LOG1P_TILES = 6
_SELECT_TYPES = (*FLOATS, INT8, INT16, INT32)
_EXPAND_TYPES = (*_SELECT_TYPES, UINT8, UINT16, UINT32, BOOL)
_CUBE_TYPES = {"910B": (*FLOATS, INT8), "950": (*FLOATS, INT8, as_dtype("fp8e4m3"), as_dtype("fp8e5m2"))}


def check_program(program: Program) -> None:
    """Raises Unsupported if PyPTO does not allow a dtype, shape or tile of this lowered program."""
    for buffer in program.buffers:
        if not math.prod(buffer.shape):
            raise Unsupported("PyPTO's operations don't take empty tensors")
        if math.prod(buffer.shape) > _MOST_ELEMENTS:
            raise Unsupported(f"PyPTO's tensors hold at most {_MOST_ELEMENTS:,} elements")
        if buffer.dtype.pypto is None or buffer.dtype.bits < 8:
            raise Unsupported(f"PyPTO's operations don't take {buffer.dtype}")
    for table in (table for stage in program.stages if isinstance(stage, Routine) for table in stage.tables):
        if table.buffer.dtype is not INT32:
            raise Unsupported(f"PyPTO reads offsets and lengths only from int32, not from {table.buffer.dtype}")
    for stage in program.steps:
        if len(stage.extent) > HIGHEST_RANK:
            raise Unsupported(f"the kernel has {len(stage.extent)} axes after merging, but PyPTO allows {HIGHEST_RANK}")
        try:
            check_fits(stage, program.soc)
        except TilingError as error:
            raise Unsupported(f"after the kernel is rewritten into PyPTO's operations, {error}") from None
        for node in stage.nodes:
            _check_node(program, stage, node)
        for store in stage.stores:
            if store.rows is not None:
                _check_type("index_put_", store.value.dtype, FLOATS + INTEGERS)
                if store.combine and store.combine.name != "sum":
                    named = {"prod": "mul"}.get(store.combine.name, store.combine.name)
                    raise Unsupported(f"PyPTO's index_put_ can only replace or add, not reduce by {named}")
                if store.combine:
                    _check_type("index_put_(accumulate=True)", store.value.dtype, _SELECT_TYPES)
            elif isinstance(store.value, Load):
                _check_aligned("a copy's tile", stage.tile[-1], store.value.dtype)


def check_shapes(call: Call) -> None:
    """Raises Unsupported if an input or output is empty, or has a number of axes that a jit kernel can't take."""
    if not all(tensor.size and 0 < tensor.ndim <= HIGHEST_RANK for tensor in (*call.inputs, *call.outputs)):
        raise Unsupported(f"PyPTO needs each tensor to have 1 to {HIGHEST_RANK} axes and at least one element")


def _check_node(program: Program, stage: Stage, node: Node) -> None:
    match node:
        case Apply(primitive=primitive):
            _check_type(spelling(primitive).function, node.args[-1].dtype, spelling(primitive).dtypes)
            last = node.args[-1]
            if spelling(primitive).finite_second and isinstance(last, Scalar) and not is_finite(last.value):
                raise Unsupported(why_not_finite(node))
            if primitive.name == "log1p":
                _check_room_for_log1p(program, stage)
            if primitive.name == "copysign":
                _check_room_for_copysign(program, stage, node)
        case Reduce():
            _check_type(spelling(node.reduction).function, node.dtype, spelling(node.reduction).dtypes)
            if node.axis == len(stage.extent) - 1:
                _check_aligned("a reduction's tile", stage.tile[-1], node.dtype)
        case Scan():
            _check_type("cumsum", node.args[0].dtype, (*FLOATS, INT16, INT32))
            spare = _ROWS_TO_TRANSPOSE * min(stage.tile[-1], stage.view[-1]) * node.args[0].dtype.size
            if node.axis == len(stage.extent) - 1 and spare > program.soc.memories["UB"]:
                raise Unsupported(f"pypto.cumsum needs {spare:,} bytes to transpose a tile, more than UB has")
        case Sort():
            if stage.tile[node.axis] % 32 or (len(node.shape) == 4 and node.axis == 0):
                raise Unsupported(
                    "pypto.argsort needs a tile size that is a multiple of 32 on the sorted axis, and can't sort "
                    "along the first of four axes"
                )
        case Swap():
            _check_type("transpose", node.dtype, (*FLOATS, INT16, INT32))
        case Take():
            _check_type("index_select", node.dtype, _SELECT_TYPES)
            _check_aligned("a gather's tile", stage.tile[-1], INT32)
        case Expand() if not isinstance(node.args[0], Scalar):
            _check_type("expand_clone", node.dtype, _EXPAND_TYPES)
        case Dot():
            _check_type("matmul", node.args[0].dtype, _CUBE_TYPES[program.soc.name])
        case Matmul():
            operand = node.left.buffer.dtype
            _check_type("matmul", operand, _CUBE_TYPES[program.soc.name])
            if max(node.left.shape[-1], node.right.shape[-1]) > _LONGEST_MATRIX_ROW:
                raise Unsupported(f"pypto.matmul takes rows of at most {_LONGEST_MATRIX_ROW:,} elements")
            multiple = max(16, BLOCK_BYTES // operand.size)
            rows, columns = stage.tile[-2:]
            if node.depth_tile % multiple or columns % multiple or (node.transposed[0] and rows % multiple):
                raise Unsupported(
                    f"for {operand}, PyPTO needs a matmul tile's k and n (and m, if a is transposed) to be multiples "
                    f"of {multiple}"
                )


def _check_room_for_log1p(program: Program, stage: Stage) -> None:
    *outer, last = stage.tile
    if _LOG1P_TILES * math.prod(outer) * align_up(last * FP32.size, BLOCK_BYTES) > program.soc.memories["UB"]:
        raise Unsupported(f"the tile is too large: pypto.log1p needs room in UB for {_LOG1P_TILES} tiles of fp32")


def _check_room_for_copysign(program: Program, stage: Stage, node: Node) -> None:
    """Raises Unsupported if the tiles of pypto.copysign may not fit UB, the vector unit's buffer."""
    # It needs a temporary tile, and on more than two axes may pad its result instead of overwriting an operand.
    sizes = [size for size in map(min, node.shape, stage.view, stage.tile) if size > 1]
    if len(sizes) > 2 and 4 * math.prod(sizes) * node.dtype.size >= program.soc.memories["UB"]:
        raise Unsupported("the tile is too large: on over two axes, pypto.copysign needs room in UB for over 4 tiles")


def _check_type(operation: str, dtype: DType, allowed: Sequence[DType]) -> None:
    if dtype not in allowed:
        raise Unsupported(f"pypto.{operation} takes {', '.join(map(str, allowed))}, not {dtype}")


def _check_aligned(what: str, size: int, dtype: DType) -> None:
    if size * dtype.size % BLOCK_BYTES:
        raise Unsupported(
            f"PyPTO needs the last axis of {what} to be a multiple of {BLOCK_BYTES} bytes, "
            f"but {size} {dtype} elements take {size * dtype.size} bytes"
        )


def is_finite(array: Array) -> bool:
    return not as_dtype(array.dtype).is_float or bool(np.isfinite(widen(array)).all())


def why_not_finite(node: Node) -> str:
    assert isinstance(node, Apply)
    return f"PyPTO's docs exclude NaN and infinity in the second operand of pypto.{spelling(node.primitive).function}"
