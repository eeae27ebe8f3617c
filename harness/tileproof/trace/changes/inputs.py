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
            yield Change("stride", f"{a} and {b} are taken to alternate along axis {axis}", inputs=mixed)
        swapped = {a: partial(_instead, tensors[b]), b: partial(_instead, tensors[a])}
        yield Change("other function", f"{a} and {b} are swapped", inputs=swapped)
        for one, other in ((a, b), (b, a)):
            yield Change("wrong index", f"{other} is read in place of {one}", inputs={one: swapped[one]})
    if layouts := tuple(itertools.combinations(range(max(each.ndim for each in outputs)), 2)):
        text = "the output is stored with its axes {0[0]} and {0[1]} swapped"
        yield Change(
            "stride", text, amounts=layouts, outputs=lambda x, axes: _swapped_axes(x, axes) if x.ndim > axes[1] else x
        )
    yield from _regrouped({name: tensors[name] for name in floats}, outputs)
    # A kernel often reads two tensors of one shape, such as keys and values, with the same code.
    for names in (*((name,) for name in tensors), *alike):
        for cause, text, alter, amounts in _of_tensor(" and ".join(names), tensors[names[0]], list(tensors.values())):
            if len(names) == 1 or cause in ("stride", "head mapping", "wrong index"):
                yield Change(cause, text, inputs=dict.fromkeys(names, alter), amounts=amounts)


