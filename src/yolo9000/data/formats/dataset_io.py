"""Reading a dataset with boxes in whichever layout it has, and writing it in another."""

import os
import pkgutil
import re
import shutil
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np

from yolo9000.csv_files import TABLE_SUFFIXES
from yolo9000.data.checking import DefectLog, DefectType, read_sizes, repair_boxes
from yolo9000.data.formats import LAYOUTS, READABLE_LAYOUTS
from yolo9000.data.formats.annotations import make_image_level_error
from yolo9000.data.formats.class_directories import AmbiguousClassesError, infer_directory_labels
from yolo9000.data.formats.collector import Collector
from yolo9000.data.formats.image_finder import normalise_name
from yolo9000.data.formats.label_tables import is_label_table
from yolo9000.data.formats.layout import (
    FileIndex,
    Layout,
    NoBoxesError,
    OutputImage,
    PredictedBoxes,
    write_lines,
)
from yolo9000.data.formats.openimages import open_verified_labels
from yolo9000.data.formats.split_lists import find_split_lists
from yolo9000.data.formats.unsupported import (
    BINARY_FORMATS,
    TEXT_LABEL_SUFFIXES,
    describe_file,
    describe_files,
)
from yolo9000.data.images import read_image, read_image_size
from yolo9000.data.options import ReadOptions
from yolo9000.data.sample import IMAGE_LABEL, Sample, Samples
from yolo9000.data.splits import infer_file_splits
from yolo9000.errors import InputError, format_list
from yolo9000.files import generate_numbered_paths, make_directory, write_directory_atomically
from yolo9000.output_paths import check_destinations
from yolo9000.wordtree.nodes import UNKNOWN_CLASS, find_case_sensitive_labels, normalise_label

Reading = tuple[Sequence[str], dict[str, Samples]]
"""What one layout's reader gave: the class names, and the samples of each split."""

# How many pixels two layouts' boxes may differ by. Tools round, and some count VOC's from 0.
_TOLERANCE = 1.5
_MAIN_SUFFIXES = (".yaml", ".yml", ".data", ".txt", *TEXT_LABEL_SUFFIXES)
_LABEL_FILE_STEMS = ("classes", "_classes", "_annotations", "annotations")
# A list of files cannot hold a line break, and a file that starts with a dot is hidden.
_UNSAFE_IN_NAMES = re.compile(r"^\.|[\x00-\x1f\"\ud800-\udfff]")


def get_layout(name: str) -> Layout:
    layout: Layout = pkgutil.resolve_name(f"yolo9000.data.formats.{READABLE_LAYOUTS[name]}")
    return layout


def find_layouts(files: FileIndex) -> dict[str, list[Path]]:
    """The label files of each layout that a dataset has."""
    return {
        name: paths for name in READABLE_LAYOUTS if (paths := get_layout(name).recognise(files))
    }


def read_dataset(path: Path, options: ReadOptions) -> tuple[Collector, dict[str, Samples]]:
    """Read a directory or a main file. Several layouts must agree, unless the options choose one.

    Returns the collector, which has the classes and defects, and the samples of each split.
    """
    if path.is_file() and path.suffix.lower() not in (*_MAIN_SUFFIXES, *BINARY_FORMATS):
        raise InputError(
            f"{path} is not a label file ({format_list(_MAIN_SUFFIXES)}). "
            "Give the dataset's directory."
        )
    files = FileIndex(path.parent, main_file=path) if path.is_file() else FileIndex(path)
    if not (layouts := find_layouts(files)):
        raise _make_no_labels_error(files)
    if options.layout not in (None, *layouts):
        raise InputError(f"{path} has no {options.layout} labels. It has: {format_list(layouts)}.")
    collectors, errors = {}, []
    for name in [options.layout] if options.layout else layouts:
        try:
            get_layout(name).read(files, layouts[name], collector := Collector(path, options))
        except NoBoxesError as error:  # another layout may have the boxes
            errors.append(str(error))
        else:
            collectors[name] = collector
            collector.record_all(
                DefectType.UNRECOGNISED_FILE,
                map(str, _find_unrecognised_split_files(files, layouts)),
            )
    if not collectors:
        raise NoBoxesError(errors[0])
    del files  # the index of a large dataset takes memory that the repairs need
    collectors = {name: c for name, c in collectors.items() if c.has_images()} or collectors
    readings = {
        name: (collector.classes, collector.finish()) for name, collector in collectors.items()
    }
    with_boxes = {name: reading for name, reading in readings.items() if _has_boxes(reading)}
    (name, reading), *others = (with_boxes or readings).items()
    for other_name, other in others:
        if difference := find_first_difference(reading, other):
            raise InputError(
                f"{path} has both {name.upper()} and {other_name.upper()} labels, and they "
                f"disagree on {difference}. Choose with --layout {name} or --layout {other_name}."
            )
    return collectors[name], reading[1]


