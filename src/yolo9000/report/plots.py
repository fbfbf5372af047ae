"""The figures of a report: training curves, and the plots and images of an evaluation.

A figure comes with a caption that says how to read it. Matplotlib is imported on first use.
"""

from collections.abc import Iterator
from enum import IntEnum
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from PIL import Image

from yolo9000.data.images import read_image
from yolo9000.errors import InputError
from yolo9000.report.drawing import draw_boxes, find_font, make_image_grid
from yolo9000.report.tables import format_thresholds
from yolo9000.scoring.average_precision import CURVE_RECALLS
from yolo9000.scoring.operating_point import THRESHOLDS
from yolo9000.scoring.protocols import find_greedy_matches
from yolo9000.scoring.results import COARSER, NOT_FOUND, OTHER, ClassifierEvaluation, Evaluation

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_LABEL_LENGTH = 28
MAX_NAMED_CURVES = 20
MAX_CONFUSION_CLASSES = 30
WORST_IMAGES = 4
MAX_BOXES_DRAWN = 300

_LOSSES = ("loss", "box", "object", "background", "class", "image_label")
_METRICS = {
    "map50": "validation mAP50",
    "map50_95": "validation mAP50-95",
    "label_accuracy": "validation accuracy on image-level labels",
    "top1": "validation top-1",
    "top5": "validation top-5",
    "recall": "training recall",
}
TRAINING_CAPTION = (
    "Each point is one validation. The training loss should fall. Its terms are localisation "
    "(box), objectness on objects (object) and elsewhere (background), and classification from "
    "boxes (class) and from image-level labels (image_label). The metrics should rise and then "
    "level off. Training recall is the fraction of the ground-truth boxes whose assigned anchor "
    "predicts a box with an IoU above 0.5. The accuracy on image-level labels uses the most "
    "likely class, at a confidence threshold of 0.1."
)
WORST_IMAGES_LEGEND = (
    "On the left is the ground truth: green boxes were detected, and blue ones were missed. On "
    "the right are the detections: green ones are true positives, red ones are false positives "
    "(FP), and pink ones have a coarser label than this dataset's classes. A false positive may "
    "also be a real object that was not labelled."
)


def create_figure(width: float, height: float) -> "Figure":
    """An empty figure of this size in inches."""
    from matplotlib.figure import Figure

    return Figure((width, height), layout="constrained")


def plot_label(label: str, number: int) -> str:
    """A class name that Matplotlib shows as written, or the class number if its font cannot.

    Matplotlib reads `$` as the start of a formula, and leaves a name with a leading `_` out of
    the legend.
    """
    if getattr(find_font(label, 10), "path", None) != getattr(find_font("", 10), "path", None):
        return f"#{number}"
    short = label if len(label) <= MAX_LABEL_LENGTH else label[: MAX_LABEL_LENGTH - 1] + "…"
    return " " * short.startswith("_") + short.replace("$", r"\$")


def plot_training_curves(history: list[dict[str, float]]) -> "Figure":
    """The losses and the metrics against time. Its caption is `TRAINING_CAPTION`."""
    figure = create_figure(11, 4)
    losses, metrics = figure.subplots(1, 2)
    seconds = [row["seconds"] for row in history]
    for axes, labels in ((losses, {key: key for key in _LOSSES}), (metrics, _METRICS)):
        for key, label in labels.items():
            if key in history[-1] and (key != "image_label" or "label_accuracy" in history[-1]):
                axes.plot(seconds, [row.get(key) for row in history], ".-", label=label)
        axes.set_xlabel("seconds")
        axes.grid(alpha=0.3)
        axes.legend()
    losses.set(title="Training loss", yscale="log")
    metrics.set(title="Metrics", ylim=(0, 1.02))
    return figure


def plot_precision_curves(evaluation: Evaluation) -> tuple["Figure", str]:
    figure, (styles, remark) = create_figure(9, 5), _choose_line_styles(evaluation)
    axes = figure.subplots()
    for label, style in zip(evaluation.labels.values(), styles, strict=True):
        if "label" in style:
            style["label"] += f" {evaluation.matches.per_class[label].ap50:.2f}"
        axes.plot(CURVE_RECALLS, evaluation.matches.compute_precision_curve(label), **style)
    axes.set(xlabel="recall", ylabel="precision", xlim=(0, 1.01), ylim=(0, 1.02))
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right upper", fontsize=9)
    return figure, (
        "Each class's detections are ranked separately, as with detect --classes. Lowering the "
        "confidence threshold moves to the right along a curve: more of the ground-truth boxes are "
        "detected (recall), and fewer of the detections are true positives (precision). The area "
        f"under a curve is the class's AP50, which the legend gives.{remark}"
    )


