"""The class means of a frozen network's features, their shared covariance, and discriminants.

Only sums are stored, so a class can be added later without any of the earlier images.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from yolo9000.arrays import Table, decode_array, encode_array


@dataclass(frozen=True, eq=False)
class ClassSums(Table):
    """The sums over the examples of each of K classes.

    Attributes:
        nodes: (K,) the class's node in the tree. Negative ones are kinds of background.
        counts, sums: The (K,) number of examples, and the (K, D) sum of their unit feature vectors.
        objectness: (K,) the sum of their objectness.
        added: (K,) whether it was added after the heads were trained, so only its mean detects it.
        seen_as: (K,) the node that the heads predict for its objects, or -1.
    """

    nodes: np.ndarray
    counts: np.ndarray
    sums: np.ndarray
    objectness: np.ndarray
    added: np.ndarray
    seen_as: np.ndarray

    def find_added_nodes(self) -> list[int]:
        return list(self.nodes[self.added & (self.nodes >= 0)].tolist())


@dataclass(frozen=True, eq=False)
class ClassMeans:
    """The statistics from which added classes are recognised.

    Attributes:
        channels: For each feature map that is averaged over a box, the range of channels to use.
        products: (D, D) the sum of the outer products of all examples.
    """

    channels: tuple[tuple[int, int], ...]
    classes: ClassSums
    products: np.ndarray

    @classmethod
    def create_empty(
        cls, channels: tuple[tuple[int, int], ...], crop_width: int = 0
    ) -> "ClassMeans":
        """`crop_width` is the number of features that a crop network adds to each vector."""
        width, none = sum(end - start for start, end in channels) + crop_width, np.empty(0, np.intp)
        classes = ClassSums(none, none, np.empty((0, width)), none * 1.0, none.astype(bool), none)
        return cls(channels, classes, np.zeros((width, width)))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ClassMeans) and self.to_config() == other.to_config()

    def add_examples(
        self,
        nodes: np.ndarray,
        vectors: np.ndarray,
        objectness: np.ndarray,
        seen_as: np.ndarray | int = -1,
        added: np.ndarray | bool = False,
    ) -> "ClassMeans":
        """A copy that includes (n,) labels and their (n, D) vectors."""
        added, seen_as = (np.broadcast_to(column, len(nodes)) for column in (added, seen_as))
        new = ClassSums(nodes, np.ones(len(nodes), int), vectors, objectness, added, seen_as)
        rows = ClassSums.concatenate([self.classes, new])
        rows = rows[np.argsort(rows.nodes, kind="stable")]
        distinct, starts = np.unique(rows.nodes, return_index=True)
        sums = (
            np.add.reduceat(column, starts) for column in (rows.counts, rows.sums, rows.objectness)
        )
        flags = (np.maximum.reduceat(column, starts) for column in (rows.added, rows.seen_as))
        classes = ClassSums(distinct, *sums, *flags)
        return replace(self, classes=classes, products=self.products + vectors.T @ vectors)

    def to_config(self) -> dict[str, Any]:
        columns = {
            name: column.tolist() for name, column in vars(self.classes).items() if name != "sums"
        }
        return {
            "channels": list(map(list, self.channels)),
            "classes": columns,
            "sums": encode_array(self.classes.sums),
            "products": encode_array(self.products[np.triu_indices_from(self.products)]),
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "ClassMeans":
        channels = tuple(map(tuple, config["channels"]))
        crop_width = config["sums"]["shape"][1] - sum(end - start for start, end in channels)
        means = cls.create_empty(channels, crop_width)
        upper = np.triu_indices_from(means.products)
        means.products[upper] = means.products.T[upper] = decode_array(config["products"])
        columns = {
            name: np.array(column, getattr(means.classes, name).dtype)
            for name, column in config["classes"].items()
        }
        return replace(means, classes=ClassSums(sums=decode_array(config["sums"]), **columns))


def compute_standardisation(vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The (D,) offsets and divisors that standardise (n, D) features."""
    scale = vectors.std(axis=0)
    return vectors.mean(axis=0), scale + (0.01 * scale.mean() + 1e-12)  # a channel may be constant


def solve_discriminant(
    covariance: np.ndarray,
    means: np.ndarray,
    shrinkage: float,
    min_variance: float = 0.0,
    baselines: np.ndarray | float = 0.0,
) -> tuple[np.ndarray, np.ndarray]:
    """Linear discriminant analysis of (K, D) class means with a shared (D, D) covariance.

    Every variance is first raised by `shrinkage` times their mean, and by `min_variance`. Returns
    the (D, K) kernel and the (K,) bias of the log-likelihood ratio between a Gaussian at each mean
    and one at its row of `baselines`.
    """
    width = len(covariance)
    shrunk = covariance + (shrinkage * np.trace(covariance) / width + min_variance) * np.eye(width)
    kernel = np.linalg.solve(shrunk, (means - baselines).T)
    return kernel, -0.5 * np.sum((means + baselines).T * kernel, axis=0)
