"""Three layouts that need little code: LabelMe, Create ML and keras-yolo3. All are in pixels.

LabelMe has a JSON file of shapes for each image. Create ML has a JSON list of images, whose boxes
are centres and sizes. keras-yolo3 has a text file with a line for each image, which gives the
image's name and then `x0,y0,x1,y1,class` for each box.
"""

import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec

from yolo9000.data.checking import DefectType
from yolo9000.data.formats import annotations, yolo
from yolo9000.data.formats.annotations import Annotation, Corners, Shape
from yolo9000.data.formats.collector import Collector
from yolo9000.data.formats.image_finder import is_image_name
from yolo9000.data.formats.layout import (
    FileIndex,
    Layout,
    OutputImage,
    group_by_split,
    is_json_with,
    read_head_and_tail,
    read_json,
    write_lines,
)
from yolo9000.errors import InputError
from yolo9000.files import read_text, write_json
from yolo9000.wordtree.nodes import UNKNOWN_CLASS

_LABELME_HINT = "A LabelMe file needs `shapes`, each with a `label` and `points`."
_LABELME_LINES = ("point", "points", "line", "linestrip")
_CREATE_ML_HINT = (
    "Each entry of a Create ML file needs an `image`, and `annotations` with a `label` and "
    "`coordinates`."
)
_NUMBER = r"-?\d+(?:\.\d*)?"
_KERAS_YOLO3_BOX = re.compile(rf"({_NUMBER}),({_NUMBER}),({_NUMBER}),({_NUMBER}),(\d{{1,9}})")
_KERAS_YOLO3_LINE = re.compile(rf"\.[a-zA-Z]{{3,4}}\"?[ \t]+{_KERAS_YOLO3_BOX.pattern}(\s|$)")


class _LabelMeShape(msgspec.Struct):
    label: str | int
    points: list[tuple[float, float]]
    shape_type: str | None = None
    group_id: int | str | None = None
    difficult: bool | None = None  # written by X-AnyLabeling

    def get_corners(self) -> Corners:
        if self.shape_type == "circle" and len(self.points) == 2:  # the centre, and a point on it
            radius = math.dist(*self.points)
            return annotations.compute_ellipse_bounds(*self.points[0], radius, radius)
        return annotations.compute_bounding_box([value for point in self.points for value in point])


class _LabelMeFile(msgspec.Struct, rename="camel"):
    shapes: list[_LabelMeShape]
    flags: dict[str, Any] | None = None
    image_path: str | None = None
    image_width: float | None = None
    image_height: float | None = None


def _recognise_labelme(files: FileIndex) -> list[Path]:
    paths = files.find_label_candidates(".json")
    certain = {path for path in paths if is_json_with(path, "{", "shapes", "imagePath|points")}
    # Another file that is named like an image is a damaged label file, which must be reported.
    return [p for p in paths if p in certain or files.has_image(p.stem)] if certain else []


def _read_labelme(files: FileIndex, paths: list[Path], collector: Collector) -> None:
    annotations.add_sidecars(files, paths, parse_labelme_files(files, paths, collector), collector)


def parse_labelme_files(
    files: FileIndex, paths: list[Path], collector: Collector
) -> list[Annotation]:
    parsed = []
    for path in paths:
        with collector.catch_read_errors():
            parsed.append(_parse_labelme(path, collector))
    return parsed


def _parse_labelme(path: Path, collector: Collector) -> Annotation:
    content, shapes = read_json(path, _LabelMeFile, _LABELME_HINT), []
    for shape in content.shapes:
        if shape.shape_type in _LABELME_LINES:
            collector.record(DefectType.NOT_AN_AREA, path)
        elif shape.label == "__ignore__":  # LabelMe's name for an ignore region
            shapes.append(Shape(UNKNOWN_CLASS, shape.get_corners(), difficult=True))
        elif shape.label != "_background_":
            group = None if shape.shape_type == "rectangle" else shape.group_id
            shapes.append(
                Shape(str(shape.label), shape.get_corners(), bool(shape.difficult), group)
            )
    size = annotations.parse_stated_size(content.image_width, content.image_height)
    flags = [name for name, is_set in (content.flags or {}).items() if is_set and name[:2] != "__"]
    fields = {"flags": flags} if flags else {}
    return Annotation(path, content.image_path or "", shapes, size, image_fields=fields)


def _write_labelme(directory: Path, images: Sequence[OutputImage], *_: object) -> None:
    for image in images:
        shapes: list[object] = [
            {"label": label, "points": [box[:2], box[2:]], "shape_type": "rectangle"}
            | {"group_id": None, "flags": {}}
            for label, box in image.iterate_objects()
        ]
        width, height = image.size
        content = {"version": "5.0.0", "flags": {}, "shapes": shapes, "imagePath": image.name}
        size = {"imageData": None, "imageHeight": height, "imageWidth": width}
        write_json(directory / image.split / f"{image.stem}.json", content | size, indent=None)


