"""What `check` found in a dataset: printed in the terminal, or written as an HTML page."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from rich.console import Console

from yolo9000.arrays import subsample_evenly
from yolo9000.boxes import compute_shape_iou
from yolo9000.data import statistics
from yolo9000.data.checking import Findings
from yolo9000.data.images import read_image
from yolo9000.data.sample import Sample, Samples
from yolo9000.data.spec import ModelSpec
from yolo9000.report import html
from yolo9000.report.drawing import draw_ground_truth, make_image_grid
from yolo9000.report.plots import create_figure, plot_label
from yolo9000.report.tables import print_table

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_PRINTED_LOCATIONS, MAX_PAGE_LOCATIONS = 10, 2000  # of each kind of defect
SAMPLES_DRAWN = 12
SAMPLES_FOR_ANCHORS = 2000
MAX_BARS, MAX_COLOURS, MAX_DOTS = 60, 9, 5000


class PlannedModel(NamedTuple):
    """The model that training would choose by default, and the lines that describe it."""

    spec: ModelSpec
    lines: list[str]


def print_findings(console: Console, findings: Findings, model: PlannedModel | None) -> None:
    console.print(_format_headline(findings))
    print_table(console, _count_rows(findings))
    for defect in findings.defects:
        console.print(defect.advice)
        for location in _truncate_locations(defect.locations, MAX_PRINTED_LOCATIONS):
            console.print(f"  {location}")
    if not findings.defects:
        console.print("No defects.")
    if model:
        console.print(
            "\n".join(["", "With default options, training would start as follows.", *model.lines])
        )


def write_findings(findings: Findings, model: PlannedModel | None, path: Path) -> None:
    """One page with the defects, the counts, plots and sample images."""
    html.write_page(Path(path), _format_headline(findings), _render_page_parts(findings, model))


def _format_headline(findings: Findings) -> str:
    counts = findings.images, findings.boxes, len(findings.classes)
    return "{}: {} images, {} boxes, {} classes".format(findings.name, *counts)


def _count_rows(findings: Findings) -> list[list[str]]:
    splits = findings.splits
    columns = [*map(findings.per_class_in, splits), findings.per_class]
    return [
        ["class", *splits, "all"],
        *([name, *(str(column[name]) for column in columns)] for name in findings.classes),
        ["(all boxes)", *(str(len(s.boxes)) for s in splits.values()), str(findings.boxes)],
        ["(images)", *(str(len(s)) for s in splits.values()), str(findings.images)],
    ]


def _truncate_locations(locations: tuple[str, ...], limit: int) -> list[str]:
    rest = (
        [f"and {len(locations) - limit} more; --json lists all"] if len(locations) > limit else []
    )
    return [*locations[:limit], *rest]


def _render_page_parts(findings: Findings, model: PlannedModel | None) -> Iterator[str]:
    yield html.render_element("h2", "Defects" if findings.defects else "No defects")
    for defect in findings.defects:
        yield html.render_collapsed_list(
            defect.advice, _truncate_locations(defect.locations, MAX_PAGE_LOCATIONS)
        )
    yield html.render_element("h2", "Classes")
    yield html.render_table(_count_rows(findings))
    if not findings.images:
        return
    yield html.render_figure(
        _plot_class_balance(findings), "The number of labels of each class, by split."
    )
    everything = Samples.concatenate(findings.splits.values())
    if model:
        yield html.render_element("h2", "The default model")
        yield html.render_element("p", " ".join(model.lines))
    if model and model.spec.is_detector:
        boxed = everything[
            subsample_evenly(np.flatnonzero(everything.count_boxes()), SAMPLES_FOR_ANCHORS)
        ]
        yield html.render_figure(*_plot_box_sizes(list(boxed), findings.classes, model.spec))
    yield html.render_element("h2", "Samples")
    samples = list(subsample_evenly(everything, SAMPLES_DRAWN))
    drawn = [draw_ground_truth(read_image(s.image), s, findings.classes) for s in samples]
    names = ", ".join(sample.path.name for sample in samples)
    caption = f"The ground truth as training will read it, in {names}"
    yield html.render_figure(make_image_grid(drawn, 4, 400), caption)


def _plot_class_balance(findings: Findings) -> "Figure":
    """A bar for each class. Of many, some are picked evenly from the commonest to the rarest."""
    totals = findings.per_class
    names = subsample_evenly(sorted(totals, key=lambda name: -totals[name]), MAX_BARS)
    figure = create_figure(10, 1.2 + 0.25 * len(names))
    axes, start = figure.subplots(), np.zeros(len(names))
    for split in findings.splits:
        counts = np.array(list(map(findings.per_class_in(split).get, names)))
        axes.barh(range(len(names)), counts, left=start, label=split)
        start += counts
    axes.set_yticks(range(len(names)), [plot_label(n, findings.classes.index(n)) for n in names])
    axes.invert_yaxis()
    axes.legend(loc="lower right")
    return figure


def _plot_box_sizes(
    samples: list[Sample], classes: Sequence[str], spec: ModelSpec
) -> tuple["Figure", str]:
    """The sizes of the boxes in the model's input, beside its anchors if any, and a caption."""
    box_sizes = statistics.compute_input_box_sizes(samples, spec.input_size, spec.resize)
    labels = subsample_evenly(np.concatenate([sample.labels for sample in samples]), MAX_DOTS)
    dots = subsample_evenly(box_sizes, MAX_DOTS)

    figure = create_figure(11, 4.4)
    scatter, histogram = figure.subplots(1, 2)
    counts = np.bincount(labels[labels >= 0])
    common = [n for n in np.argsort(-counts)[:MAX_COLOURS].tolist() if counts[n]]
    scatter.scatter(*dots[~np.isin(labels, common)].T, s=6, color="lightgrey")
    for label in common:
        name = plot_label(classes[label], label)
        scatter.scatter(*dots[labels == label].T, s=6, alpha=0.6, label=name)
    caption = (
        f"At the default input size of {spec.input_size[0]}x{spec.input_size[1]}, "
        f"{np.mean(box_sizes.min(axis=1) < 4):.1%} of the boxes have a side of under 4 pixels."
    )
    if spec.grid.is_anchor_free:
        histogram.hist(box_sizes.min(axis=1), 40)
        histogram.set(xlabel="input pixels", ylabel="boxes", title="Shorter sides")
    else:
        anchors = np.concatenate([scale.anchors for scale in spec.grid.scales])
        best_ious = compute_shape_iou(box_sizes, anchors).max(axis=1)
        scatter.scatter(*anchors.T, s=90, marker="x", color="black", label="anchors")
        histogram.hist(best_ious, np.linspace(0, 1, 41))
        histogram.set(xlabel="IoU with the closest anchor", ylabel="boxes", title="Anchor fit")
        caption += f" {len(anchors)} anchors fit them with a mean IoU of {best_ious.mean():.2f}."
    scatter.set(xlabel="width in input pixels", ylabel="height", title="Box sizes")
    scatter.legend(fontsize=8)
    return figure, caption
