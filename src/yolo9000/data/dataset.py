"""`Dataset`: labelled images from files or from memory, to split, select from, check and save."""

import os
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from yolo9000.data import selection
from yolo9000.data.checking import Defect, DefectLog, DefectType, Findings, check_dataset
from yolo9000.data.formats.collector import Collector
from yolo9000.data.formats.dataset_io import read_dataset, write_dataset
from yolo9000.data.formats.image_labels import read_image_labels
from yolo9000.data.formats.layout import NoBoxesError
from yolo9000.data.images import (
    ImageSource,
    as_series,
    decode_image,
    get_array_size,
    has_deep_pixels,
    read_image,
    read_image_size,
)
from yolo9000.data.known import resolve_dataset_path
from yolo9000.data.options import ReadOptions
from yolo9000.data.sample import MAX_FRACTION, Sample, Samples
from yolo9000.data.splits import choose_validation, parse_split, split_name
from yolo9000.errors import InputError, check_counts, format_list
from yolo9000.files import PathLike
from yolo9000.wordtree import WordTree
from yolo9000.wordtree.formats import ClassGraph
from yolo9000.wordtree.nodes import UNKNOWN_CLASS


@dataclass(frozen=True, eq=False)
class Dataset:
    """Labelled images. The files that they come from are never changed.

    Attributes:
        name: The name that training runs on this dataset get.
        classes: The class names.
        splits: The samples of "train", "val" and "test", for the splits that it has.
        defects: What was repaired or left out.
        class_ids: The id of each class in COCO or YOLO files, which `save` keeps.
        class_graph: The class hierarchy that came with the dataset, if any.
    """

    name: str
    classes: tuple[str, ...]
    splits: dict[str, Samples]
    defects: tuple[Defect, ...] = ()
    class_ids: Mapping[str, int] = field(default_factory=dict)
    class_graph: ClassGraph | None = None

    def __post_init__(self) -> None:
        object.__setattr__(
            self, "splits", {k: Samples.from_samples(v) for k, v in self.splits.items()}
        )

    @classmethod
    def load(cls, source: "PathLike | Dataset", **options: Any) -> "Dataset":
        """Read a dataset with boxes: a known name, a directory, or a main file such as `data.yaml`.

        Args:
            options: The fields of `ReadOptions`.
        """
        if isinstance(source, Dataset):
            return source
        path = resolve_dataset_path(source)
        return cls._from_collector(
            _get_dataset_name(path), *read_dataset(path, ReadOptions(**options))
        )

    @classmethod
    def load_image_labels(
        cls, source: "PathLike | Dataset", known_images: Iterable[PathLike] = ()
    ) -> "Dataset":
        """Read image-level labels: class directories, a label file, or a directory with such files.

        Args:
            known_images: Images elsewhere, which a CSV file may refer to without their paths.
        """
        if isinstance(source, Dataset):
            return source
        path = Path(source).expanduser()
        if not path.exists():
            raise InputError(
                f"{path} does not exist. Give class directories, or a CSV file of labels."
            )
        collector = Collector(path, ReadOptions())
        read_image_labels(path, map(str, known_images), collector)
        return cls._from_collector(_get_dataset_name(path), collector, collector.finish())

    @classmethod
    def load_any(cls, source: "PathLike | Dataset", **options: Any) -> "Dataset":
        """`load`, or `load_image_labels` if the source has no boxes."""
        try:
            return cls.load(source, **options)
        except NoBoxesError as no_boxes:
            assert not isinstance(source, Dataset)
            try:
                dataset = cls.load_image_labels(resolve_dataset_path(source))
            except InputError as no_labels:
                raise InputError(f"{no_boxes}\nAs image-level labels: {no_labels}") from None
            if len(dataset.classes) < 2:  # a single directory, such as "images", is not a class
                raise
            return dataset

    @classmethod
    def from_images(
        cls,
        images: Sequence[ImageSource],
        boxes: Sequence[Any] | None = None,
        labels: Sequence[Any] | None = None,
        *,
        classes: Sequence[str] = (),
        splits: Sequence[str] | None = None,
        name: str = "images",
    ) -> "Dataset":
        """Make a dataset from paths, PIL images or RGB arrays.

        Args:
            boxes: For each image, (n, 4) corners in pixels. Without boxes, the labels are
                image-level labels.
            labels: For each image, its n names, or indices into `classes`.
            splits: "train", "val" or "test" for each image; by default all are for training.
        """
        collector = Collector(Path(name), ReadOptions())
        _read_in_memory(list(as_series(images)), boxes, labels, classes, splits, collector)
        return cls._from_collector(name, collector, collector.finish())

    @classmethod
    def _from_collector(
        cls, name: str, collector: Collector, splits: dict[str, Samples]
    ) -> "Dataset":
        classes, defects = tuple(collector.classes), collector.get_defects()
        return cls(name, classes, splits, defects, collector.class_ids, collector.class_graph)

    def __repr__(self) -> str:
        sizes = format_list(f"{len(samples)} {name}" for name, samples in self.splits.items())
        return f"<Dataset {self.name}: {sizes} images of {format_list(self.classes)}>"

    @property
    def notes(self) -> tuple[str, ...]:
        """A line for each of the `defects`."""
        return tuple(map(str, self.defects))

    @property
    def tree(self) -> WordTree | None:
        """The class hierarchy that came with the dataset, as a tree."""
        return WordTree.from_nodes(self.class_graph.nodes) if self.class_graph else None

    def get_known_classes(self) -> list[str]:
        """The class names, without the one that marks boxes of unknown class."""
        return [name for name in self.classes if name != UNKNOWN_CLASS]

    def get_default_evaluation_split(self) -> str:
        """The split to evaluate on by default."""
        return next(name for name in ("test", "val", "train") if name in self.splits)

    def split(self, name: str) -> Samples:
        """The samples of a split. If there is no "val", this gives the one that training makes."""
        requested = split_name(name) or name
        splits = self.add_validation_split().splits if requested == "val" else self.splits
        if requested not in splits:
            raise InputError(
                f"{self.name} has no {name} images. It has: {format_list(self.splits)}."
            )
        return splits[requested]

    def add_validation_split(
        self, choose: Callable[[Samples], np.ndarray] = choose_validation
    ) -> "Dataset":
        """This dataset, with a validation split taken from its training images if it has none."""
        if "val" in self.splits:
            return self
        train = self.split("train")
        chosen = choose(train)
        if not chosen.any():
            raise InputError(
                f"{self.name} has too few images for a validation split. "
                "Give at least two images of each class."
            )
        return replace(self, splits=self.splits | {"train": train[~chosen], "val": train[chosen]})

    def in_tree(self, split: str, tree: WordTree) -> Samples:
        """The samples of a split, with their labels as nodes of the tree."""
        samples = self.split(split)
        used = [self.classes[index] for index in samples.find_used_labels()]
        exempt = UNKNOWN_CLASS if len(samples.boxes) else None
        lacking = set(tree.find_missing_labels(self.classes)) - {exempt}
        if unknown := [name for name in used if name in lacking]:
            raise InputError(
                f"Unknown labels in the {split} images of {self.name}: {format_list(unknown)}. "
                f"The model's labels are {format_list(tree.labels)}. Rename them in the dataset, "
                "leave them out with --classes, or train with a tree that has them."
            )
        required = set(used) - {exempt}
        matches = zip(self.classes, tree.find_all(self.classes), strict=True)
        nodes = [tree.index(name) if name in required else node for name, node in matches]
        return samples.remap_labels(np.array([-1 if node is None else node for node in nodes]))

    def select(
        self,
        classes: Sequence[str] = (),
        *,
        under: Sequence[str] = (),
        top: int | None = None,
        cap: int | None = None,
        tree: WordTree | None = None,
        prune: bool = True,
    ) -> "Dataset":
        """A subset of this dataset.

        Args:
            classes: Keep these classes. A descendant of one is relabelled as that class.
            under: Keep these classes and their descendants, each with its own label.
            top: Of the chosen classes, or of all, keep this many with the most training boxes.
            cap: Keep about this many training images of each class.
            tree: The class hierarchy; by default the dataset's own.
            prune: Leave out the training images that lose all their labels.
        """
        check_counts(cap=cap)
        log, names, splits = DefectLog(), self.classes, self.splits
        if classes or under or top is not None:
            tree = selection.add_missing_classes(tree or self.tree, names)
            counts = (splits.get("train") or next(iter(splits.values()))).count_classes(names)
            names = tuple(selection.choose_classes(counts, tree, classes, under, top))
            splits = selection.keep_classes(self.classes, splits, names, tree, prune, log)
        if cap and "train" in splits:
            kept = selection.compute_class_cap_mask(splits["train"], cap)
            log.record_count(DefectType.CAPPED_IMAGE, int((~kept).sum()))
            splits = splits | {"train": splits["train"][kept]}
        return replace(self, classes=names, splits=splits, defects=self.defects + log.get_defects())

    def check(self, tree: WordTree | None = None) -> Findings:
        """Decode every image, count the images and boxes, and list the defects.

        Args:
            tree: Also report the labels that are not in this tree.
        """
        findings = check_dataset(self.name, self.classes, self.splits)
        log = DefectLog()
        if tree:
            counts = findings.per_class
            lacking = tree.find_missing_labels(self.get_known_classes())
            log.record_all(DefectType.UNKNOWN_LABEL, (name for name in lacking if counts[name]))
        return replace(findings, defects=self.defects + findings.defects + log.get_defects())

    def save(self, folder: PathLike, layout: str) -> list[str]:
        """Copy the images into a new directory, with labels in a layout such as "coco" or "yolo".

        Returns a line for each thing that the layout cannot store.
        """
        return write_dataset(
            Path(folder).expanduser(), layout, self.classes, self.class_ids, self.splits
        )


