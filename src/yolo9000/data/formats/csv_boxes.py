"""Boxes in CSV files, one on each row. `openimages` adds what is particular to Open Images."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from yolo9000.boxes import from_centres
from yolo9000.csv_files import (
    TABLE_SUFFIXES,
    Chunk,
    LargeTable,
    normalise_header,
    open_csv_writer,
    sniff_delimiter,
)
from yolo9000.data.checking import DefectType
from yolo9000.data.formats import openimages
from yolo9000.data.formats.annotations import add_classes, report_unlisted
from yolo9000.data.formats.collector import Collector, Part
from yolo9000.data.formats.image_finder import ImageNames, is_image_name
from yolo9000.data.formats.layout import FileIndex, Layout, OutputImage, read_head_and_tail
from yolo9000.data.images import Size
from yolo9000.data.sample import (
    FRACTIONS,
    MAX_FRACTION,
    UNKNOWN_SIZE,
    Boxes,
    Images,
    Samples,
    Tags,
    sort_by_image,
)
from yolo9000.data.splits import SPLITS, parse_split
from yolo9000.errors import InputError, format_list

# Patterns for the header of each column, in lower case and without spaces or punctuation.
LABEL_COLUMNS = {
    "image": r"(image|img|picture|photo|file)?(file)?(names?|paths?|id)?",
    "label": r"(labels?|class(es)?|categor(y|ies)|species|tags?|(sub)?type|kind)(names?)?",
    "split": r"(data)?(split|set)|subset|partition",
}
_BOX_COLUMNS = LABEL_COLUMNS | {"difficult": "difficult", "crowd": "(is)?(crowd|groupof)"}
_WIDTH, _HEIGHT = "w|width", "h|height"
# The first box format that matches is used, because `width` may also be the image's width.
_BOX_FORMATS = (
    (
        "xyxy",
        ("xmin|minx|left|xtl", "ymin|miny|top|ytl", "xmax|maxx|right|xbr", "ymax|maxy|bottom|ybr"),
    ),
    ("xyxy", ("x0", "y0", "x1", "y1")),
    ("xyxy", ("x1", "y1", "x2", "y2")),
    (
        "cxcywh",
        ("cx|xc|xcent(er|re)|cent(er|re)x", "cy|yc|ycent(er|re)|cent(er|re)y", _WIDTH, _HEIGHT),
    ),
    ("xywh", ("xmin|left|x0|x1", "ymin|top|y0|y1", _WIDTH, _HEIGHT)),
    ("xywh if in pixels", ("x", "y", _WIDTH, _HEIGHT)),
)
_COORDINATES = ("a", "b", "c", "d")  # the roles of a box's four columns, in any format
_NUMBER = re.compile(r"-?\d+([.,]\d+)?")

_SplitRows = tuple[ImageNames, Boxes, Size]
"""One split of one table: its image names, boxes that index those names, and the boxes' unit."""


@dataclass(frozen=True)
class _BoxTable:
    rows: LargeTable
    box_format: str


def find_columns(header: list[str], roles: Mapping[str, str], path: Path) -> dict[str, int] | None:
    """The column of each role whose pattern matches. None if the image or the label has none."""
    words = normalise_header(header)
    matches = {
        role: [i for i, word in enumerate(words) if word and re.fullmatch(pattern, word)]
        for role, pattern in roles.items()
    }
    # A column called "id" or "name" is the image only if no other header clearly is.
    clear = [i for i in matches["image"] if words[i] not in ("id", "name")]
    if clear and not matches["label"]:
        matches["label"] = [i for i, word in enumerate(words) if word in ("name", "classid")][:1]
    matches["image"] = clear or matches["image"]
    if not (matches["image"] and matches["label"]):
        return None
    for role, columns in matches.items():
        if len(columns) > 1:
            names = format_list(header[i] for i in columns)
            raise InputError(
                f"{path}: the columns {names} could each be the {role} column. "
                "Rename all but one of them."
            )
    return {role: columns[0] for role, columns in matches.items() if columns}


def recognise(files: FileIndex) -> list[Path]:
    paths = files.find_label_candidates(*TABLE_SUFFIXES, *([".txt"] if files.main_file else []))
    return list(filter(_open_table, paths))


