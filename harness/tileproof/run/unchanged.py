"""Telling that `golden regen` has nothing to do, without drawing a case or reading a golden.

A regen that leaves every golden sound notes the state of all that decides them in the user's cache. Any write to
a file changes its ctime, so only a fault of the disk itself goes unseen; every run, and `golden check`, still
verifies checksums.
"""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import platformdirs
import xxhash

from tileproof.files import replacing
from tileproof.golden.fingerprint import fingerprint
from tileproof.importers.targets import is_model
from tileproof.run.entries import Origin
from tileproof.run.settings import Settings


class LastRegen:
    """Make it before the cases are drawn, so that the same modules are loaded each time."""

    def __init__(self, settings: Settings, origins: Sequence[Origin]) -> None:
        self._store = settings.golden
        asked = repr((settings.golden.resolve(), settings.drawing, settings.keyword, settings.max_elements, origins))
        self._note = platformdirs.user_cache_path("tileproof") / "regen" / xxhash.xxh3_64_hexdigest(asked.encode())
        modules = [vars(module).get("__file__") for module in list(sys.modules.values()) if hasattr(module, "__dict__")]
        files = [*filter(None, modules), *Path(__file__).parents[1].rglob("*.py"), *(o.file for o in origins if o.file)]
        # A user's spec may have read its constants from anywhere, and a model's weights may lie in other files.
        own = [origin.spec() for origin in origins if origin.file and origin.operator]
        self._code = "".join(_stamps(sorted(set(map(str, files)))))
        self._code += fingerprint([(s.reference, s.budget, s.valid, s.samples, s.operands, s.output) for s in own])
        self._can_tell = not any(origin.file and is_model(origin.file) for origin in origins)

    def words_if_unchanged(self) -> str | None:
        """What a regen with nothing to do prints."""
        with suppress(OSError):
            state, _, words = self._note.read_text(encoding="utf-8").partition("\n")
            if self._can_tell and state == self._state():
                return words
        return None

    def note(self, words: str) -> None:
        with suppress(OSError):  # a home that can't be written costs only time
            self._note.parent.mkdir(parents=True, exist_ok=True)
            with replacing(self._note) as file:
                file.write(f"{self._state()}\n{words}".encode())

    def _state(self) -> str:
        folders = sorted(each.path for each in os.scandir(self._store) if each.is_dir())
        files = [each.path for folder in folders for each in os.scandir(folder)]
        return xxhash.xxh3_128_hexdigest(os.fsencode(self._code + "".join(_stamps(sorted(files)))))


def _stamps(files: Sequence[str]) -> Iterator[str]:
    for file in files:
        with suppress(OSError):
            found = os.stat(file)  # noqa: PTH116, since a Path for each of 60,000 files would double the time
            yield f"{file} {found.st_size} {found.st_mtime_ns} {found.st_ctime_ns}\n"
