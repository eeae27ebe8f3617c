"""Keeping PyPTO's files out of the working and home folders."""

import atexit
import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path


def new_workspace() -> Path:
    """Returns a new temporary folder, which is removed when this process exits."""
    folder = Path(tempfile.mkdtemp(prefix="tileproof-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


def output_variables(folder: Path) -> dict[str, str]:
    return {
        "TILE_FWK_OUTPUT_DIR": str(folder / "output"),
        "PYPTO_HOME": str(folder / "home"),
        "ASCEND_PROCESS_LOG_PATH": str(folder / "log"),
    }


def logged_errors(logs: Iterable[Path]) -> str:
    """Returns the first errors in PyPTO's logs as one line. Only the logs give the cause of a failed pass."""
    lines = [line for log in logs for line in log.read_text(errors="replace").splitlines()]
    errors = [line.partition("]:")[2].strip() or line for line in lines if line.startswith("[ERROR]")]
    return " | ".join(list(dict.fromkeys(errors))[:3])[:900]
