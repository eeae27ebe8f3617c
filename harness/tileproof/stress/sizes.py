"""The sizes at which kernels take another path, and how large each stress case may be."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping

from tileproof.kernel.soc import align_up
from tileproof.scalars.stream import Stream
from tileproof.spec.case import Case
from tileproof.spec.sizes import FreeSizes
from tileproof.stress.cost import CostModel
from tileproof.stress.survey import Survey

# Each power of two, and an odd and an aligned size in the band above it.
_BANDS = [size for bits in range(1, 15) for size in (1 << bits, (1 << bits) + 1, 3 << bits - 1)]
# Heads, hidden layers and vocabularies of models; then more rows than a grid of 65,535 holds.
_OF_MODELS = (7, 28, 40, 80, 112, 160, 255, 576, 1000, 2560, 2880, 3584, 5120, 7168, 11_008, 32_000, 50_257, 151_936)
_LADDER = sorted({1, *_BANDS, *_OF_MODELS, 65_536, 70_001})
_SMOKE = (1, 7, 129, 1025, 4096, 8193, 70_001)
_STEPS = (1, 2, 4, 8, 16, 32, 64, 128)
# The other axes are cut down until a case has this many elements, or as far as they go.
_PREFERRED_ELEMENTS = 1 << 18
_MOST_ELEMENTS, _MOST_STEPS = 1 << 22, 4000
_MIXED_CASES = 12
_LIGHTER = 8
REFUSED = "the reference or the kernel does not take their sizes"


class Sizes:
    """Makes one case at other sizes. `left_out` counts, by reason, those that can't be made."""

    def __init__(
        self, case: Case, is_taken: Callable[[Case], bool], left_out: Counter[str], is_light: bool = False
    ) -> None:
        self._preferred, self._most = (
            each // (_LIGHTER if is_light else 1) for each in (_PREFERRED_ELEMENTS, _MOST_ELEMENTS)
        )
        self.free, self._is_taken, self._left_out = FreeSizes(case), is_taken, left_out
        found = {name: self._step_of(name) for name in self.free.usual if name not in self.free.allowed}
        # Each axis that can vary, and the number of which its size must be a multiple.
        self.steps = {name: step for name, step in found.items() if step}
        self.survey = Survey(case)
        self._cost = CostModel(self.free, self.survey, self.steps)

    def plans(self) -> Iterator[tuple[dict[str, int], bool]]:
        """Yields the sizes to change for each stress case, and whether it is in the smoke suite."""
        for name in self.steps:
            yield from (({name: size}, size in _SMOKE) for size in _LADDER)
        for at, (one, other) in enumerate(itertools.combinations(self.steps, 2)):
            yield {one: 515, other: 515}, at < 3
            yield {one: 2048, other: 1024}, False
            for few, many in ((1, 4099), (130, 8200)):
                yield {one: few, other: many}, False
                yield {one: many, other: few}, False
        stream = Stream(f"mixed sizes/{self.free.case.call.spec.name}")
        for at in range(_MIXED_CASES if len(self.steps) > 1 else 0):
            bits = stream.integers(0, max(20 // len(self.steps), 3), len(self.steps))
            sizes = [int(stream.integers(1 << each, 2 << each, 1)[0]) for each in bits.tolist()]
            yield dict(zip(self.steps, sizes, strict=True)), at < 3

    def case(self, wanted: Mapping[str, int], cut: bool = True) -> Case | None:
        """Returns the case with the nearest sizes that the operator takes, and with the others small enough."""
        sizes = {name: align_up(size, self.steps[name]) for name, size in wanted.items()}
        others = {name: self.free.usual[name] for name in self.steps if cut and name not in sizes}
        attempts = [sizes]
        while self._cost(attempts[-1]).elements > self._preferred or self._cost(attempts[-1]).steps > _MOST_STEPS:
            halved = {name: align_up(size // 2 | 1, self.steps[name]) for name, size in others.items() if size > 3}
            if not (
                name := max(
                    (name for name in halved if halved[name] < others[name]), key=others.__getitem__, default=""
                )
            ):
                break
            others[name] = halved[name]
            attempts.append(sizes | others)
        costs = map(self._cost, attempts)
        affordable = [
            each
            for each, cost in zip(attempts, costs, strict=True)
            if cost.elements <= self._most and cost.steps <= _MOST_STEPS
        ]
        # The operator may refuse the cut sizes, so the least cut that is affordable is tried too.
        for each in affordable[-1:] + affordable[:-1][:1]:
            if case := self._attempt(each):
                return case
        self._left_out[REFUSED if affordable else "their sizes would cost too much"] += 1
        return None

    def names_behind(self, at: int, axis: int) -> list[str]:
        """Returns the free sizes on which an axis of an input depends."""
        usual = self.free.case.call.inputs[at].shape
        larger = {name: self._attempt({name: self.free.usual[name] + step}) for name, step in self.steps.items()}
        shapes = {name: case.call.inputs[at].shape for name, case in larger.items() if case}
        return [
            name for name, shape in shapes.items() if len(shape) == len(usual) >= -axis and shape[axis] > usual[axis]
        ]

    def _step_of(self, name: str) -> int:
        usual = self.free.usual[name]
        steps = (step for step in sorted({*_STEPS, *range(3, 17), usual}) if usual % step == 0)
        return next((step for step in steps if self._attempt({name: usual + step})), 0)

    def _attempt(self, sizes: Mapping[str, int]) -> Case | None:
        case = self.free.attempt(sizes, 4 * self._most)
        return case if case and self._is_taken(case) else None
