"""Linear discriminant analysis of a frozen backbone's features, added to a detector as layers.

Similar classes differ along directions in which the features vary little, and gradient descent
learns those too slowly for a short run. A discriminant scales every direction by its variance, and
has a closed-form solution. Its input is each channel's mean and mean square over a box, so it can
use texture too.
"""

from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
from keras import layers

from yolo9000.data.class_means import compute_standardisation, solve_discriminant
from yolo9000.model.head import BOX_MEAN_GAIN
from yolo9000.model.layers import ConvBlock
from yolo9000.model.models import DetectionModel, copy_weights
from yolo9000.wordtree.hierarchy import Hierarchy
from yolo9000.wordtree.nodes import TOP

SHRINKAGE = 0.5  # the fraction of the mean variance that is added to every variance
MIN_VARIANCE = 1e-3  # added too; the features are standardised
# The weights of the discriminant's logits, which are overconfident, and of the trained heads'.
DISCRIMINANT_WEIGHT, HEAD_WEIGHT = 0.15, 0.5
MIN_EXAMPLES = 5  # of a class
MAX_FEATURES, MAX_CLASSES = 4096, 256  # more would slow down training or detection


@dataclass(frozen=True, eq=False)
class Discriminant:
    """For K tree nodes, the log-likelihood ratio of a box under the node and under its parent.

    Attributes:
        nodes, bias: (K,).
        kernel: (D, K). The rows are, for each feature map, its C means and then its C mean squares.
        log_counts: (K,) the log of each node's number of examples, which gives its prior.
    """

    nodes: np.ndarray
    kernel: np.ndarray
    bias: np.ndarray
    log_counts: np.ndarray

    @classmethod
    def fit(cls, tree: Hierarchy, labels: np.ndarray, vectors: np.ndarray) -> "Discriminant | None":
        """Fit to the (n,) labels and (n, D) features of boxes, for each level of the tree.

        Returns None if no two siblings have enough examples, or if the problem is too large.
        """
        counts = tree.sum_subtrees(np.bincount(labels, minlength=len(tree))[None].astype(float))[0]
        enough = np.flatnonzero(counts >= MIN_EXAMPLES)
        nodes = enough[np.bincount(tree.parents[enough] + 1)[tree.parents[enough] + 1] > 1]
        if not 0 < len(nodes) <= MAX_CLASSES or vectors.shape[1] > MAX_FEATURES:
            return None
        centre, scale = compute_standardisation(vectors)
        vectors = (vectors - centre) / scale
        products = (vectors.T @ vectors).astype(np.float64)
        distinct, sizes = np.unique(labels, return_counts=True)
        sums = np.array([vectors[labels == label].sum(axis=0) for label in distinct], np.float64)
        paths = [tree.get_root_path(label) for label in distinct.tolist()]

        def compute_mean(node: int) -> np.ndarray:
            below = [node == TOP or node in path for path in paths]
            return sums[below].sum(axis=0) / sizes[below].sum()

        kernel, bias = np.empty((len(centre), len(nodes))), np.empty(len(nodes))
        for depth in np.unique(tree.depths[nodes]).tolist():
            # Differences among a node's descendants count as within-class variance at its level.
            ancestors = np.array([path[:depth][-1] for path in paths])
            members = ancestors == np.unique(ancestors)[:, None]
            between = members @ sums / np.sqrt(members @ sizes)[:, None]
            covariance = (products - between.T @ between) / len(labels)
            level = tree.depths[nodes] == depth
            means, parent_means = (
                np.array(list(map(compute_mean, indices.tolist())))
                for indices in (nodes[level], tree.parents[nodes[level]])
            )
            kernel[:, level], bias[level] = solve_discriminant(
                covariance, means, SHRINKAGE, MIN_VARIANCE, parent_means
            )
        kernel /= scale[:, None]
        return cls(nodes, kernel, bias - centre @ kernel, np.log(counts[nodes]))

    def attach_to_model(self, model: DetectionModel) -> DetectionModel:
        """A detector that shares the model's network, and mixes its class logits with these.

        The discriminant scores every cell, and further box-mean heads average those scores over a
        box. A run that starts from the result can therefore drop those layers and keep the heads.
        """
        maps = model.network.outputs[len(model.heads) :]
        kernels = np.split(
            self.kernel, np.cumsum([2 * feature_map.shape[-1] for feature_map in maps])[:-1]
        )
        # The heads learned the class priors. Restore the part that is lost by scaling them down.
        priors = (
            (1 - HEAD_WEIGHT) / DISCRIMINANT_WEIGHT * (self.log_counts - self.log_counts.mean())
        )
        scored = [
            _compute_cell_scores(feature_map, kernel, (self.bias + priors) / len(maps))
            for feature_map, kernel in zip(maps, kernels, strict=True)
        ]
        outputs = [*model.network.outputs, *scored]
        network = keras.Model(model.network.input, outputs, name=model.network.name)
        result, tree = DetectionModel(network, model.spec, name=model.name), model.spec.head_tree

        factors = np.where(np.isin(tree.parents, tree.parents[self.nodes]), HEAD_WEIGHT, 1.0)
        pairs = zip(result.heads + result.mean_heads, model.heads + model.mean_heads, strict=False)
        for head, trained in pairs:
            head.set_weights(trained.get_weights())
            for weight in (weight for weight in head.weights if weight.name.startswith("class")):
                weight.assign((weight.numpy().T * factors).T)
        if model.edge_network:
            copy_weights(model.edge_network, result.edge_network)
        for head in result.mean_heads[len(maps) :]:
            chosen = np.arange(len(tree))[:, None] == self.nodes
            head.class_kernel.assign(chosen * DISCRIMINANT_WEIGHT / BOX_MEAN_GAIN)
        return result


def _compute_cell_scores(maps: Any, kernel: np.ndarray, bias: np.ndarray) -> Any:
    layer = ConvBlock(len(bias), 1, norm=False, activation="linear", trainable=False)
    scores = layer(layers.Concatenate()([maps, layers.Multiply()([maps, maps])]))
    layer.set_weights([kernel[None, None], bias])
    return scores
