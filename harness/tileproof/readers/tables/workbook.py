"""Reading the sheets of an .xlsx workbook as text."""

import warnings
import zipfile
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, TypeAlias

from tileproof.errors import BadInput, first_line
from tileproof.readers.tables.cells import Rounded

# A record is a line's number and its cells.
Record: TypeAlias = tuple[int, list[str]]
MOST_BYTES = 64 << 20
_LINES_IN_A_SHEET = 1 << 20
_PAST_EXCELS_DIGITS = 10**15


def read_sheets(path: Path, most_rows: int) -> list[tuple[str, list[Record]]]:
    """Returns each sheet's name, and at most `most_rows` of its non-empty rows."""
    import openpyxl

    try:
        with path.open("rb") as file, warnings.catch_warnings():
            warnings.simplefilter("ignore")  # They concern styles and extensions, which no case depends on.
            if sum(part.file_size for part in zipfile.ZipFile(file).infolist()) > MOST_BYTES:
                raise BadInput(f"{path}: a workbook may unpack to at most {MOST_BYTES >> 20} MiB")
            computed, written = (openpyxl.load_workbook(file, read_only=True, data_only=only) for only in (True, False))
            pairs = zip(computed.worksheets, written.worksheets, strict=True)
            return [(pair[0].title, list(islice(_records(*pair), most_rows))) for pair in pairs]
    except BadInput:
        raise
    except Exception as error:  # openpyxl passes on whatever zipfile, zlib and its XML parser raise.
        raise BadInput(f"{path}: is damaged, or is not an .xlsx workbook ({first_line(error)})") from None


def _records(computed: Any, written: Any) -> Iterator[Record]:
    """Yields each non-empty row's number and cells. A formula with no saved result is given as its text."""
    for sheet in (computed, written):
        sheet.reset_dimensions()  # Some programs write wrong dimensions, which would cut rows off.
    lines = islice(zip(computed.values, written.values, strict=True), _LINES_IN_A_SHEET)
    for line, (values, formulas) in enumerate(lines, 1):
        record = [_text(formula if value is None else value) for value, formula in zip(values, formulas, strict=True)]
        if any(cell.strip() for cell in record):
            yield line, record


def _text(value: object) -> str:
    if isinstance(value, int | float) and abs(value) >= _PAST_EXCELS_DIGITS:
        return Rounded(value)
    return "" if value is None else str(value)
