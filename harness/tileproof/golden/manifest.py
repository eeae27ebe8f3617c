"""The weights-manifest format: a JSON index, and a data file of little-endian tensors."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, BinaryIO, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from tileproof.errors import BadInput
from tileproof.scalars.dtypes import Array, as_dtype

HEADER = b"WGWT" + (1).to_bytes(4, "little")
_MOST_ELEMENTS = 2**64 - 1


class Entry(BaseModel):
    model_config = ConfigDict(strict=True)

    dataType: str
    shape: list[Annotated[int, Field(ge=0, le=2**32 - 1)]]
    byteOffset: int = Field(ge=0)
    byteLength: int = Field(ge=0)
    layout: Literal["row-major"] | None = None


class Manifest(BaseModel):
    """The JSON index of a WebNN weights file. Our metadata is under the `tileproof` key, which other tools ignore."""

    format: Literal["wg-weights-manifest"]
    version: Literal[1]
    endianness: Literal["little"]
    tensors: dict[str, Entry]
    tileproof: dict[str, Any] | None = None

    def to_bytes(self) -> bytes:
        return json.dumps(self.model_dump(exclude_none=True), indent=1).encode()


def read_manifest(path: Path) -> Manifest:
    try:
        # pydantic's own parser rejects the escapes in a file name that is not UTF-8.
        return Manifest.model_validate(json.loads(path.read_text(encoding="utf-8-sig")))
    except UnicodeDecodeError:
        raise BadInput(f"{path}: is not UTF-8 text") from None
    except (json.JSONDecodeError, RecursionError) as error:
        raise BadInput(f"{path}: is not valid JSON ({error})") from None
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"]))
        found = f", not {first['input']!r}" if isinstance(first["input"], int | str) and where else ""
        place = f"{path}: {where}" if where else path
        raise BadInput(f"{place}: {first['msg']}{found}") from None


def map_tensors(manifest: Manifest, path: Path) -> dict[str, Array]:
    """Returns the manifest's tensors by name, memory-mapped from the data file at `path`."""
    size = path.stat().st_size
    data = np.asarray(np.memmap(path, np.uint8, "r")) if size else np.empty(0, np.uint8)
    tensors = {}
    for name, entry in manifest.tensors.items():
        try:
            dtype = as_dtype(entry.dataType)
            count = min(math.prod(entry.shape), _MOST_ELEMENTS)
            # Goldens of early releases store each 4-bit value in a whole byte.
            packed = dtype.bits == 4 and not (manifest.tileproof and entry.byteLength == count)
            needed, end = -(-count // 2) if packed else count * dtype.size, entry.byteOffset + entry.byteLength
            if needed != entry.byteLength:
                raise BadInput(f"byteLength is {entry.byteLength}, but {count} {dtype} elements take {needed}")
            if end > size:
                raise BadInput(f"ends at byte {end}, but the file has {size}")
            raw = data[entry.byteOffset : end]
            if packed:  # Each byte holds two values, with the first in its low half.
                raw = np.stack([raw & 15, raw >> 4], -1).reshape(-1)[:count]
            tensors[name] = raw.view(dtype.numpy).reshape(entry.shape)
        except ValueError as error:
            raise BadInput(f"{path}: tensor {name!r}: {error}") from None
    return tensors


def write_tensors(file: BinaryIO, tensors: Mapping[str, Array]) -> Manifest:
    """Writes a data file and returns its manifest. Wider types go first, which keeps each one aligned."""
    offset, entries = file.write(HEADER), {}
    for name, array in sorted(tensors.items(), key=lambda item: -item[1].itemsize):
        raw: Array = array.reshape(-1).view(np.uint8)
        if as_dtype(array.dtype).bits == 4:
            raw = raw[::2] & 15 | np.append(raw[1::2], np.zeros(raw.size % 2, np.uint8)) << 4
        entries[name] = Entry(
            dataType=array.dtype.name,
            shape=list(array.shape),
            byteOffset=offset,
            byteLength=raw.size,
            layout="row-major",
        )
        offset += file.write(np.ascontiguousarray(raw).data)
    return Manifest(format="wg-weights-manifest", version=1, endianness="little", tensors=entries)
