"""Fitting a case to the shapes and operands that a user's kernel takes."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from tileproof.errors import Unsupported
from tileproof.implementations.declared import Declared
from tileproof.implementations.signature import Signature
from tileproof.scalars.dtypes import Shape
from tileproof.scalars.element import Element
from tileproof.spec.case import Case
from tileproof.spec.resizing import reshaped, validated


def check_operands(case: Case, signature: Signature, chosen: Collection[str], as_tensors: Collection[str]) -> None:
    """Raises Unsupported if the case has an attribute, a scalar or a broadcast that the kernel may not expect."""
    call = case.call
    for name in call.attributes:
        if not (signature.takes(name) or name in chosen or case.has_default(name)):
            raise Unsupported(f"{signature.name} does not take {name}, so give the value that it uses with --attr")
    for_operands = [each for each in signature.parameters or () if not signature.takes_by_name(each, call)]
    numbers = [each for each in for_operands if signature.is_scalar(each)]
    required_tensors = sum(each.default is each.empty for each in for_operands if not signature.is_scalar(each))
    for declared, operand in zip(call.declared, call.operands, strict=True):
        takes_a_number = any(each.default is each.empty or each.name == declared.name for each in numbers)
        if isinstance(operand, Element) and declared.name in as_tensors and not takes_a_number:
            raise Unsupported(f"{signature.name} takes {declared.name} as a tensor, but the case gives a scalar")
        # Given one tensor too few, the kernel would take the output for its last input.
        if operand is None and declared.name in as_tensors and required_tensors >= len(as_tensors):
            raise Unsupported(f"{signature.name} needs {declared.name}, but the case leaves it out")
    batch_axes = call.spec.batch_axes
    is_elementwise = batch_axes and batch_axes(*call.operands, **call.attributes) == call.outputs[0].ndim
    if is_elementwise and len({tensor.shape for tensor in call.inputs}) > 1 and not signature.kernel.broadcasts:
        raise Unsupported(f"{signature.name} is not declared to broadcast; if it does, use tp.adapter(broadcasts=True)")


def resized(case: Case, taken: Sequence[Declared], chosen: Mapping[str, Any]) -> Case:
    """Returns the case with input shapes that meet `taken`. Equal sizes stay equal, as K must in a matrix product."""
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
    # A checked axis counts from the front, which is wrong at another rank. So attributes are checked again as given.
    attributes = {name: value for name, value in case.call.attributes.items() if not case.has_default(name)}
    return validated(reshaped(case, shapes, {**attributes, **chosen}))
