"""Saving the arguments of `assert_kernel(..., inputs=)` as a spec file, from which workers and `replay` load them."""

import ast
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from tileproof.scalars.tensors import import_torch, is_tensor
from tileproof.spec.from_inputs import order_in_memory
from tileproof.trace.references import as_tensor

_TENSORS = "inputs.safetensors"
_SOURCE = '''"""The suite of one call of tp.assert_kernel."""

import torch
import tileproof as tp
from tileproof.api.saved_suite import saved_tensor
from tileproof.spec.loading import load_kernel

suite = tp.operator(
{arguments})
'''


class NotSaveable(Exception):
    """A value that is neither a tensor nor a Python literal."""


def save_suite(folder: Path, places: Mapping[str, str], values: Mapping[str, Any]) -> Path:
    """Writes a spec file that calls `tp.operator`, and returns its path.

    `places` gives the functions among its arguments as `FILE.py:NAME`, and `values` gives the others.
    """
    tensors: dict[str, Any] = {}

    def spelt(value: Any) -> str:
        if is_tensor(value):
            tensor, key = as_tensor(value).detach().cpu(), str(len(tensors))
            order = order_in_memory(tensor) or tuple(range(tensor.ndim))
            tensors[key] = tensor.permute(order).clone(memory_format=import_torch().contiguous_format)
            return f"saved_tensor(__file__, {key!r}, {order})"
        if isinstance(value, Mapping):
            return "{" + ", ".join(f"{spelt(key)}: {spelt(each)}" for key, each in value.items()) + "}"
        if type(value) in (tuple, list):
            items = "".join(f"{spelt(each)}, " for each in value)
            return f"({items})" if type(value) is tuple else f"[{items}]"
        if isinstance(value, import_torch().dtype):
            return str(value)
        with suppress(ValueError, SyntaxError):
            if ast.literal_eval(repr(value)) == value:
                return repr(value)
        raise NotSaveable

    arguments = {name: spelt(value) for name, value in values.items()}
    for name, place in places.items():
        arguments[name] = f"load_kernel({place!r})" if "kernel" in name else f"load_kernel({place!r}).function"
    folder.mkdir(parents=True)
    if tensors:
        from safetensors.torch import save_file

        save_file(tensors, folder / _TENSORS)
    file = folder / "suite.py"
    file.write_text(
        _SOURCE.format(arguments="".join(f"    {name}={text},\n" for name, text in arguments.items())), encoding="utf-8"
    )
    return file


def saved_tensor(beside: str, key: str, order: Sequence[int]) -> Any:
    from safetensors import safe_open

    with safe_open(Path(beside).with_name(_TENSORS), "pt") as file:
        return file.get_tensor(key).permute([order.index(axis) for axis in range(len(order))])
