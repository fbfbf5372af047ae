"""Training on a frozen backbone's cached features.

The backbone runs once for each view, in the background, while the neck trains on the views so far.
So training starts at once, and a set of any size streams through a cache of a fixed size.
A last pass over the cache gives the class means and the linear discriminant.
"""

import hashlib
import math
import os
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from importlib.util import find_spec
from itertools import count

import numpy as np

from yolo9000.data.assignment import ImageLabelAssigner
from yolo9000.data.augment import View, flip_boxes_horizontally
from yolo9000.data.batches import Batch, BatchLoader, BatchStatistics
from yolo9000.data.class_means import ClassMeans
from yolo9000.data.images import Letterboxed, get_array_size
from yolo9000.data.sample import Sample
from yolo9000.data.spec import ModelSpec
from yolo9000.inference.decoding import Decoder
from yolo9000.inference.engines import ClassWeights, Engine, choose_cpu_engine
from yolo9000.inference.engines.file_engines import open_engine
from yolo9000.inference.engines.keras_engine import KerasEngine
from yolo9000.inference.engines.throughput_engine import ThroughputEngine
from yolo9000.inference.onnx_graphs import build_onnx_graph
from yolo9000.model.backend import has_gpu
from yolo9000.model.discriminant import MAX_FEATURES, Discriminant
from yolo9000.model.models import SpecModel
from yolo9000.parallel import limit_blas_threads, prefetch
from yolo9000.roi_heads import pooling
from yolo9000.roi_heads.base import BatchContext
from yolo9000.scoring.evaluator import MIN_DETECTED_OBJECTNESS

Extract = Callable[[np.ndarray], list[np.ndarray]]
"""Maps (B, H, W, 3) uint8 to a backbone's (B, h, w, C) feature maps."""
CachedViews = Iterable[tuple[View, list[np.ndarray]]]

THREADS = min(8, os.cpu_count() or 1)
CALIBRATION_VIEWS = 4  # on which int8 is calibrated
FIRST_EPOCH_FRACTION = 0.2  # of a batch is new views, at least, until every image has had one
PREFETCH_VIEWS = 16
RECENCY_EXPONENT = (
    0.7  # the power that skews draws toward newer views, which have been drawn less often
)
MIN_DROPOUT_CHANNELS = 256  # the fewest channels of a feature map that gets dropout
_DRAW_STREAM = 3  # of random numbers, apart from those of `Sampler`

# The last pass skips a view once all its classes have enough boxes.
DISCRIMINANT_EXAMPLES = 1000  # of each class
MEAN_EXAMPLES = 30  # few, so that classes that are added later count as much
MAX_EXAMPLES = 40_000  # of all classes
MAX_SEARCHED_VIEWS = 700  # views with image-level labels, on each of which the neck must run


class Extractors:
    """Opens a model on the fastest engine that is installed, or on Keras if there is a GPU."""

    def __init__(self, model: SpecModel, spec: ModelSpec) -> None:
        self._model = model
        self._engine = None if has_gpu() or not find_spec("onnx") else choose_cpu_engine(None)
        self._graph = b""
        if self._engine:
            self._graph = build_onnx_graph(model, spec, any_layer=True).SerializeToString()

    @cached_property
    def exact(self) -> Engine:
        """An engine with the same precision as detection."""
        if self._engine is None:
            return KerasEngine(self._model)
        return open_engine(self._engine, self._graph, None)

    def create_throughput_engine(self, examples: list[np.ndarray]) -> Extract:
        """The engine with the highest throughput.

        It may use int8, calibrated on these (H, W, 3) inputs.
        """
        if self._engine != "openvino":
            return self.exact
        return ThroughputEngine(self._graph, [pixels[None] for pixels in examples], THREADS)


@dataclass(frozen=True)
class _Entry:
    """A view without its pixels, and its (h, w, C) feature maps as int8 with (C,) scales."""

    view: View
    maps: list[np.ndarray]
    scales: list[np.ndarray]
    statistics: BatchStatistics

    @classmethod
    def from_view(cls, view: View, extract: Extract, statistics: BatchStatistics) -> "_Entry":
        maps = [feature_map[0] for feature_map in extract(view.pixels[None])]
        scales = [
            abs(feature_map).max(axis=(0, 1)) / 127 + np.float32(1e-12) for feature_map in maps
        ]
        quantised = [np.rint(m / s).astype(np.int8) for m, s in zip(maps, scales, strict=True)]
        no_pixels = np.broadcast_to(np.uint8(0), view.pixels.shape)
        return cls(replace(view, pixels=no_pixels), quantised, scales, statistics)