def _has_boxes(reading: Reading) -> bool:
    return any(len(samples.boxes) for samples in reading[1].values())


def _find_unrecognised_split_files(files: FileIndex, layouts: dict[str, list[Path]]) -> list[Path]:
    """Files that are named for a split but fit no layout, such as an empty `val.json`."""
    read = {path for paths in layouts.values() for path in paths}
    suffixes = {path.suffix.lower() for path in read} & {".json", ".jsonl", *TABLE_SUFFIXES}
    others = [path for path in files.find_label_candidates(*suffixes) if path not in read]
    named = (path for path, split in infer_file_splits(others, files.root).items() if split)
    return [path for path in named if not (open_verified_labels(path) or "class" in path.name)]


def _make_no_labels_error(files: FileIndex) -> InputError:
    layouts = f"The supported layouts are {', '.join(READABLE_LAYOUTS)}"
    columns = "the columns image, label, xmin, ymin, xmax and ymax"
    if path := files.main_file:
        if path.suffix.lower() in (".txt", *TABLE_SUFFIXES):
            return NoBoxesError(
                f"{path} needs a header row with {columns}. If it has image-level labels, give it "
                f"to --classify. {describe_file(path)}."
            )
        return InputError(
            f"Cannot read {path}: {describe_file(path)}. {layouts}. If each image has its own "
            "label file, give the dataset's directory."
        )
    with suppress(InputError):
        if table := next(filter(is_label_table, files.find_by_suffix(*TABLE_SUFFIXES)), None):
            return make_image_level_error(table)
    lists = {*files.find_names_files(), *find_split_lists(files)}
    texts = [path for path in files.find_by_suffix(".txt") if path not in lists]
    others = files.find_by_suffix(*TEXT_LABEL_SUFFIXES, *BINARY_FORMATS) + texts
    unread = f" ({describe_files(others)})" if others else ""
    advice = "If it has image-level labels, give it to --classify."
    try:
        infer_directory_labels(files, DefectLog())
    except AmbiguousClassesError as error:
        advice = str(error)
    return NoBoxesError(
        f"{files.root} has {len(files.images)} images and no box labels for them{unread}. "
        f"{layouts}; a CSV file needs {columns}. {advice}"
    )


def find_first_difference(first: Reading, second: Reading) -> str | None:
    """Where two readings of one directory first differ in an image's split, labels or boxes."""
    first_boxes, second_boxes = _group_boxes(first), _group_boxes(second)
    for key in sorted(first_boxes.keys() | second_boxes.keys()):
        boxes, others = np.array(first_boxes.get(key, [])), np.array(second_boxes.get(key, []))
        if len(boxes) == len(others):
            gaps = abs(boxes[:, None] - others).max(axis=-1)
            if max(gaps.min(axis=0).max(), gaps.min(axis=1).max()) <= _TOLERANCE:
                continue
        split, path, label = key
        return f"the {label} boxes of {path} in {split}"
    return None


def _group_boxes(reading: Reading) -> dict[tuple[str, str, str], list[np.ndarray]]:
    """The boxes of each split, image and class."""
    classes, splits = reading
    groups = defaultdict(list)
    for split, samples in splits.items():
        for sample in samples:
            path = os.path.realpath(sample.path)
            for label, box in zip(sample.labels, sample.boxes, strict=True):
                groups[split, path, normalise_label(classes[label])].append(box)
    return groups


