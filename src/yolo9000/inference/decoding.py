"""Decoding: from a network's outputs, through its proposals and ROI heads, to candidates."""

from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace

import numpy as np

from yolo9000.arrays import Table
from yolo9000.boxes import Array, clip_boxes, compute_box_areas
from yolo9000.data.images import Letterboxed, get_array_size
from yolo9000.data.spec import ModelSpec
from yolo9000.inference.engines import ClassWeights
from yolo9000.inference.proposals import create_proposal_decoder
from yolo9000.parallel import limit_blas_threads
from yolo9000.roi_heads import build_roi_heads
from yolo9000.roi_heads.base import BatchContext, ImageContext, Proposals


@dataclass(frozen=True, eq=False)
class Candidates(Table):
    """An image's decoded boxes, before NMS.

    Attributes:
        boxes: (n, 4) corners in pixels of the original image.
        objectness: (n,).
        probabilities: (n, nodes) P(node), given that there is an object.
    """

    boxes: np.ndarray
    objectness: np.ndarray
    probabilities: np.ndarray


class Decoder:
    """Runs the stages that a detector's spec lists, on NumPy arrays or on an export's graph."""

    def __init__(self, spec: ModelSpec) -> None:
        self.spec, self.heads = spec, build_roi_heads(spec)
        self._proposer = create_proposal_decoder(spec)

    def get_min_objectness(self, min_score: float) -> float:
        """The objectness below which a network's box affects no detection above `min_score`."""
        return self._proposer.get_min_objectness(self._compute_thresholds(min_score)[0])

    def _compute_thresholds(self, min_score: float) -> list[float]:
        """The lowest objectness that matters after the proposal stage, and after each head."""
        thresholds = [min_score]
        for head in reversed(self.heads):
            thresholds.insert(0, head.get_min_objectness(thresholds[0]))
        return thresholds

    def decode_candidates(
        self,
        images: Sequence[Letterboxed],
        outputs: Iterable[Sequence[Array]],
        class_weights: ClassWeights,
        options: BatchContext,
    ) -> list[Candidates]:
        """For images of one input size, the boxes that can score above `options.min_score`."""
        uses_blas = self.spec.pooled_maps or self.heads
        with limit_blas_threads() if uses_blas else nullcontext():
            batch, _ = self.decode(
                [image.pixels for image in images], outputs, class_weights, options
            )
        return list(map(_convert_to_candidates, batch, images))

    def decode(
        self,
        inputs: Sequence[Array],
        outputs: Iterable[Sequence[Array]],
        class_weights: ClassWeights,
        options: BatchContext,
    ) -> tuple[list[Proposals], list[ImageContext]]:
        """Each image's proposals after the last head, and what the heads could read of it.

        Args:
            inputs: For each image, the network's (H, W, 3) input. All have the same size.
            outputs: For each image, the network's outputs in the order of `spec.output_names`.
        """
        names, size = self.spec.output_names, get_array_size(inputs[0])
        first_threshold, *thresholds = self._compute_thresholds(options.min_score)
        weights = dict(zip(names[1:], class_weights, strict=False))
        batch, contexts = [], []
        for pixels, arrays in zip(inputs, outputs, strict=True):
            named = dict(zip(names, arrays, strict=True))
            proposals, classify = self._proposer.generate_proposals(
                named, weights, size, first_threshold, options.max_proposals
            )
            batch.append(proposals)
            contexts.append(ImageContext(pixels, size, named, weights, classify))
        for head, threshold in zip(self.heads, thresholds, strict=True):
            batch = head.refine_batch(batch, contexts, replace(options, min_score=threshold))
        return batch, contexts


def _convert_to_candidates(proposals: Proposals, image: Letterboxed) -> Candidates:
    """Map the boxes to the original image, and drop those that lie outside it."""
    boxes = proposals.boxes * np.array(get_array_size(image.pixels) * 2, np.float32)
    boxes = clip_boxes(image.to_original(boxes), image.original_size)
    candidates = Candidates(boxes, proposals.objectness, proposals.probabilities)
    is_visible = compute_box_areas(boxes) > 0
    return candidates if is_visible.all() else candidates[is_visible]
