"""The `--known-failures` file, which marks cases as expected to fail without a change to their specs."""

import os
import tomllib
from dataclasses import dataclass, fields, replace
from fnmatch import fnmatchcase
from pathlib import Path

from tileproof.errors import BadInput
from tileproof.files import checksum_of
from tileproof.result import Platform


@dataclass(frozen=True)
class KnownFailure:
    """A case that is expected to fail. If `flaky` is set, it may also pass."""

    case: str
    reason: str
    backend: str = "*"
    soc: str = "*"
    flaky: bool = False
    file: tuple[str, str] = ("", "")  # The path of its file, and the checksum that it had when it was read.

    def covers(self, case_id: str, platform: Platform) -> bool:
        pairs = ((case_id, self.case), (platform.backend, self.backend), (platform.soc, self.soc))
        return all(fnmatchcase(text.lower(), pattern.lower()) for text, pattern in pairs)


def read_known_failures(path: Path | None) -> list[KnownFailure]:
    if path is None:
        return []
    try:
        tables = {key.lower(): value for key, value in tomllib.loads(path.read_text(encoding="utf-8-sig")).items()}
    except UnicodeDecodeError:
        raise BadInput(f"{path}: is not UTF-8 text") from None
    except (OSError, ValueError) as error:
        raise BadInput(f"{path}: {getattr(error, 'strerror', error)}") from None
    entries = tables.pop("failure", [])
    if tables or not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise BadInput(f"{path}: may hold only [[failure]] tables")
    file = os.path.relpath(path), checksum_of(path) or ""
    return [replace(_checked(entry, f"{path}, failure {number}"), file=file) for number, entry in enumerate(entries, 1)]


def _checked(entry: dict[str, object], where: str) -> KnownFailure:
    from tileproof.backends.choose import BACKENDS  # It loads numpy, which would delay the forker's start.

    names = [each.name for each in fields(KnownFailure) if each.name != "file"]
    given = {key.lower(): value.strip() if isinstance(value, str) else value for key, value in entry.items()}
    for key, value in given.items():
        if key not in names:
            raise BadInput(f"{where}: {key!r} is not a valid key; the keys are {', '.join(names)}")
        if not isinstance(value, bool if key == "flaky" else str):
            raise BadInput(f"{where}: {key} must be {'true or false' if key == 'flaky' else 'text in quotes'}")
    for key in ("case", "reason"):
        if not given.get(key):
            raise BadInput(f"{where}: needs a {key}")
    known = KnownFailure(**given)  # type: ignore[arg-type]
    if not any(fnmatchcase(name, known.backend.lower()) for name in BACKENDS):
        raise BadInput(f"{where}: backend is {known.backend!r}, but must match one of {', '.join(BACKENDS)}")
    return known
