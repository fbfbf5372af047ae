"""Merging what a reader finds into one list of classes, and splits that have each image once."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, combinations
from pathlib import Path
from typing import Any

import numpy as np

from yolo9000.arrays import repeat_indices
from yolo9000.data.checking import DefectLog, DefectType, read_sizes, repair_boxes
from yolo9000.data.formats.image_finder import get_directory
from yolo9000.data.images import Size
from yolo9000.data.options import ReadOptions
from yolo9000.data.sample import IMAGE_LABEL, UNKNOWN_SIZE, Boxes, Images, Samples, Tags
from yolo9000.data.splits import SPLITS, find_doubtful_paths, find_image_splits, infer_file_splits
from yolo9000.errors import InputError
from yolo9000.files import PathLike
from yolo9000.wordtree.formats import ClassGraph
from yolo9000.wordtree.nodes import UNKNOWN_CLASS, find_case_sensitive_labels, normalise_label

MAX_OPENED_IMAGES = 20_000  # images; those of a larger dataset are opened only when they are used


@dataclass
class _Rows:
    """Images that were added one at a time, as lists that will become the columns of `Samples`."""

    paths: list[str] = field(default_factory=list)
    sizes: list[Size] = field(default_factory=list)
    box_counts: list[int] = field(default_factory=list)
    corners: list[Any] = field(default_factory=list)
    labels: list[int] = field(default_factory=list)
    difficult: list[bool] = field(default_factory=list)
    tags: list[tuple[int, int, int]] = field(default_factory=list)

    def to_samples(self, unknown_label: int | None) -> Samples:
        """A difficult box of the class `unknown_label` is an ignore region, so it is a crowd."""
        corners = np.array(self.corners, float)
        boxes = Boxes.from_columns(
            repeat_indices(self.box_counts), corners, self.labels, self.difficult
        )
        boxes = replace(boxes, crowd=boxes.difficult & (boxes.labels == unknown_label))
        return Samples(Images.from_paths(self.paths, self.sizes), boxes, Tags.from_rows(self.tags))


@dataclass
class Part:
    """The samples of one split in one label file. The split is None if the file names none."""

    source: Path
    split: str | None
    samples: Samples


class Collector(DefectLog):
    """Takes the classes, samples and defects that a reader finds. `finish` gives the splits.

    Attributes:
        class_ids: The id that the label files give each class, if they give one.
    """

    def __init__(self, root: Path, options: ReadOptions) -> None:
        super().__init__(options.strict)
        self.root, self.options = root, options
        self.classes: list[str] = []
        self.class_ids: dict[str, int] = {}
        self.class_graph: ClassGraph | None = None
        self._by_spelling: dict[str, int] = {}
        self._by_key: dict[str, int] = {}
        self._distinct_spellings: dict[str, set[str]] = {}
        self._rows: dict[tuple[Path, str | None], _Rows] = defaultdict(_Rows)
        self._parts: list[Part] = []
        self._left_out: set[str] = set()

    def register_classes(self, names: Iterable[str]) -> None:
        """Register class names. Its names stay distinct, even if they differ only by case."""
        counts = Counter(filter(None, (" ".join(name.split()) for name in names)))
        self.record_all(
            DefectType.DUPLICATE_NAME, (name for name, count in counts.items() if count > 1)
        )
        for name in find_case_sensitive_labels(counts):
            self._distinct_spellings.setdefault(normalise_label(name), set()).add(name)

    def register_class(self, name: str, class_id: int | None = None) -> int:
        """The index of a class in `classes`, where it is added if it is new."""
        if name not in self._by_spelling:
            self._by_spelling[name] = self._index_of_spelling(" ".join(name.split()))
        index = self._by_spelling[name]
        if class_id is not None:
            self.class_ids.setdefault(self.classes[index], class_id)
        return index

    def register_class_ids(self, names: dict[int, str]) -> dict[int, int]:
        """Register class names with their ids, in order. Returns the index of each id."""
        self.register_classes(names.values())
        return {class_id: self.register_class(name, class_id) for class_id, name in names.items()}

    def _index_of_spelling(self, name: str) -> int:
        key = normalise_label(name)
        declared = self._distinct_spellings.get(key)
        if declared and name not in declared:
            raise InputError(
                f"The label {name!r} in {self.root} could be {' or '.join(sorted(declared))}, "
                "which are different classes. Spell it exactly like one of them."
            )
        # The case of a single letter matters: K and k are different chess pieces or characters.
        exact = declared or len(name) == 1
        index = self._by_key.setdefault(f"={name}" if exact else f"~{key}", len(self.classes))
        if index == len(self.classes):
            self.classes.append(name)
        elif name != self.classes[index]:
            self.record(DefectType.RESPELLED_LABEL, f"{name} = {self.classes[index]}")
        return index

    def add(
        self,
        split: str | None,
        image: PathLike,
        boxes: Sequence[tuple[Sequence[float], int, bool]] = (),
        stated_size: Size = UNKNOWN_SIZE,
        image_labels: Iterable[int] = (),
        source: Path | None = None,
    ) -> None:
        """Add one image.

        Args:
            boxes: The corners, the class index and the "difficult" flag of each box.
            stated_size: The image's size according to its labels, or `FRACTIONS`.
            source: The label file, if it has the labels of other images too.
        """
        rows = self._rows[source or self.root, split]
        rows.tags += [(len(rows.paths), label, IMAGE_LABEL) for label in image_labels]
        rows.paths.append(str(image))
        rows.sizes.append(stated_size)
        rows.box_counts.append(len(boxes))
        for corners, label, difficult in boxes:
            rows.corners.append(corners)
            rows.labels.append(label)
            rows.difficult.append(difficult)

    def add_all(self, split: str | None, samples: Samples, source: Path | None = None) -> None:
        self._parts.append(Part(source or self.root, split, samples))

    def find_file_splits(self, paths: Sequence[Path], root: Path) -> dict[Path, str | None]:
        """The split of each label file that lists many images. Reports ambiguous names."""
        splits = infer_file_splits(paths, root)
        self.record_all(DefectType.DOUBTFUL_SPLIT, find_doubtful_paths(splits, root))
        return splits

    def report_left_out(self, defect_type: DefectType, images: Iterable[str]) -> None:
        """Report images that a label file lists, so that `report_unlisted` does not repeat them."""
        self._left_out.update(images := list(images))
        self.record_all(defect_type, images)

    def has_images(self) -> bool:
        return bool(self._rows) or any(part.samples for part in self._parts)

    def report_unlisted(self, images: Sequence[str]) -> None:
        """Report those of the dataset's images that have not been added."""
        columns = [part.samples.images.paths for part in self._parts]
        if any(len(paths) >= len(images) for paths in columns):
            return
        listed = self._left_out.union(*columns, *(rows.paths for rows in self._rows.values()))
        if len(listed) < len(images):
            self.record_all(
                DefectType.UNLISTED_IMAGE, (image for image in images if image not in listed)
            )

    def finish(self) -> dict[str, Samples]:
        """The splits that have images, with repaired boxes. No image is in both train and val."""
        splits = self._remove_leaks(self._merge_parts())
        total, stored_frame = sum(map(len, splits.values())), self.options.box_frame == "stored"
        if not total:
            reasons = "".join(f" {defect}." for defect in self.get_defects())
            raise InputError(
                f"{self.root} has no labelled images.{reasons} "
                "Give the directory that contains both the images and their labels."
            )
        for name in SPLITS:
            if total <= MAX_OPENED_IMAGES or stored_frame:
                splits[name] = read_sizes(splits[name], self, stored_frame)
            if self.options.repair:
                splits[name] = repair_boxes(splits[name], self)
        return {name: samples for name, samples in splits.items() if samples}

    def _merge_parts(self) -> dict[str, Samples]:
        """Join the parts of each split. A part without a split is for training."""
        unknown = self._by_spelling.get(UNKNOWN_CLASS)
        parts = self._parts + [Part(*key, r.to_samples(unknown)) for key, r in self._rows.items()]
        self._parts, self._rows = [], defaultdict(_Rows)
        if not any(part.split for part in parts):
            parts = _split_by_directory(parts)
        parts.sort(key=lambda part: part.split is None)
        kept = [set(part.samples.images.paths) for part in parts]
        for part, paths in zip(parts, kept, strict=True):
            if len(paths) < len(part.samples):
                ((image, _),) = Counter(part.samples.images.paths).most_common(1)
                raise InputError(f"{part.source} lists {image} twice. Merge its entries.")
        # A file such as `all.csv` may be next to the `train.csv` and `test.csv` made from it.
        superseded = set()
        for earlier, later in combinations(range(len(parts)), 2):
            first, second = parts[earlier], parts[later]
            if second.split in (None, first.split) and (shared := kept[earlier] & kept[later]):
                _require_same_boxes(first, second, shared)
                kept[later] -= shared
                if first.split == "train" and second.split is None:
                    superseded.add(later)
        for index in sorted(superseded):
            self.record_all(DefectType.NO_SPLIT, sorted(kept[index]))
            kept[index] = set()
        return {
            name: Samples.concatenate(
                _select_by_path(part.samples, paths)
                for part, paths in zip(parts, kept, strict=True)
                if (part.split or "train") == name
            )
            for name in SPLITS
        }

    def _remove_leaks(self, splits: dict[str, Samples]) -> dict[str, Samples]:
        """Remove the training images from val, and report those in test."""
        if splits["val"] or splits["test"]:
            paths = {name: set(samples.images.paths) for name, samples in splits.items()}
            self.record_all(DefectType.TRAIN_AND_TEST, sorted(paths["test"] & paths["train"]))
            self.record_all(DefectType.TRAIN_AND_VAL, sorted(paths["val"] & paths["train"]))
            splits["val"] = _select_by_path(splits["val"], paths["val"] - paths["train"])
        return splits


