"""Launching a user's own kernel on torch tensors."""

import dis
import sys
import traceback
from collections.abc import Sequence
from contextlib import suppress
from contextvars import ContextVar
from typing import Any

import numpy as np

from tileproof.backends.base import Kernel
from tileproof.backends.devices import Device
from tileproof.backends.guarded import Guarded
from tileproof.backends.poison import FIRST_POISON, poisoned
from tileproof.errors import BadInput, KernelError, TileproofError, Unsupported, first_line, place_in_user_code
from tileproof.kernel.tiling import Tiling
from tileproof.kernel.tracing import TensorType
from tileproof.scalars import dtypes
from tileproof.scalars.dtypes import Array, Shape
from tileproof.scalars.tensors import is_tensor, to_numpy
from tileproof.spec.call import Call, bind
from tileproof.spec.own_kernel import OwnKernel
from tileproof.trace.references import in_order

_MOST_DOUBLED_ELEMENTS = 1 << 24
_BENEATH_A_KERNEL = {"torch", "torch_npu", "triton", "pypto", "numpy", "scipy", *sys.stdlib_module_names}
_launching: ContextVar[tuple[Device, list[Guarded]]] = ContextVar("launching")


def workspace(shape: int | Shape, dtype: Any = "uint8") -> Any:
    """For an adapter: a poisoned torch tensor between guard bands, on the device of the kernel that is running."""
    if (launching := _launching.get(None)) is None:
        raise BadInput("tp.workspace works only in a kernel that tileproof is launching")
    device, made = launching
    sizes = tuple(np.atleast_1d(shape).tolist())
    made.append(
        Guarded("its workspace", poisoned(sizes, dtypes.dtype(dtype), FIRST_POISON), device.upload, written=True)
    )
    return made[-1].tensor


def own_launcher(own: OwnKernel, call: Call, tiling: Tiling, device: Device) -> Kernel:
    """It runs first with its dynamic axes doubled, so that anything which it keeps from one shape shows."""
    device.check_types(call)
    own.plan(call, tiling)
    primed = False

    def kernel(inputs: Sequence[Array], poison: int) -> list[Array]:
        nonlocal primed
        if not primed:
            primed = True
            _launch_doubled(own, call, tiling, device, inputs)
        return _launch(own, call, tiling, device, inputs, poison)

    return kernel


def _launch_doubled(own: OwnKernel, call: Call, tiling: Tiling, device: Device, inputs: Sequence[Array]) -> None:
    dynamic = [*(each.dynamic for each in own.declared), *[()] * len(inputs)]
    repeats = [[2 if axis in axes else 1 for axis in range(x.ndim)] for x, axes in zip(inputs, dynamic, strict=False)]
    if not any(2 in each for each in repeats) or max(x.size for x in inputs) > _MOST_DOUBLED_ELEMENTS:
        return
    doubled = [np.tile(x, each) for x, each in zip(inputs, repeats, strict=True)]
    operands = call.arguments([TensorType(x.shape, dtypes.dtype(x.dtype)) for x in doubled], lambda scalar: scalar)
    with suppress(BadInput, Unsupported):
        try:
            _launch(own, bind(call.spec, operands, call.attributes), tiling, device, doubled, FIRST_POISON)
        except KernelError as error:
            raise type(error)(f"{error} (in a first launch, with its dynamic axes doubled)") from None


def _launch(
    own: OwnKernel, call: Call, tiling: Tiling, device: Device, inputs: Sequence[Array], poison: int
) -> list[Array]:
    plan, in_place = own.plan(call, tiling), call.spec.in_place
    device.check_values(inputs)
    given = {
        name: Guarded(name, x, device.upload, name in in_place.values(), call.layout)
        for name, x in zip(call.input_names, inputs, strict=True)
    }
    made = {
        at: Guarded(f"output {at}", poisoned(out.shape, out.dtype, poison), device.upload, written=True)
        for at, out in enumerate(call.outputs)
        if plan.takes_outputs and at not in in_place
    }
    if not plan.takes_outputs:
        device.poison_free_memory(call.outputs, poison)
    workspaces: list[Guarded] = []
    token = _launching.set((device, workspaces))
    try:
        with device.running(call, own.state):
            returned = plan.call(own.function, [each.tensor for each in (*given.values(), *made.values())])
    except TileproofError:
        raise
    except Exception as error:
        raise _explained(own, call, error) from None
    finally:
        _launching.reset(token)
    for each in workspaces:
        each.read()
    now = {name: each.read() for name, each in given.items()}
    for name, array in zip(call.input_names, inputs, strict=True):
        if name not in in_place.values():
            array[...] = now[name]
    outputs = {at: now[name] for at, name in in_place.items()} | {at: each.read() for at, each in made.items()}
    missing = [at for at in range(len(call.outputs)) if at not in outputs]
    if missing:
        results = in_order(returned, call.spec.output_names) or [returned]
        if len(results) == len(call.outputs):  # it may return those that it wrote in place too
            results = [results[at] for at in missing]
        if len(results) != len(missing) or not all(map(is_tensor, results)):
            found = ", ".join(type(each).__name__ for each in results)
            raise KernelError(f"{own.name} must return {len(missing)} tensor(s), or take them; it returned {found}")
        outputs |= {at: to_numpy(device.made_here(each)) for at, each in zip(missing, results, strict=True)}
    return [outputs[at] for at in range(len(call.outputs))]


def _explained(own: OwnKernel, call: Call, error: Exception) -> Exception:
    """A kernel may decline a case by raising NotImplementedError, or by checking that a tensor is contiguous."""
    if isinstance(error, MemoryError):
        return error
    asserted = traceback.extract_tb(error.__traceback__)[-1].line if isinstance(error, AssertionError) else ""
    # A failed `.view` is torch's error, and no check of the kernel's.
    said = f"{error} {asserted}".lower().replace("contiguous subspaces", "")
    refuses_strides = call.layout == "strided" and "contiguous" in said
    declines = refuses_strides or (isinstance(error, NotImplementedError) and _is_from_its_own_code(error))
    return (Unsupported if declines else KernelError)(
        f"{own.name} raised {first_line(error)}{place_in_user_code(error)}"
    )


def _is_from_its_own_code(error: Exception) -> bool:
    """Whether a `raise` outside the libraries made it. torch's C++ raises that type for a kernel that it lacks."""
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    assert last is not None
    package = str(last.tb_frame.f_globals.get("__name__")).partition(".")[0]
    return (
        package not in _BENEATH_A_KERNEL and dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
    )
