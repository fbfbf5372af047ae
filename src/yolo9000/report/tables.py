"""An evaluation as a table with definitions: the text that the terminal and the report share."""

from collections.abc import Iterator
from statistics import fmean
from typing import NamedTuple

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.padding import Padding
from rich.table import Table

from yolo9000.errors import format_list
from yolo9000.scoring.hierarchical import HierarchicalMetrics
from yolo9000.scoring.results import ClassifierEvaluation, Evaluation

_DEFINITIONS = {
    "AP50": "average precision, the area under the precision-recall curve; 1 is perfect. A true "
    "positive overlaps a ground-truth box with an IoU (intersection over union) of at least 0.5",
    "AP50-95": "the mean AP over the IoU thresholds 0.5, 0.55, ..., 0.95, which needs tight boxes",
    "threshold": "the confidence threshold at which the columns to its right are measured",
    "detected": "the number of detections of this class or its descendants",
    "precision": "the fraction of those detections that are true positives",
    "recall": "the fraction of the ground-truth boxes that are detected",
    "count error": "the mean absolute error in the number of objects in an image",
    "correct": "detect predicts the image's label, or a descendant of it",
    "coarser": "detect is not confident enough, and predicts an ancestor of that label",
    "wrong": "detect predicts another class",
    "not found": "detect reports no such object above the confidence threshold",
    "top-1": "the fraction of the images whose most likely class is correct",
}


class Summary(NamedTuple):
    """The metrics on boxes, or on image-level labels, as text.

    Attributes:
        rows: A table, whose first row holds the headings.
        lines: Further metrics, which follow the table.
    """

    evaluation: Evaluation | ClassifierEvaluation
    title: str
    headline: str
    rows: list[list[str]]
    lines: list[str]

    @property
    def definitions(self) -> list[str]:
        return [f"{name}: {_DEFINITIONS[name]}." for name in self.rows[0] if name in _DEFINITIONS]


def build_summaries(evaluation: Evaluation | ClassifierEvaluation) -> list[Summary]:
    """In a joint run the image-level labels come first, since they have the classes of interest."""
    if isinstance(evaluation, ClassifierEvaluation):
        return [_build_image_label_summary(evaluation)]
    first = [_build_image_label_summary(evaluation.image_labels)] if evaluation.image_labels else []
    return [*first, _build_box_summary(evaluation)]


def create_console(quiet: bool = False) -> Console:
    """A console on which users' labels and paths are never read as markup."""
    return Console(markup=False, emoji=False, highlight=False, soft_wrap=True, quiet=quiet)


def print_metrics(console: Console, evaluation: Evaluation | ClassifierEvaluation) -> None:
    for summary in build_summaries(evaluation):
        console.print(f"{summary.title}\n{summary.headline}")
        print_table(console, summary.rows)
        console.print("\n".join(f"  {line}" for line in summary.definitions), style="dim")
        console.print("\n".join([*summary.lines, ""]))


def print_table(console: Console, rows: list[list[str]]) -> None:
    """The first row holds the headings."""
    (first, *others), *body = rows
    table = Table(box=box.SIMPLE_HEAD, collapse_padding=True, pad_edge=False, show_edge=False)
    table.add_column(first, overflow="fold")
    for position, name in enumerate(others, start=1):  # a heading wraps before a class's name does
        words = [*name.split(), *(row[position] for row in body)]
        table.add_column(name, justify="right", width=max(map(cell_len, words)))
    label_width = max(cell_len(row[0]) for row in rows)
    if label_width + sum((column.width or 0) + 2 for column in table.columns[1:]) > console.width:
        table.padding = 0
    for row in body:
        table.add_row(*row)
    console.print(Padding(table, (1, 0), expand=False))


def format_thresholds(evaluation: Evaluation) -> str:
    """A phrase for the confidence thresholds of `evaluation.at_threshold`."""
    threshold = evaluation.at_threshold.score
    if threshold is None:
        return "the model's confidence thresholds"
    if evaluation.score is not None:
        return f"a confidence threshold of {threshold:g}"
    whose = "best" if evaluation.thresholds is None else "model's"
    return f"the {whose} confidence threshold of {threshold:g}"