def _get_dataset_name(path: Path) -> str:
    """A main file with a generic name, such as `data.yaml`, is named after its directory."""
    named = path.parent if path.is_file() and path.stem.lower() in ("data", "obj") else path
    return named.resolve().name if named.is_dir() else named.stem


def _read_in_memory(
    images: Sequence[ImageSource],
    boxes: Sequence[Any] | None,
    labels: Sequence[Any] | None,
    classes: Sequence[str],
    splits: Sequence[str] | None,
    collector: Collector,
) -> None:
    if labels is None:
        raise InputError("There are no labels. Give `labels`, with a list for each image.")
    for name, values in {"boxes": boxes, "labels": labels, "splits": splits}.items():
        if values is not None and len(values) != len(images):
            raise InputError(
                f"There are {len(images)} images, but `{name}` has {len(values)} entries."
            )
    collector.register_classes(classes)
    for name in classes:
        collector.register_class(name)
    by_split: dict[str, list[Sample]] = {}
    for number, image in enumerate(images):
        if not (split := "train" if splits is None else parse_split(splits[number])):
            raise InputError(f"The split of image {number} is not train, val or test.")
        indices = [
            _get_class_index(label, classes, collector)
            for label in np.atleast_1d(labels[number]).tolist()
        ]
        corners = None if boxes is None else _validate_boxes(boxes[number], len(indices), number)
        by_split.setdefault(split, []).append(_create_sample(image, number, corners, indices))
    for split, rows in by_split.items():
        samples = Samples.from_samples(rows)
        if len(samples.boxes) and samples.boxes.corners.max() <= MAX_FRACTION:
            raise InputError(
                "The boxes look like fractions of the image. Give their corners in pixels."
            )
        collector.add_all(split, samples)


