"""Evaluating a detector's output on one split: against boxes, or against image-level labels."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from yolo9000.boxes import iou
from yolo9000.data.checking import DefectLog, read_sizes
from yolo9000.data.dataset import Dataset
from yolo9000.data.sample import Sample, Samples
from yolo9000.errors import InputError
from yolo9000.scoring.average_precision import Matches, group_rows
from yolo9000.scoring.ground_truth import GroundTruth, Relations
from yolo9000.scoring.hierarchical import LabelEvaluator
from yolo9000.scoring.operating_point import TreeMatcher
from yolo9000.scoring.protocols import (
    IOU_THRESHOLD,
    DetectionTable,
    ReportedDetections,
    get_protocol,
)
from yolo9000.scoring.results import (
    NO_DETECTION,
    ClassifierEvaluation,
    Evaluation,
    compute_class_accuracies,
    compute_confusion_matrix,
    list_misclassified,
)
from yolo9000.wordtree import WordTree

MIN_DETECTED_OBJECTNESS = 0.1
"""The objectness above which an object counts as found, so that its label is evaluated."""


@dataclass(frozen=True)
class Evaluator:
    """Evaluates a detector against the ground-truth boxes of a split.

    Give each image's candidates to `add_labels`, and then all detections of `nodes` to `evaluate`.

    Attributes:
        nodes: The evaluated classes: the split's labels, and the ancestors that it labels in full.
        labels: Those of the nodes that the means are taken over.
        relations: Between the samples' labels and `nodes`.
        boxed: The nodes that were trained with boxes, or None if that is unknown.
        label_evaluator: Gathers the hierarchical metrics. None if the labels are not nodes.
    """

    split: str
    protocol: str
    samples: Samples
    tree: WordTree
    nodes: list[int]
    labels: list[int]
    relations: Relations
    boxed: Sequence[int] | None
    label_evaluator: LabelEvaluator | None

    @classmethod
    def from_dataset(
        cls,
        dataset: Dataset,
        split: str,
        tree: WordTree,
        boxed: Sequence[int] | None,
        protocol: str,
    ) -> "Evaluator":
        """For a dataset's split, whose classes are looked up in the model's tree."""
        get_protocol(protocol)
        if protocol != "openimages" or not dataset.class_graph:
            samples = _prepare_samples(dataset.in_tree(split, tree))
            return cls.from_samples(samples, split, tree, boxed, protocol)
        # This protocol uses the dataset's own hierarchy, in which a class may have several parents.
        samples, ancestors = _prepare_samples(dataset.split(split)), dataset.class_graph.ancestors
        used = {dataset.classes[label] for label in samples.find_used_labels()}
        used = used.union(*(ancestors.get(name, ()) for name in used))
        names = {node: name for name in sorted(used) if (node := tree.find(name)) is not None}
        relations = Relations.from_labels(
            dataset.classes, list(names.values()), lambda name: ancestors.get(name, ())
        )
        return cls(split, protocol, samples, tree, list(names), list(names), relations, boxed, None)

    @classmethod
    def from_samples(
        cls,
        samples: Samples,
        split: str,
        tree: WordTree,
        boxed: Sequence[int] | None,
        protocol: str = "voc",
    ) -> "Evaluator":
        """For samples that are already labelled with the tree's nodes."""
        labels = samples.find_used_labels()
        ancestors = tree.add_ancestors(labels)
        # "Blood cell" cannot be evaluated on a dataset with boxes on white cells but not red ones.
        unlabelled = set(boxed or ()) - ancestors - tree.add_descendants(labels)
        nodes = sorted({*labels, *(ancestors - tree.add_ancestors(unlabelled))})
        labels = nodes if protocol == "openimages" else labels
        relations = Relations.from_tree(nodes, tree)
        return cls(
            split, protocol, samples, tree, nodes, labels, relations, boxed, LabelEvaluator(tree)
        )

    def add_labels(
        self, sample: Sample, boxes: np.ndarray, objectness: np.ndarray, probabilities: np.ndarray
    ) -> None:
        """Add an image's n candidates, before NMS, to the hierarchical metrics.

        They have (n, 4) boxes, (n,) objectness and (n, len(tree)) probabilities. Each ground-truth
        box is compared with the candidate of highest objectness that reaches the IoU threshold.
        """
        likely = np.flatnonzero(objectness > MIN_DETECTED_OBJECTNESS)
        if self.label_evaluator and len(likely):
            overlapping = iou(sample.boxes[:, None], boxes[likely]) >= IOU_THRESHOLD
            is_detected = overlapping.any(axis=1) & ~sample.difficult & (sample.labels >= 0)
            rows = likely[(overlapping * objectness[likely]).argmax(axis=1)[is_detected]]
            self.label_evaluator.add(probabilities[rows], sample.labels[is_detected].tolist())

    def evaluate(self, detections: DetectionTable, tree_threshold: float) -> Evaluation:
        """The metrics of detections whose labels are all among `nodes`."""
        tree, protocol = self.tree, get_protocol(self.protocol)
        ground_truth = GroundTruth.from_samples(
            self.samples, self.relations, len(self.nodes), self.protocol == "openimages"
        )
        class_of = np.zeros(len(tree), np.int32)
        class_of[self.nodes] = range(len(self.nodes))
        renumbered = replace(detections, labels=class_of[detections.labels])
        matches = Matches(renumbered, ground_truth, protocol)
        present = [node for node in self.labels if class_of[node] in matches.per_class]
        if not present:
            raise InputError(f"The {self.split} images have no ground-truth boxes to evaluate on.")
        boxed = tree.add_ancestors(self.labels if self.boxed is None else self.boxed)
        labels = {tree.labels[node]: int(class_of[node]) for node in present}
        relations = Relations.from_tree(self.nodes, tree)
        evaluation = Evaluation(
            self.split,
            self.protocol,
            self.samples,
            matches,
            names=[tree.labels[node] for node in self.nodes],
            labels=labels,
            matcher=TreeMatcher(ground_truth, protocol, tree, relations, labels),
            reported=detections,
            unboxed=frozenset(tree.labels[node] for node in present if node not in boxed),
        )
        if tree.depths.max() == 1:
            return evaluation
        per_level: dict[int, dict[str, float]] = {}
        for node in sorted(self.nodes, key=tree.depths.__getitem__):
            if result := matches.per_class.get(class_of[node]):
                per_level.setdefault(int(tree.depths[node]), {})[tree.labels[node]] = result.ap50
        hierarchical = (
            self.label_evaluator.compute_metrics(tree_threshold) if self.label_evaluator else None
        )
        return replace(evaluation, tree=tree, per_level=per_level, hierarchical=hierarchical)


