"""What happens between steps: the learning-rate schedule, EMA weights and keeping the best model.

`get_state` returns a callback's state, of JSON values and lists of arrays, from which a resumed run
continues.
"""

import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras import ops

from yolo9000.boxes import Array
from yolo9000.inference.classifier import Classifier
from yolo9000.inference.detector import Detector
from yolo9000.model.backend import as_array
from yolo9000.model.models import SpecModel, load_keras
from yolo9000.training.progress import ProgressLogger, TrainingBudget
from yolo9000.training.run_directory import save_model
from yolo9000.training.validation import Validation, ValidationResult

Logs = dict[str, Any]

VALIDATIONS = 20  # in a run
MAX_SECONDS_UNSAVED = 600
LONG_EPOCH = 1000  # steps; a run that is limited by epochs also validates after each long epoch
MAX_VALIDATION_FRACTION = 0.08  # of a run that is limited by time


class StatefulCallback(keras.callbacks.Callback):
    """A callback whose state is saved in checkpoints. `STATE_ATTRIBUTES` names those attributes."""

    STATE_ATTRIBUTES: tuple[str, ...] = ()

    def get_state(self) -> dict[str, Any]:
        return {name.lstrip("_"): getattr(self, name) for name in self.STATE_ATTRIBUTES}

    def set_state(self, state: dict[str, Any]) -> None:
        for name in self.STATE_ATTRIBUTES:
            setattr(self, name, state[name.lstrip("_")])


class Schedule(StatefulCallback):
    """Counts steps, sets the learning rate from the run's progress, and ends each stage.

    Args:
        shape: Maps a stage's progress, from 0 to 1, to a factor on its peak learning rate.
    """

    STATE_ATTRIBUTES = ("step", "progress")

    def __init__(self, budget: TrainingBudget, shape: Callable[[float], float]) -> None:
        super().__init__()
        self.budget, self._shape = budget, shape
        self.step, self.progress = 0, 0.0
        self._peak, self._start, self._end = 0.0, 0.0, 1.0

    def begin_stage(self, peak: float, start: float, end: float) -> None:
        """The stage lasts from one value of the run's progress to another."""
        self._peak, self._start, self._end = peak, start, end

    @property
    def stage_is_over(self) -> bool:
        return self.progress >= self._end

    def get_state(self) -> dict[str, Any]:
        return super().get_state() | {"clock": self.budget.get_state()}

    def set_state(self, state: dict[str, Any]) -> None:
        super().set_state(state)
        self.budget.set_state(*state["clock"])

    def on_train_begin(self, logs: Logs | None = None) -> None:
        self.budget.start()

    def on_train_batch_begin(self, batch: int, logs: Logs | None = None) -> None:
        fraction = max(0, self.progress - self._start) / (self._end - self._start)
        self.model.optimizer.learning_rate = self._peak * self._shape(fraction)

    def on_train_batch_end(self, batch: int, logs: Logs | None = None) -> None:
        self.step += 1
        if self.step == 1:
            self.budget.record_first_step()
        self.progress = self.budget.compute_progress(self.step)
        self.model.stop_training = self.stage_is_over


class EmaWeights(StatefulCallback):
    """An exponential moving average of the weights, over about the last 5% of the steps so far.

    Unlike Keras's `use_ema`, it includes batch-norm statistics and does not run on every step.
    It stays on the model's device.
    """

    EVERY = 8  # steps between updates
    SPAN = 0.05  # an update's decay is 1 - EVERY / (SPAN * step)

    def __init__(self, schedule: Schedule, enabled: bool) -> None:
        super().__init__()
        self._schedule, self._enabled = schedule, enabled
        self._average: list[Array] = []

    def get_state(self) -> dict[str, Any]:
        return {"average": list(map(as_array, self._average))}

    def set_state(self, state: dict[str, Any]) -> None:
        self._average = list(map(ops.convert_to_tensor, state["average"]))

    def on_train_batch_end(self, batch: int, logs: Logs | None = None) -> None:
        step = self._schedule.step
        if not self._enabled or step % self.EVERY or self.SPAN * step <= self.EVERY:
            return
        fraction, current = self.EVERY / (self.SPAN * step), self._get_current_weights()
        averages = self._average or map(ops.copy, current)
        self._average = [
            average + fraction * (now - average) if "float" in weight.dtype else average
            for average, now, weight in zip(averages, current, self.model.weights, strict=True)
        ]

    def _get_current_weights(self) -> list[Array]:
        return [ops.stop_gradient(weight.value) for weight in self.model.weights]

    def reset(self) -> None:
        self._average = []

    def get_weights(self) -> list[Array]:
        """The average, or the model's own weights before the first update."""
        return self._average or self._get_current_weights()


