"""Running a detector on a labelled dataset, and passing its detections to the evaluators."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, Protocol

import numpy as np

from yolo9000.data.assignment import ImageLabelAssigner
from yolo9000.data.background_names import is_background_name
from yolo9000.data.dataset import Dataset
from yolo9000.data.formats.dataset_io import NoBoxesError
from yolo9000.data.images import ImageSource, Letterboxed
from yolo9000.data.sample import IMAGE_LABEL, Samples
from yolo9000.data.selection import add_missing_classes
from yolo9000.data.spec import ModelSpec
from yolo9000.errors import InputError, format_list, warn_input
from yolo9000.files import PathLike
from yolo9000.inference.decoding import Candidates
from yolo9000.inference.selection import PostProcessor, Selection, select_per_class_detections
from yolo9000.inference.sorting.evaluation import evaluate_sorting
from yolo9000.scoring.evaluator import MIN_DETECTED_OBJECTNESS, Evaluator, evaluate_image_labels
from yolo9000.scoring.hierarchical import LabelEvaluator
from yolo9000.scoring.operating_point import THRESHOLDS
from yolo9000.scoring.protocols import DetectionTable, ReportedDetections, get_protocol
from yolo9000.scoring.results import ClassifierEvaluation, Evaluation
from yolo9000.wordtree import WordTree

AP_MIN_SCORE = 0.001  # the confidence threshold of the detections that AP ranks


class CandidateSource(Protocol):
    """The part of `Detector` that evaluation uses."""

    spec: ModelSpec
    tree: WordTree

    @property
    def unnamed(self) -> bool: ...

    def preprocess_each(self, images: Iterable[ImageSource]) -> Iterator[Letterboxed]: ...

    def predict_candidates(
        self, inputs: Iterable[Letterboxed], min_score: float
    ) -> Iterator[Candidates]: ...


def evaluate_detector(
    detector: CandidateSource,
    data: PathLike | Dataset,
    split: str | None,
    protocol: str,
    nms: float | None,
    score: float | None,
    classes: Sequence[str],
) -> Evaluation | ClassifierEvaluation:
    """See `Detector.evaluate`."""
    get_protocol(protocol)
    dataset, spec = load_labelled(data, detector.tree, repair=protocol != "coco"), detector.spec
    samples = dataset.split(split := split or dataset.get_default_evaluation_split())
    if len(samples.boxes) or not (samples.tags.kinds == IMAGE_LABEL).any():
        evaluator = _create_evaluator(detector, dataset, split, protocol, classes)
        return evaluate_boxes(detector, evaluator, nms=nms, score=score)
    dataset, tree = _filter_classes(dataset, spec.tree, classes), spec.tree
    unknown = tree.find_missing_labels(dataset.classes)
    if empty_names := list(filter(is_background_name, unknown)):
        # Telling empty photos from the others needs no class, so unknown ones are no error.
        tree = add_missing_classes(tree, unknown)
        if others := [name for name in unknown if name not in empty_names]:
            warn_input(f"The model lacks {format_list(others)}, so it never predicts them.")
    samples = dataset.in_tree(split, tree)
    samples = samples[np.unique(samples.tags.image_indices[samples.tags.kinds == IMAGE_LABEL])]
    if not samples:
        raise InputError(
            f"The {split} images have none of {format_list(classes)}. Check --classes."
        )
    if empty_nodes := sorted({*map(tree.index, empty_names)} & {*samples.find_used_labels()}):
        options = {"score": score, "nms": nms}
        return evaluate_sorting(detector, options, samples, tree, empty_nodes, split)
    postprocessor = PostProcessor(spec, score, nms)
    inputs = detector.preprocess_each(sample.image for sample in samples)
    per_image = enumerate(detector.predict_candidates(inputs, postprocessor.min_score))
    detections = ReportedDetections.concatenate(
        [_select_detections(postprocessor, *arguments) for arguments in per_image]
    )
    return evaluate_image_labels(detections, samples, tree, spec.boxed or (), split)


def measure_accuracy_curve(
    detector: CandidateSource, data: PathLike | Dataset, split: str
) -> tuple[float, ...]:
    """The accuracy of the predicted labels on a dataset's boxes, at each tree threshold."""
    evaluate_boxes(detector, evaluator := _create_evaluator(detector, data, split))
    assert evaluator.label_evaluator
    return evaluator.label_evaluator.compute_accuracy_curve()


def load_labelled(data: PathLike | Dataset, tree: WordTree, **reading: Any) -> Dataset:
    """Load a dataset with boxes, or else one with image-level labels of this tree's classes."""
    try:
        return Dataset.load(data, **reading)
    except NoBoxesError:
        with suppress(InputError):
            dataset = Dataset.load_image_labels(data)
            # `images/` is not a class directory.
            if any(name in tree or is_background_name(name) for name in dataset.classes):
                return dataset
        raise


