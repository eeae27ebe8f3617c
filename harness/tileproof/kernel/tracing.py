"""Running a kernel function on tensors that have no values, to record its tile program."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from tileproof.errors import BadInput, counted
from tileproof.kernel.program import Buffer, Location, Program, Stage, Window
from tileproof.kernel.soc import Soc
from tileproof.kernel.tiling import Tiling
from tileproof.scalars.dtypes import Array, DType, Shape, format_shape
from tileproof.scalars.element import Element


@dataclass(frozen=True)
class TensorType:
    """The shape and dtype of a tensor, without its values."""

    shape: Shape
    dtype: DType

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __str__(self) -> str:
        return f"{self.dtype} {format_shape(self.shape)}"


@dataclass(frozen=True)
class Tensor(TensorType):
    """A whole tensor in global memory, as a kernel function sees it."""

    buffer: Buffer

    def reshape(self, shape: Shape) -> Tensor:
        if math.prod(shape) != self.size:
            raise BadInput(f"can't reshape a tensor of shape {self.shape} to {shape}: the numbers of elements differ")
        return Tensor(shape, self.dtype, self.buffer)

    def window(self, shape: Shape, offset: Shape | None = None) -> Window:
        return Window(self.buffer, shape, offset or (0,) * len(shape))


@dataclass
class Trace:
    tiling: Tiling
    buffers: list[Buffer] = field(default_factory=list)
    stages: list[Stage] = field(default_factory=list)
    open_loops: list[list[Any]] = field(
        default_factory=list
    )  # The statements so far of each loop that is being traced.

    def allocate(
        self, name: str, location: Location, dtype: DType, shape: Shape, values: Array | None = None
    ) -> Tensor:
        self.buffers.append(Buffer(name, location, dtype, shape, values))
        return Tensor(shape, dtype, self.buffers[-1])


_current: ContextVar[Trace] = ContextVar("trace")


def current_trace() -> Trace:
    try:
        return _current.get()
    except LookupError:
        raise BadInput("a schedule, such as tl.map, can be called only inside a spec's kernel function") from None


@contextmanager
def automatic_tiling() -> Iterator[None]:
    """Makes the schedules in the `with` block choose their own view and tile, ignoring the requested ones."""
    trace = current_trace()
    asked, trace.tiling = trace.tiling, Tiling()
    try:
        yield
    finally:
        trace.tiling = asked


def trace_kernel(
    name: str,
    kernel: Callable[..., Any],
    operands: Mapping[str, TensorType | Element | None],
    outputs: Sequence[TensorType],
    soc: Soc,
    tiling: Tiling,
) -> Program:
    trace = Trace(tiling)
    arguments = [
        trace.allocate(key, "input", given.dtype, given.shape) if isinstance(given, TensorType) else given
        for key, given in operands.items()
    ]
    token = _current.set(trace)
    try:
        returned = kernel(*arguments)
    finally:
        _current.reset(token)
    if trace.open_loops:
        raise BadInput(f"{name}'s kernel leaves a tl.loop or tl.blocks early, with `break` or `return`")
    results = returned if isinstance(returned, tuple) else (returned,)
    if len(results) != len(outputs):
        raise BadInput(f"{name}'s kernel returns {counted(len(results), 'tensor')}, but must return {len(outputs)}")
    for number, (result, output) in enumerate(zip(results, outputs, strict=True)):
        if not isinstance(result, Tensor) or result.buffer.location != "scratch":
            raise BadInput(f"{name}'s kernel must return a separate schedule result (such as tl.map's) per output")
        if (result.dtype, result.size) != (output.dtype, output.size):
            raise BadInput(f"{name}'s kernel returns {result}, but the spec's output is {output}")
        result.buffer.location, result.buffer.shape = "output", output.shape
        result.buffer.name = "out" if len(outputs) == 1 else f"out{number}"
    others = [buffer for buffer in trace.buffers if buffer.location != "output"]
    return Program(name, soc, (*others, *(result.buffer for result in results)), tuple(trace.stages))
