"""Keeping an NVIDIA GPU busy on PyTorch: asynchronous transfers, and CUDA graphs.

An eager step spends tens of milliseconds in Python to launch kernels that finish in a few. A CUDA
graph launches them all in one call. On any other device, everything here runs eagerly and gives
the same values, so tests need no GPU.
"""

import threading
import warnings
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import keras
import numpy as np

from yolo9000.boxes import Array
from yolo9000.model.backend import BACKEND, as_array, get_device

EAGER_CALL_COUNT = 2  # for each input shape, before capture; libraries initialise during these
MAX_GRAPH_COUNT = 48  # of one function; further input shapes run eagerly

if BACKEND == "torch":
    import torch

    class _ConstantCache(torch.overrides.TorchFunctionMode):
        """Uploads each host constant once. Keras converts a list or an array at every use."""

        def __init__(self) -> None:
            super().__init__()
            self._tensors: dict[Any, Array] = {}

        def __torch_function__(
            self, function: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            kwargs = kwargs or {}
            if function is not torch.as_tensor or torch.is_tensor(args[0]):
                return function(*args, **kwargs)
            array = np.asarray(args[0])
            key = array.tobytes(), array.shape, array.dtype, *kwargs.values()
            if key not in self._tensors:
                self._tensors[key] = function(*args, **kwargs)
            return self._tensors[key]


def is_cuda() -> bool:
    return BACKEND == "torch" and get_device().startswith("cuda")


def to_pinned_tensors(arrays: Any) -> Any:
    """A structure of arrays as tensors in page-locked memory, which `copy_to_device` needs."""
    tensors = keras.tree.map_structure(torch.from_numpy, arrays)
    if not torch.cuda.is_available():
        return tensors
    return keras.tree.map_structure(torch.Tensor.pin_memory, tensors)


def copy_to_device(tensors: Any, target_device: str) -> Any:
    """Start copying a structure of pinned tensors to the device, and return at once."""
    return keras.tree.map_structure(lambda x: x.to(target_device, non_blocking=True), tensors)


def download_tensors(tensors: list[Array]) -> list[np.ndarray]:
    """Copy tensors to the host, with one synchronisation for all of them."""
    if BACKEND != "torch" or not any(tensor.is_cuda for tensor in tensors):
        return list(map(as_array, tensors))
    copies = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
    torch.cuda.current_stream(tensors[0].device).synchronize()
    return [copy.numpy() for copy in copies]


class DelayedReader:
    """Reads a series of tensors. On a GPU it lags by one, so the next step is queued meanwhile."""

    def __init__(self) -> None:
        self._pending: deque[tuple[Array, Any]] = deque()

    @property
    def pending_count(self) -> int:
        return len(self._pending)

    def submit(self, tensor: Array) -> list[np.ndarray]:
        """Start reading the tensor's current value. Returns the values that are due."""
        if BACKEND != "torch" or not tensor.is_cuda:
            return [as_array(tensor)]
        copy, event = tensor.detach().to("cpu", non_blocking=True), torch.cuda.Event()
        event.record(torch.cuda.current_stream(tensor.device))
        due = self.flush()
        self._pending.append((copy, event))
        return due

    def flush(self) -> list[np.ndarray]:
        """Wait for the values that have not been returned yet."""
        values = []
        while self._pending:
            copy, event = self._pending.popleft()
            event.synchronize()
            values.append(copy.numpy())
        return values


class CapturedFunction:
    """Replays a function from a structure of tensors to a list of tensors as a CUDA graph.

    There is one graph for each combination of input shapes. A replay repeats the function's effects
    on tensors, but not those on Python objects. A function that synchronises with the host cannot
    be captured, and stays eager.

    Attributes:
        synchronises: Whether an eager call has shown that it cannot be captured.
    """

    def __init__(self, function: Callable[[Any], list[Array]]) -> None:
        self._function, self._constants = function, _ConstantCache()
        self._call_counts = Counter[Any]()
        self._graphs: dict[Any, tuple[Any, list[Array], list[Array]]] = {}
        self._stream: Any = None
        self._lock = threading.Lock()
        self.synchronises = False

    def __call__(self, inputs: Any) -> list[Array]:
        tensors = keras.tree.flatten(inputs)
        key = tuple(tensor.shape for tensor in tensors)
        with self._lock:
            if not tensors[0].is_cuda or self.synchronises:
                return self._call_eagerly(inputs)
            with torch.cuda.device(tensors[0].device):
                if key not in self._graphs:
                    self._call_counts[key] += 1
                    is_full = len(self._graphs) >= MAX_GRAPH_COUNT
                    if self._call_counts[key] <= EAGER_CALL_COUNT or is_full:
                        return self._run_eagerly(inputs, self._call_counts[key] == EAGER_CALL_COUNT)
                    self._graphs[key] = self._record_graph(inputs)
                graph, graph_inputs, graph_outputs = self._graphs[key]
                torch._foreach_copy_(graph_inputs, tensors)
                graph.replay()
                return [output.clone() for output in graph_outputs]  # graphs share their memory

    def _call_eagerly(self, inputs: Any) -> list[Array]:
        with self._constants:
            return self._function(inputs)

    def _run_eagerly(self, inputs: Any, checks_synchronisation: bool) -> list[Array]:
        with self._use_capture_stream(), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn" if checks_synchronisation else "default")
            try:
                outputs = self._call_eagerly(inputs)
            finally:
                torch.cuda.set_sync_debug_mode("default")
        self.synchronises = any(
            "called a synchronizing" in str(warning.message) for warning in caught
        )
        return outputs

    def _record_graph(self, inputs: Any) -> tuple[Any, list[Array], list[Array]]:
        graph, inputs = torch.cuda.CUDAGraph(), keras.tree.map_structure(torch.clone, inputs)
        pool = next((other.pool() for other, *_ in self._graphs.values()), None)
        # Other threads go on pinning batches, which the default error mode forbids.
        with torch.cuda.graph(graph, pool, self._stream, capture_error_mode="thread_local"):
            outputs = self._call_eagerly(inputs)
        return graph, keras.tree.flatten(inputs), outputs

    @contextmanager
    def _use_capture_stream(self) -> Iterator[None]:
        """Autograd and cuBLAS keep state for each stream, which must exist before capture."""
        self._stream, outer = self._stream or torch.cuda.Stream(), torch.cuda.current_stream()
        self._stream.wait_stream(outer)
        try:
            with torch.cuda.stream(self._stream):
                yield
        finally:
            outer.wait_stream(self._stream)


def wrap_train_function(model: keras.Model, uses_graphs: bool) -> None:
    """Make a compiled model's `fit` run without waiting for the device. Its logs lag by a step."""
    model.make_train_function()
    train_function, reader, logs = model.train_function, DelayedReader(), dict[str, float]()
    names: list[str] = []

    def run_step(data: Any) -> list[Array]:
        results = train_function(data)
        names[:] = results
        return [torch.stack([value.detach().float() for value in results.values()])]

    step = CapturedFunction(run_step) if uses_graphs else run_step

    def train_and_read_logs(data: Any) -> dict[str, float]:
        due = reader.submit(*step(data))
        for values in due or ([] if logs else reader.flush()):
            logs.update(zip(names, values.tolist(), strict=True))
        return dict(logs)

    model.train_function = train_and_read_logs
