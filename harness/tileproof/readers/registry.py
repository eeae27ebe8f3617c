"""The file formats that hold cases. Every start of pytest loads this module, so it imports nothing heavy."""

from pathlib import Path
from typing import NamedTuple


class Reader(NamedTuple):
    """A file format that holds cases. `module` defines its `read(origin) -> Iterable[Entry]`, and is imported late."""

    suffixes: tuple[str, ...]
    module: str


SPECS = Reader((".py",), "tileproof.readers.specs")
READERS = (
    SPECS,
    Reader((".csv", ".tsv", ".xlsx"), "tileproof.readers.tables.reader"),
    Reader((".onnx",), "tileproof.readers.onnx.reader"),
)


def reader_of(path: Path) -> Reader | None:
    """Returns the reader for the file's suffix, or None if there is none or the file is Excel's `~$` lock file."""
    readers = (reader for reader in READERS if path.suffix.lower() in reader.suffixes)
    return None if path.name.startswith("~$") else next(readers, None)


def is_data_file(path: Path) -> bool:
    """Returns whether the path is an existing case table or ONNX model."""
    return reader_of(path) not in (None, SPECS) and path.is_file()
