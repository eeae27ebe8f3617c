"""numba's decorator, with types and the settings that every fused loop here shares."""

import threading
from collections.abc import Callable
from typing import Any, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])
_importing = threading.Lock()


class _Loop:
    """Imports numba at its first call, so that a process which only lists cases never does."""

    def __init__(self, function: Callable[..., Any], fastmath: object) -> None:
        self.py_func, self._fastmath = function, fastmath
        self._compiled: Any = None

    def __call__(self, *arguments: Any) -> Any:
        return (self._compiled or self._compile())(*arguments)

    @property
    def _numba_type_(self) -> Any:
        """How numba sees it where another loop calls it."""
        return self._compile()._numba_type_

    def _compile(self) -> Any:
        with _importing:
            import numba

            options = {"cache": True, "nogil": True, "error_model": "numpy", "fastmath": self._fastmath}
            self._compiled = self._compiled or numba.njit(**options)(self.py_func)
        return self._compiled


def jit(function: Function) -> Function:
    """Strict IEEE arithmetic, never fused or reordered: the same bits on every machine."""
    return cast(Function, _Loop(function, False))


def jit_sums(function: Function) -> Function:
    """As `jit`, but sums may be reordered and fused, which lets them use vector instructions."""
    return cast(Function, _Loop(function, {"reassoc", "contract"}))
