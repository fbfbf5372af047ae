"""A Hugging Face image directory: `metadata.jsonl`, with a line for each image.

{"file_name": "a.jpg", "objects": {"bbox": [[x, y, width, height]], "categories": [0]}}
{"file_name": "b.jpg", "label": "cat"}
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
import yaml

from yolo9000.csv_files import TABLE_SUFFIXES, normalise_header
from yolo9000.data.formats import annotations, yolo
from yolo9000.data.formats.annotations import Annotation, Shape
from yolo9000.data.formats.collector import Collector
from yolo9000.data.formats.csv_boxes import LABEL_COLUMNS
from yolo9000.data.formats.layout import (
    FileIndex,
    Layout,
    NoBoxesError,
    has_columns,
    is_json_with,
    read_records,
)
from yolo9000.data.sample import MAX_FRACTION
from yolo9000.data.splits import parse_split
from yolo9000.errors import InputError
from yolo9000.files import read_numbered_lines, read_text

_BOX_KEY = re.compile(r"b?box(es)?")
_LABEL_KEY = re.compile(rf"({LABEL_COLUMNS['label']})(ids?)?")
_HINT = (
    "Each line needs a `file_name`, and `objects` with a `bbox` of x, y, width and height and a "
    "`category` for each object."
)
_NO_LABEL: tuple[object, ...] = (None, "", [], -1)
_MAX_CARD_BYTES = 2**20

_Label = str | float


def is_table(path: Path) -> bool:
    return has_columns(path, "filename", "objects")


def recognise(files: FileIndex) -> list[Path]:
    """A `metadata.csv` without `objects` is an ordinary table of labels."""
    return [
        path
        for path in files.find_label_candidates(".jsonl")
        if path.stem == "metadata" or is_json_with(path, "{", "file_name")
    ] + [p for p in files.find_label_candidates(*TABLE_SUFFIXES) if is_table(p)]


def read(files: FileIndex, paths: list[Path], collector: Collector) -> None:
    parsed = parse_files(files, paths, collector)
    if parsed and not any(annotation.shapes or annotation.image_fields for annotation in parsed):
        raise NoBoxesError(f"{paths[0]} has neither boxes nor labels. {_HINT}")
    annotations.add_listed(files, parsed, collector)


def parse_files(files: FileIndex, paths: list[Path], collector: Collector) -> list[Annotation]:
    names = _read_card_names(files) or yolo.read_class_names(files.find_names_files())
    parsed = []
    for path in paths:
        with collector.catch_read_errors():
            images = []
            for where, row in _read_rows(path):
                try:
                    images.append(_parse_row(row, path, names, where))
                except InputError:
                    raise
                except (ValueError, OverflowError) as error:
                    raise InputError(f"{where}: {error}. {_HINT}") from None
            numbers = [n for image in images for shape in image.shapes for n in shape.corners]
            if numbers and max(numbers) <= MAX_FRACTION:
                raise InputError(
                    f"{path}: each `bbox` is in fractions, so it could start with a centre or a "
                    "corner. Write x, y, width and height in pixels."
                )
            parsed += images
    collector.register_class_ids(names or {})
    return parsed


def _read_rows(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each row, with its location for an error message."""
    if path.suffix.lower() in TABLE_SUFFIXES:
        for number, row in enumerate(
            read_records(path, "objects", ["file_name", "objects"]), start=1
        ):
            yield f"{path}, row {number}", row
        return
    for number, line in read_numbered_lines(path):
        try:
            yield f"{path}, line {number}", msgspec.json.decode(line, type=dict[str, Any])
        except (msgspec.DecodeError, RecursionError) as error:
            raise InputError(f"{path}, line {number}: {error}. Correct that line.") from None


def _find_values(record: dict[str, Any], pattern: re.Pattern[str]) -> dict[str, Any]:
    """The entries of `record` whose keys match."""
    pairs = zip(normalise_header(list(record)), record.items(), strict=True)
    return {key: value for word, (key, value) in pairs if pattern.fullmatch(word)}


def _parse_row(row: dict[str, Any], path: Path, names: yolo.ClassNames, where: str) -> Annotation:
    def resolve_labels(values: object) -> list[str]:
        labels = msgspec.convert(values if isinstance(values, list) else [values], list[_Label])
        return [n if isinstance(n, str) else yolo.get_class_name(n, names, where) for n in labels]

    if not (image := row.get("file_name")):
        raise ValueError("`file_name` is missing")
    # The objects are an object of lists, a list of objects, or lists in the row itself.
    objects = row.get("objects") or row.get("annotations") or []
    groups = msgspec.convert(objects, dict[str, Any] | list[dict[str, Any]])
    shapes, has_boxes = [], bool(_find_values(row, _BOX_KEY))
    for group in [row] if has_boxes else [groups] if isinstance(groups, dict) else groups:
        boxes, labels = (list(_find_values(group, key).values()) for key in (_BOX_KEY, _LABEL_KEY))
        if not (boxes and labels):
            raise ValueError("an object has no `bbox` or no `category`")
        rectangles = boxes[0] if isinstance(labels[0], list) else boxes[:1]
        rectangles = msgspec.convert(
            rectangles, list[tuple[float, float, float, float]], strict=False
        )
        if len(rectangles) != len(classes := resolve_labels(labels[0])):
            raise ValueError(f"there are {len(rectangles)} boxes and {len(classes)} categories")
        for label, (x, y, width, height) in zip(classes, rectangles, strict=True):
            shapes.append(Shape(label, (x, y, x + width, y + height)))
    columns = {} if has_boxes else _find_values(row, _LABEL_KEY)
    fields = {
        key: resolve_labels(value) for key, value in columns.items() if value not in _NO_LABEL
    }
    split = parse_split(str(row.get("split", "")))
    return Annotation(path, str(image), shapes, split=split, image_fields=fields)


def _read_card_names(files: FileIndex) -> yolo.ClassNames:
    """The names of the class ids, if the dataset card declares exactly one `class_label`."""
    declared: list[dict[int, str]] = []
    for path in filter(lambda path: path.name == "README.md", files.find_by_suffix(".md")):
        with suppress(InputError, yaml.YAMLError, RecursionError):
            if header := re.match(r"---\n(.*?)\n---", read_text(path, _MAX_CARD_BYTES), re.DOTALL):
                declared += _find_class_labels(yaml.load(header[1], yaml.BaseLoader), set())
    return declared[0] if declared and all(names == declared[0] for names in declared) else None


def _find_class_labels(node: object, visited: set[int]) -> Iterator[dict[int, str]]:
    if not isinstance(node, dict | list) or id(node) in visited:  # YAML aliases repeat nodes
        return
    visited.add(id(node))
    if isinstance(node, dict) and isinstance(feature := node.get("class_label"), dict):
        with suppress(msgspec.ValidationError):
            names = msgspec.convert(feature.get("names"), dict[int, str] | list[str], strict=False)
            yield names if isinstance(names, dict) else dict(enumerate(names))
    for child in node.values() if isinstance(node, dict) else node:
        yield from _find_class_labels(child, visited)


LAYOUT = Layout(recognise, read)
