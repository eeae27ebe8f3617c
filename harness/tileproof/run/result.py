"""What a run records."""

import os
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import UTC, datetime

STATUSES = ("passed", "failed", "error", "crashed", "timeout", "inconclusive", "unsupported", "skipped", "xfailed")
WENT_WRONG = ("failed", "error", "crashed", "timeout")
UNDECIDED = ("inconclusive", "unsupported", "skipped")
RANDOM = "random"  # the source of a case that only one run draws


@dataclass(frozen=True)
class Result:
    """`reason` is one line, and `detail` the whole account. `golden` says whether it was stored or computed."""

    case_id: str
    op: str
    dtype: str
    status: str
    reason: str = ""
    detail: str = ""
    source: str = ""
    golden: str = ""
    seconds: float = 0.0
    metrics: dict[str, float] = field(default_factory=dict)
    cause: str = ""
    accepted: str = ""
    standards: dict[str, bool | None] = field(default_factory=dict)
    recipe: str = ""  # JSON: what `tileproof replay` needs to run the case again
    device: str = ""
    evidence: str = ""  # JSON: a failure's picture and its kernel's source


@dataclass(frozen=True)
class Platform:
    """Where kernels ran."""

    backend: str
    device: str
    soc: str
    description: str
    versions: dict[str, str]
    criteria: str = ""

    def __str__(self) -> str:
        return f"back end {self.backend}: {self.description}{self.criteria}"


def new_run_id() -> str:
    return f"{datetime.now(UTC):%Y%m%d-%H%M%S}-{os.urandom(3).hex()}"


def tally(counts: Counter[str]) -> str:
    return ", ".join(f"{counts[status]} {status}" for status in STATUSES if counts[status] or status in STATUSES[:2])


def unproven_operators(rows: Iterable[tuple[str, str]]) -> list[str]:
    """Returns the operators whose cases ran and were all inconclusive. Each row is an operator and a status."""
    pairs = dict.fromkeys(rows)
    decided = {operator for operator, status in pairs if status not in UNDECIDED}
    return [operator for operator, status in pairs if status == "inconclusive" and operator not in decided]


def exit_code(results: Iterable[Result]) -> int:
    rows = {(result.op, result.status) for result in results}
    statuses = {status for _, status in rows}
    return (
        1
        if statuses.intersection(WENT_WRONG) or unproven_operators(rows)
        else 0
        if statuses.difference(UNDECIDED)
        else 2
    )