def write_dataset(
    directory: Path,
    layout_name: str,
    classes: Sequence[str],
    class_ids: Mapping[str, int],
    splits: dict[str, Samples],
) -> list[str]:
    """Copy the images into a new directory and write their labels. Returns notes for the user."""
    if layout_name not in LAYOUTS:
        raise InputError(
            f"There is no layout {layout_name!r} that can be written. "
            f"Give one of {format_list(LAYOUTS)}."
        )
    check_destinations(new_directories=[directory])
    if any((samples.tags.kinds == IMAGE_LABEL).any() for samples in splits.values()):
        raise InputError("This dataset has image-level labels, and only boxes can be converted.")
    layout, log = get_layout(layout_name), DefectLog()
    splits = {
        split: repair_boxes(read_sizes(samples, log), log) for split, samples in splits.items()
    }
    if any((samples.boxes.labels < 0).any() for samples in splits.values()):
        classes = [*classes, UNKNOWN_CLASS]
    ids = [class_ids[name] for name in classes] if class_ids.keys() >= set(classes) else None
    with write_directory_atomically(directory) as temporary_path:
        assert layout.write
        layout.write(
            temporary_path,
            list(_copy_images(temporary_path, layout, classes, splits)),
            classes,
            ids,
        )
        if not layout.declares_classes and find_case_sensitive_labels(classes):
            # Without this list, "Rook" and "rook" would be read back as one class.
            write_lines(temporary_path / "classes.txt", classes)
    notes = [*map(str, log.get_defects()), *_list_unsupported_fields(layout, splits)]
    if layout_name == "yolo" and "train" in splits and "val" not in splits:
        notes.append("there is no validation split, so `val` in data.yaml is the training images")
    return notes


def write_predictions(
    directory: Path,
    layout_name: str,
    classes: Sequence[str],
    paths: Sequence[Path],
    boxes: Sequence[np.ndarray],
    class_indices: Sequence[np.ndarray],
    scores: Sequence[np.ndarray],
) -> None:
    """`write_dataset` for each image's predicted boxes. It declares only the classes that occur."""
    sizes = map(read_image_size, paths)
    samples = Samples.from_samples(map(Sample, paths, sizes, boxes, class_indices))
    used, labels = np.unique(samples.boxes.labels, return_inverse=True)
    columns = vars(samples.boxes) | {
        "labels": labels.astype(np.int32),
        "scores": np.concatenate(scores),
    }
    splits = {"train": replace(samples, boxes=PredictedBoxes(**columns))}
    write_dataset(directory, layout_name, [classes[index] for index in used], {}, splits)


def _copy_images(
    directory: Path, layout: Layout, classes: Sequence[str], splits: dict[str, Samples]
) -> Iterator[OutputImage]:
    """Copy each image, under a name that no other image or label file has."""
    taken = set(_LABEL_FILE_STEMS)
    for split, samples in splits.items():
        image_directory = layout.image_directory.format(split=split)
        make_directory(directory / image_directory)
        for row, sample in enumerate(samples):
            stems = generate_numbered_paths(Path(_UNSAFE_IN_NAMES.sub("_", sample.path.stem)))
            stem = next(p.name for p in stems if normalise_name(p.name) not in taken)
            taken.add(normalise_name(stem))
            path = f"{image_directory}/{stem}{sample.path.suffix}"
            if sample.pixels is None:
                shutil.copyfile(sample.path, directory / path)
            else:
                bgr = sample.pixels[..., ::-1]  # Pillow cannot write 16-bit colour
                pixels = bgr if bgr.dtype == np.uint16 else read_image(bgr)
                (directory / path).write_bytes(cv2.imencode(".png", pixels)[1].tobytes())
            boxes = samples.get_boxes(row)
            boxes = boxes if layout.flags else boxes[~boxes.crowd]
            boxes = replace(boxes, corners=boxes.corners.astype(float))
            names = [classes[label] for label in boxes.labels]
            yield OutputImage(split, path, list(sample.size), samples.images.ids[row], boxes, names)


def _list_unsupported_fields(layout: Layout, splits: dict[str, Samples]) -> Iterator[str]:
    """A note for each thing that the layout cannot store."""
    crowds = sum(int(samples.boxes.crowd.sum()) for samples in splits.values())
    difficult = sum(int(samples.boxes.difficult.sum()) for samples in splits.values()) - crowds
    if crowds and "crowd" not in layout.flags:
        yield f"crowds {'written as difficult boxes' if layout.flags else 'left out'}: {crowds}"
    if difficult and "difficult" not in layout.flags:
        yield f"difficult boxes written as ordinary ones: {difficult}"
    if any(samples.partly_labelled for samples in splits.values()):
        yield "the copy does not record which classes were verified in each image"
