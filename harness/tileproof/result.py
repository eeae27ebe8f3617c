"""What a run records."""

import os
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import NamedTuple

STATUSES = ("passed", "failed", "error", "crashed", "timeout", "inconclusive", "unsupported", "skipped", "xfailed")
FAILING = ("failed", "error", "crashed", "timeout")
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
    replay: str = ""  # The command that runs a failed case again.
    device: str = ""
    evidence: str = ""  # JSON: a failure's picture and its kernel's source
    kernel: str = ""  # The name of the user's kernel, if one ran.
    required: bool = False  # Its operator is the user's or was named, so the run fails if no case tries it.
    files: dict[str, str] = field(default_factory=dict)  # Checksums of what its worker has newly loaded, for --resume.

    def __post_init__(self) -> None:
        for name in ("case_id", "op", "reason", "detail", "source", "replay"):
            if not (text := getattr(self, name)).isascii():
                object.__setattr__(self, name, printable(text))

    @property
    def account(self) -> str:
        """Returns the detail, followed by the replay command if there is one."""
        return with_replay(self.detail, self.replay)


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


def with_replay(detail: str, replay: str) -> str:
    return f"{detail.rstrip()}\nreplay: {replay}" if replay else detail.rstrip()


def printable(text: str) -> str:
    """Returns the text with escapes for the bytes of a file's name that are not UTF-8."""
    return text.encode(errors="backslashreplace").decode()


def new_run_id() -> str:
    return f"{datetime.now(UTC):%Y%m%d-%H%M%S}-{os.urandom(3).hex()}"


def tally(counts: Counter[str]) -> str:
    return ", ".join(f"{counts[status]} {status}" for status in STATUSES if counts[status] or status in STATUSES[:2])


class Outcome(NamedTuple):
    """What a result says about whether its operator was tried."""

    op: str
    kernel: str
    status: str
    required: bool
    is_empty: bool

    @property
    def subject(self) -> str:
        return f"{self.op}.{self.kernel}" if self.kernel else self.op


def unproven_operators(outcomes: Iterable[Outcome]) -> list[str]:
    """Returns those that are required or have an inconclusive case, and have no decided case that is not empty."""
    counted = [each for each in dict.fromkeys(outcomes) if not (each.is_empty and each.status == "passed")]
    decided = {each.subject for each in counted if each.status not in UNDECIDED}
    wanted = (each.subject for each in counted if each.required or each.status == "inconclusive")
    return [name for name in dict.fromkeys(wanted) if name not in decided]


def exit_code(results: Iterable[Result], is_a_shard: bool = False) -> int:
    """A shard may hold only the undecided cases of an operator, so that is left to the merged run."""
    outcomes = {Outcome(r.op, r.kernel, r.status, r.required, r.metrics.get("elements") == 0) for r in results}
    statuses = {each.status for each in outcomes}
    if statuses.intersection(FAILING):
        return 1
    if not statuses - {"unsupported", "skipped"}:
        return 2
    return int(bool(unproven_operators(outcomes)) and not is_a_shard)
