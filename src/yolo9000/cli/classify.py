"""Predict labels for whole images with a classifier."""

import sys
from argparse import ArgumentParser
from pathlib import Path
from typing import Any

from yolo9000.cli.arguments import (
    add_model,
    add_sources,
    list_model_files,
    open_model,
    parse_output_path,
)
from yolo9000.cli.runtime import SkippedFiles, hide_gpus_for_few_images
from yolo9000.errors import InputError
from yolo9000.files import write_json
from yolo9000.output_paths import OutputFileType, build_json_prefix_pattern, check_destinations

LABELS = OutputFileType(
    "result of `classify --json`",
    rb"\[\s*" + build_json_prefix_pattern("image", "label", "score", "path"),
)


def add_arguments(parser: ArgumentParser) -> None:
    add_model(parser)
    add_sources(parser, "images, directories, or patterns such as 'photos/**/*.jpg'")
    add = parser.add_argument
    add("--top", type=int, metavar="K", help="the number of labels for each image (default: 5)")
    add("--json", type=parse_output_path, metavar="FILE", help="write the predictions")


def run(sources: list[str], json: Path | None = None, **options: Any) -> None:
    from yolo9000.inference.detections import serialize_path
    from yolo9000.inference.sources import list_media_files

    paths = [path for source in sources for path in list_media_files(source, videos=False)]
    if not paths:
        raise InputError("Only images are classified. Give images, or a directory of them.")
    check_destinations([(json, LABELS)], inputs=[*paths, *list_model_files(options)])
    if "engine" not in options:
        hide_gpus_for_few_images(len(paths))
    classifier = open_model(options, "classify")
    records, skipped = [], SkippedFiles(len(paths))
    results = classifier.classify_with_errors(paths, **options)
    for path, predictions in zip(paths, results, strict=True):
        if isinstance(predictions, InputError):
            skipped.add(str(predictions))
            continue
        if not json and getattr(sys.stdout, "is_reader_closed", False):
            break  # the reader of stdout has exited
        print(path)
        for prediction in predictions:
            print(f"  {prediction.score:.3f}  {' > '.join(label for label, _ in prediction.path)}")
            record = {"image": path, "label": prediction.label, "score": round(prediction.score, 5)}
            records.append(record | {"path": serialize_path(prediction.path)})
    if json and records:
        write_json(json, records)
    skipped.raise_if_any()
