"""What every back end provides, and the checks around every launch."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

import numpy as np

from tileproof.backends.poison import FIRST_POISON, SECOND_POISON, long_runs, poison_bits
from tileproof.compiling import jit
from tileproof.errors import OutOfBounds
from tileproof.kernel.program import Program
from tileproof.kernel.soc import Soc
from tileproof.kernel.tiling import Tiling
from tileproof.parallel import in_parallel
from tileproof.scalars.dtypes import Array, bits_of, dtype
from tileproof.scalars.tensors import checksum
from tileproof.spec.call import Call

# Takes the inputs and which poison to fill the outputs with first; returns the outputs. Whatever the
# kernel does to its inputs, on any device, must show in the arrays that were passed.
Kernel: TypeAlias = Callable[[Sequence[Array], int], list[Array]]


class Backend(ABC):
    name: str
    soc: Soc
    device = "cpu"
    may_change_inputs = True

    @property
    @abstractmethod
    def description(self) -> str:
        """What runs and where, in words that can't be taken for an NPU where there is none."""

    @abstractmethod
    def prepare(self, call: Call, tiling: Tiling) -> Kernel:
        """The kernel for `call`. This, or the kernel itself, raises Unsupported for what is excluded."""

    def load_compiler(self) -> None:  # noqa: B027
        """Loads what only generated kernels need, so that a run of them is refused at once if it can't."""

    def take_thread(self) -> None:  # noqa: B027
        """Is called on each thread before it loads a user's file or runs a case."""

    @property
    def needs_renewal(self) -> bool:
        """Whether this process holds so much of the card's memory that a new one should take over."""
        return False

    def program(self, call: Call, tiling: Tiling) -> Program | None:
        """The tile program that runs, if one does."""
        return None if call.spec.own_kernel else call.program(self.soc, tiling)

    def measure(self, call: Call, tiling: Tiling, kernel: Kernel, inputs: Sequence[Array]) -> dict[str, float]:
        """`kernel_seconds` or `modelled_cycles`, where the back end can tell."""
        return {}

    def versions(self) -> dict[str, str]:
        """Versions that the installed packages don't tell."""
        return {}


@dataclass(frozen=True)
class Launch:
    outputs: list[Array]
    unwritten: list[Array | None]  # for each output, a mask of what the kernel left alone
    changed_inputs: Sequence[int] = ()
    varied: int = 0  # elements whose bits differed in another launch
    out_of_bounds: str = ""


def launch(kernel: Kernel, inputs: Sequence[Array], may_change_inputs: bool = True) -> Launch:
    watched = inputs if may_change_inputs else ()
    before = [in_parallel(checksum, long_runs(array)) for array in watched]
    try:
        outputs = kernel(inputs, FIRST_POISON)
    except OutOfBounds as error:
        return Launch([], [], out_of_bounds=str(error))
    changed = [at for at, array in enumerate(watched) if in_parallel(checksum, long_runs(array)) != before[at]]
    unwritten = [_still_poisoned(output, FIRST_POISON) for output in outputs]
    if changed:
        unwritten = [None] * len(outputs)
    elif any(mask is not None for mask in unwritten):
        # A right result can equal one poison, but not two.
        again = [_still_poisoned(output, SECOND_POISON) for output in kernel(inputs, SECOND_POISON)]
        unwritten = [
            first & second if first is not None and second is not None and (first & second).any() else None
            for first, second in zip(unwritten, again, strict=True)
        ]
    return Launch(outputs, unwritten, changed)


def differing(one: Launch, other: Launch) -> int:
    pairs = zip(one.outputs, other.outputs, strict=False)
    return sum(int(np.count_nonzero(bits_of(a) != bits_of(b))) if a.shape == b.shape else a.size for a, b in pairs)


def _still_poisoned(output: Array, which: int) -> Array | None:
    bits, poison = bits_of(output), poison_bits(dtype(output.dtype), which)
    return (
        np.asarray(bits == poison)
        if any(in_parallel(partial(_holds, bits.dtype.type(poison)), long_runs(bits)))
        else None
    )


@jit
def _holds(value: np.generic, values: Array) -> bool:
    found = False
    for i in range(values.size):
        found |= values[i] == value
    return found