def plot_threshold_curves(evaluation: Evaluation) -> tuple["Figure", str]:
    figure, (styles, remark) = create_figure(11, 4.6), _choose_line_styles(evaluation)
    left, right = figure.subplots(1, 2)
    sweep, per_class = evaluation.sweep, evaluation.at_threshold.per_class.values()
    for axes, curves in ((left, sweep.f1), (right, sweep.relative_count_error)):
        for curve, style, counts in zip(curves, styles, per_class, strict=True):
            axes.plot(THRESHOLDS, curve, **style)
            if counts.score is not None and "label" in style:
                height = np.interp(counts.score, THRESHOLDS, curve)
                axes.plot(counts.score, height, "o", color=style["color"])
        axes.set(xlabel="confidence threshold", xlim=(0, 1))
        axes.grid(alpha=0.3)
    left.set(title="F1", ylim=(0, 1.02))
    right.set(title="Error of the total count", ylim=(-1.02, 1.02))
    right.yaxis.set_major_formatter("{x:.0%}")
    right.axhline(0, color="black", linewidth=0.8)
    figure.legend(*left.get_legend_handles_labels(), loc="outside right upper", fontsize=9)
    return figure, (
        "The effect of the confidence threshold, --score. F1 is the harmonic mean of precision and "
        "recall: 1 means no false positives and no missed boxes. The count error is above 0 where "
        "there are more detections than ground-truth boxes. The dots are at "
        f"{format_thresholds(evaluation)}.{remark}"
    )


def _choose_line_styles(evaluation: Evaluation) -> tuple[list[dict[str, Any]], str]:
    """Each class's line style, and a sentence for the caption if the legend omits some classes."""
    classes = evaluation.per_class
    named = sorted(classes, key=lambda name: -classes[name].boxes)[:MAX_NAMED_CURVES]
    styles: list[dict[str, Any]] = []
    for name, number in evaluation.labels.items():
        if name in named:
            dashed, colour = divmod(named.index(name), 10)
            line, label = "--" if dashed else "-", plot_label(name, number)
            styles.append({"linestyle": line, "color": f"C{colour}", "label": label})
        else:
            styles.append({"color": "lightgrey", "linewidth": 0.7, "zorder": 0})
    remark = f" The legend has only the {MAX_NAMED_CURVES} classes with the most boxes."
    return styles, remark if len(classes) > len(named) else ""


def plot_box_confusion(evaluation: Evaluation) -> tuple["Figure", str]:
    point, columns = evaluation.at_threshold, ["(missed)"]
    counts = point.confusion
    if point.coarser.any():
        counts = np.insert(counts, -1, coarser := np.append(point.coarser, 0), axis=1)
        counts[:, -1] -= coarser
        columns = [COARSER, *columns]
    figure, remark = _plot_confusion_matrix(
        counts, list(evaluation.labels), ["(background)"], columns
    )
    return figure, (
        "Each row holds the ground-truth boxes of one class, by the class they were detected as at "
        f"{format_thresholds(evaluation)}. The last row holds the detections that match no "
        f"ground-truth box. {remark}"
    )


def plot_label_confusion(evaluation: ClassifierEvaluation) -> tuple["Figure", str]:
    rows, names = evaluation.confusion.values(), list(evaluation.confusion)
    extra = [name for name in (COARSER, OTHER, NOT_FOUND) if any(name in row for row in rows)]
    counts = np.array([[row.get(name, 0) for name in (*names, *extra)] for row in rows])
    figure, remark = _plot_confusion_matrix(counts, names, [], extra)
    other = f"{OTHER} is any class that none of these images has. " if OTHER in extra else ""
    return figure, (
        "Each row holds the images with one ground-truth label, by the label that the model "
        f"predicted. {other}{remark}"
    )


