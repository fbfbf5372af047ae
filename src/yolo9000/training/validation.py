"""Evaluating the model in training on the validation images, with boxes or image-level labels."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from yolo9000.data.checking import DefectLog, DefectType, check_images, read_sizes, repair_boxes
from yolo9000.data.images import Letterboxed
from yolo9000.data.sample import Samples
from yolo9000.data.spec import ModelSpec
from yolo9000.errors import InputError
from yolo9000.inference.classifier import Classifier
from yolo9000.inference.detector import Detector
from yolo9000.inference.evaluation import detect_on_image_labels, evaluate_boxes
from yolo9000.scoring.evaluator import Evaluator, evaluate_image_labels
from yolo9000.scoring.results import ClassifierEvaluation, Evaluation
from yolo9000.scoring.thresholds import adjust_for_image_labels, choose_thresholds

MEMORY_BUDGET = 256 * 2**20  # bytes of decoded images
_LEFT_OUT = "is missing or damaged. Metrics without it are not comparable with earlier ones."


@dataclass(frozen=True)
class ValidationResult:
    """The result of one validation.

    Attributes:
        fitness: The single figure by which the best model is chosen.
        logs: The metrics to print and to keep in the history.
        left_out: How many images were missing. Scores that differ in this are not comparable.
        thresholds: The confidence thresholds at which the model was evaluated.
    """

    evaluation: Evaluation | ClassifierEvaluation
    fitness: float
    logs: dict[str, float]
    left_out: int
    accuracy_curve: tuple[float, ...] = ()
    thresholds: tuple[float, ...] = ()


class Validation:
    """Keeps its images preprocessed, and continues without any that are deleted or damaged.

    Args:
        missing: The files that were already missing when the run was resumed.

    Attributes:
        log: Records those, and the broken files of a set too large to be checked beforehand.
    """

    def __init__(
        self,
        spec: ModelSpec,
        boxed: Samples,
        image_labelled: Samples,
        missing: Sequence[str],
    ) -> None:
        self._spec, self.log = spec, DefectLog()
        self.boxed, self.image_labelled = (
            _filter_readable(samples, self.log) for samples in (boxed, image_labelled)
        )
        self._cache: dict[Path, Letterboxed] = {}
        self.left_out = 0
        self._record_missing(missing)

    def _record_missing(self, paths: Sequence[str]) -> None:
        self.left_out += len(paths)
        self.log.record_all(DefectType.MISSING_IMAGE, (f"{path} {_LEFT_OUT}" for path in paths))

    def drop_missing_images(self) -> None:
        self._filter_samples(compute_existing_file_mask)

    def _filter_samples(self, usable: Callable[[Samples], np.ndarray]) -> None:
        had_boxes, remaining = bool(self.boxed), []
        for samples in (self.boxed, self.image_labelled):
            rows = usable(samples)
            self._record_missing(samples.images.paths[~rows].tolist())
            remaining.append(samples if rows.all() else samples[rows])
        self.boxed, self.image_labelled = remaining
        if not (self.boxed.has_scorable_boxes() if had_boxes else self.image_labelled):
            raise InputError(
                "The validation images are missing or corrupt. Restore them, and add --resume."
            )

    def _iterate_preprocessed(self, samples: Samples) -> Iterator[Letterboxed]:
        for sample in samples:
            letterboxed = self._cache.get(sample.path) or self._spec.preprocess(sample.image)
            if len(self._cache) * letterboxed.pixels.nbytes < MEMORY_BUDGET:
                self._cache[sample.path] = letterboxed
            yield letterboxed

    def __call__(self, runner: Detector | Classifier) -> ValidationResult:
        """Choose a detector's confidence thresholds, put them in its spec, and evaluate it."""
        return self.evaluate(runner, calibrate=True)

    def evaluate(self, runner: Detector | Classifier, calibrate: bool = False) -> ValidationResult:
        self.drop_missing_images()
        try:
            return self._evaluate(runner, calibrate)
        except InputError:  # a file is there, but no longer decodes
            self._filter_samples(lambda samples: check_images({"val": samples}, DefectLog())["val"])
            return self._evaluate(runner, calibrate)

    def _evaluate(self, runner: Detector | Classifier, calibrate: bool) -> ValidationResult:
        labelled = self.image_labelled, self._iterate_preprocessed(self.image_labelled)
        if isinstance(runner, Classifier):
            result = runner.evaluate_samples(*labelled, "val")
            assert result.top5 is not None
            logs = {"top1": result.top1, "top5": result.top5}
            return ValidationResult(result, result.top1, logs, self.left_out)
        spec, boxed = runner.spec, runner.spec.boxed or ()
        evaluator = Evaluator.from_samples(self.boxed, "val", spec.tree, spec.boxed)
        evaluation = evaluate_boxes(runner, evaluator, self._iterate_preprocessed(self.boxed))
        thresholds = choose_thresholds(evaluation, boxed) if calibrate else spec.score_thresholds
        logs = {"map50": evaluation.map50, "map50_95": evaluation.map50_95}
        fitness = evaluation.fitness
        naming = evaluator.label_evaluator
        assert naming
        if self.image_labelled:
            detections, *remainder = detect_on_image_labels(runner, *labelled, naming)
            logs["label_found"], logs["label_accuracy"] = remainder
            # The mAP on coarse boxes says nothing about their subtypes.
            fitness = (fitness + logs["label_accuracy"]) / 2
            labels = self.image_labelled, spec.tree, boxed
            if calibrate:
                thresholds = adjust_for_image_labels(thresholds, detections, *labels)
            accuracy = evaluate_image_labels(
                detections.filter_by_threshold(thresholds), *labels, "val"
            )
            evaluation = replace(evaluation, image_labels=accuracy)
        if calibrate:
            runner.spec = spec = replace(spec, thresholds=tuple(thresholds.tolist()))
        evaluation = replace(evaluation, thresholds=thresholds)
        curve = naming.compute_accuracy_curve()
        return ValidationResult(evaluation, fitness, logs, self.left_out, curve, spec.thresholds)


def compute_existing_file_mask(samples: Samples) -> np.ndarray:
    """(images,) true for the images that are in memory or still on the disk."""
    images = zip(samples.images.paths, samples.images.pixels, strict=True)
    return np.array([pixels is not None or Path(path).exists() for path, pixels in images], bool)


def _filter_readable(samples: Samples, log: DefectLog) -> Samples:
    """Check the images of a large set, which were not opened when it was read."""
    if samples.images.measured.all():
        return samples
    return repair_boxes(read_sizes(samples[check_images({"val": samples}, log)["val"]], log), log)
