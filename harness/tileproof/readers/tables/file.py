"""Reading a case table from a CSV, TSV or .xlsx file into rows of text."""

import csv
import io
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice, zip_longest
from pathlib import Path

from tileproof.errors import BadInput
from tileproof.readers.tables.workbook import MOST_BYTES, Record, read_sheets

MOST_ROWS = 100_000
_STATE_THE_ENCODING = (
    'save it as "CSV UTF-8" or .xlsx, or name its encoding: --encoding gbk for Chinese Excel\'s CSV, or utf-16 for '
    '"Unicode text"'
)
_SEPARATORS = ",;\t|"
_KEY_COLUMN = "inputshape"
_MOST_TITLE_ROWS = 100


class NotATable(BadInput):
    """The error for a file that is readable, but is not a case table."""


@dataclass(frozen=True)
class Row:
    """One row of a case table. `cells` omits empty cells, and `surplus` holds those beyond the last heading.

    `cells` and `headings` are keyed by `column_key`.
    """

    line: int
    cells: dict[str, str]
    headings: dict[str, str]
    surplus: list[str]


@dataclass(frozen=True)
class Table:
    """The rows of a CSV file or of one sheet of a workbook. `rows` is None if the sheet is not a case table."""

    sheet: str
    rows: list[Row] | None


@lru_cache(1024)
def column_key(heading: str) -> str:
    return re.sub(r"[\s_-]", "", heading).lower()


def read_tables(path: Path, encoding: str = "utf-8") -> list[Table]:
    if path.stat().st_size > MOST_BYTES:
        raise BadInput(f"{path}: a case table may have at most {MOST_BYTES >> 20} MiB")
    if path.suffix.lower() == ".xlsx":
        sheets = read_sheets(path, MOST_ROWS + 1)
        tables = [Table(name, _rows(f"{path}, sheet {name}", records)) for name, records in sheets if records]
        if any(table.rows is not None for table in tables):
            return tables
    else:
        text = _text_of(path, encoding)
        for separator in _SEPARATORS:
            if (rows := _rows(str(path), _records(path, text, separator))) is not None:
                _check_quotes(path, text, separator)
                return [Table("", rows)]
        if _KEY_COLUMN in column_key(text):  # An unclosed quote in a title row may have hidden the header.
            _check_quotes(path, text, ",")
    raise NotATable(f"{path}: has no input_shape column, so it is not one of PyPTO's case tables")


def _text_of(path: Path, encoding: str) -> str:
    try:
        return path.read_text(encoding).removeprefix("\ufeff")
    except UnicodeError as error:
        line = f", line {error.object.count(10, 0, error.start) + 1}" if isinstance(error, UnicodeDecodeError) else ""
        raise BadInput(f"{path}{line}: is not {encoding.upper()} text; {_STATE_THE_ENCODING}") from None


def _records(path: Path, text: str, separator: str) -> Iterator[Record]:
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    line = 1
    try:
        for record in reader:
            if any(cell.strip() for cell in record):
                yield line, record
            line = reader.line_num + 1
    except csv.Error as error:
        raise BadInput(f"{path}, line {line}: {error}; is a quote not closed?") from None


def _check_quotes(path: Path, text: str, separator: str) -> None:
    """Raises BadInput if a cell of several lines is badly quoted, or seems to contain the table's next rows."""
    lines = text.split("\n")
    looks_like_a_row = re.compile(rf'(^|{re.escape(separator)})\s*"?\[[^]]*]"?\s*{re.escape(separator)}')
    for line, record in _records(path, text, separator):
        if breaks := sum(cell.count("\n") for cell in record):
            text_lines = lines[line - 1 : line + breaks]
            try:
                next(csv.reader(text_lines, delimiter=separator, skipinitialspace=True, strict=True))
                later_lines = [row for cell in record for row in cell.split("\n")[1:]]
                if not any(looks_like_a_row.search(row) and re.search("[A-Za-z]", row) for row in later_lines):
                    continue
            except csv.Error:
                pass
            raise BadInput(f"{path}, line {line}: a quote is not closed, so the next lines would be part of one cell")


def _tidy(cell: str) -> str:
    """Returns the cell without outer spaces, and with full-width commas and brackets turned into ASCII ones."""
    return type(cell)(unicodedata.normalize("NFKC", cell).strip())


def _rows(where: str, records: Iterable[Record]) -> list[Row] | None:
    remaining = iter(records)
    for line, header in islice(remaining, _MOST_TITLE_ROWS):
        if _KEY_COLUMN in map(column_key, header):
            body = list(islice(remaining, MOST_ROWS + 1))
            if len(body) >= MOST_ROWS:
                raise BadInput(f"{where}: a case table must have fewer than {MOST_ROWS:,} rows")
            headings = _headings(f"{where}, line {line}", header)
            return [_row(number, record, headings) for number, record in body if record != header]
    return None


def _headings(where: str, header: list[str]) -> dict[str, str]:
    """Returns the headings by column key. Empty ones get a name, and an empty first one is taken as pandas' index."""
    names = [_tidy(heading) for heading in header]
    names = [name if column_key(name) else f"number {at + 1}" if at else "Unnamed: 0" for at, name in enumerate(names)]
    counts = Counter(map(column_key, names))
    for name in names:
        if counts[column_key(name)] > 1:
            raise BadInput(f"{where}: the column {name} appears twice")
    return {column_key(name): name for name in names}


def _row(line: int, record: list[str], headings: dict[str, str]) -> Row:
    # PyPTO's loader, which is pandas, reads None as an empty cell.
    pairs = zip_longest(islice(headings, len(record)), map(_tidy, record), fillvalue="")
    filled = [(key, cell) for key, cell in pairs if cell.lower() not in ("", "none")]
    return Row(line, {key: cell for key, cell in filled if key}, headings, [cell for key, cell in filled if not key])