class BestModelCheckpoint(StatefulCallback):
    """Validates periodically, saves the best model, and stops early after `patience`.

    Args:
        ema_predictor: Gives the float32 model with the current EMA weights, to evaluate and save.
        noise: A later model counts as tied with the best if its fitness is within this of it.

    Attributes:
        history: The mean losses and the metrics at each validation.
        scores: Those of the best model, unless it was validated before the run was resumed.
    """

    STATE_ATTRIBUTES = (
        "history",
        "best_step",
        "_best_fitness",
        "_round",
        "_stale",
        "_last_seconds",
        "_recent",
    )

    def __init__(
        self,
        schedule: Schedule,
        validation: Validation,
        ema_predictor: Callable[[], Detector | Classifier],
        path: Path,
        patience: int | None,
        display: ProgressLogger,
        noise: float = 0.0,
    ) -> None:
        super().__init__()
        self._noise = noise
        self._schedule, self._validation, self._ema_predictor = schedule, validation, ema_predictor
        self._path, self._patience, self._display = path, patience, display
        self._recent: dict[str, list[float]] = {}
        self._round, self._stale, self._last_seconds, self._best_fitness = 0, 0, 0.0, -1.0
        self.history: list[dict[str, float]] = []
        self.scores: ValidationResult | None = None
        self.best_step = 0
        self._left_out = 0  # validation images, when the best model was evaluated

    def on_train_batch_end(self, batch: int, logs: Logs) -> None:
        if np.isfinite(logs["loss"]):
            for name, value in logs.items():
                total, count = self._recent.get(name, (0.0, 0))
                self._recent[name] = [total + float(value), count + 1]
        self._display.log_step(self._schedule.progress, self._schedule.budget.elapsed, logs)
        if self._is_due():
            self._validate()

    def on_train_end(self, logs: Logs | None = None) -> None:
        if not self.history or self.history[-1]["step"] < self._schedule.step:
            self._validate()  # a user's callback ended the run

    def _is_due(self) -> bool:
        budget, progress = self._schedule.budget, self._schedule.progress
        waited = budget.elapsed - self._last_seconds
        if self._schedule.stage_is_over:
            return True
        if not budget.seconds:  # by steps alone, so that the same seed keeps the same model
            steps = self.params["steps"]
            ends_long_epoch = steps >= LONG_EPOCH and self._schedule.step % steps == 0
            return int(progress * VALIDATIONS) > self._round or ends_long_epoch
        if budget.reserve > waited * MAX_VALIDATION_FRACTION:
            return False
        return int(progress * VALIDATIONS) > self._round or waited > MAX_SECONDS_UNSAVED

    def estimate_validation_count(self) -> int:
        """For a run that is limited by time. It has fewer if validation is slow."""
        return max(VALIDATIONS, int((self._schedule.budget.seconds or 0) / MAX_SECONDS_UNSAVED))

    def save(self, model: SpecModel) -> None:
        save_model(model, self._path)

    def save_if_missing(self) -> None:
        """So that a run stopped before its first validation still leaves a model."""
        if not self._path.exists():
            self.save(self._ema_predictor().model)

    def save_if_not_worse(self, detector: Detector) -> bool:
        """Replace the best model by a variant, unless its fitness is clearly lower."""
        scores = self._validation(detector)
        fitness = self.scores.fitness if self.scores else self._best_fitness
        if kept := scores.fitness >= fitness - self._noise / 4:  # they share most of the noise
            self._save_best_model(detector, scores)
            # The curves then end at the metrics of the model that is saved.
            row = self.history[-1] | {"seconds": self._schedule.budget.elapsed} | scores.logs
            self.history.append(row)
            self._display.log_validation(self._schedule.progress, row, improved=True)
        return kept

    def _save_best_model(self, runner: Detector | Classifier, scores: ValidationResult) -> None:
        self.scores, self._best_fitness = scores, max(self._best_fitness, scores.fitness)
        runner.spec = replace(runner.spec, accuracy_curve=scores.accuracy_curve)
        self.save(runner.model)

    def _find_fitness_mismatch(self, scores: ValidationResult) -> str | None:
        """Why the saved model's fitness is not comparable with that of `scores`, if it is not."""
        if not self.history:
            return None
        if scores.left_out != self._left_out:
            return "Validation images are missing."
        if scores.logs.keys() - self.history[-1].keys():
            return "The checkpoint has fewer metrics than this version computes."
        return None

    def _validate(self) -> None:
        started, schedule, runner = time.perf_counter(), self._schedule, self._ema_predictor()
        scores = self._validation(runner)
        if not self._path.exists():
            self._best_fitness = -1.0
        elif reason := self._find_fitness_mismatch(scores):
            self._display.print(f"{reason} Evaluating the best model again.")
            self.scores = self._validation(type(runner).of(load_keras(self._path)))
            self._best_fitness = self.scores.fitness
        self._left_out = self._validation.left_out
        improved = scores.fitness > self._best_fitness
        self._stale = 0 if improved else self._stale + 1
        # On a tie the later model has trained for longer.
        if scores.fitness >= self._best_fitness - self._noise:
            self.best_step = schedule.step
            self._save_best_model(runner, scores)
        means = {name: total / count for name, (total, count) in self._recent.items()}
        self._recent = {}
        self._round = int(schedule.progress * VALIDATIONS)
        self._last_seconds = schedule.budget.elapsed
        row = {"step": schedule.step, "seconds": self._last_seconds, **means, **scores.logs}
        self.history.append(row)
        self._display.log_validation(schedule.progress, row, improved)
        schedule.budget.reserve = time.perf_counter() - started
        if self._patience and self._stale >= self._patience:
            self._display.print(f"Stopping early: no improvement in {self._stale} validations.")
            self.model.stop_training = True
