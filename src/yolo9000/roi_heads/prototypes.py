"""Added classes: each is the mean of its examples' features, and claims the boxes like them."""

from itertools import accumulate, pairwise

import numpy as np

from yolo9000.boxes import Array, compute_box_areas, compute_ioa
from yolo9000.data.head_configs import CropClassification, Format2Prototypes, PrototypeMatching
from yolo9000.data.spec import ModelSpec
from yolo9000.roi_heads import pooling
from yolo9000.roi_heads.base import ImageContext, Proposals, RoiHead
from yolo9000.roi_heads.crop_classifier import CroppedProposals
from yolo9000.roi_heads.discriminant import PrototypeClassifier


def compute_box_vectors(spec: ModelSpec, proposals: Proposals, context: ImageContext) -> Array:
    """(n, D) unit vectors like those of the spec's `means`, or 0 for a box that needs a crop."""
    assert spec.means
    if spec.means.channels:
        maps = [context.outputs[name] for name in spec.pooled_maps]
        return pooling.pool_box_vectors(spec.means.channels, maps, proposals.boxes)
    head = spec.find_roi_head(CropClassification)
    assert head and isinstance(proposals, CroppedProposals)
    ranges = pairwise(accumulate(head.feature_widths, initial=0))
    parts = [pooling.normalise_rows(proposals.features[:, start:end]) for start, end in ranges]
    return np.concatenate(parts, axis=1) / np.float32(np.sqrt(len(parts)))


def normalise_by_image_maximum(
    values: Array,
    objectness: Array,
    rival_objectness: tuple[float, float],
    min_divisor: float = 1e-9,
) -> Array:
    """(n, K) values over the highest among the image's confident boxes, at most 1.

    Pooled features see beyond a box, so evidence for a bird would also go to its perch.
    """
    low, high = rival_objectness
    confidence = np.clip((objectness[:, None] - low) / (high - low), 0, 1)
    best = (values * confidence).max(axis=0, keepdims=True)
    return np.minimum(values / np.maximum(best, min_divisor), 1)


def find_unfamiliar_nodes(spec: ModelSpec, nodes: np.ndarray) -> np.ndarray:
    """(n,) true for the nodes that are not under any class of the heads."""
    return ~np.isin(nodes, list(spec.tree.add_descendants(spec.head_nodes or ()))) & (nodes >= 0)


class PrototypeHeadBase(RoiHead):
    """The discriminant, and the higher objectness of classes that the detector hardly finds."""

    def __init__(self, config: PrototypeMatching | Format2Prototypes, spec: ModelSpec) -> None:
        super().__init__(config, spec)
        assert spec.means
        self._channels, self.classes = spec.means.channels, spec.means.classes
        self.classifier = PrototypeClassifier(spec.means, config.discriminant)
        classes, is_object = self.classes, self.classes.nodes >= 0
        gains = config.target_objectness * classes.counts / np.maximum(classes.objectness, 1e-6)
        gains = np.where(classes.added, gains.clip(1, config.max_gain), 1) * is_object
        self.gains = gains.astype(np.float32)
        self._is_unfamiliar = find_unfamiliar_nodes(spec, classes.nodes)

    def get_min_objectness(self, min_score: float) -> float:
        floor = min_score / max(float(self.gains.max()), 1)
        return min(floor, self.config.rival_objectness[0]) if self._channels else floor

    def raise_objectness(
        self, proposals: Proposals, context: ImageContext, fractions: Array
    ) -> Array:
        """(n,) from each box's (n, K) fraction of each class. A background has a gain of 0."""
        config, gains, objectness = self.config, self.gains, proposals.objectness
        if self._channels and self._is_unfamiliar.any():
            maps = context.outputs[self.spec.pooled_maps[0]]
            contrast = pooling.compute_feature_contrast(self._channels[0], maps, proposals.boxes)
            factor = np.clip(contrast / config.full_contrast, 1 / config.max_gain, 1)[:, None]
            gains = gains * (1 + self._is_unfamiliar * (factor - 1))
        gain = 1 + (fractions * (gains - 1)).sum(axis=1)
        return np.minimum(objectness * gain / (1 + objectness * (gain - 1) / 2), 1)


