"""Scoring wrong classes, outliers and near duplicates from unit feature vectors."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from yolo9000.arrays import subsample_evenly
from yolo9000.data.class_means import solve_discriminant
from yolo9000.scoring.average_precision import group_rows
from yolo9000.wordtree.hierarchy import sigmoid, softmax

FOLD_COUNT, SHRINKAGE, MIN_VARIANCE = 10, 2.0, 1e-6
MIN_EXAMPLES = 3  # of a class whose labels are checked
LOGIT_SCALES, CONTEXT_WEIGHTS = np.geomspace(0.02, 2, 15), np.linspace(0, 2, 5)
ERROR_RATES = np.geomspace(0.005, 0.16, 6)
MAX_CALIBRATION_ROWS = 2000
NEIGHBOUR_COUNT, MAX_REFERENCES = 3, 1000
OUTLIER_DEVIATIONS = 7  # below the usual similarity, at which the score is 0.5
OUTLIER_SLOPE, MIN_DEVIATION = 1.5, 0.02
DUPLICATE_NEIGHBOUR, DUPLICATE_RATIO = 10, 0.25
_BLOCK_ELEMENTS = 2**24
_MAD_TO_DEVIATION = 1.4826


def predict_out_of_fold(
    vectors: np.ndarray, labels: np.ndarray, image_indices: np.ndarray, class_count: int
) -> np.ndarray:
    """(n, classes) logits, each from a linear discriminant that has not seen the row's image.

    A row with a negative label is predicted, but not trained on.
    """
    folds = _assign_folds(labels, image_indices)
    fold_sums, fold_counts = np.zeros((FOLD_COUNT, class_count, vectors.shape[1])), []
    fold_products = []
    for fold in range(FOLD_COUNT):
        rows = (folds == fold) & (labels >= 0)
        examples = vectors[rows].astype(float)
        np.add.at(fold_sums[fold], labels[rows], examples)
        fold_counts.append(np.bincount(labels[rows], minlength=class_count))
        fold_products.append(examples.T @ examples)
    logits = np.empty((len(vectors), class_count), np.float32)
    for fold in range(FOLD_COUNT):
        sums, counts, products = (
            sum(parts) - parts[fold] for parts in (fold_sums, fold_counts, fold_products)
        )
        means = sums / np.maximum(counts, 1)[:, None]
        covariance = (products - means.T @ sums) / max(counts.sum(), 1)
        kernel, bias = solve_discriminant(covariance, means, SHRINKAGE, MIN_VARIANCE)
        logits[folds == fold] = vectors[folds == fold] @ kernel + np.where(counts, bias, -np.inf)
    return logits


def _assign_folds(labels: np.ndarray, image_indices: np.ndarray) -> np.ndarray:
    """(n,) folds that keep an image's rows together, and spread each class over all folds."""
    _, first_rows, inverse = np.unique(image_indices, return_index=True, return_inverse=True)
    return np.argsort(np.argsort(labels[first_rows], kind="stable"))[inverse] % FOLD_COUNT


