"""The results that a run records, and the exit code that follows from them."""

import os
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import NamedTuple

STATUSES = ("passed", "failed", "error", "crashed", "timeout", "inconclusive", "unsupported", "skipped", "xfailed")
FAILING = ("failed", "error", "crashed", "timeout")
UNDECIDED = ("inconclusive", "unsupported", "skipped")
RANDOM = "random"  # This is the `source` of a random case, which only one run generates.


@dataclass(frozen=True)
class Result:
    """The result of one case.

    `reason` is a one-line summary, and `detail` is the full text. `golden` says whether the expected output was
    "stored", "computed" or "unusable".
    """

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
    required: bool = False  # The user wrote or named its operator, so the run fails if no case tests that.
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
    """The back end, device and library versions on which kernels ran."""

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
    """Returns the text with backslash escapes for what UTF-8 can't encode, such as raw bytes in a file's name."""
    return text.encode(errors="backslashreplace").decode()


def new_run_id() -> str:
    return f"{datetime.now(UTC):%Y%m%d-%H%M%S}-{os.urandom(3).hex()}"


def tally(counts: Counter[str]) -> str:
    return ", ".join(f"{counts[status]} {status}" for status in STATUSES if counts[status] or status in STATUSES[:2])


class Outcome(NamedTuple):
    """The fields of a result that show whether its operator was really tested."""

    op: str
    kernel: str
    status: str
    required: bool
    is_empty: bool

    @property
    def subject(self) -> str:
        return f"{self.op}.{self.kernel}" if self.kernel else self.op


def unproven_operators(outcomes: Iterable[Outcome]) -> list[str]:
    """Returns the operators that needed a pass or a failure, but got none. A pass on an empty output doesn't count.

    An operator needs one if it is marked as required, or if it has an inconclusive case.
    """
    counted = [each for each in dict.fromkeys(outcomes) if not (each.is_empty and each.status == "passed")]
    decided = {each.subject for each in counted if each.status not in UNDECIDED}
    wanted = (each.subject for each in counted if each.required or each.status == "inconclusive")
    return [name for name in dict.fromkeys(wanted) if name not in decided]


def exit_code(results: Iterable[Result], is_a_shard: bool = False) -> int:
    """Returns 1 if a case failed, 2 if no case ran, 1 if an operator that needed a verdict got none, and else 0.

    A shard skips the check of operators, because another shard may hold their other cases.
    """
    outcomes = {Outcome(r.op, r.kernel, r.status, r.required, r.metrics.get("elements") == 0) for r in results}
    statuses = {each.status for each in outcomes}
    if statuses.intersection(FAILING):
        return 1
    if not statuses - {"unsupported", "skipped"}:
        return 2
    return int(bool(unproven_operators(outcomes)) and not is_a_shard)
