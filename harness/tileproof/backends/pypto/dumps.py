"""Reading a kernel's results out of the dumps of PyPTO's interpreter.

The interpreter first runs the whole kernel untiled. It then replays each loop iteration, tiled, from the state
that the untiled run had before that iteration, and dumps both results. So even the last tiled dump is untiled
in every view but its own, and the tiled result has to be pieced together from all of them.
"""

import csv
import math
from pathlib import Path

import numpy as np

from tileproof.errors import KernelError
from tileproof.kernel.program import Program
from tileproof.scalars.dtypes import Array, bits_of

_UNTILED = "tensor_graph"


def dump_bytes(program: Program) -> int:
    """Returns how many bytes PyPTO's interpreter would dump. Each iteration dumps every stored tensor twice."""
    return sum(
        2 * math.prod(stage.trips) * math.prod(store.window.shape) * store.window.buffer.dtype.size
        for stage in program.stages
        for store in stage.stores
    )


class Dumps:
    def __init__(self, output_folder: Path) -> None:
        tables = list(output_folder.glob("*/verify_*/verify_result_brief.csv"))
        if len(tables) != 1:
            raise KernelError(f"PyPTO's interpreter did not run once: it wrote {len(tables)} tables of results")
        self.folder = tables[0].parent
        failures = (self.folder / "verify_exception.log").read_text(errors="replace").splitlines()
        for line in failures:
            if line.startswith("[VERIFY]"):
                raise KernelError(f"PyPTO's interpreter stopped at {line.rpartition(', ')[2]} after tiling")
        with tables[0].open(newline="") as table:
            self.rows = list(csv.DictReader(table))

    def changes(self, argument: int, before: Array) -> bool:
        return not np.array_equal(self._untiled(argument, before), bits_of(before).reshape(-1))

    def read_output(self, argument: int, into: Array) -> None:
        """Overwrites `into` with the values that the tiled kernel wrote to this argument."""
        untiled = self._untiled(argument, into)
        result = bits_of(into).reshape(-1)
        replayed = np.array_equal(untiled, result)
        result[...] = untiled
        dtype = self._untiled_row(argument)["outputDtype"]
        for row in (row for row in self.rows if row["outputDtype"] == dtype):
            path = self.folder / row["passName"] / row["outputTensor"]
            if row["passName"] == _UNTILED or not path.exists() or path.stat().st_size != into.nbytes:
                continue
            tiled, before_tiling = (self._read(row, key, into) for key in ("outputTensor", "goldenTensor"))
            # Dumps don't name their tensor. A value belongs to this output if the final untiled result has it too.
            survives = before_tiling == untiled
            np.copyto(result, tiled, where=survives & (tiled != before_tiling))
            replayed = replayed or bool(survives.all())
        if not replayed:
            raise KernelError("PyPTO's interpreter gave no result after tiling")

    def _untiled(self, argument: int, like: Array) -> Array:
        return self._read(self._untiled_row(argument), "outputTensor", like)

    def _untiled_row(self, argument: int) -> dict[str, str]:
        for row in self.rows:
            if row["passName"] == _UNTILED and row["ioflag"] == f"output{argument}":
                return row
        raise KernelError(f"PyPTO's interpreter did not dump argument {argument}")

    def _read(self, row: dict[str, str], key: str, like: Array) -> Array:
        return np.fromfile(self.folder / row["passName"] / row[key], f"u{like.itemsize}")
