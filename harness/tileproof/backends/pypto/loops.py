"""Printing one stage as a PyPTO loop nest."""

from collections.abc import Mapping, Sequence

from tileproof.backends.pypto.syntax import INDENT, Names, listed, literal, pypto_type, wrapped
from tileproof.errors import Unsupported
from tileproof.kernel.program import (
    Apply,
    Buffer,
    Cast,
    Expand,
    Load,
    Matmul,
    Node,
    Reduce,
    Scalar,
    Stage,
    Store,
    Take,
    Window,
)
from tileproof.scalars.dtypes import Shape

# Of one axis of a view: its size, its offset and its valid size, as source text.
Cut = tuple[str, str, str]


class LoopNest:
    def __init__(self, stage: Stage, label: str, tensors: Mapping[tuple[Buffer, Shape], str], taken: set[str]) -> None:
        self.stage, self.label, self.tensors = stage, label, tensors
        self.names = Names(taken)
        self.lines: list[str] = []
        self.depth = 1
        self.cuts: list[Cut] = []
        self.values: dict[Node, str] = {}

    def source(self, alone: bool) -> list[str]:
        stage = self.stage
        self.set_tiles()
        self.open_loops(alone)
        for node in stage.nodes:
            if not self.leaves_cube_as_cast(node):
                self.values[node] = self.define(node)
        for store in stage.stores:
            self.store(store)
        return self.lines

    def call(self, result: str | None, function: str, *args: object) -> str:
        name = self.names.new(result) if result else ""
        self.lines += wrapped(self.depth, f"{name} = pypto.{function}".removeprefix(" = "), map(str, args))
        return name

    def set_tiles(self) -> None:
        for node in self.stage.nodes:
            if isinstance(node, Matmul):
                rows, columns = self.stage.tile
                sizes = (rows, node.depth_tile, columns)
                self.call(None, "set_cube_tile_shapes", *(listed([size, size]) for size in sizes))
        on_cube = [node for node in self.stage.nodes if isinstance(node, Matmul)]
        if len(self.stage.nodes) > sum(1 + self.leaves_cube_as_cast(node) for node in on_cube):
            self.call(None, "set_vec_tile_shapes", *self.stage.tile)

    def open_loops(self, alone: bool) -> None:
        stage = self.stage
        # A scatter writes over what the stage before it wrote, so that stage must be submitted first.
        waits = any(store.rows is not None for store in stage.stores)
        for axis, (extent, view, trips) in enumerate(zip(stage.extent, stage.view, stage.trips, strict=True)):
            if trips == 1:
                self.cuts.append((str(view), "0", str(view)))
                continue
            index = self.loop(trips, str(axis), waits and self.depth == 1)
            start, valid = self.names.new(f"start{axis}"), str(view)
            self.lines.append(f"{INDENT * self.depth}{start} = {index} * {view}")
            if extent % view:
                valid = self.call(f"valid{axis}", "min", f"{extent} - {start}", view)
            self.cuts.append((str(view), start, valid))
        if self.depth == 1 and not alone:
            self.loop(1, "", waits)

    def loop(self, trips: int, axis: str, waits: bool) -> str:
        index = self.names.new(f"i{axis}")
        options = f'name="{self.label}{axis and "_axis"}{axis}", idx_name="{self.label}_{index}"'
        options += ", submit_before_loop=True" * waits
        self.lines.append(f"{INDENT * self.depth}for {index} in pypto.loop({trips}, {options}):")
        self.depth += 1
        return index

    def cuts_of(self, shape: Shape) -> list[Cut]:
        return [_whole(1) if size == 1 else cut for cut, size in zip(self.cuts, shape, strict=True)]

    def view(self, name: str, window: Window, cuts: Sequence[Cut]) -> str:
        tensor = self.tensors[window.buffer, window.shape]
        if list(cuts) == [_whole(size) for size in window.shape]:
            return tensor
        sizes = listed(size for size, _, _ in cuts)
        return self.call(name, "view", tensor, sizes, _offsets(window, cuts), *_valid_shape(cuts))

    def leaves_cube_as_cast(self, node: Node) -> bool:
        """Whether `node` is a product that the cube unit can hand over already in its operands' type."""
        if not isinstance(node, Matmul) or any(node in store.nodes for store in self.stage.stores):
            return False
        readers = [other for other in self.stage.nodes if node in other.args]
        operand = node.left.buffer.dtype
        fits = operand.is_float and operand.bits == 16
        return fits and len(readers) == 1 and isinstance(readers[0], Cast) and readers[0].dtype is operand

    def define(self, node: Node) -> str:
        if isinstance(node, Cast) and isinstance(node.args[0], Matmul) and self.leaves_cube_as_cast(node.args[0]):
            return self.multiply(node.args[0], node)
        args = [self.values[arg] for arg in node.args]
        cuts = self.cuts_of(node.shape)
        match node:
            case Scalar():
                return literal(node.value)
            case Load():
                return self.view(node.label, node.window, cuts)
            case Take():
                return self.take(node, cuts)
            case Matmul():
                return self.multiply(node, node)
            case Apply():
                return self.call(node.label, node.primitive.pypto, *args)
            case Cast():
                return self.call(node.label, "cast", *args, pypto_type(node.dtype), *_cast_modes(node))
            case Reduce():
                return self.call(node.label, node.reduction.pypto, *args, f"dim={node.axis}", "keepdim=True")
            case Expand():
                sizes, kind = listed(size for size, _, _ in cuts), pypto_type(node.dtype)
                if isinstance(node.args[0], Scalar):
                    value = f"pypto.Element({kind}, {args[0]})"
                    return self.call("fill", "full", sizes, value, kind, *_valid_shape(cuts))
                return self.call(node.label, "expand_clone", *args, sizes, *_valid_shape(cuts))
        raise Unsupported(f"PyPTO has no spelling for {type(node).__name__}")

    def take(self, node: Take, cuts: Sequence[Cut]) -> str:
        source = [
            cut if lookup is None else _whole(size)
            for cut, lookup, size in zip(cuts, node.indices, node.window.shape, strict=True)
        ]
        value = self.view(node.label, node.window, source)
        for axis, lookup in enumerate(node.indices):
            if lookup is not None:
                index = self.view(f"{lookup.name}_view", Window(lookup, lookup.shape, (0,)), [cuts[axis]])
                value = self.call("selected", "index_select", value, axis, index)
        return value

    def multiply(self, node: Matmul, result: Node) -> str:
        rows, columns = self.cuts_of(node.shape)
        left = self.view(f"{node.left.buffer.name}_view", node.left, [rows, _whole(node.depth)])
        right = self.view(f"{node.right.buffer.name}_view", node.right, [_whole(node.depth), columns])
        return self.call(node.label, "matmul", left, right, pypto_type(result.dtype))

    def store(self, store: Store) -> None:
        target, value = self.tensors[store.window.buffer, store.window.shape], self.values[store.value]
        cuts = self.cuts_of(store.value.shape)
        if store.rows is None:
            self.call(None, "assemble", value, _offsets(store.window, cuts), target)
        else:
            rows = self.call("rows", "reshape", self.values[store.rows], f"[{cuts[0][0]}]", *_valid_shape(cuts[:1]))
            self.call(None, "index_put_", target, f"({rows},)", value)


def _whole(size: int) -> Cut:
    return str(size), "0", str(size)


def _offsets(window: Window, cuts: Sequence[Cut]) -> str:
    return listed(
        start if not shift else shift if start == "0" else f"{start} + {shift}"
        for (_, start, _), shift in zip(cuts, window.offset, strict=True)
    )


def _valid_shape(cuts: Sequence[Cut]) -> list[str]:
    ragged = any(size != valid for size, _, valid in cuts)
    return [f"valid_shape={listed(valid for _, _, valid in cuts)}"] if ragged else []


def _cast_modes(node: Cast) -> list[str]:
    source = node.args[0].dtype
    if source.is_float and node.dtype.is_integer:
        return ["pypto.CastMode.CAST_TRUNC", "pypto.SaturationMode.ON"]
    return ["pypto.CastMode.CAST_RINT"] if node.dtype.is_float and not node.dtype.holds(source) else []
