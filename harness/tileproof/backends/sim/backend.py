from collections.abc import Sequence

from tileproof.backends.base import Backend, Kernel
from tileproof.backends.poison import poisoned
from tileproof.backends.sim.machine import Batch, simulate
from tileproof.errors import Unsupported
from tileproof.kernel.program import Program
from tileproof.kernel.soc import DEFAULT_SOC, Soc
from tileproof.kernel.tiling import Tiling
from tileproof.scalars.dtypes import Array
from tileproof.spec.call import Call


class Simulator(Backend):
    name = "sim"
    may_change_inputs = False  # a program stores only to its outputs and its scratch tensors

    def __init__(self, soc: Soc | None = None) -> None:
        self.soc = soc or DEFAULT_SOC

    @property
    def description(self) -> str:
        return f"the tile program for {self.soc.name}, simulated on the CPU"

    def prepare(self, call: Call, tiling: Tiling) -> Kernel:
        if own := call.spec.own_kernel:
            backends = "pypto or pypto-cpu" if own.on_pypto else "torch"
            raise Unsupported(f"the simulator runs only generated kernels; for {own.name} use --backend {backends}")
        return simulated(call.program(self.soc, tiling))


def simulated(program: Program, batch: type[Batch] = Batch) -> Kernel:
    def kernel(inputs: Sequence[Array], poison: int) -> list[Array]:
        outputs = [poisoned(buffer.shape, buffer.dtype, poison) for buffer in program.located("output")]
        simulate(program, inputs, outputs, batch)
        return outputs

    return kernel
