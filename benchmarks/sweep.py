"""Every operator's time on `sim` and for its golden, beside plain numpy: its reference's formula in the case's type."""

import sys
from contextlib import suppress

import numpy as np

import tileproof as tp
from tileproof.backends.choose import open_backend
from tileproof.backends.poison import FIRST_POISON
from tileproof.golden.compute import compute_golden
from tileproof.implementations.registry import prepare
from tileproof.run.selection import select
from tileproof.settings import CaseOptions
from tileproof.spec.loading import catalogue
from tileproof.spec.resizing import reshaped
from timing import medians

WORST = 10
SIZE_ATTRIBUTES = {"slice": ["sizes"], "fill_pad": ["valid", "shape"]}


def scaled(shape):
    return tuple(24 * size if size > 16 else size for size in shape)


def cases(spec):
    """Its first smoke case, and the same with its sizes of 37 and 100, or else all that are not tiny, scaled up."""
    kind = "fp32" if tp.FP32 in spec.dtypes else spec.dtypes[0].name
    suite = [entry.case for entry in select([spec.name], CaseOptions(dtype=(kind,)))]
    small = min(suite, key=lambda case: (case.largest_tensor < 100, any(data.name for data in case.data)))
    yield "small", small
    with suppress(tp.BadInput):
        attributes = dict(small.call.attributes)
        attributes |= {name: scaled(attributes[name]) for name in SIZE_ATTRIBUTES.get(spec.name, ())}
        large = reshaped(small, [scaled(x.shape) for x in small.call.inputs], attributes)
        large.call.validate(large.generate_inputs())
        if large.largest_tensor > 100 * small.largest_tensor:
            yield "large", large


def times(case):
    call, inputs, sim = case.call, case.generate_inputs(), open_backend("sim")
    tiling = type(case.tiling)()

    def plain():
        """A view, or the input itself, is not yet an output."""
        returned = call.spec.reference(*call.arrays(inputs), **call.attributes)
        results = map(np.asarray, returned if isinstance(returned, tuple) else (returned,))
        for result, output in zip(results, call.outputs, strict=True):
            result.astype(output.dtype.numpy, order="C", copy=any(np.may_share_memory(result, x) for x in inputs))

    with np.errstate(all="ignore"):
        return medians(
            lambda: prepare(call, tiling, sim)(inputs, FIRST_POISON),
            lambda: list(compute_golden(call, inputs).map(lambda block: None)),
            plain,
            rounds=3,
        )


if __name__ == "__main__":
    rows = [
        (size, spec.name, case.largest_tensor, *times(case))
        for spec in catalogue().values()
        if spec.name in (sys.argv[1:] or [spec.name])
        for size, case in cases(spec)
    ]
    for size in ("small", "large"):
        own = [row[1:] for row in rows if row[0] == size]
        for at, what in ((2, "sim"), (3, "golden")):
            ranked = sorted(own, key=lambda row, at=at: row[4] / row[at] if size == "large" else -row[at])
            print(f"\n{what}, {size}: median {np.median([row[at] / row[4] for row in own]):.1f}× numpy over {len(own)}")
            for row in ranked[:WORST]:
                print(f"  {row[0]:20} {row[1]:>11,} elements {row[at] * 1e3:8.2f} ms {row[at] / row[4]:8.1f}×")
