"""The VGG Image Annotator (VIA) 1 and 2: its JSON and CSV exports, and its project files."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from yolo9000.csv_files import TABLE_SUFFIXES
from yolo9000.data.checking import DefectType
from yolo9000.data.formats import annotations
from yolo9000.data.formats.annotations import Annotation, Corners
from yolo9000.data.formats.class_fields import Fields, Region, assign_region_classes
from yolo9000.data.formats.collector import Collector
from yolo9000.data.formats.layout import (
    FileIndex,
    Layout,
    has_columns,
    is_json_with,
    read_json,
    read_records,
)
from yolo9000.errors import InputError

_HINT = "Export the annotations from VIA again."
_SHAPE_COLUMN = "regionshapeattributes"


class _Shape(msgspec.Struct):
    """A missing number is NaN, so that its box is reported as empty."""

    name: str = ""
    x: float = math.nan
    y: float = math.nan
    width: float = math.nan
    height: float = math.nan
    cx: float = math.nan
    cy: float = math.nan
    r: float = math.nan
    rx: float = math.nan
    ry: float = math.nan
    theta: float = 0  # radians
    all_points_x: list[float] = []
    all_points_y: list[float] = []

    def compute_corners(self) -> Corners | None:
        """The bounding box, or None for a point or an open line."""
        points = list(zip(self.all_points_x, self.all_points_y, strict=False))
        if (kind := self.name.strip()) == "rect":
            return self.x, self.y, self.x + self.width, self.y + self.height
        if kind in ("circle", "ellipse"):
            radii = (self.r, self.r) if kind == "circle" else (self.rx, self.ry)
            return annotations.compute_ellipse_bounds(
                self.cx, self.cy, *radii, math.degrees(self.theta)
            )
        if kind == "polygon" or (len(points) > 3 and points[0] == points[-1]):
            return annotations.compute_bounding_box([value for point in points for value in point])
        return None


class _Region(msgspec.Struct):
    shape_attributes: _Shape
    region_attributes: dict[str, Any] = {}


class _Image(msgspec.Struct):
    """`regions` is an object in version 1, and a list in version 2."""

    filename: str
    regions: dict[str, _Region | None] | list[_Region | None] = []
    file_attributes: dict[str, Any] = {}


def is_table(path: Path) -> bool:
    return has_columns(path, _SHAPE_COLUMN)


def recognise(files: FileIndex) -> list[Path]:
    keys = "filename", "regions", "shape_attributes|file_attributes"
    return [
        path
        for path in files.find_label_candidates(".json")
        if is_json_with(path, ("{", "["), *keys)
    ] + [p for p in files.find_label_candidates(*TABLE_SUFFIXES) if is_table(p)]


def read(files: FileIndex, paths: list[Path], collector: Collector) -> None:
    annotations.add_listed(files, parse_files(files, paths, collector), collector)


def parse_files(files: FileIndex, paths: list[Path], collector: Collector) -> list[Annotation]:
    parsed = []
    for path in paths:
        with collector.catch_read_errors():
            is_json = path.suffix.lower() == ".json"
            entries = _read_json_entries(path) if is_json else _read_csv_entries(path)
            try:
                images = msgspec.convert(entries, list[_Image], strict=False)
            except msgspec.ValidationError as error:
                raise InputError(f"Cannot read {path}: {error}. {_HINT}") from None
            parsed += assign_region_classes(
                list(_parse_images(images, path, collector)), path, collector
            )
    return parsed


def _read_json_entries(path: Path) -> object:
    content = read_json(path, dict[str, Any] | list[Any], _HINT)
    content = content.get("_via_img_metadata", content) if isinstance(content, dict) else content
    return list(content.values()) if isinstance(content, dict) else content


def _read_csv_entries(path: Path) -> object:
    """The table has a row for each region, and one without a shape for an image that has none."""
    entries: dict[str, dict[str, Any]] = {}
    columns = "filename", "file_attributes", "region_shape_attributes", "region_attributes"
    for row in read_records(path, _SHAPE_COLUMN, columns):
        name = str(row.get("filename", ""))
        image = {"filename": name, "file_attributes": row.get("file_attributes") or {}}
        regions = entries.setdefault(name, image | {"regions": []})["regions"]
        if shape := row.get("region_shape_attributes"):
            attributes = row.get("region_attributes") or {}
            regions.append({"shape_attributes": shape, "region_attributes": attributes})
    return list(entries.values())


def _parse_images(
    images: list[_Image], path: Path, collector: Collector
) -> Iterator[tuple[Annotation, list[Region]]]:
    for image in images:
        drawn = image.regions.values() if isinstance(image.regions, dict) else image.regions
        regions = []
        for region in filter(None, drawn):
            if corners := region.shape_attributes.compute_corners():
                regions.append(Region(corners, fields=_parse_attributes(region.region_attributes)))
            else:
                collector.record(DefectType.NOT_AN_AREA, image.filename)
        fields = _parse_attributes(image.file_attributes)
        yield Annotation(path, image.filename, image_fields=fields), regions


def _parse_attributes(attributes: dict[str, Any]) -> Fields:
    """A checkbox attribute is an object of its options, and any other is one value."""
    fields = {}
    for name, value in attributes.items():
        values = [key for key in value if value[key]] if isinstance(value, dict) else [value]
        texts = (str(value).strip() for value in values if value is not None)
        fields[name] = list(filter(None, texts))
    return {name: values for name, values in fields.items() if values}


LAYOUT = Layout(recognise, read)