LABELME = Layout(
    _recognise_labelme, _read_labelme, _write_labelme, "{split}", declares_classes=False
)


class _CreateMLBox(msgspec.Struct):
    x: float
    y: float
    width: float
    height: float


class _CreateMLObject(msgspec.Struct):
    label: str | int
    coordinates: _CreateMLBox

    def to_shape(self) -> Shape:
        corners = annotations.convert_centred_box(*msgspec.structs.astuple(self.coordinates))
        return Shape(str(self.label), corners)


class _CreateMLImage(msgspec.Struct):
    """Apple's documentation and the annotation tools spell both keys differently."""

    image: str = ""
    imagefilename: str = ""
    annotations: list[_CreateMLObject] = []
    annotation: list[_CreateMLObject] = []


def _recognise_create_ml(files: FileIndex) -> list[Path]:
    return [
        path
        for path in files.find_label_candidates(".json")
        if is_json_with(path, "[", "image|imagefilename", "annotations?")
        and not is_json_with(path, "[", "data|result|annotation_id")  # Label Studio's keys
    ]


def _read_create_ml(files: FileIndex, paths: list[Path], collector: Collector) -> None:
    parsed = []
    for path in paths:
        with collector.catch_read_errors():
            for entry in read_json(path, list[_CreateMLImage], _CREATE_ML_HINT):
                if not (name := entry.image or entry.imagefilename):
                    raise InputError(f"{path} has an entry without an image. {_CREATE_ML_HINT}")
                shapes = [item.to_shape() for item in entry.annotations or entry.annotation]
                parsed.append(Annotation(path, name, shapes))
    annotations.add_listed(files, parsed, collector)


def _write_create_ml(directory: Path, images: Sequence[OutputImage], *_: object) -> None:
    def build_objects(image: OutputImage) -> list[_CreateMLObject]:
        return [
            _CreateMLObject(label, _CreateMLBox((x0 + x1) / 2, (y0 + y1) / 2, x1 - x0, y1 - y0))
            for label, (x0, y0, x1, y1) in image.iterate_objects()
        ]

    for split, members in group_by_split(images).items():
        content = [{"image": image.name, "annotations": build_objects(image)} for image in members]
        write_json(directory / split / "annotations.json", content, indent=None)


CREATE_ML = Layout(
    _recognise_create_ml, _read_create_ml, _write_create_ml, "{split}", declares_classes=False
)


def _recognise_keras_yolo3(files: FileIndex) -> list[Path]:
    paths = [
        path for path in files.find_label_candidates(".txt") if path not in files.text_sidecars
    ]
    names = {path.name for path in paths if _KERAS_YOLO3_LINE.search(read_head_and_tail(path))}
    # Another split's file of the same name may list only background images.
    return [path for path in paths if path.name in names]


def _read_keras_yolo3(files: FileIndex, paths: list[Path], collector: Collector) -> None:
    parsed: list[Annotation] = []
    lists = files.find_names_files()
    for path in paths:
        with collector.catch_read_errors():
            names = yolo.read_class_names([p for p in lists if p.parent == path.parent] or lists)
            collector.register_class_ids(names or {})
            parsed += _parse_keras_yolo3(path, names)
    annotations.add_listed(files, parsed, collector)


def _parse_keras_yolo3(path: Path, names: yolo.ClassNames) -> Iterator[Annotation]:
    for number, line in enumerate(read_text(path).split("\n"), start=1):
        where, rest, shapes = f"{path}, line {number}", line.rstrip(), list[Shape]()
        # Boxes are taken from the end of the line, since the image's name may contain spaces.
        while len(parts := rest.rsplit(maxsplit=1)) > 1:
            if not (box := _KERAS_YOLO3_BOX.fullmatch(parts[1])):
                break
            *corners, class_id = map(float, box.groups())
            shapes.insert(0, Shape(yolo.get_class_name(class_id, names, where), corners))
            rest = parts[0]
        if is_image_name(image := rest.strip('"')):
            yield Annotation(path, image, shapes)
        elif image and not image.startswith("#"):
            raise InputError(
                f"{where}: expected an image, and then `x0,y0,x1,y1,class` for each box, "
                f"not {line[:60]!r}. Correct that line."
            )


def _write_keras_yolo3(
    directory: Path, images: Sequence[OutputImage], classes: Sequence[str], _: object
) -> None:
    class_ids = {name: number for number, name in enumerate(classes)}

    def format_line(image: OutputImage) -> str:
        rows = (
            [*map(round, corners), class_ids[name]] for name, corners in image.iterate_objects()
        )
        return " ".join([image.name, *(",".join(map(str, row)) for row in rows)])

    for split, members in group_by_split(images).items():
        write_lines(directory / split / "_annotations.txt", map(format_line, members))
        write_lines(directory / split / "_classes.txt", classes)


KERAS_YOLO3 = Layout(_recognise_keras_yolo3, _read_keras_yolo3, _write_keras_yolo3, "{split}")
