"""What a fault is, and the ways to plant one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np

from tileproof.backends.base import Kernel
from tileproof.backends.sim.backend import simulated
from tileproof.backends.sim.machine import Batch
from tileproof.kernel.program import Node, Program, Stage, Store
from tileproof.scalars.dtypes import Array
from tileproof.spec.call import Call

Plant: TypeAlias = Callable[[Call, Program], Kernel | None]


@dataclass(frozen=True)
class Fault:
    """A bug that can be planted in a tile program, to check that the tests detect it.

    `plant` returns the faulty kernel, or None if the fault does not apply to the program. `causes` are the diagnoses
    that count as correct. `equivalent` returns the reason why the fault is harmless for a call, if it is.
    """

    name: str
    causes: tuple[str, ...]
    plant: Plant
    equivalent: Callable[[Call], str | None] = lambda call: None


def in_stages(program: Program, change: Callable[[Stage], Stage]) -> Kernel | None:
    stages = tuple(stage.with_steps(change) for stage in program.stages)
    return None if stages == program.stages else simulated(replace(program, stages=stages))


def in_nodes(program: Program, change: Callable[[Node], Node]) -> Kernel | None:
    return in_stages(program, lambda stage: stage.rewrite(change))


def in_values(
    program: Program, nodes: Sequence[Node], change: Callable[[Batch, Node, list[Array], Array], Array]
) -> Kernel | None:
    """Returns a simulated kernel in which `change(batch, node, arguments, value)` computes each of `nodes`."""

    class Faulty(Batch):
        def compute(self, node: Node, args: list[Array]) -> Array:
            value = super().compute(node, args)
            return change(self, node, args, value) if node in nodes else value

    return simulated(program, Faulty) if nodes else None


def in_copy_out(program: Program, change: Callable[[Stage, Store, list[Array], Array, Array], Array]) -> Kernel | None:
    """Returns a simulated kernel that writes `change(stage, store, positions, old, new)` to its outputs.

    `positions` has the indices of the written elements, as one array for each axis.
    """

    class Faulty(Batch):
        def copy_out(self, store: Store, *blocks: Array) -> None:
            if store.rows is None and store.window.buffer.location == "output" and self.lanes:
                spans = self.written(store)
                old = self.region(store.window, spans)
                positions = [np.asarray(axis) for axis in np.ix_(*map(np.array, spans))]
                blocks = (change(self.stage, store, positions, old, np.broadcast_to(blocks[0], old.shape)),)
            super().copy_out(store, *blocks)

    stores = (store for stage in program.stages for store in stage.stores)
    return simulated(program, Faulty) if any(store.window.buffer.location == "output" for store in stores) else None


def results(program: Program) -> list[Node]:
    """Returns the nodes whose values the program writes to its outputs."""
    return [
        store.value for stage in program.steps for store in stage.stores if store.window.buffer.location == "output"
    ]


def nodes_of(program: Program) -> list[Node]:
    return [node for stage in program.stages for node in stage.nodes]
