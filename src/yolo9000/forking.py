"""Values that belong to one process, so that a pickle or a forked child creates its own.

A fork copies an engine's thread pools and locks, but not its threads. Running or even freeing that
copy can hang or crash, and so can a new engine of the same library.
"""

import gc
import os
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any, Generic, TypeVar

_THREADED_LIBRARIES = ("keras", "openvino", "onnxruntime", "tensorflow", "ai_edge_litert")

Value = TypeVar("Value")
_instances = weakref.WeakSet["ProcessLocal[Any]"]()
_inherited_libraries: set[str] = set()


class ProcessLocal(Generic[Value]):
    """A value that is created on first use in each process."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._values: list[Value] = []
        _instances.add(self)

    def get_or_create(self, create: Callable[[], Value]) -> Value:
        with self._lock:
            if not self._values:
                self._values.append(create())
            return self._values[0]

    def __reduce__(self) -> tuple[Any, ...]:
        return ProcessLocal, ()


def has_inherited_threads() -> bool:
    """Whether this process was forked from one that had imported an engine's library."""
    return bool(_inherited_libraries)


def call_after_fork(function: Callable[[], object]) -> None:
    """Call it in every forked child, where the system can fork."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=function)


def _abandon_inherited_values() -> None:
    """Keep them in a reference cycle that the garbage collector never frees, even at exit."""
    _inherited_libraries.update(filter(sys.modules.get, _THREADED_LIBRARIES))
    inherited: list[Any] = []
    for instance in _instances:
        inherited += instance._values
        instance._values, instance._lock = [], threading.Lock()
    if inherited:
        inherited.append(inherited)
        gc.freeze()
        sys.modules["cv2"].setNumThreads(0)  # its thread pool may be locked for good


call_after_fork(_abandon_inherited_values)
