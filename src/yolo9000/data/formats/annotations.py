"""Turning the shapes that annotation tools draw into boxes, and adding them to their images.

A reader parses its files into `Annotation`s. If a file lists many images, it then calls
`add_listed`. If each image has a file that is named like it, it calls `add_sidecars`.
"""

import math
import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path

from yolo9000.data.checking import DefectType
from yolo9000.data.formats.collector import Collector
from yolo9000.data.formats.directory_matching import normalise_path, split_path
from yolo9000.data.formats.image_finder import (
    ImageNames,
    get_unique_image,
    normalise_name,
    strip_image_suffix,
)
from yolo9000.data.formats.layout import FileIndex, NoBoxesError
from yolo9000.data.formats.split_lists import assign_splits
from yolo9000.data.images import Size
from yolo9000.data.sample import UNKNOWN_SIZE
from yolo9000.data.splits import find_directory_splits, parse_plain_split
from yolo9000.errors import InputError
from yolo9000.files import read_names
from yolo9000.wordtree.nodes import normalise_label

Corners = Sequence[float]
"""x0, y0, x1, y1."""

_MAX_SIDE = 2**30  # pixels
_BACKGROUND_LABEL = re.compile(r"empty|blank|none|nothing|background|negative|no (animal|object)s?")


@dataclass(frozen=True)
class Shape:
    """An object, or a part of one: shapes with the same label and `group` are one object."""

    label: str
    corners: Corners
    difficult: bool = False
    group: Hashable = None


@dataclass(frozen=True)
class Annotation:
    """The labels of one image.

    Attributes:
        source: The label file.
        image: The image's name or path, as that file writes it.
        size: The image's size according to that file, or `FRACTIONS`.
        split: The split that the file gives this image, if any.
        image_fields: The values of each field that describes the whole image, such as its tags.
    """

    source: Path
    image: str
    shapes: list[Shape] = field(default_factory=list)
    size: Size = UNKNOWN_SIZE
    split: str | None = None
    image_fields: Mapping[str, Sequence[str]] = field(default_factory=dict)


def parse_stated_size(width: float | None, height: float | None) -> Size:
    """An image's size from a label file. A side that is missing or implausible becomes 0."""
    width, height = (int(side) if side and 1 < side < _MAX_SIDE else 0 for side in (width, height))
    return width, height


def convert_centred_box(x: float, y: float, width: float, height: float) -> Corners:
    return x - width / 2, y - height / 2, x + width / 2, y + height / 2


def compute_bounding_box(coordinates: Sequence[float]) -> Corners:
    """The box around points that are given as x, y, x, y and so on. NaN if there are none."""
    xs, ys = coordinates[0::2], coordinates[1::2]
    return (min(xs), min(ys), max(xs), max(ys)) if len(ys) else (math.nan,) * 4


def compute_rotated_bounds(corners: Corners, degrees: float, about_corner: bool = False) -> Corners:
    """The bounding box of a box that is rotated clockwise, about its centre or top left corner."""
    if not degrees:
        return corners
    x0, y0, x1, y1 = corners
    x, y = (x0, y0) if about_corner else ((x0 + x1) / 2, (y0 + y1) / 2)
    cos, sin = _compute_cos_and_sin(degrees)
    offsets = [(corner_x - x, corner_y - y) for corner_x in (x0, x1) for corner_y in (y0, y1)]
    return compute_bounding_box(
        [value for u, v in offsets for value in (x + u * cos - v * sin, y + u * sin + v * cos)]
    )


def compute_ellipse_bounds(
    x: float, y: float, radius_x: float, radius_y: float, degrees: float = 0
) -> Corners:
    """The bounding box of an ellipse that is centred at (x, y), and rotated about that point."""
    cos, sin = _compute_cos_and_sin(degrees)
    width = 2 * math.hypot(radius_x * cos, radius_y * sin)
    height = 2 * math.hypot(radius_x * sin, radius_y * cos)
    return convert_centred_box(x, y, width, height)


def _compute_cos_and_sin(degrees: float) -> tuple[float, float]:
    angle = math.radians(degrees) if math.isfinite(degrees) else math.nan
    return round(math.cos(angle), 12), round(math.sin(angle), 12)  # so right angles are exact


