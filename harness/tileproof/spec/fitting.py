"""Fitting an operator's cases to what a user's own kernel takes."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from tileproof.errors import BadInput, Unsupported
from tileproof.kernel.folding import HIGHEST_RANK
from tileproof.kernel.tiling import Tiling
from tileproof.kernel.tracing import TensorType
from tileproof.scalars.dtypes import Shape
from tileproof.scalars.element import Element
from tileproof.spec.call import LAYOUTS, Call
from tileproof.spec.case import Case
from tileproof.spec.own_kernel import OwnKernel
from tileproof.spec.resizing import reshaped, validated

_ALIGNED = 64


def check_pypto_shapes(call: Call) -> None:
    if not all(tensor.size and 0 < tensor.ndim <= HIGHEST_RANK for tensor in (*call.inputs, *call.outputs)):
        raise Unsupported(f"PyPTO takes tensors of 1 to {HIGHEST_RANK} axes that are not empty")


def fit_suite(
    suite: Sequence[tuple[Case, bool]],
    own: OwnKernel,
    chosen: Mapping[str, Any],
    as_tensors: Collection[str],
    left_out: Counter[str],
) -> list[tuple[Case, bool]]:
    """The cases that suit the kernel, each with whether it is a smoke case. `left_out` counts the others by reason.

    `chosen` holds the attributes that the user has set, and `as_tensors` the operands that are ever tensors.
    """
    kept = []
    for case, smoke in suite:
        try:
            if not any(tensor.ndim for tensor in (*case.call.inputs, *case.call.outputs)):
                advice = " unless you ask with --shape scalar" * (not own.on_pypto)
                raise Unsupported(f"a tensor of no axes is not tried{advice}")
            kept.append((_suited(_resized(case, own, chosen), own, chosen, as_tensors), smoke))
        except Unsupported as refusal:
            left_out[str(refusal)] += 1
        except BadInput:
            left_out[f"they can't be brought to a shape that {own.name} takes"] += 1
    return kept


def more_shapes(suite: Sequence[Case]) -> list[Case]:
    """The kernel's tiling is unknown, so every suite gets a shape that no tile cuts short, and the largest."""
    ordinary = [case for case in suite if case.largest_tensor > 1 and not any(data.name for data in case.data)]
    return [*ordinary[:1], *_aligned(ordinary[:1]), *sorted(ordinary, key=lambda case: case.largest_tensor)[-1:]]


def in_each_layout(case: Case) -> list[Case]:
    """PyPTO's jit takes only contiguous tensors."""
    own = case.call.spec.own_kernel
    layouts = LAYOUTS if own and own.strided and not own.on_pypto else ()
    return [replace(case, call=replace(case.call, layout=layout)) for layout in layouts]


def _suited(case: Case, own: OwnKernel, chosen: Collection[str], as_tensors: Collection[str]) -> Case:
    call = case.call
    tiling = Tiling(*(sizes if own.takes(name) else None for name, sizes in vars(case.tiling).items()))
    own.plan(call, tiling)
    if own.on_pypto:
        check_pypto_shapes(call)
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
    if is_elementwise and len({tensor.shape for tensor in call.inputs}) > 1 and not own.broadcasts:
        raise Unsupported(f"{own.name} is not declared to broadcast")
    return replace(case, tiling=tiling)


def _requires(own: OwnKernel, call: Call, count: int) -> bool:
    """Whether it needs so many tensors. Given one fewer, it would take the output for the last of them."""
    tensors = [each for each in own.parameters or () if not own.is_scalar(each) and not own.takes_by_name(each, call)]
    return sum(each.default is each.empty for each in tensors) >= count


def _resized(case: Case, own: OwnKernel, chosen: Mapping[str, Any]) -> Case:
    """Sizes that were equal stay equal, as K does in a matrix product."""
    old = [tensor.shape for tensor in case.call.inputs]
    fitted = [declared.fitted(shape) for declared, shape in zip(own.declared, old, strict=False)]
    pairs = [(before, after) for before, after in zip(old, fitted, strict=False) if before != after]
    if not pairs:
        return case
    sizes = {a: b for before, after in pairs for a, b in zip(before[::-1], after[::-1], strict=False) if a != b}

    def follow(shape: Shape) -> Shape:
        return dict(pairs).get(shape) or tuple(sizes.get(size, size) for size in shape)

    shapes = list(map(follow, old))
    shapes[: len(fitted)] = [declared.fitted(shape) for declared, shape in zip(own.declared, shapes, strict=False)]
    # An axis is settled as counted from the front, so at another rank it is settled again from how it was given.
    attributes = {name: value for name, value in case.call.attributes.items() if not case.has_default(name)}
    return validated(reshaped(case, shapes, {**attributes, **chosen}))


def _aligned(cases: Sequence[Case]) -> Iterator[Case]:
    def rounded_up(tensor: TensorType) -> Shape:
        return tuple(-(-size // _ALIGNED) * _ALIGNED if size > 16 else size for size in tensor.shape)

    for case in cases:
        own = case.call.spec.own_kernel
        assert own is not None
        with suppress(BadInput, Unsupported):
            aligned = validated(_resized(reshaped(case, list(map(rounded_up, case.call.inputs))), own, {}))
            own.plan(aligned.call, aligned.tiling)
            yield aligned
