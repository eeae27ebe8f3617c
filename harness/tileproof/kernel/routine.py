"""A stage whose loops are written out: each step reads tiles of matrices, computes on them, and writes tiles."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from tileproof.kernel.indices import Counter, Number, Span, windows_in
from tileproof.kernel.program import Node, Stage, Store, Window


@dataclass(frozen=True, eq=False)
class Read(Node):
    window: Window
    spans: tuple[Span, Span]

    @property
    def label(self) -> str:
        return f"{self.window.buffer.name}_view"


@dataclass(frozen=True, eq=False)
class Fill(Node):
    """A tile of one number, which is its argument."""

    spans: tuple[Span, Span]


@dataclass(frozen=True, eq=False)
class Dot(Node):
    """The matrix product of two tiles, on the cube unit. With `transposed`, the second is transposed first."""

    transposed: bool
    depth_tile: int

    @property
    def label(self) -> str:
        return "product"


@dataclass(frozen=True)
class Write(Store):
    spans: tuple[Span, ...] = ()


@dataclass(frozen=True)
class Loop:
    counter: Counter
    trips: Number
    body: tuple[Stage | Loop, ...]


@dataclass(frozen=True)
class Routine(Stage):
    """Nested loops, whose steps are stages of one tile. A step reads all that it needs before it writes anything.

    The state that a loop carries is a buffer of its own, which one step reads and then writes.
    """

    body: tuple[Stage | Loop, ...] = ()

    @property
    def steps(self) -> list[Stage]:
        return [each for each in _walk(self.body) if isinstance(each, Stage)]

    @cached_property
    def nodes(self) -> list[Node]:
        return list(dict.fromkeys(node for step in self.steps for node in step.nodes))

    @property
    def windows(self) -> list[Window]:
        return [each.window for each in self._placed if not isinstance(each, Fill)] + self.tables

    @property
    def tables(self) -> list[Window]:
        """Returns the windows from which it reads offsets and lengths."""
        numbers = [each.trips for each in _walk(self.body) if isinstance(each, Loop)]
        numbers += [number for each in self._placed for span in each.spans for number in (span.start, span.valid)]
        return [window for number in numbers for window in windows_in(number)]

    @property
    def _placed(self) -> list[Read | Fill | Write]:
        accesses = (*self.nodes, *(store for step in self.steps for store in step.stores))
        return [each for each in accesses if isinstance(each, Read | Fill | Write)]

    def with_steps(
        self, change: Callable[[Stage], Stage], trips: Callable[[Loop], Number] = lambda loop: loop.trips
    ) -> Routine:
        """Returns a copy with each step replaced by `change(step)`, and each loop's trip count by `trips(loop)`."""

        def changed(body: Sequence[Stage | Loop]) -> tuple[Stage | Loop, ...]:
            return tuple(
                change(each) if isinstance(each, Stage) else Loop(each.counter, trips(each), changed(each.body))
                for each in body
            )

        return replace(self, body=changed(self.body))

    def rewrite(self, change: Callable[[Node], Node]) -> Routine:
        return self.with_steps(lambda step: step.rewrite(change))


def _walk(body: Sequence[Stage | Loop]) -> Iterator[Stage | Loop]:
    for each in body:
        yield each
        yield from _walk(each.body) if isinstance(each, Loop) else ()


def valid_sizes(nodes: Sequence[Node]) -> dict[Node, tuple[Number, Number]]:
    """Returns how many rows and columns of each node are used. `nodes` are in order, each after its arguments."""
    found: dict[Node, list[Number | None]] = {}
    for node in nodes:
        if isinstance(node, Read | Fill):
            found[node] = [span.valid for span in node.spans]
        elif isinstance(node, Dot):
            found[node] = [found[node.args[0]][0], found[node.args[1]][0 if node.transposed else 1]]
        else:
            found[node] = [
                next(
                    (found[arg][axis] for arg in node.args if arg.shape[axis] == size and found[arg][axis] is not None),
                    None,
                )
                if size > 1
                else 1
                for axis, size in enumerate(node.shape)
            ]
    # A value that is broadcast takes its sizes from its reader.
    for node in reversed(nodes):
        for arg in node.args:
            found[arg] = [theirs if own is None else own for own, theirs in zip(found[arg], found[node], strict=True)]
    return {
        node: (node.shape[0] if rows is None else rows, node.shape[1] if columns is None else columns)
        for node, (rows, columns) in found.items()
    }
