"""Reading the tensors that a kernel's own test dumps."""

import math
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from tileproof.errors import BadInput, TileproofError, first_line
from tileproof.scalars.dtypes import BF16, FP32, Array, DType, Shape, as_dtype, format_shape
from tileproof.scalars.rounding import convert, widen
from tileproof.scalars.tensors import import_torch, is_tensor, to_numpy

_SCALAR = re.compile(r"none|(\w+:)?[+-]?(\d+\.?\d*(e[+-]?\d+)?|\.\d+|inf|nan|true|false)", re.IGNORECASE)
_DATA_SUFFIXES = (".weights", ".bin")


def is_tensor_file(text: str) -> bool:
    """Returns whether an argument names a tensor file, and not a scalar such as `0.5`, `fp16:0.5` or `none`."""
    return not _SCALAR.fullmatch(text) or Path(text).is_file()


def read_tensor(text: str, shape: Shape | None, dtype: DType | None, strict: bool = False) -> Array:
    """Returns the tensor in `FILE`, or in `FILE:NAME` if the file has several. Raw data needs `shape` and `dtype`.

    A file that states its shape and dtype keeps them. If `strict` is set, they must match those given.
    """
    path, name = _split(text)
    try:
        read = _READERS.get(path.suffix.lower())
        array = _raw(path, shape, dtype) if read is None else to_numpy(_restored(_one_of(read(path), name), dtype))
    except TileproofError as error:
        raise BadInput(str(error) if str(path) in str(error) else f"{path}: {error}") from None
    except Exception as error:  # Each library raises different errors for a damaged file.
        raise BadInput(f"{path}: can't be read ({first_line(error)[:200]})") from None
    if shape is not None and array.ndim == 1 and array.size == math.prod(shape):
        array = array.reshape(shape)
    if strict and (shape not in (None, array.shape) or dtype not in (None, as_dtype(array.dtype))):
        wanted = f"{dtype or as_dtype(array.dtype)} {format_shape(array.shape if shape is None else shape)}"
        raise BadInput(f"{path}: holds {as_dtype(array.dtype)} {format_shape(array.shape)}, where {wanted} is expected")
    return array


def _split(text: str) -> tuple[Path, str | None]:
    places = [len(text), *(at for at, each in enumerate(text) if each == ":")]
    for at in places:
        if Path(text[:at]).is_file():
            return Path(text[:at]), text[at + 1 :] or None
    raise BadInput(f"{text}: no such file")


def _raw(path: Path, shape: Shape | None, dtype: DType | None) -> Array:
    if shape is None or dtype is None:
        raise BadInput("is raw data, so it needs --shape and --dtype; give an operand's own dtype as in 37x1:int64")
    size, count = path.stat().st_size, math.prod(shape)
    if size != count * dtype.size:
        hint = f"; that is {size // count} bytes an element" if count and size and size % count == 0 else ""
        raise BadInput(f"has {size:,} bytes, and {dtype} {format_shape(shape)} takes {count * dtype.size:,}{hint}")
    return np.fromfile(path, dtype.numpy).reshape(shape)


def _one_of(loaded: Any, name: str | None) -> Any:
    if is_tensor(loaded) and name is None:
        return loaded
    if isinstance(loaded, list | tuple):
        loaded = dict(enumerate(loaded))
    named = loaded if isinstance(loaded, Mapping) else {}
    tensors = {str(key): value for key, value in named.items() if is_tensor(value)}
    if name in tensors or (name is None and len(tensors) == 1):
        return tensors[name or next(iter(tensors))]
    listed = ", ".join(list(tensors)[:20]) or "none with a name"
    raise BadInput(f"{f'has no tensor {name!r}' if name else 'name one of its tensors, as FILE:NAME'}; it has {listed}")


def _restored(tensor: Any, dtype: DType | None) -> Any:
    """Returns the tensor as `dtype` if it is bf16 or fp8 data saved as raw bits or as fp32, since .npy lacks those."""
    if not isinstance(tensor, np.ndarray):
        return tensor
    array = tensor if tensor.dtype.isnative else tensor.astype(tensor.dtype.newbyteorder())
    foreign = dtype is not None and dtype.numpy.type.__module__ != "numpy"
    if dtype and foreign and array.itemsize == dtype.size and array.dtype.kind in "Vui" and array.dtype != dtype.numpy:
        return array.view(dtype.numpy) if array.dtype.type.__module__ == "numpy" else array
    if dtype and foreign and array.dtype == FP32.numpy:
        with suppress(BadInput):
            if np.array_equal(widen(narrow := convert(array, dtype)), array, equal_nan=True):
                return narrow
    if array.dtype.type is np.void:
        raise BadInput(f"holds elements of {array.itemsize} bytes with no type; give one, such as --dtype {BF16}")
    return array


def _safetensors(path: Path) -> Any:
    import_torch()
    from safetensors.torch import load_file

    return load_file(path)


def _manifest(path: Path) -> Any:
    """Returns the tensors of a JSON manifest, read from the `.weights` or `.bin` file of the same name."""
    from tileproof.golden.manifest import map_tensors, read_manifest

    manifest, stem = read_manifest(path), re.sub(r"[._-]?manifest$", "", path.stem, flags=re.IGNORECASE)
    named = [path.with_name(each + suffix) for each in (stem, path.stem) for suffix in _DATA_SUFFIXES]
    lone = list(path.parent.glob(f"{stem and stem + '.'}*weights"))
    if len(lone) == 1:
        named += lone
    for data in named:
        if data.is_file():
            return map_tensors(manifest, data)
    raise BadInput(f"its data file, {named[0].name}, is not in the same folder")


def _torch(path: Path) -> Any:
    try:
        return import_torch().load(path, map_location="cpu", weights_only=True)
    except Exception as error:
        if "weights_only" in str(error):
            raise BadInput("is damaged, or holds objects other than tensors, whose code is never run") from None
        raise


_READERS: dict[str, Callable[[Path], Any]] = {
    ".npy": lambda path: np.asarray(np.load(path, mmap_mode="r", allow_pickle=False)),
    ".npz": lambda path: dict(np.load(path, allow_pickle=False)),
    ".pt": _torch,
    ".pth": _torch,
    ".safetensors": _safetensors,
    ".json": _manifest,
}
