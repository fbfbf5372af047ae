"""Training batches that mix images with boxes and images with image-level labels.

A batch depends only on the seed and the number of its step, so a run can resume exactly.
"""

import math
from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack, closing
from dataclasses import astuple, dataclass, field, replace
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from yolo9000.arrays import repeat_indices
from yolo9000.data.augment import Augmentation, View
from yolo9000.data.bit_depth import IntensityRange
from yolo9000.data.images import (
    Resize,
    Size,
    compute_min_decode_size,
    compute_resized_size,
    get_array_size,
    read_reduced,
    resize_image,
)
from yolo9000.data.sample import Sample
from yolo9000.data.targets import ClassifierEncoder, TargetEncoder, pad_targets
from yolo9000.errors import InputError
from yolo9000.parallel import prefetch
from yolo9000.workers import WorkerPool

MAX_CONSECUTIVE_ERRORS = 10
_AUGMENTATION_STREAM = 2  # of random numbers; the two sample sequences use 0 and 1


@dataclass
class ImageCache:
    """Decodes images at the network's input size, and caches up to `budget` bytes of them.

    Attributes:
        enlarges: False leaves a smaller image as it is, for an augmentation that scales it anyway.
    """

    input_size: Size
    resize: Resize
    budget: float
    enlarges: bool
    intensity_range: IntensityRange | None

    def __post_init__(self) -> None:
        self._free_bytes = self.budget
        self._cache: dict[Path, np.ndarray] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy in another process starts with an empty cache."""
        return ImageCache, astuple(self)

    def __getitem__(self, sample: Sample) -> tuple[np.ndarray, np.ndarray]:
        """The (height, width, 3) pixels, and the sample's (n, 4) boxes in them."""
        if (pixels := self._cache.get(sample.path)) is None:
            size = compute_resized_size(sample.size, self.input_size, self.resize)
            if not self.enlarges:
                size = min(size[0], sample.size[0]), min(size[1], sample.size[1])
            pixels = read_reduced(
                sample.image,
                lambda whole: compute_min_decode_size(whole, size),
                self.intensity_range,
            )[0]
            pixels = pixels if get_array_size(pixels) == size else resize_image(pixels, size)
            if pixels.nbytes <= self._free_bytes:
                self._cache[sample.path] = pixels
                self._free_bytes -= pixels.nbytes
        return pixels, sample.boxes * np.divide(
            get_array_size(pixels) * 2, (*sample.size, *sample.size)
        )


