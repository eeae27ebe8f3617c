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
    """`plant` gives None for a program with no place for the fault.

    `causes` are the diagnoses that name it. `equivalent` gives the reason why, for this operator and type,
    the faulty kernel is still a right one.
    """

    name: str
    causes: tuple[str, ...]
    plant: Plant
    equivalent: Callable[[Call], str | None] = lambda call: None


def in_stages(program: Program, change: Callable[[Stage], Stage]) -> Kernel | None:
    stages = tuple(map(change, program.stages))
    return None if stages == program.stages else simulated(replace(program, stages=stages))


def in_nodes(program: Program, change: Callable[[Node], Node]) -> Kernel | None:
    return in_stages(program, lambda stage: stage.rewrite(change))


def in_values(
    program: Program, nodes: Sequence[Node], change: Callable[[Batch, Node, list[Array], Array], Array]
) -> Kernel | None:
    """`change(batch, node, arguments, value)` replaces what each of `nodes` computes."""

    class Faulty(Batch):
        def compute(self, node: Node, args: list[Array]) -> Array:
            value = super().compute(node, args)
            return change(self, node, args, value) if node in nodes else value

    return simulated(program, Faulty) if nodes else None


def in_copy_out(program: Program, change: Callable[[Stage, Store, list[Array], Array, Array], Array]) -> Kernel | None:
    """`change(stage, store, positions, old, new)` gives what is written to an output; positions are by axis."""

    class Faulty(Batch):
        def copy_out(self, store: Store, *blocks: Array) -> None:
            if store.rows is None and store.window.buffer.location == "output":
                spans = self.spans(store.value.shape)
                old = self.region(store.window, spans)
                positions = [np.asarray(axis) for axis in np.ix_(*map(np.array, spans))]
                blocks = (change(self.stage, store, positions, old, np.broadcast_to(blocks[0], old.shape)),)
            super().copy_out(store, *blocks)

    return simulated(program, Faulty)


def results(program: Program) -> list[Node]:
    """The values that are written to outputs."""
    return [
        store.value for stage in program.stages for store in stage.stores if store.window.buffer.location == "output"
    ]


def nodes_of(program: Program) -> list[Node]:
    return [node for stage in program.stages for node in stage.nodes]
