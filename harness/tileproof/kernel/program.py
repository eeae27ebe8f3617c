"""The tile program. Schedules build it, the simulator runs it, and a target prints it as source code."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal, TypeVar

from tileproof.kernel.primitives import Primitive, Reduction
from tileproof.kernel.soc import BLOCK_BYTES, Soc
from tileproof.kernel.tiling import Tiling
from tileproof.scalars.dtypes import Array, DType, Shape
from tileproof.scalars.rounding import Mode

Item = TypeVar("Item")
Location = Literal["input", "output", "constant", "scratch", "state"]


@dataclass(eq=False)
class Buffer:
    """A tensor in global memory."""

    name: str
    location: Location
    dtype: DType
    shape: Shape
    values: Array | None = None


@dataclass(frozen=True)
class Window:
    """A buffer as one stage addresses it: reshaped to `shape`, with `offset` added to every index."""

    buffer: Buffer
    shape: Shape
    offset: Shape


@dataclass(frozen=True, eq=False)
class Node:
    """A value that a stage computes for each tile. On each axis, `shape` is either the stage's full size or 1."""

    dtype: DType
    shape: Shape
    args: tuple[Node, ...] = field(default=(), kw_only=True)

    @property
    def label(self) -> str:
        """Returns a name for this value, for use in generated source and the memory plan."""
        match self:
            case Load() | Take() | Swap():
                return f"{self.window.buffer.name}_view"
            case Apply():
                return self.primitive.result
            case Reduce():
                return f"row_{self.reduction.name}"
            case Scan():
                return "running_sum"
            case Sort():
                return "order"
            case Cast():
                return f"{self.args[0].stem}_{self.dtype}"
            case Expand():
                return f"{self.args[0].stem}_wide"
            case Matmul():
                return "product"
        return "constant"

    @property
    def stem(self) -> str:
        return self.args[0].stem if isinstance(self, Cast | Expand) else self.label.removesuffix("_view")


@dataclass(frozen=True, eq=False)
class Scalar(Node):
    value: Array


@dataclass(frozen=True, eq=False)
class Load(Node):
    window: Window


@dataclass(frozen=True, eq=False)
class Take(Node):
    """A node that gathers from `window`. For each axis, `indices` has a row of positions, or None to keep the axis."""

    window: Window
    indices: tuple[Window | None, ...]


@dataclass(frozen=True, eq=False)
class Swap(Node):
    """A node that reads `window` with the axes `axis` and `axis + 1` exchanged."""

    window: Window
    axis: int

    def swapped(self, items: Sequence[Item]) -> list[Item]:
        return [*items[: self.axis], items[self.axis + 1], items[self.axis], *items[self.axis + 2 :]]


@dataclass(frozen=True, eq=False)
class Matmul(Node):
    """A matrix product on the cube unit. It sums over the whole inner axis, `depth_tile` terms at a time."""

    left: Window
    right: Window
    depth_tile: int  # With 0, the target chooses it.
    transposed: tuple[bool, bool] = (False, False)

    @property
    def depth(self) -> int:
        return self.left.shape[-2 if self.transposed[0] else -1]


@dataclass(frozen=True, eq=False)
class Apply(Node):
    primitive: Primitive


@dataclass(frozen=True, eq=False)
class Cast(Node):
    """A node that converts its argument to `dtype`, by the rules of `scalars.rounding.convert`."""

    mode: Mode | None = None


@dataclass(frozen=True, eq=False)
class Expand(Node):
    """A node that broadcasts its argument to `shape`."""


@dataclass(frozen=True, eq=False)
class AlongRows(Node):
    axis: int


@dataclass(frozen=True, eq=False)
class Scan(AlongRows):
    """A cumulative sum along `axis`. Each tile adds the total of the tiles before it."""


@dataclass(frozen=True, eq=False)
class Sort(AlongRows):
    descending: bool


@dataclass(frozen=True, eq=False)
class Reduce(AlongRows):
    """A reduction along `axis`, within each tile and then across tiles. The unused part of a tile holds `pad`."""

    reduction: Reduction
    pad: float


def in_order_of_use(results: Iterable[Node]) -> list[Node]:
    """Returns these nodes and all that they read, each after its arguments."""
    seen: dict[Node, None] = {}

    def visit(nodes: Iterable[Node]) -> None:
        for node in nodes:
            if node not in seen:
                visit(node.args)
                seen[node] = None

    visit(results)
    return list(seen)