def add_annotation(
    annotation: Annotation,
    image: str,
    split: str | None,
    collector: Collector,
    source: Path | None = None,
) -> None:
    """Add an image with a box for each object. `source` is as in `Collector.add`."""
    objects: dict[Hashable, Shape] = {}
    for number, shape in enumerate(annotation.shapes):
        key = number if shape.group is None else (shape.label, shape.group)
        if first := objects.get(key):
            shape = replace(first, corners=compute_bounding_box([*first.corners, *shape.corners]))
        objects[key] = shape
    boxes = [(s.corners, collector.register_class(s.label), s.difficult) for s in objects.values()]
    collector.add(split, image, boxes, annotation.size, source=source)


def add_classes(files: FileIndex, names: Iterable[str], collector: Collector) -> None:
    """Add the classes that boxes name, in alphabetical order, so the files' order has no effect.

    A `classes.txt` in the dataset keeps names distinct that differ only in their spelling.
    """
    for path in files.find_names_files():
        with collector.catch_read_errors():
            collector.register_classes(read_names(path))
    for name in sorted(names, key=lambda name: (normalise_label(name), name)):
        collector.register_class(name)


def _list_label_sources(annotations: Iterable[Annotation]) -> list[str]:
    sources = {
        shape.label: annotation.source for annotation in annotations for shape in annotation.shapes
    }
    for label, source in sources.items():
        if not label.strip():
            raise InputError(
                f"{source} has a shape without a label. Add its class, or '?' if that is unknown."
            )
    return list(sources)


def add_listed(files: FileIndex, annotations: Sequence[Annotation], collector: Collector) -> None:
    """Add the images of label files that list them by name."""
    classes = _add_box_classes(files, annotations, collector)
    for annotation, image, group in find_listed_images(files, annotations, collector):
        if _is_fully_boxed(annotation, image, classes, collector):
            add_annotation(annotation, image, group.split, collector, group.source)
    report_unlisted(files, collector)


def _add_box_classes(
    files: FileIndex, annotations: Sequence[Annotation], collector: Collector
) -> set[str]:
    """Add the classes that have boxes, and return their keys."""
    labels = _list_label_sources(annotations)
    if not labels and (
        tagged := [annotation for annotation in annotations if annotation.image_fields]
    ):
        raise make_image_level_error(tagged[0].source)
    add_classes(files, labels, collector)
    return set(map(normalise_label, labels))


def _is_fully_boxed(
    annotation: Annotation, image: str, classes: set[str], collector: Collector
) -> bool:
    """An image that has no box but is tagged with one of `classes` is not a background."""
    tags = [] if annotation.shapes else list(chain(*annotation.image_fields.values()))
    if not classes.isdisjoint(map(normalise_label, tags)):
        collector.report_left_out(DefectType.IMAGE_LEVEL_ONLY, [image])
        return False
    if not all(map(is_background_label, tags)):
        collector.record(DefectType.TAGGED_BACKGROUND, image)
    return True


def is_background_label(label: str) -> bool:
    """Whether an image-level label says that the image shows no object."""
    return bool(_BACKGROUND_LABEL.fullmatch(normalise_label(label)))


def make_image_level_error(path: Path) -> NoBoxesError:
    return NoBoxesError(f"{path} has image-level labels, and no boxes. Give it to --classify.")


def find_listed_images(
    files: FileIndex, annotations: Sequence[Annotation], collector: Collector
) -> Iterator[tuple[Annotation, str, ImageNames]]:
    """Each annotation with its image, and the group that has its split. Reports missing images."""
    images_of = defaultdict(list)
    for annotation in annotations:
        images_of[annotation.source].append(annotation.image)
    lists = {path for path, names in images_of.items() if not _is_sidecar(path, names)}
    if any(parse_plain_split(path.stem) for path in lists):
        # Next to `train.json`, `test.json` is a split even if it lists only `test.png`.
        lists |= {path for path in images_of if parse_plain_split(path.stem)}
    directory_splits = find_directory_splits((path.parent for path in images_of), files.root)
    splits = {path: directory_splits[path.parent] for path in images_of}
    splits |= collector.find_file_splits(sorted(lists), files.root)
    grouped = defaultdict(list)
    for entry in annotations:
        source = entry.source if entry.source in lists else entry.source.parent
        grouped[source, entry.source.parent, entry.split or splits[entry.source]].append(entry)
    groups = [
        ImageNames(source, directory, [member.image for member in members], split)
        for (source, directory, split), members in grouped.items()
    ]
    for group, members, images in zip(groups, grouped.values(), files.find(groups), strict=True):
        for annotation, image in zip(members, images, strict=True):
            if image is None:
                collector.record(DefectType.MISSING_IMAGE, annotation.image)
            else:
                yield annotation, image, group