def _plot_confusion_matrix(
    counts: np.ndarray, names: list[str], extra_rows: list[str], extra_columns: list[str]
) -> tuple["Figure", str]:
    """The plot of (names + extra rows, names + extra columns) counts, and its caption's end."""
    size = len(names)
    errors = counts.sum(axis=0)[:size] + counts.sum(axis=1)[:size] - 2 * counts.diagonal()[:size]
    shown = sorted(np.argsort(-errors, kind="stable")[:MAX_CONFUSION_CLASSES].tolist())
    cells = np.ix_(*([*shown, *range(size, length)] for length in counts.shape))
    fractions = (counts / np.maximum(counts.sum(axis=1, keepdims=True), 1))[cells]
    counts = counts[cells]
    labels, side = [plot_label(names[row], row) for row in shown], 3.2 + 0.28 * len(shown)
    figure = create_figure(side + 0.6, side)
    axes = figure.subplots()
    axes.imshow(fractions, cmap="Blues", vmin=0, vmax=1)
    for row, column in zip(*counts.nonzero(), strict=True):
        colour = "white" if fractions[row, column] > 0.55 else "black"
        axes.text(column, row, counts[row, column], ha="center", va="center", color=colour, size=8)
    axes.set_xticks(range(counts.shape[1]), [*labels, *extra_columns], rotation=45, ha="right")
    axes.set_yticks(range(len(counts)), [*labels, *extra_rows])
    axes.set(xlabel="predicted", ylabel="ground truth")
    remark = (
        "Correct predictions are on the diagonal, and a cell's shade is its fraction of the row."
    )
    if len(shown) < size:
        remark += f" Only the {len(shown)} classes with the most errors are shown."
    return figure, remark


class Outcome(IntEnum):
    """The outcome of matching a box.

    `get_class_colour` makes these numbers red, blue, green and pink.
    """

    FALSE_POSITIVE = 0
    MISSED = 1
    TRUE_POSITIVE = 2
    COARSER = 3


class _DrawnBox(NamedTuple):
    outcome: Outcome
    text: str
    corners: np.ndarray


def draw_worst_images(evaluation: Evaluation) -> Iterator[tuple[Image.Image, str]]:
    """The images with the most mistakes, as the ground truth beside the detections."""
    mistakes = evaluation.at_threshold.mistakes
    for row in np.argsort(-mistakes, kind="stable")[: min(WORST_IMAGES, np.sum(mistakes > 0))]:
        try:
            pixels = read_image((sample := evaluation.samples[int(row)]).image)
        except InputError:  # saved detections can be evaluated without the image files
            continue
        ground_truth, detections = _list_outcomes(evaluation, row)
        false = sum(box.outcome == Outcome.FALSE_POSITIVE for box in detections)
        missed = sum(box.outcome == Outcome.MISSED for box in ground_truth)
        sides = [_draw_outcomes(pixels, boxes) for boxes in (ground_truth, detections)]
        caption = (
            f"{sample.path.name}: {false} false positive{'' if false == 1 else 's'}, and "
            f"{missed} ground-truth box{'' if missed == 1 else 'es'} missed."
        )
        yield make_image_grid(sides, 2, 560), caption


def _list_outcomes(evaluation: Evaluation, row: int) -> tuple[list[_DrawnBox], list[_DrawnBox]]:
    """One image's ground-truth boxes, and its detections."""
    point, names = evaluation.at_threshold, evaluation.names
    matches, in_image = point.matches, point.matches.detections.image_indices == row
    detections, true_positive = matches.detections[in_image], matches.true_positive[in_image]
    boxes = matches.positives[matches.positives.image_indices == row]
    boxes = boxes[np.isin(boxes.labels, list(evaluation.labels.values()))]
    detected = np.isin(np.arange(len(boxes)), find_greedy_matches(detections[true_positive], boxes))
    ground_truth = [
        _DrawnBox(Outcome.TRUE_POSITIVE, names[label], corners)
        if is_detected
        else _DrawnBox(Outcome.MISSED, f"missed: {names[label]}", corners)
        for is_detected, label, corners in zip(detected, boxes.labels, boxes.corners, strict=True)
    ]
    coarser = point.undecided[point.undecided.image_indices == row]
    return ground_truth, [
        _DrawnBox(outcome, f"{prefix}{label_names[label]} {score:.2f}", corners)
        for outcome, prefix, part, label_names in (
            (Outcome.FALSE_POSITIVE, "FP: ", detections[~true_positive], names),
            (Outcome.COARSER, "coarser: ", coarser, evaluation.matcher.tree.labels),
            (Outcome.TRUE_POSITIVE, "", detections[true_positive], names),
        )
        for label, score, corners in zip(part.labels, part.scores, part.corners, strict=True)
    ]


def _draw_outcomes(pixels: np.ndarray, boxes: list[_DrawnBox]) -> Image.Image:
    """Mistakes come first, so that they lie on top and their labels are placed first."""
    boxes = sorted(boxes, key=lambda box: box.outcome == Outcome.TRUE_POSITIVE)[:MAX_BOXES_DRAWN]
    corners = np.reshape([box.corners for box in boxes], (-1, 4))
    return draw_boxes(pixels, corners, [box.outcome for box in boxes], [box.text for box in boxes])
