"""Running cases in workers, for the command line and pytest alike."""

from __future__ import annotations

import json
import os
import shlex
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any

from tileproof.errors import BackendUnavailable, BadInput, TileproofError
from tileproof.parallel import core_count
from tileproof.run.forker import Forker
from tileproof.run.known_failures import excused, read_known_failures
from tileproof.run.lane import CASES_IN_HAND, Backlog, Job, Lane
from tileproof.run.loaded_files import checksum_of
from tileproof.run.result import WENT_WRONG, Platform, Result
from tileproof.run.settings import REPLAYED_OPTIONS, Settings, command_line
from tileproof.run.workers import Worker, default_jobs

if TYPE_CHECKING:
    from tileproof.run.entries import Entry, Origin
    from tileproof.run.shrinking import Smaller

_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


class Runner(AbstractContextManager["Runner"]):
    """The libraries start loading at once, while the caller is still selecting cases.

    With `run_id`, each failure ends with the command that replays it, and with what its worker printed. `place` is
    this runner's number among those that share the host, and their count.
    """

    def __init__(self, settings: Settings, run_id: str | None = None, place: tuple[int, int] = (0, 1)) -> None:
        self.settings, self.notes, self.lanes = settings, list[str](), 0
        self._run_id, self._place = run_id, place
        self._known = read_known_failures(settings.known_failures)
        known = [os.path.relpath(settings.known_failures)] if settings.known_failures else []
        self._known_file = {file: checksum_of(file) or "" for file in known}
        self._deadline = settings.time_limit and time.monotonic() + settings.time_limit
        self._jobs = settings.jobs or (default_jobs() if place[1] == 1 else 1)
        self._forker = Forker(max(core_count() // (self._jobs * place[1]), 1))
        self._backlog, self._lock = Backlog(), threading.Lock()
        self._platform: Future[Platform] = Future()
        self._stopped = False
        self._recipe = cache(self._recipe_of)
        self._preload()

    def open(self, entries: Sequence[Entry] = ()) -> Platform:
        """Starts the workers. Raises BackendUnavailable or BadInput if none can."""
        if not self.lanes and not self._platform.done():
            kernels = {entry.case.call.spec.own_kernel for entry in entries if entry.case}
            self.settings = replace(self.settings, backend=self.settings.backend or _default_backend(entries))
            self._preload()
            self._start_lanes(len(entries) or 1, generates=None in kernels or not kernels)
        return self._platform.result()

    def submit(self, entry: Entry, smaller: Smaller | None = None, dump: Path | None = None) -> Future[Result]:
        job = Job(entry, smaller, dump)
        if settled := entry.without_running(self.settings):
            job.outcome.set_result(self._finish(entry, replace(settled, device=self.open().device)))
        else:
            # The small cases together take at most half of the memory, and one large case runs beside them.
            in_hand = max(self.lanes, 1) * self._place[1] * (CASES_IN_HAND if self.open().device != "cpu" else 1)
            job.large = job.alone = entry.working_bytes > host_memory() / 2 / in_hand
            self._backlog.add(job)
        return job.outcome

    def run(self, entry: Entry, smaller: Smaller | None = None, dump: Path | None = None) -> Result:
        return self.submit(entry, smaller, dump).result()

    def run_all(self, entries: Iterable[Entry]) -> Iterator[Result]:
        """Each result as it arrives."""
        arrived: SimpleQueue[Future[Result]] = SimpleQueue()
        submitted = list(map(self.submit, entries))
        for outcome in submitted:
            outcome.add_done_callback(arrived.put)
        return (arrived.get().result() for _ in submitted)

    def call(self, job: str, *arguments: object) -> Any:
        return Worker(self._forker).call(job, *arguments)

    def stop(self) -> None:
        """Tells every worker to end, and does not wait."""
        self._stopped = True
        self._backlog.abandon(BackendUnavailable("the run is over"))
        self._forker.stop()

    def __exit__(self, *_: object) -> None:
        self.stop()
        self._forker.close()

    def _preload(self) -> None:
        if self.settings.backend in ("torch", "pypto"):
            self._forker.preload("torch")

    def _start_lanes(self, cases: int, generates: bool) -> None:
        worker, (number, count) = Worker(self._forker), self._place
        devices = worker.call("devices", self.settings)
        if devices == [None]:
            devices = [self.settings.device] * min(self._jobs, cases)
        else:
            # Every card gets a lane, since any of them may fail to start.
            devices = devices[number::count] or [devices[number % len(devices)]]
            devices = [devices[at % len(devices)] for at in range(self.settings.jobs or len(devices))]
        self.lanes = len(devices)
        for at, device in enumerate(devices):
            lane = Lane(
                worker if at == 0 else Worker(self._forker),
                replace(self.settings, device=device),
                self._backlog,
                self._deadline,
                logged=self._run_id is not None,
                generates=generates,
                opened=self._opened,
                finish=self._finish,
            )
            threading.Thread(target=self._work, args=(lane,), daemon=True).start()

    def _work(self, lane: Lane) -> None:
        try:
            lane.work()
        except Exception as error:
            with self._lock:
                self.lanes -= 1
                is_last = not self.lanes or not isinstance(error, TileproofError)
            if lane.settings.device not in (None, "cpu") and not self._stopped:
                self.notes.append(f"{lane.settings.device} was dropped, since it kept failing to start: {error}")
            if is_last:
                self._backlog.abandon(error)
                with suppress(InvalidStateError):
                    self._platform.set_exception(error)

    def _opened(self, platform: Platform) -> None:
        with suppress(InvalidStateError):
            self._platform.set_result(platform)

    def _finish(self, entry: Entry, result: Result) -> Result:
        result = excused(result, self._known, self._platform.result())
        if entry.origin.operator in self.settings.targets:
            result = replace(result, required=True)
        if result.status == "xfailed" and self._known:
            result = replace(result, files=result.files | self._known_file)
        if self._run_id is None or entry.case is None:
            return result
        detail = result.detail
        if result.status in WENT_WRONG and result.golden != "unusable":
            report = command_line(
                replace(self.settings, report=Path(os.path.relpath(self.settings.report))), ("report",)
            )
            command = ["tileproof replay", shlex.quote(entry.id), "--run", self._run_id, *report]
            detail = f"{detail.rstrip()}\nreplay: {' '.join(command)}"
        return replace(result, recipe=self._recipe(entry.origin, result.device), detail=detail)

    def _recipe_of(self, origin: Origin, device: str) -> str:
        options = {name: getattr(self.settings, name) for name in REPLAYED_OPTIONS} | {"device": device}
        return json.dumps({"origin": origin.to_json(self.settings.report), "settings": options})


def _default_backend(entries: Sequence[Entry]) -> str:
    """On `torch`, a spec's torch form would pass in place of its generated kernel."""
    from tileproof.backends.choose import backend_for

    specs = {entry.case.call.spec for entry in entries if entry.case}
    backend = backend_for({spec.own_kernel for spec in specs})
    generated = sorted({spec.name for spec in specs if spec.kernel and not spec.own_kernel})
    if backend == "torch" and generated:
        raise BadInput(
            f"no back end runs both your functions and the generated kernels of {', '.join(generated[:10])}; run them "
            "apart, or name the back end: on `torch`, a spec's torch form runs in place of its kernel"
        )
    return backend


@cache
def host_memory() -> int:
    """In bytes; a container's limit where there is one."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for name in _CGROUP_LIMITS:
        with suppress(OSError, ValueError):
            limits.append(int(Path(name).read_text()))
    return min(limits)
