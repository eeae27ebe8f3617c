"""Cases of random sizes and data, for the nightly suite."""

import math
from collections.abc import Iterator
from dataclasses import replace

from tileproof.budget.traced.budget import Traced
from tileproof.errors import BadInput
from tileproof.scalars.dtypes import DType
from tileproof.scalars.stream import Stream
from tileproof.spec import data
from tileproof.spec.case import Case, make_case
from tileproof.spec.sizes import FreeSizes
from tileproof.spec.spec import Spec

_MOST_ELEMENTS = 40_000
_MOST_BUILT_ELEMENTS = 1 << 24
_MOST_MISSES = 50
_FLOAT_DATA = (data.CONSTANT, data.NARROW, data.SORTED, data.ALTERNATING, data.POSITIVE, data.WIDE, data.RARE)


def random_cases(spec: Spec, dtype: DType, seed: int) -> Iterator[Case]:
    """Yields the spec's samples with random sizes and data, until no more are valid. Equal sizes stay equal."""
    stream = Stream(f"random cases/{spec.name}/{dtype}/{seed}")
    samples = list(spec.samples(dtype))
    # A fused reference can hold the square of a size, as attention's scores do, and tracing it keeps several copies.
    most_bits = 10 if isinstance(spec.budget, Traced) else 13

    def between(low: int, high: int) -> int:
        return int(stream.integers(low, high, 1)[0])

    misses = 0
    while samples and (misses := misses + 1) < _MOST_MISSES:
        sample = samples[between(0, len(samples) - 1)]
        if dtype.is_float and sample.data is None and between(0, 1) and spec.any_data:
            sample = replace(sample, data=_FLOAT_DATA[between(0, len(_FLOAT_DATA) - 1)])
        try:
            free = FreeSizes(make_case(spec, dtype, sample, between(0, 2**31)))
        except BadInput:  # The suite has reported that the reference refuses this sample.
            continue
        for _ in range(20):
            names = [name for name in free.usual if name not in free.allowed and between(0, 3)]
            sizes = {name: between(1, 1 << between(1, most_bits)) for name in names}
            # With named sizes, making a case runs its reference, so a large one must be refused before that.
            growth = (
                math.prod(max(size / max(free.usual[name], 1), 1) for name, size in sizes.items()) if spec.sizes else 0
            )
            if growth * free.case.largest_tensor <= _MOST_BUILT_ELEMENTS and (
                case := free.attempt(sizes, max(_MOST_ELEMENTS, free.case.largest_tensor if spec.sizes else 0))
            ):
                yield case
                misses = 0
                break