def _open_table(path: Path) -> _BoxTable | None:
    """Find a file's columns from its first lines. None if those do not look like boxes."""
    separator, rows = sniff_delimiter(read_head_and_tail(path), path)
    for line, row in rows:
        box_format, coordinates = _find_coordinate_columns(row)
        if coordinates and (columns := find_columns(row, _BOX_COLUMNS, path)):
            columns |= dict(zip(_COORDINATES, coordinates, strict=True))
            return _BoxTable(LargeTable(path, separator, columns, len(row), line), box_format)
    # RetinaNet's tables (6 columns) have no header, nor do those of older makesense.ai (8).
    row = next((row for _, row in rows if any(row[1:5])), [])
    if len(row) in (6, 8) and all(map(_NUMBER.fullmatch, row[1:5])):
        image, label, box_format = (0, 5, "xyxy") if len(row) == 6 else (5, 0, "xywh")
        if is_image_name(row[image]) or (image == 0 and row[label][:1].isalpha()):
            columns = dict(zip(_COORDINATES, range(1, 5), strict=True), image=image, label=label)
            return _BoxTable(LargeTable(path, separator, columns, len(row), 0), box_format)
    return None


def _find_coordinate_columns(header: list[str]) -> tuple[str, list[int]]:
    """The box format and its four columns, or no columns if the header has no such format."""
    words = normalise_header(header)
    for box_format, patterns in _BOX_FORMATS:
        matches = [
            [i for i, word in enumerate(words) if re.fullmatch(f"(b?box)?({pattern})", word)]
            for pattern in patterns
        ]
        if all(len(columns) == 1 for columns in matches):
            return box_format, [columns[0] for columns in matches]
    return "", []


def read(files: FileIndex, paths: list[Path], collector: Collector) -> None:
    labels: dict[str, int] = {}  # a provisional index for each label, as the tables spell it
    pending: list[_SplitRows] = []
    for path, split in collector.find_file_splits(paths, files.root).items():
        with collector.catch_read_errors():
            pending += _read_table(path, split, labels)
    parts = []
    for images in files.find([group for group, _, _ in pending]):
        group, boxes, unit = pending.pop(0)
        missing = (name for name, image in zip(group.names, images, strict=True) if not image)
        collector.record_all(DefectType.MISSING_IMAGE, missing)
        parts.append(Part(group.source, group.split, _build_samples(images, boxes, unit)))
        del group, boxes  # frees hundreds of megabytes for a table of Open Images' size
    names = openimages.read_names_and_hierarchy(files, labels, collector)
    parts = openimages.add_verified_labels(parts, labels, files, collector)

    used = {label for part in parts for label in part.samples.find_used_labels()}
    used = used.union(*(np.unique(part.samples.tags.labels).tolist() for part in parts))
    classes = {index: names.get(label, label) for label, index in labels.items() if index in used}
    add_classes(files, classes.values(), collector)
    new_index = np.full(len(labels), -1)
    new_index[list(classes)] = list(map(collector.register_class, classes.values()))
    for part in parts:
        collector.add_all(part.split, part.samples.remap_labels(new_index), part.source)
    report_unlisted(files, collector)


def _read_table(path: Path, default_split: str | None, labels: dict[str, int]) -> list[_SplitRows]:
    """Read one table, and add its new labels to `labels`."""
    table = _open_table(path)
    assert table
    images: dict[str | None, dict[str, int]] = {}  # for each split, the index of each name
    parts: dict[str | None, list[Boxes]] = {}
    for chunk in table.rows.read_chunks():
        names, codes = chunk.get_categorical_column("image")
        chunk.require(np.array(list(map(bool, names)), bool)[codes], "names no image. Add its name")
        boxes, has_box = _parse_boxes(chunk, codes, table.box_format, labels)
        for split, rows in _compute_split_masks(chunk, default_split).items():
            index_of, indices = images.setdefault(split, {}), np.zeros(len(names), np.int32)
            used = np.flatnonzero(np.bincount(codes[rows]))
            indices[used] = [index_of.setdefault(names[c], len(index_of)) for c in used.tolist()]
            kept = boxes[rows & has_box]
            kept = replace(kept, image_indices=indices[kept.image_indices])
            parts.setdefault(split, []).append(kept)
    unit = _infer_unit([boxes for chunks in parts.values() for boxes in chunks], table)
    return [
        (
            ImageNames(path, path.parent, list(images.pop(split)), split),
            Boxes.concatenate(parts.pop(split)),
            unit,
        )
        for split in list(images)
    ]


