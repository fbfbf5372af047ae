"""Running the user's Keras callbacks, to which all stages of a run look like one call of `fit`."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import keras

from yolo9000.training.callbacks import BestModelCheckpoint, Logs, Schedule
from yolo9000.training.plan import Plan

LOG_NAMES = {
    "map50": "val_map50",
    "map50_95": "val_map",
    "label_accuracy": "val_label_accuracy",
    "top1": "val_top1",
    "top5": "val_top5",
}
"""The name in an epoch's logs of each validation metric. Higher is better for all of them."""


class UserCallbacks(keras.callbacks.Callback):
    """Forwards the events of a run, and adds the validation metrics to each epoch's logs.

    A run that is limited by time has no fixed number of passes over the data, so there each
    validation ends an epoch.

    Args:
        best: The callback that validates periodically; None on a process that does not validate.
        validate: Gives the current metrics, for an epoch that ends between two such validations.
    """

    def __init__(
        self,
        callbacks: Sequence[Any],
        plan: Plan,
        schedule: Schedule,
        best: BestModelCheckpoint | None,
        validate: Callable[[], dict[str, float]],
    ) -> None:
        super().__init__()
        self._callbacks, self._schedule, self._best = callbacks, schedule, best
        self._validate, self._steps_per_epoch = validate, plan.sampler.steps_per_epoch
        self._ends_epoch_at_validation = best is not None and not plan.length.epochs
        self._params = {"epochs": plan.length.epochs, "steps": self._steps_per_epoch, "verbose": 0}
        if best and self._ends_epoch_at_validation:
            self._params |= {"epochs": best.estimate_validation_count(), "steps": None}
        self._open_epoch: int | None = None
        self._logs: Logs = {}
        self._has_started = self._is_stopped = False

    def _dispatch(self, event: str, *arguments: Any) -> None:
        for callback in self._callbacks:
            getattr(callback, event)(*arguments)

    def on_train_begin(self, logs: Logs | None = None) -> None:
        if self._has_started:
            for callback in self._callbacks:
                _switch_model(callback, self.model)
            return
        self._has_started = True
        for callback in self._callbacks:
            is_monitoring = getattr(callback, "monitor", None) in LOG_NAMES.values()
            if is_monitoring and getattr(callback, "mode", None) == "auto":
                callback.mode = "max"  # Keras knows the direction only of compiled metrics
        self._dispatch("set_model", self.model)
        self._dispatch("set_params", self._params)
        self._dispatch("on_train_begin", {})

    def on_train_batch_begin(self, batch: int, logs: Logs | None = None) -> None:
        if self._open_epoch is None and not self._is_stopped:
            self._open_epoch = self._count_finished_epochs()
            self._dispatch("on_epoch_begin", self._open_epoch, {})
        self._dispatch("on_train_batch_begin", batch, logs)

    def on_train_batch_end(self, batch: int, logs: Logs) -> None:
        # A request to stop must outlast the stage, whose own end also sets `stop_training`.
        ends_stage, self.model.stop_training = self.model.stop_training, self._is_stopped
        self._logs = logs
        self._dispatch("on_train_batch_end", batch, logs)
        if self._open_epoch is not None and self._count_finished_epochs() > self._open_epoch:
            self._end_epoch()
        self._is_stopped = self.model.stop_training
        self.model.stop_training = ends_stage or self._is_stopped

    def finish(self) -> None:
        """Call this after the last stage."""
        if self._open_epoch is not None:
            self._end_epoch()
        if self._has_started:
            self._dispatch("on_train_end", self._logs)

    def _count_finished_epochs(self) -> int:
        if self._best and self._ends_epoch_at_validation:
            return len(self._best.history)
        return self._schedule.step // self._steps_per_epoch

    def _end_epoch(self) -> None:
        metrics: dict[str, float] = {}
        history = self._best.history if self._best else []
        if history and history[-1]["step"] == self._schedule.step:
            metrics = history[-1]
        elif self._best and any(map(_reads_epoch_logs, self._callbacks)):
            metrics = self._validate()
        losses = metrics if self._ends_epoch_at_validation else self._logs
        self._logs = {name: losses.get(name, math.nan) for name in self._logs}
        self._logs |= {name: metrics[key] for key, name in LOG_NAMES.items() if key in metrics}
        self._dispatch("on_epoch_end", self._open_epoch, self._logs)
        self._open_epoch = None


def _reads_epoch_logs(callback: Any) -> bool:
    function = getattr(callback.on_epoch_end, "__func__", None)
    return function is not keras.callbacks.Callback.on_epoch_end


def _switch_model(callback: Any, model: keras.Model) -> None:
    """Give a callback the next stage's model. TensorBoard's own `set_model` closes its files."""
    if isinstance(callback, keras.callbacks.TensorBoard):
        keras.callbacks.Callback.set_model(callback, model)
    else:
        callback.set_model(model)
    if isinstance(callback, keras.callbacks.EarlyStopping):
        callback.best_weights = None  # those of the last stage do not fit this model
