"""What every importer gives."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from tileproof.spec.case import Case


@dataclass(frozen=True)
class Imported:
    """The case of a table's row or a model's node, or else why it has none.

    `source` is its place, such as `Add.csv:7`. `remark` is something odd in one that still runs. `check` runs
    before the kernel, and raises BadInput if the file's own expected outputs contradict the reference.
    """

    source: str
    label: str
    operator: str
    case: Case | None = None
    status: Literal["error", "unsupported", "skipped"] | None = None
    reason: str = ""
    remark: str = ""
    check: Callable[[], None] | None = None
