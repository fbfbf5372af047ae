"""Evaluating the labels that sorting gives, on image-level labels that include an empty class."""

from collections.abc import Mapping, Sequence
from typing import Any

from yolo9000.data.sample import Samples
from yolo9000.errors import InputError
from yolo9000.inference.sorting.labelling import PhotoLabeller
from yolo9000.inference.sorting.photos import EMPTY, Photo
from yolo9000.scoring.results import (
    NO_DETECTION,
    ClassifierEvaluation,
    compute_class_accuracies,
    compute_confusion_matrix,
    list_misclassified,
)
from yolo9000.wordtree import WordTree


def evaluate_sorting(
    detector: Any,
    options: Mapping[str, Any],
    samples: Samples,
    tree: WordTree,
    empty_nodes: Sequence[int],
    split: str,
) -> ClassifierEvaluation:
    """An uncertain photo counts as not found, and all `empty_nodes` count as the first.

    Directories are no evidence of a camera here, since they give away the labels.
    """

    def get_prediction(photo: Photo) -> int:
        if photo.path:
            return tree.index(photo.path[-1])
        return empty_nodes[0] if photo.label == EMPTY else NO_DETECTION

    with PhotoLabeller(detector, use_directories=False) as labeller:
        images = (sample.image for sample in samples)
        for result in detector.stream(images, weak_score=labeller.rule.empty_score, **options):
            if result.error:
                raise InputError(result.error)
            labeller.add(result)
        pairs = [
            (empty_nodes[0] if label in empty_nodes else label, get_prediction(photo))
            for sample, photo in zip(samples, labeller.label_photos(), strict=True)
            for label in sample.image_labels
        ]
    labels, predictions = zip(*pairs, strict=True)
    confusion = compute_confusion_matrix(tree, labels, predictions)
    top1 = sum(row.get(label, 0) for label, row in confusion.items()) / len(labels)
    per_class = compute_class_accuracies(confusion)
    return ClassifierEvaluation(
        *(split, len(samples), top1, None, per_class, None, confusion),
        empty_label=tree.labels[empty_nodes[0]],
        misclassified=list_misclassified(
            tree, samples.list_image_label_paths(), labels, predictions
        ),
    )
