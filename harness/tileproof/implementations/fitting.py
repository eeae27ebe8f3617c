"""Fitting a case to the shapes and operands that a user's kernel takes."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from tileproof.errors import Unsupported
from tileproof.implementations.declared import Declared
from tileproof.implementations.signature import Signature
from tileproof.scalars.dtypes import Shape
from tileproof.scalars.element import Element
from tileproof.spec.call import Call
from tileproof.spec.case import Case
from tileproof.spec.resizing import reshaped, validated


def check_operands(case: Case, own: Signature, chosen: Collection[str], as_tensors: Collection[str]) -> None:
    """Raises Unsupported if the case has an attribute, a scalar or a broadcast that the kernel may not expect."""
    call = case.call
    for name in call.attributes:
        if not (own.takes(name) or name in chosen or case.has_default(name)):
            raise Unsupported(f"{own.name} does not take {name}, so give its value with --attr")
    numbers = [each for each in own.parameters or () if own.is_scalar(each) and not own.takes_by_name(each, call)]
    for declared, operand in zip(call.declared, call.operands, strict=True):
        takes_a_number = any(each.default is each.empty or each.name == declared.name for each in numbers)
        if isinstance(operand, Element) and declared.name in as_tensors and not takes_a_number:
            raise Unsupported(f"{own.name} takes {declared.name} as a tensor")
        if operand is None and declared.name in as_tensors and _requires(own, call, len(as_tensors)):
            raise Unsupported(f"{own.name} needs {declared.name}")
    is_elementwise = (
        call.spec.batch_axes and call.spec.batch_axes(*call.operands, **call.attributes) == call.outputs[0].ndim
    )
    if is_elementwise and len({tensor.shape for tensor in call.inputs}) > 1 and not own.kernel.broadcasts:
        raise Unsupported(f"{own.name} is not declared to broadcast")


def _requires(own: Signature, call: Call, count: int) -> bool:
    """Whether it needs so many tensors. Given one fewer, it would take the output for the last of them."""
    tensors = [each for each in own.parameters or () if not own.is_scalar(each) and not own.takes_by_name(each, call)]
    return sum(each.default is each.empty for each in tensors) >= count


def resized(case: Case, taken: Sequence[Declared], chosen: Mapping[str, Any]) -> Case:
    """Sizes that were equal stay equal, as K does in a matrix product."""
    old = [tensor.shape for tensor in case.call.inputs]
    fitted = [declared.fitted(shape) for declared, shape in zip(taken, old, strict=False)]
    pairs = [(before, after) for before, after in zip(old, fitted, strict=False) if before != after]
    if not pairs:
        return case
    sizes = {a: b for before, after in pairs for a, b in zip(before[::-1], after[::-1], strict=False) if a != b}

    def follow(shape: Shape) -> Shape:
        return dict(pairs).get(shape) or tuple(sizes.get(size, size) for size in shape)

    shapes = list(map(follow, old))
    shapes[: len(fitted)] = [declared.fitted(shape) for declared, shape in zip(taken, shapes, strict=False)]
    # An axis is settled as counted from the front, so at another rank it is settled again from how it was given.
    attributes = {name: value for name, value in case.call.attributes.items() if not case.has_default(name)}
    return validated(reshaped(case, shapes, {**attributes, **chosen}))
