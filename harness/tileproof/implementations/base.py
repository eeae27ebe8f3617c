"""The interface of an implementation."""

import inspect
import textwrap
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, ClassVar

from tileproof.backends.base import Backend, Kernel
from tileproof.kernel.program import Program
from tileproof.kernel.tiling import Tiling
from tileproof.scalars.dtypes import Array
from tileproof.spec.call import Call
from tileproof.spec.case import Case
from tileproof.spec.spec import Spec


class Implementation(ABC):
    """The code that computes one spec's operator. Only `applies` and `prepare` must be written for a new sort."""

    backends: ClassVar[tuple[str, ...]]  # The back ends on which it runs. The first that this host has is the default.

    def __init__(self, spec: Spec) -> None:
        self.spec = spec

    @staticmethod
    @abstractmethod
    def applies(spec: Spec, backend: str | None) -> bool:
        """Returns whether this sort runs the spec on that back end. None means that no back end is chosen yet."""

    @abstractmethod
    def prepare(self, call: Call, tiling: Tiling, backend: Backend) -> Kernel:
        """Returns the kernel for one call. This or that kernel raises Unsupported for a case that it does not take."""

    def source(self, call: Call, tiling: Tiling, backend: Backend) -> str:
        """Returns the code that the report shows beside a failure."""
        return ""

    def program(self, call: Call, tiling: Tiling, backend: Backend) -> Program | None:
        """Returns the tile program that runs, if there is one. A diagnosis uses it to name tiles."""
        return None

    def measure(self, case: Case, backend: Backend, kernel: Kernel, inputs: Sequence[Array]) -> dict[str, float]:
        """Returns the figures of `--measure`."""
        return backend.time(kernel, inputs)

    def check(self, case: Case) -> None:
        """Raises Unsupported unless it takes this case as it is. That is asked of a `--shape`."""
        return

    def fit(self, case: Case, chosen: Mapping[str, Any]) -> Case:
        """Returns the nearest case that it takes, or raises Unsupported. `chosen` are the user's attributes."""
        return case

    def more_cases(self, full_suite: Iterable[Case]) -> list[Case]:
        """Returns the cases that it needs in every suite, besides the spec's own."""
        return []

    def in_other_layouts(self, case: Case) -> list[Case]:
        """Returns the case with its inputs in each other memory layout that it must handle."""
        return []


def source_of(function: Any) -> str:
    """Returns a function's source, or an empty string if it is compiled."""
    with suppress(OSError, TypeError):
        return textwrap.dedent(inspect.getsource(function))
    return ""
