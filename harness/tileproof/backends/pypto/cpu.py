"""Kernels through PyPTO's own passes and interpreter, on the CPU.

Each launch runs in a fork, because a failed pass leaves a process unusable. There, every jit kernel is interpreted
and its results are copied into its arguments, so the code that calls it runs as it would on a card.
"""

import ctypes
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any, TypeVar

from rich.text import Text

from tileproof.backends.base import Backend, Kernel
from tileproof.backends.poison import FIRST_POISON
from tileproof.backends.pypto.base import WITHOUT_CANN, PyptoBackend, import_pypto
from tileproof.backends.pypto.calculator import calculator
from tileproof.backends.pypto.dumps import Dumps, dump_bytes
from tileproof.backends.pypto.interpreter import after_each_launch
from tileproof.backends.pypto.workspace import logged_errors, output_variables
from tileproof.errors import (
    BackendUnavailable,
    BadInput,
    KernelError,
    KernelFault,
    TileproofError,
    TooSlow,
    Unsupported,
)
from tileproof.kernel.soc import DEFAULT_SOC, Soc
from tileproof.kernel.tiling import Tiling
from tileproof.process_state import undone
from tileproof.scalars.dtypes import Array
from tileproof.scalars.tensors import to_numpy, to_torch
from tileproof.spec.call import Call
from tileproof.targets.base import Generated
from tileproof.workers.fork import flush_output, in_a_fork, print_to

PYPTO_VERSION = "0.2.0"
MOST_DUMP_BYTES = 2**30
Answer = TypeVar("Answer")


class PyptoCpu(PyptoBackend):
    name = "pypto-cpu"
    description = f"kernels through PyPTO {PYPTO_VERSION}'s passes and interpreter, on the CPU"
    may_race = False

    def __init__(self, soc: Soc | None = None) -> None:
        try:
            installed = metadata.version("pypto")
        except metadata.PackageNotFoundError:
            installed = "none"
        if installed != PYPTO_VERSION:
            raise BackendUnavailable(
                f"pypto-cpu needs exactly pypto {PYPTO_VERSION}, because it uses private names, but the installed "
                f"version is {installed}; run `pip install pypto=={PYPTO_VERSION}`"
            )
        if soc not in (None, DEFAULT_SOC):
            raise BackendUnavailable(f"without a card, PyPTO {PYPTO_VERSION} compiles only for {DEFAULT_SOC.name}")
        super().__init__("cpu", soc)
        self._calculator = calculator()

    def for_stress_case(self, call: Call) -> Backend:
        # The interpreter keeps megabytes for each step of a kernel's loops.
        if any(x.size > 1 << 16 or max((0, *x.shape)) > 1025 for x in (*call.inputs, *call.outputs)):
            raise TooSlow(f"{self.name} runs only small stress cases; give a size with --shape")
        return self

    def load_compiler(self) -> None:
        if "pypto" not in sys.modules:
            with undone():
                _use_folder_and_no_cann(self.folder)
                import_pypto()
            setattr(sys.modules["pypto"], WITHOUT_CANN, True)
        try:
            ctypes.CDLL(str(self._calculator), mode=ctypes.RTLD_GLOBAL)
        except OSError as error:
            raise BackendUnavailable(
                f"PyPTO's calculator does not load ({error}); delete it to build it again"
            ) from None

    def kernel_of(self, call: Call, generated: Generated) -> Kernel:
        if (size := dump_bytes(generated.program)) > MOST_DUMP_BYTES:
            raise Unsupported(
                f"PyPTO's interpreter would dump {size >> 20:,} MiB, and the limit is {MOST_DUMP_BYTES >> 20:,}; "
                "use a larger view to dump less"
            )
        return super().kernel_of(call, generated)

    def isolated(self, kernel: Kernel, key: Hashable) -> Kernel:
        def forked(inputs: Sequence[Array], poison: int) -> list[Array]:
            changed, outputs = self.fork(partial(_interpret, kernel, inputs, poison))
            for array, now in zip(inputs, changed, strict=True):
                array[...] = now
            return outputs

        return forked

    def time(self, kernel: Kernel, inputs: Sequence[Array]) -> dict[str, float]:
        return {}  # The interpreter's time says nothing about a card's.

    def model(self, call: Call, tiling: Tiling, inputs: Sequence[Array]) -> dict[str, float]:
        def cycles(folder: Path) -> dict[str, float]:
            # Where there is no CANN, jit runs the cost model unless it is told otherwise.
            self.launching(call, self.target.generate(call, self.soc, tiling))(inputs, FIRST_POISON)
            reports = "\n".join(path.read_text() for path in folder.rglob("*simulate.stat.report.txt"))
            found = re.search(r"^Total Cycles\.*:\s*(\d+)", reports, re.MULTILINE)
            return {"modelled_cycles": int(found[1])} if found else {}

        with suppress(KernelError):
            return self.fork(cycles)
        return {}

    def fork(self, work: Callable[[Path], Answer]) -> Answer:
        """Calls `work` in a forked process with a temporary folder for PyPTO's files, and returns its result."""

        def in_the_child(folder: Path) -> Answer:
            print_to(folder / "printed.txt")
            _use_folder_and_no_cann(folder)
            self.folder = folder
            self.torch_device.torch.set_num_threads(1)  # A fork has none of its parent's threads.
            return work(folder)

        self.load_compiler()
        with tempfile.TemporaryDirectory(dir=self.folder) as name:
            try:
                return in_a_fork(partial(in_the_child, Path(name)))
            except (KernelFault, BadInput, Unsupported):
                raise
            except TileproofError as error:
                printed = Path(name, "printed.txt")
                raise KernelError(f"{error}. {logged_errors([printed]) or _first_lines(printed)}".strip()) from None


def _use_folder_and_no_cann(folder: Path) -> None:
    os.environ.update(output_variables(folder), ASCEND_SLOG_PRINT_TO_STDOUT="1")
    os.environ.pop("ASCEND_HOME_PATH", None)


def _interpret(
    kernel: Kernel, inputs: Sequence[Array], poison: int, folder: Path
) -> tuple[Sequence[Array], list[Array]]:
    """Runs the kernel on PyPTO's interpreter. Returns the inputs, which it may have changed, and the outputs."""
    launches = 0

    def copy_results(tensors: Sequence[Any]) -> None:
        nonlocal launches
        launches += 1
        flush_output()  # PyPTO never closes its tables of dumps.
        dumps = Dumps(folder / "output")
        for at, tensor in enumerate(tensors):
            array = to_numpy(tensor).copy()
            if dumps.changes(at, array):
                dumps.read_output(at, array)
                tensor.copy_(to_torch(array))
        shutil.rmtree(dumps.folder)

    after_each_launch(sys.modules["pypto"], copy_results)
    outputs = kernel(inputs, poison)
    if not launches:
        raise KernelError("the function called no PyPTO jit kernel; for a torch function use --backend torch")
    return inputs, outputs


def _first_lines(printed: Path) -> str:
    """Returns the start of what PyPTO printed, without its colours and stack traces."""
    lines = [line.strip() for line in Text.from_ansi(printed.read_text(errors="replace")).plain.splitlines()]
    return " ".join([line for line in lines if line and not re.match(r"lib\w|location:", line)][:2])[:600]
