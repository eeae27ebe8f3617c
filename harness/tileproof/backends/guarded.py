"""Tensors with guard bands on both sides. A store out of bounds changes a band, and a load reads a marker from it."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tileproof.backends.poison import PAD_POISON, poison_bits
from tileproof.errors import OutOfBounds
from tileproof.scalars.dtypes import Array, as_dtype, bits_of
from tileproof.scalars.tensors import to_numpy

# This is wide enough to hold a whole tile, and is a multiple of every alignment that a card asks for.
_GUARD_BYTES = 1 << 16
# This fills the bands of a tensor that the kernel writes. It differs from the inputs' NaN, because a kernel that reads
# past an input would store that same NaN past the output, and the band would look unchanged.
_FINITE_BYTES = 0x4747474747474747


class Guarded:
    """A copy of `array` on a device, as `tensor`, with marked memory around it to detect stores out of bounds.

    The layout "offset" starts it at an unaligned address, and "strided" leaves a gap after each element.
    """

    def __init__(
        self, name: str, array: Array, upload: Callable[[Array], Any], written: bool, layout: str = ""
    ) -> None:
        self.name, self._shape = name, array.shape
        self._step = 2 if layout == "strided" else 1
        guard = _GUARD_BYTES // array.itemsize
        self._start = guard + (layout == "offset")
        self._stop = self._start + array.size * self._step
        dtype = as_dtype(array.dtype)
        self._band = _FINITE_BYTES >> 64 - dtype.bits if written else poison_bits(dtype, PAD_POISON)
        host = np.full(self._stop + guard, self._band, f"u{dtype.size}").view(array.dtype)
        host[self._start : self._stop : self._step] = array.reshape(-1)
        self._memory = upload(host)
        strides = [self._step * math.prod(array.shape[axis + 1 :]) for axis in range(array.ndim)]
        # Its storage starts after the first band, since Huawei's template for extensions ignores a storage offset.
        storage = self._memory.untyped_storage()[guard * array.itemsize :]
        self.tensor = self._memory.new_empty(0).set_(storage, self._start - guard, array.shape, strides)

    def read(self) -> Array:
        """Returns the tensor's current values. Raises OutOfBounds if the memory around it was changed."""
        host = to_numpy(self._memory)
        bits = bits_of(host)
        places = {
            "before the start": bits[: self._start][::-1],
            "past the end": bits[self._stop :],
            "between the elements": bits[self._start + 1 : self._stop : 2] if self._step > 1 else bits[:0],
        }
        for where, band in places.items():
            if (written := np.flatnonzero(band != self._band)).size:
                raise OutOfBounds(
                    f"out of bounds: the kernel wrote {written.size:,} elements {where} of {self.name}, "
                    f"up to {written[-1] + 1:,} elements from its edge"
                )
        return np.asarray(host[self._start : self._stop : self._step].reshape(self._shape), order="C")
