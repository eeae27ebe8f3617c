"""The runs in a report folder."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from tileproof.errors import BadInput
from tileproof.report.journal import JOURNAL, read_header, read_results
from tileproof.report.record import Run, check_version
from tileproof.report.table import METADATA_KEY, PARQUET, completed, results_table, run_of, summary_of
from tileproof.run.result import WENT_WRONG
from tileproof.run.settings import load_settings


@dataclass(frozen=True)
class Stored:
    """A run on disk. Only a finished one has a summary."""

    folder: Path
    run: Run
    summary: dict[str, Any]

    def table(self, columns: Sequence[str] | None = None) -> pd.DataFrame:
        if self.run.unfinished:
            return results_table(self.run, read_results(self.folder / JOURNAL))
        with _reading(self.folder / PARQUET):
            table: pd.DataFrame = pq.ParquetFile(self.folder / PARQUET).read(columns).to_pandas()
        return table if columns else completed(table)


def open_run(folder: Path) -> Stored:
    if not (folder / PARQUET).exists():
        with _reading(folder / JOURNAL):
            return Stored(folder, read_header(folder / JOURNAL), {})
    with _reading(folder / PARQUET):
        file = pq.ParquetFile(folder / PARQUET)
        if ours := (file.metadata.metadata or {}).get(METADATA_KEY):
            record = json.loads(ours)
            return Stored(folder, Run.from_json(record["run"]), record["summary"])
        table = file.read().to_pandas()
        check_version(table["schema_version"].max())
        return Stored(folder, run_of(table), summary_of(table))


def is_run(folder: Path) -> bool:
    return not folder.name.startswith(".") and ((folder / PARQUET).is_file() or (folder / JOURNAL).is_file())


def stored_runs(root: Path, most: int | None = None, unreadable: list[str] | None = None) -> list[Stored]:
    """Oldest first. With `unreadable`, a damaged run is noted there and left out; else it is an error."""
    runs = []
    for folder in sorted(filter(is_run, root.glob("*")), reverse=True)[:most]:
        try:
            runs.append(open_run(folder))
        except BadInput as error:
            if unreadable is None:
                raise
            unreadable.append(f"left out of the history: {error}")
    return sorted(runs, key=lambda each: (each.run.started, each.run.id))


def find_run(root: Path, name: str) -> Stored:
    """By its id, or its folder."""
    for folder in (root / name, Path(name)):
        if is_run(folder.absolute()):
            return open_run(folder)
    raise BadInput(f"there is no run {name} in {root}")


def load_results(report: str | os.PathLike[str] | None = None) -> pd.DataFrame:
    """One row for each case of each run, oldest first. `finished` is false in the rows of a run that was cut short."""
    root = load_settings({}).report if report is None else Path(report)
    runs = [open_run(root)] if is_run(root.absolute()) else stored_runs(root)
    if not runs:
        raise BadInput(f"there is no run in {root}")
    tables = [each.table().assign(finished=not each.run.unfinished) for each in runs]
    return pd.concat([table for table in tables if len(table)] or tables, ignore_index=True)


def find_result(root: Path, case_id: str, run: str | None) -> dict[str, Any] | None:
    """The case's row in the run named; else in the newest run in which it went wrong, or failing that, ran."""
    newest = None
    for stored in [find_run(root, run)] if run else stored_runs(root, unreadable=[])[::-1]:
        table = stored.table(("case_id", "status", "backend", "run_id", "recipe"))
        for row in table[table["case_id"] == case_id].to_dict("records"):
            found = {str(name): value for name, value in row.items()}
            if found["status"] in WENT_WRONG:
                return found
            newest = newest or found
    if run is not None and newest is None:
        raise BadInput(f"the run {run} has no case {case_id}")
    return newest


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (ValueError, LookupError, TypeError, OSError, pa.ArrowException) as error:
        raise BadInput(f"{path}: can't be read ({error})") from None
