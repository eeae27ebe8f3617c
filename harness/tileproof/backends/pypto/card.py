"""Kernels on an Ascend card. A generated one needs only PyPTO's public API."""

import os
import sys
from collections.abc import Hashable

from tileproof.backends.base import Kernel
from tileproof.backends.pypto.base import WITHOUT_CANN, PyptoBackend, import_pypto
from tileproof.backends.pypto.workspace import output_variables
from tileproof.errors import BackendUnavailable, BadInput
from tileproof.kernel.soc import Soc

# PyPTO 0.2.0 keeps about this much of the card's memory for each kernel, and only logs an allocation that fails.
_BYTES_OF_A_KERNEL = 34 << 20
_SHARE_FOR_KERNELS = 0.25


class PyptoCard(PyptoBackend):
    name = "pypto"

    def __init__(self, device: str, soc: Soc | None) -> None:
        if device.lower().startswith(("cpu", "cuda")):
            raise BadInput(f"pypto runs on an NPU, not on {device!r}; for the CPU use the pypto-cpu back end")
        super().__init__(device, soc)
        # Without this variable, PyPTO's jit chooses its cost model, which writes no outputs.
        if not os.environ.get("ASCEND_HOME_PATH"):
            raise BackendUnavailable("ASCEND_HOME_PATH is not set; source CANN's set_env.sh first")
        if hasattr(sys.modules.get("pypto"), WITHOUT_CANN):
            raise BackendUnavailable("pypto-cpu has loaded PyPTO without CANN; use the card from another process")
        for name, value in output_variables(self.folder).items():
            os.environ.setdefault(name, value)
        os.environ["TILE_FWK_DEVICE_ID"] = str(self.torch_device.index)  # PyPTO's examples choose their card by it.
        import_pypto()
        self.description = f"PyPTO kernels on {self.torch_device.model}"
        self._compiled: set[Hashable] = set()
        free, _ = self.torch_device.torch.npu.mem_get_info(self.torch_device.index)
        self._most_compiled = free * _SHARE_FOR_KERNELS // _BYTES_OF_A_KERNEL

    def isolated(self, kernel: Kernel, key: Hashable) -> Kernel:
        self._compiled.add(key)
        self.needs_renewal = len(self._compiled) >= self._most_compiled
        return kernel
