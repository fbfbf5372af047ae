"""What a command does to its whole process, and the library never does.

That is choosing the backend and the device, tuning the allocator, printing warnings, handling
signals, and keeping count of skipped files for the exit status.
"""

import ctypes
import os
import platform
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

from yolo9000.backend_choice import TORCH_DEVICE, get_requested_backend
from yolo9000.errors import InputError, redirect_warnings
from yolo9000.passwords import FFMPEG_LOG_LEVEL, disable_ffmpeg_log_for
from yolo9000.signals import handle_stop_signals

MAX_PRINTED_WARNINGS = 20
MAX_CPU_IMAGES = 50  # a CPU finishes these before Keras has loaded a model onto a GPU
# From glibc's malloc.h: each parameter with its value for training, and its default.
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
_SETTINGS = {_M_TRIM_THRESHOLD: (2**31 - 1, 128 * 1024), _M_MMAP_MAX: (0, 65536)}


def prepare_backend() -> None:
    """Prefer torch unless the user has named a backend, and keep TensorFlow quiet or unloaded."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    if "keras" in sys.modules:
        return
    if get_requested_backend() in (None, "torch") and find_spec("torch"):
        os.environ["KERAS_BACKEND"] = "torch"
        # Keras would import TensorFlow when it saves a model, which costs 3 s and 400 MB.
        sys.modules.setdefault("tensorflow", None)  # type: ignore[arg-type]


def hide_gpus_for_few_images(images: int) -> None:
    """Hide the GPUs if there are only a few images, so that a CPU engine starts without Keras."""
    if images <= MAX_CPU_IMAGES and "keras" not in sys.modules and TORCH_DEVICE not in os.environ:
        os.environ["CUDA_VISIBLE_DEVICES"] = "-1"  # Windows deletes a variable that is set to ""


def disable_ffmpeg_logs(sources: Sequence[str]) -> None:
    """Call this before OpenCV is imported: on Windows it misses any variable that is set later."""
    os.environ.setdefault(FFMPEG_LOG_LEVEL, "0")  # `Video` reports a broken file itself
    os.environ.setdefault("OPENCV_LOG_LEVEL", "ERROR")  # a full disk gives a warning per frame
    for source in sources:
        disable_ffmpeg_log_for(source)


@contextmanager
def configure_allocator() -> Iterator[None]:
    """Stop glibc from returning large tensors to the system, only to fault them in again."""
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    for parameter, (value, _) in _SETTINGS.items():
        libc.mallopt(parameter, value)
    try:
        yield
    finally:
        for parameter, (_, default) in _SETTINGS.items():
            libc.mallopt(parameter, default)
        libc.malloc_trim(0)


@contextmanager
def print_warnings_once() -> Iterator[None]:
    """Print each of the library's notes once, though training reads a file in every epoch."""
    seen: set[str] = set()

    def show(text: str) -> None:
        if text not in seen:
            seen.add(text)
            if len(seen) <= MAX_PRINTED_WARNINGS:
                print(f"Note: {text}", file=sys.stderr)

    with redirect_warnings(show):
        yield
    if len(seen) > MAX_PRINTED_WARNINGS:
        print(f"Note: and {len(seen) - MAX_PRINTED_WARNINGS} more notes.", file=sys.stderr)


@contextmanager
def stop_on_signal(
    results: Iterator[Any], on_stop: Callable[[], object]
) -> Iterator[Iterator[Any]]:
    """Iterate over the results until they end, or until a signal, which calls `on_stop`.

    Only the wait for a result is interrupted, so none is half written, and files close in full.
    """
    waiting = stopped = False

    def stop(*_: object) -> None:
        nonlocal waiting, stopped
        stopped = True
        if waiting:
            waiting = False
            raise KeyboardInterrupt

    def iterate_until_stopped() -> Iterator[Any]:
        nonlocal waiting
        while not stopped:
            try:
                waiting = True
                result = next(results, None)
                waiting = False
            except KeyboardInterrupt:
                break
            if result is None:
                return
            yield result
        on_stop()

    with handle_stop_signals(stop):
        yield iterate_until_stopped()


class SkippedFiles:
    """Records the files that could not be read, so that the command can exit with status 2."""

    def __init__(self, files: int) -> None:
        self._files = files
        self._reasons: list[str] = []

    def add(self, reason: str) -> None:
        self._reasons.append(reason)
        if self._files > 1:
            print(f"Skipped: {reason}", file=sys.stderr)

    def raise_if_any(self) -> None:
        if len(self._reasons) == self._files:
            raise InputError(self._reasons[0])
        if self._reasons:
            raise InputError(
                f"{len(self._reasons)} of {self._files} sources could not be read in full. "
                "The results of all that was read are written."
            )
