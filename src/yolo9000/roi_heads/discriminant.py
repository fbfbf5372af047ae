"""Classifying unit feature vectors by the stored class means and their shared covariance."""

import numpy as np

from yolo9000.data.class_means import ClassMeans, solve_discriminant
from yolo9000.data.head_configs import PrototypeDiscriminant
from yolo9000.wordtree.hierarchy import softmax


class PrototypeClassifier:
    """A linear discriminant over K classes, which rejects vectors that resemble none of them.

    Attributes:
        centres: (K, D) the classes' means.
        pair_similarities: (K,) the mean cosine similarity of two examples of each.
    """

    def __init__(self, means: ClassMeans, config: PrototypeDiscriminant) -> None:
        self._config = config
        counts, sums = means.classes.counts, means.classes.sums.astype(np.float64)
        centres, width, prior = sums / counts[:, None], len(means.products), config.prior_similarity
        # One typical example's scatter is added, or it would be zero if each class had one image.
        scatter = means.products - sums.T @ centres + np.eye(width) * (1 - prior) / width
        degrees_of_freedom = counts.sum() - len(counts) + 1
        uncertainty = np.clip(config.few_examples / degrees_of_freedom, config.min_uncertainty, 1)
        weights = solve_discriminant(
            scatter / degrees_of_freedom, centres, config.shrinkage * uncertainty
        )
        temperature = np.clip(config.temperature * np.mean(1 / counts), *config.temperature_range)
        self._kernel, self._bias = ((array / temperature).astype(np.float32) for array in weights)

        # The mean similarity of two examples of a class, shrunk toward that of all classes.
        pair_counts, pair_sums = counts * (counts - 1), np.square(sums).sum(axis=1) - counts
        overall = (pair_sums.sum() + 2 * prior) / (pair_counts.sum() + 2)
        self.pair_similarities = np.maximum((pair_sums + 6 * overall) / (pair_counts + 6), 0.05)
        self.centres = centres

    def compute_probabilities(
        self, vectors: np.ndarray, similarities: np.ndarray, included: np.ndarray
    ) -> np.ndarray:
        """(n, K) for (n, D) vectors. The row of a vector that resembles no class sums to about 0.

        Args:
            similarities: (n, K) about 1 for an object of a class, and 0 for no resemblance.
            included: (K,) false for the classes to leave out.
        """
        shortfall = self._config.known_threshold - similarities
        log_known = -np.logaddexp(0, shortfall / self._config.known_softness)
        logits = np.where(included, vectors @ self._kernel + self._bias + log_known, -np.inf)
        return np.exp(log_known) * softmax(logits)
