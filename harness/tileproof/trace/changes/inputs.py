"""Changes to how a kernel reads its inputs and weights. They need no knowledge of the reference's steps."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from tileproof.scalars.dtypes import Array
from tileproof.trace.changes import precision
from tileproof.trace.changes.change import Change
from tileproof.trace.changes.masks import is_mask
from tileproof.trace.runs import Trace
from tileproof.trace.steps import is_float_array

_MOST_TENSORS = 16
_LONGEST_FILTER = 9
_BLOCKS = (16, 32, 64, 128, 8)


def changes(given: Mapping[str, Array], outputs: list[Array], trace: Trace) -> Iterator[Change]:
    tensors = dict(itertools.islice(((name, x) for name, x in given.items() if x.size), _MOST_TENSORS))
    floats = [name for name, x in tensors.items() if is_float_array(x) and not is_mask(x)]
    alike = [pair for pair in itertools.combinations(floats, 2) if tensors[pair[0]].shape == tensors[pair[1]].shape]
    for names in dict.fromkeys([tuple(floats), *((name,) for name in floats), *alike]):
        inputs = dict.fromkeys(names, lambda x, narrow: narrow(x))
        text = f"{_listed(names)} rounded to {{}}"
        yield Change(precision.CAUSE, text, inputs=inputs, amounts=precision.narrowings(trace, with_fp8=True))
    for a, b in alike:
        for axis in {0, tensors[a].ndim - 1} if tensors[a].ndim else ():
            mixed = {name: partial(_alternating, tensors[a], tensors[b], axis, at) for at, name in enumerate((a, b))}
            yield Change("stride", f"{a} and {b} are read as if they were interleaved along axis {axis}", inputs=mixed)
        swapped = {a: partial(_instead, tensors[b]), b: partial(_instead, tensors[a])}
        yield Change("other function", f"{a} and {b} are swapped", inputs=swapped)
        for one, other in ((a, b), (b, a)):
            yield Change("wrong index", f"{other} is read in place of {one}", inputs={one: swapped[one]})
    if layouts := tuple(itertools.combinations(range(max(each.ndim for each in outputs)), 2)):
        text = "the output is stored with its axes {0[0]} and {0[1]} swapped"
        yield Change("stride", text, amounts=layouts, outputs=_swapped_axes)
    yield from _regrouped({name: tensors[name] for name in floats}, outputs)
    # A kernel often reads two tensors of one shape, such as keys and values, with the same code.
    for names in (*((name,) for name in tensors), *alike):
        for cause, text, alter, amounts in _of_tensor(" and ".join(names), tensors[names[0]], list(tensors.values())):
            if len(names) == 1 or cause in ("stride", "head mapping", "wrong index"):
                yield Change(cause, text, inputs=dict.fromkeys(names, alter), amounts=amounts)


def _regrouped(tensors: Mapping[str, Array], outputs: list[Array]) -> Iterator[Change]:
    """Yields changes that split an axis the wrong way, such as h % n in place of h // g for attention heads.

    Each reorders the inputs along that axis, and restores the order in the outputs.
    """
    if not tensors:
        return
    first, shapes = next(iter(tensors.values())), {each.shape for each in outputs}
    for axis in range(-first.ndim, 0):
        size, is_last = first.shape[axis], axis == -1
        groups = {2, size // 2} if is_last else range(2, min(size, 33))
        amounts = tuple((axis, size, n) for n in groups if 1 < n < size and size % n == 0)
        cause, what = (
            ("other function", "adjacent pairs with halves") if is_last else ("head mapping", "h % n with h // g")
        )
        text = f"along axis {{0[0]}}, it confuses {what} ({{0[1]}} elements in {{0[2]}} groups)"
        like_outputs = [name for name, x in tensors.items() if x.shape in shapes or x is first]
        for names in dict.fromkeys([tuple(like_outputs), tuple(tensors)]):
            inputs = dict.fromkeys(names, _interleaved)
            yield Change(cause, text, inputs=inputs, amounts=amounts, outputs=partial(_interleaved, back=True))


def _interleaved(x: Array, how: tuple[int, int, int], back: bool = False) -> Array:
    axis, size, groups = how
    axis = axis if x.ndim > 1 else -1
    if x.ndim < -axis or x.shape[axis] != size:
        return x
    return np.take(x, np.arange(size).reshape(size // groups if back else groups, -1).T.reshape(-1), axis)


def _of_tensor(
    name: str, x: Array, every: list[Array]
) -> Iterator[tuple[str, str, Callable[[Array, Any], Any], tuple[Any, ...]]]:
    """Yields (cause, text, function, amounts) for each way in which a kernel may misread the input `x`."""
    axes = [axis for axis, size in enumerate(x.shape) if size > 1]
    if is_mask(x):
        yield "mask", f"{name} is ignored", np.full_like, (0, 1) if x.dtype == bool else (0,)
        yield "mask", f"only the first slice of {name} along axis {{}} is used", _first_for_all, (*axes,)
        return
    yield "missing step", f"{name} is ignored, as if it were {{}}", np.full_like, (0, 1)
    if not is_float_array(x):
        yield "mask" if "len" in name.lower() else "wrong index", f"{name} is off by {{}}", np.add, (-1, 1)
        yield "wrong index", f"the positions 0, 1, 2, ... are used in place of {name}", _positions, (None,)
        if x.min() < 0:
            text = f"the negative entries of {name} are not skipped, and count as {{}}"
            yield "mask", text, _not_skipped, ("0", "the last")
        if x.ndim == 1 and x.min() > 0:  # They may be lengths.
            yield "lost terms", f"each length in {name} loses its last block of {{}}", _without_last_block, _BLOCKS
            yield "mask", f"each length in {name} is rounded up to blocks of {{}}", lambda x, n: -(-x // n) * n, _BLOCKS
    else:
        yield "other function", f"{name} has the wrong sign", lambda x, _: -x, (None,)
        yield "other function", f"{name} is offset by {{:+}}", np.add, (1, -1)
        if x.ndim < every[0].ndim:  # Scaling the first input usually just scales the whole result.
            yield "wrong constant", f"{name} is scaled by {{:.6g}}", np.multiply, (2.0, 0.5, np.log(2), 1 / np.log(2))
    if axes:
        width = x.shape[-1]
        tiles = tuple(block for block in (*_BLOCKS, 256, 512, 1024) if block < width)
        yield "wrong index", f"every tile of a row reads the first {{}} values of {name}", _first_tile_for_all, tiles
        pitches = tuple(dict.fromkeys(width + -width % block for block in _BLOCKS if width % block and x.size > width))
        yield "stride", f"{name} is read with a row stride of {{}}", _with_pitch, pitches
        even = tuple(axis for axis in axes if x.shape[axis] % 2 == 0)
        yield "wrong order", f"the halves of {name} along axis {{}} are swapped", _halves_swapped, even
    heads = [axis for axis in axes[:-1] if _is_of_heads(x, axis, every)]
    yield "head mapping", f"only the first head of {name} along axis {{}} is used", _first_for_all, (*heads,)
    others = tuple(axis for axis in axes if axis not in heads)
    text = f"the stride of {name} along axis {{}} is ignored: only its first slice is used"
    yield "stride", text, _first_for_all, others
    shifts = tuple(itertools.product(axes, (1, -1)))
    yield "wrong index", f"{name} is read at an offset of {{0[1]:+}} along axis {{0[0]}}", _shifted, shifts
    pairs = tuple(itertools.combinations(axes, 2))
    yield "stride", f"{name} is read as if its axes {{0[0]}} and {{0[1]}} were swapped in memory", _other_layout, pairs
    yield "stride", f"{name} is read with its axes {{0[0]}} and {{0[1]}} swapped", _swapped_axes, pairs
    sizes = {axis - x.ndim: size for axis, size in enumerate(x.shape) if size > 2 and size % 2 == 0}
    halves = tuple((axis, size, n) for axis, size in sizes.items() for n in (2, size // 2))
    text = f"{name} is read as interleaved along axis {{0[0]}} where it has two halves, or the reverse"
    yield "stride", text, _interleaved, halves
    filters = tuple(axis for axis in axes[-2:] if x.shape[axis] <= _LONGEST_FILTER)
    flips = tuple(chosen for count in (1, 2) for chosen in itertools.combinations(filters, count))
    yield "stride", f"{name} is read backwards along the axes {{}}", np.flip, flips


def _is_of_heads(x: Array, axis: int, every: list[Array]) -> bool:
    """Returns whether `axis` looks like an axis of shared heads: another input has a multiple of its size there."""
    others = (y.shape[axis] for y in every if y.ndim == x.ndim > 2)
    queries = (y.shape[-2] for y in every if axis == x.ndim - 2 and y.ndim > 2 and y.shape[-1] == x.shape[-1])
    return any(n > x.shape[axis] and n % x.shape[axis] == 0 for n in (*others, *queries))


def _listed(names: tuple[str, ...]) -> str:
    if len(names) == 1:
        return f"{names[0]} is"
    return f"{' and '.join(names)} are" if len(names) == 2 else "the inputs are"


def _instead(other: Array, x: Array, _: None) -> Array:
    return other


def _alternating(first: Array, second: Array, axis: int, at: int, x: Array, _: None) -> Array:
    return np.take(np.concatenate([first, second], axis), np.arange(at, 2 * x.shape[axis], 2), axis)


def _without_last_block(lengths: Array, block: int) -> Array:
    return np.where(lengths > block, (lengths - 1) // block * block, lengths)


def _first_for_all(x: Array, axis: int) -> Array:
    return np.take(x, [0], axis)


def _first_tile_for_all(x: Array, block: int) -> Array:
    return x[..., np.arange(x.shape[-1]) % block]


def _with_pitch(x: Array, pitch: int) -> Array:
    """Returns `x` as it is read with a row stride of `pitch` elements. Values past its end are zero."""
    rows = x.size // x.shape[-1]
    return np.pad(x.reshape(-1), (0, rows * pitch - x.size)).reshape(rows, pitch)[:, : x.shape[-1]].reshape(x.shape)


def _halves_swapped(x: Array, axis: int) -> Array:
    return np.roll(x, x.shape[axis] // 2, axis)


def _positions(x: Array, _: None) -> Array:
    return np.arange(x.shape[-1] if x.ndim else 1).reshape(x.shape[-1:])


def _not_skipped(x: Array, instead: str) -> Array:
    return np.where(x < 0, 0 if instead == "0" else x.max(), x)


def _shifted(x: Array, how: tuple[int, int]) -> Array:
    return np.take(x, np.arange(x.shape[how[0]]) + how[1], how[0], mode="clip")


def _other_layout(x: Array, axes: tuple[int, int]) -> Array:
    return x.reshape(x.swapaxes(*axes).shape).swapaxes(*axes)


def _swapped_axes(x: Array, axes: tuple[int, int]) -> Array:
    return x.swapaxes(*axes).reshape(x.shape) if x.ndim > axes[1] else x
