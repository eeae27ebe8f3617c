"""Reading a case table's file into rows of text, however it was saved."""

import csv
import io
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from tileproof.errors import BadInput

_SEPARATORS = ",;\t|"
_KEY_COLUMN = "inputshape"
_MOST_BYTES = 64 << 20


@dataclass(frozen=True)
class Row:
    """`cells` and `headings` are keyed by `column_key`; empty cells are left out of `cells`."""

    line: int
    cells: dict[str, str]
    headings: dict[str, str]
    surplus: list[str]


def column_key(heading: str) -> str:
    return re.sub(r"[\s_-]", "", heading).lower()


def read_rows(path: Path) -> list[Row]:
    if path.stat().st_size > _MOST_BYTES:
        raise BadInput(f"{path}: a case table may have at most {_MOST_BYTES >> 20} MiB")
    try:
        text = unicodedata.normalize("NFC", path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise BadInput(f'{path}, line {line}: is not UTF-8 text; save it as "CSV UTF-8"') from None
    for separator in _SEPARATORS:
        records = _records(path, text, separator)
        for line, header in records:  # a title may stand above the header
            if _KEY_COLUMN in map(column_key, header):
                return _rows(path, line, header, records)
    raise BadInput(f"{path}: has no input_shape column, so it is not one of PyPTO's case tables")


def _records(path: Path, text: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    line = 1
    try:
        for record in reader:
            if any(cell.strip() for cell in record):
                yield line, [cell.strip() for cell in record]
            line = reader.line_num + 1
    except csv.Error as error:
        raise BadInput(f"{path}, line {line}: {error}") from None


def _rows(path: Path, line: int, header: list[str], records: Iterator[tuple[int, list[str]]]) -> list[Row]:
    keys = [column_key(heading) for heading in header]
    for key, heading in zip(keys, header, strict=True):
        if key and keys.count(key) > 1:
            raise BadInput(f"{path}, line {line}: the column {heading} appears twice")
    headings = dict(zip(keys, header, strict=True))
    rows = []
    for number, record in records:
        if record != header:
            cells = {key: cell for key, cell in zip(keys, record, strict=False) if key and cell}
            rows.append(Row(number, cells, headings, [cell for cell in record[len(keys) :] if cell]))
    return rows
