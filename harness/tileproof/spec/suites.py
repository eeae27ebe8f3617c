"""The samples that families of operators share, public as `tileproof.suites`.

Those in the smoke suite are the ones that `tileproof mutate --suite full` shows to be needed for many operators.
"""

import itertools
from collections.abc import Iterator
from typing import Any

from tileproof.scalars.dtypes import BF16, BOOL, FP16, FP32, FP64, INT8, INT32, DType, Shape
from tileproof.scalars.element import Element
from tileproof.spec import data
from tileproof.spec.sample import Sample, sample

# These give several views and several tiles along both axes, and a partial tile at the end of each.
RAGGED = (37, 100)
TILED: dict[str, Any] = {"view": (16, 64), "tile": (8, 32)}


def shapes() -> Iterator[tuple[Shape, dict[str, Any]]]:
    """Yields shapes that test partial tiles, unaligned rows and unusual ranks, each with keywords for `sample`."""
    yield RAGGED, {**TILED, "smoke": True}
    yield (), {"smoke": True}
    yield (0, 5), {"smoke": True}
    yield (3, 126), {"smoke": True}
    yield (33, 1), {}
    yield (5, 0), {}
    yield (1000,), {"smoke": True}
    yield (130, 1030), {}
    for shape in itertools.product((1, 7, 8, 9), (1, 31, 32, 33)):
        yield shape, TILED
    yield RAGGED, {"view": (13, 50), "tile": (4, 32)}
    yield RAGGED, {"tile": (1, 128)}
    yield (3, 9, 33), {"view": (2, 8, 32), "tile": (1, 4, 32)}
    yield (3, 5, 9, 35), {"view": (2, 4, 8, 64), "tile": (2, 2, 4, 32)}
    yield (2, 3, 2, 3, 5, 7), {}
    yield (2, 1, 2, 3, 2, 2, 3, 5), {}


def unary(dtype: DType, /, **attributes: Any) -> Iterator[Sample]:
    for shape, options in shapes():
        yield sample(shape, **options, **attributes)
    yield sample(RAGGED, data=data.SPECIAL, smoke=True, **TILED, **attributes)
    yield sample(RAGGED, data=data.WIDE, **attributes)


def binary(dtype: DType, /, **attributes: Any) -> Iterator[Sample]:
    for shape, options in shapes():
        yield sample(shape, shape, **options, **attributes)
    for mixture in (data.SPECIAL, (data.SPECIAL, data.EDGES), data.WIDE):
        yield sample(RAGGED, RAGGED, data=mixture, smoke=isinstance(mixture, tuple), **TILED, **attributes)
    yield sample((37, 1), (1, 100), smoke=True, **TILED, **attributes)
    for left, right in (
        (RAGGED, (100,)),
        ((37, 1), RAGGED),
        (RAGGED, ()),
        ((0, 1), (1, 5)),
        ((3, 1, 9, 1), (5, 1, 35)),
        ((2, 3, 4, 5, 6), (5, 1)),
    ):
        yield sample(left, right, **TILED, **attributes)
    for at, scalar in enumerate(scalars(dtype)):
        yield sample(RAGGED, scalar, smoke=at == 0 or at > 6, **TILED, **attributes)
        yield sample(scalar, RAGGED, smoke=at == 1, **TILED, **attributes)


def scalars(dtype: DType) -> list[Element]:
    """Returns scalar operands of several dtypes to test with a `dtype` tensor. Narrower dtypes would change them."""
    if dtype is BOOL:
        return [Element(dtype, 1), Element(dtype, 0)]
    if not dtype.is_float:
        return [Element(dtype, dtype.max - 2), Element(INT8, 3), Element(dtype, dtype.min), Element(INT32, 0)]
    return [
        Element(FP32, 0.1),
        Element(FP16, -0.1),
        Element(BF16, 0.1),
        Element(FP64, 1 / 3),
        Element(INT32, 2049),
        Element(FP32, 1e-7),
        Element(FP32, 65521),
        Element(FP64, 1 + dtype.epsilon / 2),  # This is a rounding tie.
        Element(FP64, 1 + dtype.epsilon * 33 / 64),  # This becomes a tie if it is rounded twice.
    ]


def rows(dtype: DType, /, several_axes: bool = True, **attributes: Any) -> Iterator[Sample]:
    """Yields the samples for an operator that works along an `axis` attribute, such as a reduction or softmax."""
    for shape, options in shapes():
        options = options | ({"smoke": True} if len(shape) == 3 else {})
        yield sample(shape, axis=-1, **options, **attributes)
        if len(shape) > 1:
            yield sample(shape, axis=0, **options, **attributes)
    for axis in (1, 2, (1, 3), (0, 1, 2, 3)) if several_axes else (1, 2):
        yield sample((3, 5, 9, 35), axis=axis, view=(2, 4, 8, 64), tile=(2, 2, 4, 32), **attributes)
    for axis in (-1, 0):
        for values in (data.NEGATIVE, data.WHOLE, data.RARE):
            yield sample(RAGGED, axis=axis, data=values, smoke=axis == -1 and dtype.is_float, **TILED, **attributes)
    if not dtype.is_float:
        yield sample(RAGGED, axis=-1, data=data.SPECIAL, smoke=True, **TILED, **attributes)
        yield sample(RAGGED, axis=-1, data=data.between(dtype.max - 99, dtype.max), **TILED, **attributes)
        return
    yield sample(RAGGED, axis=-1, data=data.SUBNORMAL, smoke=True, **attributes)
    yield sample((200, 3), axis=-1, data=data.SPECIAL, smoke=True, **attributes)
    for values in (data.POSITIVE, data.WHOLE, data.CONSTANT, data.NARROW, data.SORTED, data.ALTERNATING):
        yield sample((9, 4099), axis=-1, data=values, tile=(4, 128), **attributes)
        yield sample((4099, 9), axis=0, data=values, **attributes)
    yield sample((2, 40_001), axis=-1, **attributes)
