"""A reference bound to its operands, and single runs of it."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np

from tileproof.scalars.dtypes import BF16, FP16, FP32, FP64, Array, DType
from tileproof.trace.steps import Site, Step, site_of

ACTIVE: ContextVar["Run | None"] = ContextVar("run", default=None)


class InputWritten(BaseException):
    """Raised when a reference writes to an input that all runs share. `except Exception` does not catch it."""


class Trace:
    """A reference bound to its operands, with the state that all its runs share.

    `start(run)` calls the reference, and returns its results as arrays whose floats are fp64.
    """

    def __init__(self, start: Callable[["Run"], list[Array]], operands: Sequence[Any], types: Sequence[DType]) -> None:
        self.start, self.operands = start, operands
        self.types = set(types)  # These are the dtypes of the inputs, the outputs and the reference's weights.
        self.input_names: Sequence[str] = ()
        self.held_tensors: dict[int, Any] = {}  # The tensors that a torch reference reads besides its operands, by id.
        self.ignores_its_random_numbers = False
        self.shares_inputs = True
        self.fp64_copies: dict[Any, Any] = {}
        self.leaves_the_trace = False  # If set, some values come from untraced code.

    def input_name(self, at: int) -> str:
        """Returns the name of the input tensor at position `at`, counting only the operands that are tensors."""
        return self.input_names[at] if at < len(self.input_names) else f"input {at}"

    def has_operands(self, operands: Sequence[Any]) -> bool:
        return all(a is b for a, b in zip(self.operands, operands, strict=True))

    @property
    def work(self) -> DType:
        """Returns the widest type in which a right kernel computes: fp32, or fp64 if the whole case is in fp64."""
        return FP64 if FP64 in self.types and not self.types & {FP32, FP16, BF16} else FP32

    @property
    def narrow(self) -> DType | None:
        """Returns the 16-bit float type that the case uses, or None if it uses none."""
        return next((dtype for dtype in (BF16, FP16) if dtype in self.types), None)


class Run:
    """One run of a reference in fp64, with no rounding. Subclasses round its steps or change them."""

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.reset()

    def reset(self) -> None:
        self.occurrences: Counter[Site] = Counter()
        self._last = ""
        self.random_operator = ""  # The name of a random operator that the reference called, if any.
        self.inputs: list[Any] = []  # The operands as the reference got them.
        self.output_types: list[DType] = []  # Only a torch reference sets these.
        self.output_names: list[str] = []
        self.stand_ins: list[Any] = []  # Weak references to the Shadow tensors that this run created.
        self.used_selections: set[Hashable] = set()  # The keys of the selection steps whose indices are read.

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
        """Records where the reference called the step, and returns the step's result."""
        step.site = site = site_of(step.name)
        step.after, self._last = self._last, step.name
        self.occurrences[site] += 1
        step.key = site, self.occurrences[site]
        return self.evaluate(step)

    def evaluate(self, step: Step) -> Any:
        return step.result()

    def type_of(self, dtype: DType) -> DType:
        """Returns the type in which a kernel holds a value that the reference holds in `dtype`."""
        return self.trace.work if dtype is FP64 else dtype

    def round(self, values: Array, dtype: DType) -> bool:
        """Rounds the results of a step in place, before another step reads them. Returns whether any changed."""
        return False

    def given(self, values: Array, name: str) -> Array:
        """Returns the values that the run reads for the input or weight `name`. A subclass may change them."""
        return values

    def with_untraced_error(self, values: Array, is_input: bool) -> Array:
        """Returns values that enter or leave untraced code. A subclass adds the errors that such code may make."""
        return values


def flat_view(values: Array) -> Array:
    """Returns a 1-D fp64 view of a dense array, in memory order."""
    return values.ravel("K").view(np.float64)
