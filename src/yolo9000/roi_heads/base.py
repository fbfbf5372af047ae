"""The interface between a proposal network and its ROI heads."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import singledispatch
from itertools import pairwise
from typing import Any

import numpy as np

from yolo9000.arrays import Table
from yolo9000.boxes import Array
from yolo9000.data.spec import ModelSpec
from yolo9000.roi_heads.crop_cache import CropCache


@dataclass(frozen=True, eq=False)
class Proposals(Table):
    """The n boxes of one image, as NumPy arrays or as an export's traced arrays.

    Attributes:
        boxes: (n, 4) corners, from 0 to 1 across the network's input.
        objectness: (n,).
        probabilities: (n, nodes) P(node), given that there is an object. The nodes are those of
            the spec's `head_tree`, until a head expands them to the whole tree.
    """

    boxes: Array
    objectness: Array
    probabilities: Array


@dataclass(frozen=True)
class ImageContext:
    """What the heads may read of one image.

    Attributes:
        pixels, size: The network's input, and its (width, height).
        outputs: The network's outputs by name, without the batch axis.
        class_weights: The (classes, anchors, C) kernel and the bias of each output that has them.
        classify_boxes: The proposal network's probabilities, given new (n, 4) boxes for its
            proposals.
    """

    pixels: Array
    size: tuple[int, int]
    outputs: Mapping[str, Array]
    class_weights: Mapping[str, tuple[np.ndarray, np.ndarray]]
    classify_boxes: Callable[[Array], Array]


@dataclass(frozen=True)
class BatchContext:
    """What the heads may use for a whole batch.

    Attributes:
        min_score: A head may drop the boxes that it leaves with no higher objectness than this.
        run_crop_network: Maps n crops to the features and the logits of each.
        crop_cache: If the images are a video's frames, it saves most of that network's runs.
        max_proposals, max_crops: If given, they replace the spec's limits for each image.
    """

    min_score: float = 0.0
    run_crop_network: Any = None
    crop_cache: CropCache | None = None
    max_proposals: int | None = None
    max_crops: int | None = None

    def classify_crops(self, boxes: Sequence[Array], crops: Sequence[Array]) -> list[list[Array]]:
        """For each image's (n, 4) boxes and crops, (n, D) features and (n, rows) logits."""

        def run(batch: Array) -> list[Array]:
            return [output.reshape(len(batch), -1) for output in self.run_crop_network(batch)]

        ends = np.cumsum(list(map(len, crops))).tolist()
        if not ends[-1]:
            return [[None, None]] * len(crops)
        if cache := self.crop_cache:
            pairs = zip(boxes, crops, strict=True)
            return [cache.classify(b, c, run) if len(c) else [None, None] for b, c in pairs]
        outputs = run(np.concatenate(crops))
        return [[output[start:end] for output in outputs] for start, end in pairwise([0, *ends])]


class RoiHead:
    """Refines the proposals of any network. It takes every constant from its stored `config`."""

    def __init__(self, config: Any, spec: ModelSpec) -> None:
        self.config, self.spec = config, spec

    def get_min_objectness(self, min_score: float) -> float:
        """The objectness below which a box neither leaves this head above `min_score`, nor affects
        one that does."""
        return min_score

    def refine(self, proposals: Proposals, context: ImageContext) -> Proposals:
        raise NotImplementedError

    def refine_batch(
        self, batch: Sequence[Proposals], contexts: Sequence[ImageContext], options: BatchContext
    ) -> list[Proposals]:
        """`refine` for several images. A head that runs a network overrides this."""
        return list(map(self.refine, batch, contexts))


class TreeExpansionHead(RoiHead):
    """The `head_nodes` include their ancestors here. All other nodes get a probability of 0."""

    def refine(self, proposals: Proposals, context: ImageContext) -> Proposals:
        coarse = proposals.probabilities
        probabilities = np.zeros((len(coarse), len(self.spec.tree)), np.float32, like=coarse)
        probabilities[:, self.spec.head_nodes] = coarse
        return replace(proposals, probabilities=probabilities)


# A graph's shapes cannot depend on its values, so tracing registers its own form of these.


@singledispatch
def count_above(values: Array, threshold: float) -> int:
    """How many of (n,) values are above the threshold. In a graph it is n, so mask them too."""
    return int(np.count_nonzero(values > threshold))


@singledispatch
def select_top_rows(table: Array, values: Array, count: int) -> Array:
    """At most `count` of (n, C) rows, by descending (n,) values."""
    return table[np.argsort(-values, kind="stable")[:count]]


def replace_first_rows(table: Array, rows: Array) -> Array:
    return rows if len(rows) == len(table) else np.concatenate([rows, table[len(rows) :]])