class CachedBatches:
    """Batches of feature maps. Like those of images, each follows from the seed and its step.

    The views of `loader` are numbered in order. Each step makes a few more available, and draws
    from the latest that fit in memory.

    Args:
        new_fraction: The fraction of a batch that is new views, once every image has had one.
        memory: In bytes.
        dropout: The fraction of a wide feature map's channels that each draw drops.
    """

    def __init__(
        self,
        loader: BatchLoader,
        extract: Extract,
        new_fraction: float,
        memory: float,
        dropout: float,
    ) -> None:
        self._source, self._extract, self._dropout = loader.source, extract, dropout
        self._sampler = sampler = loader.source.sampler
        self._views = lru_cache(THREADS + 1)(partial(load_views, loader))
        self._rate = sampler.batch_size * min(1, new_fraction)  # new views for each step
        self._first_rate = max(self._rate, sampler.batch_size * FIRST_EPOCH_FRACTION)
        self._pool = ThreadPoolExecutor(THREADS)
        self._entries: dict[int, Future[_Entry]] = {0: self._pool.submit(self._create_entry, 0)}
        entry_bytes = sum(maps.nbytes for maps in self._entries[0].result().maps)
        self._capacity = max(sampler.batch_size, int(memory / entry_bytes) - PREFETCH_VIEWS)

    def _create_entry(self, number: int) -> _Entry:
        step, row = divmod(number, self._sampler.batch_size)
        views, statistics = self._views(step)
        return _Entry.from_view(views[row], self._extract, statistics)

    def get_cache_range(self, step: int) -> range:
        """The numbers of the views that a step draws from."""
        sampler = self._sampler
        images = (len(sampler.boxed) + len(sampler.image_labelled)) / sampler.processes
        first_steps = min(step, images / self._first_rate)
        added = first_steps * self._first_rate + (step - first_steps) * self._rate
        end = sampler.batch_size + math.floor(added)
        return range(max(0, end - self._capacity), end)

    def _sample_view_indices(self, step: int, rng: np.random.Generator) -> list[int]:
        window = self.get_cache_range(step)
        positions = rng.random(self._sampler.batch_size) ** RECENCY_EXPONENT * len(window)
        return [window[int(position)] for position in positions]

    def get_samples(self, step: int) -> list[Sample]:
        numbers = self._sample_view_indices(step, self._sampler.create_rng(step, _DRAW_STREAM))
        steps_and_rows = (divmod(number, self._sampler.batch_size) for number in numbers)
        return [self._source.get_samples(source_step)[row] for source_step, row in steps_and_rows]

    def _prefetch(self, step: int) -> None:
        """Start computing the views that the next steps need, and drop those before the window."""
        window, entries = self.get_cache_range(step), self._entries
        for number in range(next(iter(entries), window.start), window.start):
            entries.pop(number, None)
        first = max(window.start, next(reversed(entries), -1) + 1)
        for number in range(first, window.stop + PREFETCH_VIEWS):
            entries[number] = self._pool.submit(self._create_entry, number)

    def fill(self, step: int, stopped: Callable[[], bool]) -> None:
        """Wait until the views of a step are ready, as a resumed run must."""
        self._prefetch(step)
        while wait(self._entries.values(), timeout=0.2).not_done and not stopped():
            pass

    def __getitem__(self, step: int) -> Batch:
        """Feature maps and targets. The steps must be asked for in order."""
        self._prefetch(step)
        source, rng = self._source, self._sampler.create_rng(step, _DRAW_STREAM)
        entries = [
            self._entries[number].result() for number in self._sample_view_indices(step, rng)
        ]
        batch = [np.empty((len(entries), *maps.shape), np.float32) for maps in entries[0].maps]
        views, statistics = [], BatchStatistics()
        for row, entry in enumerate(entries):
            statistics.add(entry.statistics)
            # Mirrored features are not quite the mirrored image's, but they need no backbone pass.
            view, mirror = entry.view, source.augment.flips != "none" and rng.random() < 0.5
            for stack, maps, scales in zip(batch, entry.maps, entry.scales, strict=True):
                if len(scales) >= MIN_DROPOUT_CHANNELS:
                    kept = rng.random(len(scales)) >= self._dropout
                    scales = scales * kept / np.float32(1 - self._dropout)
                np.multiply(maps[:, ::-1] if mirror else maps, scales, out=stack[row])
            boxes = (
                flip_boxes_horizontally(view.boxes, get_array_size(view.pixels)[0])
                if mirror
                else view.boxes
            )
            views.append(replace(view, boxes=boxes))
        targets = source.encode_targets(views, step, rng, statistics)
        return Batch((tuple(batch), *targets), statistics)

    def iterate_cached_features(self, step: int) -> Iterator[tuple[View, list[np.ndarray]]]:
        """The views of the latest step, newest first, with their (1, h, w, C) feature maps."""
        for future in filter(None, map(self._entries.get, reversed(self.get_cache_range(step)))):
            entry = future.result()
            yield entry.view, [m[None] * s for m, s in zip(entry.maps, entry.scales, strict=True)]

    def iterate_from(self, step: int) -> Generator[Batch, None, None]:
        yield from prefetch(self.__getitem__, count(step), 1)

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)
        self._entries.clear()


def load_views(loader: BatchLoader, step: int) -> tuple[list[View], BatchStatistics]:
    source, statistics = loader.source, BatchStatistics()
    views = source.load_views(
        loader.make_request(step), source.sampler.create_rng(step), statistics
    )
    return views, statistics


