"""Running an engine in a new interpreter, for a forked process that cannot run one itself."""

import os
import weakref
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import numpy as np

from yolo9000.errors import TrainingError
from yolo9000.inference.engines import ClassWeights
from yolo9000.workers import WorkerPool


class ProcessEngine:
    """Forwards each call to a worker process, which gets a pickled copy of `source`.

    Args:
        source: Has a method `get_engine`.
    """

    def __init__(self, source: Any) -> None:
        self._pool = WorkerPool(partial(_apply_to_source, source), 1)
        weakref.finalize(self, _close_own_pool, self._pool, os.getpid())
        self.name, self.batch_pixels = self.apply(_get_engine_attributes)

    def apply(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """The worker's result of `function(source, *arguments)`."""
        try:
            return self._pool((function, arguments))
        except TrainingError as error:
            raise RuntimeError(
                "The engine's worker process exited, possibly for lack of memory."
            ) from error

    def __call__(self, images: np.ndarray) -> list[np.ndarray]:
        return list(self.apply(_call_engine, "__call__", images))

    def run_crop_network(self, crops: np.ndarray) -> list[np.ndarray]:
        return list(self.apply(_call_engine, "run_crop_network", crops))

    def filter_by_objectness(self, min_objectness: float) -> "ProcessEngine":
        return self

    def get_class_weights(self) -> ClassWeights:
        return self._class_weights

    @cached_property
    def _class_weights(self) -> ClassWeights:
        return list(self.apply(_call_engine, "get_class_weights"))


def _apply_to_source(source: Any, request: tuple[Callable[..., Any], tuple[Any, ...]]) -> Any:
    function, arguments = request
    return function(source, *arguments)


def _get_engine_attributes(source: Any) -> tuple[str, int]:
    return source.get_engine().name, source.get_engine().batch_pixels


def _call_engine(source: Any, method: str, *arguments: Any) -> Any:
    return getattr(source.get_engine(), method)(*arguments)


def _close_own_pool(pool: WorkerPool, owner_id: int) -> None:
    if os.getpid() == owner_id:  # a further fork inherits this finalizer
        pool.close()
