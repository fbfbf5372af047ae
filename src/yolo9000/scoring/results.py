"""The results of an evaluation: on ground-truth boxes, and on image-level labels."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from yolo9000.data.sample import Samples
from yolo9000.scoring.average_precision import ClassAP, Matches, compute_coco_metrics
from yolo9000.scoring.hierarchical import HierarchicalMetrics
from yolo9000.scoring.operating_point import (
    OperatingPoint,
    ThresholdSweep,
    TreeMatcher,
    find_best_threshold,
)
from yolo9000.scoring.protocols import DetectionTable, ReportedDetections
from yolo9000.wordtree import WordTree

COARSER, OTHER, NOT_FOUND = "(coarser)", "(other)", "(not found)"
NO_DETECTION = -1

Confusion = dict[str, dict[str, int]]
"""For each ground-truth label, how often each label was predicted."""


@dataclass(frozen=True, eq=False)
class Evaluation:
    """A detector's metrics on a split. Classes without a ground-truth box in it are left out.

    AP ranks each class's detections separately. All other metrics are those of plain `detect`.

    Attributes:
        samples: The images, in the order that `matches` numbers them.
        matches: The detections that AP is computed from, matched to the ground truth.
        names: Every evaluated class, in the order that `matches` numbers them.
        labels: The name and the number of each class that the means are taken over.
        reported: What `detect` reports at a low confidence threshold, or the saved detections.
        tree: The model's tree, if it has more than one level.
        per_level: For each depth of the tree, the AP of the nodes there that the split labels.
        unboxed: The classes in `per_class` that were trained without boxes.
        score: The confidence threshold for `at_threshold`. None takes the model's thresholds, or
            `best_score` for saved detections.
        thresholds: The model's confidence threshold for each node; None for saved detections.
        image_labels: In a run that also had image-level labels, the accuracy on those.
    """

    split: str
    protocol: str
    samples: Samples = field(repr=False)
    matches: Matches = field(repr=False)
    names: Sequence[str] = field(repr=False)
    labels: dict[str, int] = field(repr=False)
    matcher: TreeMatcher = field(repr=False)
    reported: DetectionTable = field(repr=False)
    tree: WordTree | None = None
    per_level: dict[int, dict[str, float]] = field(default_factory=dict)
    unboxed: frozenset[str] = frozenset()
    hierarchical: HierarchicalMetrics | None = None
    score: float | None = None
    thresholds: np.ndarray | None = field(default=None, repr=False)
    image_labels: "ClassifierEvaluation | None" = None

    @property
    def images(self) -> int:
        """The number of images."""
        return len(self.samples)

    @property
    def per_class(self) -> dict[str, ClassAP]:
        """The `ap50`, `ap50_95`, `boxes` and highest `recall` of each labelled class."""
        return {name: self.matches.per_class[label] for name, label in self.labels.items()}

    @property
    def map50(self) -> float:
        """The mean AP at an IoU threshold of 0.5."""
        return float(np.mean([class_ap.ap50 for class_ap in self.per_class.values()]))

    @property
    def map50_95(self) -> float:
        """The mean AP over the IoU thresholds 0.5, 0.55, ..., 0.95, each by the protocol's rule."""
        return float(np.mean([class_ap.ap50_95 for class_ap in self.per_class.values()]))

    @property
    def fitness(self) -> float:
        """The mean of `map50` and `map50_95`, by which training compares detectors."""
        return (self.map50 + self.map50_95) / 2

    def map50_of(self, boxed: bool) -> float | None:
        """The mean AP of the classes that were trained with boxes, or of those trained without."""
        aps = [c.ap50 for name, c in self.per_class.items() if (name not in self.unboxed) == boxed]
        return float(np.mean(aps)) if aps else None

    @cached_property
    def interval(self) -> tuple[float, float]:
        """A 95% confidence interval on `map50`, from bootstrap resamples of the images."""
        return self.matches.compute_interval(list(self.labels.values()))

    @cached_property
    def coco(self) -> dict[str, float | None] | None:
        """COCO's twelve metrics, if the protocol is `coco`."""
        if self.protocol != "coco":
            return None
        return compute_coco_metrics(self.matches, list(self.labels.values()))

    @cached_property
    def sweep(self) -> ThresholdSweep:
        """Each class's detections and true positives at confidence thresholds of 0.01 to 0.99."""
        saved = self.thresholds is None
        matches = self.matches if saved else self.matcher.match(self.reported)
        return ThresholdSweep.from_matches(matches, list(self.labels.values()))

    @property
    def best_score(self) -> float:
        """The single confidence threshold with the highest mean F1 on this split."""
        return find_best_threshold(self.sweep.f1.sum(axis=0))

    @cached_property
    def at_threshold(self) -> OperatingPoint:
        """Precision, recall, count errors and the confusion matrix, at the confidence threshold."""
        detections = self.reported
        if self.score is None and self.thresholds is not None:
            assert isinstance(detections, ReportedDetections)
            thresholds = {name: self._get_stored_threshold(name) for name in self.labels}
            return self.matcher.compute_operating_point(
                detections.filter_by_threshold(self.thresholds), thresholds
            )
        threshold = self.best_score if self.score is None else self.score
        return self.matcher.compute_operating_point(
            detections[detections.scores > threshold], dict.fromkeys(self.labels, threshold)
        )

    def _get_stored_threshold(self, name: str) -> float | None:
        """The confidence threshold of the leaves below a class, or None if they differ."""
        assert self.thresholds is not None
        tree = self.matcher.tree
        leaves = [n for n in tree.add_descendants([tree.index(name)]) if not tree.heights[n]]
        low, high = self.thresholds[leaves].min(), self.thresholds[leaves].max()
        return float(low) if low == high else None

    def to_json(self) -> dict[str, Any]:
        """What `evaluate --json` writes."""
        point = self.at_threshold
        return {
            "protocol": self.protocol,
            "split": self.split,
            "images": self.images,
            "map50": self.map50,
            "map50_95": self.map50_95,
            "map50_interval": list(self.interval),
            "map50_with_boxes": self.map50_of(boxed=True),
            "map50_without_boxes": self.map50_of(boxed=False),
            "coco": self.coco,
            "per_class": {name: class_ap.ap50 for name, class_ap in self.per_class.items()},
            "per_class_50_95": {name: ap.ap50_95 for name, ap in self.per_class.items()},
            "details": {name: asdict(class_ap) for name, class_ap in self.per_class.items()},
            "best_score": self.best_score,
            "at_threshold": {
                "score": point.score,
                "precision": point.precision,
                "recall": point.recall,
                "per_class": {name: asdict(counts) for name, counts in point.per_class.items()},
                "confusion": point.confusion.tolist(),
                "coarser": point.coarser.tolist(),
            },
            "per_level": {
                str(depth): {"map50": float(np.mean(list(aps.values()))), "per_class": aps}
                for depth, aps in self.per_level.items()
            },
            "hierarchical": self.hierarchical and asdict(self.hierarchical),
            "image_labels": self.image_labels and self.image_labels.to_json(),
        }


