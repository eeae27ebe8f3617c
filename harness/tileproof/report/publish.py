"""Writing a run's files."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from tileproof.files import replacing
from tileproof.report.exports import write_csv, write_junit, write_markdown, write_workbook
from tileproof.report.journal import JOURNAL
from tileproof.report.page import write_page
from tileproof.report.record import Run
from tileproof.report.summary import Summary, summarise
from tileproof.report.table import PARQUET, results_table, write_parquet
from tileproof.result import Result

PAGE = "report.html"


def conclude(run: Run, results: Sequence[Result], root: Path, baseline: str | None = None) -> Summary:
    """Writes the run's report files, and returns its summary.

    Only a finished run gets a Parquet file. The journal is deleted after that file is written, so no result is lost.
    """
    if run.option("shard"):
        loaded = (pair for result in results for pair in result.files.items())
        run = replace(run, files={file: checksum for file, checksum in loaded if not Path(file).is_absolute()})
    folder, summary = root / run.id, summarise(run, results_table(run, results), root, baseline)
    publish(summary, folder)
    if not run.unfinished:
        with replacing(folder / "results.csv") as file:
            write_csv(file, summary)
        with replacing(folder / PARQUET, durable=True) as file:
            write_parquet(file, run, summary.table)
        (folder / JOURNAL).unlink(missing_ok=True)
    return summary


def publish(summary: Summary, folder: Path, workbook: bool = False) -> None:
    writers = {PAGE: write_page, "summary.md": write_markdown, "junit.xml": write_junit}
    folder.mkdir(parents=True, exist_ok=True)
    for name, write in (writers | {"results.xlsx": write_workbook} if workbook else writers).items():
        with replacing(folder / name) as file:
            write(file, summary)