def score_wrong_classes(
    vectors: np.ndarray, labels: np.ndarray, image_indices: np.ndarray, includes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """For each row, the probability that its label is wrong, and the likeliest other class.

    Args:
        includes: (classes, classes) true where the first class is the second or its ancestor.
    """
    is_correct, is_related = includes[labels], (includes | includes.T)[labels]
    training_labels, class_sizes = labels, np.bincount(labels, minlength=len(includes))
    context = _compute_context(labels, image_indices, len(includes))
    for _ in range(2):  # the second pass is not trained on the first one's suspects
        logits = predict_out_of_fold(vectors, training_labels, image_indices, len(includes))
        logits[is_related & ~is_correct] = -np.inf  # an ancestor is no rival
        is_checked = (class_sizes[labels] >= MIN_EXAMPLES) & (np.isfinite(logits) & is_correct).any(
            1
        )
        scores = np.zeros(len(labels))
        scores[is_checked] = _compute_error_posterior(
            logits[is_checked], context[is_checked], is_correct[is_checked]
        )
        training_labels = np.where(scores > 0.5, -1, labels)
    return scores, np.where(is_related, -np.inf, logits).argmax(axis=1)


def _compute_context(labels: np.ndarray, image_indices: np.ndarray, class_count: int) -> np.ndarray:
    """(n, classes) how much likelier each class is, given the other labels in the row's image."""
    is_labelled = labels[:, None] == np.arange(class_count)
    counts = np.zeros((image_indices.max() + 1, class_count), np.float32)
    np.add.at(counts, (image_indices, labels), 1)
    return np.log1p((counts[image_indices] - is_labelled) / (is_labelled.mean(axis=0) + 1e-9))


def _compute_error_posterior(
    logits: np.ndarray, context: np.ndarray, is_correct: np.ndarray
) -> np.ndarray:
    """Bayes' rule, if a fraction of the labels were replaced by other classes at random.

    That fraction and the weights of `logits` and `context` are those under which the labels are
    most likely. They are found by coordinate ascent.
    """

    def compute_likelihoods(rows: Any, scale: float, weight: float, rate: float) -> np.ndarray:
        probabilities = softmax(logits[rows].astype(float) * scale + context[rows] * weight)
        masks = is_correct[rows], ~is_correct[rows]
        correct, wrong = (probabilities.sum(axis=1, where=mask) for mask in masks)
        return np.array([correct * (1 - rate), wrong * rate / max(logits.shape[1] - 1, 1)])

    sample = subsample_evenly(np.arange(len(logits)), MAX_CALIBRATION_ROWS)
    grids = LOGIT_SCALES, CONTEXT_WEIGHTS, ERROR_RATES
    best = [grid[len(grid) // 2] for grid in grids]
    for index in [0, 1, 2] * 3:
        best = max(
            ([*best[:index], value, *best[index + 1 :]] for value in grids[index]),
            key=lambda values: np.log(compute_likelihoods(sample, *values).sum(axis=0)).sum(),
        )
    correct, wrong = compute_likelihoods(slice(None), *best)
    return np.asarray(wrong / (correct + wrong))


def score_outliers(vectors: np.ndarray, classes: np.ndarray, includes: np.ndarray) -> np.ndarray:
    """(n,) near 1 for a row that is unusually far from the rest of its class and its subclasses."""
    residuals = np.full(len(vectors), np.nan)
    for label, rows in enumerate(group_rows(classes, len(includes))):
        if len(rows) > NEIGHBOUR_COUNT + 1:
            references = subsample_evenly(np.flatnonzero(includes[label][classes]), MAX_REFERENCES)
            blocks = compute_similarities(vectors, rows, references)
            nearest = np.concatenate(
                [np.sort(block)[:, -NEIGHBOUR_COUNT:].mean(1) for block in blocks]
            )
            residuals[rows] = np.median(nearest) - nearest
    known = residuals[~np.isnan(residuals)]
    deviation = _MAD_TO_DEVIATION * np.median(abs(known)) if len(known) else 0
    deviations = np.nan_to_num(residuals) / max(deviation, MIN_DEVIATION)
    return sigmoid(OUTLIER_SLOPE * (deviations - OUTLIER_DEVIATIONS))


def score_duplicates(vectors: np.ndarray, splits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each image, the score and the row of the most similar image in an earlier split.

    How similar two different images are depends on the dataset. So the distance is compared with
    that to a farther neighbour, as in Lowe's ratio test.
    """
    ratios, matches = np.ones(len(vectors)), np.zeros(len(vectors), int)
    for split in np.unique(splits)[1:]:
        rows, references = np.flatnonzero(splits == split), np.flatnonzero(splits < split)
        rank, start = min(DUPLICATE_NEIGHBOUR, len(references)) - 1, 0
        for block in compute_similarities(vectors, rows, references):
            distances = np.partition(np.maximum(1 - block, 0), [0, rank])
            block_rows, start = rows[start : start + len(block)], start + len(block)
            ratios[block_rows] = distances[:, 0] / (distances[:, rank] + 1e-3)
            matches[block_rows] = references[block.argmax(axis=1)]
    return 1 / (1 + (ratios / DUPLICATE_RATIO) ** 8), matches


def compute_similarities(
    vectors: np.ndarray, rows: np.ndarray, references: np.ndarray
) -> Iterator[np.ndarray]:
    """(rows, references) cosines in blocks of rows. That of a row with itself is -1."""
    columns = vectors[references].T
    for block in np.array_split(rows, len(rows) * len(references) // _BLOCK_ELEMENTS + 1):
        yield np.where(block[:, None] == references, -1, vectors[block] @ columns)
