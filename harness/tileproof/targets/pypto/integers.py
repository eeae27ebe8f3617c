"""Integer operations that PyPTO lacks, composed exactly from its int16, int32 and fp32 ones.

Every value here is stored in the signed dtype of its width. The argument `dtype` says how to interpret its bits.
"""

from tileproof.errors import Unsupported
from tileproof.kernel.primitives import Primitive, Trait
from tileproof.kernel.program import Cast, Node
from tileproof.scalars.dtypes import FP16, FP32, INT8, INT16, INT32, UINT32, DType
from tileproof.targets.pypto.forms import Forms, storage
from tileproof.targets.pypto.spellings import spelling

_GREATEST_FP32_IN_INT32 = 2**31 - 128


def value_of(forms: Forms, bits: Node, dtype: DType, to: DType) -> Node:
    """Returns a node with the number that `bits` represent when read as `dtype`, converted exactly to `to`."""
    if not to.holds(dtype):
        raise Unsupported(f"PyPTO would compute this in {to}, which can't represent every {dtype} value")
    value = forms.cast(bits, to)
    if dtype.kind == "signed":
        return value
    return forms.apply("sub", value, forms.apply("mul", _minus_one_if_negative(forms, value), 2**dtype.bits))


def narrowed(forms: Forms, value: Node, to: DType) -> Node:
    """Returns a node with the integer `value` wrapped to the narrower integer dtype `to`."""
    if value.dtype is storage(to):
        return value
    for step in (INT32, INT16):
        if value.dtype.bits > step.bits >= to.bits:
            value = forms.cast(value, step)
    if to.bits > 8:
        return value
    if to.bits < 8:
        raise Unsupported(f"PyPTO's operations don't take {to}")
    # PyPTO's casts from int64 and int32 wrap, but it casts to int8 only from fp16.
    low_byte = forms.apply("and", forms.apply("add", value, 128), 255)
    return forms.cast(Cast(FP16, value.shape, None, args=(forms.apply("sub", low_byte, 128),)), INT8)


def integer_operation(forms: Forms, primitive: Primitive, dtype: DType, args: list[Node]) -> Node:
    name, blind = primitive.name, Trait.SIGN_BLIND in primitive.traits
    if storage(dtype) in spelling(primitive).dtypes and (blind or dtype.kind == "signed"):
        return forms.apply(name, *args)
    if dtype.bits == 64:
        raise Unsupported("PyPTO has no arithmetic in 64 bits")
    if name == "where":
        return _where(forms, *args)
    if Trait.GIVES_BOOL in primitive.traits:
        return _comparison(forms, name, dtype, *args)
    if dtype is UINT32 and name in ("maximum", "minimum"):
        return _flip(forms, forms.apply(name, *(_flip(forms, arg) for arg in args)))
    if name == "floor_div":
        return narrowed(forms, _floor_div(forms, *(value_of(forms, arg, dtype, INT32) for arg in args)), dtype)
    for wider in (INT16, INT32):
        if wider in spelling(primitive).dtypes and wider.holds(dtype):
            values = (value_of(forms, arg, storage(dtype) if blind else dtype, wider) for arg in args)
            return narrowed(forms, forms.apply(name, *values), dtype)
    function, dtypes, *_ = spelling(primitive)
    raise Unsupported(f"pypto.{function} takes {', '.join(map(str, dtypes))}, and none can represent every {dtype}")


def _minus_one_if_negative(forms: Forms, value: Node) -> Node:
    return forms.apply("maximum", forms.apply("minimum", value, 0), -1)


def _flip(forms: Forms, bits: Node) -> Node:
    """Returns `bits` with the top bit flipped, so that uint32 values keep their order when compared as int32."""
    return forms.apply("add", bits, -(2**31))


def _where(forms: Forms, condition: Node, yes: Node, no: Node) -> Node:
    if yes.dtype is not INT32:
        chosen = forms.apply("where", condition, forms.cast(yes, FP32), forms.cast(no, FP32))
        return narrowed(forms, forms.cast(chosen, INT16), yes.dtype)
    one_or_zero = forms.cast(forms.apply("where", condition, forms.scalar(1, FP32), forms.scalar(0, FP32)), INT32)
    return forms.apply("add", forms.apply("mul", one_or_zero, forms.apply("sub", yes, no)), no)


def _comparison(forms: Forms, name: str, dtype: DType, a: Node, b: Node) -> Node:
    if FP32.holds(dtype):
        return forms.apply(name, value_of(forms, a, dtype, FP32), value_of(forms, b, dtype, FP32))
    if name not in ("eq", "ne"):
        a, b = (_flip(forms, a), _flip(forms, b)) if dtype is UINT32 else (a, b)
        # a < b where their maximum is not a, and a > b where their minimum is not.
        b = forms.apply("maximum" if name in ("lt", "ge") else "minimum", a, b)
        name = "ne" if name in ("lt", "gt") else "eq"
    # Rounding to fp32 never turns a difference into zero.
    return forms.apply(name, forms.cast(forms.apply("sub", a, b), FP32), 0)


def _floor_div(forms: Forms, a: Node, b: Node) -> Node:
    """Returns a // b for int32. Two fp32 divisions come within 1 of it, and the remainder's sign corrects the rest."""
    divisor, remainder, steps = forms.cast(b, FP32), a, []
    for _ in range(2):
        guess = forms.apply(
            "minimum", forms.apply("div", forms.cast(remainder, FP32), divisor), _GREATEST_FP32_IN_INT32
        )
        steps.append(forms.cast(guess, INT32, "rint"))
        remainder = forms.apply("sub", remainder, forms.apply("mul", steps[-1], b))
    agreement = forms.apply("mul", forms.cast(remainder, FP32), divisor)
    overshoot = forms.cast(_minus_one_if_negative(forms, agreement), INT32)
    return forms.apply("add", forms.apply("add", *steps), overshoot)
