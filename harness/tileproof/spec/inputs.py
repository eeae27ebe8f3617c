"""Structured operands for `tp.operator`, public as `tileproof.inputs`. docs/suites.md describes each.

Each is generated from the case's sizes and its other inputs, so it stays valid when the sizes change.
"""

from __future__ import annotations

import inspect
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np

from tileproof.errors import BadInput, running_spec_code
from tileproof.kernel.soc import align_up
from tileproof.kernel.tracing import TensorType
from tileproof.scalars.dtypes import BOOL, INT8, INT32, INT64, Array, DType, as_dtype, format_shape
from tileproof.scalars.tensors import to_numpy
from tileproof.spec.data import Request, planted
from tileproof.trace.references import as_tensor


@dataclass(frozen=True)
class Shaped:
    """A tensor operand: its axes, and for a structured one how its values are generated."""

    axes: str
    dtype: DType | None = None
    domain: tuple[float, float] = (-4, 4)
    generate: Callable[[Request], Array] | None = None
    sizes: tuple[str, ...] = ()  # The sizes that it reads besides its axes.
    sources: tuple[str, ...] = ()  # The operands that it reads.
    needs: tuple[str, str] | None = None  # The product of the first sizes must be at most the second.
    pack: Callable[[Array], Array] | None = None


def size_of(text: str, sizes: Mapping[str, int]) -> int:
    """Returns the value of a size such as `128`, `2*H`, `S+1` or `blocks*16`."""
    factors, offset = parse_size(text)
    return math.prod(int(each) if each.isdecimal() else sizes[each] for each in factors) + offset


@cache
def parse_size(text: str) -> tuple[tuple[str, ...], int]:
    """Returns the factors of a size, which are names and numbers, and the number that is added to their product."""
    parts = re.fullmatch(r"((?:(?:\d+|[^\W\d]\w*)\*)*(?:\d+|[^\W\d]\w*))([+-]\d+)?", text)
    if not parts:
        raise BadInput(f"{text!r} is not a size such as H, 128, 2*H or S+1; sizes have spaces between them")
    return tuple(parts[1].split("*")), int(parts[2] or 0)


def tensor(axes: str, dtype: Any = None, domain: tuple[float, float] = (-4, 4)) -> Shaped:
    """Returns an operand with a dtype or a range of values of its own."""
    return Shaped(axes, dtype and as_dtype(dtype), domain)


def indices(axes: str, *, below: str | int, dtype: Any = INT32, unique: bool = False) -> Shaped:
    """Returns an operand of positions from 0 to `below` - 1."""

    def generate(request: Request) -> Array:
        limit = size_of(str(below), request.sizes)
        return request.stream.permutation(limit)[: request.tensor.size] if unique else request.uniform(0, limit - 1)

    needed = axes if unique else "1"
    return Shaped(axes, as_dtype(dtype), generate=generate, sizes=(str(below),), needs=(needed, str(below)))


def lengths(axes: str, *, up_to: str | int, least: int = 0, dtype: Any = INT32) -> Shaped:
    """Returns lengths from `least` to `up_to`. Those two, and the ends of blocks, are the likeliest."""

    def generate(request: Request) -> Array:
        most = size_of(str(up_to), request.sizes)
        ends = [size + step for size in (16, 32, 64, 128, 256) for step in (0, 1, -1) if size + step < most]
        special = np.array([most, least, max(least, 1), *ends]).clip(least, most)
        found = planted(request, special, 2, request.stream.integers(least, most, request.tensor.size))
        found[request.stream.permutation(found.size)[:2]] = special[: min(found.size, 2)]
        return found

    return Shaped(axes, as_dtype(dtype), generate=generate, sizes=(str(up_to),), needs=(str(least), str(up_to)))


def groups(axes: str, *, total: str | int, least: int = 0, cumulative: bool = False, dtype: Any = INT32) -> Shaped:
    """Returns the sizes of groups that add up to `total`, or with `cumulative` their ends. Some have only `least`."""

    def generate(request: Request) -> Array:
        count, stream = request.tensor.size, request.stream
        spare = size_of(str(total), request.sizes) - least * count
        weights = stream.uniform(0.01, 1, count) * (stream.permutation(count) % 3 != 1)
        ends = np.rint(np.cumsum(weights) / weights.sum() * spare).astype(np.int64) + least * np.arange(1, count + 1)
        return np.asarray(ends if cumulative else np.diff(ends, prepend=0))

    needs = (f"{least} {axes}", str(total))
    return Shaped(axes, as_dtype(dtype), generate=generate, sizes=(str(total),), needs=needs)


def offsets(
    axes: str, *, total: str | int | None = None, of: str | None = None, least: int = 0, dtype: Any = INT32
) -> Shaped:
    """Returns prefix sums that start at 0: those `of` another operand, or of random groups that add up to `total`."""
    if (total is None) == (of is None):
        raise BadInput("offsets takes either total= or of=")
    if of is not None:
        return Shaped(
            axes,
            as_dtype(dtype),
            generate=lambda request: np.cumsum([0, *request.input(of).reshape(-1)]),
            sources=(of,),
        )
    ends = groups(axes.removesuffix("+1"), total=str(total), least=least, cumulative=True)

    def generate(request: Request) -> Array:
        assert ends.generate is not None
        return np.append(0, ends.generate(replace(request, tensor=TensorType((request.tensor.size - 1,), INT64))))

    return replace(ends, axes=axes, dtype=as_dtype(dtype), generate=generate)


