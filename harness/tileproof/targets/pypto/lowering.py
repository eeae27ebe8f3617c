"""Rewriting a tile program into the operations and types that PyPTO documents. No rewrite loses accuracy.

PyPTO computes on hardly any unsigned type, so an unsigned tensor is passed as the signed type of its width.
"""

import math
from dataclasses import replace

from tileproof.errors import Unsupported
from tileproof.kernel.program import Apply, Cast, Expand, Node, Program, Reduce, Scalar, Scan, Sort, Stage
from tileproof.scalars.dtypes import BOOL, FP16, FP32, INT32, INT64, DType
from tileproof.scalars.rounding import Mode, convert
from tileproof.targets.pypto.forms import Forms, storage
from tileproof.targets.pypto.integers import integer_operation, narrowed, value_of
from tileproof.targets.pypto.memory import with_places
from tileproof.targets.pypto.spellings import spelling


def lower(program: Program) -> Program:
    return replace(program, stages=tuple(stage.with_steps(_lower_stage) for stage in program.stages))


def _lower_stage(stage: Stage) -> Stage:
    if any(isinstance(node, Scan) and node.dtype.is_integer for node in stage.nodes):
        # On integers, 0.2.0's cumsum loses a tail view's valid shape.
        stage = replace(stage, view=stage.extent, trips=(1,) * len(stage.extent))
    forms = Forms(stage)
    lowered: dict[Node, Node] = {}
    for node in stage.nodes:
        lowered[node] = _lower(forms, node, [lowered[arg] for arg in node.args])

    def stored(node: Node) -> Node:
        """Returns the lowered node in its full shape, which a store needs even on an axis whose view size is 1."""
        value = forms.expand(lowered[node], node.shape)
        return value if value.shape == node.shape else Expand(value.dtype, node.shape, args=(value,))

    stores = (
        replace(store, value=stored(store.value), rows=store.rows and lowered[store.rows]) for store in stage.stores
    )
    return with_places(replace(stage, stores=tuple(stores)))


def _lower(forms: Forms, node: Node, args: list[Node]) -> Node:
    dtype = node.args[-1].dtype if args else node.dtype
    match node:
        case Scalar():
            return Scalar(storage(dtype), node.shape, convert(node.value, storage(dtype)))
        case Cast():
            return _cast(forms, args[0], dtype, node.dtype, node.mode)
        case Expand():
            return forms.expand(args[0], node.shape)
        case Apply() if dtype.is_integer:
            return integer_operation(forms, node.primitive, dtype, args)
        case Apply() if dtype is BOOL and BOOL not in spelling(node.primitive).dtypes:
            kept = 1 if node.primitive.name == "where" else 0  # The condition stays a bool.
            numbers = [*args[:kept], *(_cast(forms, arg, BOOL, FP16, None) for arg in args[kept:])]
            result = forms.apply(node.primitive.name, *numbers)
            return result if result.dtype is BOOL else forms.apply("ne", result, 0)
        case Apply() if node.primitive.name == "log1p":
            return _log1p(forms, args[0])
        case Apply():
            return forms.apply(node.primitive.name, *args)
        case Reduce() if dtype not in spelling(node.reduction).dtypes:
            return _through_fp32(forms, node, args[0], dtype)
        case Sort() if dtype is not FP32:
            return _through_fp32(forms, node, args[0], dtype)
        case Scan() if dtype.is_integer and dtype.bits < 64:  # pypto.cumsum gives int64 for integers.
            sums = replace(node, dtype=INT64, args=(forms.cast(args[0], INT32),))
            return narrowed(forms, forms.cast(sums, INT32), dtype)
    return replace(node, dtype=storage(node.dtype), args=tuple(args))


def _log1p(forms: Forms, x: Node) -> Node:
    """Returns log(1 + x). From 2^24 on, that is log(x) in fp32, where 0.2.0's log1p can overflow or give NaN."""
    return forms.apply("where", forms.apply("ge", x, 2**24), forms.apply("log", x), forms.apply("log1p", x))


def _through_fp32(forms: Forms, node: Reduce | Sort, value: Node, dtype: DType) -> Node:
    """Returns the reduction or sort computed in fp32. Raises Unsupported if fp32 would not give the exact result."""
    name = node.reduction.name if isinstance(node, Reduce) else "argsort"
    reach = max(dtype.max, -dtype.min) * (value.shape[node.axis] if name == "sum" else 1)
    if not FP32.holds(dtype) or (name in ("sum", "prod") and (dtype.is_float or name == "prod" or reach > 2**24)):
        raise Unsupported(f"pypto.{name} does not take {dtype}, and computing it in fp32 would not be exact")
    wide = forms.cast(value, FP32) if dtype.is_float else value_of(forms, value, dtype, FP32)
    if isinstance(node, Sort):
        return replace(node, args=(wide,))
    pad = 0 if name == "sum" else math.copysign(math.inf, node.pad - 0.5)
    return narrowed(forms, forms.cast(replace(node, dtype=FP32, pad=pad, args=(wide,)), INT32), dtype)


def _cast(forms: Forms, value: Node, dtype: DType, to: DType, mode: Mode | None) -> Node:
    if isinstance(value, Scalar):
        return Scalar(storage(to), value.shape, convert(convert(value.value, to), storage(to)))
    if dtype is BOOL:
        value, dtype = forms.apply("where", value, forms.scalar(1, FP16), forms.scalar(0, FP16)), FP16
    if to is BOOL:
        return forms.apply("ne", value if dtype.is_float else forms.cast(value, FP32), 0)
    if dtype.is_float and to.is_integer:
        if to.kind == "signed" and forms.can_cast(dtype, to):
            return forms.cast(value, to, mode)
        if to.bits == 64:
            raise Unsupported("PyPTO can't cast a float to uint64 values of 2^63 or more")
        return narrowed(forms, forms.cast(value, INT64 if to.bits == 32 else INT32, mode), to)
    if dtype.is_integer and to.is_integer and to.bits <= dtype.bits:
        return narrowed(forms, value, to)
    if dtype.kind == "unsigned":
        value = value_of(forms, value, dtype, FP32 if to.is_float else INT32)
    return forms.cast(value, storage(to), mode)
