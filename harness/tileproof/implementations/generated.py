"""The kernel that is generated from a spec's tile program."""

from collections.abc import Sequence

from tileproof.backends.base import Backend, Kernel
from tileproof.implementations.base import Implementation
from tileproof.kernel.program import Program
from tileproof.kernel.tiling import Tiling
from tileproof.scalars.dtypes import Array
from tileproof.spec.call import Call
from tileproof.spec.case import Case
from tileproof.spec.spec import Spec


class GeneratedKernel(Implementation):
    backends = ("pypto", "sim", "pypto-cpu")

    @staticmethod
    def applies(spec: Spec, backend: str | None) -> bool:
        return spec.user_kernel is None

    def prepare(self, call: Call, tiling: Tiling, backend: Backend) -> Kernel:
        return backend.compile(call, tiling)

    def source(self, call: Call, tiling: Tiling, backend: Backend) -> str:
        return backend.target.generate(call, backend.soc, tiling).source

    def program(self, call: Call, tiling: Tiling, backend: Backend) -> Program:
        return backend.target.program(call, backend.soc, tiling)

    def measure(self, case: Case, backend: Backend, kernel: Kernel, inputs: Sequence[Array]) -> dict[str, float]:
        return backend.time(kernel, inputs) | backend.model(case.call, case.tiling, inputs)
