"""Combining the detections of several models."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from yolo9000.arrays import repeat_indices
from yolo9000.boxes import get_box_centres, iou
from yolo9000.data.images import ImageSource, decode_image
from yolo9000.errors import InputError, format_list
from yolo9000.inference import streaming
from yolo9000.inference.detections import Detections, attach_image, copy_image_source
from yolo9000.inference.detector import DetectOptions, Detector
from yolo9000.inference.predictor import Stages
from yolo9000.inference.tracking import Tracker
from yolo9000.wordtree import WordTree
from yolo9000.wordtree.nodes import canonicalise_labels

SAME_OBJECT_IOU = 0.5  # `_find_overlapping_pairs` relies on this being at least 0.5
PAIR_CHUNK_SIZE = 2**14


class Ensemble:
    """Several detectors that run as one, such as one for common classes and one for rare ones.

    It has the `detect`, `detect_each` and `stream` of a `Detector`. Each model keeps its own
    confidence thresholds, unless `score` is given. Where two models find the same object, the
    more specific label is kept, or else the higher score. Unrelated labels are both kept.

    Attributes:
        tree: The labels of all the models, as one flat list.
    """

    def __init__(self, detectors: Sequence[Detector]) -> None:
        if not detectors or not all(isinstance(detector, Detector) for detector in detectors):
            raise InputError("An ensemble is made of detectors. Give one or more.")
        self.detectors = list(detectors)
        spelled = canonicalise_labels(*(detector.tree.labels for detector in detectors))
        self.tree = WordTree.flat(list(dict.fromkeys(spelled.values())))

    @property
    def names(self) -> dict[int, str]:
        return dict(enumerate(self.tree.labels))

    def __call__(self, images: Any, **options: Any) -> Any:
        return streaming.detect_one_or_many(self, images, options)

    def detect(self, image: ImageSource, **options: Any) -> Detections:
        detect_in, image = self._detect_function(options), copy_image_source(image)
        return attach_image(detect_in(decode_image(image)), image)

    def detect_each(self, images: Iterable[ImageSource], **options: Any) -> Iterator[Detections]:
        return streaming.detect_each(self._create_stages(options), images)

    def stream(
        self, sources: Any, *, track: bool = False, live: bool = False, **options: Any
    ) -> Iterator[streaming.Result]:
        results = streaming.stream(self._create_stages(options), sources, live)
        return streaming.track_results(results, Tracker(self.tree, None)) if track else results

    def _create_stages(self, options: dict[str, Any]) -> Stages:
        return Stages(decode_image, partial(map, self._detect_function(options)))

    def _detect_function(self, options: dict[str, Any]) -> Callable[[np.ndarray], Detections]:
        """Check the options now, and return the function from pixels to merged detections."""
        settings = DetectOptions.from_options(options)
        classes, named = settings.classes, [*(settings.classes or ()), *(settings.within or ())]
        if unknown := [c for c in named if not any(c in d.tree for d in self.detectors)]:
            raise InputError(
                f"No model knows {format_list(unknown)}. Known: {format_list(self.tree.labels)}."
            )

        def detect_in(pixels: np.ndarray) -> Detections:
            parts = []
            for detector in self.detectors:
                known, within = (
                    labels and [label for label in labels if label in detector.tree]
                    for labels in (classes, settings.within)
                )
                if within != []:
                    own_options = options | {"classes": known, "within": within}
                    parts.append(detector.detect(pixels, **own_options))
            merged = self._merge_detections(parts)[: settings.limit]
            weak_parts = [part.weak for part in parts if part.weak is not None]
            weak = self._merge_detections(weak_parts) if weak_parts else None
            return replace(merged, tree=self.tree, per_class=classes is not None, weak=weak)

        return detect_in

    def _merge_detections(self, parts: Sequence[Detections]) -> Detections:
        nodes = np.array([self.tree.index(label) for part in parts for label in part.labels], int)
        combined = Detections(
            np.concatenate([part.xyxy for part in parts]),
            np.concatenate([part.scores for part in parts]),
            [self.tree.labels[node] for node in nodes],
            [path for part in parts for path in part.paths],
            nodes,
            image_size=parts[0].image_size,
        )
        order = np.argsort(-combined.scores, kind="stable")
        combined, models = combined[order], repeat_indices(list(map(len, parts)))[order]
        kept = np.ones(len(combined), bool)
        rows = np.arange(len(combined))
        for winner, loser in sorted(_find_overlapping_pairs(combined.xyxy, rows, rows)):
            if models[winner] == models[loser]:
                continue
            *ancestors, label_node = (self.tree.find(label) for label, _ in combined.paths[winner])
            rival = nodes[order[loser]]
            if kept[winner] and (rival in ancestors or (rival == label_node and winner < loser)):
                kept[loser] = False
        return combined[kept]


def _find_overlapping_pairs(
    boxes: np.ndarray, rows: np.ndarray, others: np.ndarray
) -> Iterator[list[int]]:
    """The pairs from `rows` and `others` whose boxes show one object, without trying every pair.

    Two boxes with an IoU above 0.5 contain each other's centres. So `rows` is split in halves,
    and each half is compared only with the boxes that reach the area of its centres.
    """
    if len(rows) < 2 or len(rows) * len(others) <= PAIR_CHUNK_SIZE:
        first, second = np.nonzero(iou(boxes[rows, None], boxes[others]) > SAME_OBJECT_IOU)
        yield from np.column_stack([rows[first], others[second]]).tolist()
        return
    middles, corners = get_box_centres(boxes[rows]), boxes[others]
    for half in np.array_split(middles[:, np.ptp(middles, axis=0).argmax()].argsort(), 2):
        low, high = middles[half].min(axis=0), middles[half].max(axis=0)
        reaching = ((corners[:, :2] <= high) & (corners[:, 2:] >= low)).all(axis=1)
        yield from _find_overlapping_pairs(boxes, rows[half], others[reaching])
