"""Predicting what a reference costs at other sizes, so that no stress case takes minutes or gigabytes."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from tileproof.kernel.soc import align_up
from tileproof.scalars.dtypes import Array
from tileproof.spec.sizes import FreeSizes
from tileproof.stress.survey import STEPS, Survey

# An axis is measured at these sizes, where a quadratic term already outweighs the others.
_MEASURED_AT = (128, 256)
_MOST_MEASURED_ELEMENTS = 1 << 22


class Cost(NamedTuple):
    """The elements of the largest tensor, an intermediate one included, and the number of steps that are traced."""

    elements: float
    steps: float


class CostModel:
    """Takes the size of each tensor as a product of powers of the free sizes, with exponents from small cases."""

    def __init__(self, free: FreeSizes, usual: Survey, steps: Mapping[str, int]) -> None:
        places = [STEPS, *(place for place in usual.costs if place != STEPS)]
        self._usual, self._base = free.usual, np.array([max(usual.costs[place], 1) for place in places], float)
        # For each free size, two larger values of it, and by how much each cost has grown there.
        self._curves: dict[str, list[tuple[int, Array]]] = {}
        for name, step in steps.items():
            size = free.usual[name]
            sizes = [
                align_up(max(least, size * times), step) for least, times in zip(_MEASURED_AT, (2, 4), strict=True)
            ]
            is_small = self._base.max() * sizes[-1] / size <= _MOST_MEASURED_ELEMENTS
            cases = [(each, free.attempt({name: each})) for each in (sizes if is_small else [2 * size, 3 * size])]
            found = [(each, Survey(case).costs) for each, case in cases if case]
            if len(found) == 2:
                self._curves[name] = [
                    (each, np.array([costs.get(place, 1) for place in places]) / self._base) for each, costs in found
                ]

    def __call__(self, sizes: Mapping[str, int]) -> Cost:
        costs = self._base.copy()
        for name, size in sizes.items():
            costs *= self._growth(name, size)
        return Cost(costs[1:].max(), costs[0])

    def _growth(self, name: str, size: int) -> Array | float:
        ratio = size / self._usual[name]
        if name not in self._curves:
            return max(ratio, 1)
        (low, at_low), (high, at_high) = self._curves[name]
        at_low, at_high = np.maximum(at_low, 1), np.maximum(at_high, 1)
        if size <= high:
            return np.asarray(ratio ** (np.log(at_high) / np.log(high / self._usual[name])))
        # A term of a higher power may not lead yet, so the exponent is rounded up.
        return np.asarray(
            at_high * (size / high) ** np.ceil(np.log(at_high / at_low) / np.log(high / low) - 0.2).clip(0)
        )
