"""A reference with its operands, and the runs of it."""

from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np

from tileproof.scalars.dtypes import BF16, FP16, FP32, FP64, Array, DType
from tileproof.trace.steps import Site, Step, site_of

ACTIVE: ContextVar["Run | None"] = ContextVar("run", default=None)


class InputWritten(BaseException):
    """The reference writes to an input that all runs share. It is no Exception, so that no reference catches it."""


class Trace:
    """What all runs of one reference on one set of operands have in common.

    `start(run)` calls the reference, and returns its results as arrays whose floats are fp64.
    """

    def __init__(self, start: Callable[["Run"], list[Array]], operands: Sequence[Any], types: Sequence[DType]) -> None:
        self.start, self.operands = start, operands
        self.types = set(types)  # Those of the inputs, the outputs and the tensors that the reference holds.
        self.input_names: Sequence[str] = ()
        self.held_tensors: dict[int, Any] = {}  # Those that a torch reference reads besides its operands, by their ids.
        self.ignores_its_random_numbers = False
        self.shares_inputs = True
        self.fp64_copies: dict[Any, Any] = {}
        self.leaves_the_trace = False  # Some of its values come from code whose steps can't be seen.

    def input_name(self, at: int) -> str:
        """Returns the name of a tensor among the operands, by its position among those."""
        return self.input_names[at] if at < len(self.input_names) else f"input {at}"

    def has_operands(self, operands: Sequence[Any]) -> bool:
        return all(a is b for a, b in zip(self.operands, operands, strict=True))

    @property
    def work(self) -> DType:
        """The widest type in which a right kernel computes."""
        return FP64 if FP64 in self.types and not self.types & {FP32, FP16, BF16} else FP32

    @property
    def narrow(self) -> DType | None:
        """The 16-bit type of the case, if it has one."""
        return next((dtype for dtype in (BF16, FP16) if dtype in self.types), None)


class Run:
    """The exact run. Subclasses round its steps, or change them."""

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.reset()

    def reset(self) -> None:
        self.occurrences: Counter[Site] = Counter()
        self._last = ""
        self.random_operator = ""  # The name of one that it has called.
        self.inputs: list[Any] = []  # The operands as the reference got them.
        self.output_types: list[DType] = []  # Only a torch reference tells them.
        self.output_names: list[str] = []
        self.stand_ins: list[Any] = []  # Weak references to the torch tensors that it has made.
        self.used_selections: set[Hashable] = set()  # The keys of those whose indices are read.

    def results(self) -> list[Array]:
        token = ACTIVE.set(self)
        try:
            with np.errstate(all="ignore"):
                return self.trace.start(self)
        except InputWritten:
            self.trace.shares_inputs = False
            self.reset()
            return self.results()
        finally:
            ACTIVE.reset(token)

    def take(self, step: Step) -> Any:
        """Returns the result of a step that the reference asks for."""
        step.site = site = site_of(step.name)
        step.after, self._last = self._last, step.name
        self.occurrences[site] += 1
        step.key = site, self.occurrences[site]
        return self.evaluate(step)

    def evaluate(self, step: Step) -> Any:
        return step.result()

    def type_of(self, dtype: DType) -> DType:
        """Returns the type in which a kernel holds a value that the reference holds in `kind`."""
        return self.trace.work if dtype is FP64 else dtype

    def round(self, values: Array, dtype: DType) -> bool:
        """Rounds the results of a step in place, before another step reads them. Returns whether any changed."""
        return False

    def given(self, values: Array, name: str) -> Array:
        """Returns an input or a weight as a kernel reads it."""
        return values

    def blur(self, values: Array, is_input: bool) -> Array:
        """Returns the values that enter or leave code whose steps can't be seen, with the errors that it may make."""
        return values


def trace_of(
    reference: Any, operands: Sequence[Any], attributes: Mapping[str, Any], types: Sequence[DType] = ()
) -> Trace:
    """`operands` are in their real types. A reference takes numpy arrays unless it has a `run_in` method."""
    from tileproof.trace.numpy_calls import run_numpy

    if hasattr(reference, "run_in"):
        return Trace(lambda run: reference.run_in(run, operands, attributes), operands, types)
    return Trace(lambda run: run_numpy(reference, run, operands, attributes), operands, types)


def flat_view(values: Array) -> Array:
    """Returns the floats of a dense array in the order of its memory, over that same memory."""
    return values.ravel("K").view(np.float64)
