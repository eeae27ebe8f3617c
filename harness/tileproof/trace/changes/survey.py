"""Finding the changes that have a place in a reference."""

from collections import deque
from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from tileproof.scalars.dtypes import Array
from tileproof.trace.changes import constants, formulas, inputs, masks, orders, precision, terms
from tileproof.trace.changes.change import Change, Changed, arrays_of
from tileproof.trace.runs import Run, Trace
from tileproof.trace.steps import Role, Site, Step, is_float_array

# The common faults come first, since a diagnosis of a large case has no time for all.
_FAMILIES = (
    terms.lost,
    constants.eps,
    masks.masks,
    masks.heads,
    formulas.others,
    constants.others,
    formulas.missing,
    terms.padded,
    terms.not_rescaled,
    terms.not_merged,
    masks.layouts,
    orders.parts,
    precision.of_step,
)
# A site that is reached more often than this is in a loop, and is changed only as a whole.
_MOST_USES = 4
_LONGEST_FORMULA = 12


class Survey(Run):
    def __init__(self, trace: Trace) -> None:
        super().__init__(trace)
        results = self.results()
        ranked = [change for _, change in sorted(self._found, key=lambda pair: pair[0])]
        distinct = list({(each.text, each.site): each for each in ranked}.values())
        uses = {each: self.occurrences[each.site] for each in distinct if each.site}
        singly = [
            replace(each, occurrence=n + 1)
            for each, count in uses.items()
            for n in range(count)
            if 1 < count <= _MOST_USES
        ]
        self.changes = [*distinct, *_everywhere(distinct), *inputs.changes(self._given, results, trace), *singly]

    def reset(self) -> None:
        super().reset()
        self.work = 0  # About how many multiplications one run takes.
        self._found: list[tuple[int, Change]] = []
        self._given: dict[str, Array] = {}
        self._products: dict[Hashable, Array] = {}
        self._recent: deque[tuple[Site, Array]] = deque(maxlen=_LONGEST_FORMULA)
        self._previous: tuple[Step | None, Any] = None, None

    def changed(self, change: Change, amount: Any) -> list[Array] | None:
        """Returns the outputs of the changed reference, or None if it can't run so."""
        try:
            return Changed(self.trace, change, amount, self._products).results()
        except MemoryError:
            raise
        except Exception:
            return None

    def given(self, values: Array, name: str) -> Array:
        self._given[name] = values
        return values

    def evaluate(self, step: Step) -> Any:
        result = step.result()
        first, arrays = result[0] if isinstance(result, tuple | list) and result else result, arrays_of(step)
        if not isinstance(first, np.ndarray) or not first.size:
            return result
        length = step.operands[0].shape[-1] if step.role is Role.PRODUCT else 0
        self.work += 1_000_000 + max(x.size for x in (first, *arrays)) * 50 + first.size * length
        if step.role is Role.PRODUCT and step.reads_only_inputs:
            self._products[step.key] = first.copy()
        if self.occurrences[step.site] == 1 and arrays:
            self._found += [
                (rank, each) for rank, family in enumerate(_FAMILIES) for each in family(step, first, self.trace)
            ]
            if is_float_array(arrays[0]):
                self._recent.append((step.site, arrays[0]))
            self._found += [
                (_FAMILIES.index(formulas.others), each) for each in formulas.written_out(step, first, self._recent)
            ]
            rare = (formulas.too_early, terms.padded_exponentials, terms.padded_deviations)
            self._found += [(len(_FAMILIES), each) for family in rare for each in family(step, self._recent)]
            self._found += [(len(_FAMILIES), each) for each in orders.exchanged(step, *self._previous)]
        self._previous = step, first
        return result


def _everywhere(changes: list[Change]) -> Iterator[Change]:
    """A kernel often has one piece of code where the reference has two, as for queries and keys."""

    def at_each(sites: set[Site | None], alter: Callable[[Step, Any], Any], step: Step, amount: Any) -> Any:
        return alter(step, amount) if step.site in sites else None

    sites: dict[str, list[Change]] = {}
    for change in changes:
        if change.site and not (change.source or change.after):
            sites.setdefault(change.text, []).append(change)
    for first, *rest in sites.values():
        if rest:
            alter = partial(at_each, {each.site for each in (first, *rest)}, first.alter)
            yield replace(first, text=f"{first.text}, wherever the reference has that step", site=None, alter=alter)
