"""A user's jit kernels on PyPTO's interpreter.

Each launch gets a fork, since a failed pass leaves a process unusable. In it, every jit kernel is interpreted
and its results are copied into its arguments, so an adapter runs as it would on a card.
"""

import ctypes
import multiprocessing
import os
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tileproof.backends.base import Kernel
from tileproof.backends.pypto.dumps import Dumps
from tileproof.backends.pypto.interpreter import after_each_launch, print_into
from tileproof.backends.pypto.workspace import logged_errors, output_variables
from tileproof.errors import KernelError, OutOfBounds, TileproofError, first_line
from tileproof.scalars.dtypes import Array
from tileproof.scalars.tensors import import_torch, to_numpy, to_torch


def interpreted(kernel: Kernel, workspace: Path, calculator: Path) -> Kernel:
    def forked(inputs: Sequence[Array], poison: int) -> list[Array]:
        with tempfile.TemporaryDirectory(dir=workspace) as name:
            folder, (ours, theirs) = Path(name), multiprocessing.Pipe(duplex=False)
            if not (child := os.fork()):
                try:
                    theirs.send(_in_the_fork(kernel, inputs, poison, folder, calculator))
                finally:
                    os._exit(0)
            theirs.close()
            try:
                answer = ours.recv()
            except EOFError:
                answer = KernelError("PyPTO's process died")
            os.waitpid(child, 0)
            if isinstance(answer, KernelError) and not isinstance(answer, OutOfBounds):
                causes = logged_errors([folder / "printed.txt", *sorted(folder.glob("log/**/*.log"))])
                raise KernelError(f"{answer}. {causes}".strip())
        if isinstance(answer, TileproofError):
            raise answer
        for array, now in zip(inputs, answer[0], strict=True):
            array[...] = now
        return list(answer[1])

    return forked


def _in_the_fork(kernel: Kernel, inputs: Sequence[Array], poison: int, folder: Path, calculator: Path) -> Any:
    print_into(folder / "printed.txt")
    os.environ.update(output_variables(folder), ASCEND_SLOG_PRINT_TO_STDOUT="1")
    os.environ.pop("ASCEND_HOME_PATH", None)
    import_torch().set_num_threads(1)  # a fork has none of its parent's threads
    launches = 0

    def copy_results(tensors: Sequence[Any]) -> None:
        nonlocal launches
        launches += 1
        ctypes.CDLL(None).fflush(None)
        dumps = Dumps(folder / "output")
        for at, tensor in enumerate(tensors):
            array = to_numpy(tensor).copy()
            if dumps.changes(at, array):
                dumps.read_output(at, array)
                tensor.copy_(to_torch(array))
        shutil.rmtree(dumps.folder)

    try:
        import pypto

        ctypes.CDLL(str(calculator), mode=ctypes.RTLD_GLOBAL)
        after_each_launch(pypto, copy_results)
        outputs = kernel(inputs, poison)
    except Exception as error:
        ctypes.CDLL(None).fflush(None)
        return error if isinstance(error, TileproofError) else KernelError(first_line(error))
    return (inputs, outputs) if launches else KernelError("it launched no jit kernel; for torch use --backend torch")
