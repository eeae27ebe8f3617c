"""Restoring the process-wide settings that a kernel may change, so that they affect no verdict and no later case."""

import ctypes
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

ENVIRONMENT, DEFAULT_DTYPE, FLOATING_POINT = "environment", "default dtype", "floating-point mode"
_PRECISION, _AUTOCAST = "precision of fp32", "autocast"
_OF_ARITHMETIC = (FLOATING_POINT, _PRECISION, _AUTOCAST)
_PRECISION_PLACES = (
    ("generic", "all"),
    ("mkldnn", "all"),
    ("mkldnn", "matmul"),
    ("mkldnn", "conv"),
    ("cuda", "matmul"),
)
_LIBC = ctypes.CDLL(None)
_FENV_BYTES = 64  # fenv_t takes 32 on x86-64, and 8 on aarch64.


class _Setting(NamedTuple):
    """A process-wide setting's getter and setter. `usual` is its value just after torch is imported."""

    get: Callable[[], Any]
    put: Callable[[Any], object]
    usual: Any = None


def apply(state: Mapping[str, Any]) -> None:
    for name, value in state.items():
        _settings()[name].put(value)


@contextmanager
def undone(start: Mapping[str, Any] | None = None, kept: tuple[str, ...] = ()) -> Iterator[dict[str, Any]]:
    """Applies the settings in `start`, and on exit restores every setting that changed, except those in `kept`.

    Yields a dict. After the block, it holds the value that each restored setting had been changed to.
    """
    before, changes = {name: setting.get() for name, setting in _settings().items()}, dict[str, Any]()
    try:
        apply(start or {})
        yield changes
    finally:
        for name, setting in _settings().items():
            if name not in kept and (now := setting.get()) != (old := before.get(name, setting.usual)):
                if name == ENVIRONMENT:
                    names = {variable for variable, _ in now.items() ^ old.items()}
                    now, old = ({variable: each.get(variable) for variable in names} for each in (now, old))
                changes[name] = now
                setting.put(old)


@contextmanager
def usual_arithmetic(names: tuple[str, ...] = _OF_ARITHMETIC) -> Iterator[dict[str, Any]]:
    """Resets the named arithmetic settings to their defaults for the block. Yields the caller's non-default values."""
    settings = {name: each for name, each in _settings().items() if name in names}
    callers = {name: now for name, each in settings.items() if (now := each.get()) != each.usual}
    apply({name: settings[name].usual for name in callers})
    try:
        yield callers
    finally:
        apply(callers)


def _settings() -> dict[str, _Setting]:
    torch = sys.modules.get("torch")
    return _of_the_process() | (_of_torch(torch, hasattr(torch, "npu")) if torch else {})


@cache
def _of_the_process() -> dict[str, _Setting]:
    return {
        FLOATING_POINT: _Setting(_FloatingPointMode, _FloatingPointMode.restore, _default_mode()),
        "working folder": _Setting(_working_folder, os.chdir),
        ENVIRONMENT: _Setting(os.environb.copy, _set_variables),
        "numpy's errors": _Setting(np.geterr, lambda value: np.seterr(**value)),
    }


@cache
def _of_torch(torch: Any, has_npu: bool) -> dict[str, _Setting]:
    def default_device() -> Any:
        return getattr(getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None), "device", None)

    def hf32(unit: str, usual: bool) -> _Setting:
        owner = getattr(torch.npu, unit)
        return _Setting(lambda: owner.allow_hf32, partial(setattr, owner, "allow_hf32"), usual)

    autocast = partial(torch.is_autocast_enabled, "cpu"), partial(torch.set_autocast_enabled, "cpu")
    return {
        DEFAULT_DTYPE: _Setting(torch.get_default_dtype, torch.set_default_dtype, torch.float32),
        "default device": _Setting(default_device, torch.set_default_device),
        "gradients": _Setting(torch.is_grad_enabled, torch.set_grad_enabled, True),
        "determinism": _Setting(torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode, 0),
        _PRECISION: _precision(torch),
        _AUTOCAST: _Setting(*autocast, False),
        "oneDNN": _Setting(torch._C._get_mkldnn_enabled, torch._C._set_mkldnn_enabled, True),
    } | ({"HF32 in matmul": hf32("matmul", False), "HF32 in conv": hf32("conv", True)} if has_npu else {})


def _precision(torch: Any) -> _Setting:
    """Returns the setting for torch's fp32 precision.

    torch 2.9 added one value for each back end. Reading the older global value raises if those disagree with it.
    """
    places = _PRECISION_PLACES if hasattr(torch._C, "_get_fp32_precision_getter") else ()

    def get() -> tuple[str | None, ...]:
        older = None
        with suppress(RuntimeError):
            older = torch.get_float32_matmul_precision()
        return older, *(torch._C._get_fp32_precision_getter(*place) for place in places)

    def put(values: tuple[str | None, ...]) -> None:
        torch.set_float32_matmul_precision(values[0] or "highest")
        for place, value in zip(places, values[1:], strict=True):
            torch._C._set_fp32_precision_setter(*place, value)

    return _Setting(get, put, ("highest", *["none"] * len(places)))


class _FloatingPointMode:
    """A copy of the thread's C floating-point environment. Two are equal if they round and flush subnormals alike."""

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


def _default_mode() -> _FloatingPointMode:
    now = _FloatingPointMode()
    _LIBC.fesetenv(ctypes.c_void_p(-1))  # That is FE_DFL_ENV.
    default = _FloatingPointMode()
    now.restore()
    return default


def _working_folder() -> str | None:
    """Returns the working folder, or None if it has been removed, as a kernel's temporary folder may be."""
    try:
        return os.getcwd()  # noqa: PTH109
    except FileNotFoundError:
        return None


def _set_variables(values: Mapping[bytes, bytes | None]) -> None:
    for name, value in values.items():
        if value is None:
            os.environb.pop(name, None)
        else:
            os.environb[name] = value
