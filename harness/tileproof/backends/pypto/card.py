"""Kernels on an Ascend card. A generated one needs only PyPTO's public API."""

import importlib
import os
import runpy
import sys
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from typing import Any

from tileproof.backends.base import Backend, Kernel
from tileproof.backends.devices import Device
from tileproof.backends.guarded import Guarded
from tileproof.backends.own import own_launcher
from tileproof.backends.poison import FIRST_POISON, poisoned
from tileproof.backends.pypto.interpreter import use_the_card
from tileproof.backends.pypto.limits import check_values
from tileproof.backends.pypto.source import Generated, generate
from tileproof.backends.pypto.workspace import logged_errors, new_workspace, output_variables
from tileproof.errors import BackendUnavailable, BadInput, KernelError, TileproofError, first_line
from tileproof.kernel.soc import Soc
from tileproof.kernel.tiling import Tiling
from tileproof.scalars.dtypes import Array
from tileproof.spec.call import Call
from tileproof.spec.fitting import check_pypto_shapes

# PyPTO 0.2.0 keeps about this much of the card's memory for each kernel, and only logs an allocation that fails.
_BYTES_OF_A_KERNEL = 34 << 20
_SHARE_FOR_KERNELS = 0.25


class PyptoCard(Backend):
    name = "pypto"

    def __init__(self, device: str, soc: Soc | None) -> None:
        if device.lower().startswith(("cpu", "cuda")):
            raise BadInput(f"pypto runs on an NPU, not on {device!r}; for the CPU use the pypto-cpu back end")
        self._device = Device(device, soc)
        self.device, self.soc = self._device.name, self._device.soc
        # Without this variable, PyPTO's jit chooses its cost model, which writes no outputs.
        if not os.environ.get("ASCEND_HOME_PATH"):
            raise BackendUnavailable("ASCEND_HOME_PATH is not set; source CANN's set_env.sh first")
        if find_spec("pypto") is None:
            raise BackendUnavailable("pypto is not installed; install tileproof's `pypto` extra")
        self._folder = new_workspace()
        for name, value in output_variables(self._folder).items():
            os.environ.setdefault(name, value)
        os.environ["TILE_FWK_DEVICE_ID"] = str(self._device.index)  # PyPTO's examples choose their card by it
        try:
            importlib.import_module("pypto")
        except Exception as error:
            raise BackendUnavailable(f"pypto is installed but does not load ({first_line(error)})") from None
        self._launchers: dict[str, Callable[..., Any]] = {}
        self._compiled: set[object] = set()
        free, _ = self._device.torch.npu.mem_get_info(self._device.index)
        self._most_compiled = free * _SHARE_FOR_KERNELS // _BYTES_OF_A_KERNEL

    @property
    def description(self) -> str:
        return f"PyPTO kernels on {self._device.model}"

    def measure(self, call: Call, tiling: Tiling, kernel: Kernel, inputs: Sequence[Array]) -> dict[str, float]:
        return {"kernel_seconds": self._device.time(lambda: kernel(inputs, FIRST_POISON))}

    def take_thread(self) -> None:
        self._device.take_thread()

    @property
    def needs_renewal(self) -> bool:
        return bool(len(self._compiled) >= self._most_compiled)

    def versions(self) -> dict[str, str]:
        return self._device.versions

    def prepare(self, call: Call, tiling: Tiling) -> Kernel:
        device = self._device
        if own := call.spec.own_kernel:
            check_pypto_shapes(call)
            use_the_card(sys.modules["pypto"], own.function)
            self._compiled.add((own, str(call), str(tiling)))  # jit may compile again for any of these.
            return own_launcher(own, call, tiling, device)
        device.check_types(call)
        generated = generate(call, self.soc, tiling)
        self._compiled.add(generated.source)

        def kernel(inputs: Sequence[Array], poison: int) -> list[Array]:
            check_values(generated.program, inputs)
            device.check_values(inputs)
            arrays = [*inputs, *(poisoned(out.shape, out.dtype, poison) for out in call.outputs)]
            names = [*call.input_names, *(f"output {at}" for at in range(len(call.outputs)))]
            tensors = [Guarded(names[at], x, device.upload, written=at >= len(inputs)) for at, x in enumerate(arrays)]
            try:
                with device.running(call):
                    self._launcher(generated)(*(each.tensor for each in tensors))
            except (TileproofError, MemoryError):
                raise
            except Exception as error:  # PyPTO's own errors are no RuntimeErrors.
                raise KernelError(
                    f"{first_line(error)} {logged_errors(sorted(self._folder.rglob('*.log')))}".strip()
                ) from None
            for array, tensor in zip(arrays, tensors, strict=True):
                array[...] = tensor.read()
            return arrays[len(inputs) :]

        return kernel

    def _launcher(self, generated: Generated) -> Callable[..., Any]:
        """Cases that differ only in their data share one compiled kernel."""
        if generated.source not in self._launchers:
            # jit parses a function's source, so it must lie in a file.
            path = self._folder / f"kernel{len(self._launchers)}.py"
            path.write_text(generated.source, encoding="utf-8")
            self._launchers[generated.source] = runpy.run_path(str(path))[generated.launcher]
        return self._launchers[generated.source]
