"""CVAT's own XML: one file with the shapes of all images, or with the tracks of a video."""

import os
import re
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from xml.etree import ElementTree

from yolo9000.data.checking import DefectType
from yolo9000.data.formats import annotations
from yolo9000.data.formats.annotations import Annotation, Corners, Shape
from yolo9000.data.formats.collector import Collector
from yolo9000.data.formats.image_finder import get_directory, strip_image_suffix
from yolo9000.data.formats.layout import (
    FileIndex,
    Layout,
    OutputImage,
    add_element,
    group_by_split,
    read_head_and_tail,
    read_xml,
    write_xml,
)
from yolo9000.data.splits import parse_split
from yolo9000.errors import InputError

_MAX_XML_BYTES = 256 * 2**20
_CORNERS = ("xtl", "ytl", "xbr", "ybr")
_FRAME_STEM = re.compile(r"frame_(\d{6,9})")
_SHAPES_WITH_AREA = ("box", "polygon", "ellipse", "mask")
_SCORE_ATTRIBUTE = {
    "name": "score",
    "mutable": False,
    "input_type": "number",
    "default_value": 1,
    "values": "0\n1\n0.00001",  # the minimum, the maximum and the step
}


def is_cvat(path: Path) -> bool:
    return (
        bool(re.search(r"<annotations[\s>]", text := read_head_and_tail(path)))
        and "<bndbox" not in text
    )


def recognise(files: FileIndex) -> list[Path]:
    return [p for p in files.find_label_candidates(".xml") if is_cvat(p)]


def read(files: FileIndex, paths: list[Path], collector: Collector) -> None:
    annotations.add_listed(files, parse_files(files, paths, collector), collector)


def parse_files(files: FileIndex, paths: list[Path], collector: Collector) -> list[Annotation]:
    parsed: list[Annotation] = []
    for path in paths:
        with collector.catch_read_errors():
            root = read_xml(path, _MAX_XML_BYTES)
            collector.register_classes(
                {name.text or "" for name in root.iterfind("meta//labels/label/name")}
            )
            try:
                parsed += _read_images(root, path, collector)
                if root.find("image") is None or root.find("track") is not None:
                    parsed += _read_frames(root, path, files, collector)
            except (KeyError, ValueError, OverflowError) as error:
                raise InputError(
                    f"{path}: a shape's attribute is missing or not a number ({error}). "
                    "Export it from CVAT again."
                ) from None
            subsets = {element.get("subset", "") for element in root} | {_get_default_subset(root)}
            others = (name for name in sorted(subsets) if name.lower() not in ("", "default"))
            collector.record_all(
                DefectType.UNKNOWN_SUBSET, (n for n in others if not parse_split(n))
            )
    return parsed


def _get_default_subset(root: ElementTree.Element) -> str:
    """The subset of a task or a job. In a project's export, each image and track has its own."""
    return root.findtext("meta/*/subset", "").strip()


def _locate_in_subset(name: str, subset: str, path: Path) -> str:
    """A project's export has a directory of images for each subset, which may have any name."""
    is_nested = subset and not name.startswith(f"{subset}/")
    is_nested = is_nested and os.path.isdir(path.parent / "images" / subset)  # noqa: PTH112 (Path.is_dir raises if a name is too long)
    return f"images/{subset}/{name}" if is_nested else name


def _read_images(
    root: ElementTree.Element, path: Path, collector: Collector
) -> Iterator[Annotation]:
    default_subset = _get_default_subset(root)
    for image in root.iterfind("image"):
        name, subset = image.attrib["name"], image.get("subset", default_subset)
        shapes = _read_shapes([(child, child.get("label", "")) for child in image], name, collector)
        size = annotations.parse_stated_size(
            *(float(image.get(s) or 0) for s in ("width", "height"))
        )
        tags = [tag.attrib["label"] for tag in image.iterfind("tag")]
        name = _locate_in_subset(name, subset, path)
        yield Annotation(
            path, name, shapes, size, parse_split(subset), {"tag": tags} if tags else {}
        )


def _read_frames(
    root: ElementTree.Element, path: Path, files: FileIndex, collector: Collector
) -> Iterator[Annotation]:
    """The annotations of a video, whose export has a shape for each frame of each track."""
    frames: dict[tuple[str, int], list[tuple[ElementTree.Element, str]]] = defaultdict(list)
    subsets = set(filter(None, root.findtext("meta/project/subsets", "").strip().split("\n")))
    default_subset = _get_default_subset(root)
    for track in root.iterfind("track"):
        subsets.add(subset := track.get("subset", default_subset))
        for shape in track.iterfind("*[@frame]"):
            if shape.get("outside") != "1":
                frames[subset, int(shape.attrib["frame"])].append((shape, track.get("label", "")))
    names = {}
    annotated = _parse_frame_range(root)
    for subset in subsets or {default_subset}:
        for frame, name in _find_frame_files(files, path, subset, len(subsets) > 1):
            if frame in annotated or (subset, frame) in frames:
                names[subset, frame] = name
    for subset, frame in sorted({*frames, *names}):
        name = names.get((subset, frame)) or _locate_in_subset(f"frame_{frame:06}", subset, path)
        shapes = _read_shapes(frames[subset, frame], name, collector)
        yield Annotation(path, name, shapes, split=parse_split(subset))


