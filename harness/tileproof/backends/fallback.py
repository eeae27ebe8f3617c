"""Detecting that a launch on an NPU fell back to computing on the CPU.

torch_npu warns of that only once for each operator, and from C++. Few releases can be told to refuse it, and some
operators do it regardless. But every fallback copies the operands to the host, and the result back.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from tileproof.errors import Unsupported
from tileproof.kernel.tracing import TensorType
from tileproof.scalars.dtypes import BOOL, INT32, INT64
from tileproof.scalars.tensors import import_torch

_INDEX_TYPES = {f"torch.{dtype.torch}" for dtype in (INT32, INT64, BOOL)}


@dataclass
class _Copies:
    """A record of the copies between host and NPU during one launch, which shows a fallback to the CPU.

    A correct kernel may read lengths, indices or one scale on the host, unless the case has no other inputs.
    """

    inputs: Sequence[TensorType]
    downloaded: str = ""
    came_back: bool = False

    def see(self, target: Any, source: Any) -> None:
        route = (source.device.type, target.device.type)
        if route == ("npu", "cpu") and self._is_data(source):
            self.downloaded = f"a tensor of {source.dtype}"
        elif route == ("cpu", "npu"):
            self.came_back |= bool(self.downloaded) or (not self.inputs and source.numel() > 1)

    def _is_data(self, tensor: Any) -> bool:
        of_data = [each for each in self.inputs if f"torch.{each.dtype.torch}" not in _INDEX_TYPES]
        if of_data and str(tensor.dtype) in _INDEX_TYPES:  # It may hold the bits of an operand.
            is_an_input = any(f"torch.{each.dtype.torch}" == str(tensor.dtype) for each in self.inputs)
            return not is_an_input and tensor.numel() > 1 and tensor.nbytes == of_data[0].size * of_data[0].dtype.size
        sizes = [each.size for each in self.inputs]
        return bool(tensor.numel() > 1 or max(sizes, default=0) <= 1 or 0 in sizes)


_watching: list[_Copies] = []  # No other case uses the card during a launch, so every thread counts.


@contextmanager
def refusing_fallback(inputs: Sequence[TensorType]) -> Iterator[None]:
    """Raises Unsupported if the code in the `with` block copies data to the host and a result back to the NPU."""
    _watch_copies()
    _watching.append(copies := _Copies(inputs))
    try:
        yield
    finally:
        _watching.remove(copies)
    if copies.came_back:
        seen = f"{copies.downloaded} went to the host, and " if copies.downloaded else ""
        raise Unsupported(f"this runs on the CPU, and not on the card ({seen}a result came back from the host)")


@cache
def _watch_copies() -> Any:
    """Hooks every `copy_` in torch, from C++ too. Returns the registration, which must be kept to keep the hook."""
    torch = import_torch()
    below = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)

    def copy(keys: Any, target: Any, source: Any, non_blocking: bool = False) -> Any:
        if not isinstance(source, torch.Tensor):  # The dispatcher hands Python a number for a tensor that wraps one.
            source = torch.from_numpy(np.array(source))
        for copies in _watching:
            copies.see(target, source)
        return torch.ops.aten.copy_.default.redispatch(keys & below, target, source, non_blocking)

    library = torch.library.Library("aten", "IMPL")
    library.impl("copy_", copy, "BackendSelect", with_keyset=True)
    return library
