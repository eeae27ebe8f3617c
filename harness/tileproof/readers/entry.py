"""The entries that readers return. Each records its origin, so that another process can read it again."""

from __future__ import annotations

import os
import shlex
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from tileproof.errors import BadInput
from tileproof.settings import CASE_OPTIONS, KERNELS, CaseOptions, command_line, kernel_from
from tileproof.spec.case import Case
from tileproof.spec.loading import find_spec, specs_in_file
from tileproof.spec.spec import Spec

STRESS = "stress"  # This is the source of a stress case.


@dataclass(frozen=True)
class Origin:
    """A source of test cases (an installed operator, a spec in a file, a table or a model), with its case options."""

    operator: str | None = None
    file: Path | None = None
    options: CaseOptions = field(default_factory=CaseOptions)
    given: Spec | None = None  # A spec that exists only in this process.

    @property
    def arguments(self) -> str:
        return " ".join([shlex.quote(str(self.file or self.operator)), *command_line(self.options)])

    def to_json(self, beside: Path) -> dict[str, Any]:
        """Returns a JSON record with paths relative to the folder `beside`, so that the project can be moved."""
        options = asdict(self.options)
        options |= {name: kernel_from(options[name], lambda file: os.path.relpath(file, beside)) for name in KERNELS}
        file = self.file and os.path.relpath(self.file, beside)
        return {"operator": self.operator, "file": file, "drawing": options}

    @classmethod
    def from_json(cls, record: dict[str, Any], beside: Path) -> Origin:
        stored = {name: value for name, value in record["drawing"].items() if name in CASE_OPTIONS}
        options: dict[str, Any] = {name: tuple(v) if isinstance(v, list) else v for name, v in stored.items()}
        options |= {
            name: kernel_from(options.get(name), lambda file: os.path.normpath(beside / file)) for name in KERNELS
        }
        file = record["file"] and Path(os.path.normpath(beside / record["file"]))
        return cls(record["operator"], file, CaseOptions(**options))

    def spec(self) -> Spec:
        if self.file is None:
            return self.given or find_spec(self.operator or "")
        for spec in specs_in_file(self.file):
            if spec.title == self.operator:
                return spec
        raise BadInput(f"{self.file} has no spec named {self.operator}")


@dataclass(frozen=True)
class Entry:
    """One item of a run: a test case, or a table row or model node that gives none, with a `status` and `reason`."""

    source: str  # Where it was read from, such as `Add.csv:7`.
    label: str  # The name of its row or node.
    operator: str
    case: Case | None = None
    status: str = ""  # Without a case: error, unsupported or skipped.
    reason: str = ""
    remark: str = ""  # A note for the user, which does not stop the case from running.
    check: Callable[[], None] | None = None  # Raises BadInput if the file's expected outputs contradict the reference.
    smoke: bool = False
    launches: int = 1  # Where kernels can race, it is launched this often.
    copies: int = 1  # Its rows are repeated this often, to make a huge tensor with a small golden.
    round: int = 0  # Entries of a later round run later.
    origin: Origin = field(default_factory=Origin)

    @property
    def id(self) -> str:
        return self.case.id if self.case else f"{self.operator}-{self.label}"

    @property
    def valid_case(self) -> Case:
        assert self.case is not None
        return self.case

    @property
    def working_bytes(self) -> int:
        """Returns an estimate of the case's peak memory, with fp64 copies if the reference can't run in blocks."""
        call = self.valid_case.call
        if self.copies > 1:  # The harness holds two copies of each tensor, and the kernel may make temporary ones.
            return 3 * self.copies * sum(x.size * x.dtype.size for x in (*call.inputs, *call.outputs))
        in_blocks = call.spec.batch_axes and call.spec.batch_axes(*call.operands, **call.attributes)
        return sum(x.size * (4 * x.dtype.size + (0 if in_blocks else 32)) for x in (*call.inputs, *call.outputs))

    def why_not_run(self, max_elements: int) -> tuple[str, str] | None:
        """Returns a status and a reason if the entry has no case or its case is too large, and otherwise None."""
        if self.case is None:
            return self.status or "error", self.reason
        if (size := self.case.largest_tensor) > max_elements:
            return "skipped", f"over --max-elements ({max_elements:,}): its largest tensor has {size:,} elements"
        return None
