"""Frozen features of images and boxes, and class-agnostic proposals, from the ready-made model."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from rich.console import Console
from rich.progress import track

from yolo9000.boxes import compute_box_areas, iou, nms
from yolo9000.data.head_configs import CropClassification
from yolo9000.data.images import ImageSource, Size, get_array_size, read_reduced
from yolo9000.data.sample import Sample
from yolo9000.errors import InputError, warn_input
from yolo9000.inference import loading
from yolo9000.inference.decoding import Candidates
from yolo9000.inference.detector import Detector
from yolo9000.inference.predictor import Stages
from yolo9000.presets import BASE
from yolo9000.roi_heads.crop_classifier import CropHead, crop_windows
from yolo9000.roi_heads.pooling import normalise_rows

MIN_DECODE_SIDE = 640  # pixels; a larger JPEG is decoded at a reduced size
CROP_BATCH_SIZE = 32
MIN_OBJECTNESS, PROPOSAL_IOU, MATCH_IOU = 0.1, 0.5, 0.5
MIN_RECALL = 0.7  # of the ground-truth boxes; below it, the other proposal network is tried
MIN_RECALL_GAIN = 0.1  # for which that slower network is used
MAX_SUBJECT_BOXES, MIN_SUBJECT_WEIGHT = 3, 0.2  # the weight is relative to the best box's
FALLBACK_WEIGHT = 0.02  # of the whole image within the subject, for an image with no clear one
WHOLE_IMAGE_WEIGHT = 0.5  # beside the subject
WHOLE_IMAGE = np.array([[0, 0, 1, 1]], np.float32)


class FeatureExtractor:
    """Takes (H, W, 3) RGB pixels. Its boxes run from 0 to 1 across the image."""

    def __init__(self, base: Detector) -> None:
        config = base.spec.find_roi_head(CropClassification)
        assert config
        self._base, self._crop_head = base, CropHead(config, base.spec)
        self._proposer = _remove_crop_head(base)

    def embed_boxes(self, pixels: np.ndarray, boxes: np.ndarray) -> np.ndarray:
        """The (n, D) unit vectors of (n, 4) boxes."""
        config, engine = self._crop_head.config, self._base.engine
        windows = self._crop_head.find_windows(boxes, get_array_size(pixels))
        vectors = np.empty((len(boxes), sum(config.feature_widths)), np.float32)
        for start in range(0, len(boxes), CROP_BATCH_SIZE):
            crops = crop_windows(pixels, windows[start : start + CROP_BATCH_SIZE], config.side)
            features = engine.run_crop_network(crops)[0]
            vectors[start : start + len(crops)] = features.reshape(len(crops), -1)
        return normalise_rows(vectors)

    def embed_image(
        self, pixels: np.ndarray, boxes: np.ndarray, scores: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The (D,) unit vector of the whole image, and a (2 D,) one that adds its subject.

        The subject is a weighted mean of the largest and most confident boxes.
        """
        weights = np.square(scores) * np.sqrt(compute_box_areas(boxes))
        rows = np.argsort(-weights)[:MAX_SUBJECT_BOXES]
        rows = rows[weights[rows] >= MIN_SUBJECT_WEIGHT * weights.max(initial=0)]
        vectors = self.embed_boxes(pixels, np.vstack([WHOLE_IMAGE, boxes[rows]]))
        subject = normalise_rows(
            np.array([[FALLBACK_WEIGHT, *weights[rows]]], np.float32) @ vectors
        )
        joined = normalise_rows(np.hstack([WHOLE_IMAGE_WEIGHT * vectors[:1], subject]))
        return vectors[0].copy(), joined[0]

    def propose_boxes(self, pixels: np.ndarray) -> Candidates:
        """The boxes of likely objects of any class, most confident first."""
        inputs = [self._proposer.preprocess(pixels)]
        (candidates,) = self._proposer.predict_candidates(inputs, MIN_OBJECTNESS)
        boxes = normalise_boxes(candidates.boxes, get_array_size(pixels))
        kept = nms(candidates.boxes, candidates.objectness, np.zeros(len(boxes), int), PROPOSAL_IOU)
        return replace(candidates, boxes=boxes)[kept]

    def choose_proposal_network(self, samples: Sequence[Sample]) -> float:
        """Use the network that finds more of these images' boxes. Returns its recall."""
        first, recall = self._proposer, self._measure_recall(samples)
        if recall < MIN_RECALL:
            self._proposer = _remove_crop_head(load_dinov2_detector(self._base))
            if (other_recall := self._measure_recall(samples)) > recall + MIN_RECALL_GAIN:
                return other_recall
            self._proposer = first
        return recall

    def _measure_recall(self, samples: Sequence[Sample]) -> float:
        is_found: list[bool] = []
        for index, pixels in read_images([sample.image for sample in samples]):
            boxes = normalise_boxes(samples[index].boxes, samples[index].size)
            overlaps = iou(boxes[:, None], self.propose_boxes(pixels).boxes)
            is_found.extend((overlaps >= MATCH_IOU).any(axis=1))
        return float(np.mean(is_found or 1))


def load_feature_extractor() -> FeatureExtractor:
    return FeatureExtractor(loading.load(BASE))


def load_dinov2_detector(base: Detector) -> Detector:
    """`base` with the proposal network that is better for objects unlike COCO's."""
    from yolo9000.model.ready_made import replace_proposal_network
    from yolo9000.training.feature_cache import Extractors

    model = replace_proposal_network(base.model)
    return Detector(model.spec, lambda: Extractors(model, model.spec).exact, lambda: model)


def _remove_crop_head(detector: Detector) -> Detector:
    heads = (head for head in detector.spec.roi_heads if not isinstance(head, CropClassification))
    spec = replace(detector.spec, roi_heads=tuple(heads))
    return Detector(spec, lambda: detector.engine, lambda: detector.model)


def normalise_boxes(boxes: np.ndarray, size: Size) -> np.ndarray:
    return (boxes / np.array(size * 2)).astype(np.float32)


def read_pixels(image: ImageSource) -> np.ndarray:
    return read_reduced(image, lambda _: (MIN_DECODE_SIDE, MIN_DECODE_SIDE))[0]


def read_images(
    images: Sequence[ImageSource], description: str = ""
) -> Iterator[tuple[int, np.ndarray]]:
    """The index and pixels of each readable image. With a `description`, a terminal shows a bar."""
    console, results = (
        Console(stderr=True),
        Stages(read_pixels, iter).run_with_errors(enumerate(images)),
    )
    is_hidden = not (description and console.is_terminal)
    for index, _, pixels in track(
        results, description, len(images), console=console, transient=True, disable=is_hidden
    ):
        if isinstance(pixels, InputError):
            warn_input(f"Skipped: {pixels}")
        else:
            yield index, pixels
