"""Threads: prefetching, reading a live source, and limiting BLAS."""

import atexit
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeVar

from yolo9000.forking import call_after_fork

CORE_COUNT = (
    len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
)
READER_THREADS = min(8, max(1, CORE_COUNT // 2))
"""The number of threads that read images. The network needs the other cores."""
POLL_SECONDS = 0.2  # Windows delivers no Ctrl-C during an endless wait
STOP_SECONDS = 1.0
_blas_lock = threading.RLock()  # without it, two threads could restore each other's limit

Item = TypeVar("Item")
Result = TypeVar("Result")


def prefetch(
    function: Callable[[Item], Result], items: Iterable[Item], threads: int
) -> Iterator[Result]:
    """`map` in background threads, which prefetch at most two results each."""
    pool = ThreadPoolExecutor(threads)
    waiting: deque[Future[Result]] = deque()
    try:
        for item in items:
            waiting.append(pool.submit(function, item))
            if len(waiting) > 2 * threads:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def iterate_latest(items: Iterable[Item]) -> Iterator[tuple[int, float, Item]]:
    """Read `items` in a thread as they arrive. Yield the first, and then always the newest.

    Each comes with its number and the seconds since the first. Items that went stale are dropped.
    """
    unread: deque[tuple[int, float, Item]] = deque()
    ending: list[Any] = []
    changed, stopped = threading.Condition(), threading.Event()

    def read() -> None:
        error, start = None, 0.0
        try:
            for number, item in enumerate(items):
                now = time.monotonic()
                start = start if number else now
                with changed:
                    if unread and unread[-1][0]:
                        unread.pop()
                    unread.append((number, now - start, item))
                    changed.notify()
                if stopped.is_set():
                    break
        except BaseException as raised:
            error = raised
        with changed:
            ending.append(error)
            changed.notify()

    def stop() -> None:
        stopped.set()
        reader.join(STOP_SECONDS)

    reader = threading.Thread(target=read, daemon=True)
    reader.start()
    atexit.register(stop)  # a thread that returns from OpenCV during shutdown aborts the process
    try:
        while True:
            with changed:
                while not (unread or ending):
                    changed.wait(POLL_SECONDS)
                if not unread:
                    break
                latest = unread.popleft()
            yield latest
    finally:
        atexit.unregister(stop)
        stop()
    if ending[0]:
        raise ending[0]


def _reset_blas_lock() -> None:
    global _blas_lock
    _blas_lock = threading.RLock()


call_after_fork(_reset_blas_lock)  # another of the parent's threads may have held it


@cache
def _get_blas_controller() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(internal_api="openblas")


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Limit BLAS to one thread, for small matrix products between an engine's calls.

    Its other threads would keep spinning, and take cores from the engine.
    """
    with _blas_lock, _get_blas_controller().limit(limits=1):
        yield
