"""Pascal VOC: one XML file for each image, and optionally a list of images for each split."""

import math
import string
from collections.abc import Sequence
from contextlib import suppress
from itertools import zip_longest
from pathlib import Path
from xml.etree import ElementTree

import numpy as np

from yolo9000.csv_files import NumberError, parse_numbers
from yolo9000.data.checking import DefectType
from yolo9000.data.formats import annotations, cvat
from yolo9000.data.formats.annotations import Annotation, Corners, Shape
from yolo9000.data.formats.collector import Collector
from yolo9000.data.formats.layout import (
    FileIndex,
    Layout,
    OutputImage,
    add_element,
    group_by_split,
    read_head_and_tail,
    read_xml,
    write_lines,
    write_xml,
)
from yolo9000.errors import InputError

_CORNERS = ("xmin", "ymin", "xmax", "ymax")
_ROTATED_BOX = ("cx", "cy", "w", "h", "angle")
_MAX_XML_BYTES = 32 * 2**20  # about 100,000 boxes


def recognise(files: FileIndex) -> list[Path]:
    paths = [] if files.main_file else files.find_by_suffix(".xml")
    return paths if any(_is_voc(path, files) for path in paths) else []


def _is_voc(path: Path, files: FileIndex) -> bool:
    return not cvat.is_cvat(path) and (
        files.has_image(path.stem) or "<bndbox" in read_head_and_tail(path).lower()
    )


def read(files: FileIndex, paths: list[Path], collector: Collector) -> None:
    parsed = []
    for path in paths:
        with collector.catch_read_errors():
            if (root := read_xml(path, _MAX_XML_BYTES)).tag == "annotation":
                parsed.append(_parse_annotation(root, path))
            else:
                collector.record(DefectType.UNRECOGNISED_FILE, path)
    annotations.add_sidecars(files, paths, parsed, collector)


def _parse_annotation(root: ElementTree.Element, path: Path) -> Annotation:
    if root.find("object") is None and root.find(".//object") is not None:
        raise InputError(
            f"{path} is not supported: its objects are nested, as in FAIR1M, and not directly in "
            "<annotation>, as in Pascal VOC. Export the labels in a supported layout."
        )
    objects = [o for o in root.findall("object") if o.findtext("deleted", "").strip() != "1"]
    outlines = list(map(_find_outline, objects))
    try:
        values = parse_numbers(cell for _, cells in outlines for cell in cells)
    except NumberError as error:
        number = next(n for n, (_, cells) in enumerate(outlines, start=1) if error.cell in cells)
        expected = f"needs a <bndbox> with numbers for {', '.join(_CORNERS)}, or a <polygon>"
        raise InputError(f"{path}: object {number} {error if error.cell else expected}.") from None
    shapes = []
    for number, (element, (kind, cells)) in enumerate(zip(objects, outlines, strict=True), start=1):
        if not (name := element.findtext("name", "").strip()):
            raise InputError(
                f"{path}: object {number} has no <name>. Add its class, or '?' if that is unknown."
            )
        corners = _compute_corners(kind, [values[cell] for cell in cells])
        with suppress(ValueError):  # CVAT writes a box as it was before its rotation
            angle = element.findtext("attributes/attribute[name='rotation']/value", "0")
            corners = annotations.compute_rotated_bounds(corners, float(angle))
        difficult = element.findtext("difficult", "").strip().lower() in ("1", "true")
        shapes.append(Shape(name, corners, difficult))
    sides = (root.findtext(f"size/{side}", "").strip() for side in ("width", "height"))
    size = annotations.parse_stated_size(
        *(int(s) if s.isdecimal() and len(s) < 9 else 0 for s in sides)
    )
    return Annotation(path, root.findtext("filename", "").strip(), shapes, size)


def _find_outline(element: ElementTree.Element) -> tuple[str, list[str]]:
    """The kind of an object's outline, which is a tag's name, and its numbers as text."""
    corners = [element.findtext(f"bndbox/{corner}", "") for corner in _CORNERS]
    if any(corners):
        return "bndbox", corners
    if element.find("robndbox") is not None:
        return "robndbox", [element.findtext(f"robndbox/{tag}", "") for tag in _ROTATED_BOX]
    # Tools write <x1><y1><x2>..., or a <pt> with <x> and <y> for each point.
    tags = [*element.iterfind("polygon//*"), *element.iterfind("bndbox/*")]
    xs, ys = (
        [tag.text or "" for tag in tags if tag.tag.rstrip(string.digits) == axis] for axis in "xy"
    )
    points = [cell for point in zip_longest(xs, ys, fillvalue="") for cell in point]
    return "polygon", points or [""]


def _compute_corners(kind: str, numbers: list[float]) -> Corners:
    if kind == "robndbox":  # roLabelImg's centre, size, and angle in radians
        return annotations.compute_rotated_bounds(
            annotations.convert_centred_box(*numbers[:4]), math.degrees(numbers[4])
        )
    return _from_pixel_indices(
        numbers if kind == "bndbox" else annotations.compute_bounding_box(numbers)
    )


def _from_pixel_indices(corners: Sequence[float]) -> Sequence[float]:
    """VOC counts pixels from 1 and includes both ends, so the smaller coordinates drop by 1."""
    x0, y0, x1, y1 = corners
    return [x0 - (x0 <= x1), y0 - (y0 <= y1), x1 - (x0 > x1), y1 - (y0 > y1)]


def write(directory: Path, images: Sequence[OutputImage], *_: object) -> None:
    for image in images:
        root = ElementTree.Element("annotation")
        add_element(root, "filename").text = image.name
        add_element(root, "size", width=image.size[0], height=image.size[1], depth=3)
        for row, name in enumerate(image.class_names):
            corners, difficult = image.boxes.corners[row], image.boxes.difficult[row]
            element = add_element(root, "object", name=name, truncated=0, difficult=int(difficult))
            # Other tools expect whole pixels, counted from 1, with both ends included.
            top_left = np.rint(corners[:2]).astype(int) + 1
            numbers = *top_left, *np.maximum(top_left, np.rint(corners[2:]).astype(int))
            add_element(element, "bndbox", **dict(zip(_CORNERS, numbers, strict=True)))
        write_xml(directory / "Annotations" / f"{image.stem}.xml", root)
    for split, members in group_by_split(images).items():
        write_lines(directory / f"ImageSets/Main/{split}.txt", (image.stem for image in members))


LAYOUT = Layout(recognise, read, write, "JPEGImages", ("difficult",), declares_classes=False)
