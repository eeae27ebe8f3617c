"""Building nodes that obey PyPTO's rules for casts, scalar operands and broadcasts."""

from collections import deque
from functools import cache

import numpy as np

from tileproof.errors import Unsupported
from tileproof.kernel.primitives import PRIMITIVES, Trait
from tileproof.kernel.program import Apply, Cast, Expand, Node, Scalar, Stage
from tileproof.scalars.dtypes import BF16, BOOL, FP16, FP32, INT8, INT16, INT32, INT64, DType, Shape, as_dtype
from tileproof.scalars.rounding import Mode, convert
from tileproof.targets.pypto.spellings import spelling

_DIRECT_CASTS = {
    FP16: (FP32, INT32, INT16, INT8),
    BF16: (FP32, INT32),
    FP32: (BF16, FP16, INT16, INT32, INT64),
    INT8: (FP16,),
    INT16: (FP32, FP16),
    INT32: (FP32, INT16, INT64),
    INT64: (FP32, INT32),
}
# The docs list int16 too, but code generation refuses it.
_FILL_TYPES = (FP16, FP32, BF16, INT32)
_BROADCASTING = ("add", "sub", "mul", "div", "maximum", "minimum")


def storage(dtype: DType) -> DType:
    return as_dtype(f"int{dtype.bits}") if dtype.kind == "unsigned" else dtype


class Forms:
    def __init__(self, stage: Stage) -> None:
        self.stage = stage

    def scalar(self, value: float, dtype: DType) -> Scalar:
        return Scalar(dtype, (1,) * len(self.stage.extent), convert(np.asarray(value), dtype))

    def can_cast(self, source: DType, to: DType) -> bool:
        return _cast_route(source, to) is not None

    def cast(self, value: Node, to: DType, mode: Mode | None = None) -> Node:
        if isinstance(value, Scalar):
            return Scalar(to, value.shape, convert(value.value, to, mode))
        route = _cast_route(value.dtype, to)
        if route is None:
            raise Unsupported(f"PyPTO can't cast {value.dtype} to {to} with at most one rounding")
        for step in route:
            value = Cast(step, value.shape, mode if step is to else None, args=(value,))
        return value

    def expand(self, value: Node, shape: Shape) -> Node:
        """Returns `value` broadcast to `shape`, one axis at a time, as PyPTO's `expand_clone` requires."""
        if isinstance(value, Scalar):
            return self._fill(value, shape)
        for axis in self._missing_axes(value, shape):
            wider = (*value.shape[:axis], shape[axis], *value.shape[axis + 1 :])
            value = Expand(value.dtype, wider, args=(value,))
        return value

    def apply(self, name: str, *operands: Node | float) -> Node:
        """Returns a node that applies the primitive `name`, with operands expanded where PyPTO requires it.

        A PyPTO call takes a scalar only as its second operand, and broadcasts along at most one axis.
        """
        primitive = PRIMITIVES[name]
        dtype = [operand for operand in operands if isinstance(operand, Node)][-1].dtype
        args = [operand if isinstance(operand, Node) else self.scalar(operand, dtype) for operand in operands]
        if dtype is BF16 and Trait.GIVES_BOOL in primitive.traits:  # From 9.1 on, PyPTO compares no bf16.
            args = [self.cast(arg, FP32) for arg in args]
        shape = np.broadcast_shapes(*(arg.shape for arg in args))
        if isinstance(args[0], Scalar) and Trait.COMMUTES in primitive.traits:
            args.reverse()
        may_broadcast = name in _BROADCASTING
        for at, arg in reversed(list(enumerate(args))):
            if isinstance(arg, Scalar):
                # The interpreter's where fails on two scalars.
                one_of_two = name == "where" and (at == 2 or not isinstance(args[2], Scalar))
                stays = at > 0 and (spelling(primitive).takes_scalar or one_of_two)
                safe = spelling(primitive).finite_second or not _is_infinite_fp32(arg)
                args[at] = arg if stays and safe else self._fill(arg, shape)
            elif (missing := self._missing_axes(arg, shape)) and may_broadcast:
                may_broadcast = False
                args[at] = self.expand(arg, tuple(1 if axis == missing[-1] else n for axis, n in enumerate(shape)))
            else:
                args[at] = self.expand(arg, shape)
        return Apply(BOOL if Trait.GIVES_BOOL in primitive.traits else dtype, shape, primitive, args=tuple(args))

    def _missing_axes(self, value: Node, shape: Shape) -> list[int]:
        return [axis for axis, size in enumerate(shape) if value.shape[axis] != size and self.stage.view[axis] != 1]

    def _fill(self, scalar: Scalar, shape: Shape) -> Node:
        if scalar.dtype is BOOL:
            return self.apply("ne", self._fill(self.scalar(int(scalar.value), FP16), shape), 0)
        direct = scalar.dtype in _FILL_TYPES and not _is_infinite_fp32(scalar)
        for dtype in (scalar.dtype,) if direct else _FILL_TYPES:
            value = convert(scalar.value, dtype)
            held = (value.item() == scalar.value.item() or value != value) and dtype.is_float >= scalar.dtype.is_float
            if held and self.can_cast(dtype, scalar.dtype):
                return self.cast(Expand(dtype, shape, args=(Scalar(dtype, scalar.shape, value),)), scalar.dtype)
        raise Unsupported(f"pypto.full can't fill with this {scalar.dtype} value: it must be exact in int32 or fp32")


def _is_infinite_fp32(scalar: Scalar) -> bool:
    """Returns whether the scalar is an fp32 infinity, which PyPTO 0.2.0's interpreter wrongly makes finite."""
    return scalar.dtype is FP32 and bool(np.isinf(scalar.value))


@cache
def _cast_route(source: DType, to: DType) -> list[DType] | None:
    """Returns the dtypes of the shortest chain of PyPTO casts in which only the last can change a value, or None."""
    if source in (INT32, INT64) and to is FP16:
        return [FP32, FP16]  # Any integer that fp32 rounds is infinite in fp16 anyway.
    routes = deque([[source]])
    while routes:
        route = routes.popleft()
        if route[-1] is to:
            return route[1:]
        for step in _DIRECT_CASTS.get(route[-1], ()):
            if step not in route and (step is to or step.holds(source)):
                routes.append([*route, step])
    return None