def _parse_boxes(
    chunk: Chunk, image_indices: np.ndarray, box_format: str, labels: dict[str, int]
) -> tuple[Boxes, np.ndarray]:
    """A box for each row, and (rows,) false for the rows that only list a background image."""
    corners, empty = chunk.get_numeric_columns(*_COORDINATES)
    names, codes = chunk.get_categorical_column("label")
    labelled = np.array(list(map(bool, names)), bool)[codes]
    has_box = labelled & ~empty.any(axis=1)
    chunk.require(
        has_box | empty.all(axis=1) & ~labelled,
        "needs a label and four coordinates. For a background image, leave all five empty",
    )
    if box_format == "cxcywh":
        corners = from_centres(corners[:, :2], corners[:, 2:])
    elif box_format != "xyxy":
        corners[:, 2:] += corners[:, :2]
    indices = np.array([labels.setdefault(n, len(labels)) if n else -1 for n in names], np.int32)
    crowd, corners = chunk.get_boolean_column("crowd"), corners.astype(np.float32, order="C")
    boxes = Boxes.from_columns(
        image_indices, corners, indices[codes], crowd | chunk.get_boolean_column("difficult")
    )
    return replace(boxes, crowd=crowd), has_box


def _compute_split_masks(chunk: Chunk, default: str | None) -> dict[str | None, np.ndarray]:
    """For each split, (rows,) true for its rows."""
    if "split" not in chunk:
        return {default: np.ones(len(chunk), bool)}
    cells, codes = chunk.get_categorical_column("split")
    names = np.array([parse_split(cell) if cell else default or "train" for cell in cells], object)
    problem = "has a split that is not train, val or test. Write one of those"
    chunk.require(names.astype(bool)[codes], problem)
    return {split: (names == split)[codes] for split in SPLITS if split in names}


def _infer_unit(parts: list[Boxes], table: _BoxTable) -> Size:
    """`FRACTIONS` if a table's boxes are in fractions of the image; `UNKNOWN_SIZE` for pixels."""
    large = [b.corners[np.fmax(b.corners[:, 2], b.corners[:, 3]) > MAX_FRACTION] for b in parts]
    path, count = table.rows.path, sum(map(len, parts))
    if sum(map(len, large)) * 2 > count or not count:
        return UNKNOWN_SIZE
    for corners in filter(len, large):
        raise InputError(
            f"{path} mixes fractions of the image with larger numbers, such as "
            f"{corners[0].tolist()}. Write all boxes in pixels, or all in fractions."
        )
    if table.box_format == "xywh if in pixels":
        raise InputError(
            f"{path}: the columns x and y could be a box's centre or its corner. "
            "Rename them to cx and cy, or to left and top."
        )
    return FRACTIONS


def _build_samples(images: list[str | None], boxes: Boxes, unit: Size) -> Samples:
    """Drop the boxes of missing images, and merge the names that refer to the same image."""
    paths = list(dict.fromkeys(filter(None, images)))
    if len(paths) < len(images):
        rows: dict[str | None, int] = {path: row for row, path in enumerate(paths)}
        indices = np.array([rows.get(image, -1) for image in images], np.int32)[boxes.image_indices]
        boxes = replace(boxes, image_indices=indices)[indices >= 0]
    return Samples(Images.from_paths(paths, unit), sort_by_image(boxes), Tags.from_rows())


def write(directory: Path, images: Sequence[OutputImage], *_: object) -> None:
    with open_csv_writer(directory / "boxes.csv") as add:
        add(["image", "split", "label", "xmin", "ymin", "xmax", "ymax", "difficult", "crowd"])
        for image in images:
            start, boxes = [image.path, image.split], image.boxes
            for row, (label, corners) in enumerate(image.iterate_objects()):
                add([*start, label, *corners, int(boxes.difficult[row]), int(boxes.crowd[row])])
            if not len(boxes):
                add([*start, *[""] * 7])


LAYOUT = Layout(recognise, read, write, flags=("difficult", "crowd"), declares_classes=False)
