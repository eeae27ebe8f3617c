"""The interface of a target."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import partial

from tileproof.kernel.program import Program, Stage
from tileproof.kernel.soc import Soc
from tileproof.kernel.tiling import Tiling
from tileproof.scalars.dtypes import DType, Shape
from tileproof.spec.call import Call


@dataclass(frozen=True)
class Allocation:
    """The place of one buffer in one of the memories. `start` and `size` are in bytes."""

    name: str
    location: str
    dtype: DType
    shape: Shape
    start: int
    size: int

    @property
    def end(self) -> int:
        return self.start + self.size


@dataclass(frozen=True)
class Generated:
    """The source of a generated kernel module, with its tile program.

    `kernel` and `launcher` are the names of two of its functions. The launcher takes the inputs, then the outputs.
    """

    program: Program
    source: str
    kernel: str
    launcher: str
    definitions: str = ""  # The source without its imports and its `__main__` part.


class Target(ABC):
    @abstractmethod
    def tiled(self, stage: Stage, soc: Soc) -> Stage:
        """Returns the stage with its view, tile and trip counts set. Raises TilingError if the tile does not fit."""

    @abstractmethod
    def memory_plan(self, program: Program) -> list[Allocation]:
        """Returns the memory, start and size of each of the program's buffers."""

    @abstractmethod
    def generate(self, call: Call, soc: Soc, tiling: Tiling) -> Generated:
        """Returns the generated kernel for `call`. Raises Unsupported if the target's language can't express it."""

    def program(self, call: Call, soc: Soc, tiling: Tiling) -> Program:
        """Returns the call's tile program, with this target's tiles."""
        traced = call.trace(soc, tiling)
        return replace(traced, stages=tuple(stage.with_steps(partial(self.tiled, soc=soc)) for stage in traced.stages))
