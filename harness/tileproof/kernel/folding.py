"""Folding: merging or adding axes, so that a stage has the two to four axes that the hardware supports."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from tileproof.kernel.tiling import Tiling
from tileproof.scalars.dtypes import Shape

LOWEST_RANK, HIGHEST_RANK = 2, 4


@dataclass(frozen=True)
class Folding:
    """A way to merge the axes of the shape `extent`. `groups` lists the original axes that make up each new axis."""

    extent: Shape
    groups: tuple[tuple[int, ...], ...]

    def shape(self, shape: Shape) -> Shape:
        shape = self._to_rank(shape)
        return tuple(math.prod(shape[axis] for axis in group) for group in self.groups)

    def tiling(self, tiling: Tiling) -> Tiling:
        view = tiling.view and tuple(
            size if asked < 0 else min(asked, size)
            for size, asked in zip(self.extent, self._to_rank(tiling.view), strict=True)
        )
        return Tiling(
            None if view is None else tuple(max(size, 1) for size in self.shape(view)),
            tiling.tile and (self.shape(tiling.tile) if self.extent else (1, tiling.tile[-1])),
        )

    def _to_rank(self, shape: Shape) -> Shape:
        padded = (1,) * len(self.extent) + shape
        return padded[len(padded) - len(self.extent) :]


def fold(extent: Shape, roles: Sequence[Hashable], highest: int = HIGHEST_RANK) -> Folding:
    """Returns a Folding that merges neighbouring axes until at most `highest` remain, where that is possible.

    Two axes can merge if their `roles` are equal, or if one has size 1.
    """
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
