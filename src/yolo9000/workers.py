"""A pool of worker processes that exchange large arrays with their parent through files.

`multiprocessing` is not used: its `spawn` imports the user's script again in every worker, its
`fork` is unsafe in a process with threads or CUDA, and its shared memory is limited to 64 MB in a
default container. A temporary file stays in the page cache, and is read in one system call, which
does not hold the GIL.
"""

import os
import pickle
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue
from typing import IO, Any

import numpy as np

from yolo9000.errors import TrainingError, redirect_warnings, warn_input

_ALIGNMENT = 64  # bytes
_FUNCTION_FILE = "function"
_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "OPENCV_FOR_THREADS_NUM": "1",
    # glibc then reuses the memory of large arrays, instead of faulting it in for each batch.
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(2**31 - 1),
}
Spans = list[tuple[int, int]]
"""The start and end in a file of a pickle, and then of each of its out-of-band buffers."""


class WorkerPool:
    """Calls a picklable function in an idle worker. Call it from as many threads as it has workers.

    The function's exceptions and notes are raised again in the caller.
    """

    def __init__(self, function: Callable[[Any], Any], worker_count: int) -> None:
        self._directory = Path(tempfile.mkdtemp(prefix="yolo9000-"))
        with (self._directory / _FUNCTION_FILE).open("wb") as file:
            spans = _write_object(function, file)
        environment = os.environ | _ENVIRONMENT | {"PYTHONPATH": os.pathsep.join(sys.path)}
        self._processes: list[Any] = [
            subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, self._directory / str(index)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=environment,
                start_new_session=True,  # Ctrl-C must leave the parent time to save its state
            )
            for index in range(worker_count)
        ]
        self._idle_indices = SimpleQueue[int]()
        for index, process in enumerate(self._processes):
            _send_message(spans, process.stdin)
            self._idle_indices.put(index)

    def __call__(self, argument: Any) -> Any:
        index = self._idle_indices.get()
        process = self._processes[index]
        try:
            _send_message(argument, process.stdin)
            spans, error, notes = pickle.load(process.stdout)
            if error is None:
                content = np.fromfile(self._directory / str(index), np.uint8, spans[-1][1])
        except (EOFError, BrokenPipeError):
            raise TrainingError(
                f"A worker process exited with status {process.wait()}, possibly for lack of "
                "memory. Add --resume, with fewer --workers."
            ) from None
        finally:
            self._idle_indices.put(index)
        for text in notes:
            warn_input(text)
        if error is not None:
            raise error
        return _read_object(content, spans)

    def close(self) -> None:
        for process in self._processes:
            process.kill()
        for process in self._processes:
            process.wait()
            process.stdout.close()
            with suppress(OSError):
                process.stdin.close()
        shutil.rmtree(self._directory, ignore_errors=True)


def _send_message(message: Any, pipe: IO[bytes]) -> None:
    pickle.dump(message, pipe)
    pipe.flush()


def _write_object(value: Any, file: IO[bytes]) -> Spans:
    buffers: list[pickle.PickleBuffer] = []
    pickled = pickle.dumps(value, protocol=5, buffer_callback=buffers.append)
    spans, end = [], 0
    for part in (memoryview(pickled), *(buffer.raw() for buffer in buffers)):
        start = file.seek(end + -end % _ALIGNMENT) if len(part) else end
        end = start + file.write(part)
        spans.append((start, end))
    file.flush()
    return spans


def _read_object(content: np.ndarray, spans: Spans) -> Any:
    """The arrays in the result are views of `content`."""
    pickled, *buffers = (content[start:end].data for start, end in spans)
    return pickle.loads(pickled, buffers=buffers)


def _serve_requests(result_path: Path) -> None:
    """A worker's main loop. It ends when the parent exits, which closes the pipes."""
    for number in (signal.SIGINT, signal.SIGTERM):  # a job scheduler signals every process
        signal.signal(number, signal.SIG_IGN)
    requests, replies = sys.stdin.buffer, sys.stdout.buffer
    with result_path.open("wb") as file, suppress(EOFError, BrokenPipeError):
        # All workers share the mapped pages of a large dataset's columns.
        content = np.memmap(result_path.with_name(_FUNCTION_FILE), mode="c")
        function = _read_object(content, pickle.load(requests))
        while True:
            argument, notes = pickle.load(requests), list[str]()
            try:
                with redirect_warnings(notes.append):
                    reply: Any = _write_object(function(argument), file), None, notes
            except Exception as error:
                reply = None, error, notes
            _send_message(reply, replies)
    shutil.rmtree(result_path.parent, ignore_errors=True)  # the parent was killed


if __name__ == "__main__":
    _serve_requests(Path(sys.argv[1]))
