"""Checkpoints, stopping on a signal, and handling steps whose loss is not finite.

A checkpoint is a NumPy .npz file that is read without pickle. Its entry `state` is JSON, which
refers to the other entries by name.
"""

import json
import math
import signal
import time
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import keras
import numpy as np

from yolo9000.data.sample import Sample
from yolo9000.errors import InputError, Interrupted, TrainingError, format_list
from yolo9000.files import write_atomically
from yolo9000.model import distributed
from yolo9000.model.cuda import DelayedReader
from yolo9000.model.models import refresh_normalisation_state
from yolo9000.signals import handle_stop_signals
from yolo9000.training.callbacks import Logs, Schedule, StatefulCallback

FORMAT_VERSION = 1
MAX_SECONDS_BETWEEN = 120  # two checkpoints
MIN_SECONDS_BETWEEN = 1.0  # an epoch of a tiny set is quicker than its checkpoint
MAX_SAVING_FRACTION = 0.03  # of a run's time
MAX_NON_FINITE_STEPS = 5  # in a row

State = dict[str, dict[str, Any]]
"""For each part of a run, its JSON values and arrays."""


def write_checkpoint(path: Path, state: State) -> None:
    arrays: dict[str, Any] = {}

    def store_array(array: np.ndarray) -> dict[str, str]:
        arrays[name := str(len(arrays))] = array
        return {"array": name}

    text = json.dumps({"format_version": FORMAT_VERSION, "parts": state}, default=store_array)
    with write_atomically(path) as temporary_path:
        np.savez(temporary_path, state=np.frombuffer(text.encode(), np.uint8), **arrays)


def read_checkpoint(path: Path, variables: dict[str, dict[str, list[Any]]]) -> State:
    """Assign the stored arrays to these variables, and return the whole state."""
    try:
        with np.load(path, allow_pickle=False) as file:
            content = json.loads(
                file["state"].tobytes(),
                object_hook=lambda entry: file[entry["array"]] if [*entry] == ["array"] else entry,
            )
        if (version := content["format_version"]) > FORMAT_VERSION:
            raise InputError(f"{path} has format {version}. Upgrade yolo9000 to resume it.")
        for part, groups in variables.items():
            for name, group in groups.items():
                for variable, array in zip(group, content["parts"][part][name], strict=True):
                    variable.assign(array)
    except InputError:
        raise
    except (ValueError, KeyError, TypeError, OSError, EOFError, zipfile.BadZipFile, zlib.error):
        raise InputError(
            f"{path} is truncated, or is not this run's checkpoint. Remove it to start the run "
            "again, or start a new run from its model with --weights."
        ) from None
    return dict(content["parts"])


class SignalHandler(keras.callbacks.Callback):
    """Catches Ctrl-C, SIGTERM and SIGHUP, and synchronises the processes of a distributed run.

    They agree on the progress and on stopping, and average their batch-norm statistics.

    Attributes:
        received: Whether this process was asked to stop.
        signalled: Whether any process was asked to stop.
    """

    def __init__(self, schedule: Schedule, rank: int, processes: int) -> None:
        super().__init__()
        self._schedule, self._rank, self._processes = schedule, rank, processes
        self.received = self.signalled = False

    @contextmanager
    def handle_signals(self) -> Iterator[None]:
        def receive(number: int, frame: object) -> None:
            if self.received and number == signal.SIGINT and self._processes == 1:
                raise KeyboardInterrupt  # a second Ctrl-C does not wait
            self.received = True

        with handle_stop_signals(receive):
            yield

    def on_train_batch_end(self, batch: int, logs: Logs | None = None) -> None:
        schedule, self.signalled = self._schedule, self.received
        if self._processes == 1:
            return
        is_chief = self._rank == 0  # only its clock counts
        stops = self.model.stop_training and (is_chief or not schedule.stage_is_over)
        local_values = [schedule.progress * is_chief, stops, self.signalled]
        progress, stop, received = distributed.all_reduce_sum(local_values, self._processes)
        self.model.stop_training, self.signalled = bool(stop), bool(received)
        if schedule.budget.seconds:
            schedule.progress = float(progress)
        statistics = _get_moving_statistics(self.model)
        if statistics and (stop or batch + 1 == self.params["steps"]):
            joined = np.concatenate([variable.numpy() for variable in statistics])
            means = distributed.all_reduce_sum(joined, self._processes) / self._processes
            ends = np.cumsum([variable.shape[0] for variable in statistics])
            for variable, mean in zip(statistics, np.split(means, ends[:-1]), strict=True):
                variable.assign(mean)


