"""What several families use."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import tileproof as tp
from tileproof import tl

EVERY_TYPE = (*tp.NUMBERS, tp.BOOL)
SIGNED = tuple(dtype for dtype in tp.NUMBERS if dtype.min < 0)
INDEX_TYPES = (tp.INT32, tp.INT64, tp.UINT32, tp.INT16)
RAGGED, TILED = tp.suites.RAGGED, tp.suites.TILED
LIMITS = tp.budgets.ULP_LIMITS
EXACT, MOVED = tp.budgets.Exact(), tp.budgets.Exact(signed_zero=True)

NO_INFINITY, NO_NAN, NO_SUBNORMALS = "saturation in place of infinity", "NaN lost", "subnormals flushed"
BOUNDED = {NO_INFINITY: "no result is infinite"}
NEVER_WRAPS = {"saturation in place of wrapping": "its last step can't overflow"}
ONLY_THE_SIGN = dict.fromkeys(
    ("integers through fp32", "10-bit step in fp32"), "rounding keeps a sign, and keeps zero apart"
)
PICKS_THE_SCALAR = {
    "scalar narrowed": lambda dtype: "the result is the scalar in that type anyway" if dtype in tp.FLOATS[1:] else None
}


def sizes_along(shape: tp.Shape, axis: Any) -> tp.Shape:
    """Returns the sizes of these axes, as a user typed them. The operator itself refuses any that are out of range."""
    chosen = {
        at % len(shape) for at in (axis if isinstance(axis, tuple | list) else [axis]) if shape and type(at) is int
    }
    return tuple(size for at, size in enumerate(shape) if at in chosen or axis is None)


def torch_function(name: str) -> Callable[..., Any]:
    """`torch.NAME`, with torch imported only when it runs."""

    def call(*operands: Any, **attributes: Any) -> Any:
        function = tp.import_torch()
        for part in name.split("."):
            function = getattr(function, part)
        return function(*operands, **attributes)

    return call


def torch_cpu_fault(pattern: str, reason: str, meets: Callable[..., Any], surely: int = 64) -> tp.ExpectedFailure:
    """`meets` gives a mask of the elements at risk. So many of them are sure to show the fault; fewer may."""

    def when(*operands: Any, **attributes: Any) -> bool | None:
        count = np.count_nonzero(meets(*operands, **attributes))
        return True if count >= surely else None if count else False

    return tp.ExpectedFailure(pattern, "torch", reason, device="cpu", when=when)


def underflow_before_scaling(r: tp.budgets.Rounding, factor: tp.Array) -> Any:
    """The error where a value is rounded to a 16-bit subnormal, and `factor` then scales it to the golden.

    Rounding a normal value costs the result at most the one ULP that `Propagated` gives every 16-bit output.
    """
    if r.output.holds(r.compute):
        return 0
    result, size = np.abs(r.g), np.abs(factor)
    return np.where(result < r.output.smallest_normal * size, np.minimum(result, half_a_subnormal(r) * size), 0)


def half_a_subnormal(r: tp.budgets.Rounding) -> float:
    """The most that a step in the output's type rounds to zero, if fp32's own error goes that way too."""
    return r.output.smallest_subnormal * (0.5 + 2.0**-16)


def positions(shape: tp.Shape, axis: int, dtype: tp.DType = tp.INT32) -> tl.Tensor:
    """0, 1, 2... along one axis of `shape`, to be broadcast along the others."""
    sizes = [size if at == axis % len(shape) else 1 for at, size in enumerate(shape)]
    return tl.constant(f"positions{axis % len(shape)}", np.arange(shape[axis], dtype=dtype.numpy).reshape(sizes))


def from_the_end(index: tl.Tile, size: int) -> tl.Tile:
    """An index as int32, where a negative one counts from the end."""
    narrow = index.to(tp.INT32)
    return narrow if index.dtype.min == 0 else narrow - tl.maximum(tl.minimum(narrow, 0), -1) * size


def check_indices(indices: tp.Array, sizes: Any, what: str) -> None:
    """`sizes` is one size, or one for each entry of the indices' last axis."""
    outside = np.argwhere((indices < -np.asarray(sizes)) | (indices >= np.asarray(sizes)))
    if len(outside):
        where = tuple(outside[0])
        size = np.broadcast_to(sizes, indices.shape)[where]
        raise tp.BadInput(f"index {indices[where]} is out of range for {what}, of size {size}")


def tensor_at(request: tp.data.Request, at: int) -> tp.TensorType:
    operand = request.operands[at]
    assert isinstance(operand, tp.TensorType)
    return operand


def _along_axis(request: tp.data.Request) -> tp.Array:
    size = max(tensor_at(request, 0).shape[request.attributes["axis"][0]], 1)
    return request.uniform(-size, size - 1)


# Indices along the first operand's axis, counted from either end.
ALONG_AXIS = tp.data.Data("", _along_axis)


def one_shape(dtype: tp.DType, least_rank: int = 0) -> Iterator[tuple[tp.Shape, dict[str, Any]]]:
    """The usual shapes, and special values on the ragged one."""
    yield RAGGED, {"data": tp.data.SPECIAL, "smoke": True, **TILED}
    yield from ((shape, options) for shape, options in tp.suites.shapes() if len(shape) >= least_rank)
