"""All the stress cases of one operator in one dtype."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cache

from tileproof.spec.case import Case
from tileproof.stress.rows import batched_inputs
from tileproof.stress.sizes import Sizes
from tileproof.stress.values import changes_for, is_defined, with_change

_IN_SMOKE = 2  # Each change of values is applied to so many sets of inputs in the smoke suite.
_HUGE_BLOCK = 1 << 20


def is_ordinary(case: Case) -> bool:
    """Returns whether stress cases can be made from it: it has plain data, and no axis that is empty."""
    return (
        case.largest_tensor > 1 and all(x.size for x in case.call.inputs) and not any(data.name for data in case.data)
    )


def stress_cases(
    case: Case,
    is_taken: Callable[[Case], bool],
    only_smoke: bool,
    share: tuple[int, int] | None,
    left_out: Counter[str],
) -> Iterator[tuple[Case, bool]]:
    """Yields each stress case of an ordinary case, and whether it is in the smoke suite.

    A `share` of (i, n) asks for a lighter set: smaller cases, and of those at other sizes every n-th, from the i-th on.
    """
    sizes, (first, stride) = Sizes(case, is_taken, left_out, is_light=bool(share)), share or (0, 1)
    changes, names_behind = list(changes_for(case, sizes.survey.marks, bool(share))), cache(sizes.names_behind)
    scaled = [
        (change, group)
        for change, groups in changes
        if change.on_extreme_shapes and not only_smoke
        for group in groups[:1]
        if is_defined(case, change, group, Counter())
    ]
    for wanted, smoke in itertools.islice(sizes.plans(), first, None, stride):
        if (smoke or not only_smoke) and (found := sizes.case(wanted)):
            yield found, smoke
            if len(wanted) == 2 and 1 in wanted.values():
                yield from ((with_change(found, change, group), False) for change, group in scaled)
    for change, groups in changes:
        if only_smoke and not change.smoke:
            continue
        defined = (group for group in groups if is_defined(case, change, group, left_out))
        for rank, group in enumerate(itertools.islice(defined, _IN_SMOKE if only_smoke else None)):
            names = names_behind(group[0], change.long_axis)[:1] if change.long_axis else []
            wanted = {name: change.length for name in names if sizes.free.usual[name] < change.length}
            if resized := sizes.case(wanted) if wanted else case:
                yield with_change(resized, change, group), change.smoke and rank < _IN_SMOKE


def huge_case(case: Case, is_taken: Callable[[Case], bool]) -> tuple[Case, int] | None:
    """Returns a case, and how often its rows must be repeated for a tensor to pass 2^31 elements.

    Its number of rows is odd where that is allowed, so that an offset that wraps at a power of two reads other values.
    """
    sizes = Sizes(case, is_taken, Counter())
    rows = sizes.names_behind(0, -case.call.inputs[0].ndim)[:1]
    wanted = {name: sizes.free.usual[name] * max(_HUGE_BLOCK // case.largest_tensor, 1) | 1 for name in rows}
    block = sizes.case(wanted, cut=False) or case
    if not (batched := batched_inputs(case.call, case.generate_inputs())):
        return None
    largest = max(x.size for x in (*(block.call.inputs[at] for at in batched), *block.call.outputs))
    return block, 2**31 // largest + 2
