"""Bringing a stage to the two to four axes that tile hardware addresses."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from tileproof.kernel.tiling import Tiling
from tileproof.scalars.dtypes import Shape

LOWEST_RANK, HIGHEST_RANK = 2, 4


@dataclass(frozen=True)
class Folding:
    """For each axis of a stage, the axes of `extent` that it merges."""

    extent: Shape
    groups: tuple[tuple[int, ...], ...]

    def shape(self, shape: Shape) -> Shape:
        shape = self._to_rank(shape, 1)
        return tuple(math.prod(shape[axis] for axis in group) for group in self.groups)

    def tiling(self, tiling: Tiling) -> Tiling:
        view = tiling.view and tuple(
            size if asked < 0 else min(asked, size)
            for size, asked in zip(self.extent, self._to_rank(tiling.view, 1), strict=True)
        )
        return Tiling(
            tiling.view and tuple(max(size, 1) for size in self.shape(view or ())),
            tiling.tile and (self.shape(tiling.tile) if self.extent else (1, tiling.tile[-1])),
        )

    def _to_rank(self, shape: Shape, filler: int) -> Shape:
        padded = (filler,) * len(self.extent) + shape
        return padded[len(padded) - len(self.extent) :]


def fold(extent: Shape, roles: Sequence[Hashable], highest: int = HIGHEST_RANK) -> Folding:
    """Merges neighbouring axes of equal role, and axes of size 1, only while the rank is too high."""
    groups: list[tuple[int, ...]] = []
    spare = len(extent) - highest
    for axis, size in enumerate(extent):
        before = {roles[other] for other in groups[-1] if extent[other] != 1} if groups else None
        if spare > 0 and before is not None and (size == 1 or before <= {roles[axis]}):
            groups[-1] += (axis,)
            spare -= 1
        else:
            groups.append((axis,))
    return Folding(extent, ((),) * (LOWEST_RANK - len(groups)) + tuple(groups))
