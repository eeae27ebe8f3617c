"""The tile program: what schedules build, the simulator runs and emitters print."""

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
Location = Literal["input", "output", "constant", "scratch"]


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
    """A buffer as one stage addresses it: reshaped to the stage's rank, and shifted."""

    buffer: Buffer
    shape: Shape
    offset: Shape


@dataclass(frozen=True, eq=False)
class Node:
    """A value on each tile. On every axis, `shape` is the stage's extent or else 1."""

    dtype: DType
    shape: Shape
    args: tuple[Node, ...] = field(default=(), kw_only=True)

    @property
    def label(self) -> str:
        """A name for this value, in generated source and the memory plan."""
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
    """Reads `window` at the positions that indices, each one row, give; None keeps an axis."""

    window: Window
    indices: tuple[Window | None, ...]


@dataclass(frozen=True, eq=False)
class Swap(Node):
    """Reads `window` with `axis` and the next one exchanged."""

    window: Window
    axis: int

    def swapped(self, items: Sequence[Item]) -> list[Item]:
        return [*items[: self.axis], items[self.axis + 1], items[self.axis], *items[self.axis + 2 :]]


@dataclass(frozen=True, eq=False)
class Matmul(Node):
    """Sums over the whole inner axis, `depth_tile` terms at a time, on the cube unit."""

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
    """Converts by the rules of `scalars.rounding.convert`."""

    mode: Mode | None = None


@dataclass(frozen=True, eq=False)
class Expand(Node):
    """Broadcasts its argument to `shape`."""


@dataclass(frozen=True, eq=False)
class AlongRows(Node):
    axis: int


@dataclass(frozen=True, eq=False)
class Scan(AlongRows):
    """The running sum of each tile, plus the total that is carried from the tiles before it."""


@dataclass(frozen=True, eq=False)
class Sort(AlongRows):
    descending: bool


@dataclass(frozen=True, eq=False)
class Reduce(AlongRows):
    """Reduces each tile, then carries the result along the axis. Lanes past the data hold `pad`."""

    reduction: Reduction
    pad: float


@dataclass(frozen=True)
class Store:
    """Writes `value` to its place in `window`, or to the rows that `rows` names."""

    window: Window
    value: Node
    rows: Node | None = None
    combine: Reduction | None = None  # with what those rows hold

    @property
    def nodes(self) -> tuple[Node, ...]:
        return (self.value,) if self.rows is None else (self.rows, self.value)


@dataclass(frozen=True)
class Stage:
    """One loop nest: `trips` views along each axis of `extent`, each view cut into tiles.

    A schedule gives the tiling that is `asked` for. A target then sets the view, the tile and the trips.
    """

    name: str
    extent: Shape
    stores: tuple[Store, ...]
    asked: Tiling
    view: Shape = ()
    tile: Shape = ()
    trips: Shape = ()

    @cached_property
    def nodes(self) -> list[Node]:
        """Every node, each after its arguments."""
        return in_order(node for store in self.stores for node in store.nodes)

    @cached_property
    def last_use(self) -> dict[Node, int]:
        """For each node, the place in `nodes` of the last one that reads it; past them all, if it is stored."""
        read = {arg: step for step, node in enumerate(self.nodes) for arg in node.args}
        return read | {node: len(self.nodes) for store in self.stores for node in store.nodes}

    @cached_property
    def whole_axes(self) -> frozenset[int]:
        """The axes that no view may split."""
        return frozenset(node.axis for node in self.nodes if isinstance(node, AlongRows))

    @property
    def has_matmul(self) -> bool:
        return any(isinstance(node, Matmul) for node in self.nodes)

    @property
    def block_elements(self) -> int:
        """Returns how many elements of the stage's narrowest dtype fill one 32-byte block."""
        return BLOCK_BYTES // min(node.dtype.size for node in self.nodes if not isinstance(node, Scalar))

    @property
    def windows(self) -> list[Window]:
        """Every window that is read or written."""
        read = [node.window for node in self.nodes if isinstance(node, Load | Take | Swap)]
        read += [index for node in self.nodes if isinstance(node, Take) for index in node.indices if index]
        read += [side for node in self.nodes if isinstance(node, Matmul) for side in (node.left, node.right)]
        return read + [store.window for store in self.stores]

    def rewrite(self, change: Callable[[Node], Node]) -> Stage:
        """A copy in which each node, its arguments already rewritten, is replaced by `change(node)`."""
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

    def located(self, location: Location) -> list[Buffer]:
        return [buffer for buffer in self.buffers if buffer.location == location]


def in_order(results: Iterable[Node]) -> list[Node]:
    seen: dict[Node, None] = {}

    def visit(node: Node) -> None:
        if node not in seen:
            for arg in node.args:
                visit(arg)
            seen[node] = None

    for result in results:
        visit(result)
    return list(seen)