def _regrouped(tensors: Mapping[str, Array], outputs: list[Array]) -> Iterator[Change]:
    """An axis that stands for two, such as groups and their members or a pair's halves, is split the other way round.

    That is the right result for inputs in another order, put back into the first.
    """
    if not tensors:
        return
    first, shapes = next(iter(tensors.values())), {each.shape for each in outputs}
    for axis in range(-first.ndim, 0):
        size, is_last = first.shape[axis], axis == -1
        groups = {2, size // 2} if is_last else range(2, min(size, 33))
        amounts = tuple((axis, size, n) for n in groups if 1 < n < size and size % n == 0)
        cause, what = ("other function", "neighbours for halves") if is_last else ("head mapping", "h % n for h // g")
        text = f"along axis {{0[0]}}, it takes {what} or the reverse, with {{0[2]}} groups of {{0[1]}} in all"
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
    axes = [axis for axis, size in enumerate(x.shape) if size > 1]
    if is_mask(x):
        yield "mask", f"{name} is ignored", _filled, (0, 1)[: 1 + (x.dtype == bool)]
        yield "mask", f"the first part of {name} along axis {{}} is used for all", _first_for_all, (*axes,)
        return
    yield "missing step", f"{name} is ignored, as if it were {{}}", _filled, (0, 1)
    if not is_float_array(x):
        yield "mask" if "len" in name.lower() else "wrong index", f"{name} is off by {{}}", np.add, (-1, 1)
        yield "wrong index", f"each place's own number is taken for {name}", _positions, (None,)
        if x.min() < 0:
            yield (
                "mask",
                f"the negative entries of {name} are not skipped, and count as {{}}",
                _not_skipped,
                ("0", "the last"),
            )
        if x.ndim == 1 and x.min() > 0:  # They may be lengths.
            yield "lost terms", f"the last block of {{}} is lost from each of {name}", _without_last_block, _BLOCKS
            yield "mask", f"each of {name} is rounded up to a whole block of {{}}", lambda x, n: -(-x // n) * n, _BLOCKS
    else:
        yield "other function", f"{name} has the other sign", lambda x, _: -x, (None,)
        yield "other function", f"{name} is taken with {{:+}}", np.add, (1, -1)
        if x.ndim < every[0].ndim:  # For the first input, that is mostly a factor of the whole result.
            yield "wrong constant", f"{name} is taken times {{:.6g}}", np.multiply, (2.0, 0.5, np.log(2), 1 / np.log(2))
    if axes:
        width = x.shape[-1]
        tiles = tuple(block for block in (*_BLOCKS, 256, 512, 1024) if block < width)
        yield "wrong index", f"the first {{}} of {name} are used for each tile of a row", _first_tile_for_all, tiles
        pitches = tuple(dict.fromkeys(width + -width % block for block in _BLOCKS if width % block and x.size > width))
        yield "stride", f"{name} is read with rows that are {{}} apart", _with_pitch, pitches
        even = tuple(axis for axis in axes if x.shape[axis] % 2 == 0)
        yield "wrong order", f"the halves of {name} along axis {{}} are swapped", _halves_swapped, even
    heads = [axis for axis in axes[:-1] if _is_of_heads(x, axis, every)]
    yield "head mapping", f"the first head of {name}, along axis {{}}, is used for all", _first_for_all, (*heads,)
    others = tuple(axis for axis in axes if axis not in heads)
    yield (
        "stride",
        f"the stride of {name} along axis {{}} is ignored: its first part is used for all",
        _first_for_all,
        others,
    )
    shifts = tuple(itertools.product(axes, (1, -1)))
    yield "wrong index", f"{name} is read {{0[1]:+}} away along axis {{0[0]}}", _shifted, shifts
    pairs = tuple(pair for pair in itertools.permutations(axes, 2) if pair[0] < pair[1])
    yield "stride", f"{name} is read as if its axes {{0[0]}} and {{0[1]}} were swapped in memory", _other_layout, pairs
    yield "stride", f"{name} is read with its axes {{0[0]}} and {{0[1]}} swapped", _swapped_axes, pairs
    halves = tuple(
        (axis - x.ndim, x.shape[axis], n)
        for axis in axes
        if x.shape[axis] % 2 == 0 < x.shape[axis] - 2
        for n in (2, x.shape[axis] // 2)
    )
    yield (
        "stride",
        f"{name} is taken to alternate along axis {{0[0]}} where it has halves, or the reverse",
        _interleaved,
        halves,
    )
    filters = tuple(axis for axis in axes[-2:] if x.shape[axis] <= _LONGEST_FILTER)
    yield (
        "stride",
        f"{name} is read backwards along the axes {{}}",
        np.flip,
        (*((a,) for a in filters), filters)[: 2 * len(filters) - 1],
    )


def _is_of_heads(x: Array, axis: int, every: list[Array]) -> bool:
    """It is taken to be where another tensor has a multiple of its size at the same place, from either end."""
    others = (n for y in every if y.ndim == x.ndim > 2 for n in y.shape[axis : axis + 1]) if x.ndim > 2 else ()
    queries = (y.shape[-2] for y in every if axis == x.ndim - 2 and y.ndim > 2 and y.shape[-1] == x.shape[-1])
    return any(n > x.shape[axis] and n % x.shape[axis] == 0 for n in (*others, *queries))


def _listed(names: tuple[str, ...]) -> str:
    return (
        f"{names[0]} is" if len(names) == 1 else f"{' and '.join(names)} are" if len(names) == 2 else "the inputs are"
    )


def _instead(other: Array, x: Array, _: None) -> Array:
    return other


def _alternating(first: Array, second: Array, axis: int, at: int, x: Array, _: None) -> Array:
    return np.take(np.concatenate([first, second], axis), np.arange(at, 2 * x.shape[axis], 2), axis)


def _without_last_block(lengths: Array, block: int) -> Array:
    return np.where(lengths > block, (lengths - 1) // block * block, lengths)


def _filled(x: Array, value: int) -> Array:
    return np.full_like(x, value)


def _first_for_all(x: Array, axis: int) -> Array:
    return np.take(x, [0], axis)


def _first_tile_for_all(x: Array, block: int) -> Array:
    return x[..., np.arange(x.shape[-1]) % block]


def _with_pitch(x: Array, pitch: int) -> Array:
    """What lies past the end is unknown, and is taken as zero."""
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
    return x.swapaxes(*axes).reshape(x.shape)
