"""Write a model as ONNX, OpenVINO, LiteRT, a SavedModel or .keras, or as Darknet's .weights."""

from argparse import ArgumentParser
from typing import Any

from yolo9000.cli.arguments import add_model, open_model, parse_names_or_file
from yolo9000.errors import InputError


def add_arguments(parser: ArgumentParser) -> None:
    add_model(parser)
    add = parser.add_argument
    add(
        "out",
        metavar="OUT",
        help="a new .onnx, .xml, .tflite, .keras or .weights file, or a directory named "
        "NAME_openvino_model or NAME_saved_model",
    )
    add("--int8", metavar="SET", help="quantise to int8, calibrating and validating on SET")
    add(
        "--sparse",
        action="store_true",
        help="write only the network: it takes any input size, but only yolo9000 can decode it",
    )
    add("--all-labels", action="store_true", help="keep all levels of a large tree in output0")
    add(
        "--classes",
        type=parse_names_or_file,
        metavar="A,B|FILE",
        help="the only labels in output0, from any level of the tree",
    )
    add(
        "--batch",
        type=lambda text: int(text) if text.isdecimal() else text.lower(),
        metavar="N|dynamic",
        help="the number of images that the graph takes (default: 1)",
    )


def run(
    out: str,
    int8: str | None = None,
    sparse: bool = False,
    all_labels: bool = False,
    classes: list[str] | None = None,
    batch: Any = 1,
    **options: Any,
) -> None:
    if options.get("engine", "keras") != "keras":
        raise InputError("--engine applies when an export is run, not written. Leave it out.")
    loaded = open_model(options | {"engine": "keras"}, "export")
    report = loaded.export(
        out, int8=int8, sparse=sparse, all_labels=all_labels, batch=batch, classes=classes
    )
    if report.shapes:
        (width, height), rule = loaded.spec.input_size, loaded.spec.fix_input_size().resize
        shape = ", ".join(str(side or "batch") for side in report.shapes[1])
        print(f"Resize images to {width} x {height} ({rule}). output0 has shape ({shape}).")
    elif report.difference is not None and not sparse:
        print(f"With {len(loaded.tree):,} labels, the graph is sparse: only yolo9000 decodes it.")
    if report.difference is not None:
        print(f"In float32, its outputs are within {report.difference:.1e} of the model's.")
    if report.int8_score is not None:
        before, after = report.float_score, report.int8_score
        print(f"Validation: {before:.3f} in float32, {after:.3f} in int8 ({after - before:+.3f}).")
    print(f"Wrote {report.path}")