def _get_class_index(label: Any, classes: Sequence[str], collector: Collector) -> int:
    if isinstance(label, str) or not len(classes):
        return collector.register_class(label if isinstance(label, str) else f"{label:g}")
    if label not in range(len(classes)):
        raise InputError(f"Label {label} is not an index into the {len(classes)} classes.")
    return collector.register_class(classes[int(label)])


def _validate_boxes(boxes: Any, count: int, number: int) -> np.ndarray:
    corners = np.asarray(boxes, float)
    if corners.shape != (count, 4) and (count or corners.size):
        raise InputError(
            f"Image {number} has {count} labels, so its boxes must be ({count}, 4), "
            f"not {corners.shape}."
        )
    return corners.reshape(count, 4)


def _create_sample(
    image: ImageSource, number: int, corners: np.ndarray | None, labels: list[int]
) -> Sample:
    if isinstance(image, str | os.PathLike):
        path, size, pixels = Path(image), read_image_size(image), None
    else:
        pixels = read_image(image)
        path, size = Path(f"{number:06}-{zlib.crc32(pixels.data):08x}.png"), get_array_size(pixels)
        if has_deep_pixels(image):  # training scales all such images by one range
            pixels = decode_image(image).copy()
    if corners is None:
        return Sample(path, size, image_labels=tuple(labels), pixels=pixels)
    return Sample(path, size, corners, np.array(labels, int), pixels=pixels)
