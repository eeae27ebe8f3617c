"""The files that a worker's results depend on, so that `--resume` can tell when one has changed."""

import os
import sys
import sysconfig
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from tileproof.files import checksum_of

# These large packages get no checksums. A run either records their versions, or does not depend on them.
_TOOLCHAIN = ("numpy", "torch", "torch_npu", "pypto", "numba", "llvmlite", "nvidia", "triton", "pydantic", "onnx")
_SYSTEM = ("/proc/", "/sys/", "/dev/", "/run/", "/etc/", "/lib/", "/lib64/", "/usr/lib/", "/usr/lib64/", "/usr/share/")


class LoadedFiles:
    """A watcher of the modules, libraries and data files that this process loads. It ignores files that it writes."""

    def __init__(self, ignored: Path) -> None:
        self._here = Path.cwd()
        cann = os.environ.get("ASCEND_HOME_PATH")
        folders = (ignored, tempfile.gettempdir(), sysconfig.get_path("stdlib"), cann)
        self._ignored = (*_SYSTEM, *(f"{Path(folder).resolve()}/" for folder in folders if folder))
        self._seen: set[str] = set()
        self._opened: list[str] = []
        self._state: object = None
        sys.addaudithook(self._hear)

    def new(self, source: object) -> dict[str, str]:
        """Returns the checksum of each file loaded since the last call. A new `source` causes a scan for libraries."""
        paths, self._opened = self._opened, []
        if (state := (len(sys.modules), source)) != self._state:
            self._state = state
            modules = (vars(each).get("__file__") for each in list(sys.modules.values()) if hasattr(each, "__dict__"))
            paths += [file for file in modules if isinstance(file, str)]
            with suppress(OSError):
                lines = os.fsdecode(Path("/proc/self/maps").read_bytes()).splitlines()
                paths += [line[line.index("/") :] for line in lines if " r-xp " in line and "/" in line]
        fresh = set(paths) - self._seen
        self._seen |= fresh
        names = (self._name(Path(path)) for path in fresh if self._counts(path))
        return {name: checksum for name in names if (checksum := checksum_of(name))}

    def _hear(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event in ("open", "ctypes.dlopen") and isinstance(arguments[0], str | bytes | os.PathLike):
            path = os.path.abspath(os.fsdecode(arguments[0]))  # noqa: PTH100, since it must not follow links
            if event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR):
                self._seen.add(path)
            elif path not in self._seen:
                self._opened.append(path)

    def _counts(self, path: str) -> bool:
        package = path.rpartition("-packages/")[2].partition("/")[0] if "-packages/" in path else None
        if "/__pycache__/" in path or "/.cache/tileproof/" in path:
            return False
        if package is not None:
            return package.removesuffix(".libs") not in _TOOLCHAIN and not package.endswith(".dist-info")
        return not path.startswith(self._ignored) or "/vendors/" in path  # CANN keeps a user's operators there.

    def _name(self, path: Path) -> str:
        """Returns the path relative to the project's folder if it lies there, so that the project can be moved."""
        return str(path.relative_to(self._here) if path.is_relative_to(self._here) else path)
