"""The report as one HTML file that needs no network."""

import base64
import gzip
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, BinaryIO

import jinja2
import pandas as pd

from tileproof.report.changes import KINDS, NEW_FAILURE
from tileproof.report.record import Run
from tileproof.report.summary import Summary, version_changes
from tileproof.report.table import TIMINGS, summary_of
from tileproof.result import FAILING, UNDECIDED
from tileproof.scalars.dtypes import FLOATS, TABLE

_ASSETS = Path(__file__).with_name("assets")
# These keep the page small however many cases fail; the Parquet file has everything.
_MOST_DETAILED, _LONGEST_DETAIL, _LONGEST_REASON = 2000, 8000, 240
_TYPE_ORDER = list(dict.fromkeys(dtype.name for dtype in (*FLOATS, *TABLE)))


def write_page(file: BinaryIO, summary: Summary) -> None:
    templates = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    template = templates.from_string((_ASSETS / "page.html").read_text(encoding="utf-8"))
    data = json.dumps({"rows": _rows(summary), "details": _details(summary)}, allow_nan=False, separators=(",", ":"))
    page = template.render(
        summary=summary,
        run=summary.run,
        kinds=KINDS,
        toolchain=summary.toolchain_changes,
        map=_budget_map(summary.table),
        trends=_trends(summary),
        data=base64.b64encode(gzip.compress(data.encode(), 3)).decode(),
        style=(_ASSETS / "page.css").read_text(encoding="utf-8"),
        script=(_ASSETS / "page.js").read_text(encoding="utf-8"),
    )
    file.write(page.encode())


def _rows(summary: Summary) -> dict[str, list[Any]]:
    def figures(name: str) -> list[Any]:
        """Returns the column as JSON values, with "inf" for infinity and None for NaN."""
        values = table[name].to_numpy(float).tolist()
        return [float(f"{value:.4g}") if math.isfinite(value) else "inf" if value > 0 else None for value in values]

    table = summary.table
    rows = {name: table[name].tolist() for name in ("case_id", "op", "dtype", "status", "device")}
    rows["reason"] = [reason[:_LONGEST_REASON] for reason in table["reason"].tolist()]
    kind_of = {each.case_id: kind for kind, found in reversed(summary.changes.items()) for each in found}
    rows["change"] = [kind_of.get(name, "") for name in rows["case_id"]]
    timed = [name for name in TIMINGS if table[name].notna().any()]
    return rows | {name: figures(name) for name in ("budget_used", "max_ulp_error", "seconds", *timed)}


def _details(summary: Summary) -> dict[str, dict[str, Any]]:
    new = {each.case_id for each in summary.changes.get(NEW_FAILURE, [])}
    wrong = summary.table[summary.table["status"].isin([*FAILING, "xfailed"])]
    rows = zip(*(wrong[name].tolist() for name in ("case_id", "status", "detail", "replay", "evidence")), strict=True)
    details, new_first = {}, sorted(rows, key=lambda row: (row[0] not in new, row[1] == "xfailed"))
    for case_id, _, diagnosis, replay, evidence in new_first[:_MOST_DETAILED]:
        found = json.loads(evidence or "{}")
        found["source"] = found.get("source", "")[:_LONGEST_DETAIL]
        details[case_id] = found | {"diagnosis": diagnosis[:_LONGEST_DETAIL], "replay": replay}
    return details


def _budget_map(table: pd.DataFrame) -> dict[str, Any]:
    """Returns, by operator and dtype, how many cases failed, how many ran, and the most budget that a pass used."""
    cells: dict[str, dict[str, list[Any]]] = {}
    columns = (table[name].tolist() for name in ("op", "dtype", "status", "budget_used"))
    for operator, dtype, status, used in zip(*columns, strict=True):
        cell = cells.setdefault(operator, {}).setdefault(dtype or "none", [0, 0, None])
        cell[0] += status in FAILING
        cell[1] += status not in UNDECIDED
        if status == "passed" and not math.isnan(used):
            cell[2] = max(cell[2] or 0.0, min(used, 9.99))
    present = {dtype for row in cells.values() for dtype in row}
    types = [*(dtype for dtype in _TYPE_ORDER if dtype in present), *sorted(present - set(_TYPE_ORDER))]
    rows = sorted(cells.items(), key=lambda item: (not any(cell[0] for cell in item[1].values()), item[0]))
    return {"types": types, "rows": rows}


@dataclass(frozen=True)
class _Chart:
    """A line chart of runs. `lines` has each line's name, CSS class and points. `marks` are toolchain changes."""

    title: str
    top: str
    lines: list[tuple[str, str, list[tuple[float, float, str]]]]
    marks: list[tuple[float, str]]
    first: str
    last: str


def _trends(summary: Summary) -> list[_Chart]:
    history = [(each.run, each.summary) for each in summary.earlier]
    history += [] if summary.run.unfinished else [(summary.run, summary_of(summary.table))]
    if len(history) < 2:
        return []
    runs, figures = [run for run, _ in history], [each for _, each in history]

    def count(*statuses: str) -> list[float]:
        return [sum(each["counts"].get(status, 0) for status in statuses) for each in figures]

    used = {name: [each[f"{name}_used"] for each in figures] for name in ("most", "mean")}
    return [
        _chart("Cases that failed", "{:,.0f}", runs, [("failed", "bad", count(*FAILING))]),
        _chart("Cases", "{:,.0f}", runs, [("passed", "good", count("passed")), ("not run", "warn", count(*UNDECIDED))]),
        _chart("Budget used", "{:.0%}", runs, [("most", "warn", used["most"]), ("mean", "plain", used["mean"])]),
    ]


def _chart(title: str, form: str, runs: Sequence[Run], series: Sequence[tuple[str, str, list[float]]]) -> _Chart:
    """Returns a chart of the series over the runs. Its coordinates are percentages of the width and the height."""
    top = max((value for _, _, values in series for value in values if math.isfinite(value)), default=0) or 1
    places = [round(100 * at / (len(runs) - 1), 2) for at in range(len(runs))]
    lines = []
    for name, colour, values in series:
        points = [
            (x, round(100 - 100 * value / top, 2), f"{run.id}: {name} {form.format(value)}")
            for x, value, run in zip(places, values, runs, strict=True)
            if math.isfinite(value)
        ]
        lines.append((name, colour, points))
    changes = [version_changes(before, after) for before, after in pairwise(runs)]
    marks = [
        (x, f"{run.started:%Y-%m-%d}: {', '.join(each)}")
        for x, each, run in zip(places[1:], changes, runs[1:], strict=True)
        if each
    ]
    return _Chart(title, form.format(top), lines, marks, *(f"{run.started:%Y-%m-%d}" for run in (runs[0], runs[-1])))
