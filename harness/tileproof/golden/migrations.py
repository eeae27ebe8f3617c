"""Keeping stored goldens usable where a release rewrote code and left its values alone."""

import numpy as np
import xxhash

from tileproof.scalars.dtypes import FP64, INT64, Array, DType
from tileproof.scalars.rounding import convert
from tileproof.scalars.stream import _fill_bits, _fill_uniform

# A digest of a released reference and budget, and that of the code which stands for them today. Add a row only after
# `tileproof golden check` finds no drift in a store of that release. A later change to the code ends its effect.
REWRITTEN = {
    "baf2d0c567cfcb900fa8c59692d3ae09": "82410be53609f583ec81b82d8a14c4ee",  # attention
    "0854606832245156affe4bc32abeccf6": "4baaba50a38ad9782ab0da202a4bc5be",  # exp
    "c62fb09793f589aa74de82c3dd176f9e": "ff5a9bb9e96e1c9cb538406645a9f736",  # layer_norm
    "4e1d43c20a5cfc556d2ffa47ac52a8ad": "d705e60d2e787683846c6f42b741491d",  # log_softmax
    "be86746a8ece33f498f27d8ef07d192a": "7ea7e7eb0dd25e68c423c63affc9c749",  # quantize
    "f5ad7469bc0d34d96f9b121c8dbeb744": "71ba985a685b19d023b872ee6f989c1b",  # rms_norm
    "51b5e3fdc24124f35f1a99374e6d1f9d": "f2abc582260afe12f0548d02b0fae215",  # sigmoid
    "a88d89ec6f3146db25131c2bc7fabbb1": "bcb683e0bd01e4881d66755b4eb7db95",  # silu
    "b395a385726ff567c70d0194d2849f5e": "63c35df39d10daa31a534f885c8b5e89",  # softmax
    "69065eb0ff56a1c2b91515ebd3654da0": "13751e3e52036ed25a599af595933e4c",  # swiglu
    "84f8975a530725a3e66159905484f774": "4b041bc999646365bfd41ca27f208680",  # variance
}
_BLOCK = 1 << 15


class ReleasedStream:
    """Stands for `Stream` in every digest, since the automatic budget of each user's spec refers to it.

    `Stream` may get faster, but its values may never change; a test holds the two equal. Never edit this one.
    """

    def __init__(self, name: str) -> None:
        self._key = np.uint64(xxhash.xxh64_intdigest(name.encode()))
        self._drawn = 0

    def bits(self, count: int) -> Array:
        out = np.empty(count, np.uint64)
        _fill_bits(self._key, self._advance(count), out)
        return out

    def uniform(self, low: float, high: float, count: int, dtype: DType = FP64) -> Array:
        out = np.empty(count, dtype.numpy)
        block = np.empty(min(count, _BLOCK))
        for start in range(0, count, _BLOCK):
            part = block[: count - start]
            _fill_uniform(self._key, self._advance(part.size), float(low), float(high), part)
            out[start : start + _BLOCK] = convert(part, dtype)
        return out

    def integers(self, low: int, high: int, count: int, dtype: DType = INT64) -> Array:
        """From `low` to `high`, both included."""
        bits = self.bits(count)
        if high - low + 1 < 2**64:
            bits %= np.uint64(high - low + 1)
        bits += np.uint64(low % 2**64)
        return convert(bits.view(np.int64), dtype)

    def permutation(self, count: int) -> Array:
        return np.argsort(self.bits(count), kind="stable")

    def _advance(self, count: int) -> int:
        self._drawn += count
        return self._drawn - count
