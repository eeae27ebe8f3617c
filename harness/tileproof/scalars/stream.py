"""Random numbers that have the same bits on every machine and with every version of numpy.

They come from SplitMix64 of a counter. Only IEEE additions and multiplications scale them, never a maths library.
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
        self._position = 0

    def bits(self, count: int) -> Array:
        out = np.empty(count, np.uint64)
        _fill_bits(self._key, self._advance(count), out)
        return out

    def uniform(self, low: float, high: float, count: int, dtype: DType = FP64) -> Array:
        def generate(first: int, out: Array) -> None:
            ends = (self._key, first, float(low), float(high))
            if dtype in (FP32, FP64):
                _fill_uniform(*ends, out)
            elif dtype in (FP16, BF16):
                _fill_16_bits(*ends, dtype.mantissa_bits, dtype.min_exponent, bits_of(out))
            else:
                _fill_uniform(*ends, values := np.empty(out.size))
                out[...] = convert(values, dtype)

        return self._filled(count, dtype, generate)

    def integers(self, low: int, high: int, count: int, dtype: DType = INT64) -> Array:
        """Returns `count` random integers from `low` to `high`, both included."""

        def generate(first: int, out: Array) -> None:
            bits = np.empty(out.size, np.uint64)
            _fill_bits(self._key, first, bits)
            if (span := high - low + 1) < 2**64:
                bits -= bits // np.uint64(span) * np.uint64(span)  # This is faster than numpy's %.
            bits += np.uint64(low % 2**64)
            out[...] = convert(bits.view(np.int64), dtype)

        return self._filled(count, dtype, generate)

    def _filled(self, count: int, dtype: DType, generate: Callable[[int, Array], None]) -> Array:
        out, first = np.empty(count, dtype.numpy), self._advance(count)

        def fill(start: int) -> None:
            for at in range(start, min(start + LONG_RUN, count), _BLOCK):
                generate(first + at, out[at : at + _BLOCK])

        in_parallel(fill, range(0, count, LONG_RUN))
        return out

    def permutation(self, count: int) -> Array:
        return np.argsort(self.bits(count), kind="stable")

    def _advance(self, count: int) -> int:
        self._position += count
        return self._position - count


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
    """Fills `out` with the bits of uniform random fp16 or bf16 values, in blocks that fit the L1 cache."""
    words, state = np.empty(4096, np.uint32), key + np.uint64(first) * _STEP
    for at in range(0, out.size, words.size):
        part = out[at : at + words.size]
        for i in range(part.size):
            state += _STEP
            words[i] = high_word(_between(state, low, high))
        encode_16_bits(words[: part.size], HIGH_WORD_DIGITS, mantissa_bits, min_exponent, part)
