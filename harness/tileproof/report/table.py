"""A run's results as a pandas table, and its files."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING

from tileproof.run.result import Platform, Result
from tileproof.run.settings import Settings

if TYPE_CHECKING:
    import pandas as pd

SCHEMA_VERSION = 1
_VERSIONED = ("tileproof", "python", "numpy", "torch", "torch_npu", "pypto", "cann")


@dataclass(frozen=True)
class Run:
    id: str
    platform: Platform
    settings: Settings
    started: datetime


def results_table(run: Run, results: Sequence[Result]) -> "pd.DataFrame":
    import pandas as pd

    from tileproof.verdict.measure import METRICS

    def text(name: str) -> list[str]:
        return [getattr(result, name) for result in results]

    def figures(name: str, kind: str) -> "pd.Series[float]":
        return pd.Series([result.metrics.get(name) for result in results], dtype=kind)

    platform = run.platform
    standards = dict.fromkeys(name for result in results for name in result.standards)
    return pd.DataFrame(
        {
            **{name: text(name) for name in ("case_id", "op", "dtype")},
            "backend": platform.backend,
            **{name: text(name) for name in ("status", "reason")},
            **{name: figures(name, "Int64") for name in ("elements", "wrong_elements")},
            **{name: figures(name, "float64") for name in METRICS},
            **{name: text(name) for name in ("cause", "accepted")},
            "standard": run.settings.standard or "tileproof",
            **{
                f"passes_{name}": pd.Series([r.standards.get(name) for r in results], dtype="boolean")
                for name in standards
            },
            **{name: text(name) for name in ("seconds", "golden", "source", "detail", "recipe")},
            "device": platform.device,
            "soc": platform.soc,
            "run_id": run.id,
            "started": pd.Timestamp(run.started),
            "seed": run.settings.drawing.seed,
            **{f"{name}_version": platform.versions.get(name, "") for name in _VERSIONED},
            "schema_version": SCHEMA_VERSION,
        }
    )


def write_report(run: Run, results: Sequence[Result]) -> Path:
    """Writes `results.csv` and `results.parquet` in a new folder, which appears only when both are whole."""
    table, folder = results_table(run, results), run.settings.report / run.id
    unfinished = folder.with_name(f".{run.id}.partial")
    unfinished.mkdir(parents=True)
    table.to_parquet(unfinished / "results.parquet", index=False)
    for name in ("case_id", "op", "reason", "source", "detail"):
        # A spreadsheet would run such a cell as a formula.
        table[name] = table[name].str.replace(r"^([=+\-@\t\r])", r"'\1", regex=True)
    table.to_csv(unfinished / "results.csv", index=False)
    return unfinished.rename(folder)