class Misclassified(NamedTuple):
    """An image whose `outcome` is "wrong", "coarser" or "not found"."""

    image: str
    outcome: str
    label: str
    predicted: str


@dataclass(frozen=True)
class ClassifierEvaluation:
    """The accuracy of a classifier or a detector on the image-level labels of a split.

    Attributes:
        top1: The fraction of images whose most likely leaf is correct. An image in which a detector
            finds no object counts as wrong.
        top5: The same for any of the five most likely leaves; None for a detector.
        per_class: Each label's number of images, and its top-1 accuracy.
        confusion: For each ground-truth label, how often each label was predicted. Any class that
            the split lacks is "(other)". A detector may also predict an ancestor, "(coarser)", or
            detect nothing, "(not found)".
        empty_label: The class of the images without objects, if there is one. All metrics are then
            of the labels that `detect --summary` gives, and "(not found)" is its "uncertain".
        misclassified: The `image`, `outcome`, `label` and `predicted` label of each mistake.
    """

    split: str
    images: int
    top1: float
    top5: float | None
    per_class: dict[str, tuple[int, float]]
    hierarchical: HierarchicalMetrics | None
    confusion: Confusion = field(default_factory=dict)
    empty_label: str | None = None
    misclassified: Sequence[Misclassified] = field(default=(), repr=False)

    @property
    def of_detector(self) -> bool:
        return self.top5 is None

    def compute_empty_fractions(self) -> dict[str, float]:
        """The fraction of the images with objects that are `kept`, and of the rest `set_aside`."""
        if (empty := self.empty_label) is None:
            return {}
        rows = [row for label, row in self.confusion.items() if label != empty]
        total, lost = sum(sum(row.values()) for row in rows), sum(row.get(empty, 0) for row in rows)
        return {"kept": 1 - lost / max(total, 1), "set_aside": self.per_class[empty][1]}

    def compute_outcome_fractions(self, *labels: str) -> dict[str, float]:
        """The fractions of correct, coarser, wrong and missing predictions, for `labels` or all."""
        rows = {label: self.confusion[label] for label in labels or self.confusion}
        total = sum(sum(row.values()) for row in rows.values())
        correct = sum(row.get(label, 0) for label, row in rows.items())
        coarser, missing = (sum(r.get(k, 0) for r in rows.values()) for k in (COARSER, NOT_FOUND))
        wrong = total - correct - coarser - missing
        counts = {"correct": correct, "coarser": coarser, "wrong": wrong, "not found": missing}
        return {name: count / total for name, count in counts.items()}

    def to_json(self) -> dict[str, Any]:
        """What `evaluate --json` writes."""
        per_class = {label: top1 for label, (_, top1) in self.per_class.items()}
        fields = {key: value for key, value in asdict(self).items() if key != "misclassified"}
        return fields | {"per_class": per_class} | self.compute_empty_fractions()


