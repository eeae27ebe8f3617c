"""Finding the smallest shape and tiling at which a case still fails."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from tileproof.errors import TileproofError
from tileproof.kernel.program import Matmul
from tileproof.kernel.routine import Routine
from tileproof.kernel.soc import Soc
from tileproof.kernel.tiling import Tiling
from tileproof.scalars.dtypes import Shape
from tileproof.spec.case import Case
from tileproof.spec.data import UNIFORM
from tileproof.spec.resizing import Cuts, cut_down
from tileproof.spec.sizes import FreeSizes
from tileproof.targets.pypto.target import PYPTO

MOST_ATTEMPTS = 400


@dataclass(frozen=True)
class Smaller:
    """What makes a case smaller: slices of its inputs or named sizes, and a tiling. It can be sent to a worker.

    With named sizes the inputs are generated again, so that tables, lengths and derived inputs stay valid.
    """

    cuts: Cuts
    tiling: Tiling
    sizes: tuple[tuple[str, int], ...] = ()

    def of(self, case: Case) -> Case:
        if self.sizes:
            return replace(FreeSizes(case).at(dict(self.sizes)), tiling=self.tiling)
        return cut_down(case, self.cuts, self.tiling)


def shrink(case: Case, soc: Soc | None, still_fails: Callable[[Smaller], bool]) -> Smaller:
    """Returns the smallest cut of the case that still fails, by a greedy search. With no `soc`, only shapes shrink."""
    whole = tuple(tuple(map(range, tensor.shape)) for tensor in case.call.inputs)
    tiling, free = _spelt_out(case, soc) if soc else Tiling(), FreeSizes(case)
    can_be_cut = not case.sizes or (not free.allowed and all(each.data is UNIFORM for each in case.call.declared))
    best = Smaller(whole, tiling) if can_be_cut else Smaller((), tiling, tuple(case.sizes.items()))
    tried = {best}
    while len(tried) < MOST_ATTEMPTS:
        for candidate in _candidates(best, free.allowed):
            if candidate not in tried and len(tried) < MOST_ATTEMPTS and _is_a_case(candidate, case):
                tried.add(candidate)
                if still_fails(candidate):
                    best = candidate
                    break
        else:
            break
    return best


def _spelt_out(case: Case, soc: Soc) -> Tiling:
    """Returns the case's tiling with explicit sizes. An automatic one changes with the shape, and may hide a bug."""
    stages = PYPTO.program(case.call, soc, case.tiling).stages
    if not stages or isinstance(stages[-1], Routine):
        return case.tiling
    stage = stages[0]
    depth = [node.depth_tile for node in stage.nodes if isinstance(node, Matmul)]
    return Tiling(case.tiling.view or stage.view, case.tiling.tile or (*stage.tile[:-1], *depth, stage.tile[-1]))


def _is_a_case(candidate: Smaller, case: Case) -> bool:
    try:
        smaller = candidate.of(case)
        smaller.call.validate(smaller.generate_inputs() if case.call.spec.validate else [])
    except TileproofError:
        return False
    return True


def _lesser(size: int) -> list[int]:
    """Returns the smaller sizes to try in place of `size`, smallest first."""
    steps = [size - 1, *(size >> shift for shift in range(1, size.bit_length()))]
    return [size - step for step in dict.fromkeys(steps) if step]


def _candidates(best: Smaller, allowed: Mapping[str, Sequence[int]]) -> Iterator[Smaller]:
    for name, size in best.sizes:
        for fewer in sorted(each for each in allowed.get(name, _lesser(size)) if each < size):
            yield replace(best, sizes=tuple((dict(best.sizes) | {name: fewer}).items()))
    places = [(at, axis) for at, kept in enumerate(best.cuts) for axis in range(len(kept))]

    def length(place: tuple[int, int]) -> int:
        return len(best.cuts[place[0]][place[1]])

    # Equal sizes are often one dimension, such as K in a matrix product, so they shrink together first.
    groups = [tuple(other for other in places if length(other) == length(place)) for place in places]
    groups += [tuple(o for o in group if o[1] == place[1]) for place, group in zip(places, groups, strict=True)]
    groups += [(one, other) for one in places for other in places if one[0] < other[0] and length(one) == length(other)]
    for group in dict.fromkeys([*groups, *((place,) for place in places)]):
        for size in _lesser(length(group[0])) if length(group[0]) else ():
            for part in (slice(size), slice(-size, None)):
                cuts = tuple(
                    tuple(span[part] if (at, axis) in group else span for axis, span in enumerate(kept))
                    for at, kept in enumerate(best.cuts)
                )
                yield replace(best, cuts=cuts)
    for name in ("view", "tile"):
        sizes: Shape = getattr(best.tiling, name) or ()
        for axis, size in enumerate(sizes):
            for power in range(max(size - 1, 0).bit_length()):
                smaller = (*sizes[:axis], 1 << power, *sizes[axis + 1 :])
                yield replace(best, tiling=replace(best.tiling, **{name: smaller}))
