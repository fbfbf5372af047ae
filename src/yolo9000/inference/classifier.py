"""The `Classifier`, which predicts labels for whole images."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from yolo9000.data.images import ImageSource, Letterboxed, as_series
from yolo9000.data.sample import Samples
from yolo9000.data.spec import DEFAULT_TREE_THRESHOLD
from yolo9000.errors import InputError, check_counts
from yolo9000.files import PathLike
from yolo9000.inference.predictor import Predictor, Stages
from yolo9000.scoring.hierarchical import LabelEvaluator
from yolo9000.scoring.results import (
    ClassifierEvaluation,
    compute_class_accuracies,
    compute_confusion_matrix,
    list_misclassified,
)

if TYPE_CHECKING:
    from yolo9000.data.dataset import Dataset


@dataclass(frozen=True)
class Prediction:
    """One of an image's likeliest classes.

    Attributes:
        label: A leaf of the tree.
        score: Its probability.
        path: (label, probability) for each step from the top of the tree down to it.
    """

    label: str
    score: float
    path: list[tuple[str, float]]


class Classifier(Predictor):
    """A trained classification model, with its preprocessing and postprocessing."""

    def classify(self, image: ImageSource, *, top: int = 5) -> list[Prediction]:
        """The `top` likeliest leaves for a path, a PIL image or an RGB array, best first."""
        check_counts(top=top)
        (logits,) = self.run_engine(self.preprocess(image))
        return self._build_predictions(self.tree.probabilities(logits), top)

    def classify_each(
        self, images: Iterable[ImageSource], *, top: int = 5
    ) -> Iterator[list[Prediction]]:
        """`classify` for many images, with prefetching and batching. Results come in order."""
        return (predictions for _, predictions in self._create_stages(top).run(as_series(images)))

    def classify_with_errors(
        self, images: Iterable[ImageSource], *, top: int = 5
    ) -> Iterator[list[Prediction] | InputError]:
        """`classify_each`, but an unreadable image gives its error instead of raising it."""
        results = self._create_stages(top).run_with_errors(enumerate(as_series(images)))
        return (result for *_, result in results)

    def _create_stages(self, top: int) -> Stages:
        check_counts(top=top)
        return Stages(
            self.preprocess,
            lambda inputs: (
                self._build_predictions(row, top) for row in self.predict_probabilities(inputs)
            ),
        )

    def predict_probabilities(self, inputs: Iterable[Letterboxed]) -> Iterator[np.ndarray]:
        """For each preprocessed image, the (nodes,) probability of every node of the tree."""
        batches = self.run_in_batches(inputs)
        return (self.tree.probabilities(logits) for _, outputs in batches for (logits,) in outputs)

    def _build_predictions(self, probabilities: np.ndarray, top: int) -> list[Prediction]:
        leaves = self._get_top_leaves(probabilities, top)
        paths = [self.tree.get_scored_path(leaf, probabilities) for leaf in leaves]
        return [Prediction(*path[-1], path) for path in paths]

    def _get_top_leaves(self, probabilities: np.ndarray, count: int) -> list[int]:
        leaves = np.flatnonzero(self.tree.heights[:-1] == 0)
        return list(leaves[np.argsort(-probabilities[leaves], kind="stable")[:count]])

    def evaluate(
        self, data: "PathLike | Dataset", split: str | None = None
    ) -> ClassifierEvaluation:
        """Top-1 and top-5 accuracy. A leaf is correct at or below a ground-truth label."""
        from yolo9000.data.dataset import Dataset

        dataset = Dataset.load_image_labels(data)
        split = split or dataset.get_default_evaluation_split()
        samples = dataset.in_tree(split, self.tree)
        return self.evaluate_samples(samples, self.preprocess_each(s.image for s in samples), split)

    def evaluate_samples(
        self, samples: Samples, inputs: Iterable[Letterboxed], split: str
    ) -> ClassifierEvaluation:
        """`evaluate` for samples that are labelled with nodes, and their preprocessed images."""
        tree, label_evaluator = self.tree, LabelEvaluator(self.tree)
        top1, top5, labels, predicted = [], [], list[int](), []
        for sample, row in zip(samples, self.predict_probabilities(inputs), strict=True):
            leaves, ground_truth = self._get_top_leaves(row, 5), sample.image_labels
            correct = [
                not set(tree.get_root_path(leaf)).isdisjoint(ground_truth) for leaf in leaves
            ]
            top1.append(correct[0])
            top5.append(any(correct))
            labels += ground_truth
            predicted += [label if correct[0] else leaves[0] for label in ground_truth]
            label_evaluator.add(row[None], [max(ground_truth, key=row.__getitem__)])
        confusion = compute_confusion_matrix(tree, labels, predicted)
        is_flat = tree.depths.max() == 1
        hierarchical = None if is_flat else label_evaluator.compute_metrics(DEFAULT_TREE_THRESHOLD)
        metrics = float(np.mean(top1)), float(np.mean(top5)), compute_class_accuracies(confusion)
        mistakes = list_misclassified(tree, samples.list_image_label_paths(), labels, predicted)
        return ClassifierEvaluation(
            split, len(samples), *metrics, hierarchical, confusion, misclassified=mistakes
        )
