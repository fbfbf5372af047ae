"""Measuring, during a run, how large the objects are in each source with a domain shift."""

from collections.abc import Callable
from typing import Any

import numpy as np

from yolo9000.arrays import subsample_evenly
from yolo9000.boxes import compute_box_areas
from yolo9000.data import statistics
from yolo9000.data.assignment import ImageLabelAssigner
from yolo9000.data.batches import BatchLoader
from yolo9000.data.sample import Sample
from yolo9000.inference.detector import Detector
from yolo9000.scoring.evaluator import MIN_DETECTED_OBJECTNESS
from yolo9000.training.callbacks import Logs, Schedule, StatefulCallback
from yolo9000.training.datasets import TrainingData

# A detector misjudges sizes far from those it was trained on, so the run measures a second time.
MEASUREMENT_FRACTIONS = (0.25, 0.45)  # of the run
MEASURED_IMAGES = 96
MIN_DETECTED_OBJECTS = 12
MAX_SCALE = 3.0
# A measurement takes effect this many steps later, so that no prefetched batch depends on timing.
PREFETCH_STEPS = 48


class ObjectScaleEstimator(StatefulCallback):
    """Sets the zoom of boxed images, so that their objects are as large as each source's.

    Args:
        ema_detector: Gives the detector with its current EMA weights.
    """

    def __init__(
        self,
        schedule: Schedule,
        batches: BatchLoader,
        data: TrainingData,
        rule: ImageLabelAssigner,
        ema_detector: Callable[[], Detector],
    ) -> None:
        super().__init__()
        self._schedule, self._batches, self._data = schedule, batches, data
        self._rule, self._ema_detector = rule, ema_detector

    def get_state(self) -> dict[str, Any]:
        return {"measurements": self._batches.object_scales}

    def set_state(self, state: dict[str, Any]) -> None:
        self._batches.object_scales[:] = state["measurements"]

    def on_train_batch_end(self, batch: int, logs: Logs | None = None) -> None:
        shifts, done = (
            self._batches.source.augment.domain_shifts,
            len(self._batches.object_scales),
        )
        if (
            shifts
            and done < len(MEASUREMENT_FRACTIONS)
            and self._schedule.progress >= MEASUREMENT_FRACTIONS[done]
        ):
            detector = self._ema_detector()
            sources = (self._data.image_labelled_sources[shift.source] for shift in shifts)
            scales = [
                self._scale(detector, subsample_evenly(s, MEASURED_IMAGES).load_readable_samples())
                for s in sources
            ]
            self._batches.object_scales.append((self._schedule.step + PREFETCH_STEPS, scales))

    def _scale(self, detector: Detector, samples: list[Sample]) -> float | None:
        """The size of the detected objects over that of their ancestors' ground-truth boxes.

        It is the median over the samples, or None if too few objects are detected.
        """
        spec, tree, boxed = detector.spec, detector.tree, self._data.boxed_for_statistics
        box_sizes = statistics.compute_input_box_sizes(boxed, spec.input_size, spec.resize)
        box_sides = np.sqrt(box_sizes.prod(axis=1))
        box_labels = np.concatenate([sample.labels for sample in boxed])
        inputs = [spec.preprocess(sample.image) for sample in samples]
        candidates, ratios = detector.predict_candidates(inputs, MIN_DETECTED_OBJECTNESS), []
        for sample, letterboxed, image_candidates in zip(samples, inputs, candidates, strict=True):
            label = sample.image_labels[0]
            row, confidence = self._rule.choose_box(tree, sample, label, image_candidates)
            related = list(tree.add_descendants(self._rule.split_label_path(tree, label)[0][-1:]))
            related_sides = box_sides[np.isin(box_labels, related)]
            if confidence > MIN_DETECTED_OBJECTNESS and len(related_sides):
                side = np.sqrt(
                    compute_box_areas(image_candidates.boxes[row]) / letterboxed.zoom.prod()
                )
                ratios.append(side / np.median(related_sides))
        if len(ratios) < MIN_DETECTED_OBJECTS:
            return None
        return float(np.clip(np.median(ratios), 1 / MAX_SCALE, MAX_SCALE))
