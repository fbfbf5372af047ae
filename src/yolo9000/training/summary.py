"""The end of a run: its metrics, figures and report are written, and its results printed."""

import io
import math
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from PIL import Image
from rich.console import Console

from yolo9000.arrays import subsample_evenly
from yolo9000.data.assignment import ImageLabelAssigner
from yolo9000.data.batches import BatchLoader, BatchStatistics
from yolo9000.data.images import get_array_size, read_image
from yolo9000.data.sample import Sample
from yolo9000.files import write_atomically, write_json
from yolo9000.inference.classifier import Classifier
from yolo9000.inference.detector import Detector
from yolo9000.inference.loading import load
from yolo9000.report.drawing import draw_boxes, draw_detections, draw_ground_truth, make_image_grid
from yolo9000.report.html import REPORT, Section, write_report
from yolo9000.report.tables import create_console, print_metrics
from yolo9000.training import run_directory
from yolo9000.training.datasets import TrainingData
from yolo9000.training.plan import Plan
from yolo9000.training.progress import format_duration
from yolo9000.training.validation import Validation, compute_existing_file_mask

if TYPE_CHECKING:
    from yolo9000.training.incremental import AddClassesResult
    from yolo9000.training.trainer import TrainingResult

History = Sequence[dict[str, float]]

DETECTIONS_DRAWN, VIEWS_DRAWN, ASSIGNMENTS_DRAWN = 6, 8, 12
MAX_TOP_WARNINGS = 5  # a long list of skipped files would push the report's metrics off the screen
MIN_DETECTED_FRACTION = (
    0.5  # of the images with image-level labels, in which an object must be detected
)

# When a run counts as undertrained.
GOOD_METRIC, POOR_METRIC = 0.85, 0.5
MIN_GAIN = 0.1  # over the second half; runs that were long enough gained less than this
# The accuracy on image-level labels ignores boxes and confidences, so it overstates their mAP.
GOOD_ACCURACY, MIN_ACCURACY_GAIN = 0.95, 0.03
FEW_STEPS = 300
_METRIC_NAMES = {
    "label_accuracy": "accuracy on image-level labels, counting even faint detections,",
    "top1": "accuracy",
    "map50": "mAP50",
}


class _Summary(NamedTuple):
    """`facts` were printed when the run began, and `results` are printed now."""

    title: str
    evaluation: Any
    metrics: dict[str, Any]
    facts: list[str]
    results: list[str]
    warnings: list[str]
    sections: list[Section]


def finish_training(
    plan: Plan,
    batches: BatchLoader,
    validation: Validation,
    outcome: "TrainingResult",
    directory: Path,
    facts: list[str],
    console: Console,
) -> tuple[Any, dict[str, Any]]:
    """Returns the best model, and the content of metrics.json."""
    model, best, history = load(directory), outcome.best, outcome.history
    validation.drop_missing_images()
    now = validation.left_out, model.spec.thresholds
    if best is None or (best.left_out, best.thresholds) != now:
        # A resumed run uses Keras as its validations did, so that it reports the same metrics.
        best = validation.evaluate(model if best else type(model).of(model.model))
    statistics, counts = outcome.statistics, {}
    if plan.data.boxed:
        counts["boxes_seen"] = statistics.box_count
        counts["boxes_without_predictor"] = statistics.unassigned_box_count
    metrics = {
        "data": plan.data.name,
        "model": plan.initializer.name,
        **best.evaluation.to_json(),
        **best.logs,
        "best_step": outcome.best_step,
        "steps": history[-1]["step"],
        "seconds": history[-1]["seconds"],
        "input_size": list(plan.spec.input_size),
        "skipped_steps": outcome.skipped_steps,
        "undertrained": _format_undertraining_warning(plan, history),
        **counts,
        "history": history,
    }
    skipped = [location for defect in validation.log.get_defects() for location in defect.locations]
    skipped += statistics.image_errors
    summary = _Summary(
        f"{plan.initializer.name} on {plan.data.name}",
        best.evaluation,
        metrics,
        facts,
        _format_results(metrics),
        [*_format_warnings(metrics), *(f"Warning: skipped: {location}" for location in skipped)],
        build_report_figures(plan, batches, validation, history, model, directory),
    )
    return model, _write_results(summary, directory, console)


