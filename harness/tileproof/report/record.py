"""The record of a run: everything about it except its results."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field, fields
from datetime import UTC, datetime
from typing import Any

from tileproof.errors import BadInput
from tileproof.result import Platform
from tileproof.settings import CASE_OPTIONS

SCHEMA_VERSION = 1
# The options that decide which cases a run has. Seeds change only their data, or the random ones.
SELECTING = ("targets", "keyword", "pytest", "shard", "last_failed", *(n for n in CASE_OPTIONS if "seed" not in n))


@dataclass(frozen=True)
class Run:
    """The record of one run, without its results.

    `options` has the options that differ from the defaults, or is None if they were not recorded. `digest` is a hash of
    the cases of all shards and of their files. `only` lists the cases of a `--last-failed` run. `unfinished` says why
    some cases have no result.
    """

    id: str
    started: datetime
    platform: Platform
    options: dict[str, Any] | None = None
    planned: int = 0
    digest: str = ""
    only: list[str] | None = None
    notes: tuple[str, ...] = ()
    unfinished: str = ""
    files: dict[str, str] = field(default_factory=dict)  # For a shard, checksums of the project's files that it loaded.

    @property
    def where(self) -> tuple[str, str, str]:
        """Returns the back end, SoC and kind of device. Two runs are comparable only if these are equal."""
        return self.platform.backend, self.platform.soc, self.platform.device.partition(":")[0]

    @property
    def hours_old(self) -> float:
        return (datetime.now(UTC) - self.started).total_seconds() / 3600

    def option(self, name: str, default: Any = None) -> Any:
        return (self.options or {}).get(name, default)

    def selects_as(self, other: Run) -> bool:
        known = self.options is not None and other.options is not None
        return known and all(self.option(name) == other.option(name) for name in SELECTING)

    def to_json(self) -> dict[str, Any]:
        return asdict(self) | {"started": self.started.isoformat(), "schema_version": SCHEMA_VERSION}

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> Run:
        check_version(record["schema_version"])
        known = {each.name: record[each.name] for each in fields(cls) if each.name in record}
        known["started"] = datetime.fromisoformat(record["started"])
        known["platform"] = Platform(**record["platform"])
        known["notes"] = tuple(record["notes"])
        return cls(**known)


def check_version(version: int) -> None:
    if version > SCHEMA_VERSION:
        raise BadInput(f"its schema version is {version}, which needs a newer tileproof")