class PrototypeHead(PrototypeHeadBase):
    """Mixes the added classes into a box's probabilities, each with its fraction.

    A fraction goes to its class and to that class's ancestors. Subclasses that the model knew keep
    their probability, and only the unrelated classes lose theirs.
    """

    config: PrototypeMatching

    def __init__(self, config: PrototypeMatching, spec: ModelSpec) -> None:
        super().__init__(config, spec)
        classes, tree, classifier = self.classes, spec.tree, self.classifier
        self._columns = np.flatnonzero(classes.nodes >= 0)
        self._nodes = classes.nodes[self._columns]
        # The mean of "bird" would draw birds from their species, so it competes only if added.
        ancestors = tree.add_ancestors(tree.parents[self._nodes].tolist())
        self._is_rival = classes.added | ~np.isin(classes.nodes, list(ancestors))
        crop_head = spec.find_roi_head(CropClassification)
        crop_nodes = tree.add_ancestors(crop_head.row_nodes) - ancestors if crop_head else ()
        self._has_prior = np.isin(classes.nodes, [n for n in crop_nodes if n >= 0]).astype(
            np.float32
        )
        # For each node, the column of the nearest added class above it, if it has one.
        self._ancestor_columns = np.full(len(tree), -1)
        for column, node in zip(self._columns.tolist(), self._nodes.tolist(), strict=True):
            descendants = list(tree.add_descendants(tree.get_child_indices(node)))
            if classes.added[column]:
                self._ancestor_columns[descendants] = column

        origin = classifier.centres[self._columns].sum(axis=0)
        origin /= len(self._nodes) + config.centring_classes
        offsets = origin @ origin - 2 * classifier.centres @ origin
        pair_products = np.maximum(classifier.pair_similarities + offsets, 0.02)
        squares = np.maximum(1 + offsets, pair_products)
        centre_squares = pair_products + (squares - pair_products) / classes.counts
        typical = pair_products / np.sqrt(squares * centre_squares)
        directions = pooling.normalise_rows(classifier.centres - origin)
        self._origin = origin.astype(np.float32)
        self._similarity_kernel = (directions.T / typical).astype(np.float32)

    def compute_similarities(self, vectors: Array) -> Array:
        """(n, K) cosine similarities to the classes, relative to that of a typical new example."""
        return pooling.normalise_rows(vectors - self._origin) @ self._similarity_kernel

    def classify_vectors(self, vectors: Array, similarities: Array = None) -> Array:
        """(n, K) the probability of each class. It is low for all if a vector resembles none."""
        if similarities is None:
            similarities = self.compute_similarities(vectors)
        return self.classifier.compute_probabilities(vectors, similarities, self._is_rival)

    def compute_fractions(
        self, vectors: Array, probabilities: Array, similarities: Array = None
    ) -> Array:
        """(n, K) from each box's vector and its (n, nodes) probabilities before this head."""
        classes, fractions = self.classes, self.classify_vectors(vectors, similarities)
        if self._has_prior.sum() > 1:
            fractions = self._apply_priors(fractions, probabilities[:, classes.nodes.clip(0)])
        support = np.minimum(probabilities[:, classes.seen_as] / self.config.parent_saturation, 1)
        has_vector = np.linalg.norm(vectors, axis=1, keepdims=True) > 0.5
        return fractions * classes.added * np.where(classes.seen_as < 0, 1, support) * has_vector

    def _apply_priors(self, fractions: Array, priors: Array) -> Array:
        """Redistribute the fractions of the classes that the crop classifier knows, by its priors.

        A mean of a few photos also describes their site, so alone it does poorly at another one.
        """
        config, shared = self.config, fractions * self._has_prior
        total = shared.sum(axis=1, keepdims=True)
        weights = shared + config.prior_floor * total * self._has_prior
        weights = weights * (1 + priors / config.prior_offset) ** config.prior_exponent
        return fractions - shared + total * weights / (weights.sum(axis=1, keepdims=True) + 1e-4)

    def mix_probabilities(self, probabilities: Array, fractions: Array) -> Array:
        added = np.zeros_like(probabilities)
        added[:, self._nodes] = fractions[:, self._columns]
        kept = np.maximum(1 - fractions[:, self._columns].sum(axis=1, keepdims=True), 0)
        if (has_ancestor := self._ancestor_columns >= 0).any():
            kept = kept + fractions[:, self._ancestor_columns] * has_ancestor
        return probabilities * kept + self.spec.tree.sum_subtrees(added)

    def refine(self, proposals: Proposals, context: ImageContext) -> Proposals:
        if not len(proposals):
            return proposals
        vectors = compute_box_vectors(self.spec, proposals, context)
        similarities = self.compute_similarities(vectors)
        fractions = self.compute_fractions(vectors, proposals.probabilities, similarities)
        if self._channels:
            relative = normalise_by_image_maximum(
                np.maximum(similarities, 0), proposals.objectness, self.config.rival_objectness
            )
            fractions = fractions * relative**self.config.relative_power
            fractions = fractions * self._discount_parts(proposals, context, fractions)
        objectness = self.raise_objectness(proposals, context, fractions)
        return Proposals(
            proposals.boxes, objectness, self.mix_probabilities(proposals.probabilities, fractions)
        )

    def _discount_parts(
        self, proposals: Proposals, context: ImageContext, fractions: Array
    ) -> Array:
        """(n, 1) factors, below 1 for a box inside its object, such as a picture on a package."""
        config, boxes = self.config, proposals.boxes
        areas = compute_box_areas(boxes)
        ratios = areas / np.maximum(areas[:, None], 1e-3)
        is_inside = compute_ioa(boxes[:, None], boxes) > config.part_coverage
        weights = np.minimum(ratios * config.part_weight, config.max_part_weight) * is_inside
        scores = fractions * self.raise_objectness(proposals, context, fractions)[:, None]
        rivals = (weights * (fractions @ scores.T)).max(axis=1, keepdims=True)
        own = (fractions * scores).sum(axis=1, keepdims=True) + 1e-4
        return own / np.maximum(rivals, own)
