"""numba's decorator, with types and the settings that every fused loop here shares."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

Function = TypeVar("Function", bound=Callable[..., Any])


def jit(function: Function) -> Function:
    """Strict IEEE arithmetic, never fused or reordered: the same bits on every machine."""
    return cast(Function, numba.njit(cache=True, nogil=True, error_model="numpy", fastmath=False)(function))


def jit_sums(function: Function) -> Function:
    """As `jit`, but sums may be reordered, which lets them use vector instructions."""
    options = numba.njit(cache=True, nogil=True, error_model="numpy", fastmath={"reassoc"})
    return cast(Function, options(function))
