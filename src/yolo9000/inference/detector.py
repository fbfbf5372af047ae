"""The `Detector`, and the options of its `detect`."""

from collections import deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from difflib import get_close_matches
from typing import TYPE_CHECKING, Any, Never

import numpy as np

from yolo9000.data.images import ImageSource, Letterboxed, Size, get_array_size, read_image
from yolo9000.data.spec import ModelSpec
from yolo9000.errors import InputError, check_counts, check_fractions, format_list
from yolo9000.files import PathLike
from yolo9000.inference import streaming
from yolo9000.inference.decoding import Candidates, Decoder
from yolo9000.inference.detections import (
    Detections,
    attach_image,
    copy_image_source,
    sparsify_probabilities,
)
from yolo9000.inference.predictor import Predictor, Stages, Tile, compute_tiles
from yolo9000.inference.selection import PostProcessor, Selection
from yolo9000.inference.tracking import Tracker
from yolo9000.presets import MIN_INPUT_SIDE
from yolo9000.roi_heads.base import BatchContext
from yolo9000.roi_heads.crop_cache import CropCache
from yolo9000.scoring.hierarchical import find_threshold_for_accuracy

if TYPE_CHECKING:
    from yolo9000.data.dataset import Dataset
    from yolo9000.scoring.results import ClassifierEvaluation, Evaluation

MAX_WEAK_COUNT = 20
_OTHER_LIBRARIES_NAMES = {
    **dict.fromkeys(["conf", "confidence", "conf_thres", "thresh", "threshold"], "score"),
    **dict.fromkeys(["iou", "iou_thres", "iou_threshold", "nms_threshold"], "nms"),
    **dict.fromkeys(["max_det", "max_detections", "top_k"], "limit"),
    **dict.fromkeys(["imgsz", "img_size", "image_size", "input_size"], "size"),
    **dict.fromkeys(["hier", "hier_thresh"], "tree_threshold"),
    **dict.fromkeys(["labels", "class_names"], "classes"),
}
_LOAD_OPTIONS = ("size", "resize", "engine", "precision", "device")


