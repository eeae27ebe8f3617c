"""The report as CSV, Markdown, JUnit XML and a workbook. Users' text is escaped, so it never acts as markup."""

import math
import re
from typing import Any, BinaryIO
from xml.etree import ElementTree

import pandas as pd

from tileproof.report.changes import ADDED, NOT_SELECTED
from tileproof.report.summary import Summary
from tileproof.result import with_replay

_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")
_JUNIT_TAGS = {"failed": "failure", "error": "error", "crashed": "error", "timeout": "error"}
_MARKDOWN_ROWS = 25
_LONGEST_CELL, _MOST_SHEET_ROWS = 32_767, 1_048_575


def write_csv(file: BinaryIO, summary: Summary) -> None:
    table = summary.table.drop(columns="evidence")
    for name in ("case_id", "op", "reason", "source", "detail"):
        # A spreadsheet would run such a cell as a formula.
        table[name] = [f"'{text}" if text[:1] in "=+-@\t\r" and text else text for text in table[name].tolist()]
    table.to_csv(file, index=False)


def write_markdown(file: BinaryIO, summary: Summary) -> None:
    def code(text: str) -> str:
        return "`" + re.sub(r"\s+", " ", text[:300]).replace("`", "'").replace("|", "\\|") + "`"

    run = summary.run
    lines = [f"## tileproof: {summary.headline}", ""]
    lines += [f"Run {run.id}, started {run.started:%Y-%m-%d %H:%M} UTC, {summary.against}.", ""]
    lines += [f"{summary.tally}; {run.platform}", ""]
    lines += [f"- {code(note)}" for note in (*summary.notes, *summary.toolchain_changes)]
    for kind, found in summary.changes.items():
        lines += ["", f"### {summary.heading(kind)}", ""]
        if kind not in (ADDED, NOT_SELECTED):
            lines += ["| case | what happened |", "|---|---|"]
            lines += [f"| {code(each.case_id)} | {code(each.note)} |" for each in found[:_MARKDOWN_ROWS]]
            if len(found) > _MARKDOWN_ROWS:
                lines += ["", f"And {len(found) - _MARKDOWN_ROWS:,} more."]
    file.write("\n".join([*lines, ""]).encode())


def write_junit(file: BinaryIO, summary: Summary) -> None:
    run = summary.run
    columns = ("case_id", "op", "status", "reason", "detail", "replay", "seconds")
    rows = list(zip(*(summary.table[name].tolist() for name in columns), strict=True))
    if not summary.is_whole:
        rows.append(("the whole run", "tileproof", "error", summary.headline, run.unfinished, "", 0))
    root, counts = ElementTree.Element("testsuites"), {"failure": 0, "error": 0, "skipped": 0}
    name = f"tileproof on {run.platform.backend}"
    suite = ElementTree.SubElement(root, "testsuite", name=name, timestamp=f"{run.started:%Y-%m-%dT%H:%M:%S}")
    for case_id, operator, status, reason, detail, replay, seconds in rows:
        case = ElementTree.SubElement(suite, "testcase", classname=operator, name=case_id, time=f"{seconds:.3f}")
        if status != "passed":
            counts[tag := _JUNIT_TAGS.get(status, "skipped")] += 1
            ElementTree.SubElement(case, tag, type=status, message=reason).text = with_replay(detail, replay)
    suite.attrib |= {"tests": str(len(rows)), "failures": str(counts["failure"]), "errors": str(counts["error"])}
    suite.attrib |= {"skipped": str(counts["skipped"]), "time": f"{summary.table['seconds'].sum():.3f}"}
    text = ElementTree.tostring(root, encoding="unicode")
    file.write(b'<?xml version="1.0" encoding="utf-8"?>\n' + _NOT_XML.sub("\ufffd", text).encode())


def write_workbook(file: BinaryIO, summary: Summary) -> None:
    from openpyxl import Workbook
    from openpyxl.cell import WriteOnlyCell

    book = Workbook(write_only=True)

    def add_sheet(title: str, widths: str, rows: Any) -> None:
        def cell(value: Any) -> Any:
            if not isinstance(value, str):
                return None if pd.isna(value) else str(value) if abs(value) == math.inf else value
            made = WriteOnlyCell(sheet, _NOT_XML.sub("\ufffd", value)[:_LONGEST_CELL])
            made.data_type = "s"  # Otherwise `=1+1` would be a formula.
            return made if value else None

        sheet = book.create_sheet(title)
        sheet.freeze_panes = "A2"
        for column, width in zip("ABCDEF", widths.split(), strict=False):
            sheet.column_dimensions[column].width = int(width)
        for row in rows:
            sheet.append([cell(value) for value in row])

    run, table = summary.run, summary.table.drop(columns=["evidence", "recipe"])
    facts = [summary.headline, f"Run {run.id}, {summary.against}", str(run.platform), summary.tally, *summary.notes]
    add_sheet("summary", "120", ([fact] for fact in facts))
    changes = ((kind, each.case_id, each.note) for kind, found in summary.changes.items() for each in found)
    add_sheet("changes", "16 70 90", [("change", "case_id", "what happened"), *changes])
    table["started"] = f"{run.started:%Y-%m-%d %H:%M:%S}"
    for start in range(0, len(table), _MOST_SHEET_ROWS):
        part = table.iloc[start : start + _MOST_SHEET_ROWS].astype(object).to_numpy().tolist()
        title = f"results from {start + 1}" if start else "results"
        add_sheet(title, "70 16 8 10 12 50", [list(table.columns), *part])
    book.save(file)
