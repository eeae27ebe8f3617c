"""Reading what a worker has printed."""

import itertools
import os
import re
from contextlib import suppress
from pathlib import Path

_LOG_BYTES, _LOG_LINES = 6000, 30
_OUR_FRAMES = re.compile(r'  File ".*(/tileproof/(run|workers)/|threading\.py|multiprocessing/|concurrent|<string>)')


def tail(log: Path) -> str:
    """Returns the last lines of a worker's log, without the stack frames of tileproof's runner and its threads."""
    lines = []
    with suppress(FileNotFoundError), log.open("rb") as file:
        file.seek(max(file.seek(0, os.SEEK_END) - _LOG_BYTES, 0))
        lines = file.read().decode(errors="replace").splitlines()
    lines = [
        line
        for line in lines
        if line.strip() and not (line.startswith("Extension modules:") or _OUR_FRAMES.match(line))
    ]
    kept = [a for a, b in itertools.pairwise([*lines, ""]) if not a.startswith("Thread 0x") or b.startswith("  File")]
    return "\n".join(kept[-_LOG_LINES:]).strip()
