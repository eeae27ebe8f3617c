"""Combinations of sizes in which each value of an axis meets each value of every other axis."""

import itertools
from collections.abc import Iterator, Mapping, Sequence


def pairwise_cover(choices: Mapping[str, Sequence[int]]) -> list[dict[str, int]]:
    return [*_side_by_side(choices), *remaining_pairs(choices)]


def remaining_pairs(choices: Mapping[str, Sequence[int]]) -> Iterator[dict[str, int]]:
    """Yields the combinations that are needed besides those that take the n-th value of every list."""
    covered = set().union(*map(_pairs_in, _side_by_side(choices)))
    for one, other in itertools.combinations(choices, 2):
        for values in itertools.product(choices[one], choices[other]):
            if not _pairs_in(found := dict(zip((one, other), values, strict=True))) <= covered:
                for key in [key for key in choices if key not in found]:
                    gains = {size: len(_pairs_in(found | {key: size}) - covered) for size in choices[key]}
                    found[key] = max(gains, key=gains.__getitem__)
                covered |= _pairs_in(found)
                yield found


def _side_by_side(choices: Mapping[str, Sequence[int]]) -> list[dict[str, int]]:
    rows = range(max(map(len, choices.values()), default=1))
    return [{key: each[row % len(each)] for key, each in choices.items()} for row in rows]


def _pairs_in(sizes: Mapping[str, int]) -> set[frozenset[tuple[str, int]]]:
    return set(map(frozenset, itertools.combinations(sizes.items(), 2)))
