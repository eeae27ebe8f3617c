"""The sorts of file that hold cases. Every start of pytest loads this module, so it imports nothing heavy."""

from pathlib import Path
from typing import NamedTuple


class Reader(NamedTuple):
    """`module` defines `read(origin: Origin) -> Iterable[Entry]`, and is imported when a file of this sort is read."""

    name: str
    suffixes: tuple[str, ...]
    module: str


SPECS = Reader("spec file", (".py",), "tileproof.readers.specs")
READERS = (
    SPECS,
    Reader("case table", (".csv", ".tsv", ".xlsx"), "tileproof.readers.tables.reader"),
    Reader("model", (".onnx",), "tileproof.readers.onnx.reader"),
)


def reader_of(path: Path) -> Reader | None:
    """Returns the reader for a file's suffix. It passes over the `~$` file that Excel keeps beside an open workbook."""
    readers = (reader for reader in READERS if path.suffix.lower() in reader.suffixes)
    return None if path.name.startswith("~$") else next(readers, None)


def is_data_file(path: Path) -> bool:
    """Returns whether it is a file that lists its own cases, as a table or a model does."""
    return reader_of(path) not in (None, SPECS) and path.is_file()
