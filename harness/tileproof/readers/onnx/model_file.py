"""Reading a model's file and its tensors. The file is treated as untrusted input."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx
import xxhash
from onnx import ModelProto, TensorProto, inliner, numpy_helper

from tileproof.errors import BadInput, TileproofError, first_line
from tileproof.readers.onnx.values import Unknown, Value, digest_of, holds_numbers
from tileproof.scalars.dtypes import Array


@contextmanager
def reading(what: object) -> Iterator[None]:
    """Turns any library error in the block into BadInput, since a damaged file causes errors of many types."""
    try:
        yield
    except (TileproofError, MemoryError):
        raise
    except Exception as error:
        raise BadInput(f"{what} can't be read: {first_line(error)}") from None


def load_model(path: Path) -> ModelProto:
    """Returns the model with its local functions inlined. External data is not loaded."""
    with reading(path):
        content = path.read_bytes()
        if content.startswith(b"version https://git-lfs"):
            raise BadInput(f"{path} is a Git LFS pointer; fetch the model with `git lfs pull`")
        model: ModelProto = ModelProto.FromString(content)
        if model.functions:
            model = inliner.inline_local_functions(model)
    if not model.graph.node or not model.opset_import:
        missing = "opset" if model.graph.node else "nodes"
        raise BadInput(f"{path} is no ONNX model, or is truncated: it has no {missing}")
    if (opset := default_opset(model)) > onnx.defs.onnx_opset_version():
        raise BadInput(f"{path} is of opset {opset}, which needs a newer onnx than {onnx.__version__}")
    return model


def default_opset(owner: ModelProto | onnx.FunctionProto) -> int:
    return max((each.version for each in owner.opset_import if is_standard(each.domain)), default=1)


def is_standard(domain: str) -> bool:
    return domain in ("", "ai.onnx")


def stored(tensor: TensorProto, file: Path, static: bool = True) -> Value | Unknown:
    """Returns a Value for a tensor stored in `file`. Its bytes are hashed now, and its array is loaded when used."""
    what = f"{file}: the tensor {tensor.name!r}"
    if tensor.data_type == TensorProto.STRING:
        return Unknown("holds strings")
    if not holds_numbers(tensor.data_type) or any(size < 0 for size in tensor.dims):
        raise BadInput(f"{what} has an invalid data type or a negative size")
    is_external = tensor.data_location == TensorProto.EXTERNAL

    def load() -> Array:
        with reading(what):
            if not is_external:
                return numpy_helper.to_array(tensor)
            content = _external_bytes(tensor, file, what).tobytes()
            return numpy_helper.to_array(TensorProto(dims=tensor.dims, data_type=tensor.data_type, raw_data=content))

    with reading(what):
        content = _external_bytes(tensor, file, what).data if is_external else tensor.raw_data or load().tobytes()
        digest = digest_of(tensor.data_type, xxhash.xxh3_128_hexdigest(content))
    return Value(tuple(tensor.dims), tensor.data_type, digest, load, static=static)


def _external_bytes(tensor: TensorProto, file: Path, what: str) -> Array:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = Path(entries.get("location", ""))
    data = (file.parent / location).resolve()
    # A download cache links both the model and its data into one other folder.
    inside = data.is_relative_to(file.parent.resolve()) or data.parent == file.resolve().parent
    if location.is_absolute() or ".." in location.parts or not inside:
        raise BadInput(f"{what} has its data outside the model's folder, at {str(location)!r}")
    if not data.is_file():
        raise BadInput(f"{what} has its data in {str(location)!r}, which is missing")
    size, start = data.stat().st_size, int(entries.get("offset", 0))
    length = int(entries.get("length", size - start))
    if not 0 <= start <= start + length <= size:
        raise BadInput(f"{what} needs {length:,} bytes at offset {start:,}, but {str(location)!r} has {size:,} bytes")
    return np.memmap(data, np.uint8, "r", start, length) if length else np.empty(0, np.uint8)
