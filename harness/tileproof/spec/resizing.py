"""Copies of a case at other sizes: smaller ones to shrink a failure, and random ones."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from tileproof.errors import BadInput
from tileproof.kernel.tiling import Tiling
from tileproof.kernel.tracing import TensorType
from tileproof.scalars.dtypes import Array, DType, Shape
from tileproof.scalars.stream import Stream
from tileproof.spec import data
from tileproof.spec.call import Given
from tileproof.spec.case import Case, make_case
from tileproof.spec.sample import Sample
from tileproof.spec.spec import Spec

# This holds, for each input, the positions that are kept on each of its axes.
Cuts: TypeAlias = tuple[tuple[range, ...], ...]

_MOST_RANDOM_ELEMENTS = 40_000
_MOST_MISSES = 50
_FLOAT_DATA = (data.CONSTANT, data.NARROW, data.SORTED, data.ALTERNATING, data.POSITIVE, data.WIDE, data.RARE)


def cut_down(case: Case, cuts: Cuts, tiling: Tiling) -> Case:
    """Returns a smaller case whose inputs are slices of this case's, so that the values that made it fail remain."""

    def part(at: int) -> data.Data:
        def draw(_: data.Request) -> Array:
            return np.array(case.generate_inputs()[at][tuple(slice(kept.start, kept.stop) for kept in cuts[at])])

        return data.Data("shrunk", draw)

    operands = _with_shapes(case, [tuple(map(len, kept)) for kept in cuts])
    sample = Sample(operands, case.call.attributes, list(map(part, range(len(cuts)))), tiling, smoke=False)
    smaller = make_case(case.call.spec, case.call.dtype, sample, case.seed)
    return replace(smaller, call=replace(smaller.call, layout=case.call.layout))


def random_cases(spec: Spec, dtype: DType, seed: int) -> Iterator[Case]:
    """Yields the spec's samples with random sizes and data, until no more are valid. Equal sizes stay equal."""
    stream = Stream(f"random cases/{spec.name}/{dtype}/{seed}")
    samples = list(spec.samples(dtype))

    def between(low: int, high: int) -> int:
        return int(stream.integers(low, high, 1)[0])

    def size() -> int:
        return between(1, 1 << between(1, 13))

    misses = 0
    while samples and (misses := misses + 1) < _MOST_MISSES:
        sample = samples[between(0, len(samples) - 1)]
        if dtype.is_float and sample.data is None and between(0, 1) and spec.any_data:
            sample = replace(sample, data=_FLOAT_DATA[between(0, len(_FLOAT_DATA) - 1)])
        case = make_case(spec, dtype, sample, between(0, 2**31))
        for _ in range(20):
            sizes = {old: size() for tensor in case.call.inputs for old in tensor.shape if old > 1 and between(0, 3)}
            with suppress(BadInput):
                resized = reshaped(case, [tuple(sizes.get(n, n) for n in x.shape) for x in case.call.inputs])
                if resized.largest_tensor <= _MOST_RANDOM_ELEMENTS:
                    yield validated(resized)
                    misses = 0
                    break


def reshaped(case: Case, shapes: Sequence[Shape], attributes: Mapping[str, Any] | None = None) -> Case:
    attributes = case.call.attributes if attributes is None else attributes
    sample = Sample(_with_shapes(case, shapes), attributes, case.data, case.tiling, smoke=False)
    return make_case(case.call.spec, case.call.dtype, sample, case.seed)


def validated(case: Case) -> Case:
    """Returns the case, or raises BadInput if its generated inputs are not valid, such as an index out of range."""
    if case.call.spec.validate:
        case.call.validate(case.generate_inputs())
    return case


def _with_shapes(case: Case, shapes: Sequence[Shape]) -> tuple[Given, ...]:
    remaining = iter(shapes)
    return tuple(TensorType(next(remaining), o.dtype) if isinstance(o, TensorType) else o for o in case.given)
