"""Faults in the loops, the carried state and the offsets of a routine. Each changes the program."""

from collections.abc import Callable
from dataclasses import replace

from tileproof.backends.base import Kernel
from tileproof.backends.sim.backend import simulated
from tileproof.kernel.indices import Entry, Formula, Number, Span, least
from tileproof.kernel.program import Node, Program, Stage
from tileproof.kernel.routine import Loop, Read, Routine
from tileproof.run.mutation.fault import Fault, Plant, in_nodes, in_stages
from tileproof.spec.call import Call

_ANYWHERE = ("tail tiles", "never written", "lost term")


def _with_trips(change: Callable[[Loop], Number]) -> Plant:
    def plant(call: Call, program: Program) -> Kernel | None:
        stages = tuple(
            each.with_steps(lambda step: step, change) if isinstance(each, Routine) else each for each in program.stages
        )
        return None if stages == program.stages else simulated(replace(program, stages=stages))

    return plant


def _carries_state(loop: Loop) -> bool:
    last = loop.body[-1] if loop.body else None
    return isinstance(last, Stage) and _is_an_update(last)


def _is_an_update(step: Stage) -> bool:
    """Returns whether the step writes a state that it has read."""
    written = {store.window.buffer for store in step.stores}
    return any(isinstance(node, Read) and node.window.buffer in written for node in step.nodes)


def _one_trip_short(loop: Loop) -> Number:
    """Returns the trips of a loop with state, less the last one if there are several."""
    return loop.trips - least(loop.trips // 2, 1) if _carries_state(loop) else loop.trips


def _first_trip_only(loop: Loop) -> Number:
    return loop.trips if _carries_state(loop) else least(loop.trips, 1)


def _stale_state(call: Call, program: Program) -> Kernel | None:
    def without_one_update(step: Stage) -> Stage:
        states = [store for store in step.stores if store.window.buffer.location == "state"]
        return (
            replace(step, stores=tuple(each for each in step.stores if each is not states[-1]))
            if _is_an_update(step)
            else step
        )

    return in_stages(program, without_one_update)


def _in_spans(change: Callable[[Span], Span]) -> Plant:
    def changed(node: Node) -> Node:
        if not isinstance(node, Read) or node.window.buffer.location != "input":
            return node
        spans = change(node.spans[0]), change(node.spans[1])
        return node if spans == node.spans else replace(node, spans=spans)

    return lambda call, program: in_nodes(program, changed)


def _first_entries(number: Number) -> Number:
    """Returns the offset with every table read at its first position."""
    if isinstance(number, Formula):
        return replace(number, left=_first_entries(number.left), right=_first_entries(number.right))
    return replace(number, position=0) if isinstance(number, Entry) else number


LOOP_FAULTS = (
    Fault("last block of a fold dropped", _ANYWHERE, _with_trips(_one_trip_short)),
    Fault("only the first block written", _ANYWHERE, _with_trips(_first_trip_only)),
    Fault("state not carried", _ANYWHERE, _stale_state),
    Fault(
        "table read at its first entry",
        _ANYWHERE,
        _in_spans(lambda span: replace(span, start=_first_entries(span.start))),
    ),
)
