"""Random numbers that are the same bits on every machine and with every numpy.

They are SplitMix64 of a counter, scaled by IEEE additions and multiplications alone: no maths library is used.
"""

from collections.abc import Callable

import numpy as np
import xxhash

from tileproof.compiling import jit
from tileproof.parallel import LONG_RUN, in_parallel
from tileproof.scalars.dtypes import BF16, FP16, FP32, FP64, INT64, Array, DType, bits_of
from tileproof.scalars.rounding import HIGH_WORD_DIGITS, convert, encode_16_bits, high_word

_BLOCK = 1 << 18
_STEP = np.uint64(0x9E3779B97F4A7C15)


class Stream:
    def __init__(self, name: str) -> None:
        self._key = np.uint64(xxhash.xxh64_intdigest(name.encode()))
        self._drawn = 0

    def bits(self, count: int) -> Array:
        out = np.empty(count, np.uint64)
        _fill_bits(self._key, self._advance(count), out)
        return out

    def uniform(self, low: float, high: float, count: int, dtype: DType = FP64) -> Array:
        def draw(first: int, out: Array) -> None:
            ends = (self._key, first, float(low), float(high))
            if dtype in (FP32, FP64):
                _fill_uniform(*ends, out)
            elif dtype in (FP16, BF16):
                _fill_16_bits(*ends, dtype.mantissa_bits, dtype.min_exponent, bits_of(out))
            else:
                _fill_uniform(*ends, values := np.empty(out.size))
                out[...] = convert(values, dtype)

        return self._filled(count, dtype, draw)

    def integers(self, low: int, high: int, count: int, dtype: DType = INT64) -> Array:
        """From `low` to `high`, both included."""

        def draw(first: int, out: Array) -> None:
            bits = np.empty(out.size, np.uint64)
            _fill_bits(self._key, first, bits)
            if (span := high - low + 1) < 2**64:
                bits -= bits // np.uint64(span) * np.uint64(span)  # numpy divides by a constant fast, unlike its %
            bits += np.uint64(low % 2**64)
            out[...] = convert(bits.view(np.int64), dtype)

        return self._filled(count, dtype, draw)

    def _filled(self, count: int, dtype: DType, draw: Callable[[int, Array], None]) -> Array:
        out, first = np.empty(count, dtype.numpy), self._advance(count)

        def fill(start: int) -> None:
            for at in range(start, min(start + LONG_RUN, count), _BLOCK):
                draw(first + at, out[at : at + _BLOCK])

        in_parallel(fill, range(0, count, LONG_RUN))
        return out

    def permutation(self, count: int) -> Array:
        return np.argsort(self.bits(count), kind="stable")

    def _advance(self, count: int) -> int:
        self._drawn += count
        return self._drawn - count


@jit
def _mix(z: np.uint64) -> np.uint64:
    z = (z ^ z >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ z >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return z ^ z >> np.uint64(31)


@jit
def _between(state: np.uint64, low: float, high: float) -> float:
    one_to_two = np.uint64(_mix(state) >> np.uint64(12) | np.uint64(0x3FF << 52))
    share = one_to_two.view(np.float64) - 1
    return float(low * (1 - share) + high * share)


@jit
def _fill_bits(key: np.uint64, first: int, out: Array) -> None:
    state = key + np.uint64(first) * _STEP
    for i in range(out.size):
        state += _STEP
        out[i] = _mix(state)


@jit
def _fill_uniform(key: np.uint64, first: int, low: float, high: float, out: Array) -> None:
    state = key + np.uint64(first) * _STEP
    for i in range(out.size):
        state += _STEP
        out[i] = _between(state, low, high)


@jit
def _fill_16_bits(
    key: np.uint64, first: int, low: float, high: float, mantissa_bits: int, min_exponent: int, out: Array
) -> None:
    """In runs that stay in the first cache."""
    words, state = np.empty(4096, np.uint32), key + np.uint64(first) * _STEP
    for at in range(0, out.size, words.size):
        part = out[at : at + words.size]
        for i in range(part.size):
            state += _STEP
            words[i] = high_word(_between(state, low, high))
        encode_16_bits(words[: part.size], HIGH_WORD_DIGITS, mantissa_bits, min_exponent, part)