def finish_adding(
    added: "AddClassesResult",
    title: str,
    data: TrainingData,
    directory: Path,
    facts: list[str],
    console: Console,
) -> tuple[Any, dict[str, Any]]:
    """Save the model with its new classes. Returns it, and the content of metrics.json."""
    run_directory.save_model(added.model, directory / run_directory.MODEL)
    metrics = {
        "data": data.name,
        **added.evaluation.to_json(),
        "label_found": added.found_fraction,
        "label_accuracy": added.evaluation.top1,
        "seconds": added.seconds,
        "input_size": list(added.model.spec.input_size),
    }
    problem = added.box_warning
    if added.found_fraction < MIN_DETECTED_FRACTION:
        problem = f"the model finds no object in {1 - added.found_fraction:.0%} of the photos"
    warning = (
        f"Warning: {problem}. It will miss these classes or locate them badly, which the accuracy "
        "above does not show. Draw boxes on about 40 photos, and add them with --data."
    )
    warnings = [warning] if problem else []
    shown = subsample_evenly(
        data.image_labelled_val or data.image_labelled, DETECTIONS_DRAWN
    ).load_readable_samples()
    sections = [
        _draw_detections(Detector.of(added.model), shown, directory)
    ]  # quicker than compiling
    summary = _Summary(title, added.evaluation, metrics, facts, added.lines, warnings, sections)
    return load(directory), _write_results(summary, directory, console)


def _write_results(summary: _Summary, directory: Path, console: Console) -> dict[str, Any]:
    """Write the report and metrics.json, and print the results. Returns the metrics as written."""
    from yolo9000.model.backend import get_device

    title, evaluation, metrics, facts, results, warnings, sections = summary
    metrics, results = metrics | {"device": get_device()}, [*results, f"Device: {get_device()}."]
    advice = list(filter(None, [metrics.get("undertrained")]))
    notices = [*advice, *warnings[:MAX_TOP_WARNINGS]]
    facts = [*facts, *results, *warnings[MAX_TOP_WARNINGS:]]
    write_report(directory / REPORT, title, evaluation, facts, sections, notices)
    write_json(directory / run_directory.METRICS, metrics)  # this marks the run as finished
    (directory / run_directory.CHECKPOINT).unlink(missing_ok=True)

    console.print("\n".join(["", *results, ""]))
    print_metrics(console, evaluation)
    for line in advice:
        console.print(line, style="bold")
    for warning in warnings:
        create_console().print(warning)
    console.print(f"Model:  {directory / run_directory.MODEL}\nReport: {directory / REPORT}")
    return metrics


def _format_results(metrics: dict[str, Any]) -> list[str]:
    lines = [
        f"Trained {metrics['steps']} steps in {format_duration(metrics['seconds'])}; "
        f"the model of step {metrics['best_step']} is kept."
    ]
    lost = metrics.get("boxes_without_predictor", 0) / max(1, metrics.get("boxes_seen", 0))
    if lost >= 0.001:
        lines.append(
            f"{lost:.1%} of the ground-truth boxes could not be assigned to an anchor. "
            "Raise --size."
        )
    return lines


def _format_warnings(metrics: dict[str, Any]) -> list[str]:
    lines = []
    if count := metrics["skipped_steps"]:
        lines.append(
            f"Warning: {count} steps were skipped, as the loss or gradient was not finite."
        )
    if metrics.get("label_found", 1) < MIN_DETECTED_FRACTION:
        lines.append(
            f"Warning: the detector finds nothing in {1 - metrics['label_found']:.0%} of the "
            "images with image-level labels, so it learns little from them. Train for longer, "
            "check that the tree puts those labels under the correct class with boxes, or draw "
            "boxes on a few of those images."
        )
    return lines


def _format_undertraining_warning(plan: Plan, history: History) -> str | None:
    from_scratch = plan.initializer.load_into is None
    if not (reason := detect_undertraining(history, from_scratch)):
        return None
    if epochs := plan.length.epochs:
        hints = [f"Train for longer, such as with --epochs {4 * epochs}."]
    else:
        minutes = math.ceil(4 * (plan.seconds or history[-1]["seconds"]) / 60)
        hints = [f"Train for longer, such as with --minutes {minutes}."]
    if from_scratch:
        hints.append("On photos, a pretrained backbone learns far quicker: --model dinov2.")
    return f"The model is undertrained: {reason}. {' '.join(hints)}"