def _prepare_samples(samples: Samples) -> Samples:
    """The samples with their boxes in pixels, sorted by id: COCO breaks ties in that order."""
    ids = samples.images.ids
    if all(isinstance(image_id, int) for image_id in ids):
        samples = samples[np.argsort(ids.astype(float), kind="stable")]
    return read_sizes(samples, DefectLog())


def evaluate_image_labels(
    detections: ReportedDetections,
    samples: Samples,
    tree: WordTree,
    boxed: Sequence[int],
    split: str,
) -> ClassifierEvaluation:
    """A detector's accuracy on images with image-level labels, from what it reports on them."""
    labels, rows = zip(*match_image_labels(detections, samples, tree, boxed), strict=True)
    as_reported, at_leaves = (
        compute_confusion_matrix(tree, labels, np.append(nodes, NO_DETECTION)[list(rows)])
        for nodes in (detections.labels, detections.leaves)
    )
    top1 = sum(row.get(label, 0) for label, row in at_leaves.items()) / len(labels)
    per_class = compute_class_accuracies(at_leaves)
    predictions = np.append(detections.labels, NO_DETECTION)[list(rows)]
    mistakes = list_misclassified(tree, samples.list_image_label_paths(), labels, predictions)
    return ClassifierEvaluation(
        split, len(samples), top1, None, per_class, None, as_reported, misclassified=mistakes
    )


def match_image_labels(
    detections: ReportedDetections, samples: Samples, tree: WordTree, boxed: Sequence[int]
) -> Iterator[tuple[int, int]]:
    """Each image-level label, with the row of the detection it is compared to, or `NO_DETECTION`.

    That is the image's most confident detection in the branches of the tree that the dataset is
    about, so a label for a white cell's subtype is never compared to a red cell. A detection that
    is correct for another of the image's labels is skipped.
    """
    branches = _find_boxed_ancestors(tree, samples.find_used_labels(), set(boxed))
    eligible = np.isin(detections.leaves, list(tree.add_descendants(branches)))
    image_rows = group_rows(detections.image_indices, len(samples))
    for sample, rows in zip(samples, image_rows, strict=True):
        for label in sample.image_labels:
            other_labels = set(sample.image_labels) - set(tree.get_root_path(label))
            available = (
                row
                for row in rows[eligible[rows]].tolist()
                if label in (path := tree.get_root_path(detections.leaves[row]))
                or other_labels.isdisjoint(path)
            )
            yield label, next(available, NO_DETECTION)


def _find_boxed_ancestors(tree: WordTree, labels: list[int], boxed: set[int]) -> Iterator[int]:
    """For each label, the deepest node on its path that was trained with boxes.

    If there is none, it is the highest node on that path with no boxed class below it.
    """
    above_boxes = tree.add_ancestors(boxed)
    for path in map(tree.get_root_path, labels):
        with_boxes = [node for node in reversed(path) if node in boxed]
        yield (with_boxes or [node for node in path if node not in above_boxes] or [path[-1]])[0]