class Detector(Predictor):
    """A trained detection model, with its preprocessing and postprocessing."""

    _decoder: Decoder | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_decoder": None}

    def __call__(self, images: Any, **options: Any) -> Any:
        """`detect` for one image, or a list of the results of `detect_each` for several."""
        return streaming.detect_one_or_many(self, images, options)

    def detect(self, image: ImageSource, **options: Any) -> Detections:
        """Find the objects in one image.

        Args:
            image: A path, an encoded image as bytes or a binary file object, a PIL image, an RGB
                array (height, width, 3), or a torch tensor (3, height, width). Values are uint8,
                uint16, or floats from 0 to 1.
            options: The fields of `DetectOptions`.
        """
        stages = self._create_stages(DetectOptions.from_options(options))
        image = copy_image_source(image)
        (detections,) = stages.process(iter([stages.read(image)]))
        return attach_image(detections, image)

    @property
    def decoder(self) -> Decoder:
        """The decoder for `spec`, which training replaces as it chooses thresholds."""
        if self._decoder is None or self._decoder.spec is not self.spec:
            self._decoder = Decoder(self.spec)
        return self._decoder

    def _select(
        self,
        candidates: Candidates,
        image_size: Size,
        postprocessor: PostProcessor,
        settings: "DetectOptions",
    ) -> Detections:
        """Apply the confidence thresholds and NMS, and give each remaining box its label."""
        candidates = postprocessor.restrict_classes(candidates)
        kept = postprocessor(candidates)[: settings.limit]
        detections = self._create_detections(candidates, image_size, kept, settings)
        if settings.weak_score is None:
            return detections
        weak = postprocessor.copy_with_score(settings.weak_score)(candidates)
        weak = weak[~np.isin(weak.rows, kept.rows)][:MAX_WEAK_COUNT]
        return replace(
            detections, weak=self._create_detections(candidates, image_size, weak, settings)
        )

    def _create_detections(
        self, candidates: Candidates, image_size: Size, kept: Selection, settings: "DetectOptions"
    ) -> Detections:
        probabilities = candidates.probabilities[kept.rows]
        paths = list(map(self.tree.get_scored_path, kept.nodes.tolist(), probabilities))
        return Detections(
            xyxy=candidates.boxes[kept.rows],
            scores=kept.scores,
            labels=[path[-1][0] for path in paths],
            paths=paths,
            class_ids=kept.nodes,
            probabilities=sparsify_probabilities(probabilities),
            tree=self.tree,
            per_class=settings.classes is not None,
            image_size=image_size,
        )

    def predict_candidates(
        self, inputs: Iterable[Letterboxed], min_score: float, crop_cache: CropCache | None = None
    ) -> Iterator[Candidates]:
        """Run the engine on preprocessed images in batches, and decode each."""
        decoder, class_weights = self.decoder, self.engine.get_class_weights()
        engine = self.engine.filter_by_objectness(decoder.get_min_objectness(min_score))
        options = BatchContext(min_score, engine.run_crop_network, crop_cache)
        for images, outputs in self.run_in_batches(inputs, engine):
            yield from decoder.decode_candidates(images, outputs, class_weights, options)

    def _read_image(self, image: ImageSource) -> np.ndarray:
        return read_image(image, self.spec.intensity_range)

    def _predict_tiled_candidates(
        self, pixels: np.ndarray, settings: "DetectOptions", min_score: float
    ) -> Candidates:
        size = settings.get_tile_size(self.spec)
        tiles = compute_tiles(get_array_size(pixels), size, self.spec)
        inputs = (self.spec.preprocess_tile(tile.crop(pixels), size) for tile in tiles)
        per_tile = self.predict_candidates(inputs, min_score)
        return Candidates.concatenate(list(map(Tile.filter_core_candidates, tiles, per_tile)))

    def detect_each(self, images: Iterable[ImageSource], **options: Any) -> Iterator[Detections]:
        """`detect` for many images, with prefetching and batching. Results come in order."""
        return streaming.detect_each(
            self._create_stages(DetectOptions.from_options(options)), images
        )

    def stream(
        self, sources: Any, *, track: bool = False, live: bool = False, **options: Any
    ) -> Iterator[streaming.Result]:
        """Detect in any mix of files, directories, patterns, videos, PIL images and arrays.

        A file that cannot be read gives a result with an `error`, and the stream continues.
        A camera's number and an RTSP or HTTP address are live sources: each result is of the
        newest frame, and frames that arrive while the model or the caller is busy are dropped.

        Args:
            track: Follow objects from frame to frame: see `track_ids` and `Result.objects`.
            live: Treat `sources` as an iterable of frames that arrive in real time.
            options: The fields of `DetectOptions`.
        """
        settings = DetectOptions.from_options(options)
        results = streaming.stream(self._create_stages(settings, track), sources, live)
        if not track:
            return results
        descent = settings.get_descent_parameters(self.spec) if settings.classes is None else None
        return streaming.track_results(results, Tracker(self.tree, descent))

    def _create_stages(self, settings: "DetectOptions", track: bool = False) -> Stages:
        """The steps of `detect`, for a series of images. With `track`, they are a video's."""
        postprocessor = settings.create_postprocessor(self.spec)
        crop_cache = CropCache() if track else None
        min_score = settings.get_min_score(postprocessor)

        def process(inputs: Iterator[Any]) -> Iterator[Detections]:
            sizes = deque[Size]()

            def record_size(item: Any) -> Any:
                sizes.append(get_array_size(item) if settings.tile else item.original_size)
                return item

            inputs = map(record_size, inputs)
            per_image = (
                (self._predict_tiled_candidates(pixels, settings, min_score) for pixels in inputs)
                if settings.tile
                else self.predict_candidates(inputs, min_score, crop_cache)
            )
            return (
                self._select(candidates, sizes.popleft(), postprocessor, settings)
                for candidates in per_image
            )

        return Stages(self._read_image if settings.tile else self.preprocess, process)

    def evaluate(
        self,
        data: "PathLike | Dataset",
        split: str | None = None,
        *,
        protocol: str = "voc",
        nms: float | None = None,
        score: float | None = None,
        classes: Sequence[str] = (),
        **unknown: Never,
    ) -> "Evaluation | ClassifierEvaluation":
        """The AP of each class and level, and the precision, recall and counts of `detect`.

        On class directories or a table of image-level labels, the metrics are the accuracy and the
        confusion matrix of `detect`.

        Args:
            split: By default "test", or else "val", or else all images of a dataset without splits.
            protocol: "voc", "voc07", "coco" or "openimages".
            nms: The IoU threshold of NMS; by default the model's.
            score: The confidence threshold for every metric but AP; by default the model's.
            classes: Evaluate only these classes of the dataset.
        """
        from yolo9000.inference.evaluation import evaluate_detector

        _check_keywords(unknown, ["data", "split", "protocol", "nms", "score", "classes"])
        check_fractions(nms=nms, score=score)
        return evaluate_detector(self, data, split, protocol, nms, score, classes)

    def fit_threshold(
        self, accuracy: float, data: "PathLike | Dataset | None" = None, split: str = "val"
    ) -> float:
        """The lowest `tree_threshold` at which the predicted labels reach this accuracy.

        Args:
            data: A dataset with boxes to measure it on. By default, the measurement that training
                made on its validation split is used.
        """
        from yolo9000.inference.evaluation import measure_accuracy_curve

        check_fractions(accuracy=accuracy)
        if data is None:
            return find_threshold_for_accuracy(accuracy, self.spec.accuracy_curve)
        return find_threshold_for_accuracy(accuracy, measure_accuracy_curve(self, data, split))


