"""Threads for the blocks of one large tensor. numpy and the fused loops release the GIL."""

import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import TypeVar

Item = TypeVar("Item")
Answer = TypeVar("Answer")
# Elements for one thread at a time: enough that two threads seldom fault in the same huge page.
LONG_RUN = 1 << 20
_MOST_THREADS = 8
_THREAD_NAME = "tileproof-block"


def core_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def in_parallel(function: Callable[[Item], Answer], items: Sequence[Item]) -> list[Answer]:
    """Returns the answers in the order of `items`. OMP_NUM_THREADS limits the number of threads."""
    allowed = os.environ.get("OMP_NUM_THREADS", "") if len(items) > 1 else "1"
    count = min(int(allowed) if allowed.isdecimal() else core_count(), _MOST_THREADS, len(items))
    if len(items) > 1:
        _keep_freed_memory()
    if count < 2 or threading.current_thread().name.startswith(_THREAD_NAME):
        return list(map(function, items))
    # No pool is kept between calls, because a forked process would lack its threads.
    with ThreadPoolExecutor(count, _THREAD_NAME) as threads:
        return list(threads.map(function, items))


@cache
def _keep_freed_memory() -> None:
    """glibc hands each block's temporaries back to the system, which triples their cost, until it has seen a large
    block freed. Its pages are never touched."""
    bytes(30 << 20)
