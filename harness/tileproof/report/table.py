"""A run's results as a pandas table, and its files."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING

from tileproof.run.result import Platform, Result

if TYPE_CHECKING:
    import pandas as pd

SCHEMA_VERSION = 1
_VERSIONED = ("tileproof", "python", "numpy", "torch", "torch_npu", "pypto", "cann")


@dataclass(frozen=True)
class Run:
    platform: Platform
    seed: int
    started: datetime
    suffix: str = field(default_factory=lambda: secrets.token_hex(3))

    @property
    def id(self) -> str:
        return f"{self.started.astimezone(UTC):%Y%m%d-%H%M%S}-{self.suffix}"


def results_table(run: Run, results: Sequence[Result]) -> "pd.DataFrame":
    import pandas as pd

    from tileproof.verdict.measure import METRICS

    def text(name: str) -> list[str]:
        return [getattr(result, name) for result in results]

    def figures(name: str, kind: str) -> "pd.Series[float]":
        return pd.Series([result.metrics.get(name) for result in results], dtype=kind)

    platform = run.platform
    return pd.DataFrame(
        {
            **{name: text(name) for name in ("case_id", "op", "dtype")},
            "backend": platform.backend,
            **{name: text(name) for name in ("status", "reason")},
            **{name: figures(name, "Int64") for name in ("elements", "wrong_elements")},
            **{name: figures(name, "float64") for name in METRICS},
            **{name: text(name) for name in ("seconds", "golden", "source", "detail")},
            "device": platform.device,
            "soc": platform.soc,
            "run_id": run.id,
            "started": pd.Timestamp(run.started),
            "seed": run.seed,
            **{f"{name}_version": platform.versions.get(name, "") for name in _VERSIONED},
            "schema_version": SCHEMA_VERSION,
        }
    )


def write_report(root: Path, run: Run, results: Sequence[Result]) -> Path:
    """Writes `results.csv` and `results.parquet` in a new folder, which appears only when both are whole."""
    table, folder = results_table(run, results), root / run.id
    unfinished = folder.with_name(f".{run.id}.partial")
    unfinished.mkdir(parents=True)
    table.to_parquet(unfinished / "results.parquet", index=False)
    for name in ("case_id", "op", "reason", "source", "detail"):
        # A spreadsheet would run such a cell as a formula.
        table[name] = table[name].str.replace(r"^([=+\-@\t\r])", r"'\1", regex=True)
    table.to_csv(unfinished / "results.csv", index=False)
    return unfinished.rename(folder)