def _parse_frame_range(root: ElementTree.Element) -> range:
    """The frames of a task or a job. A project numbers those of all its tasks in a row."""
    start, stop = (root.findtext(f"meta/*/{tag}") for tag in ("start_frame", "stop_frame"))
    step = re.search(r"step=(\d+)", root.findtext("meta/*/frame_filter", ""))
    return range(
        int(start or 0), int(stop) + 1 if stop else sys.maxsize, int(step[1]) if step else 1
    )


def _find_frame_files(
    files: FileIndex, path: Path, subset: str, has_other_subsets: bool
) -> Iterator[tuple[int, str]]:
    """The number and the name of each frame that was exported together with the file `path`."""
    prefix = _locate_in_subset("", subset, path)
    if has_other_subsets and not prefix:
        return
    directory = get_directory(str(path.parent / prefix / "_"))
    for image in [i for i in files.images if i.startswith(directory)] or files.images:
        if match := _FRAME_STEM.fullmatch(strip_image_suffix(image[len(get_directory(image)) :])):
            yield int(match[1]), prefix + match[0]


def _read_shapes(
    drawn: list[tuple[ElementTree.Element, str]], image: str, collector: Collector
) -> list[Shape]:
    """The shapes of one image, given the element and the label of each."""
    shapes = []
    for element, label in drawn:
        if element.tag in _SHAPES_WITH_AREA:
            is_part = element.tag in ("polygon", "mask") and element.get("group_id", "0") != "0"
            flag = element.findtext("attribute[@name='difficult']", "").strip().lower()
            group = element.get("group_id") if is_part else None
            shapes.append(Shape(label, _read_corners(element), flag in ("1", "true"), group))
        elif element.tag != "tag":
            collector.record(DefectType.NOT_AN_AREA, image)
    return shapes


def _read_corners(element: ElementTree.Element) -> Corners:
    def read_numbers(*names: str) -> list[float]:
        return [float(element.attrib[name]) for name in names]

    degrees = float(element.get("rotation") or 0)
    if element.tag == "box":
        return annotations.compute_rotated_bounds(read_numbers(*_CORNERS), degrees)
    if element.tag == "ellipse":
        x, y, radius_x, radius_y = read_numbers("cx", "cy", "rx", "ry")
        return annotations.compute_ellipse_bounds(x, y, radius_x, radius_y, degrees)
    if element.tag == "mask":
        left, top, width, height = read_numbers("left", "top", "width", "height")
        return left, top, left + width, top + height
    return annotations.compute_bounding_box(
        list(map(float, re.split("[,;]", element.attrib["points"])))
    )


def write(
    directory: Path, images: Sequence[OutputImage], classes: Sequence[str], _: object
) -> None:
    root = ElementTree.Element("annotations")
    add_element(root, "version").text = "1.1"
    # Without <subsets>, CVAT finds no image of a subset, and pairs the boxes by frame number.
    project = add_element(
        add_element(root, "meta"), "project", subsets="\n".join(group_by_split(images))
    )
    labels = add_element(project, "labels")
    has_scores = any(image.scores for image in images)
    for name in classes:
        declaration = add_element(labels, "label", name=name)
        if has_scores:  # CVAT drops an attribute that its label does not declare
            add_element(add_element(declaration, "attributes"), "attribute", **_SCORE_ATTRIBUTE)
    for number, image in enumerate(images):
        width, height = map(str, image.size)
        attributes = {"id": str(number), "name": image.name, "subset": image.split}
        element = ElementTree.SubElement(root, "image", attributes, width=width, height=height)
        scores = image.scores
        for row, (label, corners) in enumerate(image.iterate_objects()):
            sides = dict(zip(_CORNERS, map(str, corners), strict=True))
            box = ElementTree.SubElement(element, "box", sides, label=label, occluded="0")
            if scores:
                box.set("source", "auto")
                ElementTree.SubElement(box, "attribute", name="score").text = str(scores[row])
    write_xml(directory / "annotations.xml", root)


LAYOUT = Layout(recognise, read, write)
