"""Checking a dataset: its possible defects, repairing its boxes, and decoding its images.

Readers report defects to a `DefectLog`. Loading runs `read_sizes` and `repair_boxes`, which read
only image headers. `check_dataset` and `check_before_training` also decode the images.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from enum import Enum
from itertools import combinations
from pathlib import PurePath
from typing import Any

import cv2
import numpy as np

from yolo9000.arrays import subsample_evenly
from yolo9000.boxes import get_box_sizes
from yolo9000.data.images import apply_exif_to_boxes, read_image_header, read_reduced, resize_image
from yolo9000.data.sample import FRACTIONS, Samples
from yolo9000.errors import InputError, format_list, redirect_warnings
from yolo9000.files import PathLike
from yolo9000.wordtree.nodes import UNKNOWN_CLASS

_POINT_SIZE = 1.001  # pixels: VOC's inclusive corners make a stray click 1 x 1
_ALLOWED_OVERHANG = 1.0  # pixels by which a box may pass the image's edge without being reported
_TYPICAL_SIDE = 500  # pixels, assumed for an image that has not been opened
_BOX_CHUNK_SIZE = 2**19
_THUMBNAIL_SIDE = (16, 16)
# Two shots of one field correlate by about 0.99, and unrelated images by at most 0.97.
_DUPLICATE_CORRELATION = 0.98
_MAX_PAIRS = 10**9  # with more pairs of images, only thumbnails with the same hash are compared
_PAIR_CHUNK_SIZE = 2**24
_REDRAW = "Redraw or delete them."
_FIX_NAMES = "Add the images, or correct their names."
_ONE_SPLIT = "List each image in only one split."


class DefectType(Enum):
    """A kind of defect: its description, and a hint on how to fix it."""

    BAD_LABELS = "errors in label files", "Correct each as its message says."
    BROKEN_IMAGE = "images that cannot be read", "See the message of each."
    PARTLY_READ = "images read only in part", "If the rest matters, save each as a complete image."
    UNKNOWN_LABEL = "labels that are not in the tree", "Rename them, or add them to the tree."
    SWAPPED_CORNERS = "boxes with swapped corners corrected", "Write the top left corner first."
    EMPTY_BOX = "boxes left out as empty or outside the image", _REDRAW
    POINT_BOX = "boxes of one pixel left out", _REDRAW
    DUPLICATE_BOX = "duplicate boxes left out", "Delete the copies."
    OVERHANGING_BOX = "boxes clipped to the image's edge", "Check that they belong to this image."
    SWAPPED_SIZE = (
        "images whose labels have the width and height swapped",
        "Look at their boxes. If those ignore the EXIF rotation, give --box-frame stored.",
    )
    WRONG_SIZE = (
        "images whose labels state a different size",
        "If the images were resized after labelling, scale the boxes too.",
    )
    NO_LABEL_FILE = (
        "images without a label file left out",
        "Label them. For a background image, add an empty label file.",
    )
    BACKGROUND = (
        "images without a label file used as backgrounds",
        "Label any that show objects.",
    )
    NO_ANNOTATIONS = (
        "files without `annotations`, whose images are used as backgrounds",
        "If their images show objects, label them, or give the other label files by name.",
    )
    UNFINISHED_TASK = "skipped or unfinished tasks left out", "Submit them, and export again."
    NOT_AN_AREA = "points, lines and other shapes without a box left out", "Draw them as boxes."
    MASK_AS_OBJECT = (
        "masks marked `iscrowd` read as single objects",
        "If one really is a crowd, write it with a `bbox` and no `segmentation`.",
    )
    ONLY_CROWDS = (
        "splits whose boxes are all crowds or difficult, and are therefore ignored",
        "Set `iscrowd` or `difficult` to 0 for single objects.",
    )
    DUPLICATE_NAME = "class names listed twice, read as one class", "If they differ, rename one."
    RESPELLED_LABEL = (
        "labels read as another spelling of a class",
        "If they are different classes, list both in a classes.txt.",
    )
    UNLISTED_IMAGE = (
        "images that no label file lists left out",
        "Label them. For a background image, list it without a box.",
    )
    NO_IMAGE = "label files without an image left out", _FIX_NAMES
    MISSING_IMAGE = "listed images that are missing", _FIX_NAMES
    ORPHAN_BOX = "boxes with an unknown `image_id` left out", "Add their images to `images`."
    NO_SPLIT = "images in no split left out", "Add them to a split."
    DOUBTFUL_SPLIT = (
        "label files used for training, although their names mention another split",
        "If one is that split, name it like the other splits' files, as in test.csv.",
    )
    MISSING_SPLIT = "splits that are named but missing", "Add the directory, or correct its path."
    UNRECOGNISED_FILE = (
        "files not recognised as labels left out",
        "If they hold labels, export those in a supported layout.",
    )
    UNUSED_CONFIG = (
        "config files that describe none of the images, and were not used",
        "If one is the dataset's, correct its paths.",
    )
    NO_CONFIG = (
        "label files that no config file describes left out",
        "Give their directory as another dataset.",
    )
    IMAGE_LEVEL_ONLY = (
        "images with an image-level label but no box left out",
        "To train on their labels, give the label file to --classify too.",
    )
    TAGGED_BACKGROUND = (
        "images with tags or choices but no box used as backgrounds",
        "Draw the boxes of any that show objects.",
    )
    NO_CLASS = "regions without a class, read as of unknown class", "Give each a class."
    UNUSED_FIELD = (
        "attributes and choices of regions that were not read as classes",
        "If one is the class, make it the regions' label.",
    )
    UNKNOWN_SUBSET = (
        "subsets used for training, since their names are not those of splits",
        "If one is for validation or testing, name it val or test.",
    )
    UNREAD_FILE = "label files that were not read", "To use one, give it instead of the directory."
    GROUP_DIRECTORY = (
        "directories read as sites or batches, with the classes inside them",
        "If they are the classes, list them in a classes.txt.",
    )
    OVERRIDDEN_DIRECTORY = (
        "images labelled by a file, and not by their directory's name",
        "To use the directories, give each image its directory's name in that file.",
    )
    UNSUPPORTED_IMAGE = "images of an unsupported type left out", "Convert them to PNG or JPEG."
    NO_CLASS_DIRECTORY = (
        "images outside any class directory left out",
        "Move them into class directories.",
    )
    UNLABELLED_IMAGE = "images without an image-level label left out", "Label them."
    NO_LABEL = "rows without a label left out", "Fill them in."
    UNVERIFIED_ROW = "unverified image-level labels left out", "Use the human-verified file."
    TRAIN_AND_VAL = "images in both train and val, used only for training", _ONE_SPLIT
    TRAIN_AND_TEST = "images in both train and test, which inflates test metrics", _ONE_SPLIT
    DUPLICATE_IMAGE = (
        "near-identical images in two splits, which inflates the metrics",
        "Move both of each pair to one split.",
    )
    UNTRAINED_CLASS = "classes that no training image has", "Check their spelling, or label some."
    UNCHOSEN_BOX = "boxes of classes that were not chosen", "Choose more classes to keep them."
    UNCHOSEN_IMAGE = "training images without a chosen class left out", "Choose more classes."
    CAPPED_IMAGE = "training images over the cap left out", "Raise --cap to keep them."

    def __init__(self, description: str, hint: str) -> None:
        self.description, self.hint = description, hint


@dataclass(frozen=True)
class Defect:
    """One type of defect in a dataset: how often it occurs, and where (usually in which files)."""

    defect_type: DefectType
    count: int
    locations: tuple[str, ...]

    @property
    def blocking(self) -> bool:
        """Whether training rejects the dataset until this is fixed."""
        return self.defect_type in (
            DefectType.BAD_LABELS,
            DefectType.BROKEN_IMAGE,
            DefectType.UNKNOWN_LABEL,
        )

    @property
    def hint(self) -> str:
        return self.defect_type.hint

    @property
    def advice(self) -> str:
        return f"{self.defect_type.description.capitalize()}: {self.count}. {self.hint}"

    def __str__(self) -> str:
        names = (
            " = ".join(PurePath(p).name for p in location.split(" = "))
            for location in self.locations[:3]
        )
        where = f" ({format_list([*names, *self.locations[3:]], 3)})" if self.locations else ""
        return f"{self.defect_type.description}: {self.count}{where}"

    def to_json(self) -> dict[str, Any]:
        return {
            "defect": self.defect_type.description,
            "count": self.count,
            "where": list(self.locations),
            "remedy": self.hint,
            "blocking": self.blocking,
        }


class DefectLog:
    """Collects defects. If `strict`, an error in a label file is raised instead."""

    def __init__(self, strict: bool = True) -> None:
        self._strict = strict
        self._locations: dict[DefectType, list[str]] = defaultdict(list)
        self._counts = Counter[DefectType]()

    def record(self, defect_type: DefectType, location: PathLike) -> None:
        self.record_all(defect_type, [str(location)])

    def record_all(self, defect_type: DefectType, locations: Iterable[str]) -> None:
        self._locations[defect_type] += (listed := list(locations))
        self.record_count(defect_type, len(listed))

    def record_count(self, defect_type: DefectType, count: int) -> None:
        """Count a defect without listing its files, as for what the user asked to leave out."""
        if count:
            self._counts[defect_type] += count

    @contextmanager
    def catch_read_errors(self) -> Iterator[None]:
        """Wraps the reading of one label file, so that `check` can continue after an error."""
        try:
            yield
        except InputError as error:
            if self._strict:
                raise
            self.record(DefectType.BAD_LABELS, str(error))

    def get_defects(self) -> tuple[Defect, ...]:
        return tuple(
            Defect(defect_type, count, tuple(dict.fromkeys(self._locations[defect_type])))
            for defect_type, count in self._counts.items()
        )


@dataclass(frozen=True)
class Findings:
    """The result of `Dataset.check`.

    Attributes:
        splits: The samples of each split, without the images that cannot be read.
    """

    name: str
    classes: Sequence[str]
    splits: dict[str, Samples]
    defects: tuple[Defect, ...]

    @property
    def ok(self) -> bool:
        """Whether training accepts the dataset."""
        return not any(defect.blocking for defect in self.defects)

    @property
    def images(self) -> int:
        return sum(map(len, self.splits.values()))

    @property
    def boxes(self) -> int:
        return sum(len(samples.boxes) for samples in self.splits.values())

    @property
    def per_class(self) -> dict[str, int]:
        """The number of boxes or image-level labels of each class, over all splits."""
        counts = list(map(self.per_class_in, self.splits))
        return {name: sum(split_counts[name] for split_counts in counts) for name in self.classes}

    def per_class_in(self, split: str) -> dict[str, int]:
        """The same for one split."""
        return self.splits[split].count_classes(self.classes)

    def to_json(self) -> dict[str, Any]:
        splits = {
            name: {"images": len(s), "boxes": len(s.boxes), "per_class": self.per_class_in(name)}
            for name, s in self.splits.items()
        }
        totals = {key: getattr(self, key) for key in ("name", "ok", "images", "boxes", "per_class")}
        return totals | {"splits": splits, "defects": [defect.to_json() for defect in self.defects]}


def check_dataset(name: str, classes: Sequence[str], splits: dict[str, Samples]) -> Findings:
    """Decode every image, and report the defects that loading the dataset did not find."""
    log = DefectLog()
    opened = {
        split: samples
        if samples.images.measured.all()
        else repair_boxes(read_sizes(samples, log), log)
        for split, samples in splits.items()
    }
    readable = check_images(opened, log)
    _record_untrained_classes(classes, opened, log)
    ignored = (split for split, s in opened.items() if len(s.boxes) and s.boxes.difficult.all())
    log.record_all(DefectType.ONLY_CROWDS, ignored)
    return Findings(
        name, classes, {k: v[readable[k]] for k, v in opened.items()}, log.get_defects()
    )


def check_before_training(
    classes: Sequence[str], splits: dict[str, Samples], limit: int
) -> tuple[Defect, ...]:
    """A quicker check, which decodes at most `limit` images of each split. Broken ones raise."""
    log = DefectLog()
    check_images({name: subsample_evenly(samples, limit) for name, samples in splits.items()}, log)
    for defect in filter(lambda defect: defect.blocking, log.get_defects()):
        more = f" `yolo9000 check` lists all {defect.count}." if defect.count > 1 else ""
        raise InputError(defect.locations[0] + more)
    _record_untrained_classes(classes, splits, log)
    return log.get_defects()


def _record_untrained_classes(
    classes: Sequence[str], splits: dict[str, Samples], log: DefectLog
) -> None:
    if "train" in splits:
        others = {n for name, s in splits.items() if name != "train" for n in s.find_used_labels()}
        absent = (
            classes[label] for label in sorted(others - set(splits["train"].find_used_labels()))
        )
        log.record_all(
            DefectType.UNTRAINED_CLASS, (name for name in absent if name != UNKNOWN_CLASS)
        )


def read_sizes(samples: Samples, log: DefectLog, stored_frame: bool = False) -> Samples:
    """Read each image's size from its file, and convert its boxes to pixels of the upright image.

    `stored_frame` says that the boxes were drawn on the stored pixels, before the EXIF rotation.
    """
    images, boxes = samples.images, samples.boxes
    if images.measured.all():
        return samples
    true_sizes, opened = images.sizes.copy(), images.measured.copy()
    scales, orientations = np.ones((len(images), 2)), np.ones(len(images), int)
    for row in np.flatnonzero(~opened).tolist():
        path, stated = images.paths[row], tuple(images.sizes[row].tolist())
        try:
            upright, stored, orientation = read_image_header(path)
        except InputError:
            continue  # `check_images` reports it
        true_sizes[row], opened[row] = upright, True
        size, orientations[row] = (stored, orientation) if stored_frame else (upright, 1)
        if stated == FRACTIONS:
            scales[row] = size
        elif stated != size and min(stated) > 0:
            log.record(
                DefectType.SWAPPED_SIZE if stated == size[::-1] else DefectType.WRONG_SIZE, path
            )
    indices = boxes.image_indices
    corners = boxes.corners * np.tile(scales, 2)[indices]
    for orientation in set(orientations.tolist()) - {1}:
        rows = orientations[indices] == orientation
        corners[rows] = apply_exif_to_boxes(corners[rows], true_sizes[indices[rows]], orientation)
    images = replace(images, sizes=true_sizes, measured=opened)
    return Samples(images, replace(boxes, corners=corners), samples.tags)


def repair_boxes(samples: Samples, log: DefectLog) -> Samples:
    """Order the corners and clip them to the image. Drop empty, one-pixel and duplicate boxes."""
    images, boxes = samples.images, samples.boxes
    fractions = ~images.measured & (images.sizes == FRACTIONS).all(axis=1)
    limits = np.where((images.measured | fractions)[:, None], images.sizes, np.inf)
    limits = np.tile(limits, 2).astype(boxes.corners.dtype)
    corners, usable = np.empty_like(boxes.corners), np.empty(len(boxes), bool)
    for start in range(0, len(boxes), _BOX_CHUNK_SIZE):
        rows = slice(start, start + _BOX_CHUNK_SIZE)
        indices, given = boxes.image_indices[rows], boxes.corners[rows]
        first, second = given[:, :2], given[:, 2:]
        ordered = np.hstack([np.minimum(first, second), np.maximum(first, second)])
        corners[rows] = clipped = np.minimum(np.maximum(ordered, 0), limits[indices])
        width, height = get_box_sizes(clipped).T
        has_area = np.isfinite(given.sum(axis=1)) & (width > 0) & (height > 0)
        is_point = has_area & (np.maximum(width, height) <= _POINT_SIZE) & ~fractions[indices]
        usable[rows] = has_area & ~is_point
        allowed = _ALLOWED_OVERHANG / np.where(fractions[indices], _TYPICAL_SIDE, 1)
        with np.errstate(invalid="ignore"):
            overhanging = (abs(clipped - ordered) > allowed[:, None]).any(axis=1)
        for defect_type, affected in {
            DefectType.SWAPPED_CORNERS: (first > second).any(axis=1),
            DefectType.EMPTY_BOX: ~has_area,
            DefectType.POINT_BOX: is_point,
            DefectType.OVERHANGING_BOX: usable[rows] & overhanging,
        }.items():
            log.record_all(defect_type, images.paths[indices[affected]])
    boxes = replace(boxes, corners=corners)
    duplicates = usable & boxes.find_duplicates()
    log.record_all(DefectType.DUPLICATE_BOX, images.paths[boxes.image_indices[duplicates]])
    usable &= ~duplicates
    return replace(samples, boxes=boxes if usable.all() else boxes[usable])


def check_images(splits: dict[str, Samples], log: DefectLog) -> dict[str, np.ndarray]:
    """Report broken images, and duplicates in two splits. Returns masks of the readable images."""
    thumbnails, readable = {}, {}
    with redirect_warnings(lambda text: log.record(DefectType.PARTLY_READ, text)):
        for name, samples in splits.items():
            thumbnails[name], readable[name] = _read_thumbnails(samples, log)
    for first, second in combinations(splits, 2):
        for row, other_row in _find_near_duplicates(thumbnails[first], thumbnails[second]):
            path, other = splits[first].images.paths[row], splits[second].images.paths[other_row]
            if path != other:
                log.record(DefectType.DUPLICATE_IMAGE, f"{path} = {other}")
    return readable


def _read_thumbnails(samples: Samples, log: DefectLog) -> tuple[np.ndarray, np.ndarray]:
    """(images, 256) grey levels, and (images,) true where the whole file could be decoded."""
    images = samples.images
    levels = np.zeros((len(images), _THUMBNAIL_SIDE[0] * _THUMBNAIL_SIDE[1]), np.uint8)
    errors = np.full(len(images), None)

    def decode(rows: range) -> None:
        for row in rows:
            source = images.paths[row] if images.pixels[row] is None else images.pixels[row]
            try:
                pixels = read_reduced(source, lambda _: _THUMBNAIL_SIDE)[0]
            except InputError as error:
                errors[row] = str(error)
            else:
                levels[row] = cv2.cvtColor(
                    resize_image(pixels, _THUMBNAIL_SIDE), cv2.COLOR_RGB2GRAY
                ).ravel()

    with ThreadPoolExecutor(workers := cv2.getNumberOfCPUs()) as pool:
        list(pool.map(decode, (range(n, len(images), workers) for n in range(workers))))
    log.record_all(DefectType.BROKEN_IMAGE, filter(None, errors))
    return levels, ~errors.astype(bool)


def _find_near_duplicates(first: np.ndarray, second: np.ndarray) -> list[tuple[int, int]]:
    """Pairs of a row of `first` and a row of `second` whose thumbnails correlate strongly."""

    def standardise_levels(levels: np.ndarray) -> np.ndarray:
        centred = levels - levels.mean(axis=1, keepdims=True, dtype=np.float32)
        return centred / (np.linalg.norm(centred, axis=1, keepdims=True) + 1e-6)

    def average_hash(levels: np.ndarray) -> bytes:
        return np.packbits(levels[::4] > levels.mean()).tobytes()

    if len(first) * len(second) > _MAX_PAIRS:
        rows = {average_hash(levels): row for row, levels in enumerate(first)}
        nearest = np.array([rows.get(average_hash(levels), 0) for levels in second])
    else:
        columns, step = standardise_levels(first).T, max(1, _PAIR_CHUNK_SIZE // len(first))
        parts = (standardise_levels(second[n : n + step]) for n in range(0, len(second), step))
        nearest = np.concatenate([(part @ columns).argmax(axis=1) for part in parts])
    correlations = (standardise_levels(first[nearest]) * standardise_levels(second)).sum(axis=1)
    similar = np.flatnonzero(correlations > _DUPLICATE_CORRELATION)
    return list(zip(nearest[similar].tolist(), similar.tolist(), strict=True))
