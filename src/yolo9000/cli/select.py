"""Choose the unlabelled images that are most worth labelling, and copy them with pre-labels."""

from argparse import ArgumentParser
from pathlib import Path
from typing import Any

from yolo9000.cli.arguments import (
    add_model,
    add_sources,
    list_model_files,
    open_model,
    parse_names_or_file,
    parse_output_path,
)
from yolo9000.data.formats import LAYOUTS
from yolo9000.errors import InputError
from yolo9000.output_paths import OutputFileType, check_destinations

CLASS_DIRECTORIES = "directories"
_CSV_HEADING = "image,rank,label,confidence,uncertainty"
_CSV_KIND = OutputFileType(
    "result of `select --csv`", rb"\xef\xbb\xbf%b\r?\n" % _CSV_HEADING.encode(), is_checksummed=True
)


def add_arguments(parser: ArgumentParser) -> None:
    add_model(parser)
    add_sources(parser, "images, directories, or patterns such as 'photos/**/*.jpg'")
    add = parser.add_argument
    add("--count", type=int, metavar="N", required=True, help="the number of images to select")
    add(
        "--out",
        type=parse_output_path,
        metavar="DIR",
        required=True,
        help="a new directory for the images and their predicted labels",
    )
    add(
        "--to",
        type=str.lower,
        choices=[*LAYOUTS, CLASS_DIRECTORIES],
        help=f"a layout of boxes (default: coco), or {CLASS_DIRECTORIES} for one of each label",
    )
    add("--csv", type=parse_output_path, metavar="FILE", help="list the originals, best first")
    add(
        "--labelled",
        action="append",
        metavar="SET",
        help="what is labelled already, so that other images are selected; may be repeated",
    )
    add(
        "--strategy",
        type=str.lower,
        choices=["typical", "uncertain"],
        help="default: typical for base, and uncertain for a model trained on your classes",
    )
    add("--score", type=float, metavar="S", help="confidence threshold (default: the model's)")
    add(
        "--within",
        type=parse_names_or_file,
        metavar="A,B|FILE",
        help="the only classes that can occur, such as a region's species",
    )


def run(
    sources: list[str], out: Path, to: str | None = None, csv: Path | None = None, **options: Any
) -> None:
    from yolo9000.csv_files import open_csv_writer
    from yolo9000.review.image_selection import choose_strategy, select

    inputs = [*sources, *options.get("labelled", ()), *list_model_files(options)]
    check_destinations([(csv, _CSV_KIND)], new_directories=[out], inputs=inputs)
    model = open_model(options, "preprocess")
    layout = to or ("coco" if model.spec.is_detector else CLASS_DIRECTORIES)
    if layout != CLASS_DIRECTORIES and not model.spec.is_detector:
        raise InputError(f"A classifier predicts no boxes for --to {to}. Leave that out.")
    strategy = options.setdefault("strategy", choose_strategy(model.spec))
    images = select(model, sources, **options)
    print(f"Selected {len(images)} {strategy} images.")
    if csv:
        with open_csv_writer(csv) as write:
            write(_CSV_HEADING.split(","))
            for rank, image in enumerate(images, start=1):
                scores = (round(score, 3) for score in (image.confidence, image.uncertainty))
                write([image.image, rank, image.label, *scores])
    _copy_images(images, out, layout, model.tree, sources)


def _copy_images(images: list[Any], out: Path, layout: str, tree: Any, sources: list[str]) -> None:
    from yolo9000.cli.image_outputs import open_label_writer
    from yolo9000.inference.result_names import ResultNames
    from yolo9000.inference.sorting.outputs import copy_photos
    from yolo9000.inference.sorting.photos import UNCERTAIN, Photo
    from yolo9000.inference.streaming import Result

    names = ResultNames(sources)
    if layout == CLASS_DIRECTORIES:
        photos = (
            Photo(x.image, x.label, path=(x.label,)) if x.label else Photo(x.image, UNCERTAIN)
            for x in images
        )
        copy_photos(out, photos, names)
        print(f"They are in a directory for each predicted label, in {out}")
        return
    with open_label_writer(out, layout, tree, names) as write:
        for image in images:
            write(Result(image.image, image.image, detections=image.detections))
