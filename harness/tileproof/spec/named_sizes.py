"""The short way to write a fused operator: a reference, and its operands' shapes with named sizes."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import Any, NoReturn

import numpy as np

from tileproof.errors import BadInput, prefixing_errors, running_spec_code
from tileproof.kernel.tracing import TensorType
from tileproof.scalars.dtypes import FLOATS, Array, DType, Shape, as_dtype
from tileproof.scalars.element import Element
from tileproof.spec import data
from tileproof.spec.declaration import Declaration
from tileproof.spec.from_inputs import spec_of_inputs
from tileproof.spec.inputs import Shaped
from tileproof.spec.libraries import in_its_library, result_types, weight_types
from tileproof.spec.pairwise import remaining_pairs
from tileproof.spec.sample import Sample, sample
from tileproof.spec.spec import NamedSizes, Operand, Spec
from tileproof.spec.user_kernel import user_kernel

# Each row is one case: the size of the last axis, of the one before it, of any others, and whether it is a smoke case.
_SIZES = (
    (100, 37, 3, True),
    (128, 32, 2, True),
    (33, 1, 1, True),
    (1, 9, 2, False),
    (31, 7, 5, False),
    (1030, 66, 1, False),
    (64, 130, 4, False),
)


def operator(
    name: str,
    reference: Callable[..., Any],
    operands: Mapping[str, str | Shaped | Element | float] | None = None,
    *,
    inputs: Any = None,
    fixed: Collection[str] = (),
    kernel: Callable[..., Any] | None = None,
    sizes: Mapping[str, int | Sequence[int]] | None = None,
    dtypes: Sequence[Any] | None = None,
    output_dtypes: Sequence[Any] = (),
    **fields: Any,
) -> Spec:
    """Returns a spec made from a reference, and either its operands' shapes or the `inputs` of an existing test."""
    choices = {key: np.atleast_1d(each).tolist() for key, each in (sizes or {}).items()}
    listed, fields["user_kernel"] = list(map(as_dtype, dtypes or ())), kernel and user_kernel(kernel)
    if (operands is None) == (inputs is None):
        raise BadInput(f"{name}: give either its operands' shapes or `inputs`")
    if operands is None:
        return spec_of_inputs(
            name, reference, inputs, choices, [fixed] if isinstance(fixed, str) else fixed, listed, fields
        )
    if fixed:
        raise BadInput(f"{name}: `fixed` is for `inputs`; to hold a named size, list its one value in `sizes`")
    return _spec_of_shapes(Declaration(name, operands, choices), reference, listed, output_dtypes, fields)


