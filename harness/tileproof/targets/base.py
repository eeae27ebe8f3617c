"""The interface of a target."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace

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
    """A generated module. `kernel` and `launcher` name two of its functions. The launcher takes the outputs last."""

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
        """Returns where each of the program's buffers lies."""

    @abstractmethod
    def generate(self, call: Call, soc: Soc, tiling: Tiling) -> Generated:
        """Returns the kernel's source. Raises Unsupported if the language lacks something that it needs."""

    def program(self, call: Call, soc: Soc, tiling: Tiling) -> Program:
        """Returns the call's tile program, with this target's tiles."""
        traced = call.trace(soc, tiling)
        return replace(traced, stages=tuple(self.tiled(stage, soc) for stage in traced.stages))
