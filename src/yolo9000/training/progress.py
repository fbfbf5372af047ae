"""A run's budget and progress, and what it prints: its plan, a progress bar and each validation."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table

from yolo9000.data.augment import Augmentation
from yolo9000.training.datasets import TrainingData
from yolo9000.training.plan import Plan

# The loss and its terms, the recall of the positive samples, and the validation metrics.
_DETECTOR_COLUMNS = {
    "loss": "loss",
    "box": "box",
    "object": "object",
    "background": "backgr.",
    "class": "class",
    "image_label": "image",
    "recall": "recall",
    "map50": "mAP50",
    "map50_95": "mAP50-95",
    "label_accuracy": "acc.",
}
_CLASSIFIER_COLUMNS = {"loss": "loss", "top1": "val top-1", "top5": "val top-5"}
_JOINT_ONLY = ("image_label", "label_accuracy")
_MIN_COLUMN_WIDTH = 6


@dataclass
class TrainingBudget:
    """A run ends after `steps` or after `seconds`, whichever is set and is reached first.

    Attributes:
        min_steps: The time limit does not end the run before this many steps.
        reserve: Seconds kept free for the last validation.
    """

    steps: int | None
    seconds: float | None
    min_steps: int = 0
    reserve: float = 0.0
    _first_step: float = field(default=0.0, init=False)
    _earlier: float = field(default=0.0, init=False)
    _started: float | None = field(default=None, init=False)

    def start(self) -> None:
        self._started = self._started or time.perf_counter()

    def get_state(self) -> list[float]:
        return [self.elapsed, self._first_step, self.reserve]

    def set_state(self, elapsed: float, first_step: float, reserve: float) -> None:
        self._earlier, self._first_step, self.reserve = elapsed, first_step, reserve

    def record_first_step(self) -> None:
        """Tracing a graph can outlast the learning rate's warm-up, so progress counts from here."""
        self._first_step = min(self.elapsed, (self.seconds or 0) / 2)

    @property
    def elapsed(self) -> float:
        """Seconds, including those before the run was resumed."""
        return self._earlier + (0 if self._started is None else time.perf_counter() - self._started)

    def compute_progress(self, step: int) -> float:
        """From 0 to 1, once `step` steps are done."""
        by_steps = step / self.steps if self.steps else 0.0
        spent = self.elapsed + self.reserve - self._first_step
        by_time = spent / (self.seconds - self._first_step) if self.seconds else 0.0
        if self.min_steps:
            by_time = min(by_time, step / self.min_steps)
        return min(1.0, max(by_steps, by_time))


def format_duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes}:{seconds:02}"


def describe_plan(plan: Plan, augment: Augmentation) -> list[str]:
    """The lines that a run prints before it trains. The report repeats them."""
    data, sampler = plan.data, plan.sampler
    lines = []
    if boxed := data.boxed:
        lines.append(
            f"Boxes: {len(boxed.boxes)} in {len(boxed)} images of "
            f"{data.name}, and {len(data.boxed_val)} images for validation."
        )
    if data.image_labelled:
        rule = f"; label rule: {plan.recipe.label_rule}" if boxed else ""
        lines.append(
            f"Image-level labels: {len(data.image_labelled)} images, and "
            f"{len(data.image_labelled_val)} for validation{rule}."
        )
    if augment.domain_shifts:
        lines.append(
            "They differ from the boxed images in colour or size; augmentation adapts to it."
        )
    if boxed.partly_labelled:
        lines.append("Some images label only some classes; the others do not count as background.")
    if plan.images_per_update > sampler.batch_size:
        shared = f" on each of {sampler.processes} processes" if sampler.processes > 1 else ""
        lines.append(
            f"Batch: {plan.images_per_update} images, as "
            f"{plan.accumulate} x {sampler.batch_size}{shared}."
        )
    limits = [
        *([f"{plan.steps} steps"] if plan.steps else []),
        *([f"{plan.seconds / 60:.3g} minutes"] if plan.seconds else []),
    ]
    minimum = f", but at least {plan.min_steps} steps" if plan.min_steps else ""
    return [
        *lines,
        *(f"Note on {note}" for note in data.notes),
        *describe_model(plan, plan.initializer.reason),
        f"Recipe: {plan.recipe.name}, flips: {augment.flips}, for {' or '.join(limits)}{minimum}.",
    ]