def _spec_of_shapes(
    declared: Declaration,
    reference: Callable[..., Any],
    dtypes: list[DType],
    output_dtypes: Sequence[Any],
    fields: dict[str, Any],
) -> Spec:
    name, given, choices = declared.name, declared.operands, declared.allowed
    all_typed = all(each.dtype for each in declared.tensors.values())

    def declare(key: str, each: Shaped | Element) -> Operand:
        if isinstance(each, Element):
            return Operand(key, scalar=True, dtypes=(each.dtype,) if all_typed else None)
        values = data.Data("", partial(_generated, key, each.generate)) if each.generate else data.UNIFORM
        return Operand(
            key, dtypes=(each.dtype,) if each.dtype else None, domain=each.domain, data=values, pack=each.pack
        )

    @cache
    def results(dtype: DType, sizes: tuple[tuple[str, int], ...], *attributes: tuple[str, Any]) -> list[TensorType]:
        trial = declared.trial_values(dtype, dict(sizes))
        with running_spec_code(f"with {declared.describe(dict(sizes))}, the reference"):
            return result_types(reference, trial, dict(attributes), dtype)

    def output(*tensors: Any, **attributes: Any) -> tuple[TensorType, ...]:
        pairs = zip(given.values(), tensors, strict=True)
        dtype = next((x.dtype for each, x in pairs if isinstance(each, Shaped) and each.dtype is None), case_dtypes[0])
        made = results(dtype, tuple(declared.sizes_of(tensors).items()), *attributes.items())
        chosen = [each and as_dtype(each) for each in (*output_dtypes, *[None] * len(made))]
        return tuple(TensorType(out.shape, wanted or out.dtype) for out, wanted in zip(made, chosen, strict=False))

    def sizes_at(row: int) -> dict[str, int]:
        last, second, other, _ = _SIZES[row % len(_SIZES)]
        axes = declared.names_of_first_operand()
        found = {each: other if each in axes else second + 3 + 8 * at for at, each in enumerate(declared.names)}
        found |= {key: size for key, size in zip(axes[::-1], (last, second), strict=False) if key}
        return declared.with_room(found | {key: each[row % len(each)] for key, each in choices.items()})

    def sample_at(dtype: DType, sizes: Mapping[str, int], **options: Any) -> Sample:
        return sample(*declared.operands_at(declared.with_room(sizes)), **options)

    def is_accepted(dtype: DType, sizes: Mapping[str, int]) -> bool:
        with suppress(BadInput):
            declared.check_room(sizes)
            return bool(results(dtype, tuple(sizes.items()), *usual.items()))
        return False

    def samples(dtype: DType) -> Iterator[Sample]:
        first = next((sizes_at(row) for row in (0, 1) if is_accepted(dtype, sizes_at(row))), None)
        if first is None:
            refuse(dtype)
        longest = max(map(len, choices.values()), default=0)
        for row in range(max(len(_SIZES), longest)):
            yield sample_at(dtype, sizes_at(row), smoke=row < longest or _SIZES[row][-1])
        for row, found in enumerate(remaining_pairs(choices)):
            yield sample_at(dtype, sizes_at(row % 3) | found, smoke=True)
        leading, *others = declared.tensors.values()
        takes_any = (leading.dtype or dtype) is dtype and leading.domain == Shaped.domain and not leading.generate
        for values in (data.NEGATIVE, data.POSITIVE, data.WHOLE, data.CONSTANT) if dtype.is_float and takes_any else ():
            yield sample_at(dtype, first, data=[values, *[None] * len(others)])

    def refuse(dtype: DType) -> NoReturn:
        """Raises BadInput with the reference's error, and with the operand whose declaration is the likely cause."""

        def runs(values: Sequence[Array]) -> bool:
            with suppress(Exception):
                return bool(result_types(reference, values, usual, dtype))
            return False

        try:
            declared.check_room(sizes_at(0))
            results(dtype, tuple(sizes_at(0).items()), *usual.items())
        except BadInput as error:
            raise BadInput(f"{name}: {declared.contradiction(dtype, sizes_at(0), runs)}{error}") from None
        raise AssertionError

    def shapes_for(shape: Shape) -> list[Any]:
        return declared.operands_at(declared.with_room(sizes_at(0) | declared.sizes_in_option(shape)))

    def only_type(outputs: Sequence[Any]) -> list[DType]:
        """Returns a list with the first float dtype among the outputs and operands, or else the first dtype."""
        found = [as_dtype(each) for each in (*outputs, *(operand.dtype for operand in given.values())) if each]
        return sorted(found, key=lambda dtype: not dtype.is_float)[:1]

    case_dtypes = dtypes or (only_type(output_dtypes) if all_typed else weight_types(reference) or list(FLOATS))
    numbers = tuple(at for at, each in enumerate(given.values()) if isinstance(each, Element))
    usual = {key: each.default for key, each in fields.get("attributes", {}).items()}
    plain = reference
    for row in (0, 1):  # The reference may take only aligned sizes.
        trial = declared.trial_values(case_dtypes[0], sizes_at(row))
        reference, keys = in_its_library(name, plain, trial, usual, numbers, case_dtypes[0])
        if is_accepted(case_dtypes[0], sizes_at(row)):
            break
    if all_typed and not dtypes:
        with running_spec_code(f"{name}'s reference"):
            returned = result_types(reference, trial, usual, case_dtypes[0])
            case_dtypes = only_type([*output_dtypes, *(each.dtype for each in returned)])
    defaults: dict[str, Any] = {"samples": samples, "shapes_for": shapes_for, "any_data": False, "output_names": keys}
    return Spec(
        name=name,
        operands=[declare(key, each) for key, each in given.items()],
        reference=reference,
        dtypes=case_dtypes,
        output=output,
        sizes=NamedSizes(sizes_at(0), sample_at, declared.sizes_of, choices),
        **defaults | fields,
    )


def _generated(name: str, generate: Callable[[data.Request], Array], request: data.Request) -> Array:
    with prefixing_errors(name):
        return generate(request)