def _build_box_summary(evaluation: Evaluation) -> Summary:
    aps, point = evaluation.per_class, evaluation.at_threshold
    headings = "threshold", "detected", "precision", "recall", "count error"
    rows: list[list[object]] = [["class", "boxes", "AP50", "AP50-95", *headings]]
    for name, counts in point.per_class.items():
        threshold = "several" if counts.score is None else f"{counts.score:g}"
        metrics = counts.detections, counts.precision, counts.recall, counts.count_error
        rows.append([name, aps[name].boxes, aps[name].ap50, aps[name].ap50_95, threshold, *metrics])
    boxes = sum(class_ap.boxes for class_ap in aps.values())
    detections = sum(counts.detections for counts in point.per_class.values())
    error = fmean(counts.count_error for counts in point.per_class.values())
    means = evaluation.map50, evaluation.map50_95
    rows.append(["all", boxes, *means, "", detections, point.precision, point.recall, error])
    headline = (
        f"The mAP50 is {evaluation.map50:.3f}, and the mAP50-95 is {evaluation.map50_95:.3f}. At "
        f"{format_thresholds(evaluation)} there are {detections} detections for {boxes} "
        "ground-truth boxes."
    )
    title = f"{evaluation.matches.protocol.title} on {evaluation.images} {evaluation.split} images"
    return Summary(evaluation, title, headline, _as_text(rows), list(_format_box_lines(evaluation)))


def _format_box_lines(evaluation: Evaluation) -> Iterator[str]:
    yield "The last row sums the boxes and detections, and averages the rest over the classes"
    low, high = evaluation.interval
    yield f"95% confidence interval of mAP50, from resampling the images: {low:.3f} to {high:.3f}"
    yield (
        "Confidence threshold with the highest F1 (the harmonic mean of precision and recall) on "
        f"these images: {evaluation.best_score:g}"
    )
    if coarser := evaluation.at_threshold.coarser.sum():
        yield f"Boxes that count as missed, but were detected with an ancestor's label: {coarser}"
    if evaluation.coco:
        metrics = (f"{name} {v:.3f}" for name, v in evaluation.coco.items() if v is not None)
        yield (
            "COCO's AP and average recall (AR) over IoU thresholds of 0.5 to 0.95, where s, m and "
            f"l are small, medium and large boxes: {', '.join(metrics)}"
        )
    for boxed in (True, False) if evaluation.unboxed else ():
        if (mean := evaluation.map50_of(boxed)) is not None:
            yield f"Classes trained {'with' if boxed else 'without'} boxes: mAP50 {mean:.3f}"
    for depth, aps in evaluation.per_level.items():
        yield f"Level {depth} of the tree: mAP50 {fmean(aps.values()):.3f} ({format_list(aps, 5)})"
    if not evaluation.image_labels:  # measured on coarse boxes, these would hide wrong subtypes
        yield from _format_hierarchical_lines(evaluation.hierarchical)


def _build_image_label_summary(result: ClassifierEvaluation) -> Summary:
    def compute_fractions(*labels: str) -> dict[str, float]:
        return result.compute_outcome_fractions(*labels) if result.of_detector else {}

    overall = compute_fractions()
    rows: list[list[object]] = [
        ["class", "images", *overall, "top-1"],
        *(
            [name, n, *compute_fractions(name).values(), top1]
            for name, (n, top1) in result.per_class.items()
        ),
        ["all", result.images, *overall.values(), result.top1],
    ]
    if result.of_detector:
        headline = (
            "The predicted label is correct for {:.0%}, coarser for {:.0%} and wrong for {:.0%}. "
            "Nothing is detected in {:.0%}.".format(*overall.values())
        )
        lines = [f"Accuracy with --leaf, which never predicts a coarser label: {result.top1:.0%}"]
        if fractions := result.compute_empty_fractions():
            headline = headline.replace("Nothing is detected in", "It is uncertain for")
            lines = [
                "{kept:.0%} of the images with objects are kept, and {set_aside:.0%} of the empty "
                "ones are set aside.".format(**fractions)
            ]
    else:
        headline = f"The top-1 accuracy is {result.top1:.0%}."
        lines = [f"Top-5 accuracy, where the five most likely classes count: {result.top5:.3f}"]
    if not result.images:
        headline, rows, lines = "There are too few validation images to measure it.", rows[:1], []
    title = f"Accuracy on {result.images} {result.split} images with image-level labels"
    lines += _format_hierarchical_lines(result.hierarchical)
    return Summary(result, title, headline, _as_text(rows), lines)


def _format_hierarchical_lines(metrics: HierarchicalMetrics | None) -> Iterator[str]:
    if metrics:
        yield (
            f"Hierarchical precision {metrics.precision:.3f} and recall {metrics.recall:.3f}: "
            "precision and recall of the labels, where each label also stands for all its ancestors"
        )
    if metrics and metrics.mistake_severity is not None:
        yield (
            f"Mistake severity {metrics.mistake_severity:.2f}: the mean height of the lowest "
            "common ancestor of a wrong label and the ground truth; 1 means that they are siblings"
        )


def _as_text(rows: list[list[object]]) -> list[list[str]]:
    return [[f"{cell:.3f}" if isinstance(cell, float) else str(cell) for cell in r] for r in rows]
