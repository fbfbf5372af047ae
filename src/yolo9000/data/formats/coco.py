"""COCO: JSON files of images, categories and annotations, with boxes as x, y, width, height."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain, compress
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from yolo9000.arrays import to_object_array
from yolo9000.boxes import compute_box_areas, get_box_sizes
from yolo9000.data.checking import DefectType
from yolo9000.data.formats.annotations import (
    Annotation,
    compute_bounding_box,
    compute_rotated_bounds,
    is_background_label,
    make_image_level_error,
    parse_stated_size,
    report_unlisted,
)
from yolo9000.data.formats.collector import Collector
from yolo9000.data.formats.image_finder import ImageNames
from yolo9000.data.formats.layout import (
    FileIndex,
    Layout,
    OutputImage,
    group_by_split,
    is_json_with,
    read_json,
)
from yolo9000.data.sample import FRACTIONS, Boxes, Images, Samples, Tags, sort_by_image
from yolo9000.errors import InputError
from yolo9000.files import write_json

Id = int | str
_Number = float | None

_HINT = (
    "A COCO file needs `images`, `categories`, and `annotations` that each have an `image_id`, "
    "a `category_id` and a `bbox`."
)
_OTHER_TASKS = ("captions", "person_keypoints", "panoptic_", "stuff_", "image_info")
_NO_BOX = (None,) * 4


class _Image(msgspec.Struct, gc=False):
    id: Id
    file_name: str
    width: _Number = None
    height: _Number = None


class _Category(msgspec.Struct):
    id: int
    name: str | int | None = None
    supercategory: Any = None


class _NamedBox(msgspec.Struct, gc=False):
    """A `bbox` that is an object, as some tools write it."""

    x: _Number = None
    y: _Number = None
    width: _Number = None
    height: _Number = None
    left: _Number = None
    top: _Number = None
    w: _Number = None
    h: _Number = None
    xmin: _Number = None
    ymin: _Number = None
    xmax: _Number = None
    ymax: _Number = None

    def compute_rectangle(self) -> tuple[_Number, ...]:
        """x, y, width and height, or fewer numbers if some are missing."""
        rectangle = []
        for starts, lengths, end in (
            ((self.x, self.left, self.xmin), (self.width, self.w), self.xmax),
            ((self.y, self.top, self.ymin), (self.height, self.h), self.ymax),
        ):
            for start in [n for n in starts if n is not None][:1]:
                known = (*lengths, None if end is None else end - start)
                rectangle += [start, *[n for n in known if n is not None][:1]]
        return (*rectangle[0::2], *rectangle[1::2]) or (None,)


class _Annotation(msgspec.Struct, gc=False):
    """`segmentation` is most of a file, so it is left out here and parsed only if needed."""

    image_id: Id
    category_id: int
    bbox: tuple[_Number, ...] | _NamedBox | None = None
    bbox_relative: tuple[_Number, ...] | None = None  # COCO Camera Traps' box in fractions
    area: _Number = None
    iscrowd: bool | float | None = None
    attributes: Any = None  # written by CVAT


class _File(msgspec.Struct):
    images: list[_Image]
    categories: list[_Category] = []
    annotations: list[_Annotation] | None = None


class _Segmentation(msgspec.Struct, gc=False):
    segmentation: msgspec.Raw = msgspec.Raw(b"null")


class _Segmentations(msgspec.Struct):
    annotations: list[_Segmentation]


def recognise(files: FileIndex) -> list[Path]:
    paths = [
        path
        for path in files.find_label_candidates(".json")
        if is_json_with(path, "{", "category_id|categories|annotations", "image_id|images")
    ]
    return [path for path in paths if not path.name.startswith(_OTHER_TASKS)] or paths


def read(files: FileIndex, paths: list[Path], collector: Collector) -> None:
    parsed, all_crowd_masks, image_level = {}, {}, {}
    for path in paths:
        with collector.catch_read_errors():
            parsed[path], all_crowd_masks[path], image_level[path] = _read_file(path, collector)
    has_boxes = any(np.isfinite(samples.boxes.corners).any() for samples in parsed.values())
    if not has_boxes and (labelled := [path for path in parsed if image_level[path].any()]):
        raise make_image_level_error(labelled[0])
    # Tools that save every object as a mask set `iscrowd` only because it is run-length encoded.
    ignore_crowds = all(all_crowd_masks.values())
    splits = collector.find_file_splits(paths, files.root)
    groups = [ImageNames(p, p.parent, list(s.images.paths), splits[p]) for p, s in parsed.items()]
    for group, images in zip(groups, files.find(groups), strict=True):
        samples = parsed.pop(group.source)
        if ignore_crowds:
            collector.record_all(
                DefectType.MASK_AS_OBJECT, [str(group.source)] * len(samples.boxes)
            )
            unset = np.zeros(len(samples.boxes), bool)
            samples = replace(samples, boxes=replace(samples.boxes, crowd=unset, difficult=unset))
        names = to_object_array(
            image or name for image, name in zip(images, group.names, strict=True)
        )
        samples = replace(samples, images=replace(samples.images, paths=names))
        missing = np.array([image is None for image in images], bool)
        missing &= collector.options.need_images
        collector.record_all(DefectType.MISSING_IMAGE, names[missing])
        unboxed = image_level[group.source] & ~missing
        collector.report_left_out(DefectType.IMAGE_LEVEL_ONLY, names[unboxed])
        if (left_out := missing | unboxed).any():
            samples = samples[~left_out]
        collector.add_all(group.split, samples, group.source)
    report_unlisted(files, collector)


def parse_image_labels(
    files: FileIndex, paths: list[Path], collector: Collector
) -> list[Annotation]:
    """The classes in each image, for those files in which some annotation has no location."""
    parsed = []
    for path in paths:
        content = read_json(path, _File, _HINT)
        annotations = content.annotations or []
        if not all(annotation.bbox or annotation.bbox_relative for annotation in annotations):
            names, labels = (
                _get_class_names(content.categories, annotations, path),
                defaultdict(list),
            )
            for annotation in annotations:
                labels[str(annotation.image_id)].append(names[annotation.category_id])
            for image in content.images:
                fields = {"category": values} if (values := labels[str(image.id)]) else {}
                parsed.append(Annotation(path, image.file_name, image_fields=fields))
    return parsed


def _read_file(path: Path, collector: Collector) -> tuple[Samples, bool, np.ndarray]:
    """A file's samples, whose paths are its `file_name`s.

    Also returns whether all its annotations are crowd masks, and (images,) true for the images
    whose annotations give a class but no location. Those are not backgrounds.
    """
    content = read_json(path, _File, _HINT)
    if content.annotations is None:
        collector.record(DefectType.NO_ANNOTATIONS, path)
    annotations = content.annotations or []
    names = _get_class_names(content.categories, annotations, path)
    rows: dict[Id, int] = {str(image.id): row for row, image in enumerate(content.images)}
    if len(rows) < len(content.images):
        raise InputError(f"{path} has two images with the same `id`. Make the ids unique.")
    rows |= {image.id: row for row, image in enumerate(content.images)}
    ids = [annotation.image_id for annotation in annotations]
    indices = np.array([rows[n] if n in rows else rows.get(str(n), -1) for n in ids], np.int32)
    corners = _parse_corners(annotations, path)
    crowd = np.array([annotation.iscrowd for annotation in annotations], bool)
    all_crowd_masks = _apply_segmentations(path, annotations, corners, crowd, collector)
    has_box = ~np.isnan(corners).all(axis=1)
    category_ids = [annotation.category_id for annotation in annotations]
    # In COCO Camera Traps, a background has an annotation of the category "empty", without a box.
    boxed_ids = set(compress(category_ids, has_box.tolist()))
    background_ids = {n for n, name in names.items() if is_background_label(name)} - boxed_ids
    if has_box.all():
        background_ids = {n for n in background_ids if (n, names[n]) == (0, "empty")}
    class_index = collector.register_class_ids(
        {n: names[n] for n in names if n not in background_ids}
    )
    labels = np.array([class_index.get(n, -1) for n in category_ids], np.int32)
    stated_areas = np.array([annotation.area for annotation in annotations], float)
    boxes = replace(
        Boxes.from_columns(indices, corners, labels, crowd), crowd=crowd, areas=stated_areas
    )
    collector.record_all(DefectType.ORPHAN_BOX, [str(path)] * int((indices < 0).sum()))
    stated = [parse_stated_size(image.width, image.height) for image in content.images]
    for annotation, row in zip(annotations, indices.tolist(), strict=True):
        if annotation.bbox_relative and not annotation.bbox and row >= 0:
            stated[row] = FRACTIONS
    images = Images.from_paths((image.file_name for image in content.images), stated)
    images = replace(images, ids=to_object_array(image.id for image in content.images))
    is_object = (indices >= 0) & (labels >= 0)
    image_level = np.zeros(len(images), bool)
    image_level[indices[is_object & ~has_box]] = True
    image_level[indices[is_object & has_box]] = False
    # The repairs remove and report annotations without a box. If they are off, drop those here.
    kept = is_object & (has_box | collector.options.repair)
    return (
        Samples(images, sort_by_image(boxes[kept]), Tags.from_rows()),
        all_crowd_masks,
        image_level,
    )


def _parse_corners(annotations: list[_Annotation], path: Path) -> np.ndarray:
    """(annotations, 4) corners, which are NaN where there is no box."""
    boxes = (annotation.bbox or annotation.bbox_relative or _NO_BOX for annotation in annotations)
    rectangles = [box.compute_rectangle() if isinstance(box, _NamedBox) else box for box in boxes]
    if not set(map(len, rectangles)) <= {4}:
        raise InputError(f"{path} has a `bbox` that is not x, y, width and height. Correct it.")
    corners = np.array(list(chain.from_iterable(rectangles)), float).reshape(-1, 4)
    corners[:, 2:] += corners[:, :2]
    return corners


def _get_class_names(
    categories: list[_Category], annotations: list[_Annotation], path: Path
) -> dict[int, str]:
    """The name of each category id, in the order of the ids."""
    used = {annotation.category_id for annotation in annotations}
    supercategories = {str(category.supercategory) for category in categories}
    names = {}
    for category in sorted(categories, key=lambda category: category.id):
        if category.name is None or not str(category.name).strip():
            raise InputError(f"{path}: category {category.id} has no name. Give it one.")
        # Roboflow adds the project itself as an unused category 0.
        if category.id or 0 in used or category.name not in supercategories:
            names[category.id] = str(category.name)
    if unknown := used - names.keys():
        raise InputError(f"{path}: category {min(unknown)} is not in `categories`. Add it there.")
    return names


def _apply_segmentations(
    path: Path,
    annotations: list[_Annotation],
    corners: np.ndarray,
    crowd: np.ndarray,
    collector: Collector,
) -> bool:
    """Correct the (n, 4) corners and (n,) crowd flags in place, where tools write them wrongly.

    An empty box is taken from its polygon. In CVAT's exports, a box may have a rotation, and every
    mask is marked as a crowd. Returns whether all annotations are masks that remain crowds.
    """
    from_cvat = {n: a.attributes for n, a in enumerate(annotations) if type(a.attributes) is dict}
    angles = {}
    for row, attributes in from_cvat.items():
        with suppress(TypeError, ValueError, OverflowError):
            angles[row] = float(attributes.get("rotation", 0))
    angles = {row: angle for row, angle in angles.items() if angle}
    cvat_crowds = [row for row, fields in from_cvat.items() if crowd[row] and "occluded" in fields]
    empty = np.flatnonzero(np.isnan(corners).all(axis=1) | (corners == 0).all(axis=1)).tolist()
    if not (angles or cvat_crowds or empty or (crowd.all() and annotations)):
        return not annotations
    unparsed = [
        annotation.segmentation for annotation in read_json(path, _Segmentations, _HINT).annotations
    ]
    is_mask = np.array([bytes(memoryview(annotation)[:1]) == b"{" for annotation in unparsed])
    for row in empty:
        with suppress(msgspec.DecodeError):
            if polygons := msgspec.json.decode(unparsed[row], type=list[list[float]]):
                corners[row] = compute_bounding_box(list(chain.from_iterable(polygons)))
    for row, angle in angles.items():
        if not is_mask[row]:  # CVAT writes a box before its rotation, but a mask after it
            corners[row] = compute_rotated_bounds(corners[row].tolist(), angle)
    all_crowd_masks = bool((crowd & is_mask).all())
    for row in cvat_crowds:
        flags = (from_cvat[row].get(key) for key in ("iscrowd", "is_crowd", "crowd"))
        if is_mask[row] and not any(flag in (True, "true", "1") for flag in flags):
            collector.record(DefectType.MASK_AS_OBJECT, path)
            crowd[row] = False
    return all_crowd_masks and not cvat_crowds


def write(
    directory: Path, images: Sequence[OutputImage], classes: Sequence[str], ids: list[int] | None
) -> None:
    ids = ids if ids and len(set(ids)) == len(ids) else list(range(1, len(classes) + 1))
    categories = [{"id": number, "name": name} for number, name in zip(ids, classes, strict=True)]
    for split, members in group_by_split(images).items():
        has_ids = len({image.id for image in members} - {None}) == len(members)
        records, annotations = [], list[dict[str, Any]]()
        for number, image in enumerate(members, start=1):
            image_id, boxes, scores = image.id if has_ids else number, image.boxes, image.scores
            records.append(_Image(image_id, image.name, *image.size))
            rectangles = (
                np.hstack([boxes.corners[:, :2], get_box_sizes(boxes.corners)]).round(3).tolist()
            )
            box_areas = np.where(
                np.isnan(boxes.areas), compute_box_areas(boxes.corners), boxes.areas
            ).tolist()
            for row, rectangle in enumerate(rectangles):
                annotations.append(
                    {
                        "id": len(annotations) + 1,  # pycocotools reads 0 as "unmatched"
                        "image_id": image_id,
                        "category_id": ids[boxes.labels[row]],
                        "bbox": rectangle,
                        "area": box_areas[row],
                        "iscrowd": int(boxes.crowd[row]),
                    }
                    | ({"score": scores[row]} if scores else {})
                )
        lists = {"images": records, "categories": categories, "annotations": annotations}
        write_json(
            directory / "annotations" / f"instances_{split}.json", {"info": {}} | lists, indent=None
        )


LAYOUT = Layout(recognise, read, write, flags=("crowd",))
