"""Timing two things side by side."""

import math
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

TILEPROOF = str(Path(sys.executable).with_name("tileproof"))


@dataclass(frozen=True)
class Row:
    """It is met where `ours` is at most `most` times `theirs`."""

    work: str
    ours: float
    theirs: float
    most: float
    unit: str = "s"

    @property
    def met(self) -> bool:
        return self.ours <= self.most * self.theirs

    def __str__(self) -> str:
        ratio, target = self.ours / self.theirs, self.most
        said = (
            f"{float(f'{1 / ratio:.3g}'):,g}× faster | {1 / target:.3g}×"
            if target < 1
            else f"{ratio:.2f}× | at most {target:g}×"
        )
        end = (f"{ratio:.2f}× | none", "") if target == math.inf else (said, "yes" if self.met else "**no**")
        cells = (self.work, self._figure(self.ours), self._figure(self.theirs), *end)
        return f"| {' | '.join(cells)} |"

    def _figure(self, value: float) -> str:
        if self.unit != "s":
            return f"{value:,.0f} {self.unit}"
        return (
            f"{value * 1e6:.0f} µs" if value < 1e-3 else f"{value * 1e3:.3g} ms" if value < 0.9995 else f"{value:.3g} s"
        )


def medians(*works: Callable[[], object], rounds: int = 7, warm: bool = True) -> list[float]:
    """Each one's median time. They take turns, after one turn that does not count."""
    times: list[list[float]] = [[] for _ in works]
    for _ in range(rounds + warm):
        for work, own in zip(works, times, strict=True):
            start = time.perf_counter()
            work()
            own.append(time.perf_counter() - start)
    return [statistics.median(own[warm:]) for own in times]


def command(*words: object, cwd: Path, codes: tuple[int, ...] = (0,), **variables: str) -> str:
    # As by default, each side may cache its bytecode.
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": ""} | variables
    done = subprocess.run(list(map(str, words)), cwd=cwd, capture_output=True, text=True, env=environment)
    assert done.returncode in codes, done.stdout[-2000:] + done.stderr[-2000:]
    return done.stdout
