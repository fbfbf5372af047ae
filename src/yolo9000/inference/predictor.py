"""Feeding images to an engine: preprocessing, prefetching, batching and tiling."""

import operator
import os
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from dataclasses import dataclass
from functools import partial
from itertools import groupby, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self, TypeVar

import numpy as np

from yolo9000.boxes import get_box_centres
from yolo9000.data.images import ImageSource, Letterboxed, Size, compute_resized_size
from yolo9000.data.spec import ModelSpec
from yolo9000.errors import InputError
from yolo9000.files import PathLike
from yolo9000.forking import ProcessLocal
from yolo9000.inference.decoding import Candidates
from yolo9000.inference.engines import Engine
from yolo9000.parallel import READER_THREADS, prefetch

if TYPE_CHECKING:
    from yolo9000.data.dataset import Dataset
    from yolo9000.inference.exporting import ExportReport
    from yolo9000.model.models import SpecModel

TILE_OVERLAP = 1.5  # times the side of the largest anchor, or of a large object
TILE_OVERLAP_RANGE = (0.1, 0.5)  # as fractions of a tile's side
SEAM_MARGIN = 0.15  # of the overlap. So near a seam, both tiles report an object and NMS keeps one.

Outputs = list[np.ndarray]
"""A network's outputs for one image, without the batch axis."""
Key = TypeVar("Key")