def extract_new_views(loader: BatchLoader, extract: Extract, view_count: int) -> CachedViews:
    """About `view_count` views with their feature maps, for a run that caches none."""
    steps = range(math.ceil(view_count / loader.source.sampler.batch_size))
    for views, _ in prefetch(partial(load_views, loader), steps, THREADS):
        batched_maps = extract(np.stack([view.pixels for view in views]))
        for row, view in enumerate(views):
            yield view, [maps[row : row + 1] for maps in batched_maps]


class CachingEngine:
    """An engine for validation: runs a neck and heads on backbone features that it caches."""

    name = "keras"
    batch_pixels = 2**20

    def __init__(self, extract: Extract, top: SpecModel) -> None:
        self._extract, self._top = extract, KerasEngine(top)
        self._cache: dict[bytes, list[np.ndarray]] = {}

    def __call__(self, images: np.ndarray) -> list[np.ndarray]:
        rows = []
        for pixels in images:
            if (key := hashlib.sha256(pixels).digest()) not in self._cache:
                self._cache[key] = [m[0].astype(np.float16) for m in self._extract(pixels[None])]
            rows.append(self._cache[key])
        return self._top([np.stack(maps, dtype=np.float32) for maps in zip(*rows, strict=True)])

    def run_crop_network(self, crops: np.ndarray) -> list[np.ndarray]:
        return self._top.run_crop_network(crops)

    def filter_by_objectness(self, min_objectness: float) -> "CachingEngine":
        return self

    def replace_top(self, top: SpecModel) -> "CachingEngine":
        """An engine for other layers on the same backbone, which shares the cache."""
        engine = CachingEngine(self._extract, top)
        engine._cache = self._cache
        return engine

    def get_class_weights(self) -> ClassWeights:
        return self._top.get_class_weights()


def fit_class_statistics(
    top: SpecModel,
    channels: tuple[tuple[int, int], ...],
    cached: CachedViews,
    rule: ImageLabelAssigner,
    with_discriminant: bool,
) -> tuple[Discriminant | None, ClassMeans]:
    """Fit both to the backbone's features in the boxes of the cached views.

    The discriminant improves this model's classification. The class means let later runs add
    classes to it.

    Args:
        top: The trained neck and heads, which find the objects of image-level labels by `rule`.
        channels: As `ClassMeans` has them.
    """
    features = 2 * sum(tensor.shape[-1] for tensor in top.network.inputs[-len(channels) :])
    with_discriminant &= len(top.spec.tree) > 1 and features <= MAX_FEATURES
    counts, means = Counter[int](), ClassMeans.create_empty(channels)
    all_labels, moments, mean_labels, unit_vectors = list[int](), [], list[int](), []
    with limit_blas_threads():
        for labels, boxes, maps in _iterate_labelled_boxes(top, cached, rule, counts):
            factors = [
                pooling.compute_pooling_factors(feature_map, boxes)
                for feature_map in maps[-len(channels) :]
            ]
            if any(counts[label] < MEAN_EXAMPLES for label in labels):
                unit_vectors.append(pooling.compute_unit_vectors(channels, factors))
                mean_labels += labels
            if with_discriminant:  # it sees each channel's mean and mean square over a box
                moments.append(np.hstack([w @ x for w, c in factors for x in (c, c * c)]))
            all_labels += labels
            counts.update(labels)
            if len(all_labels) >= MAX_EXAMPLES:
                break
    if mean_labels:
        ones = np.ones(len(mean_labels))
        means = means.add_examples(np.array(mean_labels), np.vstack(unit_vectors), ones)
    if not moments:
        return None, means
    return Discriminant.fit(top.spec.tree, np.array(all_labels), np.vstack(moments)), means


def _iterate_labelled_boxes(
    top: SpecModel, cached: CachedViews, rule: ImageLabelAssigner, counts: Counter[int]
) -> Iterator[tuple[list[int], np.ndarray, list[np.ndarray]]]:
    """For each view that is still needed: n labels, (n, 4) boxes from 0 to 1, and its features."""
    spec, engine, searched = top.spec, KerasEngine(top), 0
    decoder, weights = Decoder(spec), engine.get_class_weights()
    for view, maps in cached:
        rows = ~view.ignored & (view.labels >= 0)
        boxes, labels = view.boxes[rows], view.labels[rows].tolist()
        needed_labels = [
            label for label in view.image_labels if counts[label] < DISCRIMINANT_EXAMPLES
        ]
        if needed_labels and (searched := searched + 1) <= MAX_SEARCHED_VIEWS:
            outputs = [batched[0] for batched in engine(maps)]
            image = Letterboxed(view.pixels, spec.input_size, "stretch")
            (candidates,) = decoder.decode_candidates(
                [image], [outputs], weights, BatchContext(MIN_DETECTED_OBJECTNESS)
            )
            for label in needed_labels if len(candidates) else ():
                row, _ = rule.choose_box(spec.tree, view, label, candidates)
                boxes, labels = np.vstack([boxes, candidates.boxes[row]]), [*labels, label]
        if any(counts[label] < DISCRIMINANT_EXAMPLES for label in labels):
            yield labels, (boxes / (spec.input_size * 2)).astype(np.float32), [m[0] for m in maps]
