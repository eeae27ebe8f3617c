"""Rewriting a tile program into the operations and types that PyPTO documents. Every rewrite is exact."""

from collections import deque
from dataclasses import replace

import numpy as np

from tileproof.errors import Unsupported
from tileproof.kernel.program import Apply, Cast, Expand, Node, Program, Scalar, Stage
from tileproof.scalars.dtypes import BF16, FP16, FP32, INT8, INT16, INT32, INT64, UINT8, DType, Shape
from tileproof.scalars.rounding import convert

_DIRECT_CASTS = {
    FP16: (FP32, INT32, INT16, INT8, UINT8),
    BF16: (FP32, INT32),
    FP32: (BF16, FP16, INT16, INT32, INT64),
    INT8: (FP16,),
    UINT8: (FP16,),
    INT16: (FP32, FP16),
    INT32: (FP32, INT16, INT64),
    INT64: (FP32, INT32),
}
# The docs list int16 too, but code generation refuses it.
_FILL_TYPES = (FP16, FP32, BF16, INT32)


def lower(program: Program) -> Program:
    return replace(program, stages=tuple(map(_lower_stage, program.stages)))


def _lower_stage(stage: Stage) -> Stage:
    def change(node: Node) -> Node:
        match node:
            case Cast():
                return _cast(node.args[0], node.dtype)
            case Expand():
                return _expand(stage, node.args[0], node.shape)
            case Apply():
                return _apply(stage, node)
        return node

    return stage.rewrite(change)


def _cast(value: Node, to: DType) -> Node:
    route = _cast_route(value.dtype, to)
    if route is None:
        raise Unsupported(f"no chain of PyPTO's casts takes {value.dtype} to {to} with one rounding")
    for step in route:
        value = Cast(step, value.shape, args=(value,))
    return value


def _cast_route(source: DType, to: DType) -> list[DType] | None:
    """The shortest chain of direct casts in which only the last step can change a value."""
    routes = deque([[source]])
    while routes:
        route = routes.popleft()
        if route[-1] is to:
            return route[1:]
        for step in _DIRECT_CASTS.get(route[-1], ()):
            # A float's conversion to an integer saturates, where one integer's to another must wrap.
            wraps_wrongly = source.is_integer and route[-1].is_float and to.is_integer and not to.holds(source)
            if step not in route and (not wraps_wrongly if step is to else step.holds(source)):
                routes.append([*route, step])
    return None


def _missing_axes(stage: Stage, value: Node, shape: Shape) -> list[int]:
    return [axis for axis, size in enumerate(shape) if value.shape[axis] != size and stage.view[axis] != 1]


def _expand(stage: Stage, value: Node, shape: Shape) -> Node:
    """`expand_clone` broadcasts one axis a call."""
    if isinstance(value, Scalar):
        return _fill(value, shape)
    for axis in _missing_axes(stage, value, shape):
        value = Expand(value.dtype, (*value.shape[:axis], shape[axis], *value.shape[axis + 1 :]), args=(value,))
    return value


def _fill(scalar: Scalar, shape: Shape) -> Node:
    # PyPTO 0.2.0's interpreter turns an infinite fp32 scalar into the greatest finite one; fp16's is safe.
    infinite = scalar.dtype is FP32 and np.isinf(scalar.value)
    for kind in _FILL_TYPES if infinite or scalar.dtype not in _FILL_TYPES else (scalar.dtype,):
        value = convert(scalar.value, kind)
        exact = convert(value, scalar.dtype).tobytes() == scalar.value.tobytes()
        if exact and _cast_route(kind, scalar.dtype) is not None:
            return _cast(Expand(kind, shape, args=(Scalar(kind, scalar.shape, value),)), scalar.dtype)
    raise Unsupported(f"pypto.full can't make the {scalar.dtype} value {scalar.value}")


def _apply(stage: Stage, node: Apply) -> Node:
    """An operation takes a scalar only as its second operand, and broadcasts along one axis."""
    args = list(node.args)
    if isinstance(args[0], Scalar):
        if node.primitive.commutative and not isinstance(args[1], Scalar):
            args.reverse()
        else:
            args[0] = _fill(args[0], node.shape)
    may_broadcast = True
    for at, arg in reversed(list(enumerate(args))):
        missing = [] if isinstance(arg, Scalar) else _missing_axes(stage, arg, node.shape)
        if missing and may_broadcast:
            may_broadcast = False
            shape = tuple(1 if axis == missing[-1] else size for axis, size in enumerate(node.shape))
            args[at] = _expand(stage, arg, shape)
        elif missing:
            args[at] = _expand(stage, arg, node.shape)
    return replace(node, args=tuple(args))
