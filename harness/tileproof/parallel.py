"""Threads for the blocks of one large tensor. numpy and the fused loops release the GIL."""

import os
import threading
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, TypeVar

Item = TypeVar("Item")
Answer = TypeVar("Answer")
# Elements for one thread at a time: enough that two threads seldom fault in the same huge page.
LONG_RUN = 1 << 20
_MOST_THREADS = 8
_inside = threading.local()


def core_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def in_parallel(function: Callable[[Item], Answer], items: Sequence[Item]) -> list[Answer]:
    """Answers in the order of `items`, or the error of the first that raises. OMP_NUM_THREADS limits the threads."""
    if len(items) < 2 or getattr(_inside, "is_working", False):
        return list(map(function, items))
    _keep_freed_memory()
    allowed = os.environ.get("OMP_NUM_THREADS", "")
    count = min(int(allowed) if allowed.isdecimal() else core_count(), _MOST_THREADS, len(items))
    answers: list[Any] = [None] * len(items)
    errors: dict[int, BaseException] = {}
    places = iter(range(len(items)))

    def work() -> None:
        _inside.is_working = True
        for at in places:
            try:
                answers[at] = function(items[at])
            except BaseException as error:
                errors[at] = error
            if errors:
                break
        _inside.is_working = False

    # No pool is kept: its threads would be missing in a fork.
    threads = [threading.Thread(target=work) for _ in range(count - 1)]
    for thread in threads:
        thread.start()
    work()
    for thread in threads:
        thread.join()
    if errors:
        raise errors[min(errors)]
    return answers


@cache
def _keep_freed_memory() -> None:
    """glibc hands each block's temporaries back to the system, which triples their cost, until it has seen a large
    block freed. Its pages are never touched."""
    bytes(30 << 20)