@dataclass(frozen=True)
class Store:
    """A write of `value` to `window`: at the tile's own position, or at the row numbers in `rows` if it is given."""

    window: Window
    value: Node
    rows: Node | None = None
    combine: Reduction | None = None  # It combines `value` with what those rows already hold.

    @property
    def nodes(self) -> tuple[Node, ...]:
        return (self.value,) if self.rows is None else (self.rows, self.value)


@dataclass(frozen=True)
class Stage:
    """One loop nest over the shape `extent`. It has `trips` views along each axis, and cuts each view into tiles.

    A schedule sets `asked`, the requested tiling. A target then sets `view`, `tile` and `trips`, and `places`: the
    bytes of on-chip memory that each of `nodes` takes for one tile.
    """

    name: str
    extent: Shape
    stores: tuple[Store, ...]
    asked: Tiling
    view: Shape = ()
    tile: Shape = ()
    trips: Shape = ()
    places: tuple[range, ...] = ()

    @property
    def steps(self) -> list[Stage]:
        """Returns the stages that hold its nodes and stores: itself, unless it is a routine of several."""
        return [self]

    @cached_property
    def nodes(self) -> list[Node]:
        """Returns every node of the stage, each after its arguments."""
        return in_order_of_use(node for store in self.stores for node in store.nodes)

    @cached_property
    def last_use(self) -> dict[Node, int]:
        """Returns, for each node, the index in `nodes` of its last reader, or len(nodes) if the node is stored."""
        read = {arg: step for step, node in enumerate(self.nodes) for arg in node.args}
        return read | {node: len(self.nodes) for store in self.stores for node in store.nodes}

    @cached_property
    def overwritten(self) -> dict[Node, list[Node]]:
        """Returns, for each node, the values that share its memory and are still needed after it has run."""
        placed = list(zip(self.nodes, self.places, strict=False))
        return {
            node: [
                other
                for other, theirs in placed[:step]
                if self.last_use[other] > step and max(own.start, theirs.start) < min(own.stop, theirs.stop)
            ]
            for step, (node, own) in enumerate(placed)
        }

    @cached_property
    def whole_axes(self) -> frozenset[int]:
        """Returns the axes that are reduced, scanned or sorted. A view must cover the whole of each."""
        return frozenset(node.axis for node in self.nodes if isinstance(node, AlongRows))

    @property
    def is_one_tile(self) -> bool:
        """Returns whether it is a step of a routine, whose nodes are tiles with shapes of their own."""
        return self.name == "step"

    @property
    def has_matmul(self) -> bool:
        return any(isinstance(node, Matmul) for node in self.nodes)

    @property
    def block_elements(self) -> int:
        """Returns how many elements of the stage's narrowest dtype fill one 32-byte block."""
        return BLOCK_BYTES // min(node.dtype.size for node in self.nodes if not isinstance(node, Scalar))

    @property
    def windows(self) -> list[Window]:
        """Returns every window that the stage reads or writes."""
        read = [node.window for node in self.nodes if isinstance(node, Load | Take | Swap)]
        read += [index for node in self.nodes if isinstance(node, Take) for index in node.indices if index]
        read += [side for node in self.nodes if isinstance(node, Matmul) for side in (node.left, node.right)]
        return read + [store.window for store in self.stores]

    def with_steps(self, change: Callable[[Stage], Stage]) -> Stage:
        return change(self)

    def rewrite(self, change: Callable[[Node], Node]) -> Stage:
        """Returns a copy of the stage with each node replaced by `change(node)`. Arguments are replaced first."""
        new: dict[Node | None, Node] = {}
        for node in self.nodes:
            args = tuple(new[arg] for arg in node.args)
            new[node] = change(node if args == node.args else replace(node, args=args))
        stores = (replace(store, value=new[store.value], rows=new.get(store.rows)) for store in self.stores)
        return replace(self, stores=tuple(stores))


@dataclass(frozen=True)
class Program:
    name: str
    soc: Soc
    buffers: tuple[Buffer, ...]
    stages: tuple[Stage, ...]

    @property
    def steps(self) -> list[Stage]:
        return [step for stage in self.stages for step in stage.steps]

    def located(self, location: Location) -> list[Buffer]:
        return [buffer for buffer in self.buffers if buffer.location == location]