def _is_sidecar(path: Path, images: list[str]) -> bool:
    """Whether a file is named after its one image, so that `test1.json` is not a test split."""
    stems = [
        normalise_name(strip_image_suffix("".join(split_path(image)[-1:]))) for image in images
    ]
    return stems == [normalise_name(strip_image_suffix(path.stem))]


def report_unlisted(files: FileIndex, collector: Collector) -> None:
    """Report the images that no label file lists, unless only a part of the dataset was given."""
    is_whole = not files.main_file and files.images
    if is_whole and normalise_path(files.images[0]).is_relative_to(normalise_path(files.root)):
        collector.report_unlisted(files.images)


def add_sidecars(
    files: FileIndex, paths: list[Path], annotations: Sequence[Annotation], collector: Collector
) -> None:
    """Add the images that the label files `paths` are named like, and report what is unpaired."""
    classes = _add_box_classes(files, annotations, collector)
    label_files = match_label_files(
        files, {annotation.source: annotation.image for annotation in annotations}
    )
    images = {path: image for image, path in label_files.items()}
    unpaired = (
        str(annotation.source) for annotation in annotations if annotation.source not in images
    )
    collector.record_all(DefectType.NO_IMAGE, unpaired)
    splits = assign_splits(files, label_files, collector)
    for annotation in annotations:
        image = images.get(annotation.source)
        if image and _is_fully_boxed(annotation, image, classes, collector):
            for split in splits[image]:
                add_annotation(annotation, image, split, collector)
    _report_unlabelled(files, paths, set(label_files), collector)


def match_label_files(files: FileIndex, stated: dict[Path, str]) -> dict[str, Path]:
    """The label file of each image that has one. A label file is named like its image.

    Args:
        stated: For each label file, the image that its content names, or "". That name is often
            out of date, so it is used only to choose among images with the same stem, or if the
            label file's own name matches no image.
    """
    by_directory = defaultdict(list)
    for path in stated:
        by_directory[path.parent].append(path)
    paths = [path for members in by_directory.values() for path in members]
    names = {path: "".join(split_path(stated[path])[-1:]) for path in paths}
    stems = [{path: path.stem for path in paths}]
    if any(names.values()):
        stems.append({path: strip_image_suffix(name) for path, name in names.items()})
    groups = [
        ImageNames(directory, directory, [stem_of[path] for path in members], by_stem=True)
        for stem_of in stems
        for directory, members in by_directory.items()
    ]
    candidates = [images for group in files.find_candidates(groups) for images in group]
    by_file_name, by_stated_name = candidates[: len(paths)], candidates[len(paths) :]
    label_files: dict[str, Path] = {}
    # A file with its image's exact stem is preferred to one that an upload has renamed.
    pairs = sorted(zip(paths, by_file_name, strict=True), key=lambda p: files.is_renamed(p[0].stem))
    for path, images in pairs:
        image = get_unique_image(_select_stated_images(images, path, stated[path]), path, path.stem)
        if image and (first := label_files.setdefault(image, path)) != path:
            if files.is_renamed(path.stem) and not files.is_renamed(first.stem):
                continue
            raise InputError(
                f"Both {label_files[image]} and {path} are label files of {image}. "
                "Give the directory of one of them instead of the whole dataset."
            )
    for path, matched, images in zip(paths, by_file_name, by_stated_name, strict=False):
        images = () if matched else _select_stated_images(images, path, stated[path])
        if image := get_unique_image(images, path, names[path]):
            label_files.setdefault(image, path)
    return label_files


def _select_stated_images(images: Sequence[str], label_file: Path, stated: str) -> Sequence[str]:
    """Of several images, those at the path that a label file states, or else with that name."""
    if len(images) < 2 or not (parts := split_path(stated)):
        return images
    path = normalise_path(label_file.parent / stated.replace("\\", "/"))
    named = [
        image for image in images if normalise_name(Path(image).name) == normalise_name(parts[-1])
    ]
    return [image for image in named if normalise_path(image) == path] or named or images


def _report_unlabelled(
    files: FileIndex, label_files: list[Path], labelled: set[str], collector: Collector
) -> None:
    """Report the images without a label file, except masks that are named like their images."""
    if not files.main_file:
        directories = {Path(image).parent for image in labelled}
        stems = {path.stem for path in label_files}
        others = (Path(image) for image in files.images if image not in labelled)
        unlabelled = (
            path for path in others if path.stem not in stems or path.parent in directories
        )
        collector.record_all(DefectType.NO_LABEL_FILE, map(str, unlabelled))
