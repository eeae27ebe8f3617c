from collections.abc import Sequence

from tileproof.backends.base import Backend, Kernel
from tileproof.backends.poison import poisoned
from tileproof.backends.sim.machine import Batch, simulate
from tileproof.kernel.program import Program
from tileproof.kernel.soc import DEFAULT_SOC, Soc
from tileproof.kernel.tiling import Tiling
from tileproof.scalars.dtypes import Array
from tileproof.spec.call import Call


class Simulator(Backend):
    name = "sim"
    may_change_inputs = may_race = False  # A program stores only to its outputs and its scratch tensors.

    def __init__(self, soc: Soc | None = None) -> None:
        self.soc = soc or DEFAULT_SOC
        self.description = f"the tile program for {self.soc.name}, simulated on the CPU"

    def compile(self, call: Call, tiling: Tiling) -> Kernel:
        return simulated(self.target.program(call, self.soc, tiling))


def simulated(program: Program, batch: type[Batch] = Batch) -> Kernel:
    def kernel(inputs: Sequence[Array], poison: int) -> list[Array]:
        outputs = [poisoned(buffer.shape, buffer.dtype, poison) for buffer in program.located("output")]
        simulate(program, inputs, outputs, batch)
        return outputs

    return kernel
