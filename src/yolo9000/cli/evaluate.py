"""Evaluate a model, or saved detections, against a dataset's ground truth."""

from argparse import ArgumentParser
from pathlib import Path
from typing import Any

from yolo9000.cli.arguments import (
    StoreOnce,
    add_model,
    add_read_arguments,
    list_model_files,
    open_model,
    parse_names,
    parse_output_path,
)
from yolo9000.errors import InputError, format_list
from yolo9000.files import make_directory, make_unique_directory, write_json
from yolo9000.output_paths import OutputFileType, build_json_prefix_pattern, check_destinations

PROTOCOLS = ("voc", "voc07", "coco", "openimages")
DEFAULT_OUT = Path("runs", "evaluate")
METRICS = OutputFileType(
    "result of `evaluate --json`",
    build_json_prefix_pattern("protocol", "split", "images", "map50")
    + b"|"
    + build_json_prefix_pattern("split", "images", "top1"),
)
REPORT_PAGE = OutputFileType(
    "report", hint="Choose another --out"
)  # it may be a training run's report
_FOR_BOXES = {"protocol", "score", "classes"}


def add_arguments(parser: ArgumentParser) -> None:
    add_model(parser)
    add = parser.add_argument
    add(
        "--data",
        action=StoreOnce,
        metavar="SET",
        required=True,
        help="a dataset, or class directories",
    )
    add("--split", metavar="NAME", help="default: test, or else val, or else all images")
    add("--protocol", type=str.lower, choices=PROTOCOLS, help="default: voc")
    add("--classes", type=parse_names, metavar="A,B", help="evaluate only these classes")
    add("--score", type=float, metavar="S", help="confidence threshold (default: the model's)")
    add("--nms", type=float, metavar="IOU", help="IoU threshold of NMS (default: the model's)")
    add(
        "--json",
        type=parse_output_path,
        metavar="FILE",
        help="write the metrics instead of the report",
    )
    add(
        "--out",
        type=parse_output_path,
        metavar="DIR",
        help=f"write the report here (default: {DEFAULT_OUT})",
    )
    add_read_arguments(parser)


def run(data: str, json: Path | None = None, out: Path | None = None, **options: Any) -> None:
    from yolo9000.data.dataset import Dataset
    from yolo9000.data.known import resolve_dataset_path
    from yolo9000.report.html import MISCLASSIFIED, REPORT, write_report
    from yolo9000.report.tables import create_console, print_metrics
    from yolo9000.scoring.detection_files import score_detections

    console, model = create_console(), options["model"]
    resolve_dataset_path(data)  # a wrong path is reported without waiting for Keras
    check_destinations(
        [(json, METRICS), *((out and out / name, REPORT_PAGE) for name in (REPORT, MISCLASSIFIED))],
        directories=[] if out or json else [DEFAULT_OUT.parent],
        inputs=[data, *list_model_files(options)],
    )
    reading = {key: options.pop(key) for key in options.keys() & {"layout", "box_frame"}}
    reading["repair"] = options.get("protocol") != "coco"
    if model.lower().endswith(".json"):
        if unused := options.keys() - {"model", "split", *_FOR_BOXES}:
            raise InputError(
                f"Saved detections take no {format_list(sorted(unused))}. Leave that out."
            )
        dataset = Dataset.load(data, need_images=False, **reading)
        evaluation = score_detections(options.pop("model"), dataset, **options)
    elif hasattr(loaded := open_model(options, "evaluate"), "classify"):
        dataset = Dataset.load_image_labels(data)
        evaluation = loaded.evaluate(dataset, options.get("split"))
    else:
        from yolo9000.inference.evaluation import load_labelled

        dataset = load_labelled(data, loaded.tree, **reading)
        evaluation = loaded.evaluate(dataset, **options)
        if loaded.unnamed:
            console.print(
                f"The model has no class names, so it takes those of {dataset.name}, in order."
            )
    notes = [f"Note on {dataset.name}: {note}" for note in dataset.notes]
    for note in notes:
        console.print(note)
    print_metrics(console, evaluation)
    if json:
        write_json(json, evaluation.to_json())
    if out or not json:
        report = (make_directory(out) if out else make_unique_directory(DEFAULT_OUT)) / REPORT
        write_report(report, f"{model} on {dataset.name}", evaluation, notes)
        console.print(f"Report: {report}")