def describe_model(plan: Plan, reason: str | None) -> list[str]:
    """The lines about the network, which `check` prints too."""
    initializer, grid, (width, height) = plan.initializer, plan.spec.grid, plan.spec.input_size
    lines = []
    if reason:
        lines.append(f"Chose {initializer.name}: {reason}. Use --model for another.")
    anchors = ", ".join(f"{w:.0f}x{h:.0f}" for scale in grid.scales for w, h in scale.anchors)
    kind = f"anchors {anchors}" if anchors else "as a classifier"
    kind = "without anchors" if grid.is_anchor_free else kind
    lines.append(f"Model: {initializer.name} at {width}x{height}, {kind}.")
    if plan.spec.intensity_range:
        black, white = plan.spec.intensity_range
        lines.append(f"16-bit values from {black:.0f} to {white:.0f} are scaled to 8 bits.")
    if cost := initializer.preset.detecting:
        milliseconds = float(f"{cost.estimate_seconds((width, height)) * 1000 / 2:.2g}")
        lines.append(
            f"An image will take about {milliseconds:g} ms on two CPU cores with OpenVINO."
        )
    if (first := plan.stages[0]).inputs == "features":
        until = f" for {first.end:.0%} of the run; then all layers train" if first.end < 1 else ""
        lines.append(
            f"The backbone is frozen, and the layers above it train on its features{until}."
        )
    return lines


def describe_adding(weights: object, data: TrainingData) -> list[str]:
    """The lines that a run prints before it adds classes to the model of `weights`."""
    photos = len(data.image_labelled) + len(data.image_labelled_val)
    boxes = len(data.boxed.boxes) + len(data.boxed_val.boxes)
    return [
        f"Adding classes to {weights} from {photos} photos"
        + (f" and {boxes} boxes" if boxes else "")
        + ". Its weights stay as they are, so it keeps all its classes.",
        *(f"Note on {note}" for note in data.notes),
        "Validation images are first used to measure the accuracy, and then as examples too.",
    ]


class ProgressLogger:
    """A table with a row for each validation and, on a terminal, a progress bar below it."""

    def __init__(self, console: Console, boxes: bool, image_labels: bool) -> None:
        self._console = console
        columns = _DETECTOR_COLUMNS if boxes else _CLASSIFIER_COLUMNS
        self._headings = {
            key: heading.rjust(_MIN_COLUMN_WIDTH)
            for key, heading in columns.items()
            if image_labels or key not in _JOINT_ONLY
        }
        self._progress, self._elapsed = 0.0, 0.0
        self._latest: dict[str, float] = {}
        self._live = Live(
            console=console, get_renderable=self._render, refresh_per_second=2, transient=True
        )

    def __enter__(self) -> Self:
        self.print(" ".join(["left".rjust(_MIN_COLUMN_WIDTH), *self._headings.values()]))
        if self._console.is_terminal:
            self._live.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._live.stop()

    def print(self, text: str) -> None:
        self._console.print(text)

    def log_step(self, progress: float, elapsed: float, logs: Mapping[str, float]) -> None:
        self._progress, self._elapsed = progress, elapsed
        self._latest.update(logs)

    def log_validation(self, progress: float, row: Mapping[str, float], improved: bool) -> None:
        self.log_step(progress, row["seconds"], row)
        self.print(self._format_row() + ("*" if improved else ""))

    def _time_left(self) -> str:
        if self._elapsed < 2 and self._progress < 0.01:  # too early to estimate
            return "?"
        return format_duration(self._elapsed * (1 / max(self._progress, 1e-9) - 1))

    def _format_row(self) -> str:
        cells = (
            (f"{self._latest[key]:.3f}" if key in self._latest else "").rjust(len(heading))
            for key, heading in self._headings.items()
        )
        return " ".join([self._time_left().rjust(_MIN_COLUMN_WIDTH), *cells])

    def _render(self) -> Group:
        bar = Table.grid(padding=(0, 1))
        bar.add_row(
            ProgressBar(total=1, completed=self._progress, width=44),
            f"{self._progress:4.0%}  {format_duration(self._elapsed)} done, {self._time_left()} "
            "left",
        )
        return Group(self._format_row(), bar)
