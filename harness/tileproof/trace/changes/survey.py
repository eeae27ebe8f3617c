"""Finds the changes that apply to a reference."""

from collections import deque
from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from tileproof.scalars.dtypes import Array
from tileproof.trace.changes import constants, formulas, inputs, masks, orders, precision, terms
from tileproof.trace.changes.change import Change, Changed, arrays_of
from tileproof.trace.runs import Run, Trace
from tileproof.trace.steps import Role, Site, Step, is_float_array

# A site that is reached more often than this is in a loop, so its calls are not changed one by one.
_MOST_USES = 4
_LONGEST_FORMULA = 12


class Survey(Run):
    """A run of the reference that lists in `changes` every change that applies to it, the likeliest first."""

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
        """Returns the outputs of the reference with the change applied, or None if it then raises an exception."""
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
            if is_float_array(arrays[0]):
                self._recent.append((step.site, arrays[0]))
            self._found += [(rank, each) for rank, family in enumerate(self._families(step, first)) for each in family]
        self._previous = step, first
        return result

    def _families(self, step: Step, result: Array) -> list[Iterator[Change]]:
        """Returns the step's changes in groups, the common faults first. A large case has no time to try them all."""
        rare = (formulas.too_early, terms.padded_exponentials, terms.padded_deviations)
        return [
            terms.lost(step, result),
            constants.eps(step),
            masks.masks(step, result),
            masks.heads(step, result),
            chain(formulas.others(step, result), formulas.written_out(step, result, self._recent)),
            constants.others(step, result),
            formulas.missing(step, result),
            terms.padded(step, result),
            terms.not_rescaled(step, result),
            terms.not_merged(step),
            masks.layouts(step),
            orders.parts(step, result),
            precision.of_step(step, result, self.trace),
            chain(*(family(step, self._recent) for family in rare), orders.exchanged(step, *self._previous)),
        ]


def _everywhere(changes: list[Change]) -> Iterator[Change]:
    """Yields changes that apply one fault at all matching steps, since a kernel may share their code."""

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
