"""`Sample`, one labelled image, and `Samples`, many of them stored compactly as NumPy columns."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from yolo9000.arrays import Table, concatenate_ranges, repeat_indices, to_object_array
from yolo9000.boxes import clip_boxes, get_box_sizes
from yolo9000.data.images import Size, read_image_size
from yolo9000.errors import InputError

# Two special image sizes, for an image that has not been opened yet. With the first, its boxes are
# in pixels. With the second, they are in fractions of its width and height.
UNKNOWN_SIZE, FRACTIONS = (0, 0), (1, 1)
MAX_FRACTION = 1.5  # a box may overhang its image, but larger numbers are pixels or percentages

IMAGE_LABEL, PRESENT, ABSENT = range(3)
"""Kinds of tag: an image-level label to train on, or a class verified as present or as absent."""

_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_PerImage = TypeVar("_PerImage", "Boxes", "Tags")


@dataclass(frozen=True, eq=False)
class Sample:
    """An image with boxes, or with image-level labels.

    Labels are indices into the dataset's classes, or tree nodes after `Dataset.in_tree`. A sample
    with neither boxes nor image-level labels is a background image.

    Attributes:
        path: The image file, or just a name if the image is in `pixels`.
        size: (width, height) of the upright image.
        boxes: (n, 4) corners x0, y0, x1, y1, in pixels.
        labels: (n,) the class of each box, or -1 if it is unknown.
        difficult: (n,) true for boxes to ignore: they are neither objects nor background.
        image_labels: The image-level labels: classes that are somewhere in the image.
        covers: The classes for which every object in this image has a box, or None for all.
        pixels: The RGB array of an image that has no file.
    """

    path: Path
    size: Size
    boxes: np.ndarray = field(default_factory=lambda: np.empty((0, 4)))
    labels: np.ndarray = field(default_factory=lambda: np.empty(0, np.intp))
    difficult: np.ndarray = field(default_factory=lambda: np.empty(0, bool))
    image_labels: tuple[int, ...] = ()
    covers: frozenset[int] | None = None
    pixels: np.ndarray | None = None

    @property
    def image(self) -> Path | np.ndarray:
        """The path or the array, either of which `read_image` and `detect` accept."""
        return self.path if self.pixels is None else self.pixels


@dataclass(frozen=True, eq=False)
class Images(Table):
    """One row for each image.

    Attributes:
        sizes: (n, 2) the upright width and height if `measured`, or else what the labels state.
        measured: True where the size was read from the image, and its boxes are in pixels.
        ids: The id in a COCO file, or None.
        pixels: The array of an image that has no file, or None.
        covers: As in `Sample`, but without the classes that the image's own tags verify.
    """

    paths: np.ndarray
    sizes: np.ndarray
    measured: np.ndarray
    ids: np.ndarray
    pixels: np.ndarray
    covers: np.ndarray

    @classmethod
    def from_paths(cls, paths: Iterable[str], stated: Any = UNKNOWN_SIZE) -> "Images":
        """Images that have not been opened. `stated` is one size for all, or one for each."""
        column = to_object_array(paths)
        count = len(column)
        stated_sizes = np.broadcast_to(np.array(stated, np.int32).reshape(-1, 2), (count, 2))
        nothing = np.full(count, None)
        return cls(column, stated_sizes, np.zeros(count, bool), nothing, nothing, nothing)


@dataclass(frozen=True, eq=False)
class Boxes(Table):
    """One row for each box.

    Attributes:
        image_indices: The row of its image.
        difficult: True for boxes to ignore, which include all crowds.
        crowd: True for COCO's crowds and Open Images' groups.
        areas: The area for COCO's small, medium and large ranges. NaN means the box's own area.
    """

    image_indices: np.ndarray
    corners: np.ndarray
    labels: np.ndarray
    difficult: np.ndarray
    crowd: np.ndarray
    areas: np.ndarray

    @classmethod
    def from_columns(
        cls, image_indices: Any = (), corners: Any = (), labels: Any = (), difficult: Any = False
    ) -> "Boxes":
        count = len(image_indices)
        return cls(
            np.asarray(image_indices, np.int32),
            np.reshape(corners, (count, 4)),
            np.asarray(labels, np.int32),
            np.broadcast_to(np.asarray(difficult, bool), count),
            np.zeros(count, bool),
            np.full(count, np.nan, np.float32),
        )

    def find_duplicates(self) -> np.ndarray:
        """(boxes,) true for each that has the image, class and corners of an earlier one."""
        hashes = np.zeros(len(self), np.uint64)  # these sort far faster than whole rows
        for column in (self.image_indices, self.labels, *self.corners.T):
            hashes ^= column.view(f"u{column.itemsize}")
            hashes *= _HASH_MULTIPLIER
            hashes ^= hashes >> np.uint64(29)
        ordered = np.sort(hashes)
        repeated = np.unique(ordered[1:][ordered[1:] == ordered[:-1]])
        duplicates = np.zeros(len(self), bool)
        if len(repeated):
            rows = np.flatnonzero(repeated[np.searchsorted(repeated[:-1], hashes)] == hashes)
            duplicates[rows] = True
            duplicates[rows[np.unique(hashes[rows], return_index=True)[1]]] = False
        return duplicates


@dataclass(frozen=True, eq=False)
class Tags(Table):
    """One row for each image-level label, and for each class that was verified in an image."""

    image_indices: np.ndarray
    labels: np.ndarray
    kinds: np.ndarray

    @classmethod
    def from_rows(cls, rows: Any = ()) -> "Tags":
        """From rows of (image index, label, kind)."""
        image_indices, labels, kinds = np.array(rows, np.int32).reshape(-1, 3).T
        return cls(image_indices, labels, kinds.astype(np.int8))


def sort_by_image(table: _PerImage) -> _PerImage:
    """Boxes or tags, sorted by their image."""
    in_order = (table.image_indices[1:] >= table.image_indices[:-1]).all()
    return table if in_order else table[np.argsort(table.image_indices, kind="stable")]


@dataclass(frozen=True, eq=False, repr=False)
class Samples(Sequence[Sample]):
    """A sequence of `Sample`. Indexing by a slice, a mask or an array gives another `Samples`.

    Boxes and tags are sorted by their image.
    """

    images: Images
    boxes: Boxes
    tags: Tags

    @classmethod
    def from_samples(cls, samples: Iterable[Sample] = ()) -> "Samples":
        if isinstance(samples, Samples):
            return samples
        rows = list(samples)
        images = replace(
            Images.from_paths((str(s.path) for s in rows), [s.size for s in rows]),
            measured=np.ones(len(rows), bool),
            pixels=to_object_array(s.pixels for s in rows),
            covers=to_object_array(None if s.covers is None else frozenset() for s in rows),
        )
        boxes = Boxes.from_columns(
            repeat_indices([len(s.boxes) for s in rows]),
            np.concatenate([np.empty((0, 4)), *(s.boxes for s in rows)]),
            np.concatenate([[], *(s.labels for s in rows)]),
            np.concatenate([[], *(np.resize(s.difficult, len(s.boxes)) for s in rows)]),
        )
        tags = [
            (row, label, kind)
            for row, s in enumerate(rows)
            for kind, labels in ((IMAGE_LABEL, s.image_labels), (PRESENT, s.covers or ()))
            for label in labels
        ]
        return cls(images, boxes, Tags.from_rows(tags))

    @classmethod
    def concatenate(cls, parts: Iterable["Samples"]) -> "Samples":
        parts = [part for part in parts if part]
        if len(parts) < 2:
            return parts[0] if parts else cls.from_samples()
        starts = np.cumsum([0, *map(len, parts)]).tolist()

        def shift_image_indices(tables: list[Any]) -> list[Any]:
            return [
                replace(t, image_indices=t.image_indices + n)
                for t, n in zip(tables, starts, strict=False)
            ]

        return cls(
            Images.concatenate([part.images for part in parts]),
            Boxes.concatenate(shift_image_indices([part.boxes for part in parts])),
            Tags.concatenate(shift_image_indices([part.tags for part in parts])),
        )

    def __len__(self) -> int:
        return len(self.images)

    def __iter__(self) -> Iterator[Sample]:
        return map(self._sample, range(len(self)))

    def __repr__(self) -> str:
        return f"<{len(self)} samples with {len(self.boxes)} boxes>"

    def __getitem__(self, rows: Any) -> Any:
        if isinstance(rows, int | np.integer):
            return self._sample(range(len(self))[rows])
        positions = np.arange(len(self))[rows]

        def select(table: _PerImage, starts: np.ndarray) -> _PerImage:
            counts = starts[positions + 1] - starts[positions]
            return replace(
                table[concatenate_ranges(starts[positions], counts)],
                image_indices=repeat_indices(counts),
            )

        boxes, tags = select(self.boxes, self._box_starts), select(self.tags, self._tag_starts)
        return Samples(self.images[positions], boxes, tags)

    @cached_property
    def _box_starts(self) -> np.ndarray:
        return np.searchsorted(self.boxes.image_indices, np.arange(len(self) + 1, dtype=np.int32))

    @cached_property
    def _tag_starts(self) -> np.ndarray:
        return np.searchsorted(self.tags.image_indices, np.arange(len(self) + 1, dtype=np.int32))

    def get_boxes(self, row: int) -> Boxes:
        return self.boxes[slice(*self._box_starts[row : row + 2])]

    def _sample(self, row: int) -> Sample:
        images, boxes = self.images, self.get_boxes(row)
        tags = self.tags[slice(*self._tag_starts[row : row + 2])]
        path, size = Path(images.paths[row]), tuple(images.sizes[row].tolist())
        if not images.measured[row]:
            stated, size = size, read_image_size(path)
            corners = clip_boxes(boxes.corners * (size * 2 if stated == FRACTIONS else 1), size)
            boxes = replace(boxes, corners=corners)[(get_box_sizes(corners) > 0).all(axis=1)]
        labelled, covers = tags.kinds == IMAGE_LABEL, images.covers[row]
        return Sample(
            path,
            size,
            boxes.corners,
            boxes.labels,
            boxes.difficult,
            tuple(sorted(set(tags.labels[labelled].tolist()))),
            None if covers is None else covers.union(tags.labels[~labelled].tolist()),
            images.pixels[row],
        )

    def load_readable_samples(self) -> list[Sample]:
        """The samples whose files can be opened. In a large dataset, that is not yet known."""
        samples = []
        for row in range(len(self)):
            with suppress(InputError):
                samples.append(self._sample(row))
        return samples

    def count_boxes(self) -> np.ndarray:
        """(images,) the number of boxes in each."""
        return np.diff(self._box_starts)

    def get_image_label_pairs(
        self, include_difficult: bool = True
    ) -> tuple[np.ndarray, np.ndarray]:
        """The image index and the class of every image-level label and box of a known class."""
        labelled = self.tags[self.tags.kinds == IMAGE_LABEL]
        known = (self.boxes.labels >= 0) & (include_difficult | ~self.boxes.difficult)
        return (
            np.concatenate([self.boxes.image_indices[known], labelled.image_indices]),
            np.concatenate([self.boxes.labels[known], labelled.labels]),
        )

    def list_labels(self, row: int) -> np.ndarray:
        """One image's classes, as in `get_image_label_pairs(include_difficult=False)`."""
        boxes, tags = self.get_boxes(row), self.tags[slice(*self._tag_starts[row : row + 2])]
        known = boxes.labels[(boxes.labels >= 0) & ~boxes.difficult]
        return np.concatenate([known, tags.labels[tags.kinds == IMAGE_LABEL]])

    def list_image_label_paths(self) -> list[Path]:
        """Each image's path, once for each of its `image_labels`."""
        return [sample.path for sample in self for _ in sample.image_labels]

    def find_used_labels(self) -> list[int]:
        """The classes that have a box or an image-level label, in ascending order."""
        return list(np.flatnonzero(np.bincount(self.get_image_label_pairs()[1])).tolist())

    def count_classes(self, classes: Sequence[str]) -> dict[str, int]:
        """The number of boxes and image-level labels of each class."""
        counts = np.bincount(self.get_image_label_pairs()[1], minlength=len(classes)).tolist()
        return dict(zip(classes, counts, strict=True))

    def has_scorable_boxes(self) -> bool:
        """Whether any box is neither difficult nor of unknown class."""
        return bool((~self.boxes.difficult & (self.boxes.labels >= 0)).any())

    @property
    def partly_labelled(self) -> bool:
        """Whether some image has boxes for only some of the classes."""
        return any(covers is not None for covers in self.images.covers)

    def remap_labels(self, new_index: np.ndarray) -> "Samples":
        """Map the labels. If one maps below 0, its boxes get no class and its tags are dropped."""
        mapping = np.append(new_index, -1).astype(np.int32)
        boxes = replace(self.boxes, labels=mapping[self.boxes.labels])
        tags = replace(self.tags, labels=mapping[self.tags.labels])
        return Samples(self.images, boxes, tags[tags.labels >= 0])

    def find_matching_rows(self, others: "Samples") -> np.ndarray:
        """For each image, the last row of `others` that is the same file, or -1."""
        positions = np.full(len(self), -1)
        if self and others:
            names = [[p.rpartition(os.sep)[2] for p in s.images.paths] for s in (self, others)]
            shared = set(names[0]).intersection(names[1])  # resolving every path would be slow
            row_keys, other_keys = (
                [
                    (os.path.realpath(samples.images.paths[row]), row)
                    for row, name in enumerate(image_names)
                    if name in shared
                ]
                for samples, image_names in zip((self, others), names, strict=True)
            )
            rows = dict(other_keys)
            positions[[row for _, row in row_keys]] = [rows.get(path, -1) for path, _ in row_keys]
        return positions
