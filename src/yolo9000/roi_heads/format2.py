"""The ROI heads that only models of format 2 have. Their configs explain each constant."""

from dataclasses import replace

import numpy as np

from yolo9000.boxes import clip_boxes, compute_box_areas
from yolo9000.data.head_configs import Format2ImageNet, Format2Prototypes
from yolo9000.roi_heads import pooling
from yolo9000.roi_heads.base import ImageContext, Proposals, RoiHead
from yolo9000.roi_heads.prototypes import (
    PrototypeHeadBase,
    compute_box_vectors,
    normalise_by_image_maximum,
)
from yolo9000.wordtree.hierarchy import softmax
from yolo9000.wordtree.nodes import TOP


class ImageNetHead(RoiHead):
    """Joins COCO's top-level classes with MobileNetV3's logits from each box's mean features."""

    config: Format2ImageNet

    def get_min_objectness(self, min_score: float) -> float:
        return min(min_score, self.config.rival_objectness[0])

    def refine(self, proposals: Proposals, context: ImageContext) -> Proposals:
        if not len(proposals):
            return proposals
        config, (kernel, bias) = self.config, context.class_weights["imagenet"]
        weights, cells = pooling.compute_pooling_factors(
            context.outputs["imagenet"], proposals.boxes
        )
        hidden = (
            weights * (1 - config.context_weight) + config.context_weight / len(cells)
        ) @ cells
        hidden = hidden * np.clip(hidden / 6 + 0.5, 0, 1)  # hard swish
        logits = (hidden @ kernel[:, 0].T + bias[:, 0]) * config.logit_scale
        return replace(proposals, probabilities=self._fuse_probabilities(proposals, logits))

    def _fuse_probabilities(self, proposals: Proposals, logits: np.ndarray) -> np.ndarray:
        config, tree, coco = self.config, self.spec.tree, proposals.probabilities
        sides = np.sqrt(np.maximum(compute_box_areas(clip_boxes(proposals.boxes, (1, 1))), 0))[
            :, None
        ]
        evidence = np.zeros_like(coco)
        evidence[:, config.nodes] = softmax(logits)
        trust = np.square(np.minimum(sides / config.full_trust_side, 1))
        tops = np.array(tree.get_child_indices(TOP))
        is_coco = np.isin(tops, self.spec.head_nodes or ())
        # Evidence that is spread over many animals may be for an animal that ImageNet lacks.
        focused = tree.sum_subtrees(np.square(evidence))[:, tops]
        evidence = tree.sum_subtrees(evidence)
        outside = 1 - evidence[:, tops]
        for_coco = evidence[:, tops[is_coco]].sum(axis=1, keepdims=True)
        evidence = evidence * trust + np.float32(1e-30)
        from_imagenet = evidence[:, tops]
        from_coco = (coco[:, tops] + np.float32(1e-30)) ** config.head_exponent
        from_coco = from_coco / from_coco.sum(axis=1, keepdims=True)

        relative = normalise_by_image_maximum(
            from_coco, proposals.objectness, config.rival_objectness
        )
        known = from_coco * (1 + config.support * np.square(relative) * from_imagenet)
        total = known.sum(axis=1, keepdims=True)
        known = known / total

        doubt = (1.01 - known.max(axis=1, keepdims=True)) / np.sqrt(for_coco + 0.01)
        no_person = 1 - coco[:, [tree.index("person")]]  # ImageNet would label their clothes
        novel = ~is_coco * focused * (config.novelty * doubt * np.square(sides * no_person / total))
        not_coco = (novel * (1 + config.unknown_weight * outside)).sum(axis=1, keepdims=True)
        limit = 1 / (1 + not_coco / config.max_novel_odds)
        top_probabilities = (known + novel * limit) / (1 + not_coco * limit)

        factors = np.zeros_like(coco)
        priors = np.where(is_coco, *config.unlisted_priors).astype(np.float32)
        factors[:, tops] = top_probabilities / (from_imagenet + priors)
        probabilities = evidence * factors[:, tree.roots]
        probabilities[:, tops] = top_probabilities
        return probabilities


class RelativePrototypeHead(PrototypeHeadBase):
    """Each added class takes its fraction of a box's probability, and the others keep the rest."""

    config: Format2Prototypes

    def refine(self, proposals: Proposals, context: ImageContext) -> Proposals:
        if not len(proposals):
            return proposals
        config, classes, tree, classifier = (
            self.config,
            self.classes,
            self.spec.tree,
            self.classifier,
        )
        vectors = compute_box_vectors(self.spec, proposals, context)
        kernel = (classifier.centres.T / classifier.pair_similarities).astype(np.float32)
        similarities = np.maximum(vectors @ kernel, 0)
        # Inner nodes do not compete, as the mean of "bird" would draw birds from their species.
        is_rival = classes.added | (tree.heights[classes.nodes] == 0)
        fractions = classifier.compute_probabilities(vectors, similarities, is_rival)
        parent_support, similarity = (
            normalise_by_image_maximum(
                values, proposals.objectness, config.rival_objectness, min_divisor
            )
            for values, min_divisor in (
                (proposals.probabilities[:, classes.seen_as], config.parent_saturation),
                (similarities, 1e-9),
            )
        )
        support = np.where(classes.seen_as < 0, 1, parent_support)
        fractions *= classes.added * support * similarity**config.similarity_power
        added = np.zeros_like(proposals.probabilities)
        added[:, classes.nodes] = fractions
        rest = np.maximum(1 - fractions.sum(axis=1, keepdims=True), 0)
        objectness = self.raise_objectness(proposals, context, fractions)
        return Proposals(
            proposals.boxes, objectness, proposals.probabilities * rest + tree.sum_subtrees(added)
        )