def block_table(
    axes: str,
    *,
    blocks: str | int,
    lengths: str | None = None,
    block_size: str | int = 1,
    pad: int = 0,
    shared: bool = False,
    dtype: Any = INT32,
) -> Shaped:
    """Returns a table of shuffled block numbers. Past each of the `lengths`, it holds `pad`.

    With `shared`, sequences have blocks in common, as after a common prefix. Otherwise no block is named twice.
    """

    def generate(request: Request) -> Array:
        count, shape = size_of(str(blocks), request.sizes), request.tensor.shape
        table = np.resize(request.stream.permutation(count), shape)
        if shared:
            table[1::2, : -(-shape[-1] // 2)] = table[0, : -(-shape[-1] // 2)]
        if lengths:
            used = -(-request.input(lengths).astype(np.int64) // size_of(str(block_size), request.sizes))
            table[np.arange(shape[-1]) >= used[..., None]] = pad
        return table

    needs = (axes.split()[-1] if shared else axes, str(blocks))
    return Shaped(
        axes, as_dtype(dtype), (0, 0), generate, (str(blocks), str(block_size)), (lengths,) if lengths else (), needs
    )


def slots(axes: str, *, below: str | int, dtype: Any = INT32) -> Shaped:
    """Returns distinct slots of a cache, with -1 for about one token in five, which is not to be written."""
    distinct = indices(axes, below=below, dtype=dtype, unique=True)

    def generate(request: Request) -> Array:
        assert distinct.generate is not None
        found = distinct.generate(request)
        return np.where(request.stream.permutation(found.size) % 5 == 1, -1, found)

    return replace(distinct, generate=generate)


def routing(axes: str, *, experts: str | int, dtype: Any = INT32) -> Shaped:
    """Returns each token's distinct experts, along the last axis. Some experts get most tokens, and some get none."""

    def generate(request: Request) -> Array:
        count, (*tokens, chosen) = size_of(str(experts), request.sizes), request.tensor.shape
        noise = request.stream.uniform(0, 1, math.prod(tokens) * count).reshape(-1, count)
        return np.argsort(noise + request.stream.uniform(0, 2, count), -1, kind="stable")[:, :chosen]

    return Shaped(
        axes, as_dtype(dtype), generate=generate, sizes=(str(experts),), needs=(axes.split()[-1], str(experts))
    )


def mask(axes: str, *, empty_rows: bool = False, dtype: Any = BOOL) -> Shaped:
    """Returns a mask that is true, or for a float dtype 0, where an element counts; elsewhere false, or -inf.

    Its rows take turns: random, padded at the end, padded at the start, full, and with `empty_rows` empty.
    """

    def generate(request: Request) -> Array:
        width = request.tensor.shape[-1]
        rows, at = request.tensor.size // max(width, 1), np.arange(width)
        kept = request.stream.integers(0, max(width - 1, 0), rows)[:, None]
        forms: list[Any] = [
            (request.stream.integers(0, 1, rows * width).reshape(rows, width) == 1) | (at == kept),
            at <= kept,
            at >= kept,
            True,
            False,
        ]
        found = np.choose(np.arange(rows)[:, None] % (5 if empty_rows else 4), forms)
        return np.where(found, 0, -np.inf) if request.tensor.dtype.is_float else np.asarray(found)

    return Shaped(axes, as_dtype(dtype), generate=generate)


def derived(axes: str, function: Callable[..., Any], dtype: Any = None) -> Shaped:
    """Returns an operand that `function` computes from the operands that its parameters name, as torch tensors."""
    sources = tuple(inspect.signature(function).parameters)

    def generate(request: Request) -> Array:
        given = [as_tensor(request.input(name).copy()) for name in sources]
        with running_spec_code("the function of a derived operand"):
            found = to_numpy(function(*given))
        if found.shape != request.tensor.shape:
            raise BadInput(
                f"its function gives shape {format_shape(found.shape)}, "
                f"but [{axes}] is {format_shape(request.tensor.shape)}"
            )
        return found

    return Shaped(axes, dtype and as_dtype(dtype), generate=generate, sources=sources)


def int4(axes: str, *, signed: bool = True, packed_in: Any = INT32) -> Shaped:
    """Returns 4-bit integers. The reference gets one in each int8; the kernel gets them packed along the last axis."""
    word = as_dtype(packed_in)

    def pack(values: Array) -> Array:
        spare = -values.shape[-1] % (2 * word.size)
        nibbles = np.pad(values.view(np.uint8) & 15, [*[(0, 0)] * (values.ndim - 1), (0, spare)])
        return np.ascontiguousarray(nibbles[..., ::2] | nibbles[..., 1::2] << 4).view(word.numpy)

    return Shaped(axes, INT8, generate=lambda request: request.uniform(*((-8, 7) if signed else (0, 15))), pack=pack)


def nz(axes: str, dtype: Any = None, domain: tuple[float, float] = (-4, 4)) -> Shaped:
    """Returns a matrix. The reference gets it plain; the kernel gets it in the NZ layout, padded with zeros."""

    def pack(values: Array) -> Array:
        (*batches, rows, columns), width = values.shape, 32 // values.itemsize
        padded = np.zeros((*batches, align_up(rows, 16), align_up(columns, width)), values.dtype)
        padded[..., :rows, :columns] = values
        blocks = padded.reshape(*batches, padded.shape[-2] // 16, 16, padded.shape[-1] // width, width)
        return np.ascontiguousarray(np.moveaxis(blocks, -2, -4))

    return replace(tensor(axes, dtype, domain), pack=pack)