def _split_by_directory(parts: list[Part]) -> list[Part]:
    """If the labels name no split, directories of images such as `train` and `test` do."""
    splits = find_image_splits(chain.from_iterable(part.samples.images.paths for part in parts))
    if not splits:
        return parts
    divided = []
    for part in parts:
        names = np.array(
            [splits[get_directory(path)] or "train" for path in part.samples.images.paths]
        )
        divided += [Part(part.source, split, part.samples[names == split]) for split in SPLITS]
    return divided


def _select_by_path(samples: Samples, paths: set[str]) -> Samples:
    if len(paths) == len(samples):
        return samples
    return samples[np.array([path in paths for path in samples.images.paths], bool)]


def _require_same_boxes(first: Part, second: Part, images: set[str]) -> None:
    first_boxes, second_boxes = (
        _build_box_sets(_select_by_path(part.samples, images)) for part in (first, second)
    )
    for image in sorted(images):
        if first_boxes[image] != second_boxes[image]:
            raise InputError(
                f"{first.source} and {second.source} give {image} different boxes. "
                "Give one of these files instead of the directory."
            )


def _build_box_sets(samples: Samples) -> dict[str, set[bytes]]:
    """Each image's boxes, in a form that can be compared regardless of their order."""
    boxes = samples.boxes
    rows = np.column_stack([boxes.labels, boxes.corners.astype(float).round(3)])
    by_image: dict[str, set[bytes]] = defaultdict(set)
    for path, row in zip(samples.images.paths[boxes.image_indices], rows, strict=True):
        by_image[path].add(row.tobytes())
    return by_image