class WeightedSampleSequence:
    """An endless shuffled sequence of the samples of several sources.

    Every sample of a source is drawn before any of them repeats.

    Args:
        weights: Each source's fraction of the draws. By default every image is equally likely.
        seed: Numbers that fix the order.
        repeats: For each source, how many times a pass shows each of its images.
    """

    def __init__(
        self,
        sources: Sequence[Sequence[Any]],
        weights: Sequence[float] | None,
        seed: Sequence[int],
        repeats: Sequence[np.ndarray] | None = None,
    ) -> None:
        self._sources, self._seed = sources, seed
        self._passes = list(map(repeat_indices, repeats or [np.ones(len(s), int) for s in sources]))
        fractions = np.array(weights or list(map(len, self._passes)), float)
        quotas = np.rint(fractions / (fractions.sum() or 1) * len(self))
        self._quotas = np.maximum(1, quotas).astype(int)
        self._orders: dict[int, tuple[np.ndarray, np.ndarray]] = {}  # of the latest two epochs

    def __len__(self) -> int:
        return sum(map(len, self._passes))

    def __getitem__(self, position: int) -> Any:
        epoch, offset = divmod(position, int(self._quotas.sum()))
        if (order := (cached := self._orders).get(epoch)) is None:
            order = self._compute_epoch_order(epoch)
            self._orders = dict([*cached.items()][-1:]) | {epoch: order}  # atomic, for threads
        sources, rows = order
        return self._sources[sources[offset]][rows[offset]]

    def _compute_epoch_order(self, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        rows = np.concatenate([self._draw(source, epoch) for source in range(len(self._sources))])
        shuffle = np.random.default_rng([*self._seed, epoch]).permutation(len(rows))
        return repeat_indices(self._quotas)[shuffle], rows[shuffle]

    def _draw(self, source: int, epoch: int) -> np.ndarray:
        rows, quota = self._passes[source], int(self._quotas[source])
        first, skipped = divmod(epoch * quota, len(rows))
        passes = [
            np.random.default_rng([*self._seed, turn, source + 1]).permutation(len(rows))
            for turn in range(first, first + (skipped + quota - 1) // len(rows) + 1)
        ]
        return rows[np.concatenate(passes)[skipped : skipped + quota]]


@dataclass(frozen=True)
class Sampler:
    """Which samples each step draws.

    Attributes:
        batch_size: The images that this process takes in one step.
        label_ratio: Images with image-level labels for each image with boxes.
        rank, processes: The processes of a run take the batches of one sequence in turn.
    """

    boxed: WeightedSampleSequence
    image_labelled: WeightedSampleSequence
    batch_size: int
    label_ratio: float
    seed: int
    rank: int = 0
    processes: int = 1

    @property
    def _boxed_per_batch(self) -> float:
        if self.boxed and self.image_labelled:
            return self.batch_size / (1 + self.label_ratio)
        return self.batch_size if self.boxed else 0

    @property
    def steps_per_epoch(self) -> int:
        """An epoch draws every image with boxes once; or, for a classifier, every image."""
        per_step = (self._boxed_per_batch or self.batch_size) * self.processes
        return math.ceil(len(self.boxed or self.image_labelled) / per_step)

    def get_global_batch_index(self, step: int) -> int:
        """The index of this process's batch in the sequence that all processes share."""
        return step * self.processes + self.rank

    def get_sample_indices(self, step: int) -> list[tuple[WeightedSampleSequence, int]]:
        """For each image of a step, its sample sequence and its index in it."""
        number = self.get_global_batch_index(step)
        first, last = (math.ceil(n * self._boxed_per_batch) for n in (number, number + 1))
        start = number * self.batch_size
        labelled = range(start - first, start + self.batch_size - last)
        return [
            *((self.boxed, position) for position in range(first, last)),
            *((self.image_labelled, position) for position in labelled),
        ]

    def create_rng(self, step: int, stream: int = _AUGMENTATION_STREAM) -> np.random.Generator:
        return np.random.default_rng([self.seed, stream, self.get_global_batch_index(step)])


@dataclass(frozen=True)
class BatchRequest:
    """Everything that a batch depends on, apart from its `BatchSource`.

    Attributes:
        size: The (width, height) of the views.
        object_scales: The scale of each domain shift, once training has measured it.
    """

    step: int
    size: Size
    object_scales: Sequence[float | None] = ()


@dataclass
class BatchStatistics:
    """Counts for one batch, or their sum over a run.

    Attributes:
        unassigned_box_count: How many of the ground-truth boxes got no anchor.
        image_errors: The message for each image that could not be read, as an ordered set.
    """

    box_count: int = 0
    unassigned_box_count: int = 0
    image_errors: dict[str, None] = field(default_factory=dict)

    def add(self, other: "BatchStatistics") -> None:
        self.box_count += other.box_count
        self.unassigned_box_count += other.unassigned_box_count
        self.image_errors |= other.image_errors


class Batch(NamedTuple):
    """`data` is what Keras's `fit` takes: the network's input, followed by its targets."""

    data: tuple[Any, ...]
    statistics: BatchStatistics


@dataclass(frozen=True)
class BatchSource:
    """Loads the sampler's images, and augments and encodes them. It can be pickled.

    Attributes:
        warm_up_images: For how many images the predicted boxes are pulled toward their anchors.
        pads_targets: Whether targets are padded to a few shapes, as a captured graph needs.
    """

    sampler: Sampler
    store: ImageCache
    augment: Augmentation
    encode: TargetEncoder | ClassifierEncoder
    warm_up_images: int
    pads_targets: bool = False

    def load_batch(self, request: BatchRequest) -> Batch:
        """(B, height, width, 3) uint8 images and their targets."""
        rng, statistics = self.sampler.create_rng(request.step), BatchStatistics()
        views = self.load_views(request, rng, statistics)
        if self.augment.flips == "all" and rng.random() < 0.5:
            views = [view.transpose() for view in views]  # all or none, as the shape changes
        targets = self.encode_targets(views, request.step, rng, statistics)
        return Batch((np.stack([view.pixels for view in views]), *targets), statistics)

    def get_samples(self, step: int) -> list[Sample]:
        positions = self.sampler.get_sample_indices(step)
        return [self._load_image(*position, BatchStatistics())[0] for position in positions]

    def load_views(
        self, request: BatchRequest, rng: np.random.Generator, statistics: BatchStatistics
    ) -> list[View]:
        """The augmented images of a step, with their labels. Errors are added to `statistics`."""
        size = request.size
        augment: Any = self.augment
        positions = self.sampler.get_sample_indices(request.step)
        images = [self._load_image(*position, statistics)[1] for position in positions]
        if request.object_scales:
            pairs = zip(augment.domain_shifts, request.object_scales, strict=True)
            augment = replace(
                augment, domain_shifts=tuple(replace(shift, scale=s) for shift, s in pairs)
            )
        return [augment(image, size, rng, images) for image in images]

    def encode_targets(
        self, views: list[View], step: int, rng: np.random.Generator, statistics: BatchStatistics
    ) -> tuple[Any, ...]:
        """The targets of these views. Their box counts are added to `statistics`."""
        if isinstance(self.encode, ClassifierEncoder):
            return self.encode(views, rng)
        image_count = self.sampler.get_global_batch_index(step) * self.sampler.batch_size
        targets, *counts = self.encode.encode_and_count(views, image_count < self.warm_up_images)
        statistics.add(BatchStatistics(counts[0], counts[1]))
        return (pad_targets(targets) if self.pads_targets else targets,)

    def _load_image(
        self, mixture: WeightedSampleSequence, position: int, statistics: BatchStatistics
    ) -> tuple[Sample, View]:
        """A large set is not checked before training, so a broken image is replaced by the next."""
        for following in range(position, position + MAX_CONSECUTIVE_ERRORS):
            try:
                sample = mixture[following]
                labels = sample.labels, sample.difficult, sample.image_labels, sample.covers
                return sample, View(*self.store[sample], *labels)
            except InputError as error:
                statistics.image_errors[reason := str(error)] = None
        raise InputError(f"{MAX_CONSECUTIVE_ERRORS} images in a row are broken. {reason}")


@dataclass
class BatchLoader:
    """Requests the batches of a run from a source, in a thread or in worker processes.

    Attributes:
        get_view_size: Maps a step to the (width, height) of its views.
        object_scales: Pairs of a step and, from then on, the scale of each domain shift.
    """

    source: BatchSource
    get_view_size: Callable[[int], Size]
    object_scales: list[tuple[int, list[float | None]]] = field(default_factory=list)

    def make_request(self, step: int) -> BatchRequest:
        scales = next(
            (measured for start, measured in self.object_scales[::-1] if start <= step), []
        )
        return BatchRequest(step, self.get_view_size(step), scales)

    def __getitem__(self, step: int) -> Batch:
        return self.source.load_batch(self.make_request(step))

    def iterate_from(
        self, step: int, worker_count: int = 0, convert: Callable[[Any], Any] = tuple
    ) -> Generator[Batch, None, None]:
        """The batches in order. They are prefetched, and are the same for any `worker_count`.

        Args:
            worker_count: The number of processes. With 0, one thread loads the batches.
            convert: Applied to each batch's data in a background thread.
        """
        with ExitStack() as stack:
            load: Callable[[BatchRequest], Batch] = self.source.load_batch
            if worker_count:
                load = stack.enter_context(closing(WorkerPool(load, worker_count)))

            def load_and_convert(request: BatchRequest) -> Batch:
                data, statistics = load(request)
                return Batch(convert(data), statistics)

            requests = map(self.make_request, count(step))
            yield from prefetch(load_and_convert, requests, max(1, worker_count))
