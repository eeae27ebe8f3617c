"""What a kernel may change in its process, and must not leave changed for the verdict or for the next case."""

import ctypes
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

ENVIRONMENT, DEFAULT_DTYPE = "environment", "default dtype"
_LIBC = ctypes.CDLL(None)
_FENV_BYTES = 64  # fenv_t takes 32 on x86-64, and 8 on aarch64.


class _Setting(NamedTuple):
    """`usual` is its value in a process that has only just imported torch."""

    get: Callable[[], Any]
    put: Callable[[Any], object]
    usual: Any = None


@contextmanager
def undone(start: Mapping[str, Any] | None = None, kept: tuple[str, ...] = ()) -> Iterator[dict[str, Any]]:
    """Applies the settings in `start`, and at the end undoes those and all others that changed, but for `kept`.

    The dict that it yields then holds what it has undone.
    """
    settings, changes = _settings(), dict[str, Any]()
    before = {name: setting.get() for name, setting in settings.items()}
    try:
        for name, value in (start or {}).items():
            settings[name].put(value)
        yield changes
    finally:
        for name, setting in _settings().items():
            if name not in kept and (now := setting.get()) != (old := before.get(name, setting.usual)):
                changes[name] = now
                setting.put(old)


def _settings() -> dict[str, _Setting]:
    return _of_the_process() | (_of_torch(sys.modules["torch"]) if "torch" in sys.modules else {})


@cache
def _of_the_process() -> dict[str, _Setting]:
    return {
        "floating-point mode": _Setting(_FloatingPointMode, _FloatingPointMode.restore),
        "working folder": _Setting(_working_folder, os.chdir),
        ENVIRONMENT: _Setting(os.environb.copy, _set_environment),
        "numpy's errors": _Setting(np.geterr, lambda value: np.seterr(**value)),
    }


@cache
def _of_torch(torch: Any) -> dict[str, _Setting]:
    def default_device() -> Any:
        return getattr(getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None), "device", None)

    return {
        DEFAULT_DTYPE: _Setting(torch.get_default_dtype, torch.set_default_dtype, torch.float32),
        "default device": _Setting(default_device, torch.set_default_device),
        "gradients": _Setting(torch.is_grad_enabled, torch.set_grad_enabled, True),
        "determinism": _Setting(torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode, 0),
        "matmul precision": _Setting(
            torch._C._get_float32_matmul_precision, torch.set_float32_matmul_precision, "highest"
        ),
        "autocast": _Setting(
            partial(torch.is_autocast_enabled, "cpu"), partial(torch.set_autocast_enabled, "cpu"), False
        ),
        "oneDNN": _Setting(torch._C._get_mkldnn_enabled, torch._C._set_mkldnn_enabled, True),
    }


class _FloatingPointMode:
    """The thread's C floating-point environment. Two are equal if they round and flush alike, whatever their flags."""

    def __init__(self) -> None:
        self.saved = ctypes.create_string_buffer(_FENV_BYTES)
        _LIBC.fegetenv(self.saved)
        smallest_normal, smallest = sys.float_info.min, 5e-324
        flushes = (smallest_normal / 2).hex(), (smallest * 2.0**60).hex()
        self.behaviour = _LIBC.fegetround(), *flushes

    def restore(self) -> None:
        _LIBC.fesetenv(self.saved)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _FloatingPointMode) and self.behaviour == other.behaviour


def _working_folder() -> str | None:
    """Returns None where a kernel has moved into a temporary folder, which has then been removed."""
    try:
        return os.getcwd()  # noqa: PTH109
    except FileNotFoundError:
        return None


def _set_environment(wanted: dict[bytes, bytes]) -> None:
    for name in os.environb.keys() - wanted.keys():
        del os.environb[name]
    os.environb.update(wanted)