def detect_undertraining(history: History, from_scratch: bool) -> str | None:
    """The first sign in the validation metrics that more training would help, if there is one."""
    steps = history[-1]["step"]
    for key, name in _METRIC_NAMES.items():
        if key not in history[-1]:
            continue
        best, last = max(row[key] for row in history), history[-1][key]
        if best >= (GOOD_ACCURACY if key == "label_accuracy" else GOOD_METRIC):
            continue
        first_half = [row[key] for row in history if row["step"] <= steps / 2]
        min_gain = MIN_ACCURACY_GAIN if key == "label_accuracy" else MIN_GAIN
        if len(first_half) > 1 and last - max(first_half) >= min_gain:
            return (
                f"its validation {name} was still rising, from {max(first_half):.2f} to "
                f"{history[-1][key]:.2f} in the second half"
            )
        if steps < FEW_STEPS:
            return f"its validation {name} is {best:.2f} after only {steps} steps"
        if best < POOR_METRIC and from_scratch:
            return f"its validation {name} is only {best:.2f}, from no pretrained weights"
    return None


def build_report_figures(
    plan: Plan,
    batches: BatchLoader,
    validation: Validation,
    history: list[dict[str, float]],
    model: Detector | Classifier,
    directory: Path,
) -> list[Section]:
    """The report's figures. The curves and the detections are also written as files."""
    from yolo9000.report.plots import TRAINING_CAPTION, plot_training_curves

    with write_atomically(directory / run_directory.CURVES) as temporary_path:
        (curves := plot_training_curves(history)).savefig(temporary_path, dpi=110)
    sections = [Section("Training", curves, TRAINING_CAPTION)]
    if isinstance(model, Detector):
        labelled = subsample_evenly(
            validation.image_labelled, DETECTIONS_DRAWN // 2
        ).load_readable_samples()
        boxed = subsample_evenly(
            validation.boxed, DETECTIONS_DRAWN - len(labelled)
        ).load_readable_samples()
        sections.append(_draw_detections(model, boxed + labelled, directory))
        chosen = subsample_evenly(plan.data.image_labelled, ASSIGNMENTS_DRAWN)
        if samples := chosen[compute_existing_file_mask(chosen)].load_readable_samples():
            sections.append(_draw_assignments(model, plan.label_rule, samples))
    return [*sections, _draw_augmented_views(batches, plan.data.tree.labels)]


def _draw_detections(detector: Detector, samples: list[Sample], directory: Path) -> Section:
    images = (read_image(sample.image, detector.spec.intensity_range) for sample in samples)
    image_grid = make_image_grid(
        [draw_detections(i, detector.detect(i), detector.tree) for i in images]
    )
    image_grid.save(content := io.BytesIO(), "jpeg", quality=90)  # Pillow ignores a short write
    with write_atomically(directory / run_directory.SAMPLES) as temporary_path:
        temporary_path.write_bytes(content.getvalue())
    caption = "What detect reports on validation images. Each number is a confidence, from 0 to 1."
    return Section("Detections", image_grid, caption)


def _draw_assignments(
    detector: Detector, rule: ImageLabelAssigner, samples: list[Sample]
) -> Section:
    def draw(sample: Sample) -> Image.Image:
        tree, pixels = detector.tree, read_image(sample.image, detector.spec.intensity_range)
        (candidates,) = detector.predict_candidates([detector.preprocess(pixels)], 0.001)
        labels = list(sample.image_labels) if len(candidates) else []
        choices = [rule.choose_box(tree, sample, label, candidates) for label in labels]
        boxes, scores = (
            candidates.boxes[[row for row, _ in choices]],
            [score for _, score in choices],
        )
        return draw_boxes(pixels, boxes, labels, [tree.labels[label] for label in labels], scores)

    caption = (
        "For some training images, the predicted box that each image-level label mainly "
        "supervises, with its confidence. A label on the wrong object trains the model on noise."
    )
    image_grid = make_image_grid(list(map(draw, samples)), 4, 400)
    return Section("Boxes assigned to image-level labels", image_grid, caption)


def _draw_augmented_views(batches: BatchLoader, names: Any) -> Section:
    drawn, rng = [], np.random.default_rng(0)
    views = batches.source.load_views(batches.make_request(0), rng, BatchStatistics())
    for view in subsample_evenly(views, VIEWS_DRAWN):
        labels = view.boxes, view.labels, view.ignored, view.image_labels
        sample = Sample(Path(), get_array_size(view.pixels), *labels)
        drawn.append(draw_ground_truth(view.pixels, sample, names))
    caption = "One batch as the network saw it. A box around a whole image is an image-level label."
    return Section("Augmented samples", make_image_grid(drawn, 4, 400), caption)
