"""Show a model's classes, input size, thresholds, origin, licences and metrics."""

from argparse import ArgumentParser
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from yolo9000.errors import format_list

if TYPE_CHECKING:
    from yolo9000.inference.model_info import ModelInfo

MAX_CLASS_ROWS = 30
_METRIC_NAMES = {
    "map50": "mAP50",
    "map50_95": "mAP50-95",
    "label_accuracy": "accuracy on image-level labels",
    "top1": "top-1",
    "top5": "top-5",
}


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "model",
        metavar="MODEL",
        help="base, a .keras file, a run, an export, or Darknet's .weights",
    )
    add(
        "--all", action="store_true", help=f"list every class (default: the first {MAX_CLASS_ROWS})"
    )
    add("--cfg", metavar="FILE", help="Darknet: the .cfg file, if it is not named like the weights")
    add("--names", metavar="FILE", help="Darknet: the class names, or coco or voc")


def run(model: str, **options: Any) -> None:
    from yolo9000.inference.model_info import read_model_info
    from yolo9000.report.tables import create_console, print_table

    row_limit = None if options.pop("all", False) else MAX_CLASS_ROWS
    info, console = read_model_info(Path(model).expanduser(), **options), create_console()
    for heading, text in _describe_model(info):
        console.print(f"{heading + ':' if heading else '':<12}{text}")
    headings, *rows = _build_class_rows(info)
    print_table(console, [headings, *rows[:row_limit]])
    if row_limit and len(rows) > row_limit:
        console.print(f"And {len(rows) - row_limit:,} more classes. --all lists them.")


def _describe_model(info: "ModelInfo") -> Iterator[tuple[str, str]]:
    spec, tree = info.spec, info.spec.tree
    yield "File", str(info.path)
    yield "Task", spec.task
    levels = f", in a tree of {tree.depths.max()} levels" if tree.depths.max() > 1 else ""
    yield "Classes", f"{len(tree):,}{levels}"
    yield "Input", "{} x {}, {}".format(*spec.input_size, spec.resize)
    if spec.is_detector:
        descent = f", tree threshold {spec.tree_threshold:g}" if levels else ""
        yield "Thresholds", f"NMS at IoU {spec.nms:g}{descent}; confidence as in the table"
    yield "Origin", "; ".join(_describe_origin(info)) or "not recorded"
    metrics = {name: info.metrics.get(key) for key, name in _METRIC_NAMES.items()}
    measured = [f"{name} {_format_metric(v)}" for name, v in metrics.items() if v is not None]
    images = f" on {info.metrics.get('images')} validation images"
    yield "Metrics", ", ".join(measured) + images if measured else "not recorded; run `evaluate`"
    licences = [f"{part}: {licence}" for part, licence in info.licences.items()]
    if not info.networks:
        licences.append("Those of the model that it came from, which this file does not record")
    elif info.record or not licences:
        licences.append("The terms of its training data, and of any weights that it started from")
    for index, line in enumerate(licences):
        yield "" if index else "Licences", line


def _describe_origin(info: "ModelInfo") -> Iterator[str]:
    if info.spec.is_ready_made:
        yield "the ready-made model base, or one derived from it"
    if info.spec.darknet:
        yield "Darknet's weights"
    if info.networks:
        yield f"network {format_list(info.networks)}"
    if data := info.metrics.get("data"):
        steps = info.metrics.get("steps")
        yield f"trained on {data}" + (f" for {steps} steps" if steps else "")
    elif info.record:
        yield "its run is unfinished"
    if weights := _get_nested(info.record, "settings", "weights"):
        yield f"started from {weights}"
    if version := _get_nested(info.record, "versions", "yolo9000"):
        yield f"by yolo9000 {version}"


def _build_class_rows(info: "ModelInfo") -> list[list[str]]:
    tree = info.spec.tree
    columns = {"class": list(tree.labels), "id": list(map(str, range(len(tree))))}
    if tree.depths.max() > 1:
        columns["parent"] = [tree.labels[node] if node >= 0 else "" for node in tree.parents]
    if info.spec.is_detector:
        columns["threshold"] = [f"{score:g}" for score in info.spec.score_thresholds]
    for heading, key in {"AP50": "ap50", "AP50-95": "ap50_95"}.items():
        aps = [_get_nested(info.metrics, "details", label, key) for label in tree.labels]
        if any(cells := list(map(_format_metric, aps))):
            columns[heading] = cells
    return [list(columns), *map(list, zip(*columns.values(), strict=True))]


def _format_metric(value: object) -> str:
    return f"{value:.3f}" if isinstance(value, int | float) else ""


def _get_nested(content: Any, *keys: str) -> Any:
    for key in keys:
        content = content.get(key) if isinstance(content, dict) else None
    return content