@dataclass(frozen=True)
class DetectOptions:
    """The options of `detect`. Give at most one of those from `tree_threshold` to `classes`.

    Attributes:
        score: The confidence threshold. By default it is the one that validation chose for each
            class, or 0.3 if the model has none.
        nms: The IoU above which NMS drops the weaker of two boxes; by default the model's.
        tile: Cut large images into overlapping tiles of this (width, height). True takes the size
            of the training images.
        limit: The largest number of boxes to report for an image.
        tree_threshold: Go down the tree to the likeliest subclass as long as its probability is
            above this. This is the default mode, with the model's threshold.
        accuracy: Use the lowest `tree_threshold` at which labels had this accuracy in validation.
        leaf: Always report a leaf of the tree.
        depth: Report the labels at this level of the tree; the top level is 1.
        classes: Report only these labels, from any level. Each is scored as objectness times
            P(label).
        within: The only classes that can occur, with their subclasses. The other classes'
            probability goes to these.
        weak_score: Put the 20 best other boxes above this score in `Detections.weak`.
    """

    score: float | None = None
    nms: float | None = None
    tile: bool | int | tuple[int, int] = False
    limit: int | None = None
    tree_threshold: float | None = None
    accuracy: float | None = None
    leaf: bool | None = None
    depth: int | None = None
    classes: Sequence[str] | None = None
    within: Sequence[str] | None = None
    weak_score: float | None = None

    @classmethod
    def from_options(cls, options: dict[str, Any]) -> "DetectOptions":
        _check_keywords(options, [field.name for field in fields(cls)])
        return cls(**options)

    def __post_init__(self) -> None:
        check_fractions(
            score=self.score,
            nms=self.nms,
            tree_threshold=self.tree_threshold,
            accuracy=self.accuracy,
            weak_score=self.weak_score,
        )
        check_counts(limit=self.limit, depth=self.depth)
        if not isinstance(self.tile, bool) and np.min(self.tile) < MIN_INPUT_SIDE:
            raise InputError(f"tile is {self.tile}. Give sides of {MIN_INPUT_SIDE} or more.")
        modes = ("tree_threshold", "accuracy", "leaf", "depth", "classes")
        given = [m for m in modes if getattr(self, m) is not None and getattr(self, m) is not False]
        if len(given) > 1:
            raise InputError(f"These exclude each other: {format_list(given)}. Give one of them.")
        for name in ("classes", "within"):
            if isinstance(labels := getattr(self, name), str):
                object.__setattr__(self, name, [labels])
        if self.within is not None and not len(self.within):
            raise InputError("within is empty. Give at least one class.")

    def create_postprocessor(self, spec: ModelSpec) -> PostProcessor:
        return PostProcessor(
            spec,
            self.score,
            self.nms,
            *self.get_descent_parameters(spec),
            self.classes,
            self.within,
        )

    def get_min_score(self, postprocessor: PostProcessor) -> float:
        return min(postprocessor.min_score, 1 if self.weak_score is None else self.weak_score)

    def get_descent_parameters(self, spec: ModelSpec) -> tuple[float, int | None]:
        """The threshold and the depth for `WordTree.descend`."""
        if self.accuracy is not None:
            return find_threshold_for_accuracy(self.accuracy, spec.accuracy_curve), None
        if self.leaf or self.depth:
            return 0.0, self.depth
        return spec.tree_threshold if self.tree_threshold is None else self.tree_threshold, None

    def get_tile_size(self, spec: ModelSpec) -> tuple[int, int]:
        if isinstance(self.tile, bool):
            return spec.image_size or spec.input_size
        return (self.tile, self.tile) if isinstance(self.tile, int) else self.tile


def _check_keywords(given: Iterable[str], known: Collection[str]) -> None:
    """Reject an unknown keyword. For a typo or another library's name, suggest the correct one."""
    for name in (name for name in given if name not in known):
        similar = get_close_matches(name, known, cutoff=0.75) or [name]
        meant = _OTHER_LIBRARIES_NAMES.get(name, similar[0])
        if meant in _LOAD_OPTIONS:
            hint = f"Give it to the model: yolo9000.load(path, {meant}=...)."
        else:
            hint = f"Write {meant}= instead." if meant in known else f"Known: {format_list(known)}."
        raise InputError(f"There is no option {name}= here. {hint}")