def compute_confusion_matrix(
    tree: WordTree, labels: Sequence[int], predictions: Iterable[int]
) -> Confusion:
    """From the node of each image-level label, and the node predicted for it or `NO_DETECTION`."""
    classes = set(labels)

    def get_column(label: int, prediction: int) -> str:
        if prediction == NO_DETECTION:
            return NOT_FOUND
        if label in (path := tree.get_root_path(prediction)):
            return tree.labels[label]
        if prediction in tree.get_root_path(label):
            return COARSER
        return next((tree.labels[node] for node in reversed(path) if node in classes), OTHER)

    rows = defaultdict[int, Counter[str]](Counter)
    for label, prediction in zip(labels, predictions, strict=True):
        rows[label][get_column(label, int(prediction))] += 1
    return {tree.labels[label]: dict(rows[label].most_common()) for label in sorted(rows)}


def list_misclassified(
    tree: WordTree, images: Iterable[object], labels: Iterable[int], predictions: Iterable[int]
) -> list[Misclassified]:
    """From the image of each label, and the arguments of `compute_confusion_matrix`."""
    mistakes = []
    for image, label, node in zip(map(str, images), labels, map(int, predictions), strict=True):
        if node == NO_DETECTION:
            mistakes.append(Misclassified(image, "not found", tree.labels[label], ""))
        elif label not in tree.get_root_path(node):
            outcome = "coarser" if node in tree.get_root_path(label) else "wrong"
            mistakes.append(Misclassified(image, outcome, tree.labels[label], tree.labels[node]))
    return mistakes


def compute_class_accuracies(confusion: Confusion) -> dict[str, tuple[int, float]]:
    """Each label's number of images, and its accuracy."""
    totals = {label: sum(row.values()) for label, row in confusion.items()}
    return {label: (n, confusion[label].get(label, 0) / n) for label, n in totals.items()}
