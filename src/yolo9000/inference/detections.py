"""`Detections`, the objects found in one image, and `Counts`, their numbers by label."""

import io
import os
import threading
import weakref
from collections import Counter, defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from PIL import Image

from yolo9000.boxes import clip_boxes, get_box_centres, get_box_sizes
from yolo9000.data.image_sources import normalise_source
from yolo9000.data.images import ImageSource, Size, decode_image, get_array_size, read_image
from yolo9000.errors import InputError
from yolo9000.forking import call_after_fork
from yolo9000.wordtree import WordTree

MIN_PROBABILITY = 0.01  # so an object stores at most 100 classes per level, however large the tree
NO_TRACK = -1
IMAGE_CACHE_BYTES = 256 * 2**20
NOTEBOOK_SIDE = 1280
_COLUMNS = ("xyxy", "scores", "labels", "paths", "class_ids", "probabilities", "track_ids")

Lineage = tuple[str, ...]
"""The labels from the top of the tree down to an object's own."""


class Counts(Counter[str]):
    """The number of objects of each label, including those of its subclasses.

    It prints as `12 RBC, 5 WBC (3 monocyte, 2 undecided)`. Add those of several images with `+`.

    Attributes:
        undecided: For each label with subclasses, the number of objects that got no subclass.
    """

    def __init__(self, *arguments: Any, **counts: int) -> None:
        super().__init__(*arguments, **counts)
        self.undecided = Counter[str]()
        self._lineages = Counter[Lineage]({(label,): count for label, count in self.items()})

    @classmethod
    def from_lineages(
        cls, lineages: Mapping[Lineage, int], tree: WordTree | None = None
    ) -> "Counts":
        """From the number of objects with each lineage."""
        counts = cls()
        counts._lineages = +Counter(lineages)
        for lineage, count in counts._lineages.items():
            for label in lineage:
                counts[label] += count
            if tree and tree.get_child_indices(tree.index(lineage[-1])):
                counts.undecided[lineage[-1]] += count
        return counts

    @property
    def exact(self) -> Counter[str]:
        """The counts with each object only under its own label, and not under its ancestors."""
        exact = Counter[str]()
        for lineage, count in self._lineages.items():
            exact[lineage[-1]] += count
        return exact

    def total(self) -> int:
        """The number of objects, each counted once."""
        return self._lineages.total()

    def __add__(self, other: Any) -> Any:
        return self.copy().__iadd__(other)

    def __iadd__(self, other: Any) -> Any:
        other = other if isinstance(other, Counts) else Counts(other)
        self.update(other)
        self.undecided.update(other.undecided)
        self._lineages.update(other._lineages)
        return self

    def copy(self) -> "Counts":
        return Counts().__iadd__(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return Counts, (dict(self),), {name: value.copy() for name, value in vars(self).items()}

    def __str__(self) -> str:
        return _format_count_tree(self._lineages, top=True) or "nothing"


def _format_count_tree(lineages: Mapping[Lineage, int], top: bool = False) -> str:
    """The counts of these lineages as text: commonest first, with subclasses in brackets."""
    branches: dict[str, Counter[Lineage]] = defaultdict(Counter)
    for lineage, count in lineages.items():
        if lineage:
            branches[lineage[0]][lineage[1:]] += count
    parts = []
    for label, below in sorted(branches.items(), key=lambda branch: -branch[1].total()):
        if set(below) == {()}:
            parts.append(f"{below.total()} {label}")
        elif not top and len(branches) == 1 and _is_long_chain(below):
            parts.append(_format_count_tree(below))
        else:
            undecided = f", {below[()]} undecided" if () in below else ""
            parts.append(
                f"{below.total()} {label} ({_format_count_tree(below, () in below)}{undecided})"
            )
    return ", ".join(parts)


def _is_long_chain(lineages: Mapping[Lineage, int]) -> bool:
    """Whether all have the same next label and continue below it, so that a step can be omitted."""
    return len({lineage[:1] for lineage in lineages}) == 1 and min(map(len, lineages)) > 1


class _Labels(list[str]):
    """A list that, like an array, gives a mask when it is compared with one label."""

    def __eq__(self, other: object) -> Any:
        if isinstance(other, str):
            return np.array([label == other for label in self], bool)
        return super().__eq__(other)

    def __ne__(self, other: object) -> Any:
        return ~(self == other) if isinstance(other, str) else super().__ne__(other)


class _CachedImage:
    """The image that detections were found in, as a file's path or content, or as pixels.

    Once all instances together hold more than `IMAGE_CACHE_BYTES` of pixels, the oldest lose
    theirs.
    """

    _sizes: ClassVar[dict[weakref.ref[Any], int]] = {}
    _freed: ClassVar[list[weakref.ref[Any]]] = []
    _bytes, _lock = 0, threading.Lock()

    def __init__(self, image: ImageSource) -> None:
        self.image: Any = Path(image).absolute() if isinstance(image, str | os.PathLike) else image
        if isinstance(image, np.ndarray | bytes):
            size = len(image) if isinstance(image, bytes) else image.nbytes
            with self._lock:
                self._evict_oldest(size)
                self._sizes[weakref.ref(self, self._freed.append)] = size

    @classmethod
    def _evict_oldest(cls, size: int) -> None:
        cls._bytes += size
        while cls._freed:
            cls._bytes -= cls._sizes.pop(cls._freed.pop(), 0)
        while cls._sizes and cls._bytes > IMAGE_CACHE_BYTES:
            cls._bytes -= cls._sizes.pop(oldest := next(iter(cls._sizes)))
            if kept := oldest():
                kept.image = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _CachedImage, (self.image,)


call_after_fork(lambda: setattr(_CachedImage, "_lock", threading.Lock()))


@dataclass(frozen=True, eq=False)
class Detections:
    """The objects found in one image, best score first. A notebook shows them drawn on it.

    Attributes:
        xyxy: (n, 4) corners, in pixels of the upright original image.
        scores: (n,) confidences from 0 to 1.
        labels: A list of n class names. `labels == "dog"` is a mask.
        paths: For each object, (label, probability) from the top of the tree down to its label.
        class_ids: (n,) each label's index in the model's tree.
        probabilities: For each object, the probability of each class id that has at least 0.01.
        track_ids: (n,) when tracking, each object's id from 1, or -1 until it is confirmed.
        tree: The model's labels.
        per_class: Whether each label had its own scores and its own NMS, as with `classes`.
        weak: With `weak_score`, the boxes above that score that are not among these.
        image_size: The upright original image's (width, height).
    """

    xyxy: np.ndarray
    scores: np.ndarray
    labels: list[str]
    paths: list[list[tuple[str, float]]]
    class_ids: np.ndarray | None = None
    probabilities: list[dict[int, float]] | None = field(default=None, repr=False)
    track_ids: np.ndarray | None = None
    tree: WordTree | None = field(default=None, repr=False)
    per_class: bool = field(default=False, repr=False)
    weak: "Detections | None" = field(default=None, repr=False)
    image_size: Size | None = field(default=None, repr=False)
    _kept: _CachedImage | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "labels", _Labels(self.labels))

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, rows: Any) -> "Detections":
        """The detections that a slice, a mask or indices select."""
        if isinstance(rows, bool | np.bool_ | str):
            raise InputError(
                f"{rows!r} selects no rows. Give a slice, indices, or a mask such as "
                "`found.labels == 'dog'`."
            )
        chosen = np.atleast_1d(np.arange(len(self))[rows])
        columns: dict[str, Any] = {
            name: [column[n] for n in chosen] if isinstance(column, list) else column[chosen]
            for name in _COLUMNS
            if (column := getattr(self, name)) is not None
        }
        return replace(self, **columns)

    @property
    def xywh(self) -> np.ndarray:
        """(n, 4) the x and y of each box's centre, its width and its height, in pixels."""
        return np.hstack([get_box_centres(self.xyxy), get_box_sizes(self.xyxy)])

    @property
    def xyxyn(self) -> np.ndarray:
        """`xyxy` as fractions of the image's width and height."""
        return self._normalise_boxes(self.xyxy)

    @property
    def xywhn(self) -> np.ndarray:
        """`xywh` as fractions of the image's width and height, as in a YOLO label file."""
        return self._normalise_boxes(self.xywh)

    def _normalise_boxes(self, boxes: np.ndarray) -> np.ndarray:
        if self.image_size is None:
            raise InputError("These detections have no image_size. Set it to (width, height).")
        return boxes / np.array(self.image_size * 2, np.float32)

    def under(self, label: str) -> "Detections":
        """The detections with this label, or with any label below it in the tree."""
        if self.tree:
            label = self.tree.labels[self.tree.index(label)]
        return self[[label in lineage for lineage in self.lineages()]]

    def lineages(self) -> list[tuple[str, ...]]:
        """For each object, the labels from the top of the tree down to its own."""
        names = {step: step for path in self.paths for step, _ in path[:-1]}
        if tree := self.tree:  # the members of an ensemble may spell an ancestor differently
            names = {name: tree.labels[tree.index(name)] for name in names}
        pairs = zip(self.paths, self.labels, strict=True)
        return [(*(names[step] for step, _ in path[:-1]), label) for path, label in pairs]

    @property
    def label_scores(self) -> np.ndarray:
        """(n,) the confidence in each label itself, while `scores` is for its top-level label."""
        if self.per_class:
            return self.scores
        fractions = [path[-1][1] / path[0][1] if len(path) > 1 else 1 for path in self.paths]
        return self.scores * np.array(fractions, np.float32)

    def counts(self) -> Counts:
        """The number of objects of each label, including those of its subclasses."""
        return Counts.from_lineages(
            Counter(self.counted_as()), None if self.per_class else self.tree
        )

    def counted_as(self) -> list[tuple[str, ...]]:
        """The labels under which each object is counted: its lineage, unless `per_class`."""
        return [(label,) for label in self.labels] if self.per_class else self.lineages()

    def plot(self, image: ImageSource | None = None) -> Image.Image:
        """A copy of the image with the boxes and labels drawn on it.

        Args:
            image: By default, the image that the objects were detected in.
        """
        from yolo9000.report.drawing import draw_detections

        tree = self.tree or WordTree.flat(sorted({*self.labels}) or ["?"])
        return draw_detections(self._load_pixels(image), self, tree)

    def crops(self, image: ImageSource | None = None, margin: float = 0) -> list[np.ndarray]:
        """Each box's RGB pixels, as a new (height, width, 3) uint8 array.

        Args:
            image: By default, the image that the objects were detected in.
            margin: The border to add on each side, as a fraction of the box's width or height.
        """
        if margin < 0:
            raise InputError(f"margin is {margin}. Give 0 or more.")
        pixels = self._load_pixels(image)
        border = margin * get_box_sizes(self.xyxy)
        boxes = clip_boxes(
            np.rint(self.xyxy + np.hstack([-border, border])).astype(int), get_array_size(pixels)
        )
        starts = np.minimum(boxes[:, :2], np.subtract(get_array_size(pixels), 1))
        corners = np.hstack([starts, np.maximum(boxes[:, 2:], starts + 1)])
        return [pixels[y0:y1, x0:x1].copy() for x0, y0, x1, y1 in corners]

    def _load_pixels(self, image: ImageSource | None) -> np.ndarray:
        if image is None and self._kept:
            image = self._kept.image
        if image is None:
            raise InputError(
                f"These detections hold no image: only the latest {IMAGE_CACHE_BYTES >> 20} MB of "
                "arrays and video frames are kept. Pass it, as in `found.plot(image)`."
            )
        return read_image(image)

    def _repr_jpeg_(self) -> bytes | None:
        try:
            drawn = self.plot()
        except InputError:
            return None  # the notebook shows the text
        drawn.thumbnail((NOTEBOOK_SIDE, NOTEBOOK_SIDE))
        drawn.save(content := io.BytesIO(), "JPEG", quality=90)
        return content.getvalue()

    def to_supervision(self) -> Any:
        """The same as `supervision.Detections`, with the labels in `data["class_name"]`."""
        import supervision

        names = {"class_name": np.array(self.labels, str)}
        return supervision.Detections(
            self.xyxy, None, self.scores, self.class_ids, self.track_ids, data=names
        )

    def to_polars(self) -> Any:
        """A Polars data frame with a row for each object, and columns as in `detect --table`."""
        import polars

        return polars.DataFrame(self._build_columns())

    def to_pandas(self) -> Any:
        """`to_polars` for pandas, if that package is installed."""
        import pandas

        return pandas.DataFrame(self._build_columns())

    def _build_columns(self) -> dict[str, np.ndarray]:
        columns = {
            "track": self.track_ids,
            "label": np.array(self.labels, str),
            "class_id": self.class_ids,
            "score": self.scores,
            "label_score": self.label_scores,
            **dict(zip(("x0", "y0", "x1", "y1"), self.xyxy.T, strict=True)),
        }
        return {name: column for name, column in columns.items() if column is not None}

    def records(self) -> list[dict[str, Any]]:
        """One dictionary for each object, ready for JSON."""
        columns = self.labels, self.scores.tolist(), self.xyxy.tolist(), self.paths
        records = [
            {
                "label": label,
                "score": round(score, 5),
                "box": [round(corner, 2) for corner in box],
                "path": serialize_path(path),
            }
            for label, score, box, path in zip(*columns, strict=True)
        ]
        if self.track_ids is None:
            return records
        tracks = [None if track == NO_TRACK else track for track in self.track_ids.tolist()]
        return [record | {"track": track} for record, track in zip(records, tracks, strict=True)]


def copy_image_source(image: ImageSource) -> ImageSource:
    """A copy that stays the same if the caller reuses its array, or closes its PIL image."""
    image = normalise_source(image)
    if isinstance(image, Image.Image):
        with suppress(InputError):  # preprocessing raises it again, in input order
            return decode_image(image)
    return image.copy() if isinstance(image, np.ndarray) else image


def attach_image(detections: Detections, image: ImageSource) -> Detections:
    """Attach a result of `copy_image_source` to the detections, for `plot` and `crops`."""
    return replace(detections, _kept=_CachedImage(image))


def serialize_path(path: list[tuple[str, float]]) -> list[dict[str, Any]]:
    return [{"label": label, "probability": round(p, 5)} for label, p in path]


def sparsify_probabilities(probabilities: np.ndarray) -> list[dict[int, float]]:
    """(n, classes) probabilities as `Detections.probabilities`."""
    rows, nodes = np.nonzero(probabilities >= MIN_PROBABILITY)
    likely: list[dict[int, float]] = [{} for _ in range(len(probabilities))]
    values = probabilities[rows, nodes].tolist()
    for row, node, value in zip(rows.tolist(), nodes.tolist(), values, strict=True):
        likely[row][node] = value
    return likely