class Checkpoints(keras.callbacks.Callback):
    """Saves the whole state after each epoch, every two minutes, and when a signal stops the run.

    Where saving is slow compared with an epoch, as for a large model on a GPU, it saves less often.

    Args:
        path: None on the processes that do not write.
        parts: The callbacks whose state is kept, by name.
        before_stopping: Called after the last checkpoint, when a signal stops the run.
    """

    def __init__(
        self,
        path: Path | None,
        parts: dict[str, StatefulCallback],
        signal_handler: SignalHandler,
        before_stopping: Callable[[], None],
    ) -> None:
        super().__init__()
        self._path, self._parts, self._signal_handler = path, parts, signal_handler
        self._before_stopping = before_stopping
        self._saved_at = time.monotonic() - MIN_SECONDS_BETWEEN
        self._cost = 0.0

    @staticmethod
    def _collect_variables(model: keras.Model) -> dict[str, list[Any]]:
        return {
            "trainable": model.trainable_variables,
            "non_trainable": model.non_trainable_variables,
            "optimizer": model.optimizer.inner_optimizer.variables,
        }

    def restore(self, path: Path, model: keras.Model) -> None:
        state = read_checkpoint(path, {"model": self._collect_variables(model)})
        refresh_normalisation_state(model)
        for name, part in self._parts.items():
            part.set_state(state[name])

    def on_train_batch_end(self, batch: int, logs: Logs | None = None) -> None:
        started, signalled = time.monotonic(), self._signal_handler.signalled
        limit = MIN_SECONDS_BETWEEN if batch + 1 == self.params["steps"] else MAX_SECONDS_BETWEEN
        is_due = started - self._saved_at >= max(limit, self._cost / MAX_SAVING_FRACTION)
        if self.model.stop_training or not (signalled or is_due):
            return
        if self._path:
            variables = self._collect_variables(self.model).items()
            state = {name: part.get_state() for name, part in self._parts.items()}
            state["model"] = {name: [v.numpy() for v in group] for name, group in variables}
            write_checkpoint(self._path, state)
        self._saved_at = time.monotonic()
        self._cost = self._saved_at - started
        if signalled and self._path:
            self._before_stopping()
            raise Interrupted(
                f"Stopped and saved. Continue with: --out {self._path.parent} --resume"
            )
        if signalled:
            raise Interrupted


class NonFiniteLossHandler(StatefulCallback):
    """Handles steps whose loss or gradients are not finite, and stops the run if they persist.

    The optimizer skips such a step. This restores the batch-norm statistics that it corrupted.
    """

    STATE_ATTRIBUTES = ("skipped", "_in_a_row")

    def __init__(self, schedule: Schedule, samples_at: Callable[[int], list[Sample]]) -> None:
        super().__init__()
        self._schedule, self._samples_at = schedule, samples_at
        self.skipped, self._in_a_row = 0, 0
        self._reader = DelayedReader()

    def get_state(self) -> dict[str, Any]:
        self._count_skipped(self._reader.flush(), self._schedule.step - 1)
        return super().get_state()

    def on_train_begin(self, logs: Logs | None = None) -> None:
        if statistics := _get_moving_statistics(self.model):
            self.model.optimizer.after_step = distributed.FiniteBackup(statistics).repair_variables

    def on_train_batch_end(self, batch: int, logs: Logs) -> None:
        if not math.isfinite(logs["loss"]):
            self.model.reset_metrics()
        counters = self._reader.submit(self.model.optimizer.step_counter.value)
        self._count_skipped(counters, self._schedule.step - 1 - self._reader.pending_count)

    def on_train_end(self, logs: Logs | None = None) -> None:
        self._count_skipped(self._reader.flush(), self._schedule.step - 1)

    def _count_skipped(self, counters: list[np.ndarray], step: int) -> None:
        """`counters` are the optimizer's `step_counter` after each step, up to this `step`."""
        for counter in counters:
            self._in_a_row = 0 if counter else self._in_a_row + 1
            self.skipped += not counter
        if self._in_a_row >= MAX_NON_FINITE_STEPS:
            images = dict.fromkeys(sample.path for sample in self._samples_at(step))
            raise TrainingError(
                f"The loss was not finite for {MAX_NON_FINITE_STEPS} steps, up to step {step + 1}, "
                "whose "
                f"images are {format_list(images, 64)}. Check their labels, or lower the learning "
                "rate. Those steps changed no weight, and the best model so far, if any, is kept."
            )


def _get_moving_statistics(model: keras.Model) -> list[Any]:
    return [weight for weight in model.non_trainable_weights if weight.name.startswith("moving_")]