def _filter_classes(dataset: Dataset, tree: WordTree, classes: Sequence[str]) -> Dataset:
    return dataset.select(
        classes, tree=add_missing_classes(dataset.tree or tree, classes), prune=False
    )


def _create_evaluator(
    detector: CandidateSource,
    data: PathLike | Dataset,
    split: str | None,
    protocol: str = "voc",
    classes: Sequence[str] = (),
) -> Evaluator:
    dataset, tree = Dataset.load(data, repair=protocol != "coco"), detector.tree
    if detector.unnamed and not all(name in tree for name in dataset.classes):
        if len(dataset.classes) != len(tree):
            raise InputError(
                f"The model's classes have no names to match {dataset.name}'s. Give --names."
            )
        tree = WordTree.flat(dataset.classes)
    split = split or dataset.get_default_evaluation_split()
    if not classes and detector.spec.selected and protocol != "openimages":
        classes = [tree.labels[node] for node in detector.spec.boxed or ()]
    dataset = _filter_classes(dataset, tree, classes)
    return Evaluator.from_dataset(dataset, split, tree, detector.spec.boxed, protocol)


def evaluate_boxes(
    detector: CandidateSource,
    evaluator: Evaluator,
    inputs: Iterable[Letterboxed] | None = None,
    nms: float | None = None,
    score: float | None = None,
) -> Evaluation:
    """Evaluate against ground-truth boxes, with one pass of the network over each image.

    AP is computed from per-class detections, and the other metrics from what `detect` reports.

    Args:
        inputs: The evaluator's images, if they are preprocessed already.
    """
    spec, samples = detector.spec, evaluator.samples
    max_iou = spec.nms if nms is None else nms
    lowest = float(min(THRESHOLDS[0], spec.score_thresholds.min() if score is None else score))
    postprocessor = PostProcessor(spec, lowest, nms)
    if inputs is None:
        inputs = detector.preprocess_each(sample.image for sample in samples)
    ranked, reported = [], []
    for index, candidates in enumerate(
        detector.predict_candidates(inputs, min(AP_MIN_SCORE, lowest))
    ):
        kept = select_per_class_detections(candidates, evaluator.nodes, AP_MIN_SCORE, max_iou)
        ranked.append(DetectionTable(*_to_table_columns(index, candidates, kept)))
        reported.append(_select_detections(postprocessor, index, candidates))
        evaluator.add_labels(
            samples[index], candidates.boxes, candidates.objectness, candidates.probabilities
        )
    return replace(
        evaluator.evaluate(DetectionTable.concatenate(ranked), spec.tree_threshold),
        reported=ReportedDetections.concatenate(reported),
        thresholds=spec.score_thresholds,
        score=score,
    )


def detect_on_image_labels(
    detector: CandidateSource,
    samples: Samples,
    inputs: Iterable[Letterboxed],
    label_evaluator: LabelEvaluator,
) -> tuple[ReportedDetections, float, float]:
    """Validate on images with image-level labels, before confidence thresholds are chosen.

    Returns:
        The detections at a low confidence threshold; the fraction of the labels whose object is
        found; and the fraction whose object is found and also classified correctly.
    """
    tree, postprocessor = detector.tree, PostProcessor(detector.spec, MIN_DETECTED_OBJECTNESS)
    rule = ImageLabelAssigner.from_box_labels(detector.spec.boxed or (), tree)
    reported, located, correct, total = [], 0, 0, 0
    for index, candidates in enumerate(
        detector.predict_candidates(inputs, postprocessor.min_score)
    ):
        reported.append(_select_detections(postprocessor, index, candidates))
        for label in (sample := samples[index]).image_labels:
            row, confidence = rule.choose_box(tree, sample, label, candidates)
            total += 1
            if confidence > MIN_DETECTED_OBJECTNESS:
                best = candidates.probabilities[row]
                label_evaluator.add(best[None], [label])
                located += 1
                correct += label in tree.get_root_path(int(tree.descend(best, 0)))
    return ReportedDetections.concatenate(reported), located / total, correct / total


def _select_detections(
    postprocessor: PostProcessor, image_index: int, candidates: Candidates
) -> ReportedDetections:
    candidates = candidates[candidates.objectness > postprocessor.min_score]
    kept = postprocessor(candidates)
    threshold_nodes = postprocessor.get_threshold_nodes(candidates, kept)
    return ReportedDetections(*_to_table_columns(image_index, candidates, kept), threshold_nodes)


def _to_table_columns(
    image_index: int, candidates: Candidates, kept: Selection
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    image_indices = np.full(len(kept), image_index, np.int32)
    return image_indices, candidates.boxes[kept.rows], kept.nodes, kept.scores
