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
    kernel: str = ""  # The name of the user's kernel, if one ran.
    files: dict[str, str] = field(default_factory=dict)  # Checksums of what its worker has newly loaded, for --resume.

    def __post_init__(self) -> None:
        for name in ("case_id", "op", "reason", "detail", "source"):
            if not (text := getattr(self, name)).isascii():
                object.__setattr__(self, name, printable(text))


@dataclass(frozen=True)
class LastResult:
    """A worker's answer when it should be replaced."""

    result: Result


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


def printable(text: str) -> str:
    """Returns the text with escapes for the bytes of a file's name that are not UTF-8."""
    return text.encode(errors="backslashreplace").decode()


def new_run_id() -> str:
    return f"{datetime.now(UTC):%Y%m%d-%H%M%S}-{os.urandom(3).hex()}"


def tally(counts: Counter[str]) -> str:
    return ", ".join(f"{counts[status]} {status}" for status in STATUSES if counts[status] or status in STATUSES[:2])


def unproven_operators(rows: Iterable[tuple[str, str, str, bool]]) -> list[str]:
    """Returns the operators with only inconclusive cases, and the user's kernels that no case tried.

    Each row is an operator, the name of the user's kernel if it has one, a status, and whether its outputs are empty.
    """
    named = dict.fromkeys(
        (f"{op}.{kernel}" if kernel else op, bool(kernel), status)
        for op, kernel, status, is_empty in rows
        if not (is_empty and status == "passed")
    )
    decided = {name for name, _, status in named if status not in UNDECIDED}
    tried = (name for name, is_own, status in named if status == "inconclusive" or (is_own and status == "unsupported"))
    return [name for name in dict.fromkeys(tried) if name not in decided]


def exit_code(results: Iterable[Result], is_a_shard: bool = False) -> int:
    """A shard may hold only the undecided cases of an operator, so that is left to the merged run."""
    rows = {(result.op, result.kernel, result.status, result.metrics.get("elements") == 0) for result in results}
    statuses = {status for _, _, status, _ in rows}
    if statuses.intersection(WENT_WRONG):
        return 1
    if not statuses - {"unsupported", "skipped"}:
        return 2
    return int(bool(unproven_operators(rows)) and not is_a_shard)
