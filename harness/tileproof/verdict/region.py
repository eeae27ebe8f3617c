"""The elements of an output that are wrong or unwritten."""

from typing import NamedTuple

import numpy as np

from tileproof.scalars.dtypes import Array

_SEARCHED_AT_ONCE = 1 << 18


class Region(NamedTuple):
    """A non-empty set of elements: their mask, their count, and their first and last position on each axis."""

    mask: Array
    size: int
    box: list[tuple[int, int]]

    @classmethod
    def of(cls, mask: Array, size: int | None = None) -> "Region":
        box, rest = [], mask
        while rest.ndim:
            # Each axis narrows the search along those after it.
            first, last = _ends(rest.reshape(-1))
            step = rest.size // len(rest)
            box.append((first // step, last // step))
            rest = np.asarray(rest[first // step : last // step + 1].any(0) if rest.ndim > 1 else False)
        return cls(mask, int(np.count_nonzero(mask)) if size is None else size, box)

    def __str__(self) -> str:
        spans = [f"{first}:{last + 1}" if last > first else str(first) for first, last in self.box]
        return f"within [{', '.join(spans)}]"


def _ends(flat: Array) -> tuple[int, int]:
    first = int(flat.argmax())
    for stop in range(flat.size, first, -_SEARCHED_AT_ONCE):
        start = max(stop - _SEARCHED_AT_ONCE, first)
        if (found := flat[start:stop].tobytes().rfind(1)) >= 0:
            return first, start + found
    return first, first