class Predictor(ABC):
    """A model with its preprocessing and its engine: the base of `Detector` and `Classifier`.

    Make one with `yolo9000.load`, or from a Keras model with `of`. It can be pickled, and used
    from several threads or after a fork.

    Attributes:
        spec: The model's anchors, input size and resize rule.
        tree: The model's labels.
    """

    def __init__(
        self,
        spec: ModelSpec,
        make_engine: Callable[[], Engine],
        keras_model: Callable[[], "SpecModel"],
        native_size: bool = False,
    ) -> None:
        self.spec, self.tree = spec, spec.tree
        self._make_engine, self._engine = make_engine, ProcessLocal[Engine]()
        self._keras_model, self._native_size = keras_model, native_size

    @classmethod
    def of(cls, model: "SpecModel") -> Self:
        """Run a Keras model directly, so that the results follow any later change of weights."""
        from yolo9000.inference.engines.keras_engine import KerasSource

        source = KerasSource(model)
        return cls(model.spec, source.create_engine, source.get_model)

    @property
    def engine(self) -> Engine:
        """The engine that runs the network. Its `name` says which one it is."""
        return self._engine.get_or_create(self._make_engine)

    @property
    def model(self) -> "SpecModel":
        """The Keras model. If you change its weights, run it through `of` to see the effect."""
        model = self._keras_model()
        model.spec = self.spec
        return model

    @property
    def names(self) -> dict[int, str]:
        """The label of each class id."""
        return dict(enumerate(self.tree.labels))

    @property
    def unnamed(self) -> bool:
        """Whether this is a Darknet model whose classes have numbers but no names."""
        return bool(self.spec.darknet) and self.tree.names == tuple(map(str, range(len(self.tree))))

    def preprocess(self, image: ImageSource) -> Letterboxed:
        """Read an image, and letterbox or stretch it to the input size."""
        return self.spec.preprocess(image, self._native_size)

    def preprocess_each(self, images: Iterable[ImageSource]) -> Iterator[Letterboxed]:
        """`preprocess` for many images, with prefetching."""
        return (letterboxed for _, letterboxed in Stages(self.preprocess, iter).run(images))

    def run_engine(self, letterboxed: Letterboxed) -> Outputs:
        ((_, (outputs,)),) = self.run_in_batches([letterboxed])
        return outputs

    def run_in_batches(
        self, inputs: Iterable[Letterboxed], engine: Engine | None = None
    ) -> Iterator[tuple[list[Letterboxed], list[Outputs]]]:
        """Batches of consecutive inputs of one size, each with the outputs of its inputs."""
        engine = engine or self.engine
        for (height, width, _), same_size in groupby(inputs, lambda item: item.pixels.shape):
            while batch := list(islice(same_size, engine.batch_pixels // (width * height) + 1)):
                batched = engine(np.stack([item.pixels for item in batch]))
                yield batch, list(map(list, zip(*batched, strict=True)))

    @abstractmethod
    def evaluate(self, data: "PathLike | Dataset", split: str | None = None) -> Any: ...

    def export(
        self,
        path: PathLike,
        *,
        int8: "PathLike | Dataset | None" = None,
        sparse: bool = False,
        all_labels: bool = False,
        batch: int | Literal["dynamic"] = 1,
        classes: Sequence[str] | None = None,
    ) -> "ExportReport":
        """Write the model to a new file, and check that the file gives the same outputs.

        Args:
            path: Its suffix chooses the format: `.onnx`, OpenVINO's `.xml`, `.keras`, `.weights`
                for a model that came from Darknet, or on TensorFlow `.tflite` or `.savedmodel`.
                A name that ends in `_openvino_model` or `_saved_model` gives such a directory.
            int8: A labelled dataset. The model is quantised with its training images, and
                evaluated on its validation split.
            sparse: Write only the network, for any input size. Only this library can decode it.
            all_labels: Keep every level of a tree of over 1,500 labels in `output0`, which then
                has fewer boxes than rows.
            batch: The number of images that the graph takes, or "dynamic" for any number.
            classes: The only labels in `output0`, from any level, in this order. Each is scored as
                objectness times P(label).
        """
        from yolo9000.inference.exporting import export

        def evaluate_with(engine: Any, dataset: "Dataset") -> Any:
            spec = engine.metadata.spec
            return type(self)(spec, lambda: engine, self._keras_model).evaluate(dataset, "val")

        path = Path(path).expanduser()
        return export(self.model, path, int8, sparse, evaluate_with, all_labels, batch, classes)


@dataclass(frozen=True)
class Stages:
    """The work on a series of images, split so that reading files overlaps with inference.

    Attributes:
        read: Prepares one image, or raises `InputError`. For files it runs in background threads.
        process: Takes the prepared images and gives one result for each. It may batch them.
    """

    read: Callable[[ImageSource], Any]
    process: Callable[[Iterator[Any]], Iterable[Any]]

    def run(self, images: Iterable[ImageSource]) -> Iterator[tuple[ImageSource, Any]]:
        """Each image with its result. An unreadable image raises in input order."""
        for _, image, result in self.run_with_errors(enumerate(images)):
            if isinstance(result, InputError):
                raise result
            yield image, result

    def run_with_errors(
        self, items: Iterable[tuple[Key, ImageSource | InputError]]
    ) -> Iterator[tuple[Key, Any, Any]]:
        """For each (key, image) in order, its (key, image, result).

        The result of an unreadable image is its `InputError`, and batching continues without it.
        A source that failed before it gave an image passes its error in place of the image.
        """
        waiting: deque[tuple[Key, Any, InputError | None]] = deque()

        def iterate_readable() -> Iterator[Any]:
            for key, image, prepared in self._prefetch(items):
                error = prepared if isinstance(prepared, InputError) else None
                waiting.append((key, image, error))
                if error is None:
                    yield prepared

        for result in self.process(iterate_readable()):
            while waiting[0][2] is not None:
                yield waiting.popleft()
            key, image, _ = waiting.popleft()
            yield key, image, result
        yield from waiting

    def _prefetch(self, items: Iterable[tuple[Key, Any]]) -> Iterator[tuple[Key, Any, Any]]:
        def read(key: Key, image: Any) -> tuple[Key, Any, Any]:
            try:
                return key, image, image if isinstance(image, InputError) else self.read(image)
            except InputError as error:
                return key, image, error

        def create_task(key: Key, image: Any) -> Callable[[], tuple[Key, Any, Any]]:
            if isinstance(image, str | os.PathLike):
                return partial(read, key, image)
            done = read(key, image)  # now, as the caller may reuse the array for its next image
            return lambda: done

        if isinstance(items, Sized) and len(items) == 1:
            return (read(*item) for item in items)
        return prefetch(operator.call, (create_task(*item) for item in items), READER_THREADS)


@dataclass(frozen=True)
class Tile:
    """One of the overlapping parts of a large image.

    Attributes:
        window: (4,) its corners in the image.
        core: (4,) the corners of its own area. It reports only the objects centred there.
    """

    window: np.ndarray
    core: np.ndarray

    def crop(self, pixels: np.ndarray) -> np.ndarray:
        x0, y0, x1, y1 = self.window
        return pixels[y0:y1, x0:x1]

    def filter_core_candidates(self, candidates: Candidates) -> Candidates:
        """Those centred in the core, in the image's pixels. Objects cut by a seam are dropped."""
        boxes = candidates.boxes + np.tile(self.window[:2], 2).astype(np.float32)
        middles = get_box_centres(boxes)
        inside = ((middles >= self.core[:2]) & (middles <= self.core[2:])).all(axis=1)
        return Candidates(boxes, candidates.objectness, candidates.probabilities)[inside]


def compute_tiles(image_size: Size, tile_size: Size, spec: ModelSpec) -> list[Tile]:
    """Tiles that cover the image, and overlap by more than the size of an object."""
    zoom = np.divide(tile_size, compute_resized_size(tile_size, spec.input_size, spec.resize))
    anchors = [anchor for scale in spec.grid.scales for anchor in scale.anchors]
    largest = np.max([spec.large_object] if spec.large_object else anchors, axis=0)
    overlaps = np.clip(TILE_OVERLAP * largest * zoom / tile_size, *TILE_OVERLAP_RANGE) * tile_size
    columns, rows = (
        _compute_tile_ranges(*axis) for axis in zip(image_size, tile_size, overlaps, strict=True)
    )
    return [
        Tile(np.array([x0, y0, x1, y1]), np.array([left, top, right, bottom]))
        for y0, y1, top, bottom in rows
        for x0, x1, left, right in columns
    ]


def _compute_tile_ranges(
    length: int, tile: int, overlap: float
) -> list[tuple[int, int, float, float]]:
    """Along one axis, the start and end of each tile, then those of its core."""
    count = max(1, int(np.ceil((length - overlap) / (tile - overlap))))
    starts = np.rint(np.linspace(0, max(0, length - tile), count)).astype(int)
    ends = np.minimum(starts + tile, length)
    seams, margin = (starts[1:] + ends[:-1]) / 2, SEAM_MARGIN * overlap
    return list(zip(starts, ends, [0, *(seams - margin)], [*(seams + margin), length], strict=True))
